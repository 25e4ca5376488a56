"""The copies and activations in bf16, beside Triton and PyTorch, with and without PDL."""

import argparse
import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ceilings
import harness
import precompile
import torch
import torch.nn.functional as F
import triton_peers
from harness import Config, Contender, Trial

import isobit
from isobit import ops

Tensor = torch.Tensor
Inputs = tuple[Tensor, ...]

# The inputs of one replay are about this large, up to a number of calls.
_ROTATED_BYTES = 200 << 20
_MOST_CALLS = 64

_BLOCKS = [
    {"block": block, "warps": warps}
    for block, warps in ((256, 1), (512, 4), (1024, 4), (2048, 4), (4096, 8))
]


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def gather_inputs(pool: int, rows: int, k: int, hidden: int) -> Inputs:
    return (
        torch.randperm(pool, device="cuda")[:rows],
        torch.rand(pool, k, device="cuda"),
        torch.randint(1 << 17, (pool, k), device="cuda"),
        torch.randint(1 << 17, (pool,), device="cuda"),
        _random(pool, hidden),
    )


def torch_gather(indices: Tensor, *buffers: Tensor) -> Inputs:
    return tuple(buffer[indices] for buffer in buffers)


def _torch_silu_and_mul(x: Tensor, out: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return torch.mul(F.silu(gate), up, out=out)


def _torch_gate_add(hidden: Tensor, weight: Tensor, shared: Tensor, final: Tensor) -> Tensor:
    return final.addcmul_((hidden @ weight).sigmoid_()[:, None], shared)


@dataclass
class Operation:
    """`inputs` and `bytes_moved` take one of the `shapes`; the three versions take the inputs."""

    name: str
    shapes: Sequence[tuple[int, ...]]
    inputs: Callable[..., Inputs]
    bytes_moved: Callable[..., int]
    ours: Callable[..., Any]
    pytorch: Callable[..., Any]
    triton: Callable[..., Any] | None = None
    triton_configs: Sequence[Config] = ()
    updates: int | None = None  # The input that a call changes.
    odd_shapes: Sequence[tuple[int, ...]] = ()  # Large, with rows that aren't aligned.

    def peers(self) -> list[Contender[Inputs]]:
        found = [Contender("PyTorch", _bind(self.pytorch))]
        if self.triton is not None:
            found.append(Contender("Triton", _bind(self.triton), self.triton_configs))
        return found


def _bind(function: Callable[..., Any]) -> Callable[[Inputs, Config], Callable[[], Any]]:
    return lambda inputs, config: functools.partial(function, *inputs, **config)


_GATED_SHAPES = [(1, 5120), (256, 3584), (8192, 5120)]
OPERATIONS = [
    Operation(
        "silu_and_mul",
        [(1, 7168), (128, 9216), (1024, 9216), (8192, 14336)],
        lambda t, d: (_random(t, 2 * d), _random(t, d)),
        lambda t, d: 6 * t * d,
        ops.silu_and_mul,
        _torch_silu_and_mul,
        triton_peers.silu_and_mul,
        _BLOCKS,
        odd_shapes=[(16384, 3420), (16384, 4097)],
    ),
    Operation(
        "sigmoid_mul",
        _GATED_SHAPES,
        lambda t, d: (_random(t, d), _random(t, d)),
        lambda t, d: 6 * t * d,
        ops.sigmoid_mul,
        lambda x, gate: x.mul_(gate.sigmoid()),
        triton_peers.sigmoid_mul,
        _BLOCKS,
        updates=0,
    ),
    Operation(
        "fused_gate_sigmoid_mul_add",
        _GATED_SHAPES,
        lambda t, d: (_random(t, d), _random(d) * d**-0.5, _random(t, d), _random(t, d)),
        lambda t, d: 8 * t * d,
        ops.fused_gate_sigmoid_mul_add,
        _torch_gate_add,
        triton_peers.gate_add,
        [{"warps": warps} for warps in (4, 8, 16, 32)],
        updates=3,
    ),
    Operation(
        "gather_spec_extras",
        [(128, 128, 8, 1024), (257, 200, 16, 4097), (2048, 777, 8, 5120), (32768, 8192, 8, 7168)],
        gather_inputs,
        lambda _, rows, k, hidden: 2 * rows * (12 * k + 8 + 2 * hidden),
        ops.gather_spec_extras,
        torch_gather,
        triton_peers.gather_spec_extras,
        _BLOCKS,
        odd_shapes=[(32768, 16384, 8, 4097)],
    ),
    Operation(
        "pad",
        [(128, 2048, 768)],
        lambda *shape: (_random(*shape),),
        lambda a, b, c: 2 * a * b * (2 * c + 128),
        lambda x: ops.pad(x, (*x.shape[:-1], x.shape[-1] + 128)),
        lambda x: F.pad(x, (0, 128)),
        odd_shapes=[(128, 2048, 767)],
    ),
]


def _tensors(result: Tensor | Inputs) -> Inputs:
    return result if isinstance(result, tuple) else (result,)


def make_trial(
    name: str, operation: Operation, shape: tuple[int, ...], copy_tbs: float
) -> Trial[Inputs]:
    moved = operation.bytes_moved(*shape)
    calls = min(max(_ROTATED_BYTES // moved, 3), _MOST_CALLS)
    inputs = [operation.inputs(*shape) for _ in range(calls)]
    # These kernels give the same bits on every device, so the host's are the expected ones.
    on_host = operation.ours(*(tensor.cpu() for tensor in inputs[0]))
    expected = [tensor.cuda() for tensor in _tensors(on_host)]
    updated = [] if operation.updates is None else [each[operation.updates] for each in inputs]
    originals = [tensor.clone() for tensor in updated]

    def check_peer(result: Tensor | Inputs) -> None:
        torch.testing.assert_close(list(_tensors(result)), expected, rtol=0.03, atol=0.03)

    def check_bits(result: Tensor | Inputs) -> None:
        for actual, wanted in zip(_tensors(result), expected, strict=True):
            harness.assert_same_bits(actual, wanted)

    def reset() -> None:
        if updated:
            torch._foreach_copy_(updated, originals)

    return Trial(name, inputs, moved / copy_tbs / 1e6, check_peer, check_bits, reset)


@contextlib.contextmanager
def _without_pdl() -> Iterator[None]:
    isobit.set_launch_overlap(False)
    try:
        yield
    finally:
        isobit.set_launch_overlap(True)


def _rows(pattern: str) -> Iterator[tuple[str, Operation, tuple[int, ...]]]:
    for operation in OPERATIONS:
        for shape in (*operation.shapes, *operation.odd_shapes):
            name = f"{operation.name} {'x'.join(map(str, shape))}"
            name += " odd" if shape in operation.odd_shapes else ""
            if re.search(pattern, name):
                yield name, operation, shape


def results(arguments: argparse.Namespace) -> Iterator[harness.Result]:
    best = harness.BestConfigs(arguments.configs)
    rows = list(_rows(arguments.only))
    with precompile.in_parallel():
        for name, operation, shape in [] if arguments.no_peers else rows:
            inputs = operation.inputs(*shape)
            for peer in operation.peers():
                for config in best.candidates(name, peer):
                    peer.prepare(inputs, config)()
    copy_tbs = ceilings.copy_tbs()
    for name, operation, shape in rows:
        ours = [
            Contender("isobit", _bind(operation.ours)),
            Contender("isobit, no PDL", _bind(_without_pdl()(operation.ours))),
        ]
        peers = [] if arguments.no_peers else operation.peers()
        trial = make_trial(name, operation, shape, copy_tbs)
        yield harness.compare(trial, ours, peers, best, arguments.tune)


def main() -> None:
    groups = {"usual shapes": r"\d$", "large odd widths": "odd$"}
    harness.main(harness.argument_parser(__doc__), results, groups)


if __name__ == "__main__":
    main()

"""ops.linear beside PyTorch's cuBLAS in bf16, and beside DeepGEMM, if it is installed, in FP8.

In FP8 isobit's time includes quantising the input. DeepGEMM is timed with that, and as its product
alone. Rows are named like "bf16 N=128 K=2048 T=16".
"""

import argparse
import functools
import re
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

import ceilings
import harness
import moe
import torch
import triton_peers
from harness import Config, Contender, Trial
from moe_peers import BLOCK, installed

import isobit

Tensor = torch.Tensor

# Outputs and inputs: attention's two projections, a router, an MLP's two, and a vocabulary.
SHAPES = ((5120, 2048), (2048, 4096), (128, 2048), (24576, 4096), (4096, 12288), (151936, 2048))
TOKENS = (1, 16, 128, 1024, 8192)
# No engine scores a whole prefill against its vocabulary.
CELLS = [(n, k, t) for n, k in SHAPES for t in TOKENS if (n, t) != (151936, 8192)]
DTYPES = ("bf16", "fp8")
GROUPS = {
    "bf16": "bf16",
    **{f"  T={tokens}": f"bf16 .* T={tokens}$" for tokens in TOKENS},
    "fp8": "fp8",
    **{f"  fp8 T={tokens}": f"fp8 .* T={tokens}$" for tokens in TOKENS},
}
PRODUCT = "DeepGEMM's product"
# Each call in a graph has weights of its own, so that it finds none in L2.
_MOST_CALLS, _MOST_BYTES = 16, 1 << 30


class Operands(NamedTuple):
    x: Tensor
    w: Tensor
    w_scale: Tensor | None = None


def make_operands(dtype: str, outputs: int, depth: int, tokens: int) -> Operands:
    random = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    x, w = random(tokens, depth), random(outputs, depth).mul_(depth**-0.5)
    return (
        Operands(x, *(each[0] for each in moe.quantised(w[None])))
        if dtype == "fp8"
        else Operands(x, w)
    )


def linear(operands: Operands, _: Config) -> Callable[[], Tensor]:
    return lambda: isobit.ops.linear(operands.x, operands.w, weight_scale=operands.w_scale)


def make_trial(
    name: str, dtype: str, cell: tuple[int, int, int], arguments: argparse.Namespace
) -> Trial[Operands]:
    outputs, depth, tokens = cell
    size = 1 if dtype == "fp8" else 2
    moved = size * outputs * depth + 2 * tokens * (outputs + depth)
    count = max(2, min(_MOST_CALLS, _MOST_BYTES // moved))
    inputs = [make_operands(dtype, *cell) for _ in range(count)]
    x, w, w_scale = inputs[0]
    # The interpreter computes the first and the last token, for up to 1,024 columns at each end.
    columns = torch.arange(outputs, device="cuda")
    columns = torch.cat([columns[:1024], columns[-1024:]]).unique()
    sample = [x[[0, -1]].cpu(), w[columns].cpu()]
    sample += [] if w_scale is None else [w_scale[columns[::BLOCK] // BLOCK].cpu()]
    with isobit.interpreting(harness.target()):
        expected = linear(Operands(*sample), {})().cuda()

    def check_peer(output: Tensor) -> None:
        torch.testing.assert_close(output[[0, -1]][:, columns], expected, rtol=0.03, atol=0.03)

    def check_bits(output: Tensor) -> None:
        harness.assert_same_bits(output[[0, -1]][:, columns], expected)

    floor = ceilings.floor_us(moved, size * tokens * outputs * depth, arguments)
    return Trial(name, inputs, floor, check_peer, check_bits)


def _cublas(operands: Operands, _: Config) -> Callable[[], Tensor]:
    return lambda: torch.nn.functional.linear(operands.x, operands.w)


def _deep_gemm(
    deep_gemm: ModuleType, is_whole: bool, operands: Operands, _: Config
) -> Callable[[], Tensor]:
    x, w, w_scale = operands
    quantise = functools.partial(triton_peers.quantise, x, BLOCK, by_column=True)
    ready = quantise()

    def call() -> Tensor:
        out = x.new_empty(len(x), len(w))
        deep_gemm.fp8_gemm_nt(quantise() if is_whole else ready, (w, w_scale), out)
        return out

    return call


def peers(dtype: str) -> list[Contender[Operands]]:
    if dtype == "bf16":
        return [Contender("cuBLAS", _cublas)]
    deep_gemm = installed("deep_gemm")
    return [
        Contender(name, functools.partial(_deep_gemm, deep_gemm, is_whole), is_whole=is_whole)
        for name, is_whole in (("DeepGEMM", True), (PRODUCT, False))
        if deep_gemm
    ]


def results(arguments: argparse.Namespace) -> Iterator[harness.Result]:
    ours, best = [Contender("isobit", linear)], harness.BestConfigs(arguments.configs)
    for dtype in arguments.dtype:
        others = [] if arguments.no_peers else peers(dtype)
        for cell in CELLS:
            name = "{} N={} K={} T={}".format(dtype, *cell)
            if re.search(arguments.only, name):
                trial = make_trial(name, dtype, cell, arguments)
                yield harness.compare(trial, ours, others, best, arguments.tune)


def main() -> None:
    parser = harness.argument_parser(__doc__)
    harness.add_floor_arguments(parser)
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=["bf16"])
    harness.main(parser, results, GROUPS, [PRODUCT])


if __name__ == "__main__":
    main()

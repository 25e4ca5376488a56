"""Causal attention of 32 heads on 8, 128 wide, in bf16, beside cuDNN through PyTorch.

isobit reads shuffled pages of 16 keys, and its peers read plain tensors. Rows are named like
"8x1024x1024": the sequences, and each one's new tokens and keys. Each row also gives the error
against float64 of isobit and of the peers, PyTorch's FlashAttention among them.
"""

import argparse
import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import ceilings
import harness
import torch
from harness import Contender, Trial
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import isobit
from isobit import ops

HEADS, KV_HEADS, WIDTH, PAGE = 32, 8, 128, 16
PREFILL = [(8, 1024, 1024), (2, 4096, 4096), (1, 16384, 16384)]
DECODE = [(1, 1, 4096), (1, 1, 32768), (16, 1, 4096), (128, 1, 2048)]
# For the floor of a prefill on an H100.
TERAFLOPS = 797
# The rows that are checked are this many of the last sequence's last.
CHECKED = 4


class Inputs(NamedTuple):
    plain: tuple[torch.Tensor, ...]  # q, k and v, each [sequences, tokens, heads, width].
    paged: tuple[torch.Tensor, ...]  # The arguments of ops.attention.


def make_inputs(sequences: int, new: int, keys: int, device: str = "cuda") -> Inputs:
    with torch.device(device):
        q = torch.randn(sequences, new, HEADS, WIDTH).bfloat16()
        k, v = torch.randn(2, sequences, keys, KV_HEADS, WIDTH).bfloat16()
        table = torch.randperm(sequences * keys // PAGE)
        lengths = torch.full((sequences,), keys, dtype=torch.int32)
        starts = torch.arange(sequences + 1, dtype=torch.int32) * new
    caches = [each.view(-1, PAGE, KV_HEADS, WIDTH)[table.argsort()] for each in (k, v)]
    pages = table.view(sequences, -1).int()
    return Inputs((q, k, v), (q.flatten(0, 1), *caches, pages, lengths, starts))


def last_rows_in_float64(inputs: Inputs, rows: int) -> torch.Tensor:
    q, k, v = (each[-1].double() for each in inputs.plain)
    scores = torch.einsum("thgd,khd->hgtk", q[-rows:].unflatten(1, (KV_HEADS, -1)), k)
    seen = torch.ones(rows, len(k), dtype=torch.bool, device=k.device).tril(len(k) - rows)
    weights = (scores * WIDTH**-0.5).masked_fill(~seen, -torch.inf).softmax(-1)
    return torch.einsum("hgtk,khd->thgd", weights, v).flatten(1, 2)


def last_rows_by_reference(inputs: Inputs, rows: int) -> torch.Tensor:
    """As a call of their own, so that this also checks that the batch changes no bit."""
    q, k, v, table, lengths, starts = inputs.paged
    kernel = isobit.load("attention").with_options(scale=WIDTH**-0.5)
    return kernel.reference(q[-rows:], k, v, table[-1:], lengths[-1:], starts.new_tensor([0, rows]))


def by_pytorch(backend: SDPBackend, inputs: Inputs, _: object = None) -> Callable[[], torch.Tensor]:
    q, k, v = (each.transpose(1, 2) for each in inputs.plain)

    def call() -> torch.Tensor:
        with sdpa_kernel(backend):
            y = scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
        return y.transpose(1, 2)

    return call


def error_of(y: torch.Tensor, exact: torch.Tensor) -> float:
    last = y.reshape(-1, HEADS, WIDTH)[-len(exact) :]
    return float((last - exact).norm() / exact.norm())


def measure(
    name: str, cell: tuple[int, int, int], read_tbs: float, arguments: argparse.Namespace
) -> harness.Result:
    sequences, new, keys = cell
    cache_bytes = 4 * sequences * keys * KV_HEADS * WIDTH
    flops = 4 * sequences * new * (keys - (new - 1) / 2) * HEADS * WIDTH
    floor = max(cache_bytes / read_tbs, flops / TERAFLOPS) / 1e6
    # Short calls are timed several together, each on a cache of its own.
    inputs = [make_inputs(*cell) for _ in range(8 if floor < 50 else 2 if floor < 200 else 1)]
    exact = last_rows_in_float64(inputs[0], min(new, 16 * CHECKED))
    expected = last_rows_by_reference(inputs[0], min(new, CHECKED))

    def check_peer(y: torch.Tensor) -> None:
        assert error_of(y, exact) < 0.01, "the result is far from float64's"

    def check_bits(y: torch.Tensor) -> None:
        harness.assert_same_bits(y[-len(expected) :], expected)

    ours = Contender("isobit", lambda each, _: lambda: ops.attention(*each.paged))
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "Flash": SDPBackend.FLASH_ATTENTION}
    peers = [
        Contender(peer, functools.partial(by_pytorch, backend), is_whole=peer == "cuDNN")
        for peer, backend in backends.items()
        if not arguments.no_peers
    ]
    trial = Trial(name, inputs, floor, check_peer, check_bits)
    result = harness.compare(trial, [ours], peers, harness.BestConfigs(None), arguments.tune)
    for each in (ours, *peers):
        if each.name in result.us:
            result.errors[each.name] = error_of(each.prepare(inputs[0], {})(), exact)
    print("    errors:", "  ".join(f"{who} {error:.3e}" for who, error in result.errors.items()))
    return result


def results(arguments: argparse.Namespace) -> Iterator[harness.Result]:
    read_tbs = ceilings.read_tbs()
    for cell in (*DECODE, *PREFILL):
        name = "x".join(map(str, cell))
        if re.search(arguments.only, name):
            yield measure(name, cell, read_tbs, arguments)


def main() -> None:
    groups = {"decode": "x1x", "prefill": r"x\d\d+x"}
    harness.main(harness.argument_parser(__doc__), results, groups)


if __name__ == "__main__":
    main()

"""The memory bandwidth of the GPU at hand: the best of several plain reads and plain copies."""

import argparse
import functools
from collections.abc import Callable, Sequence

import harness
import torch
import triton
import triton.language as tl

_WORDS = 1 << 28
_TILES = ((1024, 4), (4096, 8), (16384, 8))  # Words and warps for each block.


@triton.jit
def _stream(source, target, BLOCK: tl.constexpr, COPY: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(source + at)
    if COPY:
        tl.store(target + at, words)
    else:
        tl.store(target + tl.program_id(0), tl.max(words))


def _best_tbs(calls: Sequence[Callable[[], object]], moved: int) -> float:
    graphs = {str(number): harness.Graph([call] * 4) for number, call in enumerate(calls)}
    return moved / min(harness.microseconds_per_call(graphs, lambda: None, 5).values()) / 1e6


def _streams(source: torch.Tensor, target: torch.Tensor, copy: bool) -> list[Callable[[], object]]:
    return [
        functools.partial(_stream[(_WORDS // block,)], source, target, block, copy, num_warps=warps)
        for block, warps in _TILES
    ]


@functools.cache
def read_tbs() -> float:
    source = torch.rand(_WORDS, device="cuda")
    maxima = torch.zeros(_WORDS // _TILES[0][0], device="cuda")
    tbs = _best_tbs(_streams(source, maxima, copy=False), source.nbytes)
    assert maxima.max() == source.max()
    print(f"a plain read runs at {tbs:.2f} TB/s")
    return tbs


def floor_us(moved: int, flops: float, arguments: argparse.Namespace) -> float:
    """The larger of the time to move these bytes and the time of this 16-bit arithmetic."""
    return float(max(moved / (arguments.read_tbs or read_tbs()), flops / arguments.tflops) / 1e6)


def copy_tbs() -> float:
    """Counts the bytes read and those written."""
    source = torch.rand(_WORDS, device="cuda")
    target = torch.zeros_like(source)
    by_pytorch = [lambda: target.copy_(source), lambda: torch.abs(source, out=target)]
    tbs = _best_tbs([*by_pytorch, *_streams(source, target, copy=True)], 2 * source.nbytes)
    assert torch.equal(target, source)
    print(f"a plain copy runs at {tbs:.2f} TB/s")
    return tbs

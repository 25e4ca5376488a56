"""ops.linear in bf16 beside PyTorch's cuBLAS. Rows are named like "N=128 K=2048 T=16"."""

import argparse
import functools
import re
from collections.abc import Callable, Iterator

import ceilings
import harness
import torch
from harness import Config, Contender, Trial

import isobit

Tensor = torch.Tensor
Operands = tuple[Tensor, Tensor]

# Outputs and inputs: attention's two projections, a router, an MLP's two, and a vocabulary.
SHAPES = ((5120, 2048), (2048, 4096), (128, 2048), (24576, 4096), (4096, 12288), (151936, 2048))
TOKENS = (1, 16, 128, 1024, 8192)
# No engine scores a whole prefill against its vocabulary.
CELLS = [(n, k, t) for n, k in SHAPES for t in TOKENS if (n, t) != (151936, 8192)]
GROUPS = {"all": "", **{f"  T={tokens}": f"T={tokens}$" for tokens in TOKENS}}
# Each call in a graph has weights of its own, so that it finds none in L2.
_MOST_CALLS, _MOST_BYTES = 16, 1 << 30


def name_of(outputs: int, depth: int, tokens: int) -> str:
    return f"N={outputs} K={depth} T={tokens}"


def make_trial(
    outputs: int, depth: int, tokens: int, arguments: argparse.Namespace
) -> Trial[Operands]:
    moved = 2 * (outputs * depth + tokens * (outputs + depth))
    random = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    inputs = [
        (random(tokens, depth), random(outputs, depth).mul_(depth**-0.5))
        for _ in range(max(2, min(_MOST_CALLS, _MOST_BYTES // moved)))
    ]
    x, w = inputs[0]
    # The reference computes the first and the last token, for up to 1,024 columns at each end.
    columns = torch.arange(outputs, device="cuda")
    columns = torch.cat([columns[:1024], columns[-1024:]]).unique()
    expected = isobit.load("gemm").reference(x[[0, -1]], w[columns])

    def check_peer(output: Tensor) -> None:
        torch.testing.assert_close(output[[0, -1]][:, columns], expected, rtol=0.03, atol=0.03)

    def check_bits(output: Tensor) -> None:
        harness.assert_same_bits(output[[0, -1]][:, columns], expected)

    flops = 2 * tokens * outputs * depth
    floor = ceilings.floor_us(moved, flops, arguments)
    return Trial(name_of(outputs, depth, tokens), inputs, floor, check_peer, check_bits)


def _contender(name: str, linear: Callable[[Tensor, Tensor], Tensor]) -> Contender[Operands]:
    def prepare(operands: Operands, _: Config) -> Callable[[], Tensor]:
        return functools.partial(linear, *operands)

    return Contender(name, prepare)


def results(arguments: argparse.Namespace) -> Iterator[harness.Result]:
    ours = [_contender("isobit", isobit.ops.linear)]
    peers = [] if arguments.no_peers else [_contender("cuBLAS", torch.nn.functional.linear)]
    best = harness.BestConfigs(arguments.configs)
    for cell in CELLS:
        if re.search(arguments.only, name_of(*cell)):
            yield harness.compare(make_trial(*cell, arguments), ours, peers, best, arguments.tune)


def main() -> None:
    parser = harness.argument_parser(__doc__)
    harness.add_floor_arguments(parser)
    harness.main(parser, results, GROUPS)


if __name__ == "__main__":
    main()

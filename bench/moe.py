"""The MoE layer beside vLLM's fused_moe_kernel and OpenAI's matmul_ogs.

isobit's time includes its grouping; the peers' sorting is left out. Rows are named like
"qwen3-30b bf16 uniform T=64".
"""

import argparse
import functools
import itertools
import re
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import ceilings
import harness
import precompile
import torch
from harness import Config, Contender, Trial
from moe_peers import Batch, Weights, peers

import isobit

Tensor = torch.Tensor

# Experts, experts for each token, hidden size, intermediate size.
SHAPES = {
    "qwen3-30b": (128, 8, 2048, 768),
    "mixtral-tp2": (8, 2, 4096, 7168),
    "deepseek-v3-tp8": (256, 8, 7168, 256),
    "qwen3-235b-tp4": (128, 8, 4096, 384),
}
TOKENS = (1, 8, 64, 512, 4096, 16384)
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
ROUTINGS = ("uniform", "zipf")
GROUPS = {
    "bf16, uniform": "bf16 uniform",
    **{f"  T={tokens}": f"bf16 uniform T={tokens}$" for tokens in TOKENS},
    "bf16, zipf": "bf16 zipf",
    "f16": " f16 ",
}


@dataclass(frozen=True)
class Cell:
    model: str
    dtype: str
    routing: str
    tokens: int

    @property
    def name(self) -> str:
        return f"{self.model} {self.dtype} {self.routing} T={self.tokens}"

    @property
    def rows_per_expert(self) -> float:
        experts, top_k, _, _ = SHAPES[self.model]
        return self.tokens * top_k / experts


class Layer:
    """Random weights, and a probe: a token that opens every batch and must keep its bits."""

    def __init__(self, model: str, dtype: str) -> None:
        self.experts, self.top_k, self.hidden, inner = SHAPES[model]
        self._random = functools.partial(torch.randn, dtype=DTYPES[dtype], device="cuda")
        self.weights = Weights(
            self._random(self.experts, 2 * inner, self.hidden).mul_(self.hidden**-0.5),
            self._random(self.experts, self.hidden, inner).mul_(inner**-0.5),
        )
        self._probe = self.batch(1, "uniform")

    def batch(self, tokens: int, routing: str) -> Batch:
        # Zipf: the expert of rank r is drawn in proportion to 1 / r.
        ranks = torch.randperm(self.experts, device="cuda") + 1.0
        odds = ranks ** (-1 if routing == "zipf" else 0)
        ids = torch.multinomial(odds.expand(tokens, -1), self.top_k).int()
        topk_weights = torch.randn(tokens, self.top_k, device="cuda").softmax(-1)
        return Batch(self.weights, self._random(tokens, self.hidden), topk_weights, ids)

    def batches(self, cell: Cell, count: int) -> list[Batch]:
        batches = [self.batch(cell.tokens, cell.routing) for _ in range(count)]
        batches[0].x[0] = self._probe.x[0]
        batches[0].topk_weights[0] = self._probe.topk_weights[0]
        batches[0].topk_ids[0] = self._probe.topk_ids[0]
        return batches

    @functools.cached_property
    def probe_output(self) -> Tensor:
        return reference(self._probe, 0)


@functools.cache
def layer_of(model: str, dtype: str) -> Layer:
    return Layer(model, dtype)


def reference(batch: Batch, token: int) -> Tensor:
    """One token by the CPU reference. Only its own experts are copied to the host."""
    x, w1, w2, topk_weights, topk_ids = batch.arguments
    experts, local_ids = topk_ids[token].unique(return_inverse=True)
    output: Tensor = isobit.load("moe").reference(
        x[token, None], w1[experts], w2[experts], topk_weights[token, None], local_ids[None]
    )
    return output[0]


def floor_us(batch: Batch, arguments: argparse.Namespace) -> float:
    """The larger of the time to read the touched weights and the time of the arithmetic."""
    expert_elements = batch.weights.w1[0].numel() + batch.weights.w2[0].numel()
    read_bytes = int(batch.counts.count_nonzero()) * expert_elements * batch.x.element_size()
    flops = 2 * batch.topk_ids.numel() * expert_elements
    return float(max(read_bytes / arguments.read_tbs, flops / arguments.tflops) / 1e6)


def make_trial(cell: Cell, arguments: argparse.Namespace) -> Trial[Batch]:
    layer = layer_of(cell.model, cell.dtype)
    batches = layer.batches(cell, 16 if cell.tokens <= 8 else 4 if cell.tokens <= 512 else 2)
    last = reference(batches[0], -1) if cell.tokens > 1 else layer.probe_output
    expected = torch.stack([layer.probe_output, last])
    ours = functools.cache(lambda: isobit.ops.fused_experts(*batches[0].arguments))

    def check_peer(output: Tensor) -> None:
        torch.testing.assert_close(output[[0, -1]], expected, rtol=0.03, atol=0.03)

    def check_bits(output: Tensor) -> None:
        harness.assert_same_bits(output[[0, -1]], expected)
        harness.assert_same_bits(output, ours())

    floor = statistics.mean(floor_us(batch, arguments) for batch in batches)
    return Trial(cell.name, batches, floor, check_peer, check_bits)


def _isobit(batch: Batch, _: Config) -> Callable[[], Tensor]:
    return lambda: isobit.ops.fused_experts(*batch.arguments)


def compile_peers(cells: list[Cell], best: harness.BestConfigs) -> None:
    with precompile.in_parallel():
        for cell in cells:
            batch = layer_of(cell.model, cell.dtype).batch(cell.tokens, cell.routing)
            for peer in peers(cell.rows_per_expert):
                for config in best.candidates(cell.name, peer):
                    try:
                        peer.prepare(batch, config)()
                    except Exception as error:
                        print(f"{peer.name} {config} fails on {cell.name}: {error!r}")


def results(cells: list[Cell], arguments: argparse.Namespace) -> Iterator[harness.Result]:
    best = harness.BestConfigs(arguments.configs)
    if not arguments.no_peers:
        compile_peers(cells, best)
    arguments.read_tbs = arguments.read_tbs or ceilings.read_tbs()
    for cell in cells:
        others = [] if arguments.no_peers else peers(cell.rows_per_expert)
        trial = make_trial(cell, arguments)
        yield harness.compare(trial, [Contender("isobit", _isobit)], others, best, arguments.tune)


def main() -> None:
    parser = harness.argument_parser(__doc__)
    harness.add_comparison_arguments(parser)
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=["bf16"])
    parser.add_argument("--routing", nargs="+", choices=ROUTINGS, default=["uniform"])
    parser.add_argument("--read-tbs", type=float, help="the read bandwidth; by default, measured")
    parser.add_argument(
        "--tflops", type=float, default=797, help="the GEMM rate; by default, an H100's"
    )
    arguments = parser.parse_args()
    harness.start_gpu()
    torch.manual_seed(0)
    grid = itertools.product(SHAPES, arguments.dtype, arguments.routing, TOKENS)
    cells = [cell for cell in itertools.starmap(Cell, grid) if re.search(arguments.only, cell.name)]
    harness.run_all(results(cells, arguments), GROUPS, arguments.json)


if __name__ == "__main__":
    main()

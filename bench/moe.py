"""The MoE layer beside those peers of moe_peers.py and moe_fp8_peers.py that are installed.

isobit's time includes its grouping; the peers' sorting is left out. In FP8 all quantise their
activations but DeepGEMM, whose time is that of its two GEMMs alone. Rows are named
like "qwen3-30b bf16 uniform T=64".
"""

import argparse
import functools
import itertools
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ceilings
import harness
import moe_fp8_peers
import moe_peers
import precompile
import torch
from harness import Config, Contender, Trial
from moe_peers import BLOCK, Batch, Weights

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
# Of the activations.
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "fp8": torch.bfloat16}
MOST_TOKENS_FOR_ERRORS = 4096
ROUTINGS = ("uniform", "zipf")
GROUPS = {
    "bf16, uniform": "bf16 uniform",
    **{f"  T={tokens}": f"bf16 uniform T={tokens}$" for tokens in TOKENS},
    "bf16, zipf": "bf16 zipf",
    "f16": " f16 ",
    "fp8, uniform": "fp8 uniform",
    **{f"  fp8 T={tokens}": f"fp8 uniform T={tokens}$" for tokens in TOKENS},
    "fp8, zipf": "fp8 zipf",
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

    @property
    def peers(self) -> list[Contender[Batch]]:
        if self.dtype == "fp8":
            return moe_fp8_peers.peers(self.rows_per_expert)
        return moe_peers.peers(self.rows_per_expert, DTYPES[self.dtype])


def in_blocks(w: Tensor) -> Tensor:
    """[..., N, K] as [..., N / BLOCK, BLOCK, K / BLOCK, BLOCK]."""
    return w.view(*w.shape[:-2], -1, BLOCK, w.shape[-1] // BLOCK, BLOCK)


def quantised(w: Tensor) -> tuple[Tensor, Tensor]:
    scale = in_blocks(w).abs().amax((2, 4)).float() / 448
    codes = (in_blocks(w) / scale[:, :, None, :, None]).to(torch.float8_e4m3fn)
    return codes.view(w.shape), scale


class Layer:
    """Random weights, and a probe: a token that opens every batch and must keep its bits."""

    def __init__(self, model: str, dtype: str) -> None:
        self.experts, self.top_k, self.hidden, inner = SHAPES[model]
        self._random = functools.partial(torch.randn, dtype=DTYPES[dtype], device="cuda")
        w1 = self._random(self.experts, 2 * inner, self.hidden).mul_(self.hidden**-0.5)
        w2 = self._random(self.experts, self.hidden, inner).mul_(inner**-0.5)
        self.weights = Weights(w1, w2)
        if dtype == "fp8":
            (w1, w1_scale), (w2, w2_scale) = quantised(w1), quantised(w2)
            self.weights = Weights(w1, w2, (w1_scale, w2_scale))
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
    w1, w2, *scales = (
        each.view(torch.uint8)[experts].view(each.dtype) for each in (w1, w2, *batch.weights.scales)
    )
    output: Tensor = isobit.load("moe_fp8" if scales else "moe").reference(
        x[token, None], w1, w2, topk_weights[token, None], local_ids[None], *scales
    )
    return output[0]


def in_float64(batch: Batch) -> Tensor:
    """An FP8 layer on its dequantised weights, with nothing rounded."""
    x, w1, w2, topk_weights, topk_ids = batch.arguments
    y = torch.zeros_like(x, dtype=torch.float64)
    for expert, slots in enumerate(batch.order.split(batch.counts.tolist())):
        if len(slots) == 0:
            continue
        first, second = (
            (in_blocks(w[expert].double()) * scale[expert, :, None, :, None]).view(w.shape[1:])
            for w, scale in zip((w1, w2), batch.weights.scales, strict=True)
        )
        tokens = slots // topk_ids.shape[1]
        gate, up = (x[tokens].double() @ first.T).chunk(2, -1)
        part = (gate * gate.sigmoid() * up) @ second.T
        y.index_add_(0, tokens, part * topk_weights.flatten()[slots, None])
    return y


def relative_error(output: Tensor, exact: Tensor) -> float:
    return float(torch.linalg.norm(output.double() - exact) / torch.linalg.norm(exact.double()))


def errors(
    batches: Sequence[Batch], contenders: Sequence[Contender[Batch]], configs: dict[str, Config]
) -> dict[str, float]:
    """Of each contender, over the first tokens of the batches."""
    count = MOST_TOKENS_FOR_ERRORS // len(batches)
    columns = zip(
        *((batch.x, batch.topk_weights, batch.topk_ids) for batch in batches), strict=True
    )
    sample = [torch.cat([each[:count] for each in column]) for column in columns]
    exact = in_float64(Batch(batches[0].weights, *sample))
    found = {}
    for each in contenders:
        outputs = [each.prepare(batch, configs.get(each.name, {}))()[:count] for batch in batches]
        found[each.name] = relative_error(torch.cat(outputs), exact)
    return found


def print_errors(title: str, found: dict[str, float]) -> None:
    print(f"{title}:", "  ".join(f"{name} {error:.3%}" for name, error in found.items()))


def floor_us(batch: Batch, arguments: argparse.Namespace) -> float:
    """The larger of the time to read the touched weights and the time of the arithmetic."""
    w1, w2, scales = batch.weights.w1, batch.weights.w2, batch.weights.scales
    expert_bytes = sum(each[0].nbytes for each in (w1, w2, *scales))
    read_bytes = int(batch.counts.count_nonzero()) * expert_bytes
    flops = 2 * batch.topk_ids.numel() * (w1[0].numel() + w2[0].numel())
    tflops = arguments.tflops * (2 if scales else 1)
    return float(max(read_bytes / arguments.read_tbs, flops / tflops) / 1e6)


def make_trial(cell: Cell, arguments: argparse.Namespace) -> Trial[Batch]:
    layer = layer_of(cell.model, cell.dtype)
    batches = layer.batches(cell, 16 if cell.tokens <= 8 else 4 if cell.tokens <= 512 else 2)
    last = reference(batches[0], -1) if cell.tokens > 1 else layer.probe_output
    expected = torch.stack([layer.probe_output, last])
    ours = functools.cache(_isobit(batches[0], {}))

    def check_peer(result: Any) -> None:
        output = (result() if callable(result) else result)[[0, -1]]
        if cell.dtype != "fp8":
            torch.testing.assert_close(output, expected, rtol=0.03, atol=0.03)
        elif not (error := relative_error(output, expected)) < 0.05:
            raise AssertionError(f"the output is {error:.1%} away from the reference's")

    def check_bits(output: Tensor) -> None:
        harness.assert_same_bits(output[[0, -1]], expected)
        harness.assert_same_bits(output, ours())

    floor = statistics.mean(floor_us(batch, arguments) for batch in batches)
    return Trial(cell.name, batches, floor, check_peer, check_bits)


def _isobit(batch: Batch, _: Config) -> Callable[[], Tensor]:
    fp8: dict[str, Any] = {}
    if scales := batch.weights.scales:
        fp8 = {"w1_scale": scales[0], "w2_scale": scales[1], "block_shape": [BLOCK, BLOCK]}
    return lambda: isobit.ops.fused_experts(*batch.arguments, **fp8)


def compile_peers(cells: list[Cell], best: harness.BestConfigs) -> None:
    with precompile.in_parallel():
        for cell in cells:
            batch = layer_of(cell.model, cell.dtype).batch(cell.tokens, cell.routing)
            for peer in filter(lambda each: each.is_whole and not each.compiles_itself, cell.peers):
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
    measured = []
    for cell in cells:
        others = [] if arguments.no_peers else cell.peers
        trial, ours = make_trial(cell, arguments), Contender("isobit", _isobit)
        result = harness.compare(trial, [ours], others, best, arguments.tune)
        if cell.dtype == "fp8":
            rivals = [each for each in (ours, *others) if each.is_whole and each.name in result.us]
            result.errors = errors(trial.inputs, rivals, result.configs)
            print_errors("    error against float64", result.errors)
            measured.append(result.errors)
        yield result
    if measured:
        names = [name for name in measured[0] if all(name in each for each in measured)]
        means = {name: statistics.geometric_mean(each[name] for each in measured) for name in names}
        print_errors(f"fp8, {len(measured)} rows, error against float64", means)


def main() -> None:
    parser = harness.argument_parser(__doc__)
    harness.add_comparison_arguments(parser)
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=["bf16"])
    parser.add_argument("--routing", nargs="+", choices=ROUTINGS, default=["uniform"])
    parser.add_argument("--read-tbs", type=float, help="the read bandwidth; by default, measured")
    parser.add_argument(
        "--tflops",
        type=float,
        default=797,
        help="the 16-bit GEMM rate, an H100's by default; FP8 has twice that",
    )
    arguments = parser.parse_args()
    harness.start_gpu()
    torch.manual_seed(0)
    grid = itertools.product(SHAPES, arguments.dtype, arguments.routing, TOKENS)
    cells = [cell for cell in itertools.starmap(Cell, grid) if re.search(arguments.only, cell.name)]
    harness.run_all(results(cells, arguments), GROUPS, arguments.json)


if __name__ == "__main__":
    main()

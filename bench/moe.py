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


def random_weights(model: str, dtype: str) -> Weights:
    experts, _, hidden, inner = SHAPES[model]
    random = functools.partial(torch.randn, dtype=DTYPES[dtype], device="cuda")
    w1 = random(experts, 2 * inner, hidden).mul_(hidden**-0.5)
    w2 = random(experts, hidden, inner).mul_(inner**-0.5)
    if dtype != "fp8":
        return Weights(w1, w2)
    (w1, w1_scale), (w2, w2_scale) = quantised(w1), quantised(w2)
    return Weights(w1, w2, (w1_scale, w2_scale))


class Layer:
    """Weights, and a probe: a token that opens every first batch and must keep its bits."""

    def __init__(self, weights: Weights, top_k: int, dtype: torch.dtype) -> None:
        self.weights, self.top_k = weights, top_k
        self.experts, _, self.hidden = weights.w1.shape
        self._random = functools.partial(torch.randn, dtype=dtype, device="cuda")
        self._probe = self.batch(1, "uniform")

    def batch(self, tokens: int, routing: str) -> Batch:
        # Zipf: the expert of rank r is drawn in proportion to 1 / r.
        ranks = torch.randperm(self.experts, device="cuda") + 1.0
        odds = ranks ** (-1 if routing == "zipf" else 0)
        ids = torch.multinomial(odds.expand(tokens, -1), self.top_k).int()
        topk_weights = torch.randn(tokens, self.top_k, device="cuda").softmax(-1)
        return Batch(self.weights, self._random(tokens, self.hidden), topk_weights, ids)

    def batches(self, tokens: int, routing: str) -> list[Batch]:
        """Enough of them to time."""
        count = 16 if tokens <= 8 else 4 if tokens <= 512 else 2
        batches = [self.batch(tokens, routing) for _ in range(count)]
        batches[0].x[0] = self._probe.x[0]
        batches[0].topk_weights[0] = self._probe.topk_weights[0]
        batches[0].topk_ids[0] = self._probe.topk_ids[0]
        return batches

    @functools.cached_property
    def probe_output(self) -> Tensor:
        return reference(self._probe, 0)


@functools.cache
def layer_of(model: str, dtype: str) -> Layer:
    return Layer(random_weights(model, dtype), SHAPES[model][1], DTYPES[dtype])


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


def floor_us(batches: Sequence[Batch], arguments: argparse.Namespace) -> float:
    """The larger of the time to read the touched weights and the time of the arithmetic."""
    weights = batches[0].weights
    flops = 2 * batches[0].topk_ids.numel() * (weights.w1[0].numel() + weights.w2[0].numel())
    as_16_bit = flops / 2 if weights.scales else flops
    moved = (int(batch.counts.count_nonzero()) * weights.expert_bytes for batch in batches)
    return statistics.mean(ceilings.floor_us(each, as_16_bit, arguments) for each in moved)


def make_trial(cell: Cell, arguments: argparse.Namespace) -> Trial[Batch]:
    layer = layer_of(cell.model, cell.dtype)
    batches = layer.batches(cell.tokens, cell.routing)
    last = reference(batches[0], -1) if cell.tokens > 1 else layer.probe_output
    expected = torch.stack([layer.probe_output, last])
    ours = functools.cache(plain_layer(batches[0], {}))

    def check_peer(result: Any) -> None:
        output = (result() if callable(result) else result)[[0, -1]]
        if cell.dtype != "fp8":
            torch.testing.assert_close(output, expected, rtol=0.03, atol=0.03)
        elif not (error := relative_error(output, expected)) < 0.05:
            raise AssertionError(f"the output is {error:.1%} away from the reference's")

    def check_bits(output: Tensor) -> None:
        harness.assert_same_bits(output[[0, -1]], expected)
        harness.assert_same_bits(output, ours())

    return Trial(cell.name, batches, floor_us(batches, arguments), check_peer, check_bits)


def plain_layer(batch: Batch, _: Config) -> Callable[[], Tensor]:
    fp8: dict[str, Any] = {}
    if scales := batch.weights.scales:
        fp8 = {"w1_scale": scales[0], "w2_scale": scales[1], "block_shape": [BLOCK, BLOCK]}
    return lambda: isobit.ops.fused_experts(*batch.arguments, **fp8)


def results(arguments: argparse.Namespace) -> Iterator[harness.Result]:
    grid = itertools.product(SHAPES, arguments.dtype, arguments.routing, TOKENS)
    cells = [cell for cell in itertools.starmap(Cell, grid) if re.search(arguments.only, cell.name)]
    best = harness.BestConfigs(arguments.configs)
    samples = [
        (cell.name, layer_of(cell.model, cell.dtype).batch(cell.tokens, cell.routing), cell.peers)
        for cell in ([] if arguments.no_peers else cells)
    ]
    precompile.contenders(samples, best)
    measured = []
    for cell in cells:
        others = [] if arguments.no_peers else cell.peers
        trial, ours = make_trial(cell, arguments), Contender("isobit", plain_layer)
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
    harness.add_floor_arguments(parser)
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=["bf16"])
    parser.add_argument("--routing", nargs="+", choices=ROUTINGS, default=["uniform"])
    harness.main(parser, results, GROUPS)


if __name__ == "__main__":
    main()

"""The MoE layer on packed weights, beside isobit's plain layer on the same weights unpacked.

Lossless weights also meet the bf16 peers. Rows are named like "qwen3-30b mxfp4 T=64".
"""

import argparse
import functools
import itertools
import re
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import ceilings
import harness
import moe
import moe_peers
import torch
from harness import Config, Contender, Trial
from moe_peers import Batch, Weights

import isobit

Tensor = torch.Tensor

# With plain SwiGLU and no bias, as the others.
SHAPES = moe.SHAPES | {"gpt-oss-120b": (128, 4, 2880, 2880)}
FOUR_BITS = ("mxfp4", "nvfp4", "int4")
FORMATS = ("lossless", *FOUR_BITS)
GROUPS = {name: f" {name} " for name in FORMATS}
PLAIN = "plain"


def random_packed(format: str, *shape: int) -> isobit.Packed:
    """Weights whose products with a row of deviation 1 have about that deviation."""
    *rows, depth = shape
    size = depth**-0.5
    if format == "lossless":
        return isobit.pack(torch.randn(shape, dtype=torch.bfloat16, device="cuda").mul_(size))
    codes = torch.randint(256, (*rows, depth // 2), dtype=torch.uint8, device="cuda")
    spread = 2 ** torch.rand(*rows, depth // (16 if format == "nvfp4" else 32), device="cuda")
    if format == "mxfp4":
        return isobit.pack(codes, format, scales=((spread * size / 4).log2() + 127.5).byte())
    if format == "nvfp4":
        scales = spread.to(torch.float8_e4m3fn)
        return isobit.pack(codes, format, scales=scales, global_scale=size / 4)
    return isobit.pack(codes, format, scales=(spread * size / 6).bfloat16())


class Layer:
    def __init__(self, model: str, format: str) -> None:
        self.experts, self.top_k, self.hidden, inner = SHAPES[model]
        self.w1 = random_packed(format, self.experts, 2 * inner, self.hidden)
        self.w2 = random_packed(format, self.experts, self.hidden, inner)
        if self.w1.format != format or self.w2.format != format:
            raise SystemExit("the weights didn't pack")
        self.unpacked = Weights(isobit.unpack(self.w1), isobit.unpack(self.w2))

    def batch(self, tokens: int) -> Batch:
        x = torch.randn(tokens, self.hidden, dtype=torch.bfloat16, device="cuda")
        ids = torch.rand(tokens, self.experts, device="cuda").topk(self.top_k).indices.int()
        return Batch(self.unpacked, x, torch.randn(ids.shape, device="cuda").softmax(-1), ids)

    def call(self, batch: Batch, _: Config) -> Callable[[], Tensor]:
        routing = batch.topk_weights, batch.topk_ids
        return lambda: isobit.ops.fused_experts(batch.x, self.w1, self.w2, *routing)

    def floor_us(self, batch: Batch, arguments: argparse.Namespace) -> float:
        read_bytes = int(batch.counts.count_nonzero()) * (self.w1[0].nbytes + self.w2[0].nbytes)
        flops = 3 * batch.topk_ids.numel() * self.unpacked.w1[0].numel()
        return float(max(read_bytes / arguments.read_tbs, flops / arguments.tflops) / 1e6)


def _plain(batch: Batch, _: Config) -> Callable[[], Tensor]:
    return lambda: isobit.ops.fused_experts(*batch.arguments)


def make_trial(name: str, layer: Layer, tokens: int, arguments: argparse.Namespace) -> Trial[Batch]:
    batches = [layer.batch(tokens) for _ in range(16 if tokens <= 8 else 4 if tokens <= 512 else 2)]
    expected = _plain(batches[0], {})()

    def check_near(result: Any) -> None:
        output = result() if callable(result) else result
        if not (error := moe.relative_error(output, expected)) < 0.02:
            raise AssertionError(f"the output is {error:.1%} away from the plain layer's")

    # Unpacking NVFP4 rounds each weight after its global scale, and the layer doesn't.
    check_bits = functools.partial(harness.assert_same_bits, expected=expected)
    floor = statistics.mean(layer.floor_us(batch, arguments) for batch in batches)
    return Trial(name, batches, floor, check_near, check_near if "nvfp4" in name else check_bits)


def results(arguments: argparse.Namespace) -> Iterator[harness.Result]:
    best = harness.BestConfigs(arguments.configs)
    arguments.read_tbs = arguments.read_tbs or ceilings.read_tbs()
    layer_of = functools.lru_cache(1)(Layer)
    for format in arguments.dtype:
        is_lossless = format == "lossless"
        models = moe.SHAPES if is_lossless else ("qwen3-30b", "gpt-oss-120b")
        for model, tokens in itertools.product(models, moe.TOKENS[: None if is_lossless else -1]):
            if not re.search(arguments.only, name := f"{model} {format} T={tokens}"):
                continue
            layer = layer_of(model, format)
            others = [Contender(PLAIN, _plain)]
            if is_lossless and not arguments.no_peers:
                others += moe_peers.peers(tokens * layer.top_k / layer.experts, torch.bfloat16)
            trial, ours = (
                make_trial(name, layer, tokens, arguments),
                Contender("isobit", layer.call),
            )
            yield harness.compare(trial, [ours], others, best, arguments.tune)


def main() -> None:
    parser = harness.argument_parser(__doc__)
    harness.add_comparison_arguments(parser)
    parser.add_argument("--dtype", nargs="+", choices=FORMATS, default=["lossless"])
    parser.add_argument("--read-tbs", type=float, help="the read bandwidth; by default, measured")
    parser.add_argument("--tflops", type=float, default=797, help="by default, an H100's in bf16")
    arguments = parser.parse_args()
    harness.start_gpu()
    torch.manual_seed(0)
    harness.run_all(results(arguments), GROUPS, arguments.json)


if __name__ == "__main__":
    main()

"""The MoE layer on packed weights, beside isobit's plain layer on the same weights unpacked.

Lossless weights also meet those peers of moe_peers.py that are installed, and 4-bit ones those of
moe_4bit_peers.py. Rows are named like "qwen3-30b mxfp4 T=64".
"""

import argparse
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import harness
import moe
import moe_4bit_peers
import moe_peers
import precompile
import torch
from harness import Config, Contender, Trial
from moe_4bit_peers import GROUP_SIZES, Published
from moe_peers import Batch, Weights

import isobit

Tensor = torch.Tensor

# With plain SwiGLU and no bias, as the others.
SHAPES = moe.SHAPES | {"gpt-oss-120b": (128, 4, 2880, 2880)}
# The models and token counts of each format.
CELLS = {
    "lossless": (tuple(moe.SHAPES), moe.TOKENS),
    **dict.fromkeys(GROUP_SIZES, (("qwen3-30b", "gpt-oss-120b"), moe.TOKENS[:-1])),
}
GROUPS = {
    "lossless": " lossless ",
    "  8 to 512 tokens": " lossless T=(8|64|512)$",
    **{name: f" {name} " for name in GROUP_SIZES},
}
PLAIN = "isobit plain"
RIVALS = (PLAIN, "Humming")


def random_published(format: str, experts: int, outputs: int, depth: int) -> Published:
    """Weights whose products with a row of deviation 1 have about that deviation."""
    size = depth**-0.5
    codes = torch.randint(256, (experts, outputs, depth // 2), dtype=torch.uint8, device="cuda")
    spread = 2 ** torch.rand(experts, outputs, depth // GROUP_SIZES[format], device="cuda")
    if format == "mxfp4":
        return Published(format, codes, ((spread * size / 4).log2() + 127.5).byte())
    if format == "nvfp4":
        return Published(format, codes, spread.to(torch.float8_e4m3fn), size / 4)
    return Published(format, codes, (spread * size / 6).bfloat16())


class PackedWeights(Weights):
    """Random weights. `w1` and `w2` hold them unpacked."""

    def __init__(self, model: str, format: str) -> None:
        experts, _, hidden, inner = SHAPES[model]
        self.published: list[Published] = []
        if format == "lossless":
            plain = moe.random_weights(model, "bf16")
            self.packed = [isobit.pack(plain.w1), isobit.pack(plain.w2)]
        else:
            shapes = ((2 * inner, hidden), (hidden, inner))
            self.published = [random_published(format, experts, *shape) for shape in shapes]
            self.packed = [
                isobit.pack(w.codes, format, scales=w.scales, global_scale=w.global_scale)
                for w in self.published
            ]
        if any(w.format != format for w in self.packed):
            raise SystemExit("the weights didn't pack")
        super().__init__(*map(isobit.unpack, self.packed))

    @property
    def expert_bytes(self) -> int:
        return sum(w[0].nbytes for w in self.packed)

    def call(self, batch: Batch, _: Config) -> Callable[[], Tensor]:
        w1, w2 = self.packed
        return lambda: isobit.ops.fused_experts(batch.x, w1, w2, batch.topk_weights, batch.topk_ids)

    def peers(self, rows_per_expert: float) -> list[Contender[Batch]]:
        if self.published:
            return moe_4bit_peers.peers(self.published, rows_per_expert)
        return moe_peers.peers(rows_per_expert, torch.bfloat16)


def make_trial(name: str, batches: Sequence[Batch], arguments: argparse.Namespace) -> Trial[Batch]:
    expected = moe.plain_layer(batches[0], {})()

    def check_near(output: Any) -> None:
        if not (error := moe.relative_error(output, expected)) < 0.02:
            raise AssertionError(f"the output is {error:.1%} away from the plain layer's")

    # Unpacking NVFP4 rounds each weight after its global scale, and the layer doesn't.
    check_bits = functools.partial(harness.assert_same_bits, expected=expected)
    floor = moe.floor_us(batches, arguments)
    return Trial(name, batches, floor, check_near, check_near if "nvfp4" in name else check_bits)


def layer_results(
    model: str, format: str, best: harness.BestConfigs, arguments: argparse.Namespace
) -> Iterator[harness.Result]:
    names = {f"{model} {format} T={tokens}": tokens for tokens in CELLS[format][1]}
    cells = {name: tokens for name, tokens in names.items() if re.search(arguments.only, name)}
    if not cells:
        return
    weights = PackedWeights(model, format)
    layer = moe.Layer(weights, SHAPES[model][1], torch.bfloat16)
    ours = [
        Contender("isobit", weights.call, ahead="thread"),
        Contender(PLAIN, moe.plain_layer, ahead="thread"),
    ]
    peers = {
        name: [] if arguments.no_peers else weights.peers(tokens * layer.top_k / layer.experts)
        for name, tokens in cells.items()
    }
    batches = {name: layer.batches(tokens, "uniform") for name, tokens in cells.items()}
    precompile.contenders([(name, batches[name][0], ours + peers[name]) for name in cells], best)
    for name in cells:
        trial = make_trial(name, batches[name], arguments)
        yield harness.compare(trial, ours, peers[name], best, arguments.tune)


def results(arguments: argparse.Namespace) -> Iterator[harness.Result]:
    best = harness.BestConfigs(arguments.configs)
    for format in arguments.dtype:
        for model in CELLS[format][0]:
            yield from layer_results(model, format, best, arguments)


def main() -> None:
    parser = harness.argument_parser(__doc__)
    harness.add_floor_arguments(parser)
    parser.add_argument("--dtype", nargs="+", choices=CELLS, default=["lossless"])
    harness.main(parser, results, GROUPS, RIVALS)


if __name__ == "__main__":
    main()

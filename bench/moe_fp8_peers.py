"""vLLM's and Humming's block-FP8 layers, already sorted, and DeepGEMM's two grouped GEMMs alone.

They are the packages `vllm_moe` and `deep_gemm` of huggingface/kernels-community, and PyPI's
`humming-kernels` 0.1.21.
"""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import triton.language as tl
import triton_peers
from harness import Config, Contender
from moe_peers import (
    BLOCK,
    VLLM_KEYS,
    Batch,
    Weights,
    align_to_blocks,
    humming_layer,
    installed,
    vllm_activation,
    vllm_configs,
)

Tensor = torch.Tensor

# As in moe_peers.py. The depth is at most that of a block.
_VLLM_TILES = [
    (16, 32, 128, 1, 4, 5),
    (16, 64, 128, 1, 4, 4),
    (16, 128, 128, 1, 4, 4),
    (32, 128, 128, 1, 4, 3),
    (64, 64, 128, 1, 4, 4),
    (64, 128, 128, 1, 4, 3),
    (64, 128, 128, 16, 4, 4),
    (128, 64, 128, 16, 4, 4),
    (128, 128, 128, 1, 8, 3),
    (128, 128, 128, 16, 8, 4),
]
# The blocks that an H100 runs at once. vLLM's Triton quantiser starts one for each 128 values.
_ONE_WAVE = 132 * 32
_E4M3 = "float8e4m3"  # As Humming spells it.


def peers(rows_per_expert: float) -> list[Contender[Batch]]:
    """The peers that are installed, each with the configurations worth trying at this size."""
    found = []
    if vllm := installed("vllm_moe.fused_moe"):
        configs = vllm_configs(_VLLM_TILES, rows_per_expert) + _shipped(vllm, rows_per_expert)
        distinct = list({tuple(config.values()): config for config in configs}.values())
        found.append(Contender("vLLM", functools.partial(_vllm, vllm), distinct))
    if deep_gemm := installed("deep_gemm"):
        prepare = functools.partial(_deep_gemm, deep_gemm)
        layout = {"masked": rows_per_expert < 64}
        found.append(Contender("DeepGEMM", prepare, [layout], is_whole=False, ahead="no"))
    if installed("humming.layer"):
        # Its products take bf16 rows, or quantise them by token or by block.
        groups = [{"dtype": "bfloat16"}, *({"dtype": _E4M3, "group_size": n} for n in (0, BLOCK))]
        found.append(Contender("Humming", _humming, groups, ahead="no"))
    return found


def _shipped(vllm: ModuleType, rows_per_expert: float) -> list[Config]:
    """Its default, and what it has tuned for Hopper at the nearest number of rows for an expert."""
    configs = [vllm.get_default_config(0, 0, 0, 0, 0, "fp8_w8a8", False, [BLOCK, BLOCK])]
    folder = Path(str(vllm.__file__)).parent / "configs"
    for path in sorted(folder.glob("E=256,*NVIDIA_H[12]00*fp8_w8a8,block_shape*.json")):
        table = json.loads(path.read_text())
        # Those layers send a token to 8 of their 256 experts.
        configs.append(
            table[min(table, key=lambda tokens: abs(int(tokens) / 32 - rows_per_expert))]
        )
    return [{key: config[key] for key in VLLM_KEYS} for config in configs]


def _vllm(vllm: ModuleType, batch: Batch, config: Config) -> Callable[[], Tensor]:
    x, w1, w2, topk_weights, topk_ids = batch.arguments
    w1_scale, w2_scale = batch.weights.scales
    tokens, top_k = topk_ids.shape
    blocks = align_to_blocks(batch, config["BLOCK_SIZE_M"])

    def gemm(a: Tensor, w: Tensor, w_scale: Tensor, weighted: bool, slots_per_row: int) -> Tensor:
        if a.numel() <= BLOCK * _ONE_WAVE:
            codes, a_scale = vllm.per_token_group_quant_fp8(a, BLOCK)
        else:
            codes, a_scale = triton_peers.quantise(a, BLOCK)
        out = x.new_empty(tokens, top_k, w.shape[1])
        routing = (topk_weights, *blocks, weighted, slots_per_row)
        dtypes = (tl.bfloat16, True, False, False, [BLOCK, BLOCK])
        vllm.invoke_fused_moe_kernel(
            codes, w, out, a_scale, w_scale, None, *routing, config, *dtypes
        )
        return out

    def call() -> Tensor:
        act = vllm_activation(gemm(x, w1, w1_scale, False, top_k).flatten(0, 1))
        return triton_peers.sum_slots(gemm(act, w2, w2_scale, True, 1), torch.empty_like(x))

    return call


def _deep_gemm(deep_gemm: ModuleType, batch: Batch, config: Config) -> Callable[[], Any]:
    """The call returns a function that finishes the layer, so that its result can be checked."""
    x, w1, w2, topk_weights, topk_ids = batch.arguments
    w1_scale, w2_scale = batch.weights.scales
    experts, slots, counts = len(w1), topk_ids.numel(), batch.counts
    # Masked: every expert has as many rows as the fullest. Contiguous: each has whole tiles.
    tile = deep_gemm.get_mk_alignment_for_contiguous_layout()
    room = (
        (counts.max().expand(experts) if config["masked"] else counts).add(tile - 1) // tile * tile
    )
    rows = int(room.sum())
    lead = (experts, rows // experts) if config["masked"] else (rows,)
    gaps_before = (room - counts).cumsum(0) - (room - counts)
    places = batch.order.argsort() + gaps_before[topk_ids.flatten()]
    row_experts = topk_ids.new_full((rows,), -1)
    row_experts[places] = topk_ids.flatten()
    sizes = counts.int()

    def prepare_gemm(a: Tensor, w: Tensor, w_scale: Tensor) -> tuple[Callable[[], None], Tensor]:
        spread = a.new_zeros(rows, a.shape[1])
        spread[places] = a
        codes, scale = (each.view(*lead, -1) for each in triton_peers.quantise(spread, BLOCK))
        out = x.new_empty(*lead, w.shape[1])
        operands = ((codes, deep_gemm.get_mn_major_tma_aligned_tensor(scale)), (w, w_scale), out)
        if config["masked"]:
            gemm, layout = deep_gemm.m_grouped_fp8_gemm_nt_masked, (sizes, -(-slots // experts))
            return functools.partial(gemm, *operands, *layout), out.view(rows, -1)
        gemm = deep_gemm.m_grouped_fp8_gemm_nt_contiguous
        return functools.partial(gemm, *operands, row_experts), out

    first, gate_up = prepare_gemm(x.repeat_interleave(topk_ids.shape[1], 0), w1, w1_scale)
    first()
    second, parts = prepare_gemm(vllm_activation(gate_up[places]), w2, w2_scale)

    def finish() -> Tensor:
        return (parts[places].view(*topk_ids.shape, -1) * topk_weights[..., None]).sum(1)

    def call() -> Callable[[], Tensor]:
        first()
        second()
        return finish

    return call


@functools.lru_cache(maxsize=3)
def _humming_layers(weights: Weights, **inputs: Any) -> list[Any]:
    from humming.layer import HummingLayer

    layers = []
    for w, scale in zip((weights.w1, weights.w2), weights.scales, strict=True):
        experts, outputs, depth = w.shape
        stored = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
        layer = HummingLayer(
            outputs, depth, stored, dict(inputs), num_experts=experts, torch_dtype=torch.bfloat16
        ).cuda()
        layer.load_from_tensors({"weight": w, "weight_scale_inv": scale})
        layer.transform()
        layers.append(layer)
    return layers


def _humming(batch: Batch, config: Config) -> Callable[[], Tensor]:
    return humming_layer(_humming_layers(batch.weights, **config), batch)

"""The peers of the 16-bit MoE layer, with their sorting done beforehand, and what others share.

vLLM's fused_moe_kernel and OpenAI's matmul_ogs are the packages `vllm_moe` and
`gpt_oss_triton_kernels` of huggingface/kernels-community. SonicMoE is PyPI's `sonic-moe` 0.1.2.
"""

import functools
import importlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import triton.language as tl
import triton_peers
from harness import Config, Contender

Tensor = torch.Tensor

BLOCK = 128  # Of FP8 scales.


@dataclass(eq=False)
class Weights:
    w1: Tensor
    w2: Tensor
    scales: tuple[Tensor, ...] = ()  # One for each, if they are FP8.

    @functools.cached_property
    def w1_interleaved(self) -> Tensor:
        return interleaved(self.w1)

    @property
    def expert_bytes(self) -> int:
        return sum(each[0].nbytes for each in (self.w1, self.w2, *self.scales))


def interleaved(w1: Tensor) -> Tensor:
    """With the rows of gate and up in turn."""
    return torch.stack(w1.chunk(2, dim=1), dim=2).flatten(1, 2)


@dataclass
class Batch:
    weights: Weights
    x: Tensor
    topk_weights: Tensor
    topk_ids: Tensor

    @functools.cached_property
    def order(self) -> Tensor:
        """The slots, sorted by expert."""
        return self.topk_ids.flatten().argsort(stable=True)

    @functools.cached_property
    def counts(self) -> Tensor:
        return torch.bincount(self.topk_ids.flatten(), minlength=len(self.weights.w1))

    @property
    def arguments(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self.x, self.weights.w1, self.weights.w2, self.topk_weights, self.topk_ids


@functools.cache
def installed(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except Exception as error:
        print(f"leaving out {name}, which can't be imported: {error}")
        return None


def peers(rows_per_expert: float, dtype: torch.dtype) -> list[Contender[Batch]]:
    """The peers that are installed, each with the configurations worth trying at this size."""
    found = []
    if vllm := installed("vllm_moe.fused_moe"):
        found.append(
            Contender(
                "vLLM", functools.partial(_vllm, vllm), vllm_configs(_VLLM_TILES, rows_per_expert)
            )
        )
    if ogs := installed("gpt_oss_triton_kernels"):
        found.append(
            Contender("matmul_ogs", functools.partial(_ogs, ogs), _ogs_configs(rows_per_expert))
        )
    # Its tiles have 128 rows or more.
    if rows_per_expert >= 32 and (sonic := installed("sonicmoe.functional")):
        prepare = functools.partial(_sonic, sonic)
        found.append(Contender("SonicMoE", prepare, _SONIC_CONFIGS, ahead="no"))
    if dtype == torch.bfloat16:
        found.append(Contender("grouped_mm", _grouped_mm))
    return found


# Rows, columns, depth, tiles in a group, warps, stages.
_VLLM_TILES = [
    (16, 32, 128, 1, 4, 4),
    (16, 32, 256, 1, 4, 3),
    (16, 64, 64, 1, 4, 5),
    (16, 64, 128, 1, 4, 4),
    (16, 64, 256, 1, 4, 3),
    (16, 128, 128, 1, 4, 3),
    (16, 128, 256, 1, 8, 2),
    (32, 128, 128, 1, 4, 3),
    (64, 64, 64, 1, 4, 4),
    (64, 128, 64, 1, 4, 3),
    (64, 128, 128, 1, 4, 3),
    (64, 256, 64, 1, 4, 4),
    (128, 128, 64, 1, 8, 3),
    (128, 128, 64, 16, 8, 4),
    (128, 256, 64, 1, 8, 4),
    (128, 256, 64, 16, 8, 4),
]
VLLM_KEYS = (
    "BLOCK_SIZE_M",
    "BLOCK_SIZE_N",
    "BLOCK_SIZE_K",
    "GROUP_SIZE_M",
    "num_warps",
    "num_stages",
)


def vllm_configs(tiles: Sequence[tuple[int, ...]], rows_per_expert: float) -> list[Config]:
    least, most = min(rows_per_expert / 2, 64), max(rows_per_expert * 16, 16)
    return [dict(zip(VLLM_KEYS, tile, strict=True)) for tile in tiles if least <= tile[0] <= most]


def align_to_blocks(batch: Batch, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """What vLLM's sort yields: slots in whole blocks by expert, each block's expert, the total."""
    slots, experts = batch.topk_ids.numel(), len(batch.counts)
    at = functools.partial(torch.arange, device=batch.x.device)
    padding = -batch.counts % rows
    ends = (batch.counts + padding).cumsum(0)
    padding_before = (padding.cumsum(0) - padding)[batch.topk_ids.flatten()[batch.order]]
    sorted_slots = batch.order.new_full((slots + experts * (rows - 1),), slots)
    sorted_slots[at(slots) + padding_before] = batch.order
    block_experts = torch.searchsorted(ends, at(0, len(sorted_slots), rows), right=True)
    return sorted_slots.int(), block_experts.int(), ends[-1:].int()


def vllm_activation(gate_up: Tensor) -> Tensor:
    inner = gate_up.shape[1] // 2
    block = 1024 if inner > 512 else 512 if inner > 256 else 256
    return triton_peers.silu_and_mul(
        gate_up, gate_up.new_empty(len(gate_up), inner), block, block // 256
    )


def _vllm(vllm: ModuleType, batch: Batch, config: Config) -> Callable[[], Tensor]:
    x, w1, w2, topk_weights, topk_ids = batch.arguments
    tokens, top_k = topk_ids.shape
    blocks = align_to_blocks(batch, config["BLOCK_SIZE_M"])
    compute_type = tl.bfloat16 if x.dtype == torch.bfloat16 else tl.float16

    def gemm(a: Tensor, w: Tensor, weighted: bool, slots_per_row: int) -> Tensor:
        out = x.new_empty(tokens, top_k, w.shape[1])
        routing = (topk_weights, *blocks, weighted, slots_per_row)
        vllm.invoke_fused_moe_kernel(
            a, w, out, None, None, None, *routing, config, compute_type, False, False, False
        )
        return out

    def call() -> Tensor:
        act = vllm_activation(gemm(x, w1, False, top_k).flatten(0, 1))
        return triton_peers.sum_slots(gemm(act, w2, True, 1), torch.empty_like(x))

    return call


def _ogs_configs(rows_per_expert: float) -> list[Config]:
    """Constraints on its own heuristic, which picks the rest."""
    plain = {"fused_scatter": False}
    configs: list[Config] = [{}, plain | {"is_persistent": False}, plain | {"is_persistent": True}]
    if 16 <= rows_per_expert <= 64:
        configs.append({**plain, "block_m": 2 * 2 ** (int(rows_per_expert) - 1).bit_length()})
    return configs


def _ogs(ogs: ModuleType, batch: Batch, config: Config) -> Callable[[], Tensor]:
    w1, w2 = batch.weights.w1_interleaved.mT, batch.weights.w2.mT
    return ogs_layer(ogs, batch, config, (w1, None), (w2, None))


def ogs_layer(
    ogs: ModuleType, batch: Batch, constraints: Config, *products: tuple[Any, Any]
) -> Callable[[], Tensor]:
    """Each of the two products is its weights and their PrecisionConfig."""
    (w1, first), (w2, second) = products
    matmul, routing = ogs.matmul_ogs, ogs.routing
    flags = ogs.matmul_ogs_details.opt_flags
    experts, top_k = len(batch.counts), batch.topk_ids.shape[1]
    order, inverse, counts = batch.order.int(), batch.order.argsort().int(), batch.counts.int()
    gammas = batch.topk_weights.flatten()[batch.order]
    tiles = routing.compute_expt_data(counts, experts, len(order))
    data = routing.RoutingData(gammas, counts, experts, top_k, tiles)
    gather, scatter = routing.GatherIndx(order, inverse), routing.ScatterIndx(inverse, order)
    epilogue = matmul.FnSpecs("interleaved_swiglu", triton_peers.interleaved_swiglu, ())
    swiglu = matmul.FusedActivation(epilogue, (), 2)

    def call() -> Tensor:
        flags.reset_opt_flags_constraints()
        flags.update_opt_flags_constraints(constraints)
        act = matmul.matmul_ogs(
            batch.x, w1, None, data, gather, None, first, fused_activation=swiglu
        )
        out: Tensor = matmul.matmul_ogs(act, w2, None, data, None, scatter, second, gammas=gammas)
        return out

    return call


# The second product's tile. Its own search takes minutes for each row, and ends among these.
_SONIC_FIRST = {"tile_n": 256, "pingpong": False, "cluster_m": 2, "cluster_n": 1}
_SONIC_CONFIGS = [
    {"tile_n": columns, "pingpong": columns < 256, "cluster_m": rows, "cluster_n": 3 - rows}
    for columns in (128, 192, 208, 256)
    for rows in (1, 2)
]


def _sonic(sonic: ModuleType, batch: Batch, config: Config) -> Callable[[], Tensor]:
    """The two steps of its layer, whose public functions would also sort."""
    from quack import autotuner, gemm_config, gemm_interface

    def fix_tile(product: Any, tile: Config) -> None:
        chosen = gemm_config.GemmConfig(tile_m=128, is_dynamic_persistent=False, **tile)
        product.configs = [autotuner.AutotuneConfig(config=chosen)]

    tokens, top_k = batch.topk_ids.shape
    order, inverse = batch.order.int(), batch.order.argsort().int()
    starts = torch.nn.functional.pad(batch.counts.cumsum(0), (1, 0)).int()
    routing = (top_k, order // top_k, order, inverse, None, False, sonic.ActivationType.SWIGLU)
    w1, w2 = (w.permute(1, 2, 0) for w in (batch.weights.w1_interleaved, batch.weights.w2))

    def call() -> Tensor:
        fix_tile(gemm_interface.gemm_gated_tuned, _SONIC_FIRST)
        fix_tile(gemm_interface.gemm_tuned, config)
        act, _ = sonic._UpProjection.apply(batch.x, w1, None, starts, len(order), *routing, True)
        out: Tensor = sonic._DownProjection.apply(
            act, None, w2, None, batch.topk_weights, starts, tokens, *routing
        )
        return out

    return call


def humming_layer(
    layers: Sequence[Any], batch: Batch, gemm_type: str = "indexed"
) -> Callable[[], Tensor]:
    """Humming's two products, each under the tile that its own heuristics choose.

    They gather their rows if they are "indexed". "grouped_contiguous" ones take them sorted.
    """
    from humming.tune import get_heuristics_config

    slots, top_k = batch.topk_ids.numel(), batch.topk_ids.shape[1]
    is_indexed = gemm_type == "indexed"

    def prepare_gemm(layer: Any, slots_per_row: int) -> Callable[[Tensor], Tensor]:
        table = get_heuristics_config(layer.humming_config, gemm_type=gemm_type)
        # Given the whole table, it would compile all of it.
        entry = next(entry for entry in table if entry[0] < slots <= entry[1])
        rows: Config = {"expert_layout": torch.nn.functional.pad(batch.counts.cumsum(0), (1, 0))}
        if is_indexed:
            names = ("sorted_ids", "expert_ids", "num_tokens_padded")
            blocks = align_to_blocks(batch, entry[2]["block_shape"][0])
            rows = dict(zip(names, blocks, strict=True), top_k=slots_per_row)
        return functools.partial(
            layer,
            **rows,
            valid_shape_m=slots,
            compute_config=json.dumps({"gemm_type": gemm_type}),
            tuning_config=json.dumps([entry]),
        )

    first, second = map(prepare_gemm, layers, (top_k, 1))
    tokens = batch.order // top_k
    places = torch.arange(slots, device=batch.x.device) if is_indexed else batch.order.argsort()

    def call() -> Tensor:
        x = batch.x if is_indexed else batch.x.index_select(0, tokens)
        parts = second(vllm_activation(first(x).view(slots, -1)))
        return triton_peers.weigh_slots(parts.view(slots, -1), places, batch.topk_weights)

    return call


def _grouped_mm(batch: Batch, _: Config) -> Callable[[], Tensor]:
    x, w1, w2, topk_weights, topk_ids = batch.arguments
    tokens, places = batch.order // topk_ids.shape[1], batch.order.argsort()
    ends = batch.counts.cumsum(0).int()

    def call() -> Tensor:
        act = vllm_activation(torch._grouped_mm(x.index_select(0, tokens), w1.mT, ends))
        parts = torch._grouped_mm(act, w2.mT, ends)
        return triton_peers.weigh_slots(parts, places, topk_weights)

    return call

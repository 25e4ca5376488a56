"""Humming's layer on MXFP4, NVFP4 and int4 weights, and matmul_ogs on MXFP4, already sorted.

They are PyPI's `humming-kernels` 0.1.21 and `gpt_oss_triton_kernels` of
huggingface/kernels-community. Activations are bf16.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from harness import Config, Contender
from moe_peers import Batch, humming_layer, installed, interleaved, ogs_layer

Tensor = torch.Tensor

GROUP_SIZES = {"mxfp4": 32, "nvfp4": 16, "int4": 32}
# Each format in compressed-tensors' words, which Humming reads.
_SCHEMES = {
    "mxfp4": {"format": "mxfp4-pack-quantized", "type": "float", "strategy": "group"},
    "nvfp4": {"format": "nvfp4-pack-quantized", "type": "float", "strategy": "tensor_group"},
    "int4": {"format": "pack-quantized", "type": "int", "strategy": "group"},
}


@dataclass(eq=False)
class Published:
    """One product's weights, as a checkpoint stores them."""

    format: str
    codes: Tensor  # u8 [E, N, K / 2]
    scales: Tensor
    global_scale: float | None = None  # It multiplies.

    @functools.cached_property
    def in_humming(self) -> Any:
        from humming.layer import HummingLayer

        experts, outputs, half_depth = self.codes.shape
        stored = {"quant_method": "compressed-tensors", "num_bits": 4, **_SCHEMES[self.format]}
        with self.codes.device:
            layer = HummingLayer(
                outputs,
                2 * half_depth,
                stored | {"group_size": GROUP_SIZES[self.format]},
                pad_n_to_multiple=128,
                pad_k_to_multiple=128,
                num_experts=experts,
                torch_dtype=torch.bfloat16,
            )
        codes = self.codes.view(layer.weight_packed.dtype)
        tensors = {"weight_packed": codes, "weight_scale": self.scales}
        if self.global_scale is not None:
            tensors["weight_global_scale"] = torch.full((experts,), 1 / self.global_scale)
        layer.load_from_tensors(tensors)
        layer.transform()
        return layer


def peers(products: Sequence[Published], rows_per_expert: float) -> list[Contender[Batch]]:
    """The peers that are installed, each with the configurations worth trying at this size."""

    def humming(batch: Batch, config: Config) -> Callable[[], Tensor]:
        return humming_layer([each.in_humming for each in products], batch, **config)

    found = []
    if installed("humming.layer"):
        modes = [{"gemm_type": name} for name in ("indexed", "grouped_contiguous")]
        found.append(Contender("Humming", humming, modes, ahead="thread"))
    if products[0].format == "mxfp4" and (ogs := installed("gpt_oss_triton_kernels")):
        prepare = functools.partial(_ogs, ogs, *products)
        found.append(Contender("matmul_ogs", prepare, _ogs_configs(rows_per_expert)))
    return found


def _ogs_configs(rows_per_expert: float) -> list[Config]:
    """The warps that its scales are laid out for, and constraints on its own heuristic."""
    plain = {"fused_scatter": False, "split_k": 1}
    constraints: list[Config] = [plain]
    if rows_per_expert < 2:
        constraints.append({"fused_scatter": False})
    if 16 <= rows_per_expert <= 64:
        constraints.append(plain | {"block_m": 2 * 2 ** (int(rows_per_expert) - 1).bit_length()})
    return [{"warps": warps, "constraints": each} for warps in (4, 8) for each in constraints]


@functools.lru_cache(maxsize=2)
def _ogs_products(ogs: ModuleType, w1: Published, w2: Published, warps: int) -> list[Any]:
    tensor, layout = ogs.tensor, ogs.tensor_details.layout

    def for_hopper(codes: Tensor, scales: Tensor) -> tuple[Any, Any]:
        # Its kernel reads four groups' scales at a time, with no mask.
        scales = torch.nn.functional.pad(scales, (0, -scales.shape[-1] % 4))
        values = tensor.convert_layout(
            tensor.wrap_torch_tensor(codes.mT, tensor.FP4), layout.HopperMXValueLayout, mx_axis=1
        )
        scales = tensor.convert_layout(
            tensor.wrap_torch_tensor(scales.mT),
            layout.HopperMXScaleLayout,
            mx_axis=1,
            num_warps=warps,
        )
        return values, ogs.matmul_ogs.PrecisionConfig(weight_scale=scales)

    first = for_hopper(interleaved(w1.codes), interleaved(w1.scales))
    return [first, for_hopper(w2.codes, w2.scales)]


def _ogs(
    ogs: ModuleType, w1: Published, w2: Published, batch: Batch, config: Config
) -> Callable[[], Tensor]:
    products = _ogs_products(ogs, w1, w2, config["warps"])
    return ogs_layer(ogs, batch, config["constraints"], *products)

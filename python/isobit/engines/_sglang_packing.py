"""Packs a layer's weights when SGLang has loaded them."""

import types
from collections.abc import Callable
from typing import Any

from sglang.srt.layers.moe.utils import get_moe_runner_backend

from isobit._frameworks import Tensor
from isobit._published import Quantization
from isobit.engines import _packing
from isobit.engines._packing import PackedMatrices
from isobit.engines._startup import Unsupported, wrap

_MXFP4 = ("Mxfp4MoEMethod", "CompressedTensorsW4A16Mxfp4MoE")
_NVFP4 = (
    "ModelOptNvFp4FusedMoEMethod",
    "CompressedTensorsW4A4Nvfp4MoE",
    "CompressedTensorsW4A16Nvfp4MoE",
)
_INT4 = ("CompressedTensorsWNA16MoE", "CompressedTensorsWNA16TritonMoE")
_READERS = {"GPTQMarlinMoEScheme": _packing.gptq, "AWQMoEScheme": _packing.awq}
# For these, the loader keeps the checkpoint's order, and the router gives weights and ids.
_RUNNERS = ("auto", "triton", "marlin")
_MXFP4_WIDTH = 64


def _scheme_of(layer: Any) -> Any:
    return getattr(layer, "scheme", None) or layer.quant_method


def _is_mxfp4(scheme: Any) -> bool:
    name = type(scheme).__name__
    is_beside_fp8 = name == "Fp8MoEMethod" and getattr(scheme, "is_fp4_expert", False)
    return name in _MXFP4 or (is_beside_fp8 and not scheme.dequant_fp4_to_fp8)


def has_codes(layer: Any) -> bool:
    scheme = _scheme_of(layer)
    return _is_mxfp4(scheme) or type(scheme).__name__ in (*_NVFP4, *_INT4, *_READERS)


def quantization_of(layer: Any) -> Quantization:
    scheme, name = _scheme_of(layer), type(_scheme_of(layer)).__name__
    is_reordered = getattr(layer.quant_method, "load_up_proj_weight_first", False)
    if get_moe_runner_backend().value not in _RUNNERS or is_reordered:
        raise Unsupported("--moe-runner-backend is neither triton nor marlin")
    if name in _INT4:
        return _packing.compressed_int4(layer, scheme, scheme.actorder)
    if name in _READERS:
        return _READERS[name](scheme.quant_config)
    return Quantization("mxfp4" if _is_mxfp4(scheme) else "nvfp4")


def _drop_padding(layer: Any, activation: dict[str, Any]) -> None:
    """For Marlin, SGLang pads MXFP4 further than a model's plan does, and pads the rows too."""
    hidden, width = layer.moe_runner_config.hidden_size, layer.w2_weight.shape[2] * 2
    rows = layer.w13_weight.shape[1]
    if activation.get("interleaved"):  # Or else each half has padding of its own.
        wanted = -(-layer.intermediate_size_per_partition // _MXFP4_WIDTH) * _MXFP4_WIDTH
        rows, width = min(rows, 2 * wanted), min(width, wanted)
    for matrix, outputs, inputs in (("w13", rows, hidden), ("w2", hidden, width)):
        for name, per_element in (("weight", 2), ("weight_scale", 32)):
            parameter = getattr(layer, f"{matrix}_{name}")
            parameter.data = parameter.data[:, :outputs, : inputs // per_element].contiguous()
        if (bias := getattr(layer, f"{matrix}_weight_bias", None)) is not None:
            bias.data = bias.data[:, :outputs].contiguous()


def _part_gate_and_up(layer: Any) -> None:
    """A model may load them in alternate rows, and leave it to the ModelOpt method to part them."""
    is_modelopt = type(layer.quant_method).__name__ == "ModelOptNvFp4FusedMoEMethod"
    if not is_modelopt or not getattr(layer, "inference_moe_w13_interleaved", False):
        return
    for each in (layer.w13_weight, layer.w13_weight_scale):
        if each.dim() == 3:  # Or else it is packed already.
            each.data = each.data.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def pack_when_loaded(
    layer: Any, matrices: PackedMatrices, quantization: Quantization, activation: dict[str, Any]
) -> None:
    method = layer.quant_method

    def process(layer: Any) -> None:
        if type(method).__name__ == "Mxfp4MoEMethod" and layer.w13_weight.dim() == 3:
            _drop_padding(layer, activation)
        _part_gate_and_up(layer)
        matrices.pack_codes(layer, quantization)

    method.process_weights_after_loading = process
    method.restore_weights_before_loading = lambda _: None
    # SGLang then refuses an update before it writes anything, and goes on serving.
    layer._derived_weight_cache_error = _packing.NO_UPDATES


def take_codes(
    layer: Any,
    matrices: PackedMatrices,
    quantization: Quantization,
    activation: dict[str, Any],
    fused: Callable[..., Any],
) -> None:
    """`fused` runs the layer as a runner's fused function does."""
    pack_when_loaded(layer, matrices, quantization, activation)

    def apply(layer: Any, dispatch_output: Any) -> Any:
        storage, has_biases = matrices.storage_in(layer), layer.with_bias
        info = types.SimpleNamespace(
            w13_weight=storage["w1"],
            w2_weight=storage["w2"],
            b13=layer.w13_weight_bias if has_biases else None,
            b2=layer.w2_weight_bias if has_biases else None,
            w13_scale=None,
            w2_scale=None,
            block_shape=None,
        )
        return fused(dispatch_output, info, None)

    layer.quant_method.apply = apply


def pack_bf16(layer: Any, matrices: PackedMatrices) -> None:
    def written_by(param: Any, _: Tensor, *rest: Any, **named: Any) -> list[int] | None:
        expert = named.get("expert_id", rest[2] if len(rest) > 2 else None)
        if expert is None or not hasattr(layer, "_weight_loader_expert_ids"):
            return None
        return list(layer._weight_loader_expert_ids(param, expert))

    matrices.pack_bf16(layer, written_by)


def install() -> None:
    _packing.is_lossless_on()  # A wrong value is refused, whatever the model.
    for name in ("ShardedStateLoader", "RemoteModelLoader"):
        wrap(f"sglang.srt.model_loader.loader:{name}", "save_model", _packing.save_unless_packed)

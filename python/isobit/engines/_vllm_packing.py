"""Packs a layer's weights when vLLM has loaded them, as it does again after a reload."""

import os
from collections.abc import Callable
from typing import Any

from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.oracle import mxfp4, unquantized

from isobit._frameworks import Tensor
from isobit._published import Quantization
from isobit.engines import _packing
from isobit.engines._packing import PackedMatrices
from isobit.engines._startup import wrap

_MXFP4 = ("GptOssMxfp4MoEMethod", "Mxfp4MoEMethod", "CompressedTensorsW4A4Mxfp4MoEMethod")
_NVFP4 = ("ModelOptNvFp4FusedMoE", "CompressedTensorsW4A4Nvfp4MoEMethod")
_INT4 = ("CompressedTensorsWNA16MoEMethod", "CompressedTensorsWNA16MarlinMoEMethod")


def quantization_of(layer: Any) -> Quantization | None:
    method, name = layer.quant_method, type(layer.quant_method).__name__
    if name in _MXFP4 + _NVFP4:
        return Quantization("mxfp4" if name in _MXFP4 else "nvfp4")
    if name in _INT4:
        return _packing.compressed_int4(layer, method, method.weight_quant.actorder)
    readers = {"AutoGPTQMoEMethod": _packing.gptq, "AutoAWQMoEMethod": _packing.awq}
    return readers[name](method.quant_config) if name in readers else None


def _process_by(method: Any, process: Callable[[Any], None]) -> None:
    method.process_weights_after_loading = process
    # The other mode loads a checkpoint into each parameter's own storage, which is now too small.
    os.environ["VLLM_RELOAD_MODE"] = "layerwise"


def take_codes(method: Any, matrices: PackedMatrices, quantization: Quantization) -> None:
    """To the rest of vLLM, the layer then looks like one that isn't quantised."""

    def process(layer: Any) -> None:
        matrices.pack_codes(layer, quantization)
        if method.moe_kernel is not None:
            return
        # GPTQ's layers have room for biases whether the model has any or not.
        has_biases = method.moe.has_bias or getattr(layer, "_loaded_expert_biases", None)
        biases = {"w1_bias": layer.w13_bias, "w2_bias": layer.w2_bias} if has_biases else {}
        method.moe_quant_config = FusedMoEQuantConfig.make(**biases)
        method.moe_kernel = unquantized.make_unquantized_moe_kernel(
            quant_config=method.moe_quant_config,
            moe_config=method.moe,
            backend=unquantized.UnquantizedMoeBackend.TRITON,
            experts_cls=method.experts_cls,
            routing_tables=layer._expert_routing_tables(),
        )

    def apply(layer: Any, x: Tensor, **rest: Any) -> Tensor:
        return method.moe_kernel.apply(
            hidden_states=x,
            **matrices.storage_in(layer),
            activation=layer.activation,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            **rest,
        )

    _process_by(method, process)
    method.apply = apply
    method.get_fused_moe_quant_config = lambda _: method.moe_quant_config
    if hasattr(method, "mxfp4_backend"):  # Some others would pad the rows themselves.
        method.mxfp4_backend = mxfp4.Mxfp4MoeBackend.TRITON


def take_bf16(method: Any, matrices: PackedMatrices) -> None:
    original: Callable[[Any], None] = method.process_weights_after_loading

    def process(layer: Any) -> None:
        def written_by(_: Any, loaded_weight: Tensor, *rest: Any, **named: Any) -> list[int] | None:
            if loaded_weight.dim() == 3:
                return None
            expert = named["expert_id"] if "expert_id" in named else rest[2]
            local = layer._map_global_expert_id_to_local_expert_id(expert)
            return [local] if local >= 0 else []

        original(layer)
        matrices.pack_bf16(layer, written_by)

    _process_by(method, process)


def _begin_reload(original: Callable[..., None], module: Any, *rest: Any) -> None:
    """A layerwise reload sees only what weight loaders write. It begins at the model's root."""
    if type(module).__name__ == "GptOssForCausalLM":
        sinks = (each for name, each in module.named_parameters() if name.endswith(".sinks"))
        is_quantised = getattr(module.config, "quantization_config", None)
        if not is_quantised or not all(hasattr(each, "weight_loader") for each in sinks):
            raise RuntimeError(
                "isobit: vLLM's layerwise reload would keep this gpt-oss's old experts or sinks; "
                "start the engine again with the new weights"
            )
    original(module, *rest)


def install() -> None:
    _packing.is_lossless_on()  # A wrong value is refused, whatever the model.
    loaders = "vllm.model_executor.model_loader"
    wrap(f"{loaders}.reload.layerwise", "restore_layer_on_meta", _begin_reload)
    for name in ("ShardedStateLoader", "TensorizerLoader"):
        wrap(f"{loaders}:{name}", "save_model", _packing.save_unless_packed)

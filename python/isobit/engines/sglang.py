"""The plugin for SGLang."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.distributed.device_communicators.pynccl_allocator import is_symmetric_memory_enabled
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher.deepep import (
    DeepEPLLCombineInput,
    DeepEPNormalCombineInput,
)
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, is_sbo_enabled

from isobit._frameworks import Tensor
from isobit.engines import _sglang_packing
from isobit.engines._layers import Experts, Options, Router, require_fp8_block
from isobit.engines._packing import PackedMatrices, is_lossless_on
from isobit.engines._startup import Report, Unsupported, wrap

_METHODS = ("UnquantizedFusedMoEMethod", "Fp8MoEMethod")
# For each exchange of tokens, the runner for which SGLang keeps the checkpoint's weights.
_RUNNERS = {"none": "triton", "deepep": "deep_gemm"}

_report = Report()


def _activation(config: Any, info: Any) -> Options:
    name, alpha, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    if getattr(info, "fuse_swiglu_interleaved", False):
        raise Unsupported("SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED is on")
    if name == "situ":
        return {"activation": "silu", "gate_softcap": alpha or 4.0, "up_softcap": limit}
    if name != "silu" or not config.is_gated:
        if limit is not None:
            raise Unsupported(f"they limit {name}")
        return {"activation": name, "gated": None if config.is_gated else False}
    if alpha is not None:
        interleaved = config.gate_up_interleaved
        return {
            "activation": "swigluoai",
            "alpha": alpha,
            "limit": limit,
            "interleaved": interleaved,
        }
    if limit is not None:
        return {"activation": name, "limit": limit, "limit_after_activation": True}
    return {"activation": name, "limit": config.swiglu_limit}


def _most_tokens(settings: Any) -> int:
    # From 1.0, the server's arguments hold only what the user typed.
    schedule = getattr(runtime_context, "get_schedule", lambda: settings)()
    tokens = max(schedule.max_prefill_tokens, schedule.chunked_prefill_size or 0)
    return int(tokens * runtime_context.get_parallel().attn_dp_size)


def _tensors(info: Any) -> Options:
    return {
        "w1": info.w13_weight,
        "w2": info.w2_weight,
        "w1_scale": info.w13_scale,
        "w2_scale": info.w2_scale,
        "block_shape": info.block_shape,
    }


def _narrow_biases(layer: Any, dtype: torch.dtype) -> None:
    """SGLang widens a checkpoint's biases to f32. Tables and bundles have them as they were."""
    biases = [each for name, each in layer.named_parameters() if name.endswith("_weight_bias")]
    if all(torch.equal(each.to(dtype).to(each.dtype), each) for each in biases):
        for each in biases:
            each.data = each.data.to(dtype)


def _without_exchange(config: Any, device: Any, make: Callable[..., Experts]) -> Callable[..., Any]:
    on_input, combines = config.apply_router_weight_on_input, not config.no_combine
    is_weighted = combines or on_input or getattr(config, "no_combine_keep_router_weight", False)
    factor = config.routed_scaling_factor or 1.0 if combines else 1.0
    # `inplace` only allows it. That form has no entries in the shipped table or in a model's plan,
    # so it is used where it matters: to leave the result in the memory of a faster all-reduce.
    inplace = config.inplace and combines and is_symmetric_memory_enabled()
    run = make(combine=None if combines else False, inplace=inplace)
    # The ids are local already. Tuning tables have a divided layer with a map, so it gets one.
    expert_map = None
    if config.num_local_experts < config.num_experts:
        expert_map = torch.arange(config.num_experts, dtype=torch.int32, device=device)

    def fused(dispatched: Any, info: Any, _: Any) -> Any:
        weights, ids = dispatched.topk_output[:2]
        if factor != 1 and not on_input:
            weights = weights * factor
        out = run(
            dispatched.hidden_states,
            weights if is_weighted else None,
            ids,
            w1_bias=info.b13,
            w2_bias=info.b2,
            expert_map=expert_map,
            **_tensors(info),
        )
        return StandardCombineInput(out.mul_(factor) if factor != 1 and on_input else out)

    return fused


def _with_deepep(runner: Any, info: Any, make: Callable[..., Experts]) -> Callable[..., Any]:
    """In the place of DeepGEMM's runner, which leaves the routed scaling factor to the model."""
    config = runner.config
    if deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0 or getattr(runner.runner_core, "use_swizzle", False):
        raise Unsupported("their weights are rearranged for DeepGEMM")
    if is_sbo_enabled():
        raise Unsupported("--enable-single-batch-overlap is on")
    extras = (info.b13, config.gemm1_alpha, config.gemm1_clamp_limit)
    is_plain = config.activation == "silu" and config.is_gated and all(e is None for e in extras)
    if not is_plain or config.no_combine or config.apply_router_weight_on_input:
        raise Unsupported("with DeepEP, isobit takes only SwiGLU experts with no further options")
    normal, batched = make(), make(layout="batched")

    def fused(dispatched: Any, info: Any, _: Any) -> Any:
        x, ids, weights = dispatched.hidden_states, dispatched.topk_ids, dispatched.topk_weights
        tensors = _tensors(info) | {"hidden_scale": dispatched.hidden_states_scale}
        if dispatched.format.is_deepep_normal():
            return DeepEPNormalCombineInput(normal(x, weights, ids, **tensors), ids, weights)
        out = batched(x, None, None, expert_counts=dispatched.masked_m, **tensors)
        return DeepEPLLCombineInput(out, ids, weights)

    return fused


def _maker(
    config: Any, settings: Any, activation: Options, matrices: PackedMatrices
) -> Callable[..., Experts]:
    on_input = config.apply_router_weight_on_input
    return functools.partial(
        Experts, _most_tokens(settings), config.params_dtype, on_input, activation, matrices
    )


def _take_codes(layer: Any, settings: Any) -> None:
    """Experts of 4 bits, before SGLang rearranges them for a kernel of its own."""
    quantization, config = _sglang_packing.quantization_of(layer), layer.moe_runner_config
    if not get_moe_a2a_backend().is_none():
        raise Unsupported(
            f"they have 4 bits, and --moe-a2a-backend is {get_moe_a2a_backend().value}"
        )
    if settings.enable_lora or settings.lora_paths:
        raise Unsupported("LoRA is on")
    if layer.should_fuse_routed_scaling_factor_in_topk:
        config = dataclasses.replace(config, routed_scaling_factor=None)
    matrices, activation = PackedMatrices(_report), _activation(config, None)
    device = next(layer.parameters()).device
    fused = _without_exchange(config, device, _maker(config, settings, activation, matrices))
    _sglang_packing.take_codes(layer, matrices, quantization, activation, fused)


def _take_experts(layer: Any, settings: Any) -> None:
    method, config, exchange = layer.quant_method, layer.moe_runner_config, get_moe_a2a_backend()
    if type(method).__name__ not in _METHODS:
        raise Unsupported(f"they are run by {type(method).__name__}")
    if exchange.value not in _RUNNERS:
        raise Unsupported(f"--moe-a2a-backend is {exchange.value}")
    runner, wanted = getattr(method, "runner", None), _RUNNERS[exchange.value]
    if (
        not runner
        or runner.runner_backend.value != wanted
        or getattr(method, "_aiter_runner", None)
    ):
        raise Unsupported(f"--moe-runner-backend is not {wanted}")
    if settings.enable_lora or settings.lora_paths:
        raise Unsupported("LoRA is on")
    info = method.get_triton_quant_info(layer)
    require_fp8_block(info.block_shape)
    require_fp8_block(getattr(info, "w2_block_shape", None))
    matrices = PackedMatrices(_report)
    make = _maker(config, settings, _activation(config, info), matrices)
    if exchange.is_none():
        runner.fused_func = _without_exchange(config, info.w2_weight.device, make)
        if is_lossless_on():
            _sglang_packing.pack_bf16(layer, matrices)
    else:
        runner.fused_func = _with_deepep(runner, info, make)
    _narrow_biases(layer, config.params_dtype)


def _take_router(top_k: Any, settings: Any) -> None:
    config = top_k.topk_config
    if config.custom_routing_function is not None:
        raise Unsupported("the model has a function of its own")
    if getattr(config, "num_fused_shared_experts", 0) or getattr(
        config, "num_shared_topk_slots", 0
    ):
        raise Unsupported("it adds slots for shared experts")
    if runtime_context.get_parallel().moe_ep_size > 1:
        raise Unsupported("with expert parallelism it also places the experts")
    is_grouped, scoring = config.use_grouped_topk, config.scoring_func
    has_bias = config.correction_bias is not None
    if is_grouped and has_bias:
        scoring = "sigmoid"  # Whatever the model says.
    elif scoring != "softmax" if is_grouped else scoring == "softmax" and has_bias:
        raise Unsupported(f"SGLang's versions differ on {scoring} with these groups and bias")
    is_scaled = config.apply_routed_scaling_factor_on_output
    if is_scaled and not config.renormalize:
        raise Unsupported("it scales weights that it doesn't renormalise")
    run = Router(
        _most_tokens(settings),
        top_k=config.top_k,
        scoring=scoring,
        renormalize=config.renormalize,
        groups=config.num_expert_group if is_grouped else 1,
        top_groups=config.topk_group if is_grouped else 1,
        scale=config.routed_scaling_factor or 1.0 if is_scaled else 1.0,
    )
    config.isobit_config = dataclasses.replace(
        config,
        use_grouped_topk=False,
        apply_routed_scaling_factor_on_output=False,
        custom_routing_function=lambda gating_output, **_: run(
            gating_output, config.correction_bias
        ),
    )


def _select_experts(
    original: Callable[..., Any],
    hidden_states: Tensor,
    router_logits: Tensor,
    topk_config: Any,
    layer_id: int | None = None,
    **extras: Any,
) -> Any:
    if all(extra is None for extra in extras.values()):
        topk_config = getattr(topk_config, "isobit_config", topk_config)
    return original(hidden_states, router_logits, topk_config, layer_id=layer_id, **extras)


def _build_layer(original: Callable[..., None], layer: Any, *rest: Any, **more: Any) -> None:
    original(layer, *rest, **more)
    if _sglang_packing.has_codes(layer):
        settings = runtime_context.get_server_args()
        _report.offer("experts", functools.partial(_take_codes, layer, settings))


def _load_model(original: Callable[..., Any], runner: Any, *rest: Any, **more: Any) -> Any:
    result, settings = original(runner, *rest, **more), runner.server_args
    for module in runner.model.modules():
        if isinstance(module, FusedMoE) and not _sglang_packing.has_codes(module):
            _report.offer("experts", functools.partial(_take_experts, module, settings))
        elif isinstance(module, TopK):
            _report.offer("router", functools.partial(_take_router, module, settings))
    _report.announce("SGLang")
    return result


@functools.cache
def install() -> None:
    _sglang_packing.install()
    # SGLang's own HookRegistry would log a missing hook and go on without it.
    wrap("sglang.srt.layers.moe.topk", "select_experts", _select_experts)
    wrap(f"{FusedMoE.__module__}:FusedMoE", "__init__", _build_layer)
    wrap("sglang.srt.model_executor.model_runner:ModelRunner", "load_model", _load_model)

"""The plugin for SGLang."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.layers.moe.utils import get_moe_a2a_backend

from isobit._frameworks import Tensor
from isobit.engines._layers import Experts, Options, Router, require_fp8_block
from isobit.engines._startup import Report, Unsupported, wrap

_METHODS = ("UnquantizedFusedMoEMethod", "Fp8MoEMethod")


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


def _take_experts(layer: Any, settings: Any) -> None:
    method, config = layer.quant_method, layer.moe_runner_config
    if type(method).__name__ not in _METHODS:
        raise Unsupported(f"they are run by {type(method).__name__}")
    if not get_moe_a2a_backend().is_none():
        raise Unsupported(f"--moe-a2a-backend is {get_moe_a2a_backend().value}")
    # For Triton's kernels, SGLang leaves the weights as the checkpoint has them.
    runner = getattr(method, "runner", None)
    if (
        not runner
        or not runner.runner_backend.is_triton()
        or getattr(method, "_aiter_runner", None)
    ):
        raise Unsupported("--moe-runner-backend is not triton")
    if settings.enable_lora or settings.lora_paths:
        raise Unsupported("LoRA is on")
    if config.no_combine:
        raise Unsupported("the model combines their results itself")
    info = method.get_triton_quant_info(layer)
    require_fp8_block(info.block_shape)
    require_fp8_block(getattr(info, "w2_block_shape", None))
    on_input, factor = config.apply_router_weight_on_input, config.routed_scaling_factor or 1.0
    run = Experts(_most_tokens(settings), config.params_dtype, on_input, _activation(config, info))
    # The ids are local already. Tuning tables have a divided layer with a map, so it gets one.
    expert_map = None
    if config.num_local_experts < config.num_experts:
        device = info.w2_weight.device
        expert_map = torch.arange(config.num_experts, dtype=torch.int32, device=device)

    def fused(dispatched: Any, info: Any, _: Any) -> Any:
        weights, ids = dispatched.topk_output[:2]
        out = run(
            dispatched.hidden_states,
            weights if factor == 1 or on_input else weights * factor,
            ids,
            w1=info.w13_weight,
            w2=info.w2_weight,
            w1_bias=info.b13,
            w2_bias=info.b2,
            w1_scale=info.w13_scale,
            w2_scale=info.w2_scale,
            block_shape=info.block_shape,
            expert_map=expert_map,
        )
        return StandardCombineInput(out.mul_(factor) if factor != 1 and on_input else out)

    runner.fused_func = fused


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


def _load_model(original: Callable[..., Any], runner: Any, *rest: Any, **more: Any) -> Any:
    result, settings = original(runner, *rest, **more), runner.server_args
    report = Report()
    for module in runner.model.modules():
        if isinstance(module, FusedMoE):
            report.offer("experts", functools.partial(_take_experts, module, settings))
        elif isinstance(module, TopK):
            report.offer("router", functools.partial(_take_router, module, settings))
    report.announce("SGLang")
    return result


@functools.cache
def install() -> None:
    # SGLang's own HookRegistry would log a missing hook and go on without it.
    wrap("sglang.srt.layers.moe.topk", "select_experts", _select_experts)
    wrap("sglang.srt.model_executor.model_runner:ModelRunner", "load_model", _load_model)

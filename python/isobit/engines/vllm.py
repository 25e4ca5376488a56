"""The plugin for vLLM.

vLLM runs a MoE layer inside one custom operation, so torch.compile never sees these calls.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import vllm.model_executor.layers.fused_moe.modular_kernel as mk
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.v1.worker.workspace import current_workspace_manager

from isobit._frameworks import Tensor
from isobit.engines import _vllm_packing
from isobit.engines._layers import Experts, Logits, Options, Router, require_fp8_block
from isobit.engines._packing import PackedMatrices, is_lossless_on
from isobit.engines._startup import Report, Unsupported, wrap

# A subclass may compute anything, so only these very classes are known.
_PLAIN_LAYERS = ("MoERunner", "RoutedExperts", "GptOssRoutedExperts")
_FP8_METHODS = ("Fp8MoEMethod", "CompressedTensorsW8A8Fp8MoEMethod")
_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")
_EXCHANGES = ("allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency")

_report = Report()


def _always(*_: object) -> bool:
    return True


class IsobitExperts(mk.FusedMoEExpertsModular):  # type: ignore[misc]
    """Each layer has a subclass, which sets `run`."""

    run: Experts
    expects_unquantized_inputs: bool
    # vLLM asks these only when it chooses by itself.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(_always)
    _supports_quant_scheme = _supports_activation = staticmethod(_always)
    _supports_parallel_config = _supports_batch_invariance = staticmethod(_always)

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.Standard

    def moe_problem_size(self, x: Tensor, w1: Tensor, w2: Tensor, ids: Tensor) -> Any:
        """Packed weights have two axes. vLLM takes only the number of experts from them."""
        w1, w2 = (w if w.dim() == 3 else w[..., None] for w in (w1, w2))
        return super().moe_problem_size(x, w1, w2, ids)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        """The workspace's size follows from the tensors, so `compute` asks for it."""
        return (0,), (0,), (M, K)

    def compute(
        self, x: Tensor, weights: Tensor | None, ids: Tensor | None, taken: int, **tensors: Any
    ) -> Tensor:
        """The first `taken` bytes of vLLM's workspace may hold the output."""

        def reserve(size: int) -> Tensor:
            parts = ((taken,), torch.uint8), ((size,), torch.uint8)
            return current_workspace_manager().get_simultaneous(*parts)[1]

        return self.run(
            x,
            weights,
            ids,
            w1_bias=self.w1_bias,
            w2_bias=self.w2_bias,
            w1_scale=self.w1_scale,
            w2_scale=self.w2_scale,
            block_shape=self.block_shape,
            reserve=reserve,
            **tensors,
        )

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        if apply_router_weight_on_input:  # The exchange of tokens has applied it.
            topk_weights = torch.ones_like(topk_weights)
        # vLLM's workspace can't grow after the warm-up, in which a rank may get few tokens.
        taken = _most_tokens(self.moe_config) * output.shape[1] * output.itemsize
        self.compute(
            hidden_states,
            topk_weights,
            topk_ids,
            max(taken, output.nbytes),
            w1=w1,
            w2=w2,
            expert_map=expert_map,
            hidden_scale=a1q_scale,
            out=output,
        )


class IsobitBatchedExperts(IsobitExperts):
    """For DeepEP's low-latency mode, which weighs and adds the results itself."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (self.moe_config.num_local_experts, M, K)

    def apply(self, *, output: Tensor, hidden_states: Tensor, **rest: Any) -> None:
        self.compute(
            hidden_states,
            None,
            None,
            output.nbytes,
            w1=rest["w1"],
            w2=rest["w2"],
            expert_counts=rest["expert_tokens_meta"].expert_num_tokens,
            hidden_scale=rest["a1q_scale"],
            out=output,
        )


def _apply_kernel(
    original: Callable[..., Tensor],
    kernel: Any,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    **rest: Any,
) -> Tensor:
    """Where no tokens are exchanged, the steps around the experts would only add a copy."""
    experts = kernel.fused_experts
    is_local = type(kernel.prepare_finalize) is MoEPrepareAndFinalizeNoDPEPModular
    if not is_local or not isinstance(experts, IsobitExperts):
        return original(kernel, hidden_states, w1, w2, topk_weights, topk_ids, **rest)
    return experts.compute(
        hidden_states, topk_weights, topk_ids, 0, w1=w1, w2=w2, expert_map=rest["expert_map"]
    )


def _activation(config: Any) -> Options:
    name, limit = config.activation.value, config.swiglu_limit
    if name == "silu":
        return {"activation": name, "limit": limit}
    if name == "swiglustep":
        return {"activation": "silu", "limit": limit or 7.0, "limit_after_activation": True}
    if name == "swigluoai_uninterleave" and config.swiglu_beta == 1:
        alpha = config.swiglu_alpha or 1.0
        return {"activation": "swigluoai", "interleaved": False, "limit": limit, "alpha": alpha}
    if name == "situ":
        caps = config.activation_situ_beta, config.activation_situ_linear_beta
        return {"activation": "silu", "gate_softcap": caps[0], "up_softcap": caps[1]}
    if name.endswith("_no_mul"):
        return {"activation": name.removesuffix("_no_mul"), "gated": False}
    return {"activation": name}


def _most_tokens(config: Any) -> int:
    """The ranks that exchange tokens may all send theirs to one."""
    return int(config.max_num_tokens * config.dp_size * config.pcp_size)


def _require_plain(runner: Any) -> None:
    for part in (runner, runner.routed_experts):
        if type(part).__name__ not in _PLAIN_LAYERS:
            raise Unsupported(f"the model has a {type(part).__name__} of its own")


def _take_experts(runner: Any) -> None:
    layer, config = runner.routed_experts, runner.moe_config
    method = layer.quant_method
    is_fp8 = type(method).__name__ in _FP8_METHODS
    _require_plain(runner)
    quantization = _vllm_packing.quantization_of(layer)
    if not is_fp8 and not quantization and type(method).__name__ != "UnquantizedFusedMoEMethod":
        raise Unsupported(f"they are run by {type(method).__name__}")
    if config.moe_backend != "auto":
        raise Unsupported(f"--moe-backend is {config.moe_backend}")
    if config.is_lora_enabled:
        raise Unsupported("LoRA is on")
    if config.rocm_aiter_fmoe_enabled:
        raise Unsupported("AITER is on")
    parallel = config.moe_parallel_config
    exchange = parallel.all2all_backend if parallel.use_all2all_kernels else None
    if exchange not in (None, *_EXCHANGES):
        raise Unsupported(f"--all2all-backend is {exchange}")
    if is_fp8:
        require_fp8_block(method.weight_block_size)
        if method.fp8_backend == Fp8MoeBackend.MARLIN:
            raise Unsupported("this GPU has no FP8 products")
    is_batched = exchange == "deepep_low_latency"
    matrices = PackedMatrices(_report)
    run = Experts(
        _most_tokens(config),
        config.in_dtype,
        layer.apply_router_weight_on_input and not is_batched,
        _activation(config),
        matrices,
        layout="batched" if is_batched else None,
    )
    # DeepEP sends rows that are quantised by blocks in half the bytes.
    has_blocks = is_fp8 and method.weight_block_size is not None
    is_quantised = is_batched or (exchange == "deepep_high_throughput" and has_blocks)
    base = IsobitBatchedExperts if is_batched else IsobitExperts
    members = {"run": run, "expects_unquantized_inputs": not is_quantised}
    method.experts_cls = type(base.__name__, (base,), members)
    # For Triton's kernels, vLLM leaves the weights as the checkpoint has them.
    if is_fp8:
        method.fp8_backend = Fp8MoeBackend.TRITON
    elif quantization:
        _vllm_packing.take_codes(method, matrices, quantization)
    else:
        method.unquantized_backend = UnquantizedMoeBackend.TRITON
        if is_lossless_on():
            _vllm_packing.take_bf16(method, matrices)


def _groups(router: Any, experts: int) -> Options:
    groups = getattr(router, "num_expert_group", 1)
    if groups == 1:
        return {}
    if experts <= groups or experts % groups:
        raise Unsupported(f"it has {groups} groups of {experts} experts")
    return {"groups": groups, "top_groups": router.topk_group}


def _take_gate(gate: Any, config: Any) -> None:
    """Some models make their logits outside the layer, or in f32, and those stay as they are."""
    method: Any = getattr(gate, "quant_method", None)
    if type(method).__name__ != "UnquantizedLinearMethod" or gate.bias is not None:
        return
    if gate.weight.dtype == config.in_dtype and config.in_dtype.itemsize == 2:
        run = Logits(functools.partial(method.apply, gate))
        gate.quant_method = copy.copy(method)
        gate.quant_method.apply = lambda layer, x, bias=None: run(x, layer.weight.detach())


def _take_router(runner: Any) -> None:
    router, config = runner.router, runner.moe_config
    _require_plain(runner)
    if type(router).__name__ not in _ROUTERS:
        raise Unsupported(f"it is a {type(router).__name__}")
    if runner.routed_experts.quant_method.is_monolithic:
        raise Unsupported("its experts' kernel routes by itself")
    if getattr(router, "_hash_indices_table", None) is not None:
        raise Unsupported("it routes by token ids")
    if getattr(router, "num_fused_shared_experts", 0):
        raise Unsupported("it adds slots for shared experts")
    run = Router(
        _most_tokens(config),
        top_k=router.top_k,
        scoring=router.scoring_func,
        renormalize=router.renormalize,
        scale=getattr(router, "routed_scaling_factor", 1.0),
        **_groups(router, config.num_logical_experts),
    )
    original = router._compute_routing
    # From 0.35, a router marks the rows that only pad a batch, so that the experts skip them.
    padding_of = getattr(base_router, "get_moe_padding_mask", lambda _: None)

    def compute_routing(hidden: Tensor, logits: Tensor, *rest: Any, **more: Any) -> Any:
        # A model may add a bias for image tokens after it has built the layer.
        if getattr(router, "bias_vl", None) is not None:
            return original(hidden, logits, *rest, **more)
        weights, ids = run(logits, getattr(router, "e_score_correction_bias", None))
        if (padding := padding_of(len(ids))) is not None:
            ids.masked_fill_(padding[:, None], -1)
        return weights, ids

    router._compute_routing = compute_routing
    _take_gate(runner.gate, config)


def _build_layer(original: Callable[..., None], runner: Any, *rest: Any, **more: Any) -> None:
    original(runner, *rest, **more)
    _report.offer("experts", functools.partial(_take_experts, runner))
    _report.offer("router", functools.partial(_take_router, runner))


def _load_model(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    model = original(*arguments, **keywords)
    _report.announce("vLLM")
    return model


@functools.cache
def install() -> None:
    _vllm_packing.install()
    moe = "vllm.model_executor.layers.fused_moe"
    wrap(f"{moe}.runner.moe_runner:MoERunner", "__init__", _build_layer)
    wrap(f"{moe}.modular_kernel:FusedMoEKernel", "apply", _apply_kernel)
    wrap("vllm.model_executor.model_loader.base_loader:BaseModelLoader", "load_model", _load_model)

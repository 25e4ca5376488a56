"""ISOBIT_ENGINE=exact in SGLang.

SGLang schedules, loads the weights and owns the cache. The model's forward pass is isobit's exact
step on those weights, and the log-probabilities and the sampling are isobit's too.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.runtime_context import get_schedule

from isobit import ops
from isobit._frameworks import Tensor
from isobit.engines import _sglang_packing, _sglang_sampling, _sglang_settings
from isobit.engines._exact_model import ExactModel, at_start_up, skip
from isobit.engines._packing import PackedMatrices, is_lossless_on
from isobit.engines._sglang_attention import Backend
from isobit.engines._startup import Report, wrap
from isobit.exact._decoder import Decoder, inexact
from isobit.exact._warm_up import Limits, warm_up

# These leave a checkpoint's tensors as they are, until they are told that loading has ended.
_METHODS = (
    "UnquantizedEmbeddingMethod",
    "UnquantizedLinearMethod",
    "UnquantizedFusedMoEMethod",
    "Fp8LinearMethod",
    "Fp8MoEMethod",
    "CompressedTensorsW8A8Fp8",
    "CompressedTensorsW8A8Fp8MoE",
)
_FOUR_BITS = (
    "AWQMoEScheme",
    "CompressedTensorsW4A16Nvfp4MoE",
    "CompressedTensorsWNA16MoE",
    "CompressedTensorsWNA16TritonMoE",
    "GPTQMarlinMoEScheme",
    "ModelOptNvFp4FusedMoEMethod",
)
# SGLang's own limit follows from the size of the cache, which comes after the warm-up.
_USUAL_REQUESTS = 256
# SGLang gives these a dtype of its own, whatever the model's is.
_RETYPED = re.compile(r"\.(sinks|w\d+_weight_bias|(gate|router)\.(weight|bias))$")


def _require_plain(model: Any, family: str) -> None:
    kind, processor = type(model), model.logits_processor
    if kind.__module__ != f"sglang.srt.models.{family}" or not kind.__name__.endswith("CausalLM"):
        raise inexact(f"the model's class, {kind.__name__},")
    if processor.logit_scale or processor.final_logit_softcapping:
        raise inexact("a scale on the logits")
    if processor.use_fp32_lm_head or processor.use_fp32_lm_head_output:
        raise inexact("a head of another dtype")


def _require_whole(model: Any, decoder: Decoder) -> None:
    """Some of SGLang's classes ignore these keys of a config, and load what fits in silence."""
    config, layer = model.config, model.model.layers[0]
    ignored = {
        "head_dim": layer.self_attn.head_dim != decoder.head_dim,
        "tie_word_embeddings": config.tie_word_embeddings
        and model.lm_head is not model.model.embed_tokens,
        "mlp_bias": decoder.family == "llama"
        and config.mlp_bias
        and layer.mlp.down_proj.bias is None,
    }
    for key, is_ignored in ignored.items():
        if is_ignored:
            raise inexact(f"the model's {key}, which SGLang's {type(model).__name__} ignores,")


def _keep_as_loaded(model: Any, family: str, dtype: torch.dtype) -> None:
    """SGLang would rearrange or requantise the weights for its own kernels."""
    for name, parameter in model.named_parameters():
        if _RETYPED.search(name) and parameter.element_size() > 1:
            parameter.data = parameter.data.to(dtype)
    for name, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        if method is None or name.endswith("attn.attn"):
            continue
        kind = type(getattr(module, "scheme", None) or method).__name__
        # Only gpt-oss's class finds MXFP4 experts in a checkpoint. The others leave them blank.
        if kind in _FOUR_BITS or (kind, family) == ("Mxfp4MoEMethod", "gpt_oss"):
            _pack_when_loaded(module, is_interleaved=family == "gpt_oss")
        elif kind in _METHODS and not getattr(method, "is_fp4_expert", False):
            method.process_weights_after_loading = method.restore_weights_before_loading = skip
        else:
            raise inexact(f"{name}, whose weights are run by {kind},")


def _pack_when_loaded(experts: Any, is_interleaved: bool) -> None:
    matrices, quantization = PackedMatrices(Report()), _sglang_packing.quantization_of(experts)
    activation = {"interleaved": is_interleaved}
    _sglang_packing.pack_when_loaded(experts, matrices, quantization, activation)


def _build_model(original: Callable[..., Any], config: Any, *rest: Any, **more: Any) -> Any:
    model = original(config, *rest, **more)
    with at_start_up():
        decoder = Decoder(config.hf_config, config.dtype)
        _require_plain(model, decoder.family)
        _require_whole(model, decoder)
        _keep_as_loaded(model, decoder.family, config.dtype)
    model.isobit = ExactModel(model, model.model.embed_tokens, decoder, config.vocab_size)
    return model


@torch.no_grad()
def _forward(model: Any, input_ids: Tensor, positions: Tensor, forward_batch: Any) -> Any:
    exact = model.isobit
    hidden = exact.run(exact.embed(input_ids), positions, get_attn_backend().attends)
    if forward_batch.forward_mode.is_decode():
        return model.logits_processor(input_ids, hidden, model.lm_head, forward_batch)
    with _sglang_sampling.ExactLogSoftmax():
        return model.logits_processor(input_ids, hidden, model.lm_head, forward_batch)


def _warm_up(exact: ExactModel, device: torch.device) -> None:
    def logits_of(hidden: Tensor) -> Tensor:
        logits = exact.compute_logits(hidden).float()
        ops.log_probs(logits)
        return logits

    most = get_schedule()
    tokens = (
        most.chunked_prefill_size
        if (most.chunked_prefill_size or 0) > 0
        else most.max_prefill_tokens
    )
    limits = Limits(tokens, most.max_running_requests or _USUAL_REQUESTS, most.page_size)
    warm_up(exact.run_with, logits_of, limits, device, are_caches_apart=True)


def _load_model(original: Callable[[Any], None], runner: Any) -> None:
    with at_start_up():
        _sglang_settings.require_resolved(runner.server_args, runner.model_config)
    original(runner)
    model = runner.model
    for module in model.modules():
        kind = type(getattr(module, "quant_method", None)).__name__
        if kind == "UnquantizedFusedMoEMethod" and is_lossless_on():
            _sglang_packing.pack_bf16(module, PackedMatrices(Report()))
    with at_start_up():
        model.isobit.find_weights()
    if runner.device != "cpu":  # There SGLang runs only in the tests.
        _warm_up(model.isobit, model.model.norm.weight.device)
    model.forward = functools.partial(_forward, model)
    processor = model.logits_processor
    processor._compute_lm_head = lambda hidden, *_, **__: model.isobit.compute_logits(hidden)
    prompts = processor.input_logprob_processor
    prompts.enable_fast_input_logprobs = False
    # Memory that is lent by the CUDA graphs must not hold anything that a kernel keeps.
    prompts._can_borrow_logprob_memory = lambda **_: False


def _build_backend(_: Any, *, model_runner: Any, **__: Any) -> Backend:
    with at_start_up():
        backend = Backend(model_runner)
    model_runner.model.isobit.announce()
    return backend


@functools.cache
def install() -> None:
    # SGLang's own HookRegistry would log a missing hook and go on without it.
    _sglang_settings.install()
    _sglang_sampling.install()
    _sglang_packing.install()
    executor = "sglang.srt.model_executor"
    wrap("sglang.srt.model_loader.loader", "_initialize_model", _build_model)
    wrap(f"{executor}.model_runner:ModelRunner", "load_model", _load_model)
    setup = f"{executor}.model_runner_components.attention_backend_setup"
    wrap(setup, "_build_resolved_backend", _build_backend)

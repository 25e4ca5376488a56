"""ISOBIT_ENGINE=exact in vLLM.

vLLM schedules, loads the weights and owns the cache. The model's forward pass is isobit's exact
step on those weights, and the log-probabilities and the sampling are isobit's too.
"""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from vllm import ModelRegistry, envs
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.platforms import current_platform

from isobit import ops
from isobit._frameworks import Tensor
from isobit._published import Quantization
from isobit.engines import _vllm_packing
from isobit.engines._exact_model import ExactModel, at_start_up, skip
from isobit.engines._packing import PackedMatrices, is_lossless_on
from isobit.engines._startup import Report, wrap
from isobit.engines._vllm_attention import Backend, attend
from isobit.exact import _parts
from isobit.exact._decoder import Attend, Decoder, inexact
from isobit.exact._warm_up import Limits, warm_up

_RUNNER = "VLLM_USE_V2_MODEL_RUNNER"
# These leave a checkpoint's tensors as they are, until they are told that loading has ended.
_METHODS = (
    "UnquantizedEmbeddingMethod",
    "UnquantizedLinearMethod",
    "UnquantizedFusedMoEMethod",
    "Fp8LinearMethod",
    "Fp8MoEMethod",
    "CompressedTensorsLinearMethod",
    "CompressedTensorsW8A8Fp8MoEMethod",
)
# A setting, the values with which it is exact, and what any other value turns on.
_SETTINGS: tuple[tuple[str, tuple[object, ...], str], ...] = (
    ("parallel_config.tensor_parallel_size", (1,), "tensor parallelism"),
    ("parallel_config.pipeline_parallel_size", (1,), "pipeline parallelism"),
    ("parallel_config.data_parallel_size", (1,), "data parallelism"),
    ("parallel_config.prefill_context_parallel_size", (1,), "context parallelism"),
    ("parallel_config.enable_eplb", (False,), "the balancing of experts"),
    ("speculative_config", (), "speculative decoding"),
    ("lora_config", (), "LoRA"),
    ("kv_transfer_config", (), "a cache that comes from elsewhere"),
    ("watermark_config", (), "watermarking"),
    ("attention_config.backend", (), "another attention backend"),
    ("kernel_config.moe_backend", ("auto",), "another MoE backend"),
    ("cache_config.cache_dtype", ("auto",), "a cache of another dtype"),
    ("offload_config.uva.cpu_offload_gb", (0,), "offloading"),
    ("offload_config.prefetch.offload_group_size", (0,), "offloading"),
    ("model_config.runner_type", ("generate",), "pooling"),
    ("model_config.logprobs_mode", ("raw_logprobs", "raw_logits"), "scoring after the filters"),
    ("model_config.return_sampling_mask", (False,), "the sampling mask"),
    ("model_config.enable_return_routed_experts", (False,), "returning the routed experts"),
    ("model_config.disable_sliding_window", (False,), "a model without its window"),
)


def _configure(original: Callable[..., None], config: Any) -> None:
    model = config.model_config
    if model is None:
        return original(config)
    with at_start_up():
        for path, allowed, part in _SETTINGS:
            value = functools.reduce(lambda x, key: getattr(x, key, None), path.split("."), config)
            if value is not None and value not in allowed:
                raise inexact(f"{part} ({path.rpartition('.')[2]})")
        if model.head_dtype not in (None, model.dtype):
            raise inexact("a head of another dtype (head_dtype)")
        if current_platform.is_cpu():
            raise inexact("vLLM's build for the CPU")
        Decoder(model.hf_config, model.dtype)
    # torch.compile would find nothing to fuse, and without it a CUDA graph must be whole.
    compilation = config.compilation_config
    compilation.mode = CompilationMode.NONE
    if compilation.cudagraph_mode not in (CUDAGraphMode.NONE, CUDAGraphMode.FULL):
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
    config.kernel_config.enable_flashinfer_autotune = False
    return original(config)


def _attention_of(layer: Any) -> Any:
    return (layer.self_attn if hasattr(layer, "self_attn") else layer.attn).attn


class _Model(ExactModel):
    def __init__(self, model: Any, decoder: Decoder, vocabulary: int, limits: Limits) -> None:
        super().__init__(model, model.embed_input_ids, decoder, vocabulary)
        self._limits = limits

    def find_attention(self) -> None:
        self._attends: list[Attend] = []
        for index, layer in enumerate(self._model.model.layers):
            attention = _attention_of(layer)
            # vLLM frees the pages that lie before its own window.
            if attention.sliding_window not in (None, self._decoder.windows[index]):
                raise inexact(f"vLLM's window of {attention.sliding_window} in layer {index}")
            if attention.kv_cache_dtype != "auto":
                raise inexact(f"the checkpoint's cache of {attention.kv_cache_dtype}")
            self._attends.append(functools.partial(attend, attention.layer_name))

    def warm_up(self) -> None:
        device = self._head.weight.device
        if device.type != "cpu":  # There vLLM runs only in the tests.
            warm_up(self.run_with, self.compute_logits, self._limits, device)

    def forward(
        self, input_ids: Tensor, positions: Tensor, inputs_embeds: Tensor | None = None, **_: Any
    ) -> Tensor:
        x = self.embed(input_ids) if inputs_embeds is None else inputs_embeds
        return self.run(x, positions, self._attends)


def _keep_as_loaded(model: Any) -> None:
    """vLLM would rearrange or requantise the weights for its own kernels."""
    for name, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        if method is None or name.endswith("attn.attn"):
            continue
        kind, quantization = type(method).__name__, _vllm_packing.quantization_of(module)
        if kind not in _METHODS and not quantization:
            raise inexact(f"{name}, whose weights are run by {kind},")
        method.process_weights_after_loading = skip
        if quantization or (kind == "UnquantizedFusedMoEMethod" and is_lossless_on()):
            _pack_when_loaded(module, quantization)


def _pack_when_loaded(experts: Any, quantization: Quantization | None) -> None:
    method, matrices = experts.quant_method, PackedMatrices(Report())
    if quantization:
        pack = functools.partial(matrices.pack_codes, quantization=quantization)
        method.process_weights_after_loading = pack
    else:
        _vllm_packing.take_bf16(method, matrices)


def _build_model(original: Callable[..., Any], *, vllm_config: Any, **more: Any) -> Any:
    model, config = original(vllm_config=vllm_config, **more), vllm_config.model_config
    with at_start_up():
        decoder, kind = Decoder(config.hf_config, config.dtype), type(model)
        home = f"vllm.model_executor.models.{decoder.family}"
        if kind.__module__ != home or not kind.__name__.endswith("ForCausalLM"):
            raise inexact(f"the model's class, {kind.__name__},")
        if model.logits_processor.scale != 1 or model.logits_processor.soft_cap:
            raise inexact("a scale on the logits")
        _keep_as_loaded(model)
        most, page = vllm_config.scheduler_config, vllm_config.cache_config.block_size
        limits = Limits(most.max_num_batched_tokens, most.max_num_seqs, page)
        model.isobit = exact = _Model(model, decoder, config.get_vocab_size(), limits)
    model.forward, model.compute_logits = exact.forward, exact.compute_logits
    return model


def _finish_loading(original: Callable[..., None], model: Any, *rest: Any, **more: Any) -> None:
    original(model, *rest, **more)
    with at_start_up():
        model.isobit.find_attention()
        model.isobit.find_weights()
    model.isobit.warm_up()
    model.isobit.announce()


_signature = functools.cache(inspect.signature)


def _sample(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """vLLM applies its biases, penalties and masks, which treat each logit by itself."""
    call = _signature(original).bind(*arguments, **keywords).arguments
    sampler, _ = call.pop("self"), call.pop("return_logprobs", None)
    logits = sampler.apply_sampling_params(**call, skip_top_k_top_p=True)
    states, rows, on_host = (
        sampler.sampling_states,
        call["expanded_idx_mapping"],
        call["idx_mapping_np"],
    )
    if not states.temperature.np[on_host].any():
        return _parts.likeliest(logits), logits
    neutral = {"top_k": states.vocab_size, "top_p": 1, "min_p": 0}
    # All the filters or none, so that there are only two kernels.
    filters = {}
    if any((getattr(states, name).np[on_host] != value).any() for name, value in neutral.items()):
        filters = {name: getattr(states, name).gpu[rows] for name in neutral}
    seeds, temperature = states.seeds.gpu[rows], states.temperature.gpu[rows]
    return ops.sample(logits, seeds, call["pos"] + 1, temperature, **filters), logits


@functools.cache
def install() -> None:
    # vLLM 0.26 has an older model runner too, with another sampler.
    if _RUNNER in envs.environment_variables and os.environ.setdefault(_RUNNER, "1") != "1":
        raise SystemExit(f"isobit: vLLM's older model runner is not exact; unset {_RUNNER}")
    os.environ["VLLM_DEEP_GEMM_WARMUP"] = "skip"
    _vllm_packing.install()
    # vLLM 0.35 would give Llama to transformers' classes.
    llama = "LlamaForCausalLM"
    ModelRegistry.register_model(llama, f"vllm.model_executor.models.llama:{llama}")
    loader, sampling = "vllm.model_executor.model_loader.base_loader", "vllm.v1.worker.gpu.sample"
    wrap("vllm.config:VllmConfig", "__post_init__", _configure)
    wrap(loader, "initialize_model", _build_model)
    wrap(loader, "process_weights_after_loading", _finish_loading)
    # vLLM would pad MXFP4 experts to the sizes that its own kernels take.
    padding = "mxfp4_round_up_hidden_size_and_intermediate_size"
    wrap(
        "vllm.model_executor.layers.quantization.mxfp4", padding, lambda _, __, h, i, **___: (h, i)
    )
    attention = "vllm.model_executor.layers.attention.attention"
    wrap(attention, "get_attn_backend", lambda *_, **__: Backend)
    wrap(f"{sampling}.sampler:Sampler", "sample", _sample)
    for name in ("apply_temperature", "apply_min_p"):
        wrap(f"{sampling}.states:SamplingStates", name, skip)
    for module in ("logprob", "prompt_logprob"):
        # Only some versions name it in the second.
        with contextlib.suppress(*[AttributeError] * (module != "logprob")):
            wrap(f"{sampling}.{module}", "compute_token_logprobs", lambda _, *x: ops.log_probs(*x))

"""The settings and requests with which SGLang is exact.

SGLang has hundreds of settings. In a group that can change what is computed, one that isn't named
here must keep its default, so a setting that a later version adds is refused too.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.arg_groups.arg_utils import namespace_of
from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolving_view
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.utils.aiter import use_aiter

from isobit.engines._exact_model import at_start_up, refusal
from isobit.engines._startup import wrap
from isobit.exact._decoder import Decoder, inexact

_CHOSEN = {
    # No kernel of Triton's two runs. With them SGLang keeps the plain layouts of cache and weights.
    "attention_backend": "triton",
    "moe_runner_backend": "triton",
    "disable_shared_experts_fusion": True,
    "disable_hybrid_swa_memory": True,
    "disable_flashinfer_autotune": True,
    "disable_prefill_cuda_graph": True,
}
# SGLang won't build these experts for Triton's runner.
_RUNNERS = {"modelopt_fp4": "marlin", "gptq_marlin": "auto", "awq_marlin": "auto"}
# For each group: what its settings turn on, and a pattern for those that change no bit.
_GROUPS = {
    "parallel": ("parallelism", r"nccl_port|dist_.*|gated_launch_port|enable_p2p_check"),
    "spec": ("speculative decoding", ""),
    "lora": ("LoRA", ""),
    "disagg": ("disaggregation", ""),
    "exec.offload": ("offloading", ""),
    "exec.overlap": ("overlapping the halves of a batch", ""),
    "exec.dllm": ("diffusion", ""),
    "exec.deterministic": ("SGLang's own deterministic mode", ""),
    "exec.moe": ("another way to run the experts", ""),
    "exec.kernel": ("another kernel", r"grammar_backend"),
    "exec.features": ("a feature", r"enable_custom_logit_processor"),
    "exec.graph": (
        "another kind of graph",
        r"disable_.*|cuda_graph_(max_)?bs_decode|enable_(profile_cuda_graph|cudagraph_gc)",
    ),
    "memory": ("another kind of cache", r"radix_eviction_policy.*|disable_radix_cache"),
    "observability": (
        "a hook on the layers",
        r"(?!forward_hooks|debug_tensor|kv_canary|msprobe).*",
    ),
    "model": (
        "another way to load or run the model",
        r"model_path|revision|trust_remote_code|download_dir|model_checksum|context_length|dtype"
        r"|json_model_override_args|load_format|model_loader_extra_config|weight_loader_.*",
    ),
}
_PARTS = {"kv_cache_dtype": "a cache of another dtype", "is_embedding": "pooling"}
_LOAD_FORMATS = ("auto", "safetensors", "pt", "dummy")
# A request's attribute, its value when it isn't used, and what it asks for.
_REQUESTS = (
    ("bidir_prefix_len", -1, "attention that isn't causal"),
    ("decision_layout", None, "attention that isn't causal"),
    ("input_embeds", None, "a prompt of embeddings"),
    ("positional_embed_overrides", None, "a prompt of embeddings"),
    ("return_sampling_mask", False, "the sampling mask"),
)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _changed(settings: Any) -> Iterator[tuple[str, str]]:
    """The group and the name of each setting that the user has changed."""
    defaults = type(settings)(model_path=settings.model_path)
    for name, group in namespace_of(type(settings)).items():
        default = getattr(defaults, name)
        if getattr(settings, name) not in (default, _CHOSEN.get(name, default)):
            yield group, name


def _refuse_others(settings: Any) -> None:
    for group, name in _changed(settings):
        if group in _GROUPS and not re.fullmatch(_GROUPS[group][1], name):
            raise inexact(f"{_PARTS.get(name, _GROUPS[group][0])} ({_flag(name)})")
    if settings.load_format not in _LOAD_FORMATS:
        raise inexact(f"--load-format {settings.load_format}")
    if use_aiter():
        raise inexact("AITER (SGLANG_USE_AITER)")


def _runner_for(config: Any) -> dict[str, str]:
    return {"moe_runner_backend": _RUNNERS.get(config.quantization, "triton")}


def _resolve(original: Callable[[Any], None], settings: Any) -> None:
    with at_start_up():
        _refuse_others(settings)
    declare_resolution(settings, "isobit", **_CHOSEN)
    original(settings)


def _check_model(settings: Any, adjust: Callable[[Any], None]) -> None:
    """Before SGLang adjusts its settings to the model, and finds some other fault with them."""
    config, device = model_config_of(settings), resolving_view(settings).device
    with at_start_up():
        Decoder(config.hf_config, config.dtype)
        if device not in ("cuda", "cpu"):
            raise inexact(f"the device {device}")
    declare_resolution(settings, "isobit", **_runner_for(config))
    adjust(settings)


def require_resolved(settings: Any, config: Any) -> None:
    """A program that calls `launch_server` itself resolves the settings before any plugin loads."""
    _refuse_others(settings)
    for name, value in (_CHOSEN | _runner_for(config)).items():
        if (found := getattr(resolving_view(settings), name)) != value:
            raise ValueError(
                f"SGLang has set {_flag(name)} to {found}, but it must be {value}. Call "
                "sglang.srt.plugins.load_plugins() before you launch the server"
            )


def _admit(original: Callable[..., None], scheduler: Any, request: Any) -> None:
    for name, unused, part in _REQUESTS:
        if getattr(request, name) != unused:
            scheduler._reject_bad_request(request, refusal(inexact(f"{part} ({name})")))
            return
    original(scheduler, request)


def install() -> None:
    wrap("sglang.srt.arg_groups.pipeline", "run_resolution_pipeline", _resolve)
    register_resolution_hook("handle_model_specific_adjustments")(_check_model)
    wrap("sglang.srt.managers.scheduler:Scheduler", "_finish_generate_request", _admit)
    beams = refusal(inexact("beam search (beam_width)"))
    wrap(
        "sglang.srt.beam_search.coordinator:BeamCoordinator", "validate_and_init", lambda *_: beams
    )

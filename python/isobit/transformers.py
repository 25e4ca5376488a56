"""isobit in Hugging Face transformers, as an exact whole model or as the experts alone.

`make_exact` is the first. Importing this registers the second:

import isobit.transformers
model = AutoModelForCausalLM.from_pretrained(name, experts_implementation="isobit")
"""

import contextvars
import functools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel, modeling_utils
from transformers.integrations import finegrained_fp8, moe
from transformers.quantizers.base import HfQuantizer

from isobit import _packed_loading, ops, torch_ops  # noqa: F401 (A trace can't register them.)
from isobit._experts_modules import BLOCK, Layer, has_hook, layer_of
from isobit._frameworks import Tensor
from isobit._pack import pack
from isobit._packed import Packed
from isobit.exact._in_transformers import make_exact as make_exact
from isobit.exact._parts import log_probs as log_probs

NAME = "isobit"

_WAYS_TO_FILES = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
_source = contextvars.ContextVar[dict[str, Any]]("source")


def _checked(experts: Any) -> Layer:
    """The check is made again whenever the module has changed."""
    known: tuple[object, Layer] | None = getattr(experts, "_isobit", None)
    if known and torch.compiler.is_compiling():
        return known[1]
    public = {key: value for key, value in vars(experts).items() if key[0] != "_"}
    public["_apply_gate"] = vars(experts).get("_apply_gate")
    now = (public, dict(experts._modules), [*experts._parameters, *experts._buffers])
    if known and known[0] == now:
        return known[1]
    try:
        layer = layer_of(experts)
    except ValueError as error:
        raise ValueError(
            f"experts_implementation={NAME!r} can't run {type(experts).__name__}: {error}"
        ) from None
    experts._isobit = (now, layer)
    return layer


def _by_rows(experts: Any, name: str) -> Tensor | Packed:
    """Weights as [experts, outputs, inputs]."""
    if getattr(experts, name).dtype == torch.int8:  # MXFP4, in a model of FP8.
        scales = getattr(experts, f"{name}_scale_inv").data
        with torch.inference_mode(scales.is_inference()):
            packed = pack(getattr(experts, name).data, "mxfp4", scales=scales)
            _packed_loading.hold(experts, name, packed)
    weights = getattr(experts, name)
    if form := getattr(experts, "_isobit_forms", {}).get(name):
        return Packed(weights, form)
    if not experts.is_transposed:
        return weights
    may_move = type(weights) is torch.nn.Parameter and not torch.compiler.is_compiling()
    if may_move and weights.stride(1) != 1:
        # The parameter keeps its shape and values, and its bytes move once to where the tuned
        # kernels read them.
        with torch.inference_mode(weights.is_inference()):
            weights.data = weights.data.mT.contiguous().mT
    return weights.mT


class _ForwardOnly(torch.autograd.Function):
    """A backward pass through this is an error. A plain call would cut the gradient in silence."""

    @staticmethod
    def forward(_: Any, options: dict[str, Any], *tensors: Tensor) -> Tensor:
        return ops.fused_experts(*tensors[:5], **options)

    @staticmethod
    def backward(*_: Any) -> NoReturn:
        raise RuntimeError("isobit.fused_experts has no backward pass")


def _run(experts: Any, layer: Layer, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    w1, w2 = _by_rows(experts, layer.first), _by_rows(experts, "down_proj")
    more: dict[str, Any] = {}
    if experts.has_bias:
        more["w1_bias"] = getattr(experts, f"{layer.first}_bias")
        more["w2_bias"] = experts.down_proj_bias
    # Tuning tables have the layer with f32 scales and router weights.
    options = layer.options
    if not isinstance(w2, Packed) and w2.element_size() == 1:
        more["w1_scale"] = getattr(experts, f"{layer.first}_scale_inv").float()
        more["w2_scale"] = experts.down_proj_scale_inv.float()
        options = {**options, "block_shape": [BLOCK, BLOCK]}
    weights = weights.float()
    if torch.is_grad_enabled():
        tensors = (x, w1, w2, weights, ids, *more.values())
        return _ForwardOnly.apply({**options, **more}, *tensors)  # type: ignore[no-untyped-call]
    return ops.fused_experts(x, w1, w2, weights, ids, **options, **more)


def experts_forward(
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    layer = _checked(experts)
    if not layer.is_normed:
        return _run(experts, layer, hidden_states, top_k_index, top_k_weights)
    # The model's own norm needs each expert's output, so each slot is a row of its own.
    ids = top_k_index.reshape(-1, 1)
    rows = hidden_states.repeat_interleave(top_k_index.shape[1], 0)
    outputs = _run(experts, layer, rows, ids, torch.ones_like(ids, dtype=torch.float32))
    normed = experts._apply_post_expert_norm(outputs, ids[:, 0].clamp(max=experts.num_experts - 1))
    weighted = normed.unflatten(0, top_k_index.shape).float() * top_k_weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)


def _without_hooks(module: torch.nn.Module, name: str = "") -> Iterator[str]:
    """The classes of the routed experts in `module` that transformers runs only by itself."""
    if has_hook(module) or "shared" in name:
        return
    inner = [kind for key, child in module.named_children() for kind in _without_hooks(child, key)]
    yield from inner
    is_experts = name == "experts" or re.search("(Experts|Mo[eE])$", type(module).__name__)
    if is_experts and not inner and not any(map(has_hook, module.modules())):
        yield type(module).__name__


def _check_model(model: Any, is_chosen: Callable[[Any], bool]) -> None:
    """Refuses or reports, before any forward pass, the experts that isobit would not run."""
    parts = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    if not any(is_chosen(each.config) for each in parts):
        return
    for module in model.modules():
        if has_hook(module) and is_chosen(module.config):
            _checked(module)
    for kind in dict.fromkeys(_without_hooks(model)):
        warnings.warn(
            f"experts_implementation={NAME!r} is not used for {kind}: this version of transformers "
            "has no hook there, and runs those experts itself",
            stacklevel=1,
        )


def _uses_isobit(config: Any) -> bool:
    return getattr(config, "_experts_implementation", None) == NAME


def _refuse_if_packed(model: Any, action: str) -> None:
    if any(hasattr(module, "_isobit_forms") for module in model.modules()):
        raise ValueError(f"isobit has packed this model's experts, so it can't be {action}")


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a method with the decorated function, which gets the method first."""

    def replace(function: Callable[..., Any]) -> None:
        method = getattr(owner, name)

        @functools.wraps(method)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            return function(method, *arguments, **keywords)

        setattr(owner, name, wrapper)

    return replace


# transformers tells an implementation nothing until a forward pass, and nothing at all of experts
# with no hook. So these are the moments at which a model is built, quantised or switched.
@_around(PreTrainedModel, "post_init")
def _after_building(method: Callable[..., Any], model: Any) -> None:
    method(model)
    _check_model(model, _uses_isobit)


@_around(HfQuantizer, "preprocess_model")
def _after_quantizing(
    method: Callable[..., Any], quantizer: Any, model: Any, *arguments: Any, **keywords: Any
) -> Any:
    result = method(quantizer, model, *arguments, **keywords)
    _check_model(model, _uses_isobit)
    return result


@_around(PreTrainedModel, "set_experts_implementation")
def _before_switching(method: Callable[..., Any], model: Any, experts_implementation: Any) -> None:
    is_whole = not isinstance(experts_implementation, dict)
    names = [experts_implementation] if is_whole else experts_implementation.values()
    if any(name != NAME for name in names):
        _refuse_if_packed(model, "switched to another implementation")
    _check_model(model, lambda _: NAME in names)
    method(model, experts_implementation)


def _from_pretrained(kind: Any, pretrained_model_name_or_path: Any, *rest: Any, **more: Any) -> Any:
    """transformers doesn't tell the choice of a quantiser where the model's files are."""
    where = {key: more[key] for key in _WAYS_TO_FILES if key in more}
    token = _source.set({"model": pretrained_model_name_or_path, **where})
    try:
        return _own_from_pretrained(kind, pretrained_model_name_or_path, *rest, **more)
    finally:
        _source.reset(token)


_own_from_pretrained = vars(PreTrainedModel)["from_pretrained"].__func__
functools.update_wrapper(_from_pretrained, _own_from_pretrained)
PreTrainedModel.from_pretrained = classmethod(_from_pretrained)  # type: ignore[method-assign, assignment]


@_around(modeling_utils, "get_hf_quantizer")
def _choose_quantizer(
    function: Callable[..., Any], config: Any, quantization_config: Any, *rest: Any, **more: Any
) -> Any:
    """A quantization_config that the caller gives, such as one that dequantises, is obeyed."""
    is_ours = _uses_isobit(config) and quantization_config is None
    source = _source.get({"model": config.name_or_path})
    if not is_ours or (quantizer := _packed_loading.quantizer_for(config, **source)) is None:
        return function(config, quantization_config, *rest, **more)
    device_map = rest[0] if rest else more["device_map"]
    return quantizer, config, device_map


@_around(modeling_utils, "convert_and_load_state_dict_in_model")
def _load_weights(function: Callable[..., Any], model: Any, state_dict: Any, **more: Any) -> Any:
    def load(state: Any) -> Any:
        return function(model, state, **more)

    quantizer = more["load_config"].hf_quantizer if "load_config" in more else more["hf_quantizer"]
    if not isinstance(quantizer, _packed_loading.Quantizer):
        return load(state_dict)
    return _packed_loading.load(model, state_dict, quantizer.quantization, load)


@_around(PreTrainedModel, "save_pretrained")
def _before_saving(method: Callable[..., Any], model: Any, *rest: Any, **more: Any) -> Any:
    _refuse_if_packed(model, "saved")
    return method(model, *rest, **more)


# The first releases of version 5 take only their own names.
@_around(PreTrainedModel, "get_correct_experts_implementation")
def _accept_name(method: Callable[..., Any], model: Any, requested_experts: Any) -> Any:
    return NAME if requested_experts == NAME else method(model, requested_experts)


moe.ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
# They give no choice for FP8 experts either.
if hasattr(finegrained_fp8, "ALL_FP8_EXPERTS_FUNCTIONS"):
    finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, experts_forward)

"""Loads a 4-bit checkpoint into a model of transformers, whose experts stay in 4 bits.

transformers has its own rules for each family, which rename a checkpoint's tensors and stack its
experts. So that they needn't be repeated here, each expert's weight goes through them as a number.
Where the numbers end up tells which tensors to pack together.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.base import HfQuantizer
from transformers.utils.hub import cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from isobit import _core, _published
from isobit._experts_modules import has_hook
from isobit._frameworks import Tensor
from isobit._model_files import MODELOPT, read_object
from isobit._pack import unpack
from isobit._packed import Packed
from isobit._published import Quantization, first_of, pack_published

_ORDERS = ("g_idx", "weight_g_idx")
_UNUSED = ("weight_shape", "input_scale", "input_global_scale")
_LEAVES = _published.CODES + _published.SCALES + _published.ZEROS + _published.GLOBAL_SCALES
# gpt-oss stacks its experts, and joins a tensor's name to its layer's by an underscore.
_NAME = re.compile(rf"(.*)\.({'|'.join(_LEAVES + _ORDERS + _UNUSED)})|(.*_proj)_(blocks|scales)")
_EXPERT = re.compile(r"\bexperts\.\d+\.")
_TRANSPOSED = ("gptq", "gptq_v2", "awq")
_EXACT_NUMBERS = 256  # That a bf16 holds.

# By the name of each, the tensors of one linear layer. They are read when they are indexed.
Leaves = dict[str, Any]


class _Settings(QuantizationConfigMixin):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        vars(self).update({"quant_method": "modelopt", **settings})


class Quantizer(HfQuantizer):
    """Takes the place of transformers' own, which would dequantise the experts."""

    def __init__(self, settings: Mapping[str, Any], quantization: Quantization) -> None:
        super().__init__(_Settings(settings))
        self.quantization = quantization

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        """It lets the numbers that stand for experts have other shapes than the model's."""
        return ".experts." in param_name and model.get_parameter_or_buffer(param_name).dim() == 3

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        is_packed = param.dim() == 3 and ".experts." in param_name
        return 0.6 if is_packed else float(param.element_size())


def _modelopt_settings(model: Any, where: Mapping[str, Any]) -> Any:
    if not model or Path(model).is_file():
        return None
    lenient = ("missing_entries", "connection_errors", "gated_repo")
    options = {f"_raise_exceptions_for_{name}": False for name in lenient}
    found = cached_file(model, MODELOPT, **where, **options)
    return found and read_object(Path(found)).get("quantization")


def quantizer_for(config: Any, model: Any, **where: Any) -> Quantizer | None:
    """`model` is a folder or a name on the Hub, and `where` has from_pretrained's ways to it."""
    fields = config.to_dict()
    settings = fields.get("quantization_config") or fields.get("text_config", {}).get(
        "quantization_config"
    )
    settings = settings or _modelopt_settings(model, where)
    found = _core.weight_format(json.dumps({"quantization_config": settings}, default=str))
    if found.name.endswith(("desc_act", "actorder")):
        raise ValueError(f"isobit doesn't read act-order checkpoints, and this is {found.name}")
    # Beside FP8 layers, transformers loads MXFP4 experts as they are.
    if not found.packed_from or settings.get("quant_method") == "fp8":
        return None
    _published.refuse_rotations(settings)
    return Quantizer(
        settings, Quantization(found.packed_from, found.group or None, found.has_zeros)
    )


def quantised_layers(state: dict[str, Any]) -> dict[str, Leaves]:
    """Takes them out of `state`. Each goes by the name of the weight that it stands for."""
    layers: dict[str, dict[str, str]] = {}
    for match in filter(None, map(_NAME.fullmatch, state)):
        name = f"{match[1]}.weight" if match[1] else match[3]
        layers.setdefault(name, {})[match[2] or match[4]] = match[0]
    for name, keys in layers.items():
        # Plain weights are called "weight" too.
        has_codes = any(leaf in keys for leaf in _published.CODES if leaf != "weight")
        if has_codes and not first_of(_published.SCALES, keys):
            raise ValueError(f"the checkpoint has the codes of {name}, but not their scales")
    return {
        name: {leaf: state.pop(key) for leaf, key in keys.items()}
        for name, keys in layers.items()
        if first_of(_published.CODES, keys) and first_of(_published.SCALES, keys)
    }


@contextlib.contextmanager
def _reading(name: str, quantization: Quantization) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"isobit can't read {name} as {quantization.format}: {error}") from None


def _pack(tensors: Leaves, quantization: Quantization) -> Packed:
    # A symmetric checkpoint may store its one zero point.
    zeros = None if quantization.has_zeros else first_of(_published.ZEROS, tensors)
    if zeros is not None and (zeros != zeros.flatten()[:1]).any():
        raise ValueError("the config says that it is symmetric, but its zero points vary")
    return pack_published(tensors, quantization)


def _read(leaves: Leaves, device: Any = "cpu") -> Leaves:
    return {name: each[...].to(device) for name, each in leaves.items() if name not in _UNUSED}


def joined(experts: list[list[Leaves]], quantization: Quantization, device: Any) -> Leaves:
    """The tensors of all the experts. Each has one layer, or a gate and an up."""
    outputs = -1 if quantization.format in _TRANSPOSED else 0

    def join(name: str, parts: list[Leaves]) -> Tensor:
        tensors = [part[name] for part in parts]
        if name in _published.GLOBAL_SCALES:
            return torch.cat([each.reshape(1) for each in tensors])
        if name in _published.ZEROS and len(parts) > 1 and _rows(parts[0], outputs) % 8:
            raise ValueError("the zeros of gate and up can't be joined in the middle of a word")
        return torch.stack(tensors) if name in _ORDERS else torch.cat(tensors, outputs)

    read = [[_read(part, device) for part in parts] for parts in experts]
    for number, parts in enumerate(read):
        for part in parts:
            if (found := _contents(part)) != (first := _contents(read[0][0])):
                raise ValueError(f"expert {number} has {found}, but the first has {first}")
    return {name: torch.stack([join(name, parts) for parts in read]) for name in read[0][0]}


def _contents(leaves: Leaves) -> str:
    return ", ".join(
        f"{name} {leaves[name].dtype}{list(leaves[name].shape)}" for name in sorted(leaves)
    )


def _rows(leaves: Leaves, outputs: int) -> int:
    scales: Tensor = first_of(_published.SCALES, leaves)
    return int(scales.shape[outputs])


def hold(experts: Any, name: str, packed: Packed) -> None:
    """Has the parameter `name` hold these weights' storage, which then moves with the module."""
    storage = torch.nn.Parameter(packed.storage, requires_grad=False)
    vars(storage)["_is_hf_initialized"] = True
    setattr(experts, name, storage)
    experts._isobit_forms = {**getattr(experts, "_isobit_forms", {}), name: packed._form}


def _packed_experts(
    experts: Any, numbers: Tensor, layers: list[Leaves], quantization: Quantization
) -> Packed:
    # transformers 5.0 casts some of the numbers to the model's dtype.
    if numbers.is_floating_point() and len(layers) > _EXACT_NUMBERS:
        raise ValueError("this checkpoint needs a later transformers")
    chosen = [[layers[i] for i in parts] for parts in numbers.long().flatten(1).tolist()]
    if "blocks" in chosen[0][0]:
        return _pack(_read(chosen[0][0], numbers.device), quantization)
    if len(chosen[0]) > 1 and not getattr(experts, "is_concatenated", True):
        raise ValueError(f"{type(experts).__name__} interleaves the checkpoint's gate and up")
    return _pack(joined(chosen, quantization, numbers.device), quantization)


def _shapes_of_experts(model: Any) -> dict[str, tuple[int, ...]]:
    """By the name of each parameter, with the inputs last."""
    return {
        f"{prefix}.{name}": tuple((weights.mT if experts.is_transposed else weights).shape)
        for prefix, experts in model.named_modules()
        if has_hook(experts)
        for name, weights in experts.named_parameters(recurse=False)
        if weights.dim() == 3
    }


def _require_shape(packed: Packed, shape: tuple[int, ...]) -> None:
    """With a quantiser, transformers checks no shape."""
    if packed.shape != shape:
        raise ValueError(f"it is {list(packed.shape)}, but the config makes it {list(shape)}")


def load(
    model: Any, state: dict[str, Any], quantization: Quantization, original: Callable[..., Any]
) -> Any:
    """`original` loads a state as transformers does. Layers other than the experts are unpacked."""
    state, dtype = dict(state), model.config.dtype
    layers: list[Leaves] = []
    shapes = _shapes_of_experts(model)
    for name, leaves in quantised_layers(state).items():
        is_stacked = "blocks" in leaves
        if is_stacked or (shapes and _EXPERT.search(name)):
            state[name] = torch.full((1,) * (2 + is_stacked), len(layers), device="cpu")
            layers.append(leaves)
            continue
        with _reading(name, quantization):
            state[name] = unpack(_pack(_read(leaves), quantization), dtype)
    result = original(state)
    for name, shape in shapes.items():
        prefix, _, leaf = name.rpartition(".")
        experts, numbers = model.get_submodule(prefix), model.get_parameter(name)
        if min(numbers.shape[1:]) > 1:  # The checkpoint has these weights plain.
            continue
        with _reading(name, quantization):
            packed = _packed_experts(experts, numbers, layers, quantization)
            _require_shape(packed, shape)
        hold(experts, leaf, packed)
    return result

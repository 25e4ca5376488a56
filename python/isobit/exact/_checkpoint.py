"""Reads a checkpoint's tensors, a few at a time, into the forms that a framework gives them."""

import re
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor

from isobit import _packed_loading
from isobit._checkpoint import read_shards
from isobit._model_files import CONFIG, read_object
from isobit._pack import unpack
from isobit._packed import Packed
from isobit._published import Quantization, pack_published

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.(\w+)")
_KNOWN = re.compile(
    r"model\.(layers\.\d+|rotary_emb)\.|model\.(norm|embed_tokens)\.weight$|lm_head\."
)
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# These keep their own dtype in every framework.
_NOT_CAST = re.compile(r"scale|e_score_correction_bias")


class Checkpoint:
    def __init__(self, folder: Path, config: Any, dtype: torch.dtype) -> None:
        quantizer = _packed_loading.quantizer_for(config, folder)
        self._quantization, self._dtype = quantizer and quantizer.quantization, dtype
        self._homes: dict[str, Path] = {}
        for shard in read_shards(folder):
            for name in shard.entries:
                if self._homes.setdefault(name, shard.path) != shard.path:
                    raise ValueError(f"{name} is in both {self._homes[name]} and {shard.path}")
                if _KNOWN.match(f"model.{name}"):
                    raise ValueError(
                        f"{name} lacks the prefix 'model.', as in a checkpoint of a base model; "
                        "save the causal language model, with its head"
                    )
                if not _KNOWN.match(name):
                    raise ValueError(f"{name} belongs to a part that is not exact yet")

    def read(self, name: str) -> Tensor:
        if name not in self._homes:
            raise ValueError(f"the model lacks {name}")
        try:
            with safetensors.safe_open(self._homes[name], "pt") as file:
                tensor: Tensor = file.get_tensor(name)
        except safetensors.SafetensorError as error:
            raise ValueError(f"{self._homes[name]} is damaged: {error}") from None
        is_cast = tensor.is_floating_point() and tensor.element_size() > 1
        return tensor.to(self._dtype) if is_cast and not _NOT_CAST.search(name) else tensor

    def under(self, prefix: str) -> dict[str, Tensor | Packed]:
        """By the rest of their names. Experts are stacked, and packed if they have 4 bits."""
        names = (name for name in self._homes if name.startswith(prefix))
        tensors = {name: self.read(name) for name in names}
        packed = _packed(tensors, self._quantization, self._dtype) if self._quantization else {}
        joined: dict[str, Tensor | Packed] = {**_stacked(tensors), **packed}
        return {name.removeprefix(prefix): each for name, each in joined.items()}


def _by_expert(named: dict[str, Any]) -> dict[str, list[list[Any]]]:
    """Takes out what is stored one expert at a time. Each expert then has a gate and an up, or a
    down, under the name of the stacked tensor."""
    found: dict[str, dict[int, dict[str, Any]]] = {}
    for match in filter(None, map(_EXPERT.fullmatch, list(named))):
        module, expert, projection, kind = match.groups()
        projection = _PROJECTIONS.get(projection, projection)
        stacked = "gate_up_proj" if projection in ("gate_proj", "up_proj") else projection
        experts = found.setdefault(f"{module}.{stacked}.{kind}", {})
        experts.setdefault(int(expert), {})[projection] = named.pop(match[0])
    for name, experts in found.items():
        count = 2 if "gate_up_proj" in name else 1
        if max(experts) >= len(experts) or any(len(each) != count for each in experts.values()):
            raise ValueError(f"the model lacks some experts' parts of {name}")
    return {
        name: [[parts[key] for key in sorted(parts)] for _, parts in sorted(experts.items())]
        for name, experts in found.items()
    }


def _packed(
    tensors: dict[str, Tensor], quantization: Quantization, dtype: torch.dtype
) -> dict[str, Packed]:
    """Takes out the layers of 4 bits. As in transformers, only experts stay packed."""
    layers, packed = _packed_loading.quantised_layers(tensors), {}
    for name, experts in _by_expert(layers).items():
        packed[name] = pack_published(
            _packed_loading.joined(experts, quantization, "cpu"), quantization
        )
    for name, leaves in layers.items():
        packed[name] = pack_published(leaves, quantization)
        if "blocks" not in leaves:
            tensors[name] = unpack(packed.pop(name), dtype)
    return packed


def _stacked(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for name, experts in _by_expert(tensors).items():
        if len({part.shape for parts in experts for part in parts}) > 1:
            raise ValueError(f"the experts' parts of {name} differ in their shapes")
        tensors[name] = torch.stack([torch.cat([*map(torch.atleast_1d, each)]) for each in experts])
    return tensors


def read_config(folder: Path) -> Any:
    """transformers fills in what the file leaves out, as it does for the engines."""
    values = read_object(folder / CONFIG)
    kind = values.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"{folder / CONFIG}: a decoder of model_type {kind!r} is not exact yet")
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(values)
    except Exception as error:  # Its checks have exceptions of their own.
        raise ValueError(f"{folder / CONFIG}: {error}") from None

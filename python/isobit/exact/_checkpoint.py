"""Reads a checkpoint's tensors, a few at a time, into the forms that a framework gives them."""

import re
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor

from isobit._checkpoint import read_shards
from isobit._model_files import CONFIG, read_object
from isobit.exact._weights import Tensors

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.(\w+)")
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# These keep their own dtype in every framework.
_NOT_CAST = re.compile(r"scale|e_score_correction_bias")


class Checkpoint:
    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._homes: dict[str, Path] = {}
        for shard in read_shards(folder):
            for name in shard.entries:
                if self._homes.setdefault(name, shard.path) != shard.path:
                    raise ValueError(f"{name} is in both {self._homes[name]} and {shard.path}")
        known = re.compile(
            r"model\.(layers\.\d+|rotary_emb)\.|model\.(norm|embed_tokens)\.weight$|lm_head\."
        )
        Tensors(
            "", [(name, torch.empty(0)) for name in self._homes if not known.match(name)]
        ).finish()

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

    def under(self, prefix: str) -> dict[str, Tensor]:
        names = (name for name in self._homes if name.startswith(prefix))
        return {name.removeprefix(prefix): self.read(name) for name in names}

    def layer(self, prefix: str) -> dict[str, Tensor]:
        return _stacked(self.under(prefix), prefix)


def _stacked(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """With experts that are stored one by one joined as a framework joins them."""
    groups: dict[tuple[str, str, str], dict[int, Tensor]] = {}
    for name in list(tensors):
        if found := _EXPERT.fullmatch(name):
            module, expert, projection, kind = found.groups()
            key = (module, _PROJECTIONS.get(projection, projection), kind)
            groups.setdefault(key, {})[int(expert)] = tensors.pop(name)
    for (module, projection, kind), experts in groups.items():
        name = f"{module}.{projection}.{kind}"
        if max(experts) >= len(experts) or len({each.shape for each in experts.values()}) > 1:
            raise ValueError(f"the experts of {prefix}{name} have gaps, or differ in their shapes")
        tensors[name] = torch.stack([experts.pop(index) for index in range(len(experts))])
    for module, _, kind in [key for key in groups if key[1] == "gate_proj"]:
        gate, up = (tensors.pop(f"{module}.{part}_proj.{kind}", None) for part in ("gate", "up"))
        if gate is None or up is None or gate.shape != up.shape:
            raise ValueError(f"gate and up of {prefix}{module} don't match in their {kind}")
        pair = [each[:, None] if each.dim() == 1 else each for each in (gate, up)]
        tensors[f"{module}.gate_up_proj.{kind}"] = torch.cat(pair, 1)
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

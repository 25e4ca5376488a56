"""Loads a Qwen3, Qwen2 or Llama checkpoint from a Hugging Face folder."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from isobit._checkpoint import read_shards
from isobit._model_files import CONFIG, model_folder, read_object
from isobit._safetensors import Shard
from isobit.edge._config import DecodeStepConfig, require_count
from isobit.edge._module import DecodeStep
from isobit.edge._rope import RopeScaling, require_positive, yarn_magnitude

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_FLOATS = ("BF16", "F16", "F32", "F64")

# What transformers assumes where config.json is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"rope_theta": 1e4},
    "qwen2": {"rope_theta": 1e4, "num_key_value_heads": 32},
    "qwen3": {"rope_theta": 1e4, "head_dim": 128, "num_key_value_heads": 32},
}
# The one value of each that the step implements. Absent or null means the same.
_REQUIRED = {
    "attention_bias": False,
    "hidden_act": "silu",
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
    "use_sliding_window": False,
}
_CONTEXT = "original_max_position_embeddings"
_YARN = ("beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim")
# What each type of RoPE reads. All of them read the first's keys.
_ROPE_KEYS = {
    "default": ("rope_type", "type", "rope_theta", "partial_rotary_factor"),
    "linear": ("factor",),
    "llama3": ("factor", _CONTEXT, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _CONTEXT, *_YARN),
}


class Pretrained(NamedTuple):
    step: DecodeStep
    embedding: Tensor  # [vocab, hidden]. A token's row is the step's `x`.


def _require(values: Mapping[str, Any], required: Mapping[str, Any], prefix: str = "") -> None:
    for key, supported in required.items():
        if values.get(key) not in (None, supported):
            raise ValueError(f"{prefix}{key} is {values[key]!r}, which the decode step lacks")


def _rope_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 keeps them in rope_parameters. It prefers the older rope_scaling."""
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(values.get(key) or {}, dict):
            raise ValueError(f"{key} must be an object, not {values[key]!r}")
    key = "rope_scaling" if values.get("rope_scaling") else "rope_parameters"
    rope = {name: value for name, value in (values.get(key) or {}).items() if value is not None}
    _require(rope, {"partial_rotary_factor": 1}, f"{key}.")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if not isinstance(kind, str) or kind not in _ROPE_KEYS:
        raise ValueError(f"{key}.rope_type is {kind!r}, which the decode step lacks")
    if unknown := sorted(rope.keys() - {*_ROPE_KEYS["default"], *_ROPE_KEYS[kind]}):
        raise ValueError(f"{key}.{unknown[0]} is set, which the decode step lacks")
    theta = rope.get("rope_theta", (values.get("rope_parameters") or {}).get("rope_theta"))
    settings = {} if theta is None else {"rope_theta": theta}
    scaling = None if kind == "default" else _scaling_of(kind, rope, values)
    return settings | {"rope_scaling": scaling}


def _scaling_of(kind: str, rope: Mapping[str, Any], values: Mapping[str, Any]) -> RopeScaling:
    fields = {key: rope[key] for key in _ROPE_KEYS[kind] if key in rope}
    longest = values.get("max_position_embeddings")
    if kind != "linear":
        fields[_CONTEXT] = values.get(_CONTEXT) or fields.get(_CONTEXT, longest)
    weights = [fields.pop(key, 0) for key in ("mscale", "mscale_all_dim")]
    scaling = RopeScaling(kind, fields.pop("factor", None), **fields)
    if not all(weights) or scaling.attention_factor:
        return scaling
    for weight in weights:
        require_positive("each of mscale and mscale_all_dim", weight)
    own, common = (yarn_magnitude(scaling.factor, weight) for weight in weights)
    return dataclasses.replace(scaling, attention_factor=own / common)


def _refuse_windows(values: Mapping[str, Any]) -> None:
    # Qwen names a window that it doesn't use unless use_sliding_window says so.
    if values["model_type"] == "llama":
        _require(values, {"sliding_window": None})
    kinds = values.get("layer_types") or []
    for kind in kinds if isinstance(kinds, list) else [kinds]:
        if kind != "full_attention":
            raise ValueError(f"layer_types holds {kind!r}, which the decode step lacks")


def _config_of(values: Mapping[str, Any]) -> DecodeStepConfig:
    kind = values.get("model_type")
    if not isinstance(kind, str) or kind not in _DEFAULTS:
        raise ValueError(f"model_type is {kind!r}, but must be {' or '.join(_DEFAULTS)}")
    _require(values, _REQUIRED)
    _refuse_windows(values)
    given = _DEFAULTS[kind] | dict(values) | _rope_settings(values)
    given |= {"qk_norm": kind == "qwen3", "qkv_bias": kind == "qwen2"}
    for key in ("hidden_size", "num_attention_heads"):
        require_count(key, given.get(key))
    heads = given["num_attention_heads"]
    derived = {"num_key_value_heads": heads, "head_dim": given["hidden_size"] // heads}
    given = {"rms_norm_eps": 1e-6} | given
    given |= {key: value for key, value in derived.items() if given.get(key) is None}
    sizes: dict[str, Any] = {
        f.name: given.get(f.name) for f in dataclasses.fields(DecodeStepConfig)
    }
    return DecodeStepConfig(**sizes)


def _stored_name(parameter: str) -> str:
    """What transformers calls one of DecodeStep's parameters."""
    if parameter == _HEAD:
        return _HEAD
    name = re.sub(r"\b[qkvo]_(proj|norm)", r"self_attn.\g<0>", parameter)
    name = re.sub(r"(gate|up|down)_proj", r"mlp.\g<0>", name)
    return f"model.{name}" if name.endswith((".weight", ".bias")) else f"model.{name}.weight"


def _locate(folder: Path) -> dict[str, Shard]:
    homes: dict[str, Shard] = {}
    for shard in read_shards(folder):
        for name in shard.entries:
            if name in homes:
                raise ValueError(f"{name} is in both {homes[name].path} and {shard.path}")
            # Older checkpoints hold this table, which follows from rope_theta.
            if not name.endswith("rotary_emb.inv_freq"):
                homes[name] = shard
    return homes


def _check_tensors(homes: Mapping[str, Shard], shapes: Mapping[str, list[int]]) -> None:
    for name, shape in shapes.items():
        if name not in homes:
            raise ValueError(f"the checkpoint lacks {name}")
        entry = homes[name].entries[name]
        if entry.shape != shape:
            raise ValueError(f"{name} is {entry.shape}, but config.json makes it {shape}")
        if entry.dtype not in _FLOATS:
            raise ValueError(f"{name} is {entry.dtype}, but must be {' or '.join(_FLOATS)}")
    if unused := sorted(homes.keys() - shapes.keys()):
        raise ValueError(f"the checkpoint holds {unused[0]}, which the decode step has no use for")


def _read(homes: Mapping[str, Shard]) -> Iterator[tuple[str, Tensor]]:
    for shard in dict.fromkeys(homes.values()):
        try:
            with safetensors.safe_open(shard.path, "pt") as file:
                for name in shard.entries.keys() & homes.keys():
                    yield name, file.get_tensor(name)
        except safetensors.SafetensorError as error:
            raise ValueError(f"{shard.path} is damaged: {error}") from None


def load_pretrained(
    folder: str | os.PathLike[str],
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
) -> Pretrained:
    """The step and the embedding table, from a folder with config.json and safetensors files.

    `folder` may also be a model's name on the Hugging Face Hub.
    A missing, misshapen or unused tensor is a ValueError, as is a feature that the step lacks.
    """
    if dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise ValueError(f"dtype must be a float of PyTorch, such as torch.bfloat16, not {dtype!r}")
    folder = model_folder(folder, only=[CONFIG, "*.safetensors", "*.safetensors.index.json"])
    path = folder / CONFIG
    values = read_object(path)
    try:
        config = _config_of(values)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    homes = _locate(folder)
    # Each layer has tensors, so this bounds the work that a wrong count can cause.
    if config.num_hidden_layers > len(homes):
        raise ValueError(f"{path}: num_hidden_layers is more than the checkpoint's tensors")
    try:
        with torch.device("meta"):
            step = DecodeStep(config)
    except (RuntimeError, TypeError):
        raise ValueError(f"{path}: the sizes are too large: {config}") from None

    names = {name: _stored_name(name) for name, _ in step.named_parameters()}
    if values.get("tie_word_embeddings") and _HEAD not in homes:
        names[_HEAD] = _EMBEDDING
    shapes = {names[name]: list(weight.shape) for name, weight in step.named_parameters()}
    _check_tensors(homes, shapes | {_EMBEDDING: [config.vocab_size, config.hidden_size]})
    tensors = {name: tensor.to(device, dtype) for name, tensor in _read(homes)}
    step.load_state_dict({name: tensors[stored] for name, stored in names.items()}, assign=True)
    return Pretrained(step.eval().requires_grad_(False), tensors[_EMBEDDING])

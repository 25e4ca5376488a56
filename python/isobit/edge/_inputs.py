"""A step's inputs and outputs: their names and shapes, and those that the host computes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from isobit.edge._config import DecodeStepConfig, require_count
from isobit.edge._rope import frequencies

# A slot whose mask is this or less is left out, whatever it holds, as in decode_attention.kern.
MASK_THRESHOLD = -8192.0
# The least f16, because phones' converters take no infinities and often compute in f16.
MASKED = -65504.0


def _per_layer(config: DecodeStepConfig, suffix: str) -> list[str]:
    return [f"{kind}_{suffix}_{i}" for i in range(config.num_hidden_layers) for kind in "kv"]


def input_names(config: DecodeStepConfig) -> list[str]:
    return ["x", "cos", "sin", "mask", *_per_layer(config, "cache")]


def output_names(config: DecodeStepConfig) -> list[str]:
    return ["logits", *_per_layer(config, "new")]


def input_shapes(config: DecodeStepConfig, cache_len: int) -> list[tuple[int, ...]]:
    angles = (1, 1, 1, config.head_dim)
    cache = (1, config.num_key_value_heads, cache_len, config.head_dim)
    caches = [cache] * (2 * config.num_hidden_layers)
    return [(1, 1, config.hidden_size), angles, angles, (1, 1, 1, cache_len + 1), *caches]


def check_inputs(config: DecodeStepConfig, inputs: Sequence[Tensor]) -> None:
    """Raises ValueError for a wrong count, shape or kind, which PyTorch might otherwise accept."""
    layers, caches = config.num_hidden_layers, inputs[4:]
    if len(caches) != 2 * layers:
        raise ValueError(
            f"expected {2 * layers} cache tensors, k then v for each of {layers} layers, "
            f"but got {len(caches)}"
        )
    if not isinstance(caches[0], Tensor) or caches[0].ndim != 4:
        raise ValueError("k_cache_0 must be a PyTorch tensor of [1, KV, L, D]")
    shapes = input_shapes(config, caches[0].shape[-2])
    for name, tensor, shape in zip(input_names(config), inputs, shapes, strict=True):
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} is a {type(tensor).__name__}, but must be a PyTorch tensor")
        if not tensor.is_floating_point():
            hint = ", which are added to the scores" if name == "mask" else ""
            raise ValueError(f"{name} is {tensor.dtype}, but must hold floats{hint}")
        if tensor.shape != shape:
            raise ValueError(f"{name} is {list(tensor.shape)}, but must be {list(shape)}")


def rope_angles(config: DecodeStepConfig, position: int) -> tuple[Tensor, Tensor]:
    """`cos` and `sin` for the token at this position, in f32 on the CPU."""
    require_count("position", position, least=0)
    scaling = config.rope_scaling
    angles = position * frequencies(config.rope_theta, config.head_dim, scaling)
    angles, magnitude = angles.repeat(2).view(1, 1, 1, -1), scaling.magnitude if scaling else 1.0
    return (magnitude * angles.cos()).float(), (magnitude * angles.sin()).float()


def attention_mask(cache_len: int, position: int) -> Tensor:
    """The mask that opens the first `position` slots and the new token, in f32 on the CPU."""
    require_count("cache_len", cache_len, least=0)
    require_count("position", position, least=0)
    if position > cache_len:
        raise ValueError(f"position {position} is past the cache's {cache_len} slots")
    mask = torch.zeros(1, 1, 1, cache_len + 1)
    mask[..., position:cache_len] = MASKED
    return mask


def example_inputs(
    config: DecodeStepConfig, cache_len: int, position: int | None = None
) -> tuple[Tensor, ...]:
    """Random f32 inputs on the CPU, with the slots from `position` on masked, or none."""
    position = cache_len if position is None else position
    mask = attention_mask(cache_len, position)
    x, _, _, _, *caches = (torch.randn(shape) for shape in input_shapes(config, cache_len))
    return (x, *rope_angles(config, position), mask, *caches)

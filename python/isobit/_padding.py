"""Zero-pads a checkpoint's tensors, so that a model splits over any number of GPUs."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from isobit import ops
from isobit._frameworks import Tensor

HEADS = "num_attention_heads"
LINEAR_HEADS = "linear_num_heads"
INTERMEDIATE = "moe_intermediate_size"
ORIGINALS = "tp_pad_orig"

FP8_BLOCK = 128
NVFP4_BLOCK = 16


class _Extent(NamedTuple):
    """The config's value of `key`, times the sum of its values of `factors`, if any."""

    key: str
    factors: tuple[str, ...] = ()


_MLA_QUERY = _Extent(HEADS, ("qk_nope_head_dim", "qk_rope_head_dim"))
_LINEAR = _Extent(LINEAR_HEADS, ("linear_head_dim",))
_EXPERT = _Extent(INTERMEDIATE)
_SHARED = _Extent(INTERMEDIATE, ("n_shared_experts",))
_WEIGHT = r"\.(weight|weight_scale_inv)"
_MLP_WEIGHT = r"\.(weight|weight_scale_inv|weight_scale)"

# A name under model.layers.N, the padded axis, and what that axis may be.
_Rule = tuple[str, int, tuple[_Extent, ...]]
# For a config whose q_lora_rank is null: its MLA layers have a q_proj in place of q_b_proj.
_FULL_RANK_QUERY: _Rule = (r"self_attn\.q_proj" + _WEIGHT, 0, (_MLA_QUERY, _LINEAR))
_RULES: tuple[_Rule, ...] = (
    (r"self_attn\.q_b_proj" + _WEIGHT, 0, (_MLA_QUERY,)),
    (r"self_attn\.kv_b_proj" + _WEIGHT, 0, (_Extent(HEADS, ("qk_nope_head_dim", "v_head_dim")),)),
    (r"self_attn\.o_proj" + _WEIGHT, 1, (_Extent(HEADS, ("v_head_dim",)), _LINEAR)),
    (rf"self_attn\.([qkv]_(proj|conv1d){_WEIGHT}|dt_bias)", 0, (_LINEAR,)),
    (rf"self_attn\.(b_proj{_WEIGHT}|A_log)", 0, (_Extent(LINEAR_HEADS),)),
    (r"mlp\.experts\.\d+\.(gate|up)_proj" + _MLP_WEIGHT, 0, (_EXPERT,)),
    (r"mlp\.experts\.\d+\.down_proj" + _MLP_WEIGHT, 1, (_EXPERT,)),
    (r"mlp\.shared_experts\.(gate|up)_proj" + _MLP_WEIGHT, 0, (_SHARED,)),
    (r"mlp\.shared_experts\.down_proj" + _MLP_WEIGHT, 1, (_SHARED,)),
)


class Growth(NamedTuple):
    axis: int
    size: int
    key: str  # The config's size that makes it grow.

    def of(self, shape: Sequence[int]) -> list[int]:
        return [*shape[: self.axis], self.size, *shape[self.axis + 1 :]]


def _get(config: Any, key: str, absent: object = None) -> Any:
    return config.get(key, absent) if isinstance(config, Mapping) else getattr(config, key, absent)


def _rule(name: str, config: Any) -> tuple[int, Sequence[_Extent]] | None:
    has_full_rank_query = _get(config, "q_lora_rank", absent=True) is None
    for pattern, axis, extents in (_FULL_RANK_QUERY, *_RULES) if has_full_rank_query else _RULES:
        if re.fullmatch(r"model\.layers\.\d+\." + pattern, name):
            return axis, extents
    return None


def _values_per_element(name: str, axis: int, dtype: str) -> int:
    if name.endswith("weight_scale_inv"):
        return FP8_BLOCK
    if axis == 1 and ".mlp." in name:
        if name.endswith("weight_scale") and dtype in ("uint8", "float8_e4m3fn"):
            return NVFP4_BLOCK
        if name.endswith("weight") and dtype in ("uint8", "float4_e2m1fn_x2"):
            return 2
    return 1


class Padding:
    """Says how each tensor grows under a config."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._originals = _get(config, ORIGINALS) or {}
        # Each projection's kind, as its weight showed it. Block scales may be too coarse to tell.
        self._keys: dict[str, str] = {}
        if not isinstance(self._originals, Mapping):
            raise ValueError(f"config: {ORIGINALS} must map the padded sizes to their originals")

    def growth(self, name: str, shape: Sequence[int], dtype: str) -> Growth | None:
        """None if the tensor stays as it is. `dtype` is as PyTorch and NumPy name it."""
        rule = _rule(name, self._config) if self._originals else None
        if rule is None:
            return None
        axis, extents = rule
        module, packing = name.rpartition(".")[0], _values_per_element(name, axis, dtype)
        choices = [
            (-(-sizes[0] // packing), Growth(axis, -(-sizes[1] // packing), extent.key))
            for extent in extents
            if (sizes := self._sizes(extent, name))
        ]
        size = shape[axis] if axis < len(shape) else None
        fitting = [growth for original, growth in choices if original == size]
        if not fitting:
            if not choices or any(growth.size == size for _, growth in choices):
                return None
            wanted = " or ".join(str(original) for original, _ in choices)
            raise ValueError(f"{name} is {list(shape)}, but the config makes axis {axis} {wanted}")
        if len({growth.size for growth in fitting}) > 1:
            fitting = [growth for growth in fitting if growth.key == self._keys.get(module)]
            if not fitting:
                raise ValueError(f"{name}: its width {size} fits both an MLA and a linear layer")
        if name.endswith(".weight") and len(extents) > 1:
            self._keys[module] = fitting[0].key
        return fitting[0] if fitting[0].size != size else None

    def _sizes(self, extent: _Extent, name: str) -> tuple[int, int] | None:
        """The original size and the padded one, or None if the model has no such extent."""
        values = {key: _get(self._config, key) for key in (extent.key, *extent.factors)}
        original = self._originals.get(extent.key, values[extent.key])
        if original == values[extent.key] and None in values.values():
            return None
        for key, value in (*values.items(), (f"{ORIGINALS}.{extent.key}", original)):
            if not isinstance(value, int) or value < 0:
                raise ValueError(f"{name} needs the config's {key} to be a size, not {value!r}")
        if original > values[extent.key]:
            raise ValueError(f"config: {extent.key} is less than its original, {original}")
        factor = sum(values[key] for key in extent.factors) if extent.factors else 1
        return original * factor, values[extent.key] * factor


def pad_weights(
    named_tensors: Iterable[tuple[str, Tensor]], config: Any
) -> Iterator[tuple[str, Tensor]]:
    """Lazily pads (name, tensor) pairs from the sizes in `config.tp_pad_orig` to the config's own.

    `config` is an object or a mapping. A tensor that doesn't grow comes back as the same object.
    """
    if isinstance(named_tensors, Mapping):
        raise ValueError("pad_weights: named_tensors must be (name, tensor) pairs; add .items()")
    padding = Padding(config)
    for name, tensor in named_tensors:
        dtype = str(getattr(tensor, "dtype", "")).removeprefix("torch.")
        growth = padding.growth(name, getattr(tensor, "shape", ()), dtype)
        yield name, tensor if growth is None else ops.pad(tensor, growth.of(tensor.shape))

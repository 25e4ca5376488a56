"""The sizes of a decoder."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from isobit.edge._rope import RopeScaling, require_positive


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")


@dataclasses.dataclass(frozen=True)
class DecodeStepConfig:
    """A Qwen3-style decoder, or without `qk_norm` a Llama-style one, in transformers' names."""

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    intermediate_size: int
    vocab_size: int
    rms_norm_eps: float = 1e-6
    rope_theta: float = 1e6
    qk_norm: bool = True
    qkv_bias: bool = False  # As in Qwen2.
    rope_scaling: RopeScaling | None = None  # Or its fields in a mapping, as a manifest has them.

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                require_count(field.name, value)
            elif field.type is float:
                require_positive(field.name, value)
        scaling: Any = self.rope_scaling
        if isinstance(scaling, Mapping):
            object.__setattr__(self, "rope_scaling", RopeScaling(**scaling))
        elif not isinstance(scaling, RopeScaling | None):
            raise ValueError(f"rope_scaling must be a RopeScaling or None, not {scaling!r}")
        if self.rope_scaling and self.rope_theta <= 1:
            raise ValueError(f"rope_theta must be more than 1 to be scaled, not {self.rope_theta}")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_attention_heads}) must be a multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})"
            )
        if self.head_dim % 2:
            raise ValueError(f"head_dim must be even for RoPE, not {self.head_dim}")

    @property
    def group_size(self) -> int:
        """The query heads that share a KV head."""
        return self.num_attention_heads // self.num_key_value_heads

"""The sizes of a decoder."""

import dataclasses
import sys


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

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                require_count(field.name, value)
            elif field.type is float and not (
                isinstance(value, int | float) and 0 < value <= sys.float_info.max
            ):
                raise ValueError(f"{field.name} must be a positive number, not {value!r}")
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

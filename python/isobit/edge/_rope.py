"""RoPE's frequencies, and the scalings that stretch them over a longer context."""

import dataclasses
import math
import sys

import torch
from torch import Tensor

_TYPES = ("linear", "llama3", "yarn")


def require_positive(name: str, value: object) -> None:
    if not (isinstance(value, int | float) and 0 < value <= sys.float_info.max):
        raise ValueError(f"{name} must be a positive number, not {value!r}")


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """In transformers' names. A frequency that turns rarely in the original context is divided by
    `factor`, one that turns often is kept, and those between are blended. "linear" divides all."""

    rope_type: str
    factor: float
    original_max_position_embeddings: int | None = None
    # The turns at which the blend starts and ends: Llama 3's, and then YaRN's.
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_slow: float = 1.0
    beta_fast: float = 32.0
    truncate: bool = True  # Whether YaRN's blend starts and ends on whole channels.
    attention_factor: float | None = None  # Multiplies cos and sin. YaRN has a default.

    def __post_init__(self) -> None:
        if self.rope_type not in _TYPES:
            raise ValueError(f"rope_type must be {' or '.join(_TYPES)}, not {self.rope_type!r}")
        names = ["factor", "low_freq_factor", "high_freq_factor", "beta_slow", "beta_fast"]
        names += ["original_max_position_embeddings"] * (self.rope_type != "linear")
        names += ["attention_factor"] * (self.attention_factor is not None)
        for name in names:
            require_positive(name, getattr(self, name))
        if not isinstance(self.truncate, bool):
            raise ValueError(f"truncate must be true or false, not {self.truncate!r}")
        for low, high in (("low_freq_factor", "high_freq_factor"), ("beta_slow", "beta_fast")):
            if getattr(self, low) > getattr(self, high):
                raise ValueError(f"{low} must not be more than {high}")

    @property
    def magnitude(self) -> float:
        return self.attention_factor or (
            yarn_magnitude(self.factor) if self.rope_type == "yarn" else 1.0
        )


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _kept_by_yarn(scaling: RopeScaling, context: int, theta: float, size: int) -> Tensor:
    def channel_that_turns(turns: float) -> float:
        return size / 2 * math.log(context / (math.tau * turns), theta)

    first, last = channel_that_turns(scaling.beta_fast), channel_that_turns(scaling.beta_slow)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return 1 - (torch.arange(size // 2, dtype=torch.float64) - first) / (last - first or 1e-3)


def frequencies(theta: float, size: int, scaling: RopeScaling | None) -> Tensor:
    """In radians for each position, for the `size` / 2 pairs of a head's channels."""
    plain = float(theta) ** -(torch.arange(0, size, 2, dtype=torch.float64) / size)
    if scaling is None:
        return plain
    context, kept = scaling.original_max_position_embeddings or 1, torch.zeros_like(plain)
    if scaling.rope_type == "llama3":
        span = scaling.high_freq_factor - scaling.low_freq_factor
        kept = (plain * context / math.tau - scaling.low_freq_factor) / (span or sys.float_info.min)
    if scaling.rope_type == "yarn":
        kept = _kept_by_yarn(scaling, context, theta, size)
    return torch.lerp(plain / scaling.factor, plain, kept.clamp(0, 1))

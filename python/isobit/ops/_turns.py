"""RoPE's frequencies, in decimal arithmetic. Its every operation is correctly rounded, so they are
the same on any machine, which a math library's `pow` and `log` are not."""

import decimal
import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

_CONTEXT = decimal.Context(50, decimal.ROUND_HALF_EVEN, -999, 999, traps=[])
_TAU = Decimal("6.2831853071795864769252867665590057683943387987502")
_LONGEST = "original_max_position_embeddings"
_COMMON = ("rope_type", "type", "rope_theta", "partial_rotary_factor")
_YARN = ("beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim")
_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", _LONGEST, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _LONGEST, *_YARN),
}
_MOST_CHANNELS = 4096


def rope_turns(head_dim: int, parameters: Mapping[str, Any]) -> tuple[list[int], float]:
    """The `turns` and the `magnitude` of `rope_in_place`, from a config's `rope_parameters`.

    Each of the turns is what a pair of channels turns from one position to the next, in units of
    2^-64 of a circle. The `rope_type` is "default", "linear", "llama3" or "yarn". The turns are a
    list, so make an int64 tensor of them for `rope_in_place`, on the device of its `q`.
    """
    try:
        if not isinstance(parameters, Mapping):
            raise ValueError(f"the parameters must be a mapping, not {parameters!r}")
        with decimal.localcontext(_CONTEXT):
            given = {key: value for key, value in parameters.items() if value is not None}
            return _turns(head_dim, given)
    except ValueError as error:
        raise ValueError(f"rope_turns: {error}") from None


def _positive(rope: Mapping[str, Any], key: str, default: int | None = None) -> Decimal:
    value = rope.get(key, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-30 < value < 1e30:
        raise ValueError(f"{key} must be a positive number, not {value!r}")
    return Decimal(value)


def _turns(head_dim: int, rope: Mapping[str, Any]) -> tuple[list[int], float]:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if not isinstance(kind, str) or kind not in _KEYS:
        raise ValueError(f"rope_type is {kind!r}, but must be {' or '.join(_KEYS)}")
    if unknown := sorted(map(str, rope.keys() - {*_COMMON, *_KEYS[kind]})):
        raise ValueError(f"{unknown[0]} is set, which a RoPE of type {kind!r} has no place for")
    if not isinstance(head_dim, int) or not 2 <= head_dim <= _MOST_CHANNELS:
        raise ValueError(f"head_dim must be from 2 to {_MOST_CHANNELS}, not {head_dim!r}")
    width = int(head_dim * float(_positive(rope, "partial_rotary_factor", 1)))
    if width % 2 or not 2 <= width <= head_dim:
        raise ValueError(f"{width} of a head's {head_dim} channels can't turn in pairs")
    step = _positive(rope, "rope_theta").ln() * 2 / width
    if step <= 0:
        raise ValueError(f"rope_theta must be more than 1, not {rope['rope_theta']!r}")
    plain = [(-step * pair).exp() / _TAU for pair in range(width // 2)]

    # A frequency is kept, or divided by the factor, or is a blend of the two.
    factor = Decimal(1) if kind == "default" else _positive(rope, "factor")
    kept, magnitude = [Decimal(0)] * len(plain), Decimal(1)
    if kind == "llama3":
        low, high = _positive(rope, "low_freq_factor"), _positive(rope, "high_freq_factor")
        if low >= high:
            raise ValueError("low_freq_factor must be less than high_freq_factor")
        kept = [(each * _positive(rope, _LONGEST) - low) / (high - low) for each in plain]
    if kind == "yarn":
        first, span = _yarn_ramp(rope, step, width)
        kept = [1 - (pair - first) / span for pair in range(len(plain))]
        magnitude = _yarn_magnitude(rope, factor)
    shares = (min(max(each, Decimal(0)), Decimal(1)) for each in kept)
    blended = (each * (s + (1 - s) / factor) for each, s in zip(plain, shares, strict=True))
    return [(round(each * 2**64) + 2**63) % 2**64 - 2**63 for each in blended], float(magnitude)


def _yarn_ramp(rope: Mapping[str, Any], step: Decimal, width: int) -> tuple[Decimal, Decimal]:
    """The pair at which the blend starts, and how many it takes."""
    first, last = (
        (_positive(rope, _LONGEST) / _TAU / _positive(rope, key, default)).ln() / step
        for key, default in (("beta_fast", 32), ("beta_slow", 1))
    )
    if not isinstance(truncate := rope.get("truncate", True), bool):
        raise ValueError(f"truncate must be true or false, not {truncate!r}")
    if truncate:
        first, last = Decimal(math.floor(first)), Decimal(math.ceil(last))
    first, last = max(first, Decimal(0)), min(last, Decimal(width - 1))
    return first, last - first or Decimal("0.001")


def _yarn_magnitude(rope: Mapping[str, Any], factor: Decimal) -> Decimal:
    if "attention_factor" in rope:
        return _positive(rope, "attention_factor")
    growth = max(factor, Decimal(1)).ln() / 10
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        own, common = (1 + growth * _positive(rope, key) for key in ("mscale", "mscale_all_dim"))
        return own / common
    return 1 + growth

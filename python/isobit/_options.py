"""The values of a kernel's options, as callers give them and as the library takes them."""

import contextlib
import enum
import numbers
from collections.abc import Iterable, Sequence

Value = bool | int | float | str
# As the keywords of a call give them. They are part of its plan's key.
Keywords = tuple[tuple[str, object], ...]


def name_in(value: object) -> str:
    """The name that a str or a member of an Enum stands for, such as vLLM's MoEActivation.SILU."""
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, str) else value.name.lower()
    return value if type(value) is str else str(value)


def _value_of(name: str, value: object) -> Value:
    if isinstance(value, (str, enum.Enum)):
        return name_in(value)
    if isinstance(value, bool):
        return value
    if not isinstance(value, numbers.Real):
        raise ValueError(f"{name} must be a number, a name, True or False, not {value!r}")
    if isinstance(value, numbers.Integral):
        whole = int(value)
        return whole if abs(whole) < 2**63 else str(whole)
    # Options that are equal share a plan, so 2.0 must pass wherever 2 does.
    real = float(value)
    return int(real) if 0 < abs(real) < 2**24 and real % 1 == 0 else real


def values_of(keywords: Iterable[tuple[str, object]]) -> dict[str, Value]:
    """An option that is None keeps its default."""
    return {name: _value_of(name, value) for name, value in keywords if value is not None}


def to_words(keywords: Keywords) -> list[str] | None:
    """For PyTorch's operations, which can't take a mapping."""
    return [f"{name}={value}" for name, value in values_of(keywords).items()] or None


def _read(text: str) -> Value:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return {"True": True, "False": False}.get(text, text)


def from_words(words: Sequence[str] | None = None) -> Keywords:
    pairs = (word.partition("=") for word in words or ())
    return tuple((name, _read(text)) for name, _, text in pairs)

"""The operations' kernels: those that isobit ships, their variants, and those of any arity."""

import functools
from collections.abc import Iterable

from isobit import _core
from isobit._planning import Layout

_UNSIGNED = {1: "u8", 2: "u16", 4: "u32", 8: "u64"}


@functools.cache
def shipped(name: str) -> _core.Kernel:
    return _core.Kernel.load(name)


@functools.lru_cache(maxsize=1024)
def printed(source: str, **sizes: int) -> _core.Kernel:
    return _core.Kernel.from_source(source, "").with_bindings({**sizes})


def numbered(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{i}" for i in range(count)]


def axes(*groups: Iterable[str]) -> str:
    return "[" + ", ".join(item for group in groups for item in group) + "]"


def row_axes(count: int, size: str = "T") -> dict[str, tuple[str, ...]]:
    """The options that give a kernel `count` leading axes for its one: `dyn T`, with index `t`."""
    names = () if count == 1 else (size, size.lower())
    return {name: tuple(numbered(name, count)) for name in names}


@functools.lru_cache(maxsize=1024)
def variant(name: str, **options: float | str | tuple[str, ...]) -> _core.Kernel:
    """A shipped kernel under these options."""
    kernel = shipped(name)
    return printed(_core.with_options(kernel.source, options, name)) if options else kernel


def as_copyable(tensor: Layout) -> Layout:
    """A dtype that the language lacks, seen as one or more unsigned integers."""
    if tensor.is_known_dtype:
        return tensor
    if tensor.item_bytes in _UNSIGNED:
        return tensor._replace(dtype=_UNSIGNED[tensor.item_bytes])
    words = tensor.item_bytes // 8
    strides = [stride * words for stride in tensor.strides]
    return tensor._replace(dtype="u64").viewed((*tensor.shape, words), (*strides, 1))

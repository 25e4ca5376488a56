"""The operations' kernels: those that isobit ships, and variants printed for a call."""

import functools
import re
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


def with_row_axes(source: str, count: int, size: str = "T") -> str:
    """The kernel with `count` leading axes in place of its one, such as `dyn T` with index `t`."""
    if count == 1:
        return source
    source = source.replace(f"dyn {size}", ", ".join(numbered(f"dyn {size}", count)))
    names = rf"\b({size}|{size.lower()})\b"
    return re.sub(names, lambda name: ", ".join(numbered(name[0], count)), source)


def row_kernel(name: str, row_axes: int) -> _core.Kernel:
    kernel = shipped(name)
    return kernel if row_axes == 1 else printed(with_row_axes(kernel.source, row_axes))


def as_copyable(tensor: Layout) -> Layout:
    """A dtype that the language lacks, seen as one or more unsigned integers."""
    if tensor.is_known_dtype:
        return tensor
    if tensor.item_bytes in _UNSIGNED:
        return tensor._replace(dtype=_UNSIGNED[tensor.item_bytes])
    words = tensor.item_bytes // 8
    strides = [stride * words for stride in tensor.strides]
    return tensor._replace(dtype="u64").viewed((*tensor.shape, words), (*strides, 1))

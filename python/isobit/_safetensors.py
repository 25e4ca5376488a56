"""Rewrites a safetensors file a piece at a time. The safetensors library writes only whole files
from memory."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from isobit._padding import Growth

_LENGTH_BYTES = 8
_MOST_HEADER_BYTES = 100_000_000  # The format's own limit.
_PIECE_BYTES = 1 << 18
_METADATA = "__metadata__"


@dataclasses.dataclass(frozen=True)
class Entry:
    dtype: str
    shape: list[int]
    offset: int  # In the file.
    size: int

    def grown_size(self, growth: Growth | None) -> int:
        return self.size // self.shape[growth.axis] * growth.size if growth else self.size


class Shard:
    """A file's header. Its entries are in the order of their data."""

    def __init__(self, path: Path) -> None:
        self.path = path
        file_size = path.stat().st_size
        with path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            if length > min(file_size - _LENGTH_BYTES, _MOST_HEADER_BYTES):
                raise ValueError(f"{path} is cut short, or is not a safetensors file")
            text = file.read(length)
        try:
            header = json.loads(text)
            self._metadata = header.pop(_METADATA, None)
            entries = {name: _entry(item, _LENGTH_BYTES + length) for name, item in header.items()}
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path} has a damaged header: {error!r}") from None
        self.entries = dict(sorted(entries.items(), key=lambda pair: pair[1].offset))
        for name, entry in self.entries.items():
            if entry.offset + entry.size > file_size:
                raise ValueError(f"{path} is cut short: it ends inside {name}")

    def write_grown(self, path: Path, growths: Mapping[str, Growth]) -> None:
        with self.path.open("rb") as source, path.open("xb") as target:
            target.write(self._header(growths))
            for name, entry in self.entries.items():
                growth = growths.get(name)
                runs = math.prod(entry.shape[: growth.axis]) if growth else 1
                source.seek(entry.offset)
                for _ in range(runs):
                    _copy(source, target, entry.size // runs)
                    target.write(bytes((entry.grown_size(growth) - entry.size) // runs))
            target.flush()
            os.fsync(target.fileno())

    def _header(self, growths: Mapping[str, Growth]) -> bytes:
        header = {} if self._metadata is None else {_METADATA: self._metadata}
        end = 0
        for name, entry in self.entries.items():
            growth = growths.get(name)
            start, end = end, end + entry.grown_size(growth)
            shape = growth.of(entry.shape) if growth else entry.shape
            header[name] = {"dtype": entry.dtype, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _entry(item: dict[str, Any], data_offset: int) -> Entry:
    (start, end), shape = item["data_offsets"], list(item["shape"])
    numbers = (start, end, end - start, *shape)
    if not all(isinstance(number, int) and number >= 0 for number in numbers):
        raise ValueError(f"shape {shape} at [{start}, {end}]")
    return Entry(str(item["dtype"]), shape, data_offset + start, end - start)


def _copy(source: BinaryIO, target: BinaryIO, size: int) -> None:
    while size:
        piece = source.read(min(size, _PIECE_BYTES))
        if not piece:
            raise OSError(f"{source.name} shrank while it was read")
        target.write(piece)
        size -= len(piece)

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
_MOST_INTEGERS = 8
# Those whose name bears on a tensor's layout, as PyTorch has them.
_DTYPES = {
    "U8": "uint8",
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
}


@dataclasses.dataclass(frozen=True)
class Entry:
    dtype: str
    shape: list[int]
    path: Path
    offset: int  # In the file.
    size: int

    @property
    def framework_dtype(self) -> str:
        return _DTYPES.get(self.dtype, self.dtype)

    def integers(self) -> list[int]:
        """The first few values of a vector of integers."""
        width = self.size // max(self.shape[0], 1)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            pieces = [file.read(width) for _ in range(min(self.shape[0], _MOST_INTEGERS))]
        return [int.from_bytes(piece, "little") for piece in pieces]

    def grown_size(self, growth: Growth | None) -> int:
        return self.size * growth.size // self.shape[growth.axis] if growth else self.size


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
            start = _LENGTH_BYTES + length
            entries = {name: _entry(item, path, start) for name, item in header.items()}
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
                source.seek(entry.offset)
                if name in growths:
                    _copy_grown(source, target, entry, growths[name])
                else:
                    _copy(source, target, entry.size)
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


def _entry(item: dict[str, Any], path: Path, data_offset: int) -> Entry:
    (start, end), shape = item["data_offsets"], list(item["shape"])
    numbers = (start, end, end - start, *shape)
    if not all(isinstance(number, int) and number >= 0 for number in numbers):
        raise ValueError(f"shape {shape} at [{start}, {end}]")
    return Entry(str(item["dtype"]), shape, path, data_offset + start, end - start)


def _copy(source: BinaryIO, target: BinaryIO, size: int) -> None:
    while size:
        piece = source.read(min(size, _PIECE_BYTES))
        if not piece:
            raise OSError(f"{source.name} shrank while it was read")
        target.write(piece)
        size -= len(piece)


def _copy_grown(source: BinaryIO, target: BinaryIO, entry: Entry, growth: Growth) -> None:
    start, grown = target.tell(), entry.grown_size(growth)
    rows = math.prod(entry.shape[: growth.axis])
    for _ in range(rows):
        run, new_run = entry.size // rows // growth.parts, grown // rows // growth.new_parts
        for _ in range(growth.parts):
            _copy(source, target, run)
            _write_zeros(target, new_run - run)
        _write_zeros(target, new_run * (growth.new_parts - growth.parts))
    if target.tell() != start + grown:
        raise ValueError(f"{entry.path} has {entry.size} bytes for a shape of {entry.shape}")
    for first, stop, value in growth.fills:
        width = grown // growth.size
        target.seek(start + first * width)
        target.write(value.to_bytes(width, "little") * (stop - first))
        target.seek(start + grown)


def _write_zeros(target: BinaryIO, size: int) -> None:
    for done in range(0, size, _PIECE_BYTES):
        target.write(bytes(min(size - done, _PIECE_BYTES)))

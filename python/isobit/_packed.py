"""Packed weights, and how a call's plan sees them.

A call passes on the one tensor of their storage, and their form as a string. So dispatch, tracers
and CUDA graphs need know nothing of packing.
"""

import functools
import json
from typing import Any, NamedTuple

from isobit import _core, _dtypes
from isobit._frameworks import Shape, Tensor, compact_strides
from isobit._options import Value
from isobit._planning import Call, Layout

_FORMATS = ("plain", "lossless", "mxfp4", "nvfp4", "int4")


class Packing(NamedTuple):
    """As in isobit/pack.h."""

    format_number: int
    rows: int
    columns: int
    group: int
    scale_dtype: str
    has_zeros: bool

    @property
    def format(self) -> str:
        return _FORMATS[self.format_number]

    @property
    def is_bf16(self) -> bool:
        return self.format in ("plain", "lossless")


def form_of(packing: Packing, axes: int) -> str:
    """`axes` counts those of a matrix that the weights have: a vector is packed as one row."""
    return json.dumps([_core.version(), axes, *packing])


@functools.lru_cache(maxsize=1024)
def read_form(form: str) -> tuple[Packing, Shape]:
    """Also gives the shape that follows the leading axes."""
    version, axes, *fields = json.loads(form)
    if version != _core.version():
        raise ValueError(
            f"these weights were packed by isobit {version}, and this is {_core.version()}; "
            "pack them again"
        )
    packing = Packing(*fields)
    return packing, (packing.rows, packing.columns)[2 - axes :]


class Packed:
    """Weights that `isobit.pack` has packed. Operations take it in place of their tensor.

    `storage` is a tensor of bytes, with the weights' leading axes and then one that holds all of a
    matrix. So experts can be moved, copied or sent as rows of it.
    """

    def __init__(self, storage: Tensor, form: str) -> None:
        self.storage = storage
        self._form = form

    @property
    def format(self) -> str:
        """One of "lossless", "mxfp4", "nvfp4" and "int4", or "plain" for bf16 that didn't pack."""
        return read_form(self._form)[0].format

    @property
    def shape(self) -> Shape:
        """That of the weights."""
        return (*self.storage.shape[:-1], *read_form(self._form)[1])

    @property
    def nbytes(self) -> int:
        return int(self.storage.nbytes)

    @property
    def device(self) -> Any:
        return getattr(self.storage, "device", "cpu")

    def with_storage(self, storage: Tensor) -> "Packed":
        """Matrices of this form that lie elsewhere, as in `p.with_storage(p.storage.cuda())`."""
        return Packed(storage, self._form)

    def __getitem__(self, experts: Any) -> "Packed":
        """Indexes the first of the leading axes."""
        if self.storage.ndim < 2 or isinstance(experts, tuple):
            raise ValueError(f"only a leading axis of {self!r} can be indexed, one at a time")
        return Packed(self.storage[experts], self._form)

    def __repr__(self) -> str:
        return f"<isobit packed {self.format}{list(self.shape)}>"


def taken_apart(weights: Tensor | Packed) -> tuple[Tensor, str | None]:
    return (weights.storage, weights._form) if isinstance(weights, Packed) else (weights, None)


class Weights(NamedTuple):
    """A call's weights, packed or not."""

    plain: Layout  # As they would be unpacked. It may have no data.
    arguments: list[Layout]  # What the kernel takes in their place.
    options: dict[str, Value]  # What the kernel must be told.


def weights_of(call: Call, tensor: Layout, form: str | None, parameter: str, dtype: str) -> Weights:
    """`parameter` is the kernel's name for them. Codes of 4 bits stand for weights of `dtype`."""
    if form is None:
        return Weights(tensor, [tensor], {})
    packing, matrix = read_form(form)
    try:
        views = _core.packed_arguments(packing, call.view(tensor))
    except ValueError as error:
        call.fail(f"{tensor.name}: {error}")
    arguments = [
        _retyped(tensor, view.dtype).viewed(view.shape, view.strides)._replace(offset=view.address)
        for view in views
    ]
    shape = (*tensor.shape[:-1], *matrix)
    if packing.format == "plain":
        plain = arguments[0].viewed(shape, arguments[0].strides[2 - len(matrix) :])
        return Weights(plain, [plain], {})
    plain = _retyped(tensor, "bf16" if packing.is_bf16 else dtype).viewed(
        shape, compact_strides(shape)
    )
    return Weights(plain, arguments, _core.packed_options(packing, parameter))


def _retyped(tensor: Layout, dtype: str) -> Layout:
    return tensor._replace(dtype=dtype, item_bytes=_dtypes.BY_NAME[dtype].bits // 8)

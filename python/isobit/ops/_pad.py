"""Copies into larger tensors."""

import operator
from collections.abc import Sequence

from isobit import _core
from isobit._frameworks import Shape, Tensor
from isobit._planning import Call, Layout, dispatch
from isobit._tracing import is_traced, traced_ops
from isobit.ops._text import as_copyable, axes, printed

# Rows a multiple of this many bytes apart fall on the same memory channels of some GPUs.
_CONFLICTING_PITCH = 512
_EXTRA_PITCH = 256


def pad(x: Tensor, shape: Sequence[int]) -> Tensor:
    """A new tensor of this shape, with `x` in its leading corner and zero bytes elsewhere."""
    if is_traced(x):
        return traced_ops().pad(x, shape)
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise ValueError(f"pad: shape must be a sequence of integers, not {shape!r}") from None
    return dispatch(plan_pad, sizes, x)[0]


def pad_stride(w: Tensor, enabled: bool = True) -> Tensor:
    """`w` with its rows 256 bytes further apart, if they are a multiple of 512 bytes apart.

    That is a view of new storage. In every other case it returns `w` itself.
    """
    if not enabled:
        return w
    if is_traced(w):
        strides, item_bytes = w.stride(), w.element_size()
    else:
        layout = Call("pad_stride").tensor("w", w)
        strides, item_bytes = layout.strides, layout.item_bytes
    if len(strides) < 2 or strides[-1] != 1 or strides[-2] < w.shape[-1]:
        return w
    if strides[-2] * item_bytes % _CONFLICTING_PITCH:
        return w
    pitch = strides[-2] + _EXTRA_PITCH // item_bytes
    return pad(w, (*w.shape[:-1], pitch))[..., : w.shape[-1]]


def _merged(x: Layout, y: Layout) -> tuple[Layout, Layout]:
    """Folds each axis that isn't padded into the one before it, where the strides of x allow."""
    merged = [(1, 1, 1, 1)]
    for size, padded, x_stride, y_stride in zip(
        x.shape, y.shape, x.strides, y.strides, strict=True
    ):
        outer, outer_padded, outer_stride, _ = merged[-1]
        if padded == size == 1:
            continue
        if outer == outer_padded == 1 or (size == padded and outer_stride == size * x_stride):
            merged[-1] = (outer * size, outer_padded * padded, x_stride, y_stride)
        else:
            merged.append((size, padded, x_stride, y_stride))
    x_shape, y_shape, x_strides, y_strides = zip(*merged, strict=True)
    return x.viewed(x_shape, x_strides), y.viewed(y_shape, y_strides)


def _kernel(x: Layout, y: Layout) -> _core.Kernel:
    """The first axis is `dyn`, so that a new batch size compiles nothing."""
    padded = [axis for axis in range(x.rank) if x.shape[axis] != y.shape[axis]]
    x_sizes = [f"X{axis}" for axis in range(x.rank)]
    y_sizes = [f"Y{axis}" if axis in padded else f"X{axis}" for axis in range(x.rank)]
    x_sizes[0] = "dyn X0"
    y_sizes[0] = "dyn Y0" if 0 in padded else "X0"
    at = axes(f"i{axis}" for axis in range(x.rank))
    inside = " and ".join(f"i{axis} < X{axis}" for axis in padded)
    value = f"if {inside} then x{at} else F(0)" if padded else f"x{at}"
    sizes = {f"Y{axis}": y.shape[axis] for axis in padded if axis}
    signature = f"<{', '.join(['F', *sizes])}>(x: F{axes(x_sizes)}) -> (y: F{axes(y_sizes)})"
    return printed(f"kernel pad{signature} {{\n  y{at} = {value}\n}}\n", **sizes)


def plan_pad(shape: Shape, x_value: Tensor) -> _core.DispatchPlan:
    call = Call("pad")
    x = call.tensor("x", x_value)
    if len(shape) != x.rank or any(map(operator.lt, shape, x.shape)):
        call.fail(f"{x}, so shape {list(shape)} must have as many axes, and none smaller")
    x, y = _merged(as_copyable(x), as_copyable(call.allocate("y", shape, x)))
    return call.plan(_kernel(x, y) if all(shape) else None, [x, y])

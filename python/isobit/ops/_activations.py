"""Gated activations."""

from typing import Protocol

from isobit import _core
from isobit._frameworks import Tensor
from isobit._planning import Call, dispatch, merge_axes
from isobit._tracing import is_traced, traced_ops
from isobit.ops._text import row_axes, variant


class Gated(Protocol):
    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor: ...


def _gated(name: str) -> Gated:
    def operation(x: Tensor, out: Tensor | None = None) -> Tensor:
        """An activation of each row's gates, times its other half, in `out` if it is given.

        `x` is [..., 2D] and the result [..., D]. The shipped kernel of this name has the formula.
        """
        if not is_traced(x):
            allocated = dispatch(plan_gated, name, x, out)
            return allocated[0] if out is None else out
        if out is None:
            return getattr(traced_ops(), name)(x)
        getattr(traced_ops(), f"{name}_out")(x, out)
        return out

    operation.__module__ = "isobit.ops"
    operation.__name__ = operation.__qualname__ = name
    return operation


GATED = {name: _gated(name) for name in _core.Kernel.shipped_names() if name.endswith("_and_mul")}


def sigmoid_mul(x: Tensor, gate: Tensor) -> Tensor:
    """`x *= sigmoid(gate)`. Returns `x`, which is [T, H * D]; `gate` is that or [T, H, D]."""
    if is_traced(x):
        traced_ops().sigmoid_mul(x, gate)
    else:
        dispatch(plan_sigmoid_mul, None, x, gate)
    return x


def fused_gate_sigmoid_mul_add(
    hidden: Tensor, gate_weight: Tensor, shared: Tensor, final: Tensor
) -> Tensor:
    """`final += sigmoid(hidden @ gate_weight) * shared` in each row. Returns `final`."""
    if is_traced(hidden):
        traced_ops().fused_gate_sigmoid_mul_add(hidden, gate_weight, shared, final)
    else:
        dispatch(plan_gate_add, None, hidden, gate_weight, shared, final)
    return final


def plan_gated(name: str, x_value: Tensor, out_value: Tensor | None) -> _core.DispatchPlan:
    call = Call(name)
    x = call.rows("x", x_value)
    if x.shape[-1] % 2:
        call.fail(f"{x}, but its last axis must be even, not odd")
    shape = (*x.shape[:-1], x.shape[-1] // 2)
    out = call.optional("out", out_value, written=True) or call.allocate("out", shape, x)
    call.require_like(out, shape, x)
    x, out = merge_axes(x.rank - 1, (x, 0), (out, 0))
    return call.plan(variant(name, **row_axes(x.rank - 1)), [x, out])


def plan_sigmoid_mul(_: None, x_value: Tensor, gate_value: Tensor) -> _core.DispatchPlan:
    call = Call("sigmoid_mul")
    if getattr(gate_value, "ndim", 2) not in (2, 3):
        call.fail(f"gate must be 2D or 3D, but its shape is {list(gate_value.shape)}")
    x, gate = call.rows("x", x_value, written=True), call.tensor("gate", gate_value)
    if gate.rank == 3 and x.shape == (gate.shape[0], gate.shape[1] * gate.shape[2]):
        row, column = x.strides
        heads = x.viewed(gate.shape, (row, column * gate.shape[2], column))
    else:
        call.require_shape(gate, x.shape, x)
        heads = x
    call.require_dtype(gate, x.dtype)
    views = merge_axes(gate.rank - 1, (heads, 1), (gate, 1))
    if views[0].rank == 2:
        views = merge_axes(0, *((view, 1) for view in views))
    return call.plan(variant("sigmoid_mul"), views)


def plan_gate_add(_: None, *values: Tensor) -> _core.DispatchPlan:
    call = Call("fused_gate_sigmoid_mul_add")
    hidden = call.rows("hidden", values[0])
    weight, shared = call.tensor("gate_weight", values[1]), call.tensor("shared", values[2])
    final = call.tensor("final", values[3], written=True)
    call.require_like(weight, hidden.shape[-1:], hidden)
    call.require_like(shared, hidden.shape, hidden)
    call.require_like(final, hidden.shape, hidden)
    hidden, shared, final = merge_axes(hidden.rank - 1, (hidden, 0), (shared, 0), (final, 0))
    kernel = variant("fused_gate_sigmoid_mul_add", **row_axes(hidden.rank - 1))
    return call.plan(kernel, [hidden, weight, shared, final])

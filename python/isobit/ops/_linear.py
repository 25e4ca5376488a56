"""The linear layer."""

from collections.abc import Sequence
from typing import Any

from isobit import _core
from isobit._dtypes import FLOATS
from isobit._frameworks import Tensor
from isobit._options import Value
from isobit._packed import Packed, taken_apart, weights_of
from isobit._planning import Call, Layout, dispatch, merge_axes
from isobit._schemas import define, define_in_place
from isobit._tracing import is_traced, traced_ops
from isobit.ops._text import row_axes, variant

_FP8 = ("e4m3", "e4m3fnuz")
_BLOCK = 128


def linear(
    x: Tensor,
    weight: Tensor | Packed,
    residual: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    weight_scale: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x @ weight.T + bias + residual` with one rounding, in `out` if it is given.

    `weight` may be packed. FP8 weights of [N, K] need a `weight_scale` of
    [ceil(N / 128), ceil(K / 128)]. `x` is then quantised too, by token and 128 channels.
    """
    if block_shape is not None:
        _check_blocks(block_shape, weight_scale)
    weight, form = taken_apart(weight)
    arguments = (x, weight, residual, bias, weight_scale)
    if not is_traced(x):
        allocated = dispatch(_plan, form, *arguments, out)
        return allocated[0] if out is None else out
    if out is None:
        return traced_ops().linear(None, *arguments, form)[0]
    traced_ops().linear_out(out, *arguments, form)
    return out


def _check_blocks(block_shape: object, scale: Tensor | None) -> None:
    if not isinstance(block_shape, list | tuple) or list(block_shape) != [_BLOCK, _BLOCK]:
        Call("linear").fail(f"block_shape is {block_shape!r}, not [{_BLOCK}, {_BLOCK}] or None")
    if scale is None:
        Call("linear").fail("block_shape is for FP8 weights, with their weight_scale")


def _weight_options(call: Call, x: Layout, w: Layout, scale: Layout | None) -> dict[str, Value]:
    if w.rank != 2:
        call.fail(f"weight shape mismatch: {w}, but must be 2D as {x}")
    call.require_shape(w, (w.shape[0], x.shape[-1]), x)
    call.require_dtype(w, x.dtype, *_FP8)
    if w.dtype not in _FP8:
        if scale:
            call.fail(f"weight_scale is for FP8 weights, but {w}")
        return {}
    blocks = [-(-size // _BLOCK) for size in w.shape]
    if not scale:
        call.fail(f"{w}, so it needs a weight_scale of {blocks}")
    call.require_dtype(scale, *FLOATS)
    call.require_shape(scale, blocks, w)
    return {"w_codes": w.dtype, "block_scales": scale.dtype}


def _plan(form: str | None, *values: Tensor | None) -> _core.DispatchPlan:
    call = Call("linear")
    x = call.rows("x", values[0])
    w, parts, options = weights_of(call, call.tensor("weight", values[1]), form, "w", x.dtype)
    residual, bias = call.optional("residual", values[2]), call.optional("bias", values[3])
    scale = call.optional("weight_scale", values[4])
    options |= _weight_options(call, x, w, scale)
    if bias:
        call.require_shape(bias, w.shape[:1], w)
        call.require_dtype(bias, *dict.fromkeys((x.dtype, "f32")))
        options["bias"] = True if bias.dtype == x.dtype else bias.dtype
    shape = (*x.shape[:-1], w.shape[0])
    out = call.optional("out", values[5], written=True) or call.allocate("out", shape, x)
    results = [residual, out] if residual else [out]
    for each in results:
        call.require_like(each, shape, x)
    rows, *results = merge_axes(x.rank - 1, *((each, 0) for each in (x, *results)))
    if options:
        kernel = variant("linear", **options, residual=bool(residual), **row_axes(rows.rank - 1))
    else:  # The tuning tables know these two by their own names for the tensors.
        kernel = variant("gemm_add" if residual else "gemm", **row_axes(rows.rank - 1, "M"))
    return call.plan(kernel, [rows, *parts, *filter(None, (scale, bias)), *results])


def _run_traced(
    out: Tensor | None,
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    bias: Tensor | None = None,
    weight_scale: Tensor | None = None,
    form: str | None = None,
) -> list[Tensor]:
    return list(dispatch(_plan, form, x, weight, residual, bias, weight_scale, out))


def _fake(_: None, x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    form = rest[3] if len(rest) > 3 else None
    rows = (Packed(weight, form) if form else weight).shape[0]
    return [x.new_empty((*x.shape[:-1], rows))]


_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor? residual, Tensor? bias=None, Tensor? weight_scale=None, "
    "str? form=None"
)
# Saved traces pass an `eps`, which is None.
define(
    f"linear(float? eps, {_ARGUMENTS}) -> Tensor[]",
    _run_traced,
    _fake,
)
define_in_place(f"linear_out(Tensor(a!) out, {_ARGUMENTS})", _run_traced)

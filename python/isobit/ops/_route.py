"""Chooses each token's experts."""

import math
import numbers
from typing import NamedTuple

from isobit import _core
from isobit._dtypes import FLOATS
from isobit._frameworks import Tensor, is_traced, traced_ops
from isobit._planning import Call, dispatch, merge_axes
from isobit.ops._text import printed, shipped, with_row_axes

_SCORINGS = ("softmax", "sigmoid")
_LARGEST_F32 = 3.4028234e38


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Each token's `top_k` weights (f32) and experts (int32), best first, ties to the lower id.

    `scoring` is "softmax" or "sigmoid". `bias` is added for the choice alone. Only the experts of
    the best `top_groups` of `groups` compete. A group scores its best, or with a bias the sum of
    its two best.
    """
    options = (top_k, scoring, renormalize, groups, top_groups, scale)
    if is_traced(logits):
        weights, ids = traced_ops().route(logits, bias, *options)
    else:
        weights, ids = dispatch(plan_route, options, logits, bias)
    return weights, ids


class _Options(NamedTuple):
    top_k: int
    scoring: str
    renormalize: bool
    groups: int
    top_groups: int
    scale: float


def _check(call: Call, options: _Options, experts: int) -> None:
    def require_count(name: str, most: int) -> None:
        value = getattr(options, name)
        # Options that are equal share a plan, so 2.0 must pass wherever 2 does.
        if not isinstance(value, numbers.Real) or value not in range(1, most + 1):
            call.fail(f"{name} must be an integer from 1 to {most}, not {value!r}")

    require_count("groups", experts)
    if experts % options.groups:
        call.fail(f"groups is {options.groups}, which doesn't divide the {experts} experts")
    require_count("top_groups", int(options.groups))
    require_count("top_k", experts // int(options.groups) * int(options.top_groups))
    if options.scoring not in _SCORINGS:
        call.fail(f"scoring must be {' or '.join(_SCORINGS)}, not {options.scoring!r}")
    if not isinstance(options.scale, numbers.Real) or not math.fabs(options.scale) <= _LARGEST_F32:
        call.fail(f"scale must be a finite f32, not {options.scale!r}")


def plan_route(
    values: tuple[int, str, bool, int, int, float], logits_value: Tensor, bias_value: Tensor | None
) -> _core.Plan:
    call, options = Call("route"), _Options(*values)
    logits, bias = call.rows("logits", logits_value), call.optional("bias", bias_value)
    if logits.shape[-1] == 0:
        call.fail(f"{logits}, which has no experts")
    _check(call, options, logits.shape[-1])
    if bias:
        call.require_dtype(bias, *FLOATS)
        call.require_shape(bias, logits.shape[-1:], logits)
    shape = (*logits.shape[:-1], int(options.top_k))
    weights, ids = (
        call.allocate("topk_weights", shape, "f32"),
        call.allocate("topk_ids", shape, "i32"),
    )
    logits, weights, ids = merge_axes(logits.rank - 1, (logits, 0), (weights, 0), (ids, 0))
    source = _core.with_constant(shipped("route").source, "scale", float(options.scale))
    if not bias:
        source = _core.with_constant(source, "bias", 0.0)
    kernel = printed(
        with_row_axes(source, logits.rank - 1),
        K=shape[-1],
        SIGMOID=int(options.scoring == "sigmoid"),
        BIASED=int(bool(bias)),
        RENORMALIZE=int(bool(options.renormalize)),
        G=int(options.groups),
        TOP_G=int(options.top_groups),
    )
    return call.plan(kernel, [logits, *filter(None, [bias]), weights, ids])

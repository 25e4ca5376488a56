"""Chooses each token's experts."""

import functools
import math
import numbers
from typing import Any, NamedTuple

from isobit import _core
from isobit._dtypes import FLOATS
from isobit._frameworks import Tensor
from isobit._options import Keywords, name_in, to_words, values_of
from isobit._planning import Call, dispatch, merge_axes
from isobit._tracing import is_traced, traced_ops
from isobit.ops._text import row_axes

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
    **options: float | str | None,
) -> tuple[Tensor, Tensor]:
    """Each token's `top_k` weights (f32) and experts (int32), best first, ties to the lower id.

    `scoring` is "softmax", "sigmoid", "sqrtsoftplus" or "sparsemixer". `bias` is added for the
    choice alone. Only the experts of the best `top_groups` of `groups` compete. A group scores its
    best, or with a bias the sum of its two best. Any other keyword is an option that the shipped
    kernel `route` declares, such as `shared_experts`, which adds slots.
    """
    rest, more = (renormalize, groups, top_groups, scale), tuple(options.items())
    if is_traced(logits):
        words = to_words(more)
        weights, ids = traced_ops().route(logits, bias, top_k, name_in(scoring), *rest, words)
    else:
        weights, ids = dispatch(plan_route, (top_k, scoring, *rest, more), logits, bias)
    return weights, ids


class _Options(NamedTuple):
    top_k: int
    scoring: str
    renormalize: bool
    groups: int
    top_groups: int
    scale: float
    more: Keywords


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
    if not isinstance(options.scale, numbers.Real) or not math.fabs(options.scale) <= _LARGEST_F32:
        call.fail(f"scale must be a finite f32, not {options.scale!r}")


def slot_count(top_k: int, more: Keywords) -> int:
    shared = dict(more).get("shared_experts", 0)
    if not isinstance(shared, int | float) or not 0 <= shared < 2**31:
        raise ValueError(f"shared_experts must be an integer from 0 up, not {shared!r}")
    return top_k + int(shared)


@functools.lru_cache(maxsize=1024)
def _kernel(options: _Options, has_bias: bool, leading_axes: int) -> _core.Kernel:
    return _core.route_kernel(
        int(options.top_k),
        name_in(options.scoring),
        bool(options.renormalize),
        has_bias,
        int(options.groups),
        int(options.top_groups),
        float(options.scale),
        {**values_of(options.more), **row_axes(leading_axes)},
    )


def plan_route(
    values: tuple[Any, ...], logits_value: Tensor, bias_value: Tensor | None
) -> _core.DispatchPlan:
    call, options = Call("route"), _Options(*values)
    logits, bias = call.rows("logits", logits_value), call.optional("bias", bias_value)
    if logits.shape[-1] == 0:
        call.fail(f"{logits}, which has no experts")
    _check(call, options, logits.shape[-1])
    if bias:
        call.require_dtype(bias, *FLOATS)
        call.require_shape(bias, logits.shape[-1:], logits)
    try:
        # As plain values, which can be hashed whatever the caller gave.
        more = tuple(values_of(options.more).items())
        shape = (*logits.shape[:-1], slot_count(int(options.top_k), more))
    except ValueError as error:
        call.fail(str(error))
    weights, ids = (
        call.allocate("topk_weights", shape, "f32"),
        call.allocate("topk_ids", shape, "i32"),
    )
    logits, weights, ids = merge_axes(logits.rank - 1, (logits, 0), (weights, 0), (ids, 0))
    try:
        plain = options._replace(
            scoring=name_in(options.scoring), renormalize=bool(options.renormalize), more=more
        )
        kernel = _kernel(plain, bool(bias), logits.rank - 1)
    except ValueError as error:
        call.fail(str(error))
    return call.plan(kernel, [logits, *filter(None, [bias]), weights, ids])

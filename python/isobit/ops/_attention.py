"""Attention to a paged cache."""

import math
import numbers
from typing import Any

from isobit import _core
from isobit._dtypes import FLOATS
from isobit._frameworks import Tensor
from isobit._planning import Call, Layout, dispatch
from isobit._tracing import is_traced, traced_ops
from isobit.ops._text import variant

# The scale, the window and the softcap, as the caller gave them.
Settings = tuple[Any, Any, Any]

_INTEGERS = ("i32", "i64")


def attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lengths: Tensor,
    query_starts: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Causal grouped-query attention, whose bits for a token depend on its own sequence alone.

    `q` is [T, N, D] and the caches are [pages, page size, KV, D]. Sequence b has the pages
    `block_table[b]`, and owns the rows from `query_starts[b]` to `query_starts[b + 1]`, which are
    the last of its `kv_lengths[b]` keys. Other rows give zeros. `scale` is 1 / sqrt(D) by default.
    A token sees `window` keys, its own included. `sinks` [N] are scores that have no value.
    """
    tensors = (q, k_cache, v_cache, block_table, kv_lengths, query_starts, sinks)
    settings = (scale, window, softcap)
    if is_traced(q):
        if out is None:
            return traced_ops().attention(*tensors, *settings)
        traced_ops().attention_out(out, *tensors, *settings)
        return out
    made = dispatch(plan_attention, settings, *tensors, out)
    return made[0] if out is None else out


def _positive(call: Call, name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 1e-30 <= float(value) <= 1e30:
        call.fail(f"{name} must be None or a number from 1e-30 to 1e30, not {value!r}")
    return float(value)


def _options(call: Call, settings: Settings, q: Layout, sinks: Layout | None) -> dict[str, Any]:
    scale, window, softcap = settings
    if scale is None:
        scale = 1 / math.sqrt(max(q.shape[2], 1))
    options: dict[str, Any] = {"scale": _positive(call, "scale", scale)}
    if window is not None:
        if not isinstance(window, numbers.Real) or not 1 <= float(window) <= 2**40 or window % 1:
            call.fail(f"window must be None or a whole number from 1 to 2**40, not {window!r}")
        options["window"] = math.floor(window)
    if softcap is not None:
        options["softcap"] = _positive(call, "softcap", softcap)
    if q.dtype != "bf16":
        options["precise"] = True
    if sinks is not None:
        options["sinks"] = sinks.dtype
    return options


def bind_attention(settings: Settings, *values: Tensor) -> tuple[Call, _core.Kernel, list[Layout]]:
    """Checks a call, and gives its kernel and that kernel's arguments."""
    call = Call("attention")
    q = call.rows("q", values[0])
    names = ("k_cache", "v_cache", "block_table", "kv_lengths", "query_starts")
    keys, cached, table, lengths, starts = map(call.tensor, names, values[1:6])
    sinks = call.optional("sinks", values[6])
    out = call.optional("out", values[7], written=True) or call.allocate("out", q.shape, q)
    for tensor, axes in (
        (q, ("tokens", "heads", "width")),
        (keys, ("pages", "page size", "KV heads", "width")),
        (table, ("sequences", "pages")),
    ):
        if tensor.rank != len(axes):
            call.fail(f"{tensor}, but must be [{', '.join(axes)}]")
    _, heads, width = q.shape
    _, page, kv_heads, _ = keys.shape
    call.require_like(keys, (*keys.shape[:3], width), q)
    call.require_like(cached, keys.shape, keys)
    if not kv_heads or heads % kv_heads:
        call.fail(f"{heads} query heads don't group onto {kv_heads} KV heads")
    if not page:
        call.fail(f"{keys}, but a page must hold a key")
    call.require_shape(lengths, table.shape[:1], table)
    call.require_shape(starts, (table.shape[0] + 1,), table)
    for tensor in (table, lengths, starts):
        call.require_dtype(tensor, *_INTEGERS)
    if sinks is not None:
        call.require_shape(sinks, (heads,), q)
        call.require_dtype(sinks, *FLOATS)
    call.require_like(out, q.shape, q)
    arguments = [q, keys, cached, table, lengths, starts, *([sinks] if sinks else []), out]
    return call, variant("attention", **_options(call, settings, q, sinks)), arguments


def plan_attention(settings: Settings, *values: Tensor) -> _core.DispatchPlan:
    call, kernel, arguments = bind_attention(settings, *values)
    return call.plan(kernel, arguments) if all(arguments[0].shape) else call.plan(None, [])

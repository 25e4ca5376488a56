"""What a decoder's step needs around its products and its attention. Rows are tokens."""

import numbers
from collections.abc import Sequence
from typing import Any

from isobit import _core
from isobit._dtypes import FLOATS, INDICES
from isobit._frameworks import Tensor
from isobit._planning import Call, Layout, dispatch
from isobit._schemas import define, define_in_place
from isobit._tracing import is_traced, traced_ops
from isobit.ops._text import variant

MOST_TOKEN_IDS = 1 << 22


def add_rms_norm_in_place(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """`add_rms_norm` of two [T, H] tensors, whose results replace them. Returns both."""
    if is_traced(x):
        traced_ops().add_rms_norm_in_place(eps, x, residual, weight)
    else:
        dispatch(_plan_norm, eps, x, residual, weight)
    return x, residual


def rope_in_place(
    positions: Tensor,
    q: Tensor,
    k: Tensor,
    turns: Tensor,
    magnitude: float = 1.0,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """Rotate-half RoPE of `q` [T, N, D] and `k` [T, KV, D] at `positions` [T]. Returns both.

    `turns` is an int64 tensor [R] of the list that `rope_turns` returns beside `magnitude`. The
    first 2R channels turn. With weights of [D], each head gets an RMSNorm first.
    """
    tensors = (positions, q, k, turns, q_weight, k_weight)
    if is_traced(q):
        traced_ops().rope_in_place(magnitude, eps, *tensors)
    else:
        dispatch(_plan_rope, (magnitude, eps), *tensors)
    return q, k


def write_cache(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    """Copies `k` and `v`, each [T, KV, D], into caches of [pages, page size, KV, D].

    Token t goes to place `slots[t] % page size` of page `slots[t] // page size`. A slot that is
    negative or past the end is skipped, and of repeated ones the last wins.
    """
    if is_traced(k):
        traced_ops().write_cache(k, v, k_cache, v_cache, slots)
    else:
        dispatch(_plan_write, None, k, v, k_cache, v_cache, slots)


def log_probs(logits: Tensor, tokens: Tensor | None = None) -> Tensor:
    """In f32, the log-softmax of `logits` [T, V], or only its values at `tokens` [T, K]."""
    if is_traced(logits):
        return traced_ops().log_probs(logits, tokens)
    return dispatch(_plan_log_probs, None, logits, tokens)[0]


def sample(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    temperature: Tensor,
    *,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
) -> Tensor:
    """An int64 token for each row of `logits` [T, V]. All the others have a value for each row.

    A row's token depends on nothing but that row's own values. A temperature of 0 takes the first
    of the greatest logits. A `top_k` of 0, a `top_p` of 1 and a `min_p` of 0 filter nothing.
    """
    run = traced_ops().sample if is_traced(logits) else _sample
    return run(logits, seeds, positions, temperature, top_k, top_p, min_p)


def _sample(
    logits: Tensor, seeds: Tensor, positions: Tensor, temperature: Tensor, *filters: Tensor | None
) -> Tensor:
    cutoff = None
    if any(each is not None for each in filters):
        (cutoff,) = dispatch(_plan_cutoff, None, logits, temperature, *filters)
    return dispatch(_plan_sample, None, logits, seeds, positions, temperature, cutoff)[0]


class _StepCall(Call):
    """A call whose tensors have fixed ranks. It collects them in the kernel's order."""

    def __init__(self, operation: str, kernel: str = "") -> None:
        super().__init__(operation)
        self._kernel = kernel or operation
        self._arguments: list[Layout] = []
        self._options: dict[str, Any] = {}
        self._sizes: dict[str, tuple[int, Layout]] = {}

    def add(
        self, name: str, value: Tensor, axes: str, dtypes: Sequence[str], *, written: bool = False
    ) -> Layout:
        """`axes` names the tensor's sizes, as in "T, H". A name has one size in the whole call."""
        if isinstance(value, numbers.Number | list):
            self.fail(
                f"{name} is {type(value).__name__}, but must be a tensor of [{axes}] in "
                f"{' or '.join(dtypes)}, on the call's device"
            )
        tensor, names = self.tensor(name, value, written=written), axes.split(", ")
        if tensor.rank != len(names):
            self.fail(f"{name} shape mismatch: {tensor}, but must be [{axes}]")
        for axis, size in zip(names, tensor.shape, strict=True):
            known, because = self._sizes.setdefault(axis, (size, tensor))
            if size != known:
                self.fail(
                    f"{name} shape mismatch: {tensor}, but must be [{axes}] with {axis} = {known}, "
                    f"as {because}"
                )
        self.require_dtype(tensor, *dtypes)
        self._arguments.append(tensor)
        return tensor

    def add_optional(
        self, name: str, value: Tensor | None, axes: str, dtypes: Sequence[str]
    ) -> Layout | None:
        if value is None:
            return self.optional(name, None)
        self._options[name] = True
        return self.add(name, value, axes, dtypes)

    def add_output(self, name: str, shape: Sequence[int], dtype: str) -> None:
        self._arguments.append(self.allocate(name, shape, dtype))

    def set_number(self, name: str, value: object, least: float, most: float) -> None:
        if not isinstance(value, numbers.Real) or not least <= float(value) <= most:
            self.fail(f"{name} must be a number from {least} to {most}, not {value!r}")
        self._options[name] = float(value)

    def finish(self, **options: float) -> _core.DispatchPlan:
        return self.plan(variant(self._kernel, **self._options, **options), self._arguments)


def _plan_norm(eps: float, x: Tensor, residual: Tensor, weight: Tensor) -> _core.DispatchPlan:
    call = _StepCall("add_rms_norm_in_place")
    dtype = [call.add("x", x, "T, H", FLOATS, written=True).dtype]
    call.add("residual", residual, "T, H", dtype, written=True)
    call.add("weight", weight, "H", dtype)
    call.set_number("eps", eps, 0, 1)
    return call.finish()


def _plan_rope(settings: tuple[float, float], *values: Tensor) -> _core.DispatchPlan:
    call, (magnitude, eps) = _StepCall("rope_in_place"), settings
    call.add("positions", values[0], "T", INDICES)
    q = call.add("q", values[1], "T, N, D", FLOATS, written=True)
    call.add("k", values[2], "T, KV, D", [q.dtype], written=True)
    turns = call.add("turns", values[3], "R", ["i64"])
    if not 1 <= turns.shape[0] <= q.shape[2] // 2:
        call.fail(f"{turns}, but must have from 1 to {q.shape[2] // 2} values as {q}")
    q_weight = call.add_optional("q_weight", values[4], "D", [q.dtype])
    if bool(q_weight) != bool(call.add_optional("k_weight", values[5], "D", [q.dtype])):
        call.fail("q_weight and k_weight go together, but only one is given")
    call.set_number("magnitude", magnitude, 0, 1024)
    call.set_number("eps", eps, 0, 1)
    return call.finish()


def _plan_write(_: None, k: Tensor, *values: Tensor) -> _core.DispatchPlan:
    call = _StepCall("write_cache")
    dtype = [call.add("k", k, "T, KV, D", FLOATS).dtype]
    call.add("v", values[0], "T, KV, D", dtype)
    for name, cache in zip(("k_cache", "v_cache"), values[1:3], strict=True):
        pages = call.add(name, cache, "pages, page size, KV, D", dtype, written=True)
        if not pages.shape[1]:
            call.fail(f"{pages}, but a page must hold a key")
    call.add("slots", values[3], "T", INDICES)
    return call.finish()


def _add_logits(call: _StepCall, value: Tensor) -> Layout:
    logits = call.add("logits", value, "T, V", FLOATS)
    if not 1 <= logits.shape[1] <= MOST_TOKEN_IDS:
        call.fail(f"{logits}, but a row must have from 1 to {MOST_TOKEN_IDS:,} values")
    return logits


def _plan_log_probs(_: None, value: Tensor, tokens: Tensor | None) -> _core.DispatchPlan:
    call = _StepCall("log_probs")
    logits = _add_logits(call, value)
    chosen = call.add_optional("tokens", tokens, "T, K", INDICES) or logits
    call.add_output("y", chosen.shape, "f32")
    return call.finish()


def _plan_sample(_: None, *values: Tensor) -> _core.DispatchPlan:
    call = _StepCall("sample")
    logits = _add_logits(call, values[0])
    call.add("seeds", values[1], "T", ["i64"])
    call.add("positions", values[2], "T", INDICES)
    call.add("temperature", values[3], "T", ["f32"])
    call.add_optional("cutoff", values[4], "T", ["f32"])
    call.add_output("tokens", logits.shape[:1], "i64")
    return call.finish()


def _plan_cutoff(_: None, *values: Tensor) -> _core.DispatchPlan:
    call, neutral = _StepCall("sample", "sample_cutoff"), {"top_k": 0, "top_p": 1, "min_p": 0}
    logits = _add_logits(call, values[0])
    call.add("temperature", values[1], "T", ["f32"])
    for name, value in zip(tuple(neutral), values[2:], strict=True):
        if value is None:
            call.optional(name, None)
        else:
            call.add(name, value, "T", INDICES if name == "top_k" else ["f32"])
            del neutral[name]
    call.add_output("cutoff", logits.shape[:1], "f32")
    return call.finish(short=logits.dtype == "bf16", **neutral)


define_in_place(
    "add_rms_norm_in_place(float eps, Tensor(a!) x, Tensor(b!) residual, Tensor weight)",
    lambda *arguments: dispatch(_plan_norm, *arguments),
)
define_in_place(
    "rope_in_place(float magnitude, float eps, Tensor positions, Tensor(a!) q, Tensor(b!) k, "
    "Tensor turns, Tensor? q_weight, Tensor? k_weight)",
    lambda *arguments: dispatch(_plan_rope, arguments[:2], *arguments[2:]),
)
define_in_place(
    "write_cache(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots)",
    lambda *tensors: dispatch(_plan_write, None, *tensors),
)
define(
    "log_probs(Tensor logits, Tensor? tokens) -> Tensor",
    lambda *tensors: dispatch(_plan_log_probs, None, *tensors)[0],
    lambda logits, tokens: logits.new_empty((logits if tokens is None else tokens).shape).float(),
)
define(
    "sample(Tensor logits, Tensor seeds, Tensor positions, Tensor temperature, Tensor? top_k, "
    "Tensor? top_p, Tensor? min_p) -> Tensor",
    _sample,
    lambda logits, *_: logits.new_empty(logits.shape[:1]).long(),
)

"""The parts of a decoder's layer: norms, RoPE, attention to a cache, and the MLP."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

from isobit import _core
from isobit._dtypes import FLOATS
from isobit._frameworks import Tensor
from isobit._planning import Call, Layout, dispatch, merge_axes
from isobit._tracing import is_traced, traced_ops
from isobit.ops._text import row_axes, variant

# Each takes `eps` or None, and then its operation's tensors.
Planner = Callable[..., _core.DispatchPlan]


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x * x) + eps) * weight` in each row."""
    return _run("rms_norm", eps, x, weight)[0]


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(x + residual, weight, eps), x + residual)`."""
    y, total = _run("add_rms_norm", eps, x, residual, weight)
    return y, total


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate-half RoPE of `q` [..., N, D] and `k` [..., KV, D]. `cos` and `sin` are [..., D]."""
    q, k = _run("rope", None, q, k, cos, sin)
    return q, k


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """`rope` of each head's RMSNorm, with one rounding. The weights are [D]."""
    q, k = _run("qk_norm_rope", eps, q, k, cos, sin, q_weight, k_weight)
    return q, k


def decode_attention(
    q: Tensor, k_new: Tensor, v_new: Tensor, k_cache: Tensor, v_cache: Tensor, mask: Tensor
) -> Tensor:
    """Grouped-query attention of a new token to a cache and to itself, scaled by 1 / sqrt(D).

    `q` is [..., N, D], the new key and value are [..., KV, D] and the caches [..., KV, L, D]. The
    additive `mask` is [..., L + 1], the new token last. A slot at -8192 or below is not read.
    """
    return _run("decode_attention", None, q, k_new, v_new, k_cache, v_cache, mask)[0]


def swiglu_mlp(x: Tensor, w1: Tensor, w2: Tensor, residual: Tensor) -> Tensor:
    """`silu_and_mul(x @ w1.T) @ w2.T + residual`. `w1` is [2I, H], gate rows first."""
    return _run("swiglu_mlp", None, x, w1, w2, residual)[0]


def _run(name: str, eps: float | None, *tensors: Tensor) -> Sequence[Tensor]:
    if is_traced(tensors[0]):
        results: Sequence[Tensor] = getattr(traced_ops(), name)(eps, *tensors)
        return results
    return dispatch(PLANNERS[name], eps, *tensors)


class _RowCall(Call):
    """A call whose tensors, but for the weights, share the leading axes of the first."""

    def __init__(self, operation: str, name: str, value: Tensor, row_rank: int) -> None:
        super().__init__(operation)
        self.first = self.rows(name, value)
        if self.first.rank < row_rank:
            self.fail(f"{self.first}, but must have {row_rank} axes or more")
        self._leading = self.first.shape[:-row_rank]
        self._arguments = [self.first]
        self._weights: set[str] = set()

    def add(self, name: str, value: Tensor, *row: int | None, any_float: bool = False) -> Layout:
        """Adds a tensor with the leading axes. None stands for any size."""
        return self._add(name, value, (*self._leading, *row), any_float)

    def add_weight(self, name: str, value: Tensor, *shape: int | None) -> Layout:
        self._weights.add(name)
        return self._add(name, value, shape, any_float=False)

    def add_output(self, name: str, *row: int) -> None:
        self._arguments.append(self.allocate(name, (*self._leading, *row), self.first))

    def finish(self, name: str, row_size: str = "T", **constants: float) -> _core.DispatchPlan:
        rows = [each for each in self._arguments if each.name not in self._weights]
        merged = merge_axes(len(self._leading), *((each, 0) for each in rows))
        leading = merged[0].rank - (self.first.rank - len(self._leading))
        views = {view.name: view for view in merged}
        kernel = variant(name, **constants, **row_axes(leading, row_size))
        return self.plan(kernel, [views.get(each.name, each) for each in self._arguments])

    def finish_with_eps(self, name: str, eps: Any) -> _core.DispatchPlan:
        """With a constant in place of the kernel's tensor `eps`."""
        if not isinstance(eps, numbers.Real) or not 0 <= float(eps) <= 1:
            self.fail(f"eps must be a number from 0 to 1, not {eps!r}")
        return self.finish(name, eps=float(eps))

    def _add(
        self, name: str, value: Tensor, shape: Sequence[int | None], any_float: bool
    ) -> Layout:
        tensor = self.tensor(name, value)
        if tensor.rank != len(shape):
            self.fail(f"{name} shape mismatch: {tensor}, but must be {len(shape)}D as {self.first}")
        sizes = zip(tensor.shape, shape, strict=True)
        self.require_shape(tensor, [own if n is None else n for own, n in sizes], self.first)
        self.require_dtype(tensor, *(FLOATS if any_float else [self.first.dtype]))
        self._arguments.append(tensor)
        return tensor


def _plan_rms_norm(eps: float, x: Tensor, weight: Tensor) -> _core.DispatchPlan:
    call = _RowCall("rms_norm", "x", x, 1)
    width = call.first.shape[-1]
    call.add_weight("weight", weight, width)
    call.add_output("y", width)
    return call.finish_with_eps("rms_norm", eps)


def _plan_add_rms_norm(
    eps: float, x: Tensor, residual: Tensor, weight: Tensor
) -> _core.DispatchPlan:
    call = _RowCall("add_rms_norm", "x", x, 1)
    width = call.first.shape[-1]
    call.add("residual", residual, width)
    call.add_weight("weight", weight, width)
    call.add_output("y", width)
    call.add_output("total", width)
    return call.finish_with_eps("add_rms_norm", eps)


def _plan_rope(
    eps: float | None, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *weights: Tensor
) -> _core.DispatchPlan:
    kernel = "qk_norm_rope" if weights else "rope"
    call = _RowCall(kernel, "q", q, 2)
    heads, width = call.first.shape[-2:]
    if width % 2:
        call.fail(f"{call.first}, but its last axis must be even, not odd")
    kv_heads = call.add("k", k, None, width).shape[-2]
    angles = call.add("cos", cos, width, any_float=True)
    call.require_dtype(call.add("sin", sin, width, any_float=True), angles.dtype)
    for name, weight in zip(("q_weight", "k_weight"), weights, strict=False):
        call.add_weight(name, weight, width)
    call.add_output("q_out", heads, width)
    call.add_output("k_out", kv_heads, width)
    return call.finish_with_eps(kernel, eps) if weights else call.finish(kernel)


def _plan_attention(_: None, q: Tensor, *values: Tensor) -> _core.DispatchPlan:
    k_new, v_new, k_cache, v_cache, mask = values
    call = _RowCall("decode_attention", "q", q, 2)
    heads, width = call.first.shape[-2:]
    kv_heads = call.add("k_new", k_new, None, width).shape[-2]
    if not kv_heads or heads % kv_heads:
        call.fail(f"{heads} query heads don't group onto {kv_heads} KV heads")
    call.add("v_new", v_new, kv_heads, width)
    slots = call.add("k_cache", k_cache, kv_heads, None, width).shape[-2]
    call.add("v_cache", v_cache, kv_heads, slots, width)
    call.add("mask", mask, slots + 1, any_float=True)
    call.add_output("y", heads, width)
    return call.finish("decode_attention")


def _plan_mlp(_: None, x: Tensor, w1: Tensor, w2: Tensor, residual: Tensor) -> _core.DispatchPlan:
    call = _RowCall("swiglu_mlp", "x", x, 1)
    width = call.first.shape[-1]
    gate_up = call.add_weight("w1", w1, None, width)
    if gate_up.shape[0] % 2:
        call.fail(f"{gate_up}, but its gate and up rows must make an even number")
    call.add_weight("w2", w2, width, gate_up.shape[0] // 2)
    call.add("residual", residual, width)
    call.add_output("y", width)
    return call.finish("swiglu_mlp")


PLANNERS: dict[str, Planner] = {
    "rms_norm": _plan_rms_norm,
    "add_rms_norm": _plan_add_rms_norm,
    "rope": _plan_rope,
    "qk_norm_rope": _plan_rope,
    "decode_attention": _plan_attention,
    "swiglu_mlp": _plan_mlp,
}

"""The operations of a decoder's step, each with a gradient.

A result always comes from isobit's kernel. Its gradient comes from the same formula in PyTorch,
which is evaluated only in the backward pass.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from isobit import ops
from isobit._kernel import Kernel, load
from isobit._pack import unpack
from isobit._packed import Packed

BLOCK = 128


class _Exact(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, exact: Any, formula: Any, *tensors: Tensor | None) -> Any:
        context.formula = formula
        context.save_for_backward(*tensors)
        return exact(*tensors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        needs = context.needs_input_grad[2:]
        inputs: list[Any] = [
            each if each is None else each.detach().requires_grad_(need)
            for each, need in zip(context.saved_tensors, needs, strict=True)
        ]
        with torch.enable_grad():
            results = context.formula(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        pairs = [pair for pair in zip(results, gradients, strict=True) if pair[0].requires_grad]
        wanted = [each for each, need in zip(inputs, needs, strict=True) if need]
        outputs, weights = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(outputs, wanted, weights, allow_unused=True))
        return None, None, *(next(found) if need else None for need in needs)


def _needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def tracked(exact: Callable[..., Any], formula: Callable[..., Any], *tensors: Tensor | None) -> Any:
    """`exact(*tensors)`, with the gradient of `formula(*tensors)`."""
    if _needs_gradient(tensors):
        return _Exact.apply(exact, formula, *tensors)  # type: ignore[no-untyped-call]
    return exact(*tensors)


class Matrix(NamedTuple):
    """A linear layer, or one for each expert: `weight` is [N, K] or [E, N, K]."""

    weight: Tensor
    bias: Tensor | None = None
    # For FP8: one for each block of 128 by 128, or else [..., R, 1] for R equal runs of rows.
    scale: Tensor | None = None
    has_blocks: bool = False
    form: str | None = None  # Of experts that are packed, whose `weight` is their storage.

    def operand(self, weight: Tensor) -> Tensor | Packed:
        return Packed(weight, self.form) if self.form else weight

    def scales(self) -> Tensor | None:
        """As the operations take them. They are made anew, as a trainer may overwrite `scale`."""
        if self.scale is None or self.has_blocks:
            return self.scale if self.scale is None else self.scale.float()
        scale, repeats = self.scale.float(), self.weight.shape[-2] // self.scale.shape[-2]
        return scale if repeats == 1 else scale.repeat_interleave(repeats, -2)

    def values(self, dtype: torch.dtype) -> Tensor:
        """The weights that the codes stand for."""
        if self.form:
            unpacked: Tensor = unpack(Packed(self.weight, self.form), dtype)
            return unpacked
        scales = self.scales()
        if scales is None:
            return self.weight
        if self.has_blocks:
            scales = scales.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)
        rows, columns = self.weight.shape[-2:]
        return (self.weight.float() * scales[..., :rows, :columns]).to(dtype)


def _trainable(matrix: Matrix) -> Tensor:
    """Codes have no gradient."""
    return matrix.weight if matrix.scale is None else matrix.weight.detach()


@functools.cache
def _linear_by_rows(codes: torch.dtype, has_bias: bool, has_residual: bool) -> Kernel:
    """For FP8 weights with a scale for each row, which multiplies the finished product."""
    name = "e4m3" if codes == torch.float8_e4m3fn else "e4m3fnuz"
    given = {"w_global": True, "bias": has_bias, "residual": has_residual}
    return load("linear").with_options(w_codes=name, block_scales=1.0, **given)


def linear(x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
    def exact(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Any:
        scales = matrix.scales()
        if scales is None or matrix.has_blocks:
            return ops.linear(x, weight, residual, bias=bias, weight_scale=scales)
        kernel = _linear_by_rows(weight.dtype, bias is not None, residual is not None)
        return kernel(x, weight, scales[:, 0], *(y for y in (bias, residual) if y is not None))

    def formula(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        y = functional.linear(x, matrix._replace(weight=weight).values(x.dtype), bias)
        return y if residual is None else y + residual

    y: Tensor = tracked(exact, formula, x, _trainable(matrix), matrix.bias, residual)
    return y


def joined_linear(x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
    """A row of a weight gives the same bits whether or not it is stored with the others."""
    results = [linear(x, matrix) for matrix in matrices]
    return results[0] if len(results) == 1 else torch.cat(results, 1)


@functools.cache
def _gemm_of(dtype: torch.dtype) -> Kernel:
    name = "bf16" if dtype == torch.bfloat16 else "f16"
    return load("gemm").with_options(a=name, b=name)


def unrounded_linear(x: Tensor, weight: Tensor) -> Tensor:
    """In f32. An engine may hold such a weight in f32, but it counts as the model's dtype."""
    y: Tensor = tracked(
        lambda x, weight: _gemm_of(x.dtype)(x, weight, F="f32"),
        lambda x, weight: functional.linear(x.float(), weight.float()),
        x,
        weight.to(x.dtype),
    )
    return y


def _normed(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if weight is None:
        return x.float()
    return functional.rms_norm(x.float(), weight.shape, weight.float(), eps)


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The norm of the total, and the total."""
    if residual is None:
        norm = functools.partial(ops.rms_norm, eps=eps)
        return tracked(norm, lambda x, w: _normed(x, w, eps).to(x.dtype), x, weight), x
    y, total = tracked(
        functools.partial(ops.add_rms_norm, eps=eps),
        lambda x, residual, w: (_normed(x + residual, w, eps).to(x.dtype), x + residual),
        x,
        residual,
        weight,
    )
    return y, total


class Rope(NamedTuple):
    positions: Tensor
    turns: Tensor
    magnitude: float


def rope(
    q: Tensor, k: Tensor, by: Rope, weights: tuple[Tensor | None, Tensor | None], eps: float
) -> tuple[Tensor, Tensor]:
    """In place, unless a gradient needs the old values."""
    is_kept = _needs_gradient((q, k, *weights))

    def exact(q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None) -> Any:
        q, k = (q.clone(), k.clone()) if is_kept else (q, k)
        norms: dict[str, Any] = {"q_weight": q_weight, "k_weight": k_weight, "eps": eps}
        return ops.rope_in_place(by.positions, q, k, by.turns, by.magnitude, **norms)

    def turned(x: Tensor, weight: Tensor | None) -> Tensor:
        angles = (by.positions[:, None, None] * by.turns).float() * (torch.pi / 2**63)
        cos, sin, pairs = angles.cos() * by.magnitude, angles.sin() * by.magnitude, len(by.turns)
        a, b, rest = _normed(x, weight, eps).tensor_split([pairs, 2 * pairs], -1)
        return torch.cat((a * cos - b * sin, b * cos + a * sin, rest), -1).to(x.dtype)

    q, k = tracked(exact, lambda q, k, a, b: (turned(q, a), turned(k, b)), q, k, *weights)
    return q, k


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def silu_and_mul(x: Tensor) -> Tensor:
    y: Tensor = tracked(ops.silu_and_mul, _swiglu, x)
    return y


def route(logits: Tensor, bias: Tensor | None, options: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """The weights and the ids. The choice itself has no gradient."""
    weights, ids = ops.route(logits, bias=bias if bias is None else bias.float(), **options)

    def formula(logits: Tensor) -> Tensor:
        is_softmax = options["scoring"] == "softmax"
        scores = logits.float().softmax(-1) if is_softmax else logits.float().sigmoid()
        chosen = scores.gather(1, ids.long())
        total = chosen.sum(1, keepdim=True).clamp(min=1e-30) if options["renormalize"] else 1
        return chosen / total * float(options["scale"])

    return tracked(lambda _: weights, formula, logits), ids


def _gated(x: Tensor, form: Mapping[str, Any]) -> Tensor:
    if form["activation"] == "silu":
        return _swiglu(x)
    limit, alpha = form.get("limit", 7.0), form.get("alpha", 1.702)
    gate, up = x[:, 0::2].clamp(max=limit), x[:, 1::2].clamp(-limit, limit)
    y: Tensor = gate * (alpha * gate).sigmoid() * (up + 1)
    return y


def experts(
    x: Tensor, weights: Tensor, ids: Tensor, first: Matrix, second: Matrix, form: Mapping[str, Any]
) -> Tensor:
    def exact(x: Tensor, weights: Tensor, w1: Tensor, w2: Tensor, *biases: Tensor | None) -> Any:
        more = {"w1_scale": first.scales(), "w2_scale": second.scales(), **form}
        more |= {"w1_bias": biases[0], "w2_bias": biases[1]}
        more["block_shape"] = [BLOCK, BLOCK] if first.has_blocks else None
        return ops.fused_experts(x, first.operand(w1), second.operand(w2), weights, ids, **more)

    def formula(x: Tensor, weights: Tensor, w1: Tensor, w2: Tensor, *biases: Any) -> Tensor:
        # Unbinding gives each stacked tensor one gradient, where indexing gives one per expert.
        layers = [
            (matrix._replace(weight=w).values(x.dtype).unbind(), b if b is None else b.unbind())
            for matrix, w, b in zip((first, second), (w1, w2), biases, strict=True)
        ]
        y = x.float() * 0
        for expert in torch.unique(ids).tolist():
            (a, a_bias), (b, b_bias) = ((w[expert], b and b[expert]) for w, b in layers)
            rows, slots = torch.where(ids == expert)
            part = functional.linear(_gated(functional.linear(x[rows], a, a_bias), form), b, b_bias)
            y.index_add_(0, rows, part * weights[rows, slots, None])
        return y.to(x.dtype)

    tensors = (x, weights, _trainable(first), _trainable(second), first.bias, second.bias)
    y: Tensor = tracked(exact, formula, *tensors)
    return y


@functools.cache
def _greedy() -> Kernel:
    return load("sample").with_options(greedy=True)


def likeliest(logits: Tensor) -> Tensor:
    """The tokens of `ops.sample` at a temperature of 0, for less."""
    unread = logits.new_empty(len(logits), dtype=torch.int64)
    tokens: Tensor = _greedy()(
        logits, unread, unread, unread.new_empty(len(logits), dtype=torch.float32)
    )
    return tokens


def log_probs(logits: Tensor, tokens: Tensor | None = None) -> Tensor:
    """In f32, the log-softmax of `logits` [..., V], or only its value at each of `tokens` [...].

    These are the bits that an exact engine serves, and they have a gradient.
    """
    if tokens is not None and tokens.shape != logits.shape[:-1]:
        raise ValueError(
            f"log_probs: tokens is {list(tokens.shape)}, but must be {list(logits.shape[:-1])} "
            f"as logits is {list(logits.shape)}"
        )
    chosen = None if tokens is None else tokens.reshape(-1, 1)

    def formula(rows: Tensor) -> Tensor:
        every = rows.float().log_softmax(1)
        if chosen is None:
            return every
        inside = chosen.clamp(0, rows.shape[1] - 1)
        return every.gather(1, inside.long()) * (inside == chosen)

    rows = logits.reshape(-1, logits.shape[-1])
    y: Tensor = tracked(lambda rows: ops.log_probs(rows, chosen), formula, rows)
    return y.view((logits if tokens is None else tokens).shape)

"""The mixture-of-experts layer."""

from collections.abc import Sequence
from typing import NamedTuple

from isobit import _core
from isobit._dtypes import FLOATS, INDICES
from isobit._frameworks import Tensor, is_traced, traced_ops
from isobit._planning import Call, Layout, dispatch
from isobit.ops._text import printed

_NO_FP8 = "FP8 is not supported; dequantise the weights to bf16 or f16"


def fused_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """For each token, the weighted sum of its experts' gated MLPs, in `out` if it is given.

    `hidden_states` is [T, H], `w1` [E, 2I, H] with the gate rows first, `w2` [E, H, I], and the
    weights and ids [T, k]. `activation` is "silu", "gelu", "gelu_tanh" or "swigluoai"; the last
    has gate and up rows interleaved. `expert_map` maps an id to a local expert or -1. A slot whose
    expert is absent or out of range adds nothing.
    """
    if w1_scale is not None or w2_scale is not None or block_shape is not None:
        raise ValueError(f"fused_experts: w1_scale, w2_scale or block_shape is set, but {_NO_FP8}")
    options = (activation, apply_router_weight_on_input, global_num_experts)
    tensors = (hidden_states, w1, w2, topk_weights, topk_ids, expert_map, w1_bias, w2_bias)
    if not is_traced(hidden_states):
        allocated = dispatch(plan_experts, options, *tensors, out)
        return allocated[0] if out is None else out
    if out is None:
        return traced_ops().fused_experts(*tensors, *options)
    traced_ops().fused_experts_out(out, *tensors, *options)
    return out


class _Layer(NamedTuple):
    """In the order of the kernel's parameters."""

    x: Layout
    w1: Layout
    w2: Layout
    weights: Layout
    ids: Layout
    expert_map: Layout | None
    w1_bias: Layout | None
    w2_bias: Layout | None


def _check(call: Call, layer: _Layer, global_experts: int) -> None:
    x, w1, w2, weights, ids, expert_map, w1_bias, w2_bias = layer
    for tensor, rank in ((x, 2), (w1, 3), (ids, 2), (expert_map, 1)):
        if tensor and tensor.rank != rank:
            call.fail(f"{tensor}, but must be {rank}D")
    if w1.dtype.startswith(("e4m3", "e5m2")):
        call.fail(f"{w1}, but {_NO_FP8}")
    (tokens, hidden), (experts, rows, _) = x.shape, w1.shape
    if rows % 2:
        call.fail(f"{w1}, but its gate and up rows must make an even number")
    call.require_dtype(x, *FLOATS)
    call.require_like(w1, (experts, rows, hidden), x)
    call.require_like(w2, (experts, hidden, rows // 2), w1)
    call.require_dtype(ids, *INDICES)
    call.require_shape(ids, (tokens, ids.shape[1]), x)
    call.require_shape(weights, ids.shape, ids)
    for tensor in filter(None, (weights, w1_bias, w2_bias)):
        call.require_dtype(tensor, *dict.fromkeys(("f32", x.dtype)))
    for bias, w in ((w1_bias, w1), (w2_bias, w2)):
        if bias:
            call.require_shape(bias, w.shape[:2], w)
    if expert_map:
        call.require_dtype(expert_map, *INDICES)
    if global_experts not in (-1, (expert_map or w1).shape[0]):
        call.fail(f"global_num_experts is {global_experts!r}, but {expert_map or w1}")


def _kernel(call: Call, layer: _Layer, activation: str, weight_on_input: bool) -> _core.Kernel:
    biases = [bias.dtype if bias else None for bias in (layer.w1_bias, layer.w2_bias)]
    try:
        source = _core.moe_source(
            str(activation),
            bool(weight_on_input),
            layer.weights.dtype,
            bool(layer.expert_map),
            *biases,
        )
    except ValueError as error:
        call.fail(str(error))
    return printed(source)


def plan_experts(options: tuple[str, bool, int], *values: Tensor | None) -> _core.Plan:
    activation, weight_on_input, global_experts = options
    call = Call("fused_experts")
    layer = _Layer(
        call.tensor("hidden_states", values[0]),
        call.tensor("w1", values[1]),
        call.tensor("w2", values[2]),
        call.tensor("topk_weights", values[3]),
        call.tensor("topk_ids", values[4]),
        call.optional("expert_map", values[5]),
        call.optional("w1_bias", values[6]),
        call.optional("w2_bias", values[7]),
    )
    _check(call, layer, global_experts)
    x = layer.x
    out = call.optional("out", values[8], written=True) or call.allocate("out", x.shape, x)
    call.require_like(out, x.shape, x)
    return call.plan(_kernel(call, layer, activation, weight_on_input), [*filter(None, layer), out])

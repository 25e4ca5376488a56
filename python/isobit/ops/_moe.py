"""The mixture-of-experts layer."""

import enum
import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from isobit import _core
from isobit._dtypes import FLOATS, INDICES
from isobit._frameworks import Tensor
from isobit._options import Keywords, Value, name_in, to_words, values_of
from isobit._planning import Call, Layout, dispatch
from isobit._tracing import is_traced, traced_ops
from isobit.ops._text import printed

_CODES = ("e4m3", "e4m3fnuz")
_BLOCK = 128
_SCALES_BY_RANK = {1: _core.MoeScales.TENSOR, 2: _core.MoeScales.CHANNEL, 3: _core.MoeScales.BLOCK}

# vLLM's names for an activation together with some of the layer's options.
_COMPOUND_ACTIVATIONS: dict[str, tuple[str, dict[str, Value]]] = {
    "swigluoai_uninterleave": ("swigluoai", {"interleaved": False}),
    "swiglustep": ("silu", {"limit": 7.0, "limit_after_activation": True}),
}
_UNGATED = "_no_mul"


def fused_experts(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str | enum.Enum = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
    out: Tensor | None = None,
    **options: float | str | None,
) -> Tensor:
    """For each token, the weighted sum of its experts' gated MLPs, in `out` if it is given.

    `hidden_states` is [T, H], `w1` [E, 2I, H] with the gate rows first, `w2` [E, H, I], and the
    weights and ids [T, k]. `activation` is "silu" or another shipped one; "swigluoai"
    has gate and up rows interleaved. `expert_map` maps an id to a local expert or -1. A slot whose
    expert is absent or out of range adds nothing. Any other keyword is an option that the shipped
    kernel `fused_experts` declares, such as `limit=7.0`, `gated=False` or `transposed=True`.

    FP8 weights of [E, N, K] need scales: [E, ceil(N / 128), ceil(K / 128)] with
    `block_shape=[128, 128]`, and without it [E, N, 1] for each channel or [E] for each expert.
    The inputs of both products are then quantised too, by token and 128 channels.
    """
    blocks = tuple(block_shape) if isinstance(block_shape, list) else block_shape
    rest, more = (apply_router_weight_on_input, global_num_experts, blocks), tuple(options.items())
    optional = (w1_scale, w2_scale, expert_map, w1_bias, w2_bias)
    tensors = (hidden_states, w1, w2, topk_weights, topk_ids, *optional)
    if not is_traced(hidden_states):
        allocated = dispatch(plan_experts, (activation, *rest, more), *tensors, out)
        return allocated[0] if out is None else out
    arguments = (*tensors, name_in(activation), *rest, to_words(more))
    if out is None:
        return traced_ops().fused_experts(*arguments)
    traced_ops().fused_experts_out(out, *arguments)
    return out


class _Layer(NamedTuple):
    """In the order of the kernel's parameters."""

    x: Layout
    w1: Layout
    w2: Layout
    weights: Layout
    ids: Layout
    w1_scale: Layout | None
    w2_scale: Layout | None
    expert_map: Layout | None
    w1_bias: Layout | None
    w2_bias: Layout | None


def _check(call: Call, layer: _Layer, global_experts: int, options: dict[str, Value]) -> None:
    x, w1, w2, weights, ids, _, _, expert_map, w1_bias, w2_bias = layer
    for tensor, rank in ((x, 2), (w1, 3), (ids, 2), (expert_map, 1)):
        if tensor and tensor.rank != rank:
            call.fail(f"{tensor}, but must be {rank}D")
    # The order of a matrix's outputs and inputs.
    order = -1 if options.get("transposed") else 1
    (tokens, hidden), experts, rows = x.shape, w1.shape[0], w1.shape[1:][::order][0]
    inner, odd = divmod(rows, 2 if options.get("gated", True) else 1)
    if odd:
        call.fail(f"{w1}, but its gate and up rows must make an even number")
    call.require_dtype(x, *FLOATS)
    call.require_shape(w1, (experts, *(rows, hidden)[::order]), x)
    call.require_dtype(w1, x.dtype, *_CODES)
    call.require_like(w2, (experts, *(hidden, inner)[::order]), w1)
    call.require_dtype(ids, *INDICES)
    call.require_shape(ids, (tokens, ids.shape[1]), x)
    call.require_shape(weights, ids.shape, ids)
    for tensor in filter(None, (weights, w1_bias, w2_bias)):
        call.require_dtype(tensor, *dict.fromkeys(("f32", x.dtype)))
    for bias, outputs, w in ((w1_bias, rows, w1), (w2_bias, hidden, w2)):
        if bias:
            call.require_shape(bias, (experts, outputs), w)
    if expert_map:
        call.require_dtype(expert_map, *INDICES)
    # vLLM counts only the routed experts, and shared ones may follow them.
    if global_experts != -1 and global_experts not in range((expert_map or w1).shape[0] + 1):
        call.fail(f"global_num_experts is {global_experts!r}, but {expert_map or w1}")


def _block_counts(w: Layout) -> list[int]:
    experts, *matrix = w.shape
    return [experts, *(-(-size // _BLOCK) for size in matrix)]


def _block_scale(call: Call, scale: Layout, w: Layout) -> Layout:
    call.require_shape(scale, _block_counts(w), w)
    return scale


def _check_not_joined(call: Call, scale: Layout, w1: Layout) -> None:
    """Checkpoints scale gate and up apart, and those blocks are w1's only if none is partial."""
    experts, together, across = _block_counts(w1)
    width = w1.shape[1] // 2
    apart = 2 * -(-width // _BLOCK)
    if width % _BLOCK == 0 or scale.shape != (experts, apart, across):
        return
    problem = (
        f"the blocks of w1_scale must run over all {2 * width} rows of w1. As I = {width} is no "
        f"multiple of {_BLOCK}, gate's and up's own scales can't be joined: pad the experts, or "
        "quantise w1 as one matrix"
    )
    if apart != together:
        call.fail(
            f"w1_scale shape mismatch: it is {list(scale.shape)}, but must be "
            f"{[experts, together, across]}, because {problem}"
        )
    warnings.warn(
        f"fused_experts: {problem}. At this width the shape can't show which was done", stacklevel=5
    )


def _row_scale(call: Call, scale: Layout, w: Layout) -> Layout:
    """As [E] or [E, N], without the axes of size 1 that it may have after those."""
    experts, rows, _ = w.shape
    shapes = [
        shape
        for shape in ((experts,), (experts, rows))
        if scale.rank <= w.rank and scale.shape == shape + (1,) * (scale.rank - len(shape))
    ]
    if not shapes:
        blocks = _block_counts(w)
        call.fail(
            f"{scale.name} shape mismatch: it is {list(scale.shape)}, but must be [{experts}] or "
            f"[{experts}, {rows}, 1], or {blocks} with block_shape=[{_BLOCK}, {_BLOCK}], as {w}"
        )
    return scale.viewed(shapes[0], scale.strides[: len(shapes[0])])


def _with_scales(
    call: Call, layer: _Layer, block_shape: object, options: dict[str, Value]
) -> _Layer:
    """The layer with its scales checked, and seen as the kernel takes them."""
    first, second = layer.w1_scale, layer.w2_scale
    if layer.w1.dtype not in _CODES:
        if first or second or block_shape is not None:
            call.fail(f"w1_scale, w2_scale and block_shape are for FP8 weights, but {layer.w1}")
        return layer
    if options.get("transposed"):
        call.fail(f"{layer.w1}, and FP8 weights can't be transposed")
    if not first or not second:
        call.fail(f"{layer.w1}, so w1_scale and w2_scale are both needed")
    if not isinstance(block_shape, tuple | None) or block_shape not in (None, (_BLOCK, _BLOCK)):
        call.fail(f"block_shape is {block_shape!r}, not the list [{_BLOCK}, {_BLOCK}] or None")
    call.require_dtype(first, *FLOATS)
    call.require_dtype(second, first.dtype)
    if block_shape is not None and options.get("gated", True):
        _check_not_joined(call, first, layer.w1)
    view = _row_scale if block_shape is None else _block_scale
    w1_scale, w2_scale = view(call, first, layer.w1), view(call, second, layer.w2)
    # Beside scales for each channel, one for each expert is the same for all of its channels.
    if w1_scale.rank < w2_scale.rank:
        w1_scale = w1_scale.viewed(layer.w1.shape[:2], (*w1_scale.strides, 0))
    if w2_scale.rank < w1_scale.rank:
        w2_scale = w2_scale.viewed(layer.w2.shape[:2], (*w2_scale.strides, 0))
    return layer._replace(w1_scale=w1_scale, w2_scale=w2_scale)


# Each batch size makes a plan, and all of them share this expansion.
@functools.lru_cache(maxsize=1024)
def _source(fields: tuple[Any, ...], more: tuple[tuple[str, Value], ...]) -> str:
    arguments: tuple[Any, ...] = (*fields, dict(more))
    return _core.moe_source(*arguments)


def _kernel(
    call: Call, layer: _Layer, activation: str, weight_on_input: bool, options: dict[str, Value]
) -> _core.Kernel:
    scale = layer.w1_scale
    fields = (
        activation,
        bool(weight_on_input),
        layer.weights.dtype,
        layer.w1.dtype if scale else None,
        _SCALES_BY_RANK[scale.rank] if scale else _core.MoeScales.BLOCK,
        scale.dtype if scale else "f32",
        bool(layer.expert_map),
        *(bias.dtype if bias else None for bias in (layer.w1_bias, layer.w2_bias)),
    )
    try:
        return printed(_source(fields, tuple(options.items())))
    except ValueError as error:
        call.fail(str(error))


def _split_activation(name: str) -> tuple[str, dict[str, Value]]:
    if name.endswith(_UNGATED):
        return name.removesuffix(_UNGATED), {"gated": False}
    return _COMPOUND_ACTIVATIONS.get(name, (name, {}))


def plan_experts(
    settings: tuple[object, bool, int, object, Keywords], *values: Tensor | None
) -> _core.DispatchPlan:
    given_activation, weight_on_input, global_experts, block_shape, keywords = settings
    call = Call("fused_experts")
    try:
        activation, implied = _split_activation(name_in(given_activation))
        options = implied | values_of(keywords)
    except ValueError as error:
        call.fail(str(error))
    layer = _Layer(
        call.tensor("hidden_states", values[0]),
        call.tensor("w1", values[1]),
        call.tensor("w2", values[2]),
        call.tensor("topk_weights", values[3]),
        call.tensor("topk_ids", values[4]),
        call.optional("w1_scale", values[5]),
        call.optional("w2_scale", values[6]),
        call.optional("expert_map", values[7]),
        call.optional("w1_bias", values[8]),
        call.optional("w2_bias", values[9]),
    )
    _check(call, layer, global_experts, options)
    layer = _with_scales(call, layer, block_shape, options)
    x = layer.x
    out = call.optional("out", values[10], written=True) or call.allocate("out", x.shape, x)
    call.require_like(out, x.shape, x)
    kernel = _kernel(call, layer, activation, weight_on_input, options)
    return call.plan(kernel, [*filter(None, layer), out])

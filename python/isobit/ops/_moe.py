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
from isobit._packed import Packed, Weights, weights_of
from isobit._planning import Call, Layout, dispatch, prepare_all
from isobit._tracing import is_traced, traced_ops
from isobit.ops._moe_rows import (
    BLOCK,
    CODES,
    FP8_RESULTS,
    Rows,
    checked_rows,
    require_rank,
    result_shape,
    with_one_slot,
)
from isobit.ops._text import printed

_SCALES_BY_RANK = {1: _core.MoeScales.TENSOR, 2: _core.MoeScales.CHANNEL, 3: _core.MoeScales.BLOCK}

# vLLM's names for an activation together with some of the layer's options.
_COMPOUND_ACTIVATIONS: dict[str, tuple[str, dict[str, Value]]] = {
    "swigluoai_uninterleave": ("swigluoai", {"interleaved": False}),
    "swiglustep": ("silu", {"limit": 7.0, "limit_after_activation": True}),
}
_UNGATED = "_no_mul"


def fused_experts(
    hidden_states: Tensor,
    w1: Tensor | Packed,
    w2: Tensor | Packed,
    topk_weights: Tensor | None,
    topk_ids: Tensor | None,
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
    inplace: bool = False,
    hidden_scale: Tensor | None = None,
    expert_counts: Tensor | None = None,
    workspace: Tensor | None = None,
    **options: float | str | None,
) -> Tensor:
    """For each token, the weighted sum of its experts' gated MLPs, in `out` if it is given.

    `hidden_states` is [T, H], `w1` [E, 2I, H] with the gate rows first, `w2` [E, H, I], and the
    weights and ids [T, k]. `activation` is "silu" or another shipped one; "swigluoai"
    has gate and up rows interleaved. `expert_map` maps an id to a local expert or -1. A slot whose
    expert is absent or out of range adds nothing. Any other keyword is an option that the shipped
    kernel `fused_experts` declares, such as `limit=7.0`, `gated=False` or `transposed=True`.
    `w1` and `w2` may each be packed.

    FP8 weights of [E, N, K] need scales: [E, ceil(N / 128), ceil(K / 128)] with
    `block_shape=[128, 128]`, and without it [E, N, 1] for each channel or [E] for each expert.
    The inputs of both products are then quantised too, by token and 128 channels, unless
    `hidden_states` is FP8 already, with a `hidden_scale` of [T, ceil(H / 128)].

    `inplace` writes the result over `hidden_states`, and `combine=False` returns each slot's, as
    [T, k, H]. With `layout="contiguous"` each row is a slot, and the ids are [T]. With
    `layout="batched"` the rows are [E, M, H], and `expert_counts` takes the ids' place. Neither
    writes the results of padding rows. `fused_experts_workspace` sizes a `workspace`.
    """
    if inplace and out is not None:
        Call("fused_experts").fail("inplace=True can't go with out")
    blocks = tuple(block_shape) if isinstance(block_shape, list) else block_shape
    rest, more = (apply_router_weight_on_input, global_num_experts, blocks), tuple(options.items())
    if isinstance(w1, Packed):
        w1, more = w1.storage, (*more, ("w1_form", w1._form))
    if isinstance(w2, Packed):
        w2, more = w2.storage, (*more, ("w2_form", w2._form))
    optional = (w1_scale, w2_scale, expert_map, w1_bias, w2_bias)
    tensors = (hidden_states, w1, w2, topk_weights, topk_ids, *optional)
    if not is_traced(hidden_states):
        settings = (activation, *rest, more, inplace)
        allocated = dispatch(
            plan_experts, settings, *tensors, hidden_scale, expert_counts, out, workspace
        )
        return allocated[0] if allocated else hidden_states if inplace else out
    # A tracer plans the memory itself, so it has no use for the workspace.
    arguments = (*tensors, name_in(activation), *rest, to_words(more), hidden_scale, expert_counts)
    if inplace:
        traced_ops().fused_experts_in_place(*arguments)
        return hidden_states
    if out is None:
        return traced_ops().fused_experts(*arguments)
    traced_ops().fused_experts_out(out, *arguments)
    return out


def fused_experts_workspace(*arguments: Any, **keywords: Any) -> int:
    """The bytes of workspace that this call of `fused_experts` needs. It only compiles."""
    return prepare_all([functools.partial(fused_experts, *arguments, **keywords)])[0]


class _Layer(NamedTuple):
    """The experts' tensors, in the order of the kernel's parameters."""

    w1: Layout
    w2: Layout
    w1_scale: Layout | None
    w2_scale: Layout | None
    expert_map: Layout | None
    w1_bias: Layout | None
    w2_bias: Layout | None


def _check(
    call: Call, layer: _Layer, x: Layout, global_experts: int, options: dict[str, Value]
) -> None:
    w1, w2, _, _, expert_map, w1_bias, w2_bias = layer
    require_rank(call, expert_map, 1)
    # The order of a matrix's outputs and inputs.
    order = -1 if options.get("transposed") else 1
    hidden, experts, rows = x.shape[-1], w1.shape[0], w1.shape[1:][::order][0]
    inner, odd = divmod(rows, 2 if options.get("gated", True) else 1)
    if odd:
        call.fail(f"{w1}, but its gate and up rows must make an even number")
    call.require_shape(w1, (experts, *(rows, hidden)[::order]), x)
    call.require_dtype(w1, x.dtype, *(() if x.dtype in CODES else CODES))
    call.require_like(w2, (experts, *(hidden, inner)[::order]), w1)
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
    return [experts, *(-(-size // BLOCK) for size in matrix)]


def _block_scale(call: Call, scale: Layout, w: Layout) -> Layout:
    call.require_shape(scale, _block_counts(w), w)
    return scale


def _check_not_joined(call: Call, scale: Layout, w1: Layout) -> None:
    """Checkpoints scale gate and up apart, and those blocks are w1's only if none is partial."""
    experts, together, across = _block_counts(w1)
    width = w1.shape[1] // 2
    apart = 2 * -(-width // BLOCK)
    if width % BLOCK == 0 or scale.shape != (experts, apart, across):
        return
    problem = (
        f"the blocks of w1_scale must run over all {2 * width} rows of w1. As I = {width} is no "
        f"multiple of {BLOCK}, gate's and up's own scales can't be joined: pad the experts, or "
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
            f"[{experts}, {rows}, 1], or {blocks} with block_shape=[{BLOCK}, {BLOCK}], as {w}"
        )
    return scale.viewed(shapes[0], scale.strides[: len(shapes[0])])


def _with_scales(
    call: Call, layer: _Layer, block_shape: object, options: dict[str, Value]
) -> _Layer:
    """The layer with its scales checked, and seen as the kernel takes them."""
    first, second = layer.w1_scale, layer.w2_scale
    if layer.w1.dtype not in CODES:
        if first or second or block_shape is not None:
            call.fail(f"w1_scale, w2_scale and block_shape are for FP8 weights, but {layer.w1}")
        return layer
    if options.get("transposed"):
        call.fail(f"{layer.w1}, and FP8 weights can't be transposed")
    if not first or not second:
        call.fail(f"{layer.w1}, so w1_scale and w2_scale are both needed")
    if not isinstance(block_shape, tuple | None) or block_shape not in (None, (BLOCK, BLOCK)):
        call.fail(f"block_shape is {block_shape!r}, not the list [{BLOCK}, {BLOCK}] or None")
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
    call: Call,
    layer: _Layer,
    weights: Layout | None,
    activation: str,
    weight_on_input: bool,
    options: dict[str, Value],
) -> _core.Kernel:
    scale = layer.w1_scale
    fields = (
        activation,
        bool(weight_on_input),
        weights.dtype if weights else "f32",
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


def _implied(call: Call, rows: Rows, inplace: bool, options: dict[str, Value]) -> dict[str, Value]:
    """The options that follow from which tensors are there."""
    result = "out" if options.get("layout", "tokens") == "tokens" else "row_out"
    implied: dict[str, Value] = {} if rows.weights else {"weighted": False}
    implied |= {"hidden_scale": True} if rows.scale else {}
    implied |= {result: "hidden_states"} if inplace else {}
    for name in options.keys() & {"weighted", "row_out", "slot_out"}:
        call.fail(f"{name} follows from the other arguments, and can't be set by name")
    return implied


def _weights(call: Call, name: str, value: Tensor, x: Layout, options: dict[str, Value]) -> Weights:
    """Replaces the form among the options by what the kernel must be told of it."""
    for part in ("codes", "group", "scales", "zeros", "global"):
        if f"{name}_{part}" in options:
            call.fail(f"{name}_{part} follows from how {name} is packed, and can't be set by name")
    form = options.pop(f"{name}_form", None)
    dtype = x.dtype if x.dtype in FLOATS else FP8_RESULTS
    weights = weights_of(call, call.tensor(name, value), str(form) if form else None, name, dtype)
    if f"{name}_codes" in weights.options and options.get("transposed"):
        call.fail(f"{name} has 4 bits, and such weights can't be transposed")
    options |= weights.options
    return weights


def plan_experts(
    settings: tuple[object, bool, int, object, Keywords, bool], *values: Tensor | None
) -> _core.DispatchPlan:
    given_activation, weight_on_input, global_experts, block_shape, keywords, inplace = settings
    call = Call("fused_experts")
    try:
        activation, implied = _split_activation(name_in(given_activation))
        options = implied | values_of(keywords)
    except ValueError as error:
        call.fail(str(error))
    x = call.tensor("hidden_states", values[0], written=inplace)
    w1, first, _ = _weights(call, "w1", values[1], x, options)
    w2, second, _ = _weights(call, "w2", values[2], x, options)
    weights, ids = call.optional("topk_weights", values[3]), call.optional("topk_ids", values[4])
    layer = _Layer(w1, w2, *map(call.optional, _Layer._fields[2:], values[5:10]))
    scale = call.optional("hidden_scale", values[10])
    counts = call.optional("expert_counts", values[11])
    out = call.optional("out", values[12], written=True)
    call.use_workspace(values[13])

    layout = options.get("layout", "tokens")
    require_rank(call, w1, 3)
    rows = checked_rows(call, Rows(x, weights, ids, counts, scale), layout, w1)
    _check(call, layer, x, global_experts, options)
    layer = _with_scales(call, layer, block_shape, options)
    shape = result_shape(x.shape, ids.shape if ids else (), options)
    if inplace and (scale or shape != x.shape):
        call.fail("inplace=True can't go with FP8 rows or combine=False")
    out = x if inplace else out or call.allocate("out", shape, FP8_RESULTS if scale else x)
    call.require_shape(out, shape, x)
    call.require_dtype(out, *(FLOATS if scale else [x.dtype]))
    for tensor in filter(None, (weights, layer.w1_bias, layer.w2_bias)):
        call.require_dtype(tensor, *dict.fromkeys(("f32", out.dtype)))

    options |= _implied(call, rows, inplace, options)
    kernel = _kernel(call, layer, weights, activation, weight_on_input, options)
    by_row = [*rows, None if inplace else out]
    if layout == "contiguous":
        by_row = [each and with_one_slot(each) for each in by_row]
    arguments = [by_row[0], *first, *second, *by_row[1:4], *layer[2:], *by_row[4:]]
    return call.plan(kernel, [*filter(None, arguments)])

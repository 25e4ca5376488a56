"""The schema of each operation, and what it does with real tensors and with a tracer's."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from isobit._dtypes import BY_NAME
from isobit._frameworks import Tensor
from isobit._options import from_words, values_of
from isobit._planning import dispatch
from isobit._schemas import define, define_in_place
from isobit.ops import _activations, _attention, _decode, _gather, _moe, _moe_rows, _pad, _route


def _define_gated(name: str) -> None:
    define(
        f"{name}(Tensor x) -> Tensor",
        lambda x: dispatch(_activations.plan_gated, name, x, None)[0],
        lambda x: x.new_empty((*x.shape[:-1], x.shape[-1] // 2)),
    )
    define_in_place(
        f"{name}_out(Tensor x, Tensor(a!) out)",
        lambda x, out: dispatch(_activations.plan_gated, name, x, out),
    )


def _define_decode(name: str, tensors: str, fake: Callable[..., Sequence[Tensor]]) -> None:
    """`fake` gives a tensor of each output's shape and dtype."""
    define(
        f"{name}(float? eps, {tensors}) -> Tensor[]",
        lambda *arguments: list(dispatch(_decode.PLANNERS[name], *arguments)),
        lambda _, *inputs: [each.new_empty(each.shape) for each in fake(*inputs)],
    )


def _scatter(indices: Tensor, rows: Sequence[Tensor], buffers: Sequence[Tensor]) -> None:
    _gather.launch_scatters(indices, list(zip(rows, buffers, strict=True)))


def _experts(out: Tensor | None, *arguments: Any, inplace: bool = False) -> tuple[Tensor, ...]:
    # PyTorch leaves out the last arguments where they have their defaults.
    block_shape, words, scale, counts = (*arguments[13:], None, None, None)[:4]
    blocks = None if block_shape is None else tuple(block_shape)
    settings = (*arguments[10:13], blocks, from_words(words), inplace)
    return dispatch(_moe.plan_experts, settings, *arguments[:10], scale, counts, out, None)


def _fake_experts(x: Tensor, *rest: Any) -> Tensor:
    ids, (words, scale) = rest[3], (*rest[13:], None, None)[:2]
    options = values_of(from_words(words))
    shape = _moe_rows.result_shape(x.shape, () if ids is None else ids.shape, options)
    results = getattr(sys.modules["torch"], BY_NAME[_moe_rows.FP8_RESULTS].framework_name)
    return x.new_empty(shape, dtype=x.dtype if scale is None else results)


def _attend(out: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    return dispatch(_attention.plan_attention, arguments[7:], *arguments[:7], out)


def _choose(logits: Tensor, bias: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    return dispatch(_route.plan_route, (*arguments[:6], from_words(*arguments[6:])), logits, bias)


def _fake_route(logits: Tensor, _: Tensor | None, top_k: int, *rest: Any) -> tuple[Tensor, Tensor]:
    slots = _route.slot_count(top_k, from_words(*rest[5:]))
    torch, shape = sys.modules["torch"], (*logits.shape[:-1], slots)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


_EXPERTS = (
    "Tensor w1, Tensor w2, Tensor? topk_weights, Tensor? topk_ids, "
    "Tensor? w1_scale, Tensor? w2_scale, Tensor? expert_map, Tensor? w1_bias, Tensor? w2_bias, "
    "str activation, bool apply_router_weight_on_input, int global_num_experts, "
    "int[]? block_shape, str[]? options=None, Tensor? hidden_scale=None, "
    "Tensor? expert_counts=None"
)

for _name in _activations.GATED:
    _define_gated(_name)
define_in_place(
    "sigmoid_mul(Tensor(a!) x, Tensor gate)",
    lambda *tensors: dispatch(_activations.plan_sigmoid_mul, None, *tensors),
)
define_in_place(
    "fused_gate_sigmoid_mul_add(Tensor hidden, Tensor gate_weight, Tensor shared, "
    "Tensor(a!) final)",
    lambda *tensors: dispatch(_activations.plan_gate_add, None, *tensors),
)
define(
    "gather_rows(Tensor indices, Tensor[] buffers) -> Tensor[]",
    lambda indices, buffers: list(_gather.launch_gathers(indices, buffers)),
    lambda indices, buffers: [each.new_empty(indices.shape + each.shape[1:]) for each in buffers],
)
define_in_place("scatter_rows(Tensor indices, Tensor[] rows, Tensor(a!)[] buffers)", _scatter)
define(
    "pad(Tensor x, SymInt[] shape) -> Tensor",
    lambda x, shape: dispatch(_pad.plan_pad, tuple(shape), x)[0],
    lambda x, shape: x.new_empty(shape),
)
define(
    f"fused_experts(Tensor hidden_states, {_EXPERTS}) -> Tensor",
    lambda *arguments: _experts(None, *arguments)[0],
    _fake_experts,
)
define_in_place(f"fused_experts_out(Tensor(a!) out, Tensor hidden_states, {_EXPERTS})", _experts)
define_in_place(
    f"fused_experts_in_place(Tensor(a!) hidden_states, {_EXPERTS})",
    lambda *arguments: _experts(None, *arguments, inplace=True),
)
define(
    "route(Tensor logits, Tensor? bias, int top_k, str scoring, bool renormalize, int groups, "
    "int top_groups, float scale, str[]? options=None) -> (Tensor, Tensor)",
    _choose,
    _fake_route,
)

_ATTENTION = (
    "Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor kv_lengths, "
    "Tensor query_starts, Tensor? sinks, float? scale, int? window, float? softcap"
)

define(
    f"attention({_ATTENTION}) -> Tensor",
    lambda *arguments: _attend(None, *arguments)[0],
    lambda q, *_: q.new_empty(q.shape),
)
define_in_place(f"attention_out(Tensor(a!) out, {_ATTENTION})", _attend)

_ROPE = "Tensor q, Tensor k, Tensor cos, Tensor sin"

_define_decode("rms_norm", "Tensor x, Tensor weight", lambda x, _: [x])
_define_decode("add_rms_norm", "Tensor x, Tensor residual, Tensor weight", lambda x, *_: [x, x])
_define_decode("rope", _ROPE, lambda q, k, *_: [q, k])
_define_decode(
    "qk_norm_rope", f"{_ROPE}, Tensor q_weight, Tensor k_weight", lambda q, k, *_: [q, k]
)
_define_decode(
    "decode_attention",
    "Tensor q, Tensor k_new, Tensor v_new, Tensor k_cache, Tensor v_cache, Tensor mask",
    lambda q, *_: [q],
)
_define_decode("swiglu_mlp", "Tensor x, Tensor w1, Tensor w2, Tensor residual", lambda x, *_: [x])

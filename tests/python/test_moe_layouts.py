"""What engines need of fused_experts: DeepEP's layouts, FP8 rows, and memory of their own."""

import pytest
import torch
from helpers import DEVICE, assert_same_bits, launches, moe_inputs, randn

from isobit import ops

TOKENS, EXPERTS, RANKS, ALIGNMENT, HIDDEN, WIDTH = 6, 4, 2, 4, 256, 256
UNWRITTEN = -7.0
FP8 = torch.float8_e4m3fn


def layer(is_fp8=False):
    """The rows, the routing, and the keywords that have an entry for each expert."""
    x, w1, w2, weights, _ = moe_inputs(TOKENS, EXPERTS, 2, HIDDEN, WIDTH)
    # No token goes to the last expert.
    ids = torch.rand(TOKENS, EXPERTS - 1).argsort()[:, :2].int().to(DEVICE)
    experts = {"w1": w1, "w2": w2}
    for name, w in list(experts.items()) * is_fp8:
        experts[name] = (16 * w).to(FP8)
        experts[f"{name}_scale"] = (torch.rand(w.shape[:2], device=DEVICE) + 0.5) / 16
    return x, {"topk_weights": weights, "topk_ids": ids}, experts


def quantised(x):
    """As the manual says that the layer does it."""
    blocks = x.float().cpu().unflatten(-1, (-1, 128))
    scale = blocks.abs().amax(-1).clamp(min=1e-10) * (1 / torch.tensor(448.0))
    codes = (blocks * (1 / scale[..., None])).flatten(-2).to(FP8)
    return {"hidden_states": codes.to(DEVICE), "hidden_scale": scale.to(DEVICE)}


def dispatch(ids, own, layout):
    """The slot in each of a rank's rows, or -1 for padding, and the keywords that route them."""
    groups = [(ids.flatten() == expert).nonzero().flatten().tolist() for expert in own]
    sizes = [TOKENS + 1 if layout == "batched" else len(g) + -len(g) % ALIGNMENT for g in groups]
    padded = [each + [-1] * (size - len(each)) for each, size in zip(groups, sizes, strict=True)]
    if layout == "batched":
        counts = torch.tensor([len(each) for each in groups], dtype=torch.int32, device=DEVICE)
        return torch.tensor(padded, device=DEVICE), {"topk_ids": None, "expert_counts": counts}
    local = [-1 if slot < 0 else e for e, each in enumerate(padded) for slot in each]
    slots = torch.tensor([slot for each in padded for slot in each], device=DEVICE)
    return slots, {"topk_ids": torch.tensor(local, device=DEVICE)}


def slot_results(x, routing, experts, layout, sends_fp8=False):
    """[T, k, H], from the ranks of expert parallelism in turn. Padding rows hold NaN."""
    ids = routing["topk_ids"]
    results = x.new_full((ids.numel(), HIDDEN), torch.nan)
    for own in torch.arange(EXPERTS).chunk(RANKS):
        slots, keywords = dispatch(ids, own, layout)
        rows = x[slots // ids.shape[1]].masked_fill((slots < 0)[..., None], torch.nan)
        keywords |= quantised(rows) if sends_fp8 else {"hidden_states": rows}
        if sends_fp8 and layout == "batched":  # DeepEP lays these out by columns.
            keywords["hidden_scale"] = keywords["hidden_scale"].mT.contiguous().mT
        keywords |= {name: each[own[0] : own[-1] + 1] for name, each in experts.items()}
        out = torch.full_like(rows, UNWRITTEN)
        weights = routing["topk_weights"].flatten()[slots]
        ops.fused_experts(**keywords, topk_weights=weights, layout=layout, out=out)
        assert (out[slots < 0] == UNWRITTEN).all()
        results[slots[slots >= 0]] = out[slots >= 0]
    return results.unflatten(0, ids.shape)


@pytest.mark.parametrize("layout", ["contiguous", "batched"])
@pytest.mark.parametrize("form", ["bf16", "fp8_weights", "fp8_rows"])
def test_a_token_has_the_same_bits_through_each_layout(layout, form):
    x, routing, experts = layer(is_fp8=form != "bf16")
    slots = slot_results(x, routing, experts, layout, sends_fp8=form == "fp8_rows")
    assert_same_bits(slots, ops.fused_experts(x, **routing, **experts, combine=False))
    assert_same_bits(slots.float().sum(1).bfloat16(), ops.fused_experts(x, **routing, **experts))


@pytest.mark.parametrize("layout", ["contiguous", "batched"])
def test_ranks_of_tensor_and_expert_parallelism_add_up_to_the_whole_layer(layout):
    x, routing, experts = layer()
    firsts = experts["w1"].unflatten(1, (2, RANKS, -1)).unbind(2)
    total = sum(
        slot_results(x, routing, {"w1": w1.flatten(1, 2), "w2": w2}, layout).float()
        for w1, w2 in zip(firsts, experts["w2"].chunk(RANKS, 2), strict=True)
    )
    whole = ops.fused_experts(x, **routing, **experts).float()
    assert (total.sum(1) - whole).norm() < 2**-7 * whole.norm()


def test_fp8_rows_may_share_scales_and_choose_the_dtype_of_their_results():
    x, routing, experts = layer(is_fp8=True)
    rows = quantised(x)
    whole = ops.fused_experts(x, **routing, **experts)
    assert_same_bits(ops.fused_experts(**rows, **routing, **experts), whole)
    for shared in (rows["hidden_scale"][:, :1], rows["hidden_scale"][0, 0]):
        scales = shared, shared.expand(TOKENS, 2).contiguous()
        outs = [torch.empty_like(x, dtype=torch.float16) for _ in scales]
        for scale, out in zip(scales, outs, strict=True):
            ops.fused_experts(**rows | {"hidden_scale": scale}, **routing, **experts, out=out)
        assert_same_bits(*outs)


def test_uncombined_slots_need_no_weights_and_absent_ones_are_zero():
    x, routing, experts = layer()
    ids = routing["topk_ids"]
    ids[0, 0], ids[1, 1] = -1, EXPERTS
    slots = ops.fused_experts(x, **experts, topk_weights=None, topk_ids=ids, combine=False)
    routing["topk_weights"].fill_(1)
    assert_same_bits(slots, ops.fused_experts(x, **routing, **experts, combine=False))
    assert torch.equal(slots.any(-1), (ids >= 0) & (ids < EXPERTS))


def test_counts_out_of_range_stay_inside_the_batch():
    _, _, experts = layer()
    x, out = randn(EXPERTS, 3, HIDDEN), torch.full((EXPERTS, 3, HIDDEN), UNWRITTEN).bfloat16()
    counts = torch.tensor([-5, 2**31 - 1, 0, 1], dtype=torch.int32, device=DEVICE)
    routing = {"topk_weights": None, "topk_ids": None, "expert_counts": counts, "layout": "batched"}
    out = ops.fused_experts(x, **experts, **routing, out=out.to(DEVICE))
    assert (out != UNWRITTEN).any(-1).sum(1).tolist() == [0, 3, 0, 1]
    expected = torch.where(out == UNWRITTEN, x, out)
    assert_same_bits(ops.fused_experts(x, **experts, **routing, inplace=True), expected)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_in_place(is_compiled):
    x, routing, experts = layer()
    expected = ops.fused_experts(x, **routing, **experts)
    call = ops.fused_experts
    call = torch.compile(call, fullgraph=True, backend="aot_eager") if is_compiled else call
    assert call(x, **routing, **experts, inplace=True).data_ptr() == x.data_ptr()
    assert_same_bits(x, expected)


def test_a_tracer_knows_the_shape_and_dtype_of_the_slots_of_fp8_rows():
    x, routing, experts = layer(is_fp8=True)

    def slots(rows):
        out = ops.fused_experts(**rows, **routing, **experts, combine=False)
        return out, out.shape, out.dtype

    out, *traced = torch.compile(slots, fullgraph=True, backend="aot_eager")(quantised(x))
    assert traced == [(TOKENS, 2, HIDDEN), torch.bfloat16]
    assert_same_bits(out, ops.fused_experts(x, **routing, **experts, combine=False))


def test_the_callers_workspace():
    x, w1, w2, weights, ids = moe_inputs(tokens=64, top_k=8, hidden=2048, inner=64)
    with launches(0):
        size = ops.fused_experts_workspace(x, w1, w2, weights, ids)
    memory = torch.full((size + 16,), 0xFF, dtype=torch.uint8, device=DEVICE)
    out = ops.fused_experts(x, w1, w2, weights, ids, workspace=memory[:size])
    assert_same_bits(out, ops.fused_experts(x, w1, w2, weights, ids))
    assert (memory[:size] != 0xFF).any()
    assert (memory[size:] == 0xFF).all()
    for message, wrong in {
        f"needs a workspace of {size} bytes": memory[: size - 1],
        "not aligned": memory[1:],
        "must be contiguous": memory[::2],
    }.items():
        with launches(0), pytest.raises(ValueError, match=message):
            ops.fused_experts(x, w1, w2, weights, ids, workspace=wrong)


X, ROUTING, WEIGHTS = layer(is_fp8=True)
CODES, COUNTS = quantised(X), ROUTING["topk_ids"][:EXPERTS, 0]
BATCHED = {"layout": "batched", "topk_weights": None, "topk_ids": None, "expert_counts": COUNTS}
BATCHED["hidden_states"] = randn(EXPERTS, 3, HIDDEN)
WRONG = {
    "takes expert_counts": {"layout": "batched"},
    "the other layouts take topk_ids": {"expert_counts": COUNTS},
    "layout must be one of": {"layout": "sorted"},
    "topk_ids .* must be 1D": {"layout": "contiguous"},
    "hidden_states .* must be 3D": BATCHED | {"hidden_states": X},
    "expert_counts shape mismatch": BATCHED | {"expert_counts": COUNTS[1:]},
    "requires layout == tokens or not combine": BATCHED | {"combine": True},
    r"requires .* not given\(expert_map\)": BATCHED | {"expert_map": COUNTS},
    "requires weighted or": {"topk_weights": None, "apply_router_weight_on_input": True},
    "weighted follows from": {"weighted": False},
    "hidden_scale is needed": {"hidden_states": CODES["hidden_states"]},
    "hidden_scale is for FP8 rows": {"hidden_scale": CODES["hidden_scale"]},
    "hidden_scale shape mismatch": CODES | {"hidden_scale": CODES["hidden_scale"][:, 0]},
    "dtype mismatch: w1": CODES | {"w1": WEIGHTS["w1"].bfloat16()},
    "inplace=True can't go with out": {"inplace": True, "out": X},
    "inplace=True can't go with FP8": CODES | {"inplace": True},
    "inplace=True .* combine=False": {"inplace": True, "combine": False},
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_argument_is_named(message):
    with launches(0), pytest.raises(ValueError, match=message):
        ops.fused_experts(**{"hidden_states": X} | ROUTING | WEIGHTS | WRONG[message])

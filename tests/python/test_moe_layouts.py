"""DeepEP's two layouts, passed to fused_experts as rows with one slot each."""

import pytest
import torch
from helpers import DEVICE, assert_same_bits, moe_inputs

from isobit import ops

TOKENS, EXPERTS, RANKS, ALIGNMENT = 6, 4, 2, 4


def rows_of(ids, experts, is_batched):
    """For each row of a rank, its slot's number and its local expert. Padding has -1 for both."""
    rows = []
    for local, expert in enumerate(experts):
        slots = (ids.flatten() == expert).nonzero().flatten().tolist()
        padding = ids.numel() - len(slots) if is_batched else -len(slots) % ALIGNMENT
        rows += [(slot, local) for slot in slots] + [(-1, -1)] * padding
    return torch.tensor(rows, device=DEVICE).unbind(1)


def slot_results(x, w1, w2, weights, ids, is_batched):
    results = x.new_full((ids.numel(), x.shape[1]), torch.nan)
    for experts in torch.arange(EXPERTS).chunk(RANKS):
        slots, local = rows_of(ids, experts, is_batched)
        rows = x[slots // ids.shape[1]].masked_fill((slots < 0)[:, None], torch.nan)
        shares = weights.flatten()[slots, None]
        out = ops.fused_experts(rows, w1[experts], w2[experts], shares, local[:, None].contiguous())
        assert not out[slots < 0].any()
        results[slots[slots >= 0]] = out[slots >= 0]
    return results.unflatten(0, ids.shape).float()


@pytest.mark.parametrize("is_batched", [False, True], ids=["contiguous", "batched"])
def test_ranks_add_up_to_the_whole_layer(is_batched):
    x, w1, w2, weights, ids = moe_inputs(TOKENS, EXPERTS, top_k=2, inner=64)
    whole = ops.fused_experts(x, w1, w2, weights, ids)
    assert_same_bits(slot_results(x, w1, w2, weights, ids, is_batched).sum(1).bfloat16(), whole)

    halves = zip(w1.unflatten(1, (2, 2, -1)).unbind(2), w2.chunk(2, 2), strict=True)
    total = sum(slot_results(x, a.flatten(1, 2), b, weights, ids, is_batched) for a, b in halves)
    assert (total.sum(1) - whole).norm() < 2**-7 * whole.float().norm()

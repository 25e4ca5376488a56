"""After the warm-up, an exact engine's steps compile nothing."""

import pytest
import torch
from helpers import DEVICE

import isobit
from isobit import ops
from isobit.exact._warm_up import Limits, warm_up


@pytest.mark.parametrize("are_caches_apart", [False, True])
def test_no_step_compiles_after_the_warm_up(are_caches_apart):
    def forward(tokens, _, attend):
        qkv = torch.ones(len(tokens), 4, 64, dtype=torch.bfloat16, device=DEVICE)
        return attend(*qkv.split([2, 1, 1], 1), 7, None).flatten(1)

    def attend(q, k, v, window, sinks):
        caches = k.new_zeros(9, 1, 16, 128).transpose(1, 2).chunk(2, -1)
        if are_caches_apart:
            caches = k.new_zeros(2, 9, 16, 1, 64)
        ops.write_cache(k, v, *caches, torch.arange(3, device=DEVICE))
        batch = [torch.tensor(each).int().to(DEVICE) for each in ([[0] * 4] * 2, [1, 2], [0, 1, 3])]
        return ops.attention(q, *caches, *batch, window=window, sinks=sinks)

    warm_up(
        forward, lambda hidden: hidden, Limits(4, 2, 16), torch.device(DEVICE), are_caches_apart
    )
    before = isobit.stats()
    logits = forward(range(3), None, attend)[:2]
    ones = torch.ones(2, device=DEVICE)
    tokens = ops.sample(logits, ones.long(), ones.long(), ones)
    ops.log_probs(logits, tokens[:, None])
    counted = {name: value - before[name] for name, value in isobit.stats().items()}
    assert counted["launches"] > 0
    assert counted["compiles"] == counted["disk_hits"] == 0

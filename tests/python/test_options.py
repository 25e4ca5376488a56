"""Options of kernels, from Python."""

import copy
import enum
import hashlib
import itertools
import re

import pytest
import torch
from helpers import assert_same_bits, moe_inputs, randn

import isobit
from isobit import _core, ops

SOURCE = """
fn cube(x) = x * x * x

kernel shift<F>(x: F[N], optional bias: F[N]) -> (y: F[N])
  option f = relu
  option limit = inf
{
  y[n] = F(min(f(if given(bias) then x[n] + bias[n] else x[n]), limit))
}
"""


def test_a_kernels_options_are_set_by_name():
    x, bias = randn(9, dtype=torch.float32), randn(9, dtype=torch.float32)
    shift = isobit.kernel(SOURCE)
    assert_same_bits(shift(x), x.relu())
    variant = shift.with_options(f="cube", limit=0.5).with_options(bias=True)
    expected = ((x + bias) * (x + bias) * (x + bias)).clamp(max=0.5)
    assert_same_bits(variant(x, bias), expected)
    assert_same_bits(copy.deepcopy(variant)(x, bias), expected)
    with pytest.raises(ValueError, match="shift has no option `limt`; did you mean `limit`"):
        shift.with_options(limt=1)
    with pytest.raises(ValueError, match=r"shift: limit=0\.5 is neither .* with_options"):
        shift(x, limit=0.5)


def test_options_reach_a_traced_layer():
    inputs, activation = moe_inputs(), enum.Enum("Activation", {"OAI": "swigluoai"}).OAI

    def layer(*tensors):
        return ops.fused_experts(*tensors, activation=activation, interleaved=False)

    traced = torch.compile(layer, backend="aot_eager", fullgraph=True)(*inputs)
    assert_same_bits(traced, layer(*inputs))
    assert not torch.equal(traced, ops.fused_experts(*inputs, activation="swigluoai"))


def test_options_reach_a_traced_router():
    def router(logits):
        weights, ids = ops.route(logits, 2, shared_experts=1, shared_weight=0.1)
        return weights[:, 2] + ids[:, 2]

    logits = randn(3, 8)
    assert_same_bits(
        torch.compile(router, backend="aot_eager", fullgraph=True)(logits), router(logits)
    )


def released_layers():
    scaled = itertools.product(("e4m3", "e4m3fnuz"), _core.MoeScales, ("f32", "bf16"))
    for activation, on_input, weights, scales, *rest in itertools.product(
        ("silu", "gelu", "gelu_tanh", "swigluoai"),
        (False, True),
        ("f32", "f16"),
        [(None, _core.MoeScales.BLOCK, "f32"), *scaled],
        (False, True),
        (None, "bf16"),
        (None, "f32"),
    ):
        yield (activation, on_input, weights, *scales, *rest)


def test_every_released_layer_expands_to_the_tokens_that_the_release_printed():
    """Equal tokens give equal keys in tuning tables, and equal names in benchmark histories."""
    texts = (_core.moe_source(*options, {}) for options in released_layers())
    printed = [text for text in texts if text.startswith("kernel fused_experts")]
    tokens = " ".join(re.findall(r"[\w.]+|\S", " ".join(printed)))
    assert (len(printed), hashlib.sha256(tokens.encode()).hexdigest()[:16]) == (
        1662,
        "fa47f1e00c346c21",
    )

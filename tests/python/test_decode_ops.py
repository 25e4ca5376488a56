"""The parts of a decoder's layer in isobit.ops."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_rounded, assert_same_bits, launches, randn

from isobit import ops

HEADS, KV_HEADS, WIDTH, SLOTS = 6, 2, 16, 40


def normalized(x, weight, eps):
    return F.rms_norm(x.double(), weight.shape, weight.double(), eps)


def rotated(x, cos, sin):
    low, high = x.double().chunk(2, -1)
    return x.double() * cos[..., None, :] + torch.cat((-high, low), -1) * sin[..., None, :]


def rope_inputs(*leading, dtype=torch.bfloat16):
    """q and k are cut from one tensor, as from a fused projection."""
    q, k = randn(*leading, HEADS + KV_HEADS, WIDTH, dtype=dtype).split((HEADS, KV_HEADS), -2)
    return q, k, *randn(2, *leading, WIDTH, dtype=torch.float32)


def attention_inputs(*leading, slots=SLOTS, dtype=torch.bfloat16):
    return [
        randn(*leading, HEADS, WIDTH, dtype=dtype),
        *randn(2, *leading, KV_HEADS, WIDTH, dtype=dtype),
        *randn(2, *leading, KV_HEADS, slots, WIDTH, dtype=dtype),
        randn(*leading, slots + 1, dtype=torch.float32),
    ]


def a_layer(q, k_new, v_new, k_cache, v_cache, mask, cos, sin, vector, matrix):
    q, k = ops.rope(*ops.qk_norm_rope(q, k_new, cos, sin, vector, vector), cos, sin)
    x = ops.decode_attention(q, k, v_new, k_cache, v_cache, mask)
    x, total = ops.add_rms_norm(ops.rms_norm(x, vector, 1e-5), q, vector)
    x = ops.linear(x, matrix[:WIDTH], total)
    return ops.linear(ops.swiglu_mlp(x, matrix, matrix[:WIDTH], x), matrix)


def layer_inputs(*leading):
    rows = [*attention_inputs(*leading), *rope_inputs(*leading)[2:]]
    return rows, [randn(WIDTH), randn(2 * WIDTH, WIDTH, scale=0.2)]


def test_the_norms_match_their_formulas(dtype):
    (x, residual), weight = randn(2, 3, 100, dtype=dtype), randn(100, dtype=dtype)
    assert_rounded(ops.rms_norm(x, weight, eps=0.5), normalized(x, weight, 0.5), dtype)
    with launches(1):
        y, total = ops.add_rms_norm(x, residual, weight)
    assert_same_bits(total, x + residual)
    assert_same_bits(y, ops.rms_norm(total, weight))


def test_rope_matches_its_formula(dtype):
    q, k, cos, sin = rope_inputs(3, dtype=dtype)
    weights = randn(2, WIDTH, dtype=dtype)
    with launches(2):
        plain, normed = ops.rope(q, k, cos, sin), ops.qk_norm_rope(q, k, cos, sin, *weights, 0.5)
    for i, x in enumerate((q, k)):
        assert_rounded(plain[i], rotated(x, cos, sin), dtype)
        assert_rounded(normed[i], rotated(normalized(x, weights[i], 0.5), cos, sin), dtype)


@pytest.mark.parametrize("slots", [0, SLOTS])
def test_attention_matches_pytorch(dtype, slots):
    inputs = attention_inputs(3, slots=slots, dtype=dtype)
    q, k_new, v_new, k_cache, v_cache, mask = (each.double() for each in inputs)
    k, v = (torch.cat((c, new[:, :, None]), 2) for c, new in ((k_cache, k_new), (v_cache, v_new)))
    exact = F.scaled_dot_product_attention(
        q[:, :, None], k, v, mask[:, None, None], enable_gqa=True
    )
    assert_rounded(ops.decode_attention(*inputs), exact[:, :, 0], dtype)


@pytest.mark.parametrize("masked", [-1e4, -torch.inf])
def test_masked_slots_change_no_bit_of_attention(masked):
    inputs = attention_inputs(3)
    longer = [*inputs[:3], *attention_inputs(3, slots=300)[3:]]
    for short, long in zip(inputs[3:5], longer[3:5], strict=True):
        long.fill_(torch.nan)[:, :, :SLOTS] = short
    longer[5].fill_(masked)[:, [*range(SLOTS), -1]] = inputs[5]
    assert_same_bits(ops.decode_attention(*longer), ops.decode_attention(*inputs))


def test_the_projections_match_their_formulas(dtype):
    (x, residual), w1 = randn(2, 3, 40, dtype=dtype), randn(48, 40, dtype=dtype, scale=0.2)
    w2, square = randn(40, 24, dtype=dtype, scale=0.2), w1[:40]
    product = x.double() @ w1.double().T
    assert_rounded(ops.linear(x, w1), product, dtype)
    assert_rounded(ops.linear(x, square, residual), product[:, :40] + residual, dtype)
    exact = (F.silu(product[:, :24]) * product[:, 24:]) @ w2.double().T + residual
    assert_rounded(
        ops.swiglu_mlp(x, w1, w2, residual), exact, dtype, 2 * torch.finfo(dtype).eps + 4e-6
    )


def test_a_token_has_the_same_bits_under_any_leading_axes():
    rows, weights = layer_inputs(2, 3)
    whole = a_layer(*rows, *weights)
    assert_same_bits(a_layer(*(each[1, 2] for each in rows), *weights), whole[1, 2])
    swapped = a_layer(*(each.transpose(0, 1) for each in rows), *weights)
    assert_same_bits(swapped.transpose(0, 1), whole)
    with launches(0):
        assert a_layer(*(each[:0] for each in rows), *weights).shape == (0, 3, HEADS, 2 * WIDTH)


def test_they_compile_into_one_graph():
    rows, weights = layer_inputs(2, 3)
    compiled = torch.compile(a_layer, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*rows, *weights), a_layer(*rows, *weights))


def replaced(inputs, index, value):
    return [*inputs[:index], value, *inputs[index + 1 :]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.rms_norm(randn(2, 8), randn(9)), "weight shape mismatch"),
        (lambda: ops.rms_norm(randn(2, 8), randn(1, 8)), "weight shape mismatch"),
        (lambda: ops.rms_norm(randn(2, 8), randn(8).float()), "dtype mismatch: weight"),
        (lambda: ops.rms_norm(randn(2, 8), randn(8), -1.0), "eps must be"),
        (lambda: ops.rms_norm(randn(2, 8), randn(8), "0) #"), "eps must be"),
        (lambda: ops.add_rms_norm(randn(2, 8), randn(3, 8), randn(8)), "residual shape"),
        (lambda: ops.rope(*randn(4, 8)), "must have 2 axes"),
        (lambda: ops.rope(*randn(2, 1, 7), *randn(2, 7)), "even"),
        (lambda: ops.rope(*randn(2, 1, 8), randn(8), randn(8).half()), "dtype mismatch: sin"),
        (lambda: ops.decode_attention(*replaced(attention_inputs(), 0, randn(5, WIDTH))), "group"),
        (
            lambda: ops.decode_attention(*replaced(attention_inputs(), 5, randn(SLOTS))),
            "mask shape",
        ),
        (lambda: ops.linear(randn(2, 8), randn(4, 9)), "weight shape"),
        (lambda: ops.swiglu_mlp(randn(8), randn(5, 8), randn(8, 2), randn(8)), "even"),
        (lambda: ops.swiglu_mlp(randn(8), randn(6, 8), randn(3, 8), randn(8)), "w2 shape"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

import enum
import json

import pytest
import torch
from helpers import (
    ACTIVATIONS,
    DEVICE,
    assert_same_bits,
    launches,
    moe_inputs,
    randn,
    run_command,
    tensor,
)

import isobit
from isobit import ops


def formula(x, w1, w2, weights, ids, **options):
    """In float64, one slot at a time."""
    activation = ACTIVATIONS[options.get("activation", "silu")]
    on_input = options.get("apply_router_weight_on_input", False)
    local = options.get("expert_map", torch.arange(len(w1))).tolist()
    b1 = options.get("w1_bias", torch.zeros(w1.shape[:2])).cpu().double()
    b2 = options.get("w2_bias", torch.zeros(w2.shape[:2])).cpu().double()
    x, w1, w2, weights = (each.cpu().double() for each in (x, w1, w2, weights))
    y = torch.zeros_like(x)
    for token, slots in enumerate(ids.tolist()):
        for weight, expert in zip(weights[token], slots, strict=True):
            expert = local[expert] if 0 <= expert < len(local) else -1
            if 0 <= expert < len(w1):
                before, after = (weight, 1) if on_input else (1, weight)
                act = activation(w1[expert] @ (before * x[token]) + b1[expert])
                y[token] += after * (w2[expert] @ act + b2[expert])
    return y


def assert_matches_formula(*inputs, **options):
    output, exact = ops.fused_experts(*inputs, **options), formula(*inputs, **options)
    assert (output.dtype, output.shape) == (inputs[0].dtype, inputs[0].shape)
    # Three roundings to the dtype, and the f32 sums.
    bound = 1.5 * torch.finfo(output.dtype).eps + 1e-6
    error = (output.cpu().double() - exact).norm(dim=1)
    assert (error <= bound * exact.norm(dim=1)).all()
    return output


def test_matches_the_formula(dtype):
    inputs = moe_inputs(dtype=dtype)
    originals = [each.clone() for each in inputs]
    output = assert_matches_formula(*inputs)
    assert_same_bits(output, isobit.load("moe").reference(*inputs))
    for each, original in zip(inputs, originals, strict=True):
        assert_same_bits(each, original)


@pytest.mark.parametrize("inner", [1, 96, 360])
def test_any_widths(inner):
    assert_matches_formula(*moe_inputs(hidden=200, inner=inner))


def test_weights_in_the_models_dtype_and_int64_ids():
    x, w1, w2, weights, ids = moe_inputs()
    weights = weights.to(x.dtype)
    expected = ops.fused_experts(x, w1, w2, weights.float(), ids)
    assert_same_bits(ops.fused_experts(x, w1, w2, weights, ids.long()), expected)


OPTIONS = {
    "gelu": lambda: {"activation": "gelu"},
    "gelu_tanh": lambda: {"activation": "gelu_tanh"},
    "weight on the input": lambda: {"apply_router_weight_on_input": True},
    "first bias": lambda: {"w1_bias": randn(4, 96)},
    "second bias": lambda: {"w2_bias": randn(4, 64, dtype=torch.float32)},
    "all at once": lambda: {
        "activation": "swigluoai",
        "apply_router_weight_on_input": True,
        "w1_bias": randn(4, 96, scale=4),
        "w2_bias": randn(4, 64),
        "expert_map": tensor([3, -1, 0, 1]),
    },
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(name):
    assert_matches_formula(*moe_inputs(), **OPTIONS[name]())


def test_absent_experts_add_nothing():
    x, w1, w2, weights, _ = moe_inputs(tokens=4, experts=2)
    ids = tensor([[0, -1], [-1, -1], [3, 1], [4, 2]], torch.int32)
    options = {"expert_map": tensor([0, 1, -1, -1], torch.int32), "global_num_experts": 4}
    output = assert_matches_formula(x, w1, w2, weights, ids, **options)
    assert not output[[1, 3]].any()


def test_ids_out_of_range_and_an_expert_named_twice():
    x, w1, w2, weights, _ = moe_inputs()
    ids = tensor([[4, 1], [2**31 - 1, 0], [-2, 3], [2, 2], [2, 2]], torch.int32)
    assert_matches_formula(x, w1, w2, weights, ids)


@pytest.mark.parametrize("tokens", [2, 17, 65, 513])
def test_a_token_does_not_depend_on_its_batch(tokens):
    x, w1, w2, weights, ids = moe_inputs(tokens=tokens)
    x[1:] *= 100
    x[-1], weights[-1], ids[-1] = x[0], weights[0], ids[0]
    alone = ops.fused_experts(x[:1], w1, w2, weights[:1], ids[:1])
    assert_same_bits(ops.fused_experts(x, w1, w2, weights, ids)[[0, -1]], alone.expand(2, -1))


def test_weights_from_pad_stride_give_the_same_bits():
    x, w1, w2, weights, ids = moe_inputs(hidden=256, inner=256)
    padded = ops.pad_stride(w1), ops.pad_stride(w2)
    assert not any(each.is_contiguous() for each in padded)
    expected = ops.fused_experts(x, w1, w2, weights, ids)
    assert_same_bits(ops.fused_experts(x, *padded, weights, ids), expected)


def test_an_expert_stride_past_32_bits():
    x, w1, w2, weights, ids = moe_inputs(experts=3, inner=64)
    spread = torch.empty_strided(w1.shape, (2**30, 64, 1), dtype=x.dtype, device=DEVICE).copy_(w1)
    expected = ops.fused_experts(x, w1, w2, weights, ids.fill_(2))
    assert_same_bits(ops.fused_experts(x, spread, w2, weights, ids), expected)


def test_a_shared_expert_may_follow_those_that_global_num_experts_counts():
    x, w1, w2, weights, ids = moe_inputs(experts=5, top_k=3)
    ids[:, :2] %= 4
    ids[:, 2] = 4
    assert_matches_formula(x, w1, w2, weights, ids, global_num_experts=4)
    local = tensor([0, 1, -1, -1, 2])
    assert_matches_formula(x, w1, w2, weights, ids, global_num_experts=4, expert_map=local)


@pytest.mark.parametrize(
    ("members", "base"), [({"SILU": "silu"}, str), ({"X": "silu"}, None), ("SILU", None)]
)
def test_an_activation_may_be_an_enum_on_a_first_call(members, base):
    (silu,), inputs = enum.Enum("Activation", members, type=base), moe_inputs(tokens=7)
    with isobit.tuning():  # It forgets the plans.
        pass
    assert_same_bits(ops.fused_experts(*inputs, activation=silu), ops.fused_experts(*inputs))


def test_out_is_returned():
    inputs, out = moe_inputs(), randn(5, 128)[:, :64]
    assert ops.fused_experts(*inputs, out=out) is out
    assert_same_bits(out, ops.fused_experts(*inputs))


def test_no_tokens_launch_nothing():
    with launches(0):
        assert ops.fused_experts(*moe_inputs(tokens=0)).shape == (0, 64)


NAMES = ("hidden_states", "w1", "w2", "topk_weights", "topk_ids")
GOOD = dict(zip(NAMES, moe_inputs(), strict=True))
WRONG = {
    r"hidden_states is bf16\[64\]": {"hidden_states": randn(64)},
    "w1 shape mismatch": {"w1": randn(4, 96, 32)},
    "w1 .* even": {"w1": randn(4, 95, 64)},
    "w2 shape mismatch": {"w2": randn(4, 64, 40)},
    "dtype mismatch: w2": {"w2": GOOD["w2"].half()},
    "topk_weights shape mismatch": {"topk_weights": GOOD["topk_weights"][:, :1]},
    "dtype mismatch: topk_weights": {"topk_weights": GOOD["topk_weights"].half()},
    "topk_ids shape mismatch": {"topk_ids": GOOD["topk_ids"][:2]},
    "dtype mismatch: topk_ids": {"topk_ids": GOOD["topk_ids"].short()},
    "has no option `interleave`; did you mean": {"interleave": True},
    "interleaved must be true or false": {"interleaved": 2},
    "interleaved must be a number": {"interleaved": [True]},
    "activation must be": {"activation": "unheard_of"},
    "activation must be .*list": {"activation": ["list"]},
    "global_num_experts": {"expert_map": tensor([0, 1, 2, 3]), "global_num_experts": 8},
    "dtype mismatch: expert_map": {"expert_map": randn(4)},
    "w1_bias shape mismatch": {"w1_bias": randn(4, 48)},
    "w2_bias shape mismatch": {"w2_bias": randn(64)},
    "out shape mismatch": {"out": randn(5, 32)},
    "overlap": {"out": GOOD["hidden_states"]},
    "w1_scale.* for FP8 weights": {"w1_scale": randn(4, 1, 1)},
    "block_shape are for FP8 weights": {"block_shape": [128, 128]},
    "dtype mismatch: w1 is e5m2": {"w1": GOOD["w1"].to(torch.float8_e5m2)},
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_argument_is_named(message):
    with launches(0), pytest.raises(ValueError, match=message):
        ops.fused_experts(**GOOD | WRONG[message])


def test_what_tune_model_stores_is_what_the_operations_look_up(tmp_path):
    config = {
        "model_type": "qwen3_moe",
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "hidden_size": 32,
        "moe_intermediate_size": 16,
        "norm_topk_prob": True,
        "torch_dtype": "bfloat16",
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    done = run_command("tune", "--model", tmp_path, "--ep", 2, "--set", "T=4", "--device", "cpu")
    assert done.returncode == 0, done.stderr
    x, w1, w2, _, _ = (each.cpu() for each in moe_inputs(tokens=4, experts=3, hidden=32, inner=16))
    with isobit.tuning() as results:
        routing = ops.route(randn(4, 6).cpu(), 2)
        ops.fused_experts(x, w1, w2, *routing, expert_map=torch.tensor([0, 1, 2, -1, -1, -1]))
    assert [result.cached for result in results] == [True, True]

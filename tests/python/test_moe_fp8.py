import json

import ml_dtypes
import numpy as np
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

E4M3, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
TENSORS = ("hidden_states", "w1", "w2", "topk_weights", "topk_ids")


def blocks(size):
    return -(-size // 128)


def layer(scales="block", codes=E4M3, hidden=200, inner=192, **sizes):
    """Every scale differs, by up to 4 times, so a misplaced one shows."""
    arguments = dict(zip(TENSORS, moe_inputs(hidden=hidden, inner=inner, **sizes), strict=True))
    for name in ("w1", "w2"):
        experts, rows, depth = arguments[name].shape
        arguments[name] = (
            (50 * torch.randn(experts, rows, depth)).clamp(-240, 240).to(DEVICE, codes)
        )
        shapes = {"block": (blocks(rows), blocks(depth)), "channel": (rows, 1), "tensor": ()}
        factors = 0.5 * 4 ** torch.rand(experts, *shapes[scales], device=DEVICE)
        arguments[f"{name}_scale"] = factors / (50 * depth**0.5)
    return arguments | ({"block_shape": [128, 128]} if scales == "block" else {})


def dequantised(arguments, name):
    codes, scale = arguments[name].cpu().double(), arguments[f"{name}_scale"].cpu().double()
    if "block_shape" in arguments:
        scale = scale.repeat_interleave(128, 1).repeat_interleave(128, 2)
        return codes * scale[:, : codes.shape[1], : codes.shape[2]]
    return codes * scale.reshape(len(codes), -1, 1)


def requantised(row, codes, divides):
    """In f32, since 16-bit values often fall on a tie, which the scale's last bit then decides."""
    pieces, greatest = [], torch.finfo(codes).max
    for piece in row.float().split(128):
        amax = piece.abs().max().clamp(min=1e-10)
        scale = amax / greatest if divides else amax * torch.tensor(1 / greatest)
        scaled = piece / scale if divides else piece * scale.reciprocal()
        pieces.append(scaled.to(codes).double() * scale)
    return torch.cat(pieces)


def formula(arguments, rounding=None):
    """In float64, one slot at a time. It may round the products' inputs as "isobit" or "vllm"."""
    x, weights = arguments["hidden_states"].cpu(), arguments["topk_weights"].cpu().double()
    w1, w2 = dequantised(arguments, "w1"), dequantised(arguments, "w2")
    b1 = arguments.get("w1_bias", torch.zeros(w1.shape[:2])).cpu().double()
    b2 = arguments.get("w2_bias", torch.zeros(w2.shape[:2])).cpu().double()
    local = arguments.get("expert_map", torch.arange(len(w1))).tolist()
    activation = ACTIVATIONS[arguments.get("activation", "silu")]
    on_input = arguments.get("apply_router_weight_on_input", False)

    def operand(row):
        codes = arguments["w1"].dtype
        return requantised(row.to(x.dtype), codes, rounding == "vllm") if rounding else row

    y = torch.zeros(x.shape, dtype=torch.float64)
    for token, slots in enumerate(arguments["topk_ids"].tolist()):
        row = operand(x[token].double())
        for weight, expert in zip(weights[token], slots, strict=True):
            expert = local[expert] if 0 <= expert < len(local) else -1
            if 0 <= expert < len(w1):
                before, after = (weight, 1) if on_input else (1, weight)
                gate_up = before * (w1[expert] @ row) + b1[expert]
                act = activation(gate_up.to(x.dtype).double() if rounding == "vllm" else gate_up)
                y[token] += after * (w2[expert] @ operand(act) + b2[expert])
    return y


def assert_matches_formula(arguments):
    output, x = ops.fused_experts(**arguments), arguments["hidden_states"]
    assert (output.dtype, output.shape) == (x.dtype, x.shape)
    # A value near a tie may take the other code, so neither bound can be that of one rounding.
    for rounding, bound in (("isobit", 0.01), (None, 0.08)):
        exact = formula(arguments, rounding)
        assert (output.cpu().double() - exact).norm() <= bound * exact.norm()
    return output


def test_matches_the_formula_and_the_reference(dtype):
    arguments = layer(dtype=dtype)
    tensors = [arguments[name] for name in (*TENSORS, "w1_scale", "w2_scale")]
    assert_same_bits(assert_matches_formula(arguments), isobit.load("moe_fp8").reference(*tensors))


@pytest.mark.parametrize(("hidden", "inner"), [(256, 128), (64, 40), (64, 192)])
@pytest.mark.filterwarnings("error:fused_experts")
def test_any_widths(hidden, inner):
    assert_matches_formula(layer(hidden=hidden, inner=inner))


def test_a_width_at_which_joined_scales_would_pass_unseen_warns_the_caller():
    with pytest.warns(UserWarning, match="I = 360.*can't be joined") as caught:
        assert_matches_formula(layer(hidden=259, inner=360))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("scales", "codes"), [("channel", E4M3), ("tensor", E4M3), ("block", FNUZ)]
)
def test_other_formats(scales, codes):
    assert_matches_formula(layer(scales, codes))


def test_scales_that_say_the_same_give_the_same_bits():
    arguments = layer("tensor")
    first, second = (arguments[name].bfloat16() for name in ("w1_scale", "w2_scale"))
    expected = ops.fused_experts(
        **arguments | {"w1_scale": first.float(), "w2_scale": second.float()}
    )
    for scales in (
        {"w1_scale": first.float()[:, None, None], "w2_scale": second.float()[:, None]},
        {"w1_scale": first[:, None].expand(4, 384), "w2_scale": second},
        {
            "w1_scale": first[:, None, None].expand(4, 3, 2),
            "w2_scale": second[:, None, None].expand(4, 2, 2),
            "block_shape": (128, 128),
        },
    ):
        assert_same_bits(ops.fused_experts(**arguments | scales), expected)


def test_all_the_options_at_once():
    options = {
        "activation": "swigluoai",
        "apply_router_weight_on_input": True,
        "w1_bias": randn(4, 384),
        "w2_bias": randn(4, 200, scale=0.1),
        "expert_map": tensor([3, -1, 0, 1]),
        "topk_ids": tensor([[0, 1], [1, 4], [2, 2], [3, -1], [2, 0]]),
    }
    assert not assert_matches_formula(layer() | options)[1].any()


def test_the_error_is_level_with_that_of_vllms_roundings():
    arguments = layer(tokens=512)
    exact = formula(arguments)
    theirs = formula(arguments, "vllm").bfloat16()
    # The two round a few values in opposite directions, which moves this by a few parts in 1,000.
    assert (ops.fused_experts(**arguments).cpu() - exact).norm() <= 1.01 * (theirs - exact).norm()


def test_zeros_give_zeros_and_a_nan_or_an_infinity_stays_in_its_token():
    arguments = layer()
    clean, x = ops.fused_experts(**arguments), arguments["hidden_states"]
    x[0], x[1, 3], x[3, 199] = 0, torch.nan, torch.inf
    output = ops.fused_experts(**arguments)
    assert_same_bits(output[0], torch.zeros_like(x[0]))
    assert output[[1, 3]].isnan().all()
    assert_same_bits(output[[2, 4]], clean[[2, 4]])


@pytest.mark.parametrize("tokens", [2, 17, 65, 513])
def test_a_token_does_not_depend_on_its_batch(tokens):
    arguments = layer(tokens=tokens)
    arguments["hidden_states"][1:] *= 100
    by_token = ("hidden_states", "topk_weights", "topk_ids")
    for name in by_token:
        arguments[name][-1] = arguments[name][0]
    alone = ops.fused_experts(**arguments | {name: arguments[name][:1] for name in by_token})
    assert_same_bits(ops.fused_experts(**arguments)[[0, -1]], alone.expand(2, -1))


def test_no_tokens_launch_nothing():
    with launches(0):
        assert ops.fused_experts(**layer(tokens=0)).shape == (0, 200)


def test_numpy_arrays_of_ml_dtypes():
    arguments = layer(dtype=torch.float32)
    on_host = {name: each.cpu() for name, each in arguments.items() if name != "block_shape"}
    arrays = {
        name: each.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn)
        if each.dtype == E4M3
        else each.numpy()
        for name, each in on_host.items()
    }
    expected = ops.fused_experts(**on_host, block_shape=[128, 128]).numpy()
    np.testing.assert_array_equal(ops.fused_experts(**arrays, block_shape=[128, 128]), expected)


def test_torch_compile_gives_the_same_bits():
    arguments, out = layer(), randn(5, 200)
    compiled = torch.compile(ops.fused_experts, fullgraph=True, backend="aot_eager")
    compiled(**arguments, out=out)
    assert_same_bits(out, ops.fused_experts(**arguments))
    assert_same_bits(compiled(**arguments), out)


GOOD = layer()
WRONG = {
    r"w1_scale shape mismatch.* must be \[4, 3, 2\]": {"w1_scale": torch.ones(4, 2, 2).to(DEVICE)},
    r"must be \[4, 3, 2\].*can't be joined": {"w1_scale": torch.ones(4, 4, 2).to(DEVICE)},
    r"must be \[4, 3, 2\](?!.*joined)": {"w1_scale": torch.ones(7, 4, 9).to(DEVICE)},
    r"w2_scale shape mismatch.* must be \[4, 2, 2\]": {"w2_scale": GOOD["w2_scale"][:, 0]},
    r"\[4\] or \[4, 384, 1\], or \[4, 3, 2\] with block_shape": {"block_shape": None},
    "both needed": {"w2_scale": None},
    r"block_shape is \(64, 64\)": {"block_shape": [64, 64]},
    "block_shape is array": {"block_shape": torch.tensor([128, 128]).numpy()},
    "block_shape is 128": {"block_shape": 128},
    "dtype mismatch: w1_scale": {"w1_scale": GOOD["w1_scale"].double()},
    "dtype mismatch: w2_scale": {"w2_scale": GOOD["w2_scale"].bfloat16()},
    "dtype mismatch: w2 ": {"w2": GOOD["w2"].view(FNUZ)},
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_argument_is_named(message):
    with launches(0), pytest.raises(ValueError, match=message):
        ops.fused_experts(**GOOD | WRONG[message])


@pytest.mark.parametrize("scales", ["block", "tensor"])
def test_what_tune_model_stores_is_what_the_operation_looks_up(tmp_path, scales):
    arguments = layer(scales, tokens=4, hidden=32, inner=16)
    config = {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "hidden_size": 32,
        "moe_intermediate_size": 16,
        "torch_dtype": "bfloat16",
        "quantization_config": {
            "quant_method": "fp8",
            "weight_block_size": arguments.get("block_shape"),
        },
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    done = run_command("tune", "--model", tmp_path, "--set", "T=4", "--device", "cpu")
    assert done.returncode == 0, done.stderr
    on_host = {name: each.cpu() for name, each in arguments.items() if name != "block_shape"}
    with isobit.tuning() as results:
        ops.fused_experts(**arguments | on_host)
    assert [result.cached for result in results] == [True]

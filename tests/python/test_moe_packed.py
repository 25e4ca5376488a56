"""The MoE layer on packed weights, beside the plain layer on the same weights unpacked."""

import json
import os
from pathlib import Path

import pytest
import torch
from helpers import (
    ACTIVATIONS,
    DEVICE,
    assert_same_bits,
    moe_inputs,
    randn,
    random_bytes,
    run_command,
    run_python,
)
from packed_cases import int4, mxfp4, nvfp4

import isobit
from isobit import ops

EXPERTS, HIDDEN, INNER = 3, 360, 104
SHAPES = ((EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER))


def packed(weights):
    weights = weights.to(DEVICE)
    return isobit.pack(weights.codes, **weights.keywords)


def assert_as_plain(w1, w2, dtype=torch.bfloat16, **options):
    experts, hidden, _ = w2.shape
    x, _, _, weights, ids = moe_inputs(5, experts, hidden=hidden, dtype=dtype)
    ids[0, 0] = -1
    plain = [isobit.unpack(w, dtype) if isinstance(w, isobit.Packed) else w for w in (w1, w2)]
    actual, expected = (
        ops.fused_experts(x, *w, weights, ids, **options) for w in ((w1, w2), plain)
    )
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_same_bits(*(each.masked_fill(each.isnan(), 0) for each in (actual, expected)))
    return actual


def spoil(w, case):
    if case == "zeros":
        w[0], w[1, 10:30] = 0, -0.0
    elif case == "outliers":
        w[:, 7, 100] = 3e4
        w[:, ::9, 50] = 1e-30
    elif case == "NaN":
        w[1, 5, 5] = torch.nan
    elif case == "random bits":
        w[2] = random_bytes(*w.shape[1:], dtype=w.dtype)
    return w


@pytest.mark.parametrize("case", ["trained", "zeros", "outliers", "NaN", "random bits"])
def test_lossless_weights_give_the_same_bits(case):
    w1, w2 = (spoil(randn(*shape, scale=0.05), case) for shape in SHAPES)
    first, second = isobit.pack(w1), isobit.pack(w2)
    assert first.format == second.format == ("plain" if case[0] in "Nr" else "lossless")
    assert_as_plain(first, second)


def test_one_matrix_may_be_packed_alone():
    assert_as_plain(randn(*SHAPES[0]), isobit.pack(randn(*SHAPES[1])))


def test_mxfp4_gives_the_same_bits_for_every_scale_byte():
    """One row of w2 makes one column of the result, so no scale's NaN or infinity hides another."""
    exponents = (torch.arange(HIDDEN) % 256)[None, :, None].expand(EXPERTS, -1, 4)
    y = assert_as_plain(packed(mxfp4(*SHAPES[0])), packed(mxfp4(*SHAPES[1], exponents=exponents)))
    assert y[1:, 255].isnan().all()
    assert y[1:, 1:240].isfinite().all()


def test_gpt_oss_at_its_width():
    shapes = (2, 2 * 72, 2880), (2, 2880, 72)
    biases = {"w1_bias": randn(2, 144), "w2_bias": randn(2, 2880)}
    assert_as_plain(*(packed(mxfp4(*each)) for each in shapes), activation="swigluoai", **biases)


@pytest.mark.parametrize(
    ("has_zeros", "group", "dtype"), [(True, 128, torch.float16), (False, 32, torch.bfloat16)]
)
def test_int4_gives_the_same_bits(has_zeros, group, dtype):
    w1, w2 = (packed(int4(*each, group=group, has_zeros=has_zeros, dtype=dtype)) for each in SHAPES)
    assert_as_plain(w1, w2, dtype)


def test_nvfp4_scales_gate_and_up_apart():
    first, second = nvfp4(*SHAPES[0], parts=2).to(DEVICE), nvfp4(*SHAPES[1]).to(DEVICE)
    x, _, _, weights, ids = moe_inputs(5, EXPERTS, hidden=HIDDEN)
    activated = ACTIVATIONS["silu"](torch.einsum("th,tsnh->tsn", x.double(), first.exact[ids]))
    exact = torch.einsum("tsi,tshi,ts->th", activated, second.exact[ids], weights.double())
    y = ops.fused_experts(x, packed(first), packed(second), weights, ids)
    assert (y - exact).norm() < 2**-7 * exact.norm()


def test_the_layer_compiles_into_one_graph():
    x, _, _, weights, ids = moe_inputs(5, EXPERTS, hidden=HIDDEN)
    inputs = (x, *(packed(mxfp4(*shape)) for shape in SHAPES), weights, ids)
    compiled = torch.compile(lambda *a: ops.fused_experts(*a), fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*inputs), ops.fused_experts(*inputs))


SERVER = """
import functools, torch, isobit
from helpers import DEVICE, moe_inputs
from packed_cases import int4, nvfp4

x, w1, w2, weights, ids = moe_inputs(1, 3, hidden=128, inner=128)
layers = [[isobit.pack(w) for w in (w1, w2)]]
isobit.pack(isobit.unpack(layers[0][0][1:2]), out=layers[0][0][1:2])
awq = functools.partial(int4, format="awq", group=64)
for made in ((awq(*w1.shape), awq(*w2.shape)), (nvfp4(*w1.shape, parts=2), nvfp4(*w2.shape))):
    layers.append([isobit.pack(w.to(DEVICE).codes, **w.to(DEVICE).keywords) for w in made])
for layer in layers:
    isobit.ops.fused_experts(x, *layer, weights, ids)
print(*(layer[1].format for layer in layers))
"""


def test_a_models_bundle_packs_and_serves_with_no_compiler(tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts_per_tok": 2}
    config = {"model_type": "qwen3_moe", "dtype": "bfloat16", "num_experts": 3, **sizes}
    awq = {"quant_method": "awq", "bits": 4, "group_size": 64}
    words = ["bundle", "--set", "T=1", "-o", tmp_path / "bundle"]
    for i, settings in enumerate((None, awq, {"quant_algo": "NVFP4"})):
        (tmp_path / f"{i}.json").write_text(json.dumps(config | {"quantization_config": settings}))
        words += ["--model", tmp_path / f"{i}.json"]
    done = run_command(*words, env=os.environ | {"ISOBIT_PACK": "1"})
    assert done.returncode == 0, done.stderr
    variables = {"ISOBIT_BUNDLE": tmp_path / "bundle", "ISOBIT_CACHE_DIR": tmp_path / "cache"}
    environment = os.environ | variables | {"ISOBIT_NO_COMPILE": "1"}
    assert run_python(SERVER, env=environment, cwd=Path(__file__).parent) == "lossless int4 nvfp4\n"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (lambda: {"w2": packed(mxfp4(EXPERTS, HIDDEN, 96))}, r"must be \[3, 360, 104\]"),
        (lambda: {"w1_scale": randn(EXPERTS)}, "are for FP8 weights"),
        (lambda: {"transposed": True}, "can't be transposed"),
        (lambda: {"w1_group": 64}, "w1_group follows from"),
    ],
)
def test_a_wrong_argument_is_named(keywords, message):
    x, _, _, weights, ids = moe_inputs(5, EXPERTS, hidden=HIDDEN)
    layer = dict(zip(("w1", "w2"), (packed(mxfp4(*shape)) for shape in SHAPES), strict=True))
    with pytest.raises(ValueError, match=message):
        ops.fused_experts(x, topk_weights=weights, topk_ids=ids, **layer | keywords())

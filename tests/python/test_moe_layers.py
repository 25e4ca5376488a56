"""The options of the MoE layer's kernel, each against a float64 formula."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_bits, moe_inputs, randn, run_command

from isobit import _core, ops


def gpt_oss(g, u, limit=7.0, alpha=1.702):
    g = g.clamp(max=limit)
    return g * (alpha * g).sigmoid() * (u.clamp(-limit, limit) + 1)


def halves(formula):
    return lambda rows: formula(*rows.chunk(2, -1))


def pairs(formula):
    return lambda rows: formula(rows[..., 0::2], rows[..., 1::2])


# Each layer's keywords, and its activation as a function of the first product's results.
LAYERS = {
    "interleaved": ({"interleaved": True}, pairs(lambda g, u: F.silu(g) * u)),
    "limit": ({"limit": 0.5}, halves(lambda g, u: F.silu(g.clamp(max=0.5)) * u.clamp(-0.5, 0.5))),
    "swigluoai's limit": (
        {"activation": "swigluoai", "limit": 1},
        pairs(lambda g, u: gpt_oss(g, u, limit=1)),
    ),
    "swigluoai's alpha, in halves": (
        {"activation": "swigluoai", "alpha": 1.25, "interleaved": False},
        halves(lambda g, u: gpt_oss(g, u, alpha=1.25)),
    ),
    "limit after the activation": (
        {"activation": "gelu", "limit": 0.5, "limit_after_activation": True},
        halves(lambda g, u: F.gelu(g).clamp(max=0.5) * u.clamp(-0.5, 0.5)),
    ),
    "soft caps": (
        {"gate_softcap": 0.5, "up_softcap": 2.0},
        halves(lambda g, u: 0.5 * (g / 0.5).tanh() * g.sigmoid() * 2 * (u / 2).tanh()),
    ),
    "relu": ({"activation": "relu"}, halves(lambda g, u: g.relu() * u)),
    "no gate": ({"activation": "relu2", "gated": False}, lambda u: u.relu() ** 2),
    "transposed": ({"activation": "swigluoai", "transposed": True}, pairs(gpt_oss)),
}


def formula(x, w1, w2, weights, ids, activation):
    x, w1, w2, weights = (each.double() for each in (x, w1, w2, weights))
    act = activation(torch.einsum("th,tsnh->tsn", x, w1[ids]))
    return torch.einsum("ts,tsi,tshi->th", weights, act, w2[ids])


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_matches_its_formula(name):
    options, activation = LAYERS[name]
    x, w1, w2, *routing = moe_inputs(dtype=torch.float32)
    w1 = w1 if options.get("gated", True) else w1[:, : w2.shape[2]]
    exact = formula(x, w1, w2, *routing, activation)
    if options.get("transposed"):
        w1, w2 = w1.mT.contiguous(), w2.mT.contiguous()
    actual = ops.fused_experts(x, w1, w2, *routing, **options)
    torch.testing.assert_close(actual, exact.float(), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_compiles_for_hopper(name, tmp_path):
    path = tmp_path / "layer.kern"
    path.write_text(
        _core.with_options("import fused_experts kernel k = fused_experts()", LAYERS[name][0], "k")
    )
    sizes = [f"--set={each}" for each in ("F=bf16", "T=16", "E=8", "S=2", "H=256", "I=128")]
    done = run_command("compile", path, *sizes, "--target", "sm_90a", "--emit", "ptx")
    assert done.returncode == 0, done.stderr
    assert "mma" in done.stdout


@pytest.mark.parametrize("name", ["limit", "soft caps", "no gate"])
def test_a_layer_takes_fp8_weights(name):
    options, activation = LAYERS[name]
    x, w1, w2, *routing = moe_inputs(hidden=256, inner=192 - 64 * options.get("gated", True))
    w1 = w1 if options.get("gated", True) else w1[:, : w2.shape[2]]
    w1, w2 = ((256 * w).to(torch.float8_e4m3fn) for w in (w1, w2))
    scales = {
        f"{key}_scale": x.new_full((4, -(-w.shape[1] // 128), -(-w.shape[2] // 128)), 1 / 256)
        for key, w in (("w1", w1), ("w2", w2))
    }
    actual = ops.fused_experts(x, w1, w2, *routing, **scales, block_shape=[128, 128], **options)
    exact = formula(x, w1.float() / 256, w2.float() / 256, *routing, activation)
    # Each product's input is quantised, which moves it by about 2.7%, and squaring doubles that.
    assert ((actual - exact).norm(dim=1) < 0.08 * exact.norm(dim=1)).all()


def test_transposed_weights_give_the_same_bits():
    x, w1, w2, *routing = moe_inputs()
    biases = {"w1_bias": randn(4, 96), "w2_bias": randn(4, 64)}
    turned = w1.mT.contiguous(), w2.mT.contiguous()
    actual = ops.fused_experts(x, *turned, *routing, **biases, transposed=True)
    assert_same_bits(actual, ops.fused_experts(x, w1, w2, *routing, **biases))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("relu2_no_mul", {"activation": "relu2", "gated": False}),
        ("swiglustep", {"limit": 7, "limit_after_activation": True}),
        ("swigluoai_uninterleave", {"activation": "swigluoai", "interleaved": False}),
    ],
)
def test_vllms_name_for_a_layer(name, options):
    x, w1, w2, *routing = moe_inputs()
    inputs = (8 * x, w1 if options.get("gated", True) else w1[:, :48], w2, *routing)
    assert_same_bits(
        ops.fused_experts(*inputs, activation=name), ops.fused_experts(*inputs, **options)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"limit": 0},
        {"alpha": 1.702},
        {"activation": "swigluoai", "limit_after_activation": True},
        {"activation": "gelu", "gate_softcap": 4.0},
        {"limit": 7.0, "gate_softcap": 4.0},
    ],
    ids=str,
)
def test_an_option_that_would_be_ignored_is_refused(options):
    with pytest.raises(ValueError, match=f"requires .*{[*options][-1]}"):
        ops.fused_experts(*moe_inputs(), **options)


def test_shared_experts_as_extra_slots():
    x, w1, w2, _, _ = moe_inputs(experts=6, dtype=torch.float32)
    logits, silu = randn(5, 4), halves(lambda g, u: F.silu(g) * u)
    weights, ids = ops.route(logits, 2)
    exact = formula(x, w1, w2, weights, ids, silu)
    exact += formula(
        x, w1[4:], w2[4:], torch.ones_like(weights), 0 * ids + ids.new_tensor([0, 1]), silu
    )
    routing = ops.route(logits, 2, shared_experts=2)
    actual = ops.fused_experts(x, w1, w2, *routing, global_num_experts=4)
    torch.testing.assert_close(actual, exact.float(), rtol=1e-5, atol=2e-6)

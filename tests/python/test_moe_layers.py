"""The options of the MoE layer's kernel, each against a float64 formula."""

import pytest
import torch
import torch.nn.functional as F
from helpers import moe_inputs, run_command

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
}


def formula(x, w1, w2, weights, ids, activation):
    x, w1, w2, weights = (each.double() for each in (x, w1, w2, weights))
    act = activation(torch.einsum("th,tsnh->tsn", x, w1[ids]))
    return torch.einsum("ts,tsi,tshi->th", weights, act, w2[ids])


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_matches_its_formula(name):
    options, activation = LAYERS[name]
    inputs = moe_inputs(dtype=torch.float32)
    actual = ops.fused_experts(*inputs, **options)
    torch.testing.assert_close(actual, formula(*inputs, activation).float(), rtol=1e-5, atol=2e-6)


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

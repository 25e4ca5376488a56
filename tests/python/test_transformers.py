import copy
import json
import runpy
from pathlib import Path

import pytest
import torch
from helpers import DEVICE

import isobit

transformers = pytest.importorskip("transformers")
finegrained_fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
pytest.importorskip("isobit.transformers")

SMALL = {
    "vocab_size": 128,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
}
QWEN = transformers.Qwen3MoeConfig(**SMALL, num_experts=8, moe_intermediate_size=48)
MIXTRAL = transformers.MixtralConfig(**SMALL, num_local_experts=4, intermediate_size=48)
LFM2 = transformers.Lfm2MoeConfig(
    **SMALL,
    num_experts=4,
    moe_intermediate_size=48,
    num_dense_layers=0,
    layer_types=["full_attention"] * 2,
)


def make_model(config):
    auto = transformers.AutoModelForCausalLM
    return (
        auto.from_config(copy.deepcopy(config), experts_implementation="isobit").to(DEVICE).eval()
    )


def prompt():
    return torch.randint(128, (2, 9), device=DEVICE)


@pytest.mark.parametrize("config", [QWEN, MIXTRAL, LFM2], ids=["qwen3-moe", "mixtral", "lfm2"])
@torch.no_grad()
def test_one_argument_switches_a_model_and_it_agrees_with_eager(config):
    model, tokens = make_model(config), prompt()
    before = isobit.stats()["launches"]
    logits = model(tokens).logits
    assert isobit.stats()["launches"] >= before + config.num_hidden_layers
    model.set_experts_implementation("eager")
    torch.testing.assert_close(logits, model(tokens).logits, rtol=1e-5, atol=1e-5)


@torch.no_grad()
def test_a_bf16_layer_is_as_near_the_f32_one_as_eager_is():
    model = make_model(QWEN).bfloat16()
    experts = model.model.layers[0].mlp.experts
    x, weights = torch.randn(33, 64).to(model.device, model.dtype), torch.rand(33, 2)
    ids, weights = torch.rand(33, 8).topk(2).indices.to(DEVICE), weights.to(x)
    ours = experts(x, ids, weights)
    model.set_experts_implementation("eager")
    eager = experts(x, ids, weights)
    exact = experts.float()(x.float(), ids, weights.float())
    assert (ours - exact).norm() <= (eager - exact).norm()


def fp8_experts(inner, block_size):
    """As loading a checkpoint on a GPU makes them. On the host it would dequantise instead."""
    config = transformers.Qwen3MoeConfig(**SMALL, num_experts=4, moe_intermediate_size=inner)
    quantization = transformers.FineGrainedFP8Config(weight_block_size=block_size)
    model = transformers.integrations.replace_with_fp8_linear(make_model(config), [], quantization)
    return model.model.layers[0].mlp.experts.to_empty(device=DEVICE)


@pytest.mark.skipif(
    not hasattr(finegrained_fp8, "ALL_FP8_EXPERTS_FUNCTIONS"), reason="FP8 experts have no hook"
)
@torch.no_grad()
def test_fp8_experts_run_on_their_own_codes_and_scales():
    experts = fp8_experts(128, (128, 128))
    for name, parameter in experts.named_parameters():
        parameter.copy_(torch.randn(parameter.shape) * (0.1 if "scale" in name else 1))
    x, weights = torch.randn(5, 64, device=DEVICE), torch.rand(5, 2, device=DEVICE)
    ids = torch.randint(4, (5, 2), device=DEVICE)
    w1 = experts.gate_up_proj.float() * experts.gate_up_proj_scale_inv.repeat_interleave(128, 1)
    w2 = experts.down_proj.float() * experts.down_proj_scale_inv
    exact = isobit.ops.fused_experts(x, w1, w2, weights, ids)
    assert (experts(x, ids, weights) - exact).norm() < 0.08 * exact.norm()
    with pytest.raises(ValueError, match="partial blocks"):
        fp8_experts(96, (128, 128))(x, ids, weights)
    with pytest.raises(ValueError, match=r"blocks of .64, 64"):
        fp8_experts(128, (64, 64))(x, ids, weights)


def test_training_is_an_error_and_not_a_lost_gradient():
    logits = make_model(QWEN)(prompt()).logits
    with pytest.raises(RuntimeError, match=r"isobit\.fused_experts"):
        logits.sum().backward()


def test_a_layer_that_computes_something_else_is_refused_as_it_loads():
    config = transformers.MixtralConfig(**SMALL, intermediate_size=8, hidden_act="relu")
    with pytest.raises(ValueError, match=r"MixtralExperts.*hidden_act is .relu"):
        make_model(config)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    with pytest.raises(ValueError, match="MixtralExperts"):
        model.set_experts_implementation("isobit")
    assert model(prompt().cpu()).logits.isfinite().all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("has_post_expert_norm", True),
        ("has_new_feature", True),
        ("is_plain", False),
        ("post_expert_norm", torch.nn.LayerNorm(64)),
        ("output_scale", torch.nn.Parameter(torch.ones(8))),
        ("down_proj_bias", torch.nn.Parameter(torch.ones(8, 64))),
        ("act_fn", torch.nn.GELU()),
    ],
)
@torch.no_grad()
def test_what_the_adapter_does_not_know_is_refused_by_name(name, value):
    model = make_model(QWEN)
    model(prompt())
    setattr(model.model.layers[1].mlp.experts, name, value)
    with pytest.raises(ValueError, match=f"Qwen3MoeExperts.*{name}"):
        model(prompt())


def test_a_gating_that_differs_only_at_large_values_is_refused(monkeypatch):
    experts = type(make_model(QWEN).model.layers[0].mlp.experts)
    plain = experts._apply_gate
    monkeypatch.setattr(experts, "_apply_gate", lambda self, x: plain(self, x.clamp(max=5000)))
    with pytest.raises(ValueError, match="its gating"):
        make_model(QWEN)


def test_experts_with_no_hook_are_reported():
    config = transformers.Llama4TextConfig(
        **SMALL, intermediate_size=8, intermediate_size_mlp=8, head_dim=16
    )
    with pytest.warns(UserWarning, match="is not used for Llama4TextExperts"):
        model = make_model(config)
    with pytest.warns(UserWarning, match="is not used for Llama4TextExperts"):
        model.set_experts_implementation("isobit")


def test_experts_that_a_quantizer_takes_away_from_the_hook_are_reported():
    class Replacing(transformers.quantizers.HfQuantizer):
        is_trainable = is_serializable = False

        def _process_model_before_weight_loading(self, model, **_):
            model.model.layers[0].mlp.experts = torch.nn.Identity()

    quantizer = Replacing(transformers.FineGrainedFP8Config())
    with pytest.warns(UserWarning, match="is not used for Identity"):
        quantizer.preprocess_model(make_model(QWEN), dtype=torch.float32)


@torch.no_grad()
def test_transposed_weights_keep_their_values_and_can_be_saved(tmp_path):
    config = transformers.GptOssConfig(**SMALL, num_local_experts=4, intermediate_size=48)
    model, tokens = make_model(config), prompt()
    before = {name: each.clone() for name, each in model.state_dict().items()}
    with torch.inference_mode():
        logits = model(tokens).logits
    assert all(torch.equal(each, before[name]) for name, each in model.state_dict().items())
    model.save_pretrained(tmp_path)
    eager = type(model).from_pretrained(tmp_path, experts_implementation="eager").to(DEVICE)
    torch.testing.assert_close(logits, eager(tokens).logits, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_the_experts_trace_as_one_graph():
    experts = make_model(QWEN).model.layers[0].mlp.experts
    x, weights = torch.randn(18, 64, device=DEVICE), torch.rand(18, 2, device=DEVICE)
    ids = torch.randint(8, (18, 2), device=DEVICE)
    traced = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert torch.equal(traced(x, ids, weights), experts(x, ids, weights))


def test_the_example_runs(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["transformers_moe.py"])
    before = isobit.stats()["launches"]
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "transformers_moe.py"))
    assert len(json.loads(capsys.readouterr().out.splitlines()[0])) == 11
    assert isobit.stats()["launches"] > before

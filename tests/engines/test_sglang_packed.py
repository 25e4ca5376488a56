"""Packed weights in SGLang's own layers, as they are built for an H100."""

import copy
import importlib

import pytest
import torch
from layer_cases import (
    EXPERTS,
    HIDDEN,
    WIDTH,
    assert_near,
    exact_layer,
    grouped_routing,
    inputs,
    softmax_routing,
    weights,
)
from packed_layers import CHECKPOINTS, GPTQ, bytes_in, load_checkpoint, load_gpt_oss, mxfp4
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.model_loader.loader import ShardedStateLoader
from sglang.srt.runtime_context import get_flags
from test_sglang import Layer, _alone, _plugin, rank_of, run, start  # noqa: F401

CLASSES = {
    "compressed-tensors": ("compressed_tensors.compressed_tensors", "CompressedTensorsConfig"),
    "modelopt": ("modelopt_quant", "ModelOptFp4Config"),
    "gptq": ("gptq", "GPTQMarlinConfig"),
    "awq": ("awq", "AWQMarlinConfig"),
    "mxfp4": ("mxfp4", "Mxfp4Config"),
    "fp8": ("fp8", "Fp8Config"),
}
PLAIN_BYTES = 6 * EXPERTS * HIDDEN * WIDTH


@pytest.fixture
def marlin(monkeypatch):
    monkeypatch.setattr(get_flags().moe, "runner_backend", MoeRunnerBackend.MARLIN)


def quantization(settings):
    module, name = CLASSES[settings["quant_method"]]
    kind = getattr(importlib.import_module(f"sglang.srt.layers.quantization.{module}"), name)
    return kind.from_config(copy.deepcopy(settings))


def finish_loading(layer):
    layer.experts.quant_method.process_weights_after_loading(layer.experts)


def checkpoint(name):
    """Those of SGLang's models that take compressed-tensors' MXFP4 rename its codes."""
    settings, make, leaves = CHECKPOINTS[name]
    return settings, make, ("weight", *leaves[1:]) if name == "mxfp4" else leaves


# SGLang's own loader can't take compressed-tensors' zeros.
@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if "zeros" not in name])
def test_a_checkpoint_runs_as_published(name, request, monkeypatch):
    if name in ("nvfp4", "modelopt"):
        request.getfixturevalue("marlin")
    awq = "sglang.srt.layers.quantization.awq.awq"
    monkeypatch.setattr(f"{awq}.verify_marlin_supported", lambda *_, **__: None)
    settings, make, leaves = checkpoint(name)
    layer, (x, logits) = Layer(quant_config=quantization(settings)), inputs()
    w1, w2 = load_checkpoint(layer.experts, make, leaves)
    finish_loading(layer)
    assert_near(run(layer, x, logits), exact_layer(x, w1, w2, softmax_routing(logits)))
    assert bytes_in(layer) < 0.35 * PLAIN_BYTES
    with pytest.raises(RuntimeError, match="can't be updated in place"):
        load_checkpoint(layer.experts, make, leaves)


def test_codes_that_the_model_passed_over_are_missed():
    settings, make, leaves = checkpoint("mxfp4")
    layer = Layer(quant_config=quantization(settings))
    load_checkpoint(layer.experts, lambda *shape: make(*shape)._replace(codes=None), leaves)
    with pytest.raises(ValueError, match="has not loaded their codes"):
        finish_loading(layer)


def test_a_share_that_is_narrower_than_a_group_is_named():
    with rank_of(4, 0):
        layer = Layer(quant_config=quantization(GPTQ | {"group_size": 128}))
    with pytest.raises(ValueError, match="narrower than their groups of 128"):
        finish_loading(layer)


def test_packed_experts_cannot_be_saved(tmp_path):
    layer = Layer(quant_config=quantization(GPTQ))
    load_checkpoint(layer.experts, *CHECKPOINTS["gptq"][1:])
    finish_loading(layer)
    with pytest.raises(RuntimeError, match="can't be saved"):
        ShardedStateLoader.save_model(layer, str(tmp_path))


def test_nvfp4_with_gate_and_up_in_alternate_rows(marlin):
    """As Inkling's are."""
    settings, make, leaves = checkpoint("modelopt")
    layer, (x, logits) = Layer(quant_config=quantization(settings)), inputs()
    w1, w2 = load_checkpoint(layer.experts, make, leaves)
    for each in (layer.experts.w13_weight, layer.experts.w13_weight_scale):
        each.data = each.data.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    layer.experts.inference_moe_w13_interleaved = True
    finish_loading(layer)
    assert_near(run(layer, x, logits), exact_layer(x, w1, w2, softmax_routing(logits)))


def test_gpt_oss(marlin):
    options = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "with_bias": True}
    layer = Layer(quant_config=quantization({"quant_method": "mxfp4"}), **options)
    (x, logits), (w1, w2, biases) = inputs(), load_gpt_oss(layer.experts, "weight_bias")
    assert layer.experts.w2_weight.shape[1] > HIDDEN
    finish_loading(layer)
    exact = exact_layer(x, w1, w2, softmax_routing(logits), "gpt_oss", biases)
    assert_near(run(layer, x, logits), exact)


def test_mxfp4_experts_in_a_model_of_fp8():
    def make(*shape):
        made = mxfp4(*shape)
        scales = made.keywords["scales"].view(torch.float8_e8m0fnu)
        return made._replace(codes=made.codes.view(torch.int8), keywords={"scales": scales})

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    formats = quantization(settings | {"weight_block_size": [128, 128]})
    formats.is_fp4_experts = True
    layer, (x, logits) = Layer(quant_config=formats), inputs()
    w1, w2 = load_checkpoint(layer.experts, make, ("weight", "weight_scale_inv", None, None))
    finish_loading(layer)
    assert_near(run(layer, x, logits), exact_layer(x, w1, w2, softmax_routing(logits)))


@pytest.mark.parametrize("name", ["mxfp4", "int4"])
def test_the_routed_scale_is_applied_once(name, marlin):
    """For one of these formats the model has its router apply it, and for the other the experts."""
    settings, make, leaves = checkpoint(name)
    (x, logits), bias = inputs(), torch.nn.Parameter(torch.rand(EXPERTS))
    groups = {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 1}
    router = groups | {"correction_bias": bias, "routed_scaling_factor": 2.5}
    router["apply_routed_scaling_factor_on_output"] = name == "mxfp4"
    layer = Layer(router, quant_config=quantization(settings), routed_scaling_factor=2.5)
    assert layer.experts.should_fuse_routed_scaling_factor_in_topk == (name == "mxfp4")
    if name == "mxfp4":
        w1, w2, _ = load_gpt_oss(layer.experts, "weight_bias")
    else:
        w1, w2 = load_checkpoint(layer.experts, make, leaves)
    finish_loading(layer)
    assert_near(run(layer, x, logits), exact_layer(x, w1, w2, grouped_routing(logits, bias, 2.5)))


def test_act_order_stays_with_the_engine(capsys):
    Layer(quant_config=quantization(GPTQ | {"desc_act": True}))
    assert "experts of 1 layer: they are quantised in act-order" in capsys.readouterr().err


def test_bf16_packs_as_it_loads_and_when_it_is_updated(monkeypatch, capsys):
    (x, logits), first, (w1, w2) = inputs(), weights(), weights()
    layer = Layer().load(w1, w2)
    updated = run(layer, x, logits)
    expected = run(layer.load(*first), x, logits)
    monkeypatch.setenv("ISOBIT_PACK", "1")
    start(layer)
    assert "; packed the weights of 1 layer" in capsys.readouterr().err
    assert bytes_in(layer) < 0.77 * PLAIN_BYTES
    assert torch.equal(run(layer, x, logits), expected)

    held = [each.data_ptr() for each in layer.parameters()]
    for index in range(EXPERTS):
        for shard, piece in zip(
            ("w1", "w3", "w2"), (*w1[index].split(WIDTH), w2[index]), strict=True
        ):
            name = "w2_weight" if shard == "w2" else "w13_weight"
            parameter = getattr(layer.experts, name)
            parameter.weight_loader(parameter, piece, name, shard_id=shard, expert_id=index)
    finish_loading(layer)
    assert torch.equal(run(layer, x, logits), updated)
    assert [each.data_ptr() for each in layer.parameters()] == held

"""Packed weights in vLLM's own layers. Its choice among GPU kernels is a stand-in."""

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
    inputs,
    softmax_routing,
    weights,
)
from packed_layers import CHECKPOINTS, bytes_in, load_checkpoint, load_gpt_oss
from test_vllm import (  # noqa: F401
    Host,
    TritonExperts,
    _plugin,
    build,
    config,
    finish_loading,
    load,
    run,
    startup_line,
)
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.model_loader import ShardedStateLoader, reload

# ruff: noqa: F811 (The fixture `config` is imported.)

QUANTIZATION = "vllm.model_executor.layers.quantization"
COMPRESSED = "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
CLASSES = {
    "compressed-tensors": ("compressed_tensors.compressed_tensors", "CompressedTensorsConfig"),
    "modelopt": ("modelopt", "ModelOptNvFp4Config"),
    "gptq": ("auto_gptq", "AutoGPTQConfig"),
    "awq": ("auto_awq", "AutoAWQConfig"),
    "mxfp4": ("mxfp4", "GptOssMxfp4Config"),
}
CHOICES = {
    "select_wna16_moe_backend": WNA16MoEBackend.MARLIN,
    "select_nvfp4_moe_backend": NvFp4MoeBackend.MARLIN,
    "select_mxfp4_moe_backend": Mxfp4MoeBackend.TRITON,
}
PLAIN_BYTES = 6 * EXPERTS * HIDDEN * WIDTH


@pytest.fixture(autouse=True)
def _choices(monkeypatch):
    monkeypatch.setattr(Host, "num_compute_units", lambda *_: 1)
    names = [f"{COMPRESSED}_{each}" for each in ("w4a4_nvfp4", "wna16", "wna16_marlin")]
    for name in [*names, *(module for module, _ in CLASSES.values())]:
        if not importlib.util.find_spec(f"{QUANTIZATION}.{name}"):
            continue
        module = importlib.import_module(f"{QUANTIZATION}.{name}")
        for function, backend in CHOICES.items():
            choose = lambda *_, backend=backend, **__: (backend, TritonExperts)  # noqa: E731
            monkeypatch.setattr(module, function, choose, raising=False)


def quantised(config, settings, **options):
    module, name = CLASSES[settings["quant_method"]]
    kind = getattr(importlib.import_module(f"{QUANTIZATION}.{module}"), name)
    return build(config, quant_config=kind.from_config(copy.deepcopy(settings)), **options)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_runs_as_published(config, name):
    settings, make, leaves = CHECKPOINTS[name]
    layer, (x, logits) = quantised(config, settings), inputs()
    w1, w2 = load_checkpoint(layer.routed_experts, make, leaves)
    finish_loading(layer)
    assert_near(run(config, layer, x, logits), exact_layer(x, w1, w2, softmax_routing(logits)))
    assert bytes_in(layer) < 0.35 * PLAIN_BYTES
    with pytest.raises(RuntimeError, match="can't be updated in place"):
        load_checkpoint(layer.routed_experts, make, leaves)


@pytest.mark.parametrize("exchanges", [False, True])
def test_gpt_oss(config, exchanges):
    layer = quantised(config, {"quant_method": "mxfp4"}, activation="swigluoai", has_bias=True)
    (x, logits), (w1, w2, biases) = inputs(), load_gpt_oss(layer.routed_experts, "bias")
    finish_loading(layer)
    if exchanges:  # Any other class of exchange takes vLLM's whole path.
        exchange = layer.routed_experts.quant_method.moe_kernel.prepare_finalize
        exchange.__class__ = type("Exchange", (type(exchange),), {})
    exact = exact_layer(x, w1, w2, softmax_routing(logits), "gpt_oss", biases)
    assert_near(run(config, layer, x, logits), exact)


def test_8_bits_stay_with_the_engine(config, capsys):
    line = startup_line(capsys, lambda: quantised(config, CHECKPOINTS["gptq"][0] | {"bits": 8}))
    assert "vLLM keeps the experts of 1 layer: they have 8 bits" in line


def update(layer, w1, w2):
    """As a model's load_weights does."""
    for index in range(EXPERTS):
        for shard, piece in zip(
            ("w1", "w3", "w2"), (*w1[index].split(WIDTH), w2[index]), strict=True
        ):
            name = "w2_weight" if shard == "w2" else "w13_weight"
            parameter = getattr(layer.routed_experts, name)
            parameter.weight_loader(parameter, piece, name, shard_id=shard, expert_id=index)


def addresses(layer):
    return [each.data_ptr() for each in layer.parameters()]


def test_bf16_packs_as_it_loads_and_when_it_is_updated(config, monkeypatch, capsys):
    (x, logits), versions = inputs(), [weights() for _ in range(3)]
    expected = [run(config, load(build(config), *each), x, logits) for each in versions]
    monkeypatch.setenv("ISOBIT_PACK", "1")
    layers = torch.nn.ModuleList()

    def make():
        reload.record_metadata_for_reloading(layers.append(build(config)))
        load(layers[0], *versions[0])
        return layers

    assert "; packed the weights of 1 layer" in startup_line(capsys, make)
    layer, held = layers[0], addresses(layers)
    assert bytes_in(layer) < 0.77 * PLAIN_BYTES
    assert torch.equal(run(config, layer, x, logits), expected[0])

    reload.initialize_layerwise_reload(layers)
    update(layer, *versions[1])
    reload.finalize_layerwise_reload(layers, None)
    assert torch.equal(run(config, layer, x, logits), expected[1])

    update(layer, *versions[2])
    finish_loading(layer)
    assert torch.equal(run(config, layer, x, logits), expected[2])
    assert addresses(layer) == held

    for rows in layer.get_expert_weights():  # As the load balancer moves experts.
        rows.copy_(rows.flip(0))
    assert torch.equal(run(config, layer, x, logits.flip(1)), expected[2])
    with pytest.raises(RuntimeError, match="too irregular"):
        update(layer, versions[0][0] * torch.nan, versions[0][1])


def test_bf16_is_updated_after_a_sleep_that_left_any_bytes(config, monkeypatch):
    (x, logits), (w1, w2) = inputs(), weights()
    expected = run(config, load(build(config), w1, w2), x, logits)
    monkeypatch.setenv("ISOBIT_PACK", "1")
    layer = load(build(config), *weights())
    for parameter in layer.routed_experts.parameters():
        parameter.random_()
    update(layer, w1, w2)
    with pytest.raises(RuntimeError, match="too irregular"):
        update(layer, w1 * torch.nan, w2)
    assert torch.equal(run(config, layer, x, logits), expected)


def test_the_startup_line_names_weights_that_stay_plain(config, monkeypatch, capsys):
    monkeypatch.setenv("ISOBIT_PACK", "1")
    w1, w2 = weights()
    line = startup_line(capsys, lambda: load(build(config), w1, w2 * torch.nan))
    assert line.endswith("1 layer; some of the weights of 1 layer don't pack, and stay plain")


def test_the_startup_line_says_that_f16_stays_plain(config, monkeypatch, capsys):
    monkeypatch.setenv("ISOBIT_PACK", "1")
    halves = [each.half() for each in weights()]
    line = startup_line(capsys, lambda: load(build(config, params_dtype=torch.half), *halves))
    assert line.endswith("some of the weights of 1 layer don't pack, and stay plain")


def test_packed_experts_cannot_be_saved(config, monkeypatch, tmp_path):
    monkeypatch.setenv("ISOBIT_PACK", "1")
    with pytest.raises(RuntimeError, match="can't be saved"):
        ShardedStateLoader.save_model(load(build(config), *weights()), str(tmp_path))
    assert not list(tmp_path.iterdir())


def test_a_reload_of_4_bits_keeps_their_addresses(config):
    settings, make, leaves = CHECKPOINTS["int4"]
    layer, (x, logits) = quantised(config, settings), inputs()
    reload.record_metadata_for_reloading(layer)
    load_checkpoint(layer.routed_experts, make, leaves)
    finish_loading(layer)
    held = addresses(layer)
    reload.initialize_layerwise_reload(layer)
    w1, w2 = load_checkpoint(layer.routed_experts, make, leaves, has_shapes=True)
    reload.finalize_layerwise_reload(layer, None)
    assert_near(run(config, layer, x, logits), exact_layer(x, w1, w2, softmax_routing(logits)))
    assert addresses(layer) == held

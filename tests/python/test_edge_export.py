"""Checkpoints in, and ONNX out."""

import json
import shutil

import onnx
import onnx_ir
import onnxruntime
import pytest
import torch
from decoders import assert_all_close, small_model, small_step
from helpers import run_command
from safetensors.torch import load_file, save_file

from isobit import edge
from isobit.edge import _onnx

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    small_model().bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def assert_graph_is_clean(path, step, slots):
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert [value.name for value in graph.input] == edge.input_names(step.config)
    assert [value.name for value in graph.output] == edge.output_names(step.config)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        assert node.domain == ""
        assert node.op_type not in ("IsNaN", "Expand", "Tile")
        assert not any(each.name == "allowzero" and each.i for each in node.attribute)
        if node.op_type in ("Squeeze", "Unsqueeze"):
            assert len(constants[node.input[1]].dims) == 1
    assert __file__.rpartition("/tests/")[0].encode() not in path.read_bytes()

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for position in (None, 0, 3):
        inputs = edge.example_inputs(step.config, slots, position)
        expected = step(*inputs)
        for cache in inputs[4:]:
            cache[:, :, slots if position is None else position :] = 3e38
        feeds = zip(edge.input_names(step.config), (each.numpy() for each in inputs), strict=True)
        assert_all_close(session.run(None, dict(feeds)), expected, 1e-4)


def test_the_command_writes_a_clean_graph_and_its_manifest(saved, tmp_path):
    done = run_command("export-onnx", saved, "--cache-len", 8, "-o", tmp_path / "step.onnx")
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["step.manifest.json", "step.onnx"]
    step = edge.load_pretrained(saved).step
    assert_graph_is_clean(tmp_path / "step.onnx", step, 8)
    manifest = json.loads((tmp_path / "step.manifest.json").read_text())
    assert (manifest["version"], manifest["cache_len"]) == (1, 8)
    assert edge.DecodeStepConfig(**manifest["config"]) == step.config
    assert manifest["inputs"]["v_cache_1"] == [1, 2, 8, 16]


def test_large_weights_go_to_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(_onnx, "MOST_INLINE_BYTES", 1000)
    step = small_step(group=1, layers=1, qk_norm=False).half()
    manifest = edge.export_onnx(step, 5, str(tmp_path / "step.onnx"))
    assert step.norm.dtype == torch.float16
    assert (manifest["cache_len"], manifest["external_data"]) == (5, "step.onnx.data")
    assert (tmp_path / "step.onnx.data").stat().st_size > (tmp_path / "step.onnx").stat().st_size
    assert_graph_is_clean(tmp_path / "step.onnx", step.float(), 5)


@pytest.mark.parametrize("node", ["IsNaN(x)", "Unsqueeze(x, axis)"])
def test_an_export_that_phones_would_reject_fails_and_loses_nothing(tmp_path, monkeypatch, node):
    header = '<ir_version: 8, opset_import: ["": 18]>'
    model = onnx_ir.from_onnx_text(f"{header} g (float[2] x, int64 axis) => (y) {{ y = {node} }}")
    monkeypatch.setattr(_onnx, "_trace", lambda *_: model)
    (path := tmp_path / "step.onnx").write_text("earlier")
    with pytest.raises(RuntimeError, match=node.partition("(")[0]):
        edge.export_onnx(small_step(), 4, path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("slots", "name", "message"),
    [(0, "a.onnx", "cache_len"), (1 << 30, "a.onnx", "limit"), (4, ".", "is not a file")],
)
def test_a_wrong_request_is_refused(tmp_path, slots, name, message):
    with pytest.raises(ValueError, match=message):
        edge.export_onnx(small_step(), slots, tmp_path / name)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "model_type is 'gemma'"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"model_type": "llama", "sliding_window": 8}, "sliding_window is 8"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, r"rope_scaling\.rope_type is 'dyn"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "factor must be a positive number"),
        ({"rope_parameters": {"mrope_section": [2, 3, 3]}}, "mrope_section"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"hidden_size": "48"}, "hidden_size must be an integer"),
        ({"vocab_size": None}, "vocab_size must be an integer"),
        ({"vocab_size": 10**30}, "too large"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_hidden_layers": 1}, r"holds model\.layers\.1\."),
    ],
)
def test_a_feature_that_the_step_lacks_is_named(folder, changes, message):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(ValueError, match=message):
        edge.load_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (UP, None, f"lacks {UP}"),
        ("lm_head.weight", None, "lacks lm_head.weight"),
        (UP, torch.zeros(48, 72), rf"{UP} is \[48, 72\], but config.json makes it \[72, 48\]"),
        (UP, torch.zeros(72, 48, dtype=torch.int8), f"{UP} is I8"),
        ("model.layers.0.self_attn.q_proj.bias", torch.zeros(64), "holds .*q_proj.bias"),
    ],
)
def test_a_wrong_tensor_is_named(saved, folder, name, tensor, message):
    tensors = load_file(saved / "model.safetensors") | {name: tensor}
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        edge.load_pretrained(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_of_transformers_4_saved_on_windows_reads_the_same(saved, folder, encoding):
    config = json.loads((folder / "config.json").read_text())
    config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
    (folder / "config.json").write_text(json.dumps(config, indent=1), encoding, newline="\r\n")
    assert edge.load_pretrained(folder).step.config == edge.load_pretrained(saved).step.config

"""4-bit checkpoints, written as their makers write them, beside the same weights in bf16."""

import copy
import functools
import json

import pytest
import torch
from helpers import DEVICE, assert_same_bits, randn
from packed_cases import int4, mxfp4, nvfp4
from safetensors.torch import load_file, save_file

import isobit

transformers = pytest.importorskip("transformers")
finegrained_fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
pytest.importorskip("isobit.transformers")

SMALL = {
    "vocab_size": 64,
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
}
QWEN = transformers.Qwen3MoeConfig(**SMALL, num_experts=11, moe_intermediate_size=64)
MIXTRAL = transformers.MixtralConfig(**SMALL, num_local_experts=11, intermediate_size=64)
GPT_OSS = transformers.GptOssConfig(**SMALL, num_local_experts=4, intermediate_size=64, head_dim=64)


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def gptq(**more):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, **more}


PACKED = ("weight_packed", "weight_scale", "weight_zero_point", "weight_global_scale")
WORDS = ("qweight", "scales", "qzeros", None)
MODELOPT = ("weight", "weight_scale", None, "weight_scale_2")
# The config's settings, the maker of a matrix, and the names of its tensors.
FORMATS = {
    "mxfp4": (compressed(type="float", group_size=32), mxfp4, PACKED),
    "int4": (compressed(type="int", group_size=32, symmetric=False), int4, PACKED),
    "nvfp4": (compressed(type="float", group_size=16), nvfp4, PACKED),
    "modelopt": ({"quant_algo": "NVFP4"}, nvfp4, MODELOPT),
    "gptq": (gptq(), functools.partial(int4, format="gptq"), WORDS),
    "awq": (gptq() | {"quant_method": "awq"}, functools.partial(int4, format="awq"), WORDS),
}


def write(folder, config, tensors, settings=None):
    folder.mkdir(exist_ok=True)
    fields = json.loads(config.to_json_string()) | {"dtype": "bfloat16"}
    if settings and "quant_algo" in settings:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    elif settings:
        fields["quantization_config"] = settings
    (folder / "config.json").write_text(json.dumps(fields))
    save_file(
        {name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors"
    )
    return folder


def tensors_of(config, folder):
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def load(folder, **where):
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, experts_implementation="isobit", **where).to(DEVICE)


def checkpoints(config, format, tmp_path):
    """The tensors of a plain one, and of one with the same weights in 4 bits."""
    _, make, leaves = FORMATS[format]
    plain = tensors_of(config, tmp_path / "plain")
    quantised = dict(plain)
    for name in [name for name in plain if ".experts." in name or "q_proj" in name]:
        weights = make(*quantised.pop(name).shape)
        plain[name] = weights.exact.float().bfloat16()
        values = [weights.codes, *map(weights.keywords.get, ("scales", "zeros", "global_scale"))]
        for leaf, value in zip(leaves, values, strict=True):
            if value is not None:
                stored = 1 / value if leaf == "weight_global_scale" else value
                quantised[name.removesuffix("weight") + leaf] = stored
    return plain, quantised


@torch.no_grad()
def logits_of(*models):
    tokens = torch.randint(64, (1, 24), device=DEVICE)
    return [model(tokens).logits for model in models]


@pytest.mark.parametrize(
    ("config", "format"),
    [(MIXTRAL, "gptq"), *((QWEN, name) for name in FORMATS if name != "gptq")],
    ids=lambda value: getattr(value, "model_type", value),
)
def test_a_checkpoint_loads_as_published(config, format, tmp_path):
    settings, make, _ = FORMATS[format]
    plain, quantised = checkpoints(config, format, tmp_path)
    model = load(write(tmp_path / "packed", config, quantised, settings))
    other = load(write(tmp_path / "plain", config, plain))
    experts, others = (each.model.layers[0].mlp.experts for each in (model, other))
    assert experts.gate_up_proj.nbytes < 0.4 * others.gate_up_proj.nbytes
    if make is not nvfp4:
        assert_same_bits(*logits_of(model, other))
        return
    # The plain weights were rounded after their global scales.
    inputs = randn(11, 64), torch.arange(22, device=DEVICE).view(11, 2) % 11, randn(11, 2)
    with torch.no_grad():
        assert (experts(*inputs) - others(*inputs)).norm() < 2**-6 * others(*inputs).norm()


def test_gpt_oss_loads_as_published_and_stays_with_isobit(tmp_path):
    plain = tensors_of(GPT_OSS, tmp_path / "plain")
    quantised = dict(plain)
    for name in [name for name in plain if name.endswith("_proj")]:
        weights = mxfp4(*quantised.pop(name).mT.shape)
        plain[name] = weights.exact.bfloat16().mT
        quantised[f"{name}_blocks"] = weights.codes.unflatten(-1, (-1, 16))
        quantised[f"{name}_scales"] = weights.keywords["scales"]
    model = load(write(tmp_path / "packed", GPT_OSS, quantised, {"quant_method": "mxfp4"}))
    assert model.model.layers[0].mlp.experts.down_proj.dtype == torch.uint8
    assert_same_bits(*logits_of(model, load(write(tmp_path / "plain", GPT_OSS, plain))))
    with pytest.raises(ValueError, match="can't be switched"):
        model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match="can't be saved"):
        model.save_pretrained(tmp_path / "again")


@pytest.mark.parametrize(
    ("lacking", "is_symmetric", "message"),
    [
        ("experts.0.", False, r"is \[10, 128, 64\], but the config makes it \[11, 128, 64\]"),
        ("q_proj.scales", False, "the codes of .*q_proj.weight, but not their scales"),
        ("experts.1.up_proj.qzeros", False, r"gate_up_proj as gptq: expert 1 has .* but the first"),
        ("nothing", True, "symmetric, but its zero points vary"),
    ],
)
def test_a_damaged_checkpoint_is_refused(lacking, is_symmetric, message, tmp_path):
    _, whole = checkpoints(QWEN, "gptq", tmp_path)
    tensors = {name: each for name, each in whole.items() if lacking not in name}
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path / "packed", QWEN, tensors, gptq(sym=is_symmetric)))


def test_rotations_are_refused_unless_they_are_part_of_the_weights(tmp_path):
    plain, tensors = checkpoints(QWEN, "int4", tmp_path)

    def rotated(location):
        group = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}
        settings = FORMATS["int4"][0] | {"transform_config": {"config_groups": {"v": group}}}
        return load(write(tmp_path / "packed", QWEN, tensors, settings))

    with pytest.raises(ValueError, match="transform_config acts on input"):
        rotated("input")
    other = load(write(tmp_path / "plain", QWEN, plain))
    assert_same_bits(*logits_of(rotated("weight_input"), other))


def test_modelopts_file_is_found_wherever_the_model_is(tmp_path):
    home, commit = tmp_path / "models--maker--model", "0" * 40
    for name in ("refs", "snapshots"):
        (home / name).mkdir(parents=True)
    (home / "refs" / "main").write_text(commit)
    _, tensors = checkpoints(QWEN, "modelopt", tmp_path)
    folder = write(home / "snapshots" / commit, QWEN, tensors, FORMATS["modelopt"][0])
    expected = load(folder)
    cached = load("maker/model", cache_dir=tmp_path, local_files_only=True)
    assert_same_bits(*logits_of(cached, expected))
    assert_same_bits(*logits_of(load(folder.parent, subfolder=commit), expected))


def test_act_order_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match=r"act-order.*desc_act"):
        load(write(tmp_path, QWEN, {}, gptq(desc_act=True)))


@pytest.mark.skipif(
    not hasattr(finegrained_fp8, "ALL_FP8_EXPERTS_FUNCTIONS"), reason="FP8 experts have no hook"
)
@torch.no_grad()
def test_mxfp4_experts_in_a_model_of_fp8():
    """As DeepSeek-V4's are made on a GPU. On the host, loading would dequantise them."""
    config = copy.deepcopy(QWEN)
    config.expert_dtype = "fp4"
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="isobit")
    quantization = transformers.FineGrainedFP8Config(scale_fmt="ue8m0")
    quantization.expert_dtype = "fp4"  # Later versions look for it here.
    transformers.integrations.replace_with_fp8_linear(model, [], quantization)
    experts, plain = model.model.layers[0].mlp.experts.to_empty(device=DEVICE), []
    for name, rows in (("gate_up_proj", 128), ("down_proj", 64)):
        weights = mxfp4(11, rows, 64).to(DEVICE)
        getattr(experts, name).view(torch.uint8).copy_(weights.codes)
        getattr(experts, f"{name}_scale_inv").view(torch.uint8).copy_(weights.keywords["scales"])
        plain.append(weights.exact.bfloat16())
    x, ids, shares = randn(5, 64), torch.randint(11, (5, 2), device=DEVICE), randn(5, 2).float()
    for _ in range(2):
        assert_same_bits(experts(x, ids, shares), isobit.ops.fused_experts(x, *plain, shares, ids))

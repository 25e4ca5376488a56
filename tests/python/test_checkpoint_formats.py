"""`isobit pad` on quantised checkpoints: the weights that they stand for only gain zeros."""

import json

import pytest
import torch
from helpers import assert_same_bits, random_bytes
from safetensors.torch import load_file, save_file

import isobit
from isobit._checkpoint import pad_checkpoint

U8, I32, E4M3 = torch.uint8, torch.int32, torch.float8_e4m3fn
HIDDEN, WIDTH, LAYER = 128, 256, "model.layers.0."
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def codes(*shape, dtype):
    return random_bytes(*shape, dtype=dtype).cpu()


def scales(*shape, dtype=torch.float32):
    return (torch.rand(shape) + 1).to(dtype)


def exponents(*shape):
    return torch.randint(120, 130, shape, dtype=U8)


def nibbles(words):
    """Along the last axis, the lowest first."""
    pairs = words.contiguous().view(U8).long()
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)


def spread(values, like):
    """Repeats each scale over its block."""
    for axis in (-2, -1):
        values = values.float().repeat_interleave(like.shape[axis] // values.shape[axis], axis)
    return values


def scaled(values, scale):
    return values * spread(scale, values)


def mx(packed, scale):
    return scaled(E2M1[nibbles(packed)], 2.0 ** (scale.view(U8) - 127.0))


def gptq(t):
    groups = t["g_idx"].long()
    return ((nibbles(t["qweight"].T).T - nibbles(t["qzeros"])[groups] - 1) * t["scales"][groups]).T


def awq(t):
    q, z = (
        nibbles(t[key]).unflatten(1, (-1, 8))[..., [0, 4, 1, 5, 2, 6, 3, 7]]
        for key in ("qweight", "qzeros")
    )
    q, z = q.flatten(1), z.flatten(1)
    return scaled(q - spread(z, q), t["scales"]).T


def int4(t):
    q = nibbles(t["weight_packed"])
    assert t["weight_shape"].tolist() == [*q.shape]
    return scaled(q - spread(nibbles(t["weight_zero_point"].T).T, q), t["weight_scale"])


# For n outputs and k inputs, a layer's tensors; the weights that they stand for; the padded width.
FORMATS = {
    "block FP8": (
        lambda n, k: {
            "weight": scales(n, k, dtype=E4M3),
            "weight_scale_inv": scales(n // 128, k // 128),
        },
        lambda t: scaled(t["weight"].float(), t["weight_scale_inv"]),
        384,
    ),
    "channel FP8": (
        lambda n, k: {"weight": scales(n, k, dtype=E4M3), "weight_scale": scales(n, 1)},
        lambda t: scaled(t["weight"].float(), t["weight_scale"]),
        264,
    ),
    "MXFP4, DeepSeek": (
        lambda n, k: {
            "weight": codes(n, k // 2, dtype=torch.int8),
            "scale": exponents(n, k // 32).view(torch.float8_e8m0fnu),
        },
        lambda t: mx(t["weight"], t["scale"]),
        288,
    ),
    "MXFP4, compressed-tensors": (
        lambda n, k: {
            "weight_packed": codes(n, k // 2, dtype=U8),
            "weight_scale": exponents(n, k // 32),
        },
        lambda t: mx(t["weight_packed"], t["weight_scale"]),
        288,
    ),
    "NVFP4": (
        lambda n, k: {
            "weight_packed": codes(n, k // 2, dtype=U8),
            "weight_scale": scales(n, k // 16, dtype=E4M3),
            "weight_global_scale": scales(1),
        },
        lambda t: scaled(E2M1[nibbles(t["weight_packed"])], t["weight_scale"]),
        288,
    ),
    "int4": (
        lambda n, k: {
            "weight_packed": codes(n, k // 8, dtype=I32),
            "weight_scale": scales(n, k // 64),
            "weight_zero_point": codes(n // 8, k // 64, dtype=I32),
            "weight_shape": torch.tensor([n, k]),
        },
        int4,
        384,
    ),
    "GPTQ": (
        lambda n, k: {
            "qweight": codes(k // 8, n, dtype=I32),
            "qzeros": codes(k // 64, n // 8, dtype=I32),
            "scales": scales(k // 64, n),
            "g_idx": torch.randperm(k, dtype=I32) // 64,
        },
        gptq,
        384,
    ),
    "AWQ": (
        lambda n, k: {
            "qweight": codes(k, n // 8, dtype=I32),
            "qzeros": codes(k // 64, n // 8, dtype=I32),
            "scales": scales(k // 64, n),
        },
        awq,
        384,
    ),
}


def padded(folder, tensors, config, gpus=3):
    """The new config and tensors, which pad_weights must give too."""
    (folder / "in").mkdir()
    save_file(
        {LAYER + name: each for name, each in tensors.items()}, folder / "in/model.safetensors"
    )
    (folder / "in/config.json").write_text(json.dumps({"hidden_size": HIDDEN} | config))
    pad_checkpoint(folder / "in", folder / "out", gpus)
    config = json.loads((folder / "out/config.json").read_text())
    written = load_file(folder / "out/model.safetensors")
    for name, each in isobit.pad_weights(
        load_file(folder / "in/model.safetensors").items(), config
    ):
        assert_same_bits(each, written[name])
    return config, {name.removeprefix(LAYER): each for name, each in written.items()}


def assert_gains_zeros(actual, original, shape):
    expected = torch.zeros(shape)
    expected[tuple(map(slice, original.shape))] = original
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("name", FORMATS)
def test_an_expert_only_gains_zeros(name, tmp_path):
    make, weights_of, width = FORMATS[name]
    layers = {"w1": make(WIDTH, HIDDEN), "w2": make(HIDDEN, WIDTH)}
    tensors = {
        f"ffn.experts.3.{layer}.{leaf}": each
        for layer, leaves in layers.items()
        for leaf, each in leaves.items()
    }
    quantization = {"group_size": 64} if name == "GPTQ" else {}
    config = {"moe_intermediate_size": WIDTH, "quantization_config": quantization}
    config, tensors = padded(tmp_path, tensors, config)
    assert config["moe_intermediate_size"] == width
    for layer, shape in (("w1", (width, HIDDEN)), ("w2", (HIDDEN, width))):
        leaves = {leaf: tensors[f"ffn.experts.3.{layer}.{leaf}"] for leaf in layers[layer]}
        assert_gains_zeros(weights_of(leaves), weights_of(layers[layer]), shape)


def test_the_mxfp4_of_gpt_oss_only_gains_zeros(tmp_path):
    tensors = {}
    for name, n, k in (("gate_up", 2 * HIDDEN, HIDDEN), ("down", HIDDEN, HIDDEN)):
        tensors[f"mlp.experts.{name}_proj_blocks"] = codes(2, n, k // 32, 16, dtype=U8)
        tensors[f"mlp.experts.{name}_proj_scales"] = exponents(2, n, k // 32)
        tensors[f"mlp.experts.{name}_proj_bias"] = scales(2, n)
    config = {"model_type": "gpt_oss", "num_local_experts": 2, "intermediate_size": HIDDEN}
    _, written = padded(tmp_path, tensors, config)
    for name, shape in (("gate_up", (2, 384, HIDDEN)), ("down", (2, HIDDEN, 192))):
        stem = f"mlp.experts.{name}_proj_"
        new, old = (
            mx(t[stem + "blocks"].flatten(2), t[stem + "scales"]) for t in (written, tensors)
        )
        assert_gains_zeros(new, old, shape)
        assert_gains_zeros(written[stem + "bias"], tensors[stem + "bias"], shape[:2])


def test_stacked_experts_grow_with_the_shared_one(tmp_path):
    tensors = {
        "mlp.experts.gate_up_proj": scales(2, 2 * WIDTH, HIDDEN, dtype=E4M3),
        "mlp.experts.gate_up_proj_scale_inv": scales(2, 4, 1),
        "mlp.experts.down_proj": scales(2, HIDDEN, WIDTH),
        "mlp.shared_experts.up_proj.weight": scales(WIDTH, HIDDEN),
    }
    _, written = padded(tmp_path, tensors, {"moe_intermediate_size": WIDTH, "n_shared_experts": 1})
    assert written["mlp.experts.down_proj"].shape == (2, HIDDEN, 384)
    stem = "mlp.experts.gate_up_proj"
    new, old = (scaled(t[stem].float(), t[stem + "_scale_inv"]) for t in (written, tensors))
    assert_gains_zeros(new.unflatten(1, (2, -1)), old.unflatten(1, (2, -1)), (2, 2, 384, HIDDEN))


@pytest.mark.parametrize("heads", [64, 66])
def test_each_gpu_has_whole_blocks_of_its_heads(tmp_path, heads):
    config = {"num_attention_heads": heads, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    tensors = {
        "self_attn.q_b_proj.weight": scales(heads * 192, 8, dtype=E4M3),
        "self_attn.q_b_proj.weight_scale_inv": scales(heads * 192 // 128, 1),
    }
    config, written = padded(tmp_path, tensors, config, gpus=6)
    assert config["num_attention_heads"] == 72
    assert written["self_attn.q_b_proj.weight_scale_inv"].shape == (108, 1)


def test_quantised_heads_grow_by_whole_groups(tmp_path):
    make, weights_of, _ = FORMATS["int4"]
    layers = {"q": make(256, HIDDEN), "v": make(64, HIDDEN), "o": make(HIDDEN, 256)}
    tensors = {
        f"self_attn.{layer}_proj.{leaf}": each
        for layer, leaves in layers.items()
        for leaf, each in leaves.items()
    }
    config = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64}
    config, written = padded(tmp_path, tensors, config)
    assert (config["num_attention_heads"], config["num_key_value_heads"]) == (12, 3)
    leaves = {leaf: written[f"self_attn.o_proj.{leaf}"] for leaf in layers["o"]}
    assert_gains_zeros(weights_of(leaves), weights_of(layers["o"]), (HIDDEN, 768))


def _padded_folder(tmp_path, config, shapes):
    (source := tmp_path / "source").mkdir()
    (source / "config.json").write_text(json.dumps(config))
    tensors = {name: torch.ones(shape) for name, shape in shapes.items()}
    save_file(tensors, source / "model.safetensors")
    pad_checkpoint(source, tmp_path / "padded", 3)
    return tmp_path / "padded"


def test_kv_heads_that_cannot_grow_are_named_if_the_heads_divide(tmp_path, capsys):
    config = {"hidden_size": 32, "head_dim": 4, "moe_intermediate_size": 16}
    config |= {"num_attention_heads": 12, "num_key_value_heads": 4}
    shapes = {
        LAYER + "attention.query_key_value.weight": (80, 32),
        LAYER + "attention.dense.weight": (32, 48),
        LAYER + "mlp.experts.0.up_proj.weight": (16, 32),
    }
    padded = load_file(_padded_folder(tmp_path, config, shapes) / "model.safetensors")
    grown = shapes | {LAYER + "mlp.experts.0.up_proj.weight": (24, 32)}
    assert {name: tensor.shape for name, tensor in padded.items()} == grown
    assert "num_key_value_heads 4 doesn't divide by 3" in capsys.readouterr().out


def test_new_tokens_are_suppressed_where_a_model_has_no_generation_config(tmp_path):
    config = {"hidden_size": 32, "intermediate_size": 24, "vocab_size": 100, "eos_token_id": 2}
    folder = _padded_folder(tmp_path, config, {"model.embed_tokens.weight": (100, 32)})
    settings = json.loads((folder / "generation_config.json").read_text())
    assert settings == {"eos_token_id": 2, "suppress_tokens": [*range(100, 192)]}

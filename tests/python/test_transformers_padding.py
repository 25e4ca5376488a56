"""Checkpoints that transformers saved are padded, load again, and give the same logits."""

import json

import pytest
import torch
from helpers import assert_same_bits
from safetensors.torch import load_file

import isobit
from isobit._checkpoint import pad_checkpoint

transformers = pytest.importorskip("transformers")

from moe_models import tiny_model  # noqa: E402

ARCHITECTURES = """
    afmoe cohere2_moe deepseek_v2 deepseek_v3 dots1 ernie4_5_moe exaone_moe glm4_moe glm4_moe_lite
    gpt_oss granitemoe granitemoeshared hunyuan_v1_moe lfm2_moe llama4_text longcat_flash mixtral
    nemotron_h olmoe minimax_m2 phimoe qwen2_moe qwen3_moe qwen3_next solar_open
""".split()  # noqa: SIM905
# Their norms span all the heads, which must then divide as they are.
SIX_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 6}
CHANGES = {"olmoe": SIX_HEADS, "minimax_m2": SIX_HEADS}
TOKENS = torch.tensor([[5, 99, 3, 41, 7, 68]])


def assert_divides(config, gpus):
    values = config.to_dict()
    for key, size in values.items():
        if key.endswith(("intermediate_size", "ffn_hidden_size", "attention_heads", "vocab_size")):
            assert (size or 0) % gpus == 0, key
    kv_heads = values.get("num_key_value_heads") or gpus
    assert kv_heads % gpus == 0 or gpus % kv_heads == 0


@pytest.mark.parametrize("kind", ARCHITECTURES)
@torch.no_grad()
def test_a_padded_checkpoint_gives_the_same_logits(kind, tmp_path):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks it")
    model = tiny_model(kind, **CHANGES.get(kind, {}))
    expected = model(TOKENS, use_cache=False).logits
    for one_by_one in (True, False):
        source = tmp_path / f"{one_by_one}"
        model.save_pretrained(source, save_original_format=one_by_one)
        for gpus in (3, 6):
            out = tmp_path / f"{one_by_one}-{gpus}"
            pad_checkpoint(source, out, gpus)
            padded, report = type(model).from_pretrained(
                out,
                experts_implementation="eager",
                attn_implementation="eager",
                output_loading_info=True,
            )
            assert not any(report.values())
            assert_divides(padded.config, gpus)
            logits = padded(TOKENS, use_cache=False).logits
            torch.testing.assert_close(logits[..., :100], expected, rtol=1e-5, atol=1e-5)
            assert padded.generation_config.suppress_tokens == [*range(100, 192)]


def test_pad_weights_gives_what_the_command_writes(tmp_path):
    tiny_model("qwen2_moe").save_pretrained(tmp_path / "in", save_original_format=False)
    pad_checkpoint(tmp_path / "in", tmp_path / "out", 6)
    original, written = (load_file(tmp_path / each / "model.safetensors") for each in ("in", "out"))
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert config.tp_pad_orig["moe_intermediate_size"] == 16
    for name, tensor in isobit.pad_weights(original.items(), config):
        assert_same_bits(tensor, written[name])


def test_a_norm_over_all_the_heads_is_refused(tmp_path):
    tiny_model("olmoe").save_pretrained(tmp_path / "in")
    with pytest.raises(ValueError, match=r"k_norm\.weight with it: a norm over all the heads"):
        pad_checkpoint(tmp_path / "in", tmp_path / "out", 3)


def test_heads_that_transformers_would_reject_are_refused(tmp_path):
    tiny_model("deepseek_v2", hidden_size=64).save_pretrained(tmp_path / "in")
    with pytest.raises(ValueError, match="heads must divide hidden_size, 64"):
        pad_checkpoint(tmp_path / "in", tmp_path / "out", 3)


def test_only_the_decoder_of_a_multimodal_model_grows(tmp_path):
    text = tiny_model("mixtral").config
    vision = transformers.CLIPVisionConfig(
        hidden_size=48, intermediate_size=40, num_attention_heads=4, num_hidden_layers=1
    )
    config = transformers.LlavaConfig(text_config=text, vision_config=vision)
    model = transformers.LlavaForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path / "in")
    pad_checkpoint(tmp_path / "in", tmp_path / "out", 3)
    written = json.loads((tmp_path / "out" / "config.json").read_text())
    assert written["text_config"]["intermediate_size"] == 48
    assert written["vision_config"]["intermediate_size"] == 40
    padded = type(model).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(padded(TOKENS).logits[..., :100], model(TOKENS).logits)

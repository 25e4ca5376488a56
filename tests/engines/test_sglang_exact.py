"""SGLang's scheduler and model runner with ISOBIT_ENGINE=exact, on the CPU."""

import functools
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from exact_requests import (
    NEW,
    PROMPTS,
    SETTINGS,
    assert_drawn,
    assert_replays,
    assert_scored_by,
    save_packable,
)
from layer_cases import installed_and_on
from packed_layers import CHECKPOINTS, compressed
from safetensors.torch import load_file, save_file
from sglang_on_cpu import DecodeGraph, Server, request, settings_for

import isobit
from isobit.transformers import log_probs, make_exact

sys.path.append(str(Path(__file__).parents[1] / "python"))
from exact_models import MODELS, four_bit_model, random_model, save_coarse_fp8

MXFP4_EXPERTS = CHECKPOINTS["mxfp4"][0] | {"ignore": ["re:.*self_attn.*", "lm_head"]}
# As in the published configs: SGLang needs the limit, and derives the width of Mixtral's heads.
AS_PUBLISHED = {
    "mixtral": functools.partial(
        random_model, "mixtral", num_attention_heads=2, num_key_value_heads=1
    ),
    "gpt_oss": functools.partial(random_model, "gpt_oss", swiglu_limit=7.0),
}


@pytest.fixture(autouse=True, scope="module")
def _plugin():
    from sglang.srt.plugins import load_plugins

    with installed_and_on("exact"):
        load_plugins()
    with isobit.interpreting("sm_90a"):
        yield


def ask(index, settings=None, **more):
    chosen = {"sampling_seed": index, "max_new_tokens": NEW, **SETTINGS[index], **(settings or {})}
    return request(PROMPTS[index], chosen, **more)


def record_of(index, reply):
    record = {
        "prompt_token_ids": PROMPTS[index],
        "token_ids": list(reply["output_token_logprobs_idx"]),
        "logprobs": list(reply["output_token_logprobs_val"]),
    }
    if len(scores := reply.get("input_token_logprobs_val") or ()) == len(PROMPTS[index]):
        record["prompt_logprobs"] = list(scores)
    return record


def generate(server, order=(0, 1, 2), **more):
    replies = server.serve([ask(index, **more) for index in order])
    return list(map(record_of, order, replies))


@pytest.mark.parametrize("name", MODELS)
def test_the_engine_has_the_bits_of_make_exact_and_of_replay(name, tmp_path):
    model = (MODELS | AS_PUBLISHED)[name]()
    model.save_pretrained(tmp_path)
    # transformers saves the scale of a single block as a scalar.
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(
        {key: x if x.dim() else x.view(1, 1) for key, x in tensors.items()},
        tmp_path / "model.safetensors",
    )
    served = generate(Server(tmp_path, "--chunked-prefill-size", "24"), logprob_start_len=0)
    assert_scored_by(make_exact(model), served)
    assert_replays(served, tmp_path)


def change_config(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_mxfp4_experts_replay(tmp_path):
    four_bit_model("mxfp4", tmp_path)
    change_config(tmp_path, swiglu_limit=7.0)
    server = Server(tmp_path)
    # An update is refused, and leaves the model as it was.
    is_done, why = server.runner.weight_updater.update_weights_from_disk(str(tmp_path), "auto")
    assert not is_done
    assert "can't be updated in place" in why
    assert_replays(generate(server, [0]), tmp_path)


@pytest.mark.parametrize("name", ["nvfp4", "int4", "modelopt", "gptq", "awq"])
def test_other_experts_of_4_bits_replay(name, tmp_path):
    settings, make, leaves = CHECKPOINTS[name]
    random_model("qwen3_moe").save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for module in [key.removesuffix("weight") for key in tensors if ".experts." in key]:
        made = make(*tensors.pop(f"{module}weight").shape)
        values = made.codes, *map(made.keywords.get, ("scales", "zeros", "global_scale"))
        tensors |= {module + a: b for a, b in zip(leaves, values, strict=True) if b is not None}
    save_file(tensors, tmp_path / "model.safetensors")
    plain = [
        key.removesuffix(".weight") for key in tensors if re.search(r"attn.._proj|gate\.|lm_h", key)
    ]
    change_config(
        tmp_path,
        quantization_config=settings | dict.fromkeys(("ignore", "modules_to_not_convert"), plain),
    )
    assert_replays(generate(Server(tmp_path), [0]), tmp_path)


@pytest.mark.parametrize("by_rows", [False, True])
def test_fp8_with_a_scale_for_each_matrix_or_row_replays(by_rows, tmp_path):
    save_coarse_fp8("glm4_moe", tmp_path, by_rows)
    if by_rows:
        settings = compressed("float-quantized", num_bits=8, type="float", strategy="channel")
        inputs = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
        settings["config_groups"][""]["input_activations"] = inputs
        change_config(tmp_path, quantization_config=settings | {"ignore": ["lm_head"]})
    assert_replays(generate(Server(tmp_path), [0]), tmp_path)


def test_f16_replays(tmp_path):
    model = AS_PUBLISHED["gpt_oss"]().half()
    for weight in model.parameters():
        weight.data *= 1.003  # bf16 holds these no longer.
    model.save_pretrained(tmp_path)
    assert_replays(generate(Server(tmp_path), [0]), tmp_path)


def test_packing_changes_no_bit(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOBIT_PACK", "1")
    save_packable(AS_PUBLISHED["mixtral"](), tmp_path)
    server = Server(tmp_path)
    assert torch.uint8 in {each.dtype for each in server.runner.model.parameters()}
    assert_replays(generate(server, [0]), tmp_path)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model's folder, and the model under `make_exact`."""
    folder, model = tmp_path_factory.mktemp("model"), random_model("qwen3_moe")
    model.save_pretrained(folder)
    return folder, make_exact(model)


@pytest.mark.parametrize(
    "flags", ["--page-size 1 --enable-mixed-chunk", "--page-size 4 --disable-overlap-schedule"]
)
def test_batches_chunks_prefixes_and_slots_change_no_token(flags, saved, capfd):
    folder, model = saved
    server = Server(folder, "--chunked-prefill-size", "12", *flags.split())
    assert "isobit: all 2 layers" in capfd.readouterr().err
    slots = server.scheduler.token_to_kv_pool_allocator
    slots.free_pages = slots.free_pages[torch.randperm(len(slots.free_pages))]
    for index, record in enumerate(generate(server)):
        assert_drawn(model, index, record)
        (alone,) = server.serve([ask(index)])
        assert alone["request_stats"].cached_tokens >= 16 * (index != 1)
        assert record_of(index, alone) == record


def test_retraction_changes_no_token(saved, monkeypatch):
    folder, model = saved
    monkeypatch.setattr("sglang.srt.managers.scheduler.TEST_RETRACT", True)
    monkeypatch.setattr("sglang.srt.managers.scheduler.TEST_RETRACT_INTERVAL", 2)
    replies = Server(folder).serve([ask(index) for index in range(3)])
    assert any(each["request_stats"].retraction_count for each in replies)
    for index, reply in enumerate(replies):
        assert_drawn(model, index, record_of(index, reply))


def test_a_decode_step_can_be_captured_and_padded(saved):
    folder, model = saved
    server = Server(folder, "--page-size", "4")
    server.runner.model.forward = graph = DecodeGraph(server.runner, rows=4)
    for index, record in enumerate(generate(server)):
        assert_drawn(model, index, record)
    assert graph.replays >= NEW - 1


def test_every_score_is_the_models_own_whatever_edits_the_logits(saved):
    folder, model = saved
    server, wanted = Server(folder), {"top_logprobs_num": 2, "token_ids_logprob": [5, 70]}
    edits = {"logit_bias": {"5": 100.0}, "frequency_penalty": 1.0}
    (reply,) = server.serve([ask(0, edits, logprob_start_len=0, **wanted)])
    assert record_of(0, reply)["token_ids"] == [5] * NEW
    with torch.no_grad():
        scores = log_probs(model(torch.tensor([PROMPTS[0] + [5] * NEW])).logits[0, :-1])
    assert list(reply["output_token_logprobs_val"]) == scores[-NEW:, 5].tolist()
    for kind, exact in (("top", scores.topk(2).values), ("token_ids", scores[:, [5, 70]])):
        found = [*reply[f"input_{kind}_logprobs_val"][1:], *reply[f"output_{kind}_logprobs_val"]]
        assert found == exact.tolist()

    (reply,) = server.serve([ask(0, edits | {"max_new_tokens": 0}, **wanted)])
    assert reply["output_token_ids_logprobs_val"] == [scores[-NEW, [5, 70]].tolist()]
    (reply,) = server.serve(
        [ask(0, {"max_new_tokens": 0}, token_indices_to_pool=[2, 9], logprob_start_len=0, **wanted)]
    )
    assert reply["input_token_ids_logprobs_val"] == scores[[2, 9]][:, [5, 70]].tolist()


def test_new_weights_take_effect_in_place(saved, tmp_path):
    model = random_model("qwen3_moe")
    for weight in model.parameters():
        weight.data *= 1.5
    model.save_pretrained(tmp_path)
    server = Server(saved[0])
    assert server.runner.weight_updater.update_weights_from_disk(str(tmp_path), "auto")[0]
    assert_replays(generate(server, [0]), tmp_path)


def test_dummy_weights_are_exact_too(saved):
    server = Server(saved[0], "--load-format", "dummy")
    assert generate(server)[:1] == generate(server, [0])


def test_requests_without_a_seed_differ(saved):
    unseeded = [ask(1, {"sampling_seed": None, "temperature": 5.0}) for _ in range(2)]
    first, second = (record_of(1, each) for each in Server(saved[0]).serve(unseeded))
    assert first["token_ids"] != second["token_ids"]


def test_a_request_that_is_not_exact_is_refused_alone(saved):
    folder, model = saved
    refused = {
        "beam_width": ask(0, {"beam_width": 2}),
        "bidir_prefix_len": ask(0, bidir_prefix_len=4),
        "input_embeds": ask(0, input_embeds=[[0.0] * 128]),
        "return_sampling_mask": ask(0, return_sampling_mask=True),
    }
    *replies, last = Server(folder).serve([*refused.values(), ask(2)])
    for name, reply in zip(refused, replies, strict=True):
        assert f"({name}) is not exact yet" in reply["finished_reasons"]["message"]
    assert_drawn(model, 2, record_of(2, last))


@pytest.mark.parametrize(
    ("flags", "part"),
    [
        ("--tp-size 2", "parallelism"),
        ("--enable-lora", "LoRA"),
        ("--speculative-algorithm NGRAM", "speculative decoding"),
        ("--kv-cache-dtype fp8_e4m3", "a cache of another dtype"),
        ("--attention-backend flashinfer", "--attention-backend"),
        ("--enable-hierarchical-cache", "--enable-hierarchical-cache"),
        ("--enable-torch-compile", "--enable-torch-compile"),
        ("--quantization fp8", "--quantization"),
        ("--load-format gguf", "--load-format gguf"),
    ],
)
def test_a_setting_that_is_not_exact_is_refused(flags, part, saved):
    with pytest.raises(ValueError, match=f"ISOBIT_ENGINE=exact: .*{part}.* not exact yet"):
        settings_for(saved[0], *flags.split()).resolve_once()


@pytest.mark.parametrize(
    ("family", "changes", "part"),
    [
        ("llama", {"kv_lora_rank": 16}, "latent attention"),
        ("llama", {"final_logit_softcapping": 30.0}, "a scale on the logits"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("mixtral", {}, "head_dim"),
        ("qwen3_moe", {"quantization_config": MXFP4_EXPERTS}, "Mxfp4MoEMethod"),
        ("qwen3", {"quantization_config": CHECKPOINTS["awq"][0]}, "qkv_proj.*AWQ"),
        ("qwen3_moe", {"tie_word_embeddings": True}, "tie_word_embeddings"),
    ],
)
def test_a_part_that_is_not_exact_is_refused(family, changes, part, tmp_path):
    random_model(family).save_pretrained(tmp_path)
    change_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=f"ISOBIT_ENGINE=exact: .*{part}.* not exact yet"):
        Server(tmp_path)


def test_a_cache_in_another_layout_is_refused(saved, monkeypatch):
    monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", "1")
    with pytest.raises(ValueError, match="a cache in the layout hnd is not exact yet"):
        Server(saved[0])


def test_settings_that_were_resolved_before_the_plugin_loaded_are_refused(saved, monkeypatch):
    from sglang.srt.arg_groups import pipeline

    monkeypatch.setattr(
        pipeline, "run_resolution_pipeline", pipeline.run_resolution_pipeline.__wrapped__
    )
    with pytest.raises(ValueError, match=r"load_plugins\(\) before you launch"):
        Server(saved[0])

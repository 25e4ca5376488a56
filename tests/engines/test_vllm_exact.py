"""vLLM's whole engine with ISOBIT_ENGINE=exact, on the CPU."""

import json
import sys
from pathlib import Path

import pytest
import torch
import vllm_on_cpu  # noqa: F401 (It must come before vLLM.)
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
from vllm import LLM, SamplingParams
from vllm.plugins import load_general_plugins

import isobit
from isobit.exact import records
from isobit.transformers import make_exact

sys.path.append(str(Path(__file__).parents[1] / "python"))
from exact_models import MODELS, four_bit_model, random_model, save_coarse_fp8


@pytest.fixture(autouse=True, scope="module")
def _plugin():
    with installed_and_on("exact"):
        load_general_plugins()
    with isobit.interpreting("sm_90a"):
        yield


def start(folder, **options):
    defaults = {"max_model_len": 48, "max_num_seqs": 3, "max_num_batched_tokens": 64}
    return LLM(str(folder), skip_tokenizer_init=True, enforce_eager=True, **defaults | options)


def serve(engine, order=(0, 1, 2), **more):
    settings = [
        SamplingParams(seed=index, max_tokens=NEW, logprobs=0, **SETTINGS[index], **more)
        for index in order
    ]
    prompts = [{"prompt_token_ids": PROMPTS[index]} for index in order]
    return engine.generate(prompts, settings, use_tqdm=False)


def record_of(output):
    return json.loads(records.from_vllm(output)[0])


def generate(engine, order=(0, 1, 2), **more):
    return list(map(record_of, serve(engine, order, **more)))


@pytest.mark.parametrize("name", MODELS)
def test_the_engine_has_the_bits_of_make_exact_and_of_replay(name, tmp_path):
    model = MODELS[name]()
    model.save_pretrained(tmp_path)
    served = generate(start(tmp_path, max_num_batched_tokens=24), prompt_logprobs=0)
    assert_scored_by(make_exact(model), served)
    assert_replays(served, tmp_path)


def test_mxfp4_experts_replay(tmp_path):
    four_bit_model("mxfp4", tmp_path)
    assert_replays(generate(start(tmp_path), [0]), tmp_path)


def test_a_reload_that_would_keep_old_weights_is_refused(tmp_path):
    random_model("gpt_oss").save_pretrained(tmp_path)
    engine = start(tmp_path)
    with pytest.raises(RuntimeError, match="would keep this gpt-oss's old experts"):
        engine.collective_rpc("reload_weights")
    assert_replays(generate(engine, [1]), tmp_path)


def test_packing_changes_no_bit(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOBIT_PACK", "1")
    save_packable(random_model("mixtral"), tmp_path)
    engine = start(tmp_path)
    (dtypes,) = engine.apply_model(lambda model: {each.dtype for each in model.parameters()})
    assert torch.uint8 in dtypes
    assert_replays(generate(engine, [0]), tmp_path)


def test_fp8_with_a_scale_for_each_matrix_replays(tmp_path):
    save_coarse_fp8("glm4_moe", tmp_path, by_rows=False)
    assert_replays(generate(start(tmp_path), [0]), tmp_path)


def test_batches_prefixes_and_preemption_change_no_token(tmp_path, capfd):
    model = random_model("qwen3_moe")
    model.save_pretrained(tmp_path)
    engine = start(tmp_path, num_gpu_blocks_override=5, disable_log_stats=False, block_size=16)
    assert "isobit: all 2 layers" in capfd.readouterr().err
    together = serve(engine)
    (preemptions,) = (each for each in engine.get_metrics() if each.name == "vllm:num_preemptions")
    assert preemptions.value > 0

    make_exact(model)
    for index, output in enumerate(together):
        (alone,) = serve(engine, [index])
        assert alone.num_cached_tokens == 16 * (index != 1)
        assert record_of(alone) | {"id": 0} == record_of(output) | {"id": 0}
        assert_drawn(model, index, record_of(output))


@pytest.mark.parametrize(
    ("options", "part"),
    [
        ({"enable_lora": True}, "LoRA"),
        ({"kv_cache_dtype": "fp8"}, "a cache of another dtype"),
        ({"logprobs_mode": "processed_logprobs"}, "logprobs_mode"),
        ({"pipeline_parallel_size": 2}, "pipeline parallelism"),
        ({"hf_overrides": {"kv_lora_rank": 16}}, "latent attention"),
        ({"hf_overrides": {"logit_scale": 0.5}}, "a scale on the logits"),
    ],
)
def test_a_part_that_is_not_exact_is_refused_at_start_up(options, part, tmp_path):
    random_model("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"ISOBIT_ENGINE=exact: .*{part}.* not exact yet"):
        start(tmp_path, **options)

"""The decode step, as a module and as kernels."""

import dataclasses
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from decoders import assert_all_close, small_model, small_step
from helpers import DEVICE, assert_all_same_bits, needs_gpu
from torch.utils._python_dispatch import TorchDispatchMode

import isobit
from isobit import edge

SLOTS = 40


def inputs_for(step, position=25, dtype=torch.float32):
    return [each.to(DEVICE, dtype) for each in edge.example_inputs(step.config, SLOTS, position)]


def expanded_formula(step, x, cos, sin, mask, *caches):
    """The textbook's step, with a copy of the keys and values for each query head."""
    config, new = step.config, []

    def norm(x, weight):
        return x if weight is None else F.rms_norm(x, weight.shape, weight, config.rms_norm_eps)

    def heads(x):
        return x.view(1, 1, -1, config.head_dim).transpose(1, 2)

    def rope(x):
        low, high = x.chunk(2, -1)
        return x * cos + torch.cat((-high, low), -1) * sin

    def expanded(cache, last):
        return torch.cat((cache, last), 2).repeat_interleave(config.group_size, 1)

    for layer, k_cache, v_cache in zip(step.layers, caches[::2], caches[1::2], strict=True):
        h = norm(x, layer.input_layernorm)
        q = rope(norm(heads(layer.q_proj(h)), layer.q_norm))
        k, v = rope(norm(heads(layer.k_proj(h)), layer.k_norm)), heads(layer.v_proj(h))
        h = F.scaled_dot_product_attention(q, expanded(k_cache, k), expanded(v_cache, v), mask)
        x = x + layer.o_proj(h.transpose(1, 2).flatten(2))
        h = norm(x, layer.post_attention_layernorm)
        x = x + layer.down_proj(F.silu(layer.gate_proj(h)) * layer.up_proj(h))
        new += [k, v]
    return step.lm_head(norm(x, step.norm))[0], *new


@pytest.mark.parametrize(("group", "qk_norm"), [(1, True), (2, False), (4, True), (8, True)])
def test_the_module_and_the_kernels_match_a_formula_that_expands_k_and_v(group, qk_norm):
    step = small_step(group, qk_norm=qk_norm).to(DEVICE)
    inputs = inputs_for(step)
    eager, jitted = step(*inputs), step.jit()(*inputs)
    exact = expanded_formula(step.double(), *(each.double() for each in inputs))
    assert_all_close(eager, exact, 1e-5)
    assert_all_close(jitted, exact, 1e-5)


SCALED = {"factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn"}


@pytest.mark.parametrize(
    "rope",
    [
        LLAMA3,
        YARN,
        YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False, "attention_factor": 0.9},
        YARN | {"mscale": 1.5, "mscale_all_dim": 0.5},
        {"rope_type": "linear", "factor": 3.0},
    ],
)
def test_scaled_angles_match_transformers(tmp_path, rope):
    model = small_model("llama", rope, max_position_embeddings=512)
    model.save_pretrained(tmp_path)
    config = edge.load_pretrained(tmp_path).step.config
    expected = model.model.rotary_emb(torch.ones(1), torch.tensor([[300]]))
    assert_all_close([each[0] for each in edge.rope_angles(config, 300)], expected, 1e-4)
    assert edge.DecodeStepConfig(**dataclasses.asdict(config)) == config


@pytest.mark.parametrize(
    ("kind", "tied", "rope"), [("qwen3", True, {}), ("llama", False, LLAMA3), ("qwen2", True, YARN)]
)
def test_16_steps_match_transformers(tmp_path, kind, tied, rope):
    model = small_model(kind, rope, tie_word_embeddings=tied, max_position_embeddings=512)
    model.save_pretrained(tmp_path, max_shard_size="1GB" if tied else "50KB")
    tokens = torch.randint(50, (16,))
    expected = model(tokens[None]).logits[0]
    step, embedding = edge.load_pretrained(tmp_path, device=DEVICE)
    for run in (step, step.jit()):
        caches = inputs_for(step)[4:]
        for position, token in enumerate(tokens):
            given = (*edge.rope_angles(step.config, position), edge.attention_mask(SLOTS, position))
            x = embedding[token].view(1, 1, -1)
            logits, *new = run(x, *(each.to(DEVICE) for each in given), *caches)
            assert_all_close(logits, expected[position, None], 1e-4)
            for cache, entry in zip(caches, new, strict=True):
                cache[:, :, position] = entry[:, :, 0]


def test_what_masked_slots_hold_changes_nothing(dtype):
    step = small_step().to(DEVICE, dtype)
    inputs = inputs_for(step, dtype=dtype)
    spoiled = [each.clone() for each in inputs]
    for cache in spoiled[4:]:
        cache[:, :, 25:] = cache[:, :, 25:].sign() * torch.finfo(dtype).max
    for run in (step, step.jit()):
        assert_all_same_bits(run(*spoiled), run(*inputs))


def test_the_jitted_step_has_the_bits_of_the_reference(dtype):
    step = small_step().to(DEVICE, dtype)
    inputs, jitted = inputs_for(step, dtype=dtype), step.jit()
    outputs = jitted(*inputs)
    assert_all_same_bits(outputs, jitted.reference(*inputs))
    assert_all_close(outputs, step(*inputs), max(8 * torch.finfo(dtype).eps, 1e-5))


def test_the_jitted_step_leaves_no_work_to_pytorch():
    class OnlyKernelsViewsAndAllocations(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            assert operation.namespace == "isobit" or operation.is_view or "empty" in str(operation)
            return operation(*arguments, **options or {})

    step = small_step().to(DEVICE)
    inputs, jitted = inputs_for(step), step.jit()
    before = isobit.stats()["launches"]
    with OnlyKernelsViewsAndAllocations():
        jitted(*inputs)
    # A layer calls 7 kernels, and the schedules may give attention and the MLP two launches.
    assert 7 <= (isobit.stats()["launches"] - before - 2) / len(step.layers) <= 9


@needs_gpu
def test_one_cuda_graph_replays_with_new_inputs():
    step = small_step().to(DEVICE, torch.bfloat16)
    jitted, graph = step.jit(), torch.cuda.CUDAGraph()
    inputs, later = (inputs_for(step, position, torch.bfloat16) for position in (3, 33))
    with torch.cuda.graph(graph):
        outputs = jitted(*inputs)
    for tensor, value in zip(inputs, later, strict=True):
        tensor.copy_(value)
    graph.replay()
    assert_all_same_bits(outputs, jitted.reference(*later))


def test_names_and_example_inputs():
    config = small_step().config
    caches = ["k_cache_0", "v_cache_0", "k_cache_1", "v_cache_1"]
    assert edge.input_names(config) == ["x", "cos", "sin", "mask", *caches]
    assert edge.output_names(config) == ["logits", "k_new_0", "v_new_0", "k_new_1", "v_new_1"]
    for position, opened in ((None, [1, 1, 1, 1]), (1, [1, 0, 0, 1]), (0, [0, 0, 0, 1])):
        assert edge.example_inputs(config, 3, position)[3].exp().tolist() == [[[opened]]]
    with pytest.raises(ValueError, match="position 4 is past the cache's 3 slots"):
        edge.example_inputs(config, 3, 4)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((8, 1, 6, 4, 8, 8, 8), "multiple of num_key_value_heads"),
        ((8, 1, 4, 0, 8, 8, 8), "num_key_value_heads must be"),
        ((8, 1, 4, 2, 7, 8, 8), "head_dim must be even"),
        ((8, 1, 4, 2, 8, 8, 8, float("nan")), "rms_norm_eps must be"),
    ],
)
def test_a_wrong_config_is_refused(sizes, message):
    with pytest.raises(ValueError, match=message):
        edge.DecodeStepConfig(*sizes)


def test_wrong_inputs_are_named():
    step = small_step().to(DEVICE)
    inputs = inputs_for(step)
    for run in (step, step.jit()):
        with pytest.raises(ValueError, match=r"expected 4 cache tensors.*got 3"):
            run(*inputs[:-1])
        with pytest.raises(
            ValueError, match=r"mask is \[1, 1, 1, 1\], but must be \[1, 1, 1, 41\]"
        ):
            run(*inputs[:3], inputs[3][..., :1], *inputs[4:])
        with pytest.raises(ValueError, match=r"mask is torch\.bool, but must hold floats"):
            run(*inputs[:3], inputs[3] == 0, *inputs[4:])
        for cache in (None, inputs[4].flatten()):
            with pytest.raises(ValueError, match="k_cache_0 must be"):
                run(*inputs[:4], cache, *inputs[5:])
        with pytest.raises(ValueError, match="x is a ndarray"):
            run(inputs[0].float().cpu().numpy(), *inputs[1:])
    with pytest.raises(ValueError, match=r"dtype must be a float.*'bfloat16'"):
        edge.load_pretrained("anywhere", "bfloat16")
    with pytest.raises(ValueError, match=r"v_cache_1 is torch\.float16"):
        step.jit()(*inputs[:-1], inputs[-1].half())


def test_place_picks_the_fastest_unit():
    best = {"talker_step": "npu", "predictor_step_x15": "npu", "code2wav_chunk": "gpu"}
    assert edge.place() == edge.place(edge.PLACEMENT_MS_PER_FRAME) == best
    assert edge.place({"a": {"npu": 2, "cpu": 1.5}}) == {"a": "cpu"}
    assert edge.place({}) == {}
    for times in ({}, {"npu": float("nan"), "cpu": 1.0}):
        with pytest.raises(ValueError, match="vocoder"):
            edge.place({"vocoder": times})


def test_the_example_generates_what_transformers_does(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "decode.py"))
    model, prompt = small_model(), [3, 1, 4]
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)
    model.save_pretrained(tmp_path)
    loaded = edge.load_pretrained(tmp_path, device=DEVICE)
    assert list(example["generate"](loaded, prompt, 8)) == expected[0, 3:].tolist()

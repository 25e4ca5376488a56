"""`make_exact`: the model's own maths, with bits that nothing around a token changes."""

import contextlib
import copy
import pickle

import pytest
import torch
from exact_models import FAMILIES, MODELS, SIZES, four_bit_model, random_model
from helpers import DEVICE, assert_same_bits

import isobit

transformers = pytest.importorskip("transformers")
exact = pytest.importorskip("isobit.transformers")


@pytest.fixture(autouse=True)
def _few_compilations(request):
    """On the CPU, one family runs compiled, and the interpreter runs the others as Hopper would."""
    is_compiled = DEVICE != "cpu" or request.node.name.endswith("no_bit[qwen3_moe]")
    with contextlib.nullcontext() if is_compiled else isobit.interpreting("sm_90a"):
        yield


def tokens(*shape):
    return torch.randint(2, SIZES["vocab_size"], shape).to(DEVICE)


def distance(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()


def exact_and_float32(family, **changes):
    model = random_model(family, **changes).to(DEVICE)
    theirs = copy.deepcopy(model).float()
    theirs.set_attn_implementation("eager")
    return exact.make_exact(model), theirs


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_results_are_the_models_own(family):
    ids = tokens(1, 12)
    ours, theirs = (each(ids, output_hidden_states=True) for each in exact_and_float32(family))
    pairs = zip(
        (ours.logits, *ours.hidden_states), (theirs.logits, *theirs.hidden_states), strict=True
    )
    for actual, expected in pairs:
        # A near tie in a router may go the other way for a token, so the median counts.
        assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.02


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "glm4_moe", "gpt_oss"])
def test_gradients_are_the_models_own(family):
    # With all the experts chosen, no tie can go the other way.
    every = {"llama": {}, "glm4_moe": {"num_experts_per_tok": 8, "topk_group": 2}}
    models = exact_and_float32(family, **every.get(family, {"num_experts_per_tok": 8}))
    ids = tokens(2, 7)
    for each in models:
        each.train()(ids, labels=ids).loss.backward()
    for (name, ours), own in zip(models[0].named_parameters(), models[1].parameters(), strict=True):
        assert distance(ours.grad, own.grad) < 0.08, name


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_batches_padding_packing_and_caches_change_no_bit(name):
    model, ids = exact.make_exact(MODELS[name]().to(DEVICE)), tokens(1, 12)
    alone = model(ids).logits[0]
    assert alone.isfinite().all()

    batch, mask = tokens(3, 16), torch.ones(3, 16, dtype=torch.long, device=DEVICE)
    batch[0, :12], batch[1, 4:], mask[0, 12:], mask[1, :4] = ids, ids, 0, 0
    logits = model(batch, mask).logits
    assert_same_bits(logits[0, :12], alone)
    assert_same_bits(logits[1, 4:], alone)

    positions = torch.tensor([[*range(3), *range(12)]], device=DEVICE)
    packed = model(torch.cat((tokens(1, 3), ids), 1), position_ids=positions)
    assert_same_bits(packed.logits[0, 3:], alone)

    cache = None
    for start, end in ((0, 7), (7, 14), (14, 15), (15, 16)):
        step = model(batch[1:, start:end], mask[1:, :end], past_key_values=cache)
        cache = step.past_key_values
        assert_same_bits(step.logits, logits[1:, start:end])


@torch.no_grad()
def test_sequences_are_split_where_positions_restart():
    (model, theirs), ids = exact_and_float32("qwen3"), tokens(1, 6)
    alone, row = model(ids).logits[0], torch.cat((tokens(1, 3), ids, tokens(1, 2)), 1)
    positions = torch.tensor([[*range(3), *range(6), 0, 0]], device=DEVICE)
    for labels in ([1] * 11, [1] * 9 + [0, 0], [0, 1, 1] + [2] * 6 + [0, 0]):
        mask = torch.tensor([labels, [0] * 11, labels], device=DEVICE)
        for logits in model(row.expand(3, -1), mask, positions).logits[::2]:
            assert_same_bits(logits[3:9], alone)
    bounds = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 3, 9, 10, 11]))
    packed = model(row, position_ids=positions, **bounds)
    assert_same_bits(packed.logits[0, 3:9], alone)

    gap = torch.tensor([[0, 1, 2, 10, 11, 12]], device=DEVICE)
    assert distance(*(each(ids, position_ids=gap).logits for each in (model, theirs))) < 0.02

    cache = model(ids).past_key_values
    for message, arguments in {
        "cu_seq_lens_q needs position_ids": bounds,
        "attention_mask numbers several": {"attention_mask": mask[:1]},
        "a cache of packed sequences": {"past_key_values": packed.past_key_values},
        "restart in a row that continues": {"past_key_values": cache, "position_ids": gap[:, :1]},
    }.items():
        with pytest.raises(ValueError, match=message):
            model(row, **arguments)


@pytest.mark.parametrize("name", ["qwen3", "glm4_moe", "gpt_oss", "qwen3_moe-fp8"])
def test_a_chunk_of_only_padding_extends_the_cache(name):
    model, ids = exact.make_exact(MODELS[name]().to(DEVICE)), tokens(1, 5)
    ids[:, :2] = 0
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    chunked = model.generate(ids, attention_mask=ids.sign(), prefill_chunk_size=2, **options)
    whole = model.generate(ids[:, 2:], **options)
    assert_same_bits(torch.cat(chunked.logits), torch.cat(whole.logits))


def test_a_trainers_forward_pass_equals_its_rollout():
    model, prompt = exact.make_exact(random_model("mixtral").to(DEVICE)), tokens(2, 4)
    options = {"do_sample": True, "output_logits": True, "return_dict_in_generate": True}
    rollout = model.generate(prompt, max_new_tokens=3, **options)
    served = exact.log_probs(torch.stack(rollout.logits, 1), rollout.sequences[:, 4:])

    model = pickle.loads(pickle.dumps(model)).train()
    model.gradient_checkpointing_enable()
    result = model(rollout.sequences, output_router_logits=True)
    trained = exact.log_probs(result.logits[:, 3:-1], rollout.sequences[:, 4:])
    assert_same_bits(trained.detach(), served)
    (trained.sum() + result.aux_loss).backward()
    assert all(weight.grad.any() for weight in model.parameters())


def test_gradients_pass_through_fp8_weights():
    model, ids = MODELS["qwen3_moe-fp8"]().to(DEVICE), tokens(1, 9)
    plain, codes = random_model("qwen3_moe").to(DEVICE), model.state_dict()
    for name, weight in plain.state_dict().items():
        scale = codes.get(f"{name}_scale_inv", torch.ones(1, 1, device=DEVICE))
        blocks = scale.repeat_interleave(128, -1).repeat_interleave(128, -2)
        weight.copy_(
            codes[name].float() * blocks if codes[name].element_size() == 1 else codes[name]
        )
    for each in (model, plain):
        exact.make_exact(each)(ids, labels=ids).loss.backward()
    ours, expected = (each.model.embed_tokens.weight.grad for each in (model, plain))
    assert distance(ours, expected.float()) < 0.35


def test_packed_experts_have_the_bits_and_the_gradients_of_their_values(tmp_path):
    model, plain = four_bit_model("mxfp4", tmp_path).to(DEVICE), random_model("gpt_oss").to(DEVICE)
    for ours, other in zip(model.model.layers, plain.model.layers, strict=True):
        for name, form in ours.mlp.experts._isobit_forms.items():
            packed = isobit.Packed(getattr(ours.mlp.experts, name), form)
            getattr(other.mlp.experts, name).data = isobit.unpack(packed).mT
    ids = tokens(1, 6)
    results = [exact.make_exact(each)(ids, labels=ids) for each in (model, plain)]
    assert_same_bits(*(each.logits.detach() for each in results))
    sum(each.loss for each in results).backward()
    ours, expected = (each.model.embed_tokens.weight.grad for each in (model, plain))
    assert distance(ours, expected.float()) < 0.01


ROTATED = {"transform_config": {"config_groups": {"v": {"apply": [{"location": "input"}]}}}}


@pytest.mark.parametrize(
    ("model_type", "changes", "part"),
    [
        ("deepseek_v3", {}, "latent attention"),
        ("qwen3_next", {}, "linear attention"),
        ("gemma", {}, "model_type 'gemma'"),
        ("llama", {"hidden_act": "gelu"}, "activation 'gelu'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"quantization_config": ROTATED}, "transform_config acts on input"),
        ("llama", {"head_dim": 32}, "heads of 32"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
    ],
)
def test_a_part_that_is_not_exact_is_refused_by_name(model_type, changes, part):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | changes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=part):
        exact.make_exact(model)
    assert "forward" not in vars(model.model)


class Tripled(torch.nn.Linear):
    def forward(self, x):
        return 3 * super().forward(x)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("model.layers.0.mlp.act_fn", torch.nn.ReLU),
        ("model.layers.1.mlp.down_proj", Tripled),
        ("model.norm", torch.nn.LayerNorm),
        ("lm_head", Tripled),
    ],
)
def test_a_replaced_module_is_refused_by_name(name, kind):
    model = random_model("qwen3")
    model.get_submodule(name).__class__ = kind
    with pytest.raises(ValueError, match=f"{name.removeprefix('model.')}, a {kind.__name__} whose"):
        exact.make_exact(model)


def test_wrong_inputs_are_named():
    model, ids = exact.make_exact(random_model("qwen3").to(DEVICE)), tokens(1, 3)
    with pytest.raises(ValueError, match=r"input_ids is \[3\], but must be \[batch, length\]"):
        model(ids[0])
    for additive in ([-1e9, 0, 0], [0.0, 0, 0]):
        with pytest.raises(ValueError, match="as an additive mask does"):
            model(ids, torch.tensor([additive]))
    model.train().gradient_checkpointing_enable()
    with pytest.raises(ValueError, match=r"gradient checkpointing.*eval\(\)"):
        model.generate(ids, max_new_tokens=2)
    model.model.layers[0].mlp.forward = lambda x: x
    with pytest.raises(ValueError, match=r"layers\.0\.mlp, a Qwen3MLP whose forward is from"):
        model(ids)


def test_what_comes_later_is_refused_too():
    model, ids = exact.make_exact(random_model("gpt_oss").to(DEVICE)), tokens(1, 9)
    with pytest.raises(ValueError, match=r"attention_mask is \[1, 1, 9, 9\], but must be \[1, 9\]"):
        model(ids, torch.ones(1, 1, 9, 9))
    with pytest.raises(ValueError, match="output_attentions is not exact"):
        model(ids, output_attentions=True)
    mask = torch.tensor([[1] * 6 + [0] * 3 + [1]], device=DEVICE)
    cache = model(ids, mask[:, :9]).past_key_values
    with pytest.raises(ValueError, match="dropped tokens of a window"):
        model(ids[:, :1], mask, past_key_values=cache)
    model.model.layers[1].self_attn.o_proj.lora_A = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"layers.1.self_attn.o_proj.lora_A.weight belongs"):
        model(ids)
    with pytest.raises(ValueError, match=r"dtype is torch\.float32"):
        exact.make_exact(random_model("llama").float())

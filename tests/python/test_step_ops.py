"""RoPE by position, the cache write, log-probabilities and sampling."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    DEVICE,
    assert_all_same_bits,
    assert_rounded,
    assert_same_bits,
    randn,
    random_bytes,
    run_command,
    tensor,
)
from torch.fx.experimental.proxy_tensor import make_fx

import isobit
from isobit import ops
from isobit.exact._parts import likeliest

YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
ROPES = {
    "default": {"rope_type": "default", "rope_theta": 1e6},
    "linear": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0},
    "llama3": {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, **LLAMA3},
    "yarn": {**YARN, "rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 0.5},
    "gpt-oss": {**YARN, "rope_theta": 15e4, "truncate": False, "beta_fast": 32.0},
    "partial": {**YARN, "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}
MASK = 2**64 - 1


def test_the_norm_in_place_has_the_bits_of_the_other():
    (x, residual), weight = randn(2, 3, 100), randn(100)
    expected = ops.add_rms_norm(x, residual, weight, 1e-5)
    ops.add_rms_norm_in_place(x, residual, weight, 1e-5)
    assert_all_same_bits((x, residual), expected)


@pytest.mark.parametrize("name", ROPES)
def test_the_turns_are_the_frequencies_of_transformers(name):
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    config = LlamaConfig(
        head_dim=64, rope_parameters=dict(ROPES[name]), max_position_embeddings=2**17
    )
    theirs = LlamaRotaryEmbedding(config)
    turns, magnitude = ops.rope_turns(64, config.rope_parameters)
    radians = torch.tensor(turns, dtype=torch.float64) * math.tau / 2.0**64
    torch.testing.assert_close(radians, theirs.inv_freq.double(), rtol=3e-6, atol=0)
    assert magnitude == pytest.approx(theirs.attention_scaling, rel=1e-12)


@pytest.mark.parametrize(("pairs", "is_normed"), [(8, False), (3, True)])
def test_rope_matches_its_formula_at_any_position(pairs, is_normed):
    fused, positions = randn(5, 8, 16, dtype=torch.float32), tensor([0, 1, 4097, 2**20 + 3, -5])
    turns, _ = ops.rope_turns(2 * pairs, ROPES["default"])
    weights = randn(2, 16, dtype=torch.float32) if is_normed else (None, None)
    angles = positions[:, None, None] * 1e6 ** -(tensor(range(pairs), torch.float64) / pairs)

    def formula(x, weight):
        x = F.rms_norm(x.double(), [16], weight.double(), 0.25) if is_normed else x.double()
        turned = (
            torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * 1.25 * (1j * angles).exp()
        )
        return torch.cat((turned.real, turned.imag, x[..., 2 * pairs :]), -1)

    q, k, v = fused.split([4, 2, 2], 1)
    expected, kept = (formula(q, weights[0]), formula(k, weights[1])), v.clone()
    norms = {"q_weight": weights[0], "k_weight": weights[1], "eps": 0.25}
    ops.rope_in_place(positions, q, k, tensor(turns), 1.25, **norms)
    for actual, exact in zip((q, k), expected, strict=True):
        assert_rounded(actual, exact, torch.float32, slack=1e-6)
    assert_same_bits(v, kept)


def test_the_cache_write_copies_bytes_to_their_slots():
    k, v = random_bytes(2, 6, 2, 8, dtype=torch.bfloat16)
    storage = random_bytes(3, 2, 4, 16, dtype=torch.bfloat16)  # vLLM's [pages, KV, size, 2D]
    expected = storage.clone()
    ops.write_cache(k, v, *storage.transpose(1, 2).split(8, -1), tensor([11, -1, 0, 12, 6, 0]))
    for row, slot in ((0, 11), (4, 6), (5, 0)):
        expected[slot // 4, :, slot % 4] = torch.cat((k[row], v[row]), -1)
    assert_same_bits(storage, expected)


def test_log_probs_match_their_formula():
    logits = randn(3, 1000, scale=5)
    logits[1, 500:] = -math.inf
    every = ops.log_probs(logits)
    assert_rounded(every, logits.double().log_softmax(1), torch.float32, slack=1e-6)
    tokens = tensor([[0, 999], [7, 600], [-1, 1000]])
    chosen = ops.log_probs(logits, tokens)
    assert_same_bits(chosen[:2], every[:2].gather(1, tokens[:2]))
    assert chosen[2].tolist() == [-math.inf] * 2


def split_mix(z):
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK
    return z ^ z >> 31


def distribution(logits, temperature, top_k, top_p, min_p):
    odds = ((logits.double() - logits.max().double()) / temperature).exp()
    odds[(odds < min_p) | (logits < logits.topk(top_k or len(logits)).values[-1])] = 0
    if top_p < 1:
        ordered = odds.sort(descending=True).values
        odds[odds < ordered[(ordered.cumsum(0) < top_p * odds.sum()).sum()]] = 0
    return odds / odds.sum()


def settings_for(rows):
    def pick(*values):
        return tensor(values)[torch.randint(len(values), (rows,))]

    seeds = torch.randint(-(2**63), 2**63 - 1, (rows,)).to(DEVICE)
    filters = {
        "top_k": pick(0, 1, 20, 700),
        "top_p": pick(1, 0.95, 0.3, 0),
        "min_p": pick(0, 0, 0.1),
    }
    return [seeds, pick(0, 1, 70_000), pick(1, 0.5, 3)], filters


def test_sampling_matches_its_formula_whatever_the_batch():
    logits, (rest, filters) = randn(40, 17_000, scale=3), settings_for(40)
    logits[::2] -= 30
    logits[:, 5::7] = -math.inf
    tokens = ops.sample(logits, *rest, **filters)
    for t, token in enumerate(tokens.tolist()):
        seed, position, *settings = (each[t].item() for each in (*rest, *filters.values()))
        point = (
            split_mix(split_mix(seed & MASK) + (position + 1) * 0x9E3779B97F4A7C15 & MASK) / 2**64
        )
        chances = distribution(logits[t].cpu(), *settings)
        assert chances[token] > 0
        assert chances[:token].sum() - 1e-6 < point < chances[: token + 1].sum() + 1e-6
    tied = logits.clone()
    tied[torch.arange(40), torch.arange(40) * 435] = tied[:, -1] = 50
    greedy = ops.sample(tied, *rest[:2], rest[2] * 0)
    assert greedy.tolist() == list(range(0, 40 * 435, 435))
    assert_same_bits(likeliest(tied), greedy)
    with isobit.interpreting():  # In f32 the bisections are twice as long.
        few = {name: each[:8].cpu() for name, each in filters.items()}
        again = ops.sample(logits[:8].float().cpu(), *(each[:8].cpu() for each in rest), **few)
        assert_same_bits(again, tokens[:8])
    order = torch.randperm(40)[:33]
    some = {name: each[order] for name, each in filters.items()}
    assert_same_bits(
        ops.sample(logits[order], *(each[order] for each in rest), **some), tokens[order]
    )


def test_the_filters_keep_what_a_sort_would_however_few_runs_they_read():
    spreads = tensor([0, 0.01, 1, 3, 10, 100]).repeat(8)
    logits, (rest, filters) = (randn(48, 5000) * spreads[:, None]).bfloat16(), settings_for(48)
    kernel = isobit.load("sample_cutoff").with_options(short=True)
    kept = logits >= kernel(logits, rest[2], *filters.values())[:, None]
    for t, row in enumerate(logits.cpu()):
        temperature, *settings = (each[t].item() for each in (rest[2], *filters.values()))
        is_likely = (row.float() - row.max()) / temperature > -25
        wanted = distribution(row, temperature, *settings) > 0
        assert torch.equal(kept[t].cpu()[is_likely], wanted[is_likely]), (t, settings)


def test_sampling_gives_each_token_its_share_and_survives_odd_rows():
    count, chances = 4000, tensor([0.5, 0.3, 0.0, 0.15, 0.05])
    ramp, ones = torch.arange(count, device=DEVICE), torch.ones(count, device=DEVICE)
    for seeds, positions in ((ramp, ramp * 0), (ramp * 0, ramp)):
        tokens = ops.sample(chances.log().repeat(count, 1), seeds, positions, ones)
        torch.testing.assert_close(tokens.bincount() / count, chances, atol=0.025, rtol=0)
    nan, inf = math.nan, math.inf
    odd = tensor(
        [[0, 3, 3, nan, 1], [nan, -inf, 2, nan, -inf], [0, 9, 0, inf, 0], [nan] * 5] * 1000
    )
    tokens = ops.sample(odd, ramp, ramp, tensor([0, 1, 1, 1.0] * 1000)).view(-1, 4)
    assert [each.unique().tolist() for each in tokens.T] == [[1], [2], [3], [0, 1, 2, 3, 4]]


def test_the_operations_are_traced_and_interpreted():
    def step(x, cache, index, turns, one):
        x, cache = x.clone(), cache.clone()
        ops.add_rms_norm_in_place(x[:, 0], x[:, 1], x[0, 2].clone())
        ops.rope_in_place(index, x[:, :2], x[:, 2:], turns)
        ops.write_cache(x[:, :1], x[:, 2:], cache[0], cache[1], index)
        drawn = ops.sample(x[:, 1], index, index, one, min_p=one / 2)
        return cache, ops.log_probs(x[:, 0], index[:, None]), drawn

    def inputs():
        return (
            randn(2, 3, 8),
            randn(2, 2, 4, 1, 8),
            tensor([5, 2]),
            tensor([2**60]),
            tensor([1.0] * 2),
        )

    traced, fresh = make_fx(step, tracing_mode="fake")(*inputs()), inputs()
    before = isobit.stats()["launches"]
    with isobit.interpreting():
        expected = step(*(each.cpu() for each in fresh))
    assert isobit.stats()["launches"] == before
    assert_all_same_bits(traced(*fresh), expected)


def test_interpreted_products_round_as_on_the_target():
    x, w = torch.randn(2, 64, 512).half()
    with isobit.interpreting("sm_80"):
        y = ops.linear(x, w)
    assert_same_bits(y, isobit.load("gemm").reference(x, w, target="sm_80"))
    assert not torch.equal(y, isobit.load("gemm").reference(x, w))


def test_mistakes_are_named():
    q, index, turns, cache = randn(2, 4, 8), tensor([0, 1]), tensor([1] * 4), randn(3, 4, 4, 8)
    for message, call in {
        r"residual shape mismatch.*H = 8": lambda: ops.add_rms_norm_in_place(
            q[0], q[1, :, :4], q[0, 0]
        ),
        "eps must be a number": lambda: ops.add_rms_norm_in_place(q[0], q[1], cache[0, 0, 0], -1),
        r"q shape mismatch.*\[T, N, D\]": lambda: ops.rope_in_place(index, q[0], q, turns),
        "from 1 to 4 values": lambda: ops.rope_in_place(index, q, q.clone(), turns.repeat(2)),
        "go together": lambda: ops.rope_in_place(index, q, q.clone(), turns, q_weight=q[0, 0]),
        "dtype mismatch: v_cache": lambda: ops.write_cache(q, q, cache, cache.float(), index),
        "a row must have from 1": lambda: ops.log_probs(q[0, :, :0]),
        "dtype mismatch: seeds": lambda: ops.sample(q[:, 0], index.int(), index, index.float()),
        r"temperature is float, but must be a tensor of \[T\] in f32": lambda: ops.sample(
            q[:, 0], index, index, 0.8
        ),
        r"turns is list, but must be a tensor of \[R\] in i64": lambda: ops.rope_in_place(
            index, q, q.clone(), [1]
        ),
        "a page must hold a key": lambda: ops.write_cache(q, q, q[None, :0], q[None, :0], index),
        "rope_type is 'dynamic'": lambda: ops.rope_turns(64, {"rope_type": "dynamic"}),
        "mrope_section is set": lambda: ops.rope_turns(64, {"mrope_section": [1]}),
        "rope_theta must be a positive": lambda: ops.rope_turns(64, {"rope_theta": math.nan}),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("name", "options", "sizes"),
    [
        ("add_rms_norm_in_place", "", "H=2048"),
        ("rope_in_place", "q_weight = true, k_weight = true", "N=32 KV=4 D=128 P=64"),
        ("write_cache", "", "KV=4 D=128 S=16"),
        ("log_probs", "tokens = true", "V=151936"),
        ("sample", "cutoff = true", "V=151936"),
        ("sample_cutoff", "short = true, top_k = 0", "V=151936"),
    ],
)
def test_a_kernel_compiles_for_hopper(name, options, sizes, tmp_path):
    (tmp_path / "k.kern").write_text(f"import {name} kernel k = {name}({options})")
    settings = [f"--set={each}" for each in ("F=bf16", *sizes.split())]
    done = run_command("compile", tmp_path / "k.kern", *settings, "--target=sm_90a", "--emit=ptx")
    assert ".target sm_90a" in done.stdout, done.stderr

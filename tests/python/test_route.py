import enum

import pytest
import torch
from helpers import DEVICE, assert_same_bits, launches, randn, run_command

from isobit import ops

SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: logits.exp().log1p().sqrt(),
    "sparsemixer": lambda logits: logits,
}


def sparsemixer(logits, ids, jitter):
    left, weights = logits.clone(), []
    for chosen in ids.split(1, -1):
        best = logits.gather(-1, chosen)
        far = (best - logits) / logits.abs().clamp(min=best) > 2 * jitter
        weights.append(left.masked_fill(far, -torch.inf).softmax(-1).gather(-1, chosen))
        left.scatter_(-1, chosen, -torch.inf)
    return torch.cat(weights, -1)


def formula(logits, top_k, scoring="softmax", renormalize=True, bias=None, **rest):
    groups, top_groups = rest.get("groups", 1), rest.get("top_groups", 1)
    logits = logits.double() * rest.get("logit_scale", 1.0)
    if cap := rest.get("logit_softcap"):
        logits = cap * (logits / cap).tanh()
    scores = SCORES[scoring](logits)
    choice = logits if rest.get("bias_on_logits") else scores
    choice = (choice if bias is None else choice + bias.double()).unflatten(-1, (groups, -1))
    best = 2 if bias is not None or rest.get("group_pairs") else 1
    ranked = choice.topk(best).values.sum(-1).argsort(descending=True, stable=True)
    excluded = ranked.argsort()[..., None] >= top_groups
    choice = choice.masked_fill(excluded, -torch.inf).flatten(-2)
    ids = choice.argsort(descending=True, stable=True)[..., :top_k]
    weights = scores.gather(-1, ids)
    if scoring == "sparsemixer":
        weights = sparsemixer(logits, ids, rest["jitter"])
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)
    shared = (*ids.shape[:-1], rest.get("shared_experts", 0))
    shared_ids = logits.shape[-1] + ids.new_ones(shared).cumsum(-1) - 1
    shared_weights = weights.new_full(shared, rest.get("shared_weight", 1.0))
    weights = torch.cat([weights * rest.get("scale", 1.0), shared_weights], -1)
    return weights, torch.cat([ids, shared_ids], -1)


def assert_matches_formula(logits, top_k, **options):
    with launches(1):
        weights, ids = ops.route(logits, top_k, **options)
    expected_weights, expected_ids = formula(logits, top_k, **options)
    assert_same_bits(ids, expected_ids.int())
    torch.testing.assert_close(weights, expected_weights.float())


ROUTINGS = {
    "mixtral": (8, 2, {}),
    "qwen3-next": (512, 10, {}),
    "olmoe": (64, 8, {"renormalize": False}),
    "llama-4": (16, 1, {"scoring": "sigmoid", "renormalize": False}),
    "kimi-k2": (384, 8, {"scoring": "sigmoid", "bias": torch.bfloat16, "scale": 2.827}),
    "deepseek-v2": (160, 6, {"renormalize": False, "groups": 8, "top_groups": 3, "scale": 16.0}),
    "deepseek-v3": (
        256,
        8,
        {"scoring": "sigmoid", "bias": torch.float32, "groups": 8, "top_groups": 4, "scale": 2.5},
    ),
    "deepseek-v4": (256, 6, {"scoring": "sqrtsoftplus", "bias": torch.float32, "scale": 1.5}),
    "laguna": (64, 4, {"scoring": "sigmoid", "bias": torch.float32, "logit_softcap": 2.0}),
    "muse-spark": (64, 4, {"logit_scale": 0.25}),
    "kolibri": (64, 4, {"scoring": "sigmoid", "bias": torch.float32, "bias_on_logits": True}),
    "mistral-4": (64, 4, {"groups": 8, "top_groups": 2, "group_pairs": True}),
    "phi-moe": (16, 2, {"scoring": "sparsemixer", "renormalize": False, "jitter": 0.2}),
    "shared slots": (64, 4, {"scale": 2.5, "shared_experts": 2, "shared_weight": 0.4}),
}


@pytest.mark.parametrize("model", ROUTINGS)
def test_matches_the_formula_with_ties_to_the_lower_id(model):
    experts, top_k, options = ROUTINGS[model]
    logits = randn(9, experts)
    logits[0] = 0
    logits[1] = logits[1].round()
    if "bias" in options:
        options = options | {"bias": randn(experts, dtype=options["bias"], scale=0.1) - 1}
    assert_matches_formula(logits, top_k, **options)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_logits_whose_scores_round_alike_keep_their_order(scoring):
    rows = [[17, 18, 19, 30], [-torch.inf, 0, -110, -torch.inf], [-120, -110, -130, -140]]
    weights, ids = ops.route(torch.tensor(rows, device=DEVICE), 2, scoring=scoring)
    assert ids.tolist() == [[3, 2], [1, 2], [1, 0]]
    assert weights.isfinite().all()


def test_sqrtsoftplus_keeps_its_precision_far_from_zero():
    logits = torch.linspace(-80, 80, 641, device=DEVICE)[:, None]
    weights, _ = ops.route(logits, 1, scoring="sqrtsoftplus", renormalize=False)
    exact = SCORES["sqrtsoftplus"](logits.double()).float()
    torch.testing.assert_close(weights, exact, rtol=4e-7, atol=0)


def test_every_option_compiles_for_hopper(tmp_path):
    variants = {
        "scores": "score = sqrtsoftplus, logit_scale = 0.5, logit_softcap = 30, shared_experts = 1",
        "groups": "bias_on_logits = true, group_pairs = true",
        "sparse": "sparsemixer = true",
    }
    declared = (f"kernel {name} = route({options})" for name, options in variants.items())
    (path := tmp_path / "routers.kern").write_text("\n".join(["import route", *declared]))
    for name in variants:
        sizes = "BIASED=0 G=1 TOP_G=1" if name == "sparse" else "BIASED=1 G=4 TOP_G=2"
        sizes += " F=bf16 B=f32 T=4 E=32 K=2 SIGMOID=1 RENORMALIZE=0"
        settings = [f"--set={each}" for each in sizes.split()]
        done = run_command("compile", f"{path}:{name}", *settings, "--target=sm_90a", "--emit=ptx")
        assert done.returncode == 0, done.stderr
        assert ".entry" in done.stdout


def test_the_scoring_may_be_an_enum():
    logits, scoring = randn(3, 8), enum.Enum("Scoring", {"SIGMOID": "sigmoid"}).SIGMOID
    expected = ops.route(logits, 2, scoring="sigmoid")
    assert_same_bits(ops.route(logits, 2, scoring=scoring)[0], expected[0])


def test_leading_axes_that_do_not_merge():
    assert_matches_formula(randn(3, 4, 8, dtype=torch.float32)[:, :2], 2)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_nan_logits_give_ids_in_range(scoring):
    logits = randn(3, 16)
    logits[0], logits[1, 3], logits[2] = torch.nan, torch.nan, -torch.inf
    _, ids = ops.route(logits, 4, scoring=scoring, groups=4, top_groups=2)
    assert torch.isin(ids, torch.arange(16, device=DEVICE)).all()


def test_no_tokens_launch_nothing():
    with launches(0):
        assert [each.shape for each in ops.route(randn(0, 8), 2)] == [(0, 2), (0, 2)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("top_k", {"top_k": 9}),
        ("top_k", {"top_k": 1.5}),
        ("top_k", {"top_k": 3, "groups": 4}),
        ("groups", {"groups": 3}),
        ("top_groups", {"groups": 2, "top_groups": 3}),
        ("scoring", {"scoring": "tanh"}),
        ("scale", {"scale": 1e39}),
        ("shared_experts", {"shared_experts": -1}),
        ("shared_experts", {"shared_experts": 0.5}),
        ("score", {"score": "sigmoid"}),
        ("bias", {"bias": randn(4)}),
        ("logits", {"logits": randn(2, 8).int()}),
    ],
)
def test_a_wrong_argument_is_named(name, options):
    with pytest.raises(ValueError, match=f"route: (dtype mismatch: )?{name} "):
        ops.route(**{"logits": randn(2, 8), "top_k": 2} | options)


def test_a_whole_float_is_a_count_on_a_first_call_as_on_a_later_one():
    logits = randn(11, 8)
    assert_same_bits(ops.route(logits, 2.0, groups=1.0)[1], ops.route(logits, 2)[1])
    with pytest.raises(ValueError, match="top_k must be an integer"):
        ops.route(logits, 2.5)

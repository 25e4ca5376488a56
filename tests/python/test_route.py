import enum

import pytest
import torch
from helpers import DEVICE, assert_same_bits, launches, randn

from isobit import ops


def formula(logits, top_k, scoring="softmax", renormalize=True, bias=None, **rest):
    groups, top_groups = rest.get("groups", 1), rest.get("top_groups", 1)
    scores = logits.double().softmax(-1) if scoring == "softmax" else logits.double().sigmoid()
    choice = (scores if bias is None else scores + bias.double()).unflatten(-1, (groups, -1))
    ranked = (
        choice.topk(1 if bias is None else 2).values.sum(-1).argsort(descending=True, stable=True)
    )
    excluded = ranked.argsort()[..., None] >= top_groups
    choice = choice.masked_fill(excluded, -torch.inf).flatten(-2)
    ids = choice.argsort(descending=True, stable=True)[..., :top_k]
    weights = scores.gather(-1, ids)
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)
    return weights * rest.get("scale", 1.0), ids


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

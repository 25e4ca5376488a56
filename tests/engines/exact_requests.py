"""The requests that each exact engine serves, and the checks of their records."""

import json
import sys
from pathlib import Path

import torch

import isobit
from isobit.exact import records
from isobit.exact._replay import replay
from isobit.transformers import log_probs

sys.path.append(str(Path(__file__).parents[1] / "python"))
from exact_models import scores_of

SHARED = list(range(40, 58))
PROMPTS = [[*SHARED, 7, 3], [9], [*SHARED, 99, 12, 4, 4, 61, 30, 8, 8, 2, 71, 15, 5]]
FILTERS = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.01}
SETTINGS = [FILTERS, {"temperature": 0}, {"temperature": 1.5}]
NEW = 4


def save_packable(model, folder):
    for weight in model.parameters():
        weight.data[weight == 0] = 0.01  # Scattered zeros would keep it plain.
    model.save_pretrained(folder)


def assert_replays(served, folder):
    assert all(len(each["logprobs"]) == NEW for each in served)
    (folder / "r").write_text("\n".join(map(json.dumps, served)))
    assert replay(str(folder), records.read(folder / "r"), "sm_90a", "") == 0


def assert_scored_by(model, served):
    for record in served:
        scores = record["prompt_logprobs"][1:] + record["logprobs"]
        assert scores == scores_of(model, record["prompt_token_ids"] + record["token_ids"])


@torch.no_grad()
def assert_drawn(model, index, record):
    """Each token is the one that isobit draws from the logits, at its own position."""
    tokens = torch.tensor(PROMPTS[index] + record["token_ids"])
    logits = model(tokens[None]).logits[0, -NEW - 1 : -1]
    values = {key: torch.tensor([value] * NEW) for key, value in SETTINGS[index].items()}
    values["temperature"] = values["temperature"].float()
    positions = torch.arange(len(tokens))[-NEW:]
    drawn = isobit.ops.sample(logits, torch.full([NEW], index), positions, **values)
    assert drawn.tolist() == record["token_ids"]
    assert log_probs(logits, drawn).tolist() == record["logprobs"]

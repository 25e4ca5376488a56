"""Every family of the installed transformers, against its description and through the adapter."""

import inspect
import json
import os
import re
from pathlib import Path

import pytest
import torch
from helpers import DEVICE, run_command, run_python

import isobit
from isobit import _core

transformers = pytest.importorskip("transformers")
pytest.importorskip("isobit.transformers")

from moe_models import (  # noqa: E402
    classes_in,
    config_classes,
    moe_modules,
    tiny_config,
    with_random_values,
)

FAMILIES = json.loads(_core.model_table("families"))["families"]
NOT_RUN = {kind for family in FAMILIES if "refused" in family for kind in family["types"]}
TOKENS = 4
VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))


def build(module_class, config):
    """In the last layer, for a class that asks."""
    wanted = inspect.signature(module_class.__init__).parameters
    layer = {"layer_idx": config.num_hidden_layers - 1, "intermediate_size": 16}
    extras = {key: value for key, value in layer.items() if key in wanted}
    return with_random_values(module_class(config, **extras))


def config_for(module_class, family):
    """That of the decoder that the class is for."""

    def is_its(config_class):
        name = config_class.__name__
        return "Vision" not in name and ("Talker" in name) == ("Talker" in module_class.__name__)

    config = tiny_config(next(filter(is_its, config_classes(family))))
    config._experts_implementation = "eager"
    return config


def hooked_experts(family):
    for experts_class in classes_in(moe_modules()[family], "(Experts|NaiveMoe)$"):
        if hasattr(experts_class, "_apply_gate") and hasattr(experts_class.forward, "__wrapped__"):
            yield build(experts_class, config_for(experts_class, family)).to(DEVICE)


def layers_of(config):
    return _core.model_layers(json.dumps(config.to_dict(), default=str))


def inputs_for(experts):
    """Large enough to meet any limit."""
    layer = layers_of(experts.config)[0]
    x = 12 * torch.randn(TOKENS, layer.channels, device=DEVICE)
    weights, ids = torch.rand(TOKENS, layer.experts, device=DEVICE).topk(layer.top_k)
    return x, ids, weights


@pytest.mark.parametrize("family", moe_modules())
@torch.no_grad()
def test_each_class_of_experts_agrees_with_its_own_code_or_is_reported(family):
    run = set()
    for experts in hooked_experts(family):
        inputs = inputs_for(experts)
        eager = experts(*inputs)
        experts.config._experts_implementation = "isobit"
        before = isobit.stats()["launches"]
        ours = experts(*inputs)
        assert isobit.stats()["launches"] > before
        assert (ours - eager).norm() < 1e-5 * eager.norm()
        run.add(type(experts))
    for other in {*classes_in(moe_modules()[family], "(Experts|NaiveMoe)$")} - run:
        shell = other.__new__(other)
        torch.nn.Module.__init__(shell)
        assert list(isobit.transformers._without_hooks(shell)) == [other.__name__]


def routed_by_description(layer, logits, bias):
    router = layer.router
    assert logits.shape[-1] == router.choices
    assert (bias is not None) == router.has_bias
    # One kernel serves every scale.
    weights, ids = isobit.ops.route(
        logits.float(),
        layer.top_k,
        scoring=router.scoring,
        renormalize=router.renormalize,
        bias=bias,
        groups=router.groups,
        top_groups=router.top_groups,
        **router.more,
    )
    return weights * router.scale, ids.long()


def dense(weights, ids, experts):
    return torch.zeros(len(ids), experts + 8).scatter_add(1, ids.cpu(), weights.float().cpu())


@pytest.mark.skipif(VERSION < (5, 17), reason="older routers differ, and don't return their logits")
@pytest.mark.parametrize("family", moe_modules())
@torch.no_grad()
def test_the_description_has_the_sizes_and_the_router_of_the_model(family):
    blocks = classes_in(moe_modules()[family], r"(?i)(?<!naive)(moe|moeblock|moelayer|ossmlp)$")
    for config_class in config_classes(family):
        if config_class.model_type in NOT_RUN:
            with pytest.raises(ValueError, match="doesn't run the experts"):
                layers_of(config_class())
            return
    for block_class in blocks:
        if "Vision" not in block_class.__name__:
            config = config_for(block_class, family)
            assert_block_is_described(build(block_class, config), layers_of(config))


def test_each_family_is_in_the_table():
    known = {kind for family in FAMILIES for kind in family["types"]}
    kinds = {each.model_type for family in moe_modules() for each in config_classes(family)}
    assert {kind.removesuffix("_text") for kind in kinds} - {""} <= known


def assert_block_is_described(block, layers):
    layer = layers[-1] if layers[0].width == layers[-1].width else layers[0]
    names = dict(block.named_parameters()) | dict(block.named_buffers())
    shared = [each for name, each in names.items() if re.search(r"shared.*down_proj", name)]
    if shared:
        assert shared[0].numel() == layer.shared.width * layer.hidden
        assert layer.shared.is_scaled == ("shared_expert_gate.weight" in names)
    if "experts.down_proj" not in names:
        return
    assert names["experts.down_proj"].numel() == layer.experts * layer.width * layer.channels
    router = getattr(block, "gate", None) or getattr(block, "router", None)
    if layer.router is None or router is None or not hasattr(block.experts, "is_transposed"):
        return
    seen = {}
    router.register_forward_hook(lambda _, __, result: seen.update(result=result))
    block.experts.register_forward_pre_hook(lambda _, given: seen.update(given=given))
    block(torch.randn(1, TOKENS, layer.hidden))
    results = seen["result"] if isinstance(seen["result"], tuple) else [seen["result"]]
    logits = next(each for each in results if each.shape[-1] == layer.router.choices)
    pattern = "correction_bias|expert_bias|balancing_biases"
    bias = next((each.flatten() for name, each in names.items() if re.search(pattern, name)), None)
    weights, ids = routed_by_description(layer, logits.view(TOKENS, -1), bias)
    _, their_ids, their_weights = seen["given"]
    # Some blocks scale the experts' sum, and not the weights.
    theirs = dense(their_weights * getattr(block, "routed_scaling_factor", 1), their_ids, 8)
    ours = dense(weights * (ids < layer.experts), ids, 8)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


RUN_SAVED = """
import sys, torch, isobit.transformers
for experts, inputs in torch.load(sys.argv[1], weights_only=False):
    experts.config._experts_implementation = "isobit"
    with torch.no_grad():
        experts(*inputs)
print(isobit.stats()["compiles"], isobit.stats()["launches"])
"""


def test_the_kernels_that_are_planned_are_those_that_are_called(tmp_path):
    saved, models = [], []
    for family in moe_modules():
        for experts in hooked_experts(family):
            saved.append((experts, inputs_for(experts)))
            experts.config.dtype = torch.float32
            experts.config.save_pretrained(tmp_path / str(len(saved)))
            models += ["--model", tmp_path / str(len(saved))]
    torch.save(saved, tmp_path / "saved.pt")
    bundle = tmp_path / "models.bundle"
    done = run_command("bundle", *models, "--set", f"T={TOKENS}", "-o", bundle)
    assert done.returncode == 0, done.stderr
    sealed = {
        "ISOBIT_BUNDLE": bundle,
        "ISOBIT_NO_COMPILE": 1,
        "ISOBIT_CACHE_DIR": tmp_path / "empty",
    }
    environment = os.environ | {key: str(value) for key, value in sealed.items()}
    compiles, launches = run_python(RUN_SAVED, tmp_path / "saved.pt", env=environment).split()
    assert int(compiles) == 0
    assert int(launches) >= len(saved) >= 20


def test_the_manual_lists_each_family():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    rows = page.partition("## Families")[2].partition("\n## ")[0].splitlines()
    cells = [row.split("|")[1:-1] for row in rows if row.startswith("| `")][1:]
    listed = {
        kind: " ".join(rest) for first, *rest in cells for kind in re.findall("`(.+?)`", first)
    }
    table = {kind: family for family in FAMILIES for kind in family["types"]}
    assert listed.keys() == table.keys()
    for kind, family in table.items():
        facts = [family.get("activation", ""), family.get("scoring", "")]
        facts += ["a bias"] * family.get("bias", False) + ["Its own"] * ("own_router" in family)
        assert all(fact.lower() in listed[kind].lower() for fact in facts), kind

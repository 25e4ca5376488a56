"""Checks that an experts module of transformers computes what its model's description says."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from isobit import _core

BLOCK = 128

_SIZES = {"num_experts", "hidden_dim", "hidden_size", "intermediate_dim", "intermediate_size"}
_FLAGS = {"has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated"}
# These act only through the gating, which is tried on numbers.
_GATING = {"act_fn", "alpha", "limit", "limit_after_act", "swiglu_alpha", "swiglu_limit"}
_GATING |= {"gate_softcap", "up_softcap"}
_FP8 = {"activation_scheme", "block_size", "linear"}
_TENSORS = {
    projection + ending
    for projection in ("gate_up_proj", "up_proj", "down_proj")
    for ending in ("", "_bias", "_scale_inv", "_activation_scale")
}
_PLUMBING = {"config", "training", "kernel_layer_name", "parametrizations"}
_KNOWN = _SIZES | _FLAGS | _GATING | _FP8 | _TENSORS | _PLUMBING

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


class Layer(NamedTuple):
    """How to run a module."""

    first: str  # The name of its first weights.
    is_normed: bool
    options: dict[str, Any]  # For `fused_experts`.


def has_hook(module: torch.nn.Module) -> bool:
    """Whether transformers lets another implementation run it."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def _formula(form: _core.ExpertForm, gate: Tensor, up: Tensor) -> Tensor:
    if not form.gated:
        return _FUNCTIONS[form.activation](up)
    if form.gate_softcap and form.up_softcap:
        capped = form.gate_softcap * (gate / form.gate_softcap).tanh()
        return capped * gate.sigmoid() * form.up_softcap * (up / form.up_softcap).tanh()
    limit = form.limit or torch.inf
    up = up.clamp(-limit, limit)
    if form.limit_after_activation:
        return _FUNCTIONS[form.activation](gate).clamp(max=limit) * up
    gate = gate.clamp(max=limit)
    if form.alpha:
        return gate * (form.alpha * gate).sigmoid() * (up + 1)
    return _FUNCTIONS[form.activation](gate) * up


def _computes(experts: Any, form: _core.ExpertForm) -> bool:
    """Tries the module's own gating, on values that reach past any limit."""
    sizes = 2 ** torch.arange(-3, 21, 0.5, dtype=torch.float32, device="cpu")
    gate, up = torch.meshgrid(*[torch.cat((sizes, -sizes))] * 2, indexing="ij")
    if form.gated != getattr(experts, "has_gate", True) or form.weight_on_input:
        return False
    if form.gated and form.interleaved == getattr(experts, "is_concatenated", not form.interleaved):
        return False
    rows = torch.stack((gate, up), -1).flatten(1) if form.interleaved else torch.cat((gate, up), 1)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        actual = experts._apply_gate(rows) if form.gated else experts.act_fn(up.clone())
    expected = _formula(form, gate, up)
    slack = 1e-5 * (expected.abs() + (1 + gate.abs().clamp(max=8)) * (1 + up.abs().clamp(max=8)))
    slack += 1e-6 * up.abs()
    return actual.shape == expected.shape and bool(((actual - expected).abs() <= slack).all())


def _check_names(experts: Any, is_normed: bool) -> None:
    known = _KNOWN | ({"post_expert_norm"} if is_normed else set())
    names = {*dir(experts), *experts._modules} - {*dir(torch.nn.Module)}
    if unknown := sorted(name for name in names - known if not name.startswith("_")):
        raise ValueError(f"it has {', '.join(unknown)}, which isobit doesn't know")
    if any(name.startswith("act_fn.") for name, _ in experts.named_parameters()):
        raise ValueError("its act_fn has weights")
    for name in ("gate_up_proj_bias", "up_proj_bias", "down_proj_bias"):
        if getattr(experts, name, None) is not None and not experts.has_bias:
            raise ValueError(f"it has {name}, but has_bias is false")


def _check_fp8(experts: Any, form: _core.ExpertForm) -> None:
    if not experts.down_proj.dtype.is_floating_point:
        if experts.down_proj_scale_inv.element_size() != 1:
            raise ValueError("its weights have 4 bits, but their scales aren't e8m0")
        return
    if list(experts.block_size or ()) != [BLOCK, BLOCK]:
        raise ValueError(f"it has FP8 scales for blocks of {experts.block_size}")
    if form.gated and experts.intermediate_dim % BLOCK:
        # transformers joins the scales of gate and up, so their blocks aren't those of the rows.
        raise ValueError("its FP8 gate and up weights end in partial blocks")


def layer_of(experts: Any) -> Layer:
    """Raises ValueError, with the cause alone, for a module that may compute anything else."""
    is_normed = bool(getattr(experts, "has_post_expert_norm", False))
    if is_normed and not hasattr(experts, "_apply_post_expert_norm"):
        raise ValueError("it sets has_post_expert_norm, but lacks _apply_post_expert_norm")
    _check_names(experts, is_normed)
    forms = _core.expert_forms(json.dumps(experts.config.to_dict(), default=str))
    form = next((each for each in forms if _computes(experts, each)), None)
    if form is None:
        settings = [f"{key}={getattr(experts, key)}" for key in sorted(_GATING & {*dir(experts)})]
        raise ValueError(
            f"its gating ({', '.join(settings)}) is not the {forms[0].activation} that isobit "
            "reads in its config"
        )
    if hasattr(experts, "down_proj_scale_inv"):
        _check_fp8(experts, form)
    options = {"activation": form.activation, **form.options}
    return Layer("gate_up_proj" if form.gated else "up_proj", is_normed, options)

"""isobit as an experts implementation of Hugging Face transformers. Importing this registers it:

import isobit.transformers
model = AutoModelForCausalLM.from_pretrained(name, experts_implementation="isobit")
"""

from typing import Any

import torch
from transformers.integrations import finegrained_fp8, moe

from isobit import ops, torch_ops
from isobit._frameworks import Tensor

NAME = "isobit"
_BLOCK = 128

# Values of a config's hidden_act that isobit knows by another name.
_ALIASES = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


def _is_fp8(experts: Any) -> bool:
    return hasattr(experts, "down_proj_scale_inv")


def _has_plain_gate(experts: Any) -> bool:
    if _is_fp8(experts):
        return experts.swiglu_alpha is None and experts.swiglu_limit is None
    return type(experts)._apply_gate is moe._default_apply_gate


def _activation(experts: Any) -> str:
    """Refuses a layer that computes something other than `fused_experts` does."""
    config = experts.config
    name = getattr(config, "hidden_act", None) or getattr(config, "hidden_activation", None)
    if name is None and getattr(experts, "act_fn", None) is torch.nn.functional.silu:
        name = "silu"  # LFM2 has it in its code.
    activation = _ALIASES.get(str(name), str(name))
    if not experts.has_gate or not _has_plain_gate(experts):
        lacking = "its own gating"
    elif _is_fp8(experts) and list(experts.block_size or ()) != [_BLOCK, _BLOCK]:
        lacking = f"FP8 scales for blocks of {experts.block_size}"
    elif _is_fp8(experts) and experts.intermediate_dim % _BLOCK:
        # transformers joins the scales of gate and up, so their blocks aren't those of the rows.
        lacking = "FP8 gate and up weights that end in partial blocks"
    elif experts.is_transposed or not experts.is_concatenated:
        lacking = "transposed or interleaved weights"
    elif not hasattr(ops, f"{activation}_and_mul"):
        lacking = f"the activation {name!r}"
    else:
        return activation
    raise ValueError(
        f"{type(experts).__name__} has {lacking}, which experts_implementation={NAME!r} lacks"
    )


def experts_forward(
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    w1, w2, activation = experts.gate_up_proj, experts.down_proj, _activation(experts)
    b1 = experts.gate_up_proj_bias if experts.has_bias else None
    b2 = experts.down_proj_bias if experts.has_bias else None
    s1 = experts.gate_up_proj_scale_inv if _is_fp8(experts) else None
    s2 = experts.down_proj_scale_inv if _is_fp8(experts) else None
    blocks = [_BLOCK, _BLOCK] if _is_fp8(experts) else None
    # Tuning tables have the layer with f32 router weights.
    inputs = (hidden_states, w1, w2, top_k_weights.float(), top_k_index)
    if torch.is_grad_enabled():
        # A backward pass through this is an error. A plain call would cut the gradient in silence.
        return torch_ops.NAMESPACE.fused_experts(
            *inputs, s1, s2, None, b1, b2, activation, False, -1, blocks
        )
    return ops.fused_experts(
        *inputs,
        activation=activation,
        w1_bias=b1,
        w2_bias=b2,
        w1_scale=s1,
        w2_scale=s2,
        block_shape=blocks,
    )


moe.ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
# The first releases of version 5 give no choice for FP8 experts.
if hasattr(finegrained_fp8, "ALL_FP8_EXPERTS_FUNCTIONS"):
    finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, experts_forward)

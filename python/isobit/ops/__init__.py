"""The operations of a serving engine, on tensors of PyTorch, NumPy or CuPy."""

from isobit.ops import _traced  # noqa: F401 (it defines the operations for tracers)
from isobit.ops._activations import GATED, Gated, fused_gate_sigmoid_mul_add, sigmoid_mul
from isobit.ops._attention import attention
from isobit.ops._decode import (
    add_rms_norm,
    decode_attention,
    qk_norm_rope,
    rms_norm,
    rope,
    swiglu_mlp,
)
from isobit.ops._gather import gather_rows, gather_spec_extras, scatter_rows
from isobit.ops._linear import linear
from isobit.ops._moe import fused_experts, fused_experts_workspace
from isobit.ops._pad import pad, pad_stride
from isobit.ops._route import route
from isobit.ops._step import add_rms_norm_in_place, log_probs, rope_in_place, sample, write_cache
from isobit.ops._turns import rope_turns

__all__ = [
    "add_rms_norm",
    "add_rms_norm_in_place",
    "attention",
    "decode_attention",
    "fused_experts",
    "fused_experts_workspace",
    "fused_gate_sigmoid_mul_add",
    "gather_rows",
    "gather_spec_extras",
    "linear",
    "log_probs",
    "pad",
    "pad_stride",
    "qk_norm_rope",
    "rms_norm",
    "rope",
    "rope_in_place",
    "rope_turns",
    "route",
    "sample",
    "scatter_rows",
    "sigmoid_mul",
    "swiglu_mlp",
    "write_cache",
]

# Each shipped kernel NAME_and_mul is an operation. Type checkers can't see that, so they are told
# of the common ones.
globals().update(GATED)
__all__ += list(GATED)
silu_and_mul: Gated
gelu_and_mul: Gated
gelu_tanh_and_mul: Gated
swigluoai_and_mul: Gated

"""The operations of a serving engine, on tensors of PyTorch, NumPy or CuPy."""

from isobit.ops._activations import (
    fused_gate_sigmoid_mul_add,
    gelu_and_mul,
    gelu_tanh_and_mul,
    sigmoid_mul,
    silu_and_mul,
    swigluoai_and_mul,
)
from isobit.ops._decode import (
    add_rms_norm,
    decode_attention,
    linear,
    qk_norm_rope,
    rms_norm,
    rope,
    swiglu_mlp,
)
from isobit.ops._gather import gather_rows, gather_spec_extras, scatter_rows
from isobit.ops._moe import fused_experts
from isobit.ops._pad import pad, pad_stride
from isobit.ops._route import route

__all__ = [
    "add_rms_norm",
    "decode_attention",
    "fused_experts",
    "fused_gate_sigmoid_mul_add",
    "gather_rows",
    "gather_spec_extras",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "linear",
    "pad",
    "pad_stride",
    "qk_norm_rope",
    "rms_norm",
    "rope",
    "route",
    "scatter_rows",
    "sigmoid_mul",
    "silu_and_mul",
    "swiglu_mlp",
    "swigluoai_and_mul",
]

"""The step in plain PyTorch, written in operations that phones' converters accept."""

import torch
from torch import Tensor, nn

from isobit.edge._config import DecodeStepConfig
from isobit.edge._inputs import MASK_THRESHOLD, check_inputs
from isobit.edge._jit import JittedStep


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if weight is None:
        return x
    wide = _widened(x)
    return (wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return (x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin).to(x.dtype)


def _attend(
    q: Tensor, k_new: Tensor, v_new: Tensor, k_cache: Tensor, v_cache: Tensor, mask: Tensor
) -> Tensor:
    """`q` is [1, KV, group, D], so that no key or value is expanded, and no cache is copied."""
    q = q * q.shape[-1] ** -0.5
    scores = _widened(torch.cat((q @ k_cache.transpose(2, 3), q @ k_new.transpose(2, 3)), -1))
    # No mask would outweigh a masked key that is large enough, so its score is replaced.
    weights = (torch.where(mask <= MASK_THRESHOLD, 0.0, scores) + mask).softmax(-1).to(q.dtype)
    return weights[..., :-1] @ v_cache + weights[..., -1:] * v_new


class DecodeLayer(nn.Module):
    """Attention and a SwiGLU MLP. Without `config.qk_norm`, `q_norm` and `k_norm` are None."""

    def __init__(self, config: DecodeStepConfig) -> None:
        super().__init__()
        self.config = config
        hidden, inner = config.hidden_size, config.intermediate_size
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        self.input_layernorm = nn.Parameter(torch.ones(hidden))
        self.post_attention_layernorm = nn.Parameter(torch.ones(hidden))
        self.q_norm = nn.Parameter(torch.ones(config.head_dim)) if config.qk_norm else None
        self.k_norm = nn.Parameter(torch.ones(config.head_dim)) if config.qk_norm else None
        self.q_proj = nn.Linear(hidden, queries, bias=config.qkv_bias)
        self.k_proj = nn.Linear(hidden, keys, bias=config.qkv_bias)
        self.v_proj = nn.Linear(hidden, keys, bias=config.qkv_bias)
        self.o_proj = nn.Linear(queries, hidden, bias=False)
        self.gate_proj = nn.Linear(hidden, inner, bias=False)
        self.up_proj = nn.Linear(hidden, inner, bias=False)
        self.down_proj = nn.Linear(inner, hidden, bias=False)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, k_cache: Tensor, v_cache: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        config, eps = self.config, self.config.rms_norm_eps
        heads = (1, config.num_key_value_heads, -1, config.head_dim)
        normed = _rms_norm(x, self.input_layernorm, eps)
        q = _rope(_rms_norm(self.q_proj(normed).view(heads), self.q_norm, eps), cos, sin)
        k_new = _rope(_rms_norm(self.k_proj(normed).view(heads), self.k_norm, eps), cos, sin)
        v_new = self.v_proj(normed).view(heads)
        x = x + self.o_proj(_attend(q, k_new, v_new, k_cache, v_cache, mask).view(1, 1, -1))
        normed = _rms_norm(x, self.post_attention_layernorm, eps)
        x = x + self.down_proj(nn.functional.silu(self.gate_proj(normed)) * self.up_proj(normed))
        return x, k_new, v_new


class DecodeStep(nn.Module):
    """One token through a decoder, with a KV cache of fixed size that the caller owns.

    Call it as `(x, cos, sin, mask, k_cache_0, v_cache_0, ...)`. It returns
    `(logits, k_new_0, v_new_0, ...)`, and changes no input.
    """

    def __init__(self, config: DecodeStepConfig) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(DecodeLayer(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.Parameter(torch.ones(config.hidden_size))
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, *caches: Tensor
    ) -> tuple[Tensor, ...]:
        check_inputs(self.config, (x, cos, sin, mask, *caches))
        new: list[Tensor] = []
        for i, layer in enumerate(self.layers):
            x, k_new, v_new = layer(x, cos, sin, caches[2 * i], caches[2 * i + 1], mask)
            new += (k_new, v_new)
        return (self.lm_head(_rms_norm(x, self.norm, self.config.rms_norm_eps).view(1, -1)), *new)

    def jit(self) -> JittedStep:
        """The same step in isobit's kernels. Call this again after changing or moving weights."""
        return JittedStep(self)

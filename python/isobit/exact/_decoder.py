"""What an exact decoder computes. transformers, the engines and replay all run this text.

They differ only in where a layer's tensors come from, and in where they keep its keys and values.
"""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isobit import _core, ops
from isobit._published import refuse_rotations
from isobit.exact import _parts
from isobit.exact._weights import Layer, Mlp, Moe

FAMILIES = ("glm4_moe", "gpt_oss", "llama", "mixtral", "qwen3", "qwen3_moe")
DTYPES = (torch.bfloat16, torch.float16)
_HEAD_SIZES = (64, 128, 256)
_LAYER_TYPES = ("full_attention", "sliding_attention")
# A key of a config that, if it is set, adds a part that isn't exact.
_PARTS = {
    "kv_lora_rank": "latent attention",
    "linear_attn_config": "linear attention",
    "dual_chunk_attention_config": "dual chunk attention",
    "attention_chunk_size": "chunked attention",
    "vision_config": "vision encoder",
}

# Takes q, k and v of the step's tokens, the window and the sinks. Returns q's shape.
Attend = Callable[[Tensor, Tensor, Tensor, int | None, Tensor | None], Tensor]


def inexact(part: str) -> ValueError:
    return ValueError(f"{part} is not exact yet")


def _refuse_other_parts(config: Any) -> None:
    for key, part in _PARTS.items():
        if getattr(config, key, None):
            raise inexact(f"the model's {part} ({key})")
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in _LAYER_TYPES:
            raise inexact(f"the model's {str(kind).replace('_', ' ')} (layer_types)")
    if config.model_type not in FAMILIES:
        raise ValueError(
            f"a decoder of model_type {config.model_type!r} is not exact yet; those that are "
            f"exact are {', '.join(FAMILIES)}"
        )
    refuse_rotations(config.to_dict().get("quantization_config") or {})
    if not getattr(config, "is_causal", True):
        raise inexact("attention that isn't causal (is_causal)")
    if config.hidden_act != "silu":
        raise inexact(f"the activation {config.hidden_act!r} (hidden_act)")
    # In the other families transformers ignores the factor, so the model has no one meaning.
    factor = config.rope_parameters.get("partial_rotary_factor")
    if factor not in (None, 1) and config.model_type != "glm4_moe":
        raise inexact(f"partial RoPE in {config.model_type} (partial_rotary_factor)")


def _windows(config: Any) -> list[int | None]:
    window = None if config.model_type in ("glm4_moe", "llama") else config.sliding_window
    if config.model_type in ("gpt_oss", "qwen3"):
        return [window if kind == "sliding_attention" else None for kind in config.layer_types]
    return [window] * int(config.num_hidden_layers)


class Decoder:
    """From a config of transformers. A part that isn't exact is a ValueError that names it."""

    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        _refuse_other_parts(config)
        if dtype not in DTYPES:
            raise ValueError(f"the model's dtype is {dtype}, but must be bfloat16 or float16")
        self.family = str(config.model_type)
        self.eps = float(config.rms_norm_eps)
        self.windows = _windows(config)
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.heads = [heads, kv_heads, kv_heads]
        self.head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        if self.head_dim not in _HEAD_SIZES:
            raise inexact(f"attention with heads of {self.head_dim} channels")
        self._turns, self._magnitude = ops.rope_turns(self.head_dim, config.rope_parameters)
        self._turns_on: dict[torch.device, Tensor] = {}
        self.has_experts = self.family not in ("llama", "qwen3")
        if self.has_experts:
            self._read_experts(config)

    def _read_experts(self, config: Any) -> None:
        # The tensors show their own format.
        values = {**config.to_dict(), "quantization_config": None}
        layers = _core.model_layers(json.dumps(values, default=str))
        router, form = layers[0].router, layers[0].form
        if len(layers) > 1 or not router or router.more or router.scoring == "sqrtsoftplus":
            raise inexact("the model's router")
        is_plain = form.activation == "silu" and not (form.limit or form.interleaved)
        is_oai = form.activation == "swigluoai" and form.interleaved
        if not (is_plain or is_oai) or not form.gated or form.gate_softcap or form.up_softcap:
            raise inexact(f"the experts' activation ({form.activation}, {form.options})")
        self._form = {"activation": form.activation, **form.options}
        names = ("scoring", "renormalize", "groups", "top_groups", "scale")
        self._router = {"top_k": layers[0].top_k} | {key: getattr(router, key) for key in names}

    def rope_at(self, positions: Tensor) -> _parts.Rope:
        if positions.device not in self._turns_on:
            self._turns_on[positions.device] = torch.tensor(self._turns, device=positions.device)
        return _parts.Rope(positions, self._turns_on[positions.device], self._magnitude)

    def layer(
        self,
        index: int,
        weights: Layer,
        x: Tensor,
        residual: Tensor | None,
        rope: _parts.Rope,
        attend: Attend,
        router_logits: list[Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The stream is `x + residual`, as [T, H], and the next norm adds and rounds the two."""
        x, residual = _parts.add_norm(x, residual, weights.first_norm, self.eps)
        qkv = _parts.joined_linear(x, weights.qkv).view(len(x), sum(self.heads), self.head_dim)
        q, k, v = qkv.split_with_sizes(self.heads, 1)
        q, k = _parts.rope(q, k, rope, weights.head_norms, self.eps)
        sinks = None if weights.sinks is None else weights.sinks.to(x.dtype)
        x = _parts.linear(attend(q, k, v, self.windows[index], sinks).flatten(1), weights.out)
        x, residual = _parts.add_norm(x, residual, weights.second_norm, self.eps)
        routed = self._experts(x, weights.moe, router_logits) if weights.moe else None
        y = self._mlp(x, weights.mlp, routed) if weights.mlp else routed
        assert y is not None
        return y, residual

    def final_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor) -> Tensor:
        return _parts.add_norm(x, residual, weight, self.eps)[0]

    def _mlp(self, x: Tensor, mlp: Mlp, routed: Tensor | None) -> Tensor:
        """Beside routed experts it is the shared one, and the two are added with one rounding."""
        act = _parts.silu_and_mul(_parts.joined_linear(x, mlp.gate_up))
        return _parts.linear(act, mlp.down, routed)

    def _experts(self, x: Tensor, moe: Moe, router_logits: list[Tensor] | None) -> Tensor:
        if self.family == "glm4_moe":
            logits = _parts.unrounded_linear(x, moe.router.weight)
        else:
            logits = _parts.linear(x, moe.router)
        if router_logits is not None:
            router_logits.append(logits)
        weights, ids = _parts.route(logits, moe.choice_bias, self._router)
        return _parts.experts(x, weights, ids, moe.first, moe.second, self._form)

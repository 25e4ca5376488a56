"""A tiny Qwen3-MoE whose weights are a hash of their names, and so are the same everywhere.

`python seeded_model.py FOLDER` saves it.
"""

import hashlib
import json
import math
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

HIDDEN, HEADS, WIDTH, EXPERTS, INNER, VOCABULARY = 128, 4, 128, 8, 128, 512
CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "head_dim": WIDTH,
    "hidden_act": "silu",
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "max_position_embeddings": 1024,
    "moe_intermediate_size": INNER,
    "norm_topk_prob": True,
    "num_attention_heads": HEADS,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 2,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
    "vocab_size": VOCABULARY,
}
LAYER = {
    "input_layernorm": [HIDDEN],
    "self_attn.q_proj": [HEADS * WIDTH, HIDDEN],
    "self_attn.k_proj": [WIDTH, HIDDEN],
    "self_attn.v_proj": [WIDTH, HIDDEN],
    "self_attn.q_norm": [WIDTH],
    "self_attn.k_norm": [WIDTH],
    "self_attn.o_proj": [HIDDEN, HEADS * WIDTH],
    "post_attention_layernorm": [HIDDEN],
    "mlp.gate": [EXPERTS, HIDDEN],
    **{f"mlp.experts.{e}.gate_proj": [INNER, HIDDEN] for e in range(EXPERTS)},
    **{f"mlp.experts.{e}.up_proj": [INNER, HIDDEN] for e in range(EXPERTS)},
    **{f"mlp.experts.{e}.down_proj": [HIDDEN, INNER] for e in range(EXPERTS)},
}


def weight(name, shape):
    digest = bytearray(hashlib.shake_128(name.encode()).digest(math.prod(shape)))
    values = torch.frombuffer(digest, dtype=torch.int8).view(shape) / 1024
    return (values + 1 if "norm" in name else values).bfloat16()


def save(folder):
    shapes = {"model.norm": [HIDDEN]}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, HIDDEN))
    for layer in range(CONFIG["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in LAYER.items()}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    tensors = {f"{name}.weight": weight(name, shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    save(Path(sys.argv[1]))

"""Tiny configs and models of every MoE family that the installed transformers has."""

import functools
import importlib
import inspect
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

# Each is given to the configs that have such a key. No width or count of heads divides by 3.
SIZES = {
    ("vocab_size",): 100,
    ("hidden_size",): 48,
    ("num_hidden_layers",): 2,
    ("num_layers",): 1,
    ("num_attention_heads", "linear_num_heads", "linear_num_value_heads"): 4,
    ("num_key_value_heads", "linear_num_key_heads"): 2,
    ("head_dim", "linear_head_dim", "v_head_dim", "qk_nope_head_dim", "qk_rope_head_dim"): 8,
    ("linear_key_head_dim", "linear_value_head_dim"): 8,
    ("q_lora_rank", "kv_lora_rank"): 16,
    ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"): 8,
    ("num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk", "n_group"): 2,
    ("topk_group", "n_shared_experts", "first_k_dense_replace", "num_dense_layers"): 1,
    ("zero_expert_num",): 4,
    ("mamba_d_state", "ssm_state_size", "mamba_head_dim", "mamba_chunk_size", "chunk_size"): 8,
    ("mamba_num_heads",): 8,
    ("moe_intermediate_size", "expert_ffn_hidden_size"): 16,
    ("intermediate_size", "ffn_hidden_size"): 40,
    ("dense_intermediate_size", "intermediate_size_mlp", "first_dense_intermediate_size"): 56,
    ("shared_expert_intermediate_size", "shared_intermediate_size", "share_expert_dim"): 32,
    ("moe_shared_expert_intermediate_size", "shared_experts_intermediate_size"): 32,
    ("moe_latent_size", "moe_hidden_size"): 24,
    ("pad_token_id", "bos_token_id", "eos_token_id"): 1,
    ("enable_moe_block",): True,
    ("initializer_range",): 0.1,
}
# What a family needs besides, to be whole or to show its whole layer.
EXTRAS = {
    "bailing_hybrid": {"expert_swiglu_limit_list": [0, 2.0], "first_k_dense_replace": 0},
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"]},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [16, 8]},
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "granitemoehybrid": {"mamba_n_heads": 12, "layer_types": ["mamba", "attention"]},
    "hy_v4_vl_text": {"qk_rope_head_dim": 64},
    "kolibri1_1": {"head_dim": 16, "index_head_dim": 16, "index_num_heads": 1},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 32},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "step3p5": {"swiglu_limits": [0, 2.0], "mlp_layer_types": ["sparse", "sparse"]},
    "zaya": {"num_experts_per_tok": 1},
}
_SETTINGS = {key: value for keys, value in SIZES.items() for key in keys}


@functools.cache
def moe_modules():
    """The modeling modules that define a class of experts."""
    paths = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    pattern = re.compile(r"^class \w+(Experts|NaiveMoe)\(", re.MULTILINE)
    return {
        path.parent.name: f"transformers.models.{path.parent.name}.{path.stem}"
        for path in paths
        if pattern.search(path.read_text())
    }


def classes_in(module, pattern):
    members = vars(importlib.import_module(module)).items()
    return [
        each
        for name, each in members
        if inspect.isclass(each) and each.__module__ == module and re.search(pattern, name)
    ]


def _keys(config_class):
    return inspect.signature(config_class.__init__).parameters.keys()


def config_classes(family):
    """Those of a folder of transformers that count experts."""
    module = f"transformers.models.{family}.configuration_{family}"
    counts = {"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"}
    return [each for each in classes_in(module, "Config$") if counts & _keys(each)]


def tiny_config(config_class, **changes):
    values = {key: _SETTINGS[key] for key in _keys(config_class) if key in _SETTINGS}
    if values.get("qk_nope_head_dim") and "num_key_value_heads" in values:
        values["num_key_value_heads"] = values["num_attention_heads"]
    extras = EXTRAS.get(config_class.model_type, {})
    return config_class(**values | extras | changes)


def with_random_values(module, scale=0.2):
    """Routers, biases and norms start as zeros or ones, which would hide a mix-up."""
    with torch.no_grad():
        for tensor in module.state_dict().values():
            if tensor.is_floating_point():
                tensor.normal_(0, scale)
    return module.eval().requires_grad_(False)


def tiny_model(model_type, experts_implementation="eager", **changes):
    config = tiny_config(transformers.CONFIG_MAPPING[model_type], **changes)
    name = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]
    model = getattr(transformers, name)._from_config(
        config, experts_implementation=experts_implementation, attn_implementation="eager"
    )
    return with_random_values(model)

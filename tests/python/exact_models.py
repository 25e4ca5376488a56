"""A tiny random model of each exact family. They share their sizes, and so their kernels."""

import copy
import functools
import re

import torch
import transformers
from packed_cases import int4, mxfp4, nvfp4
from safetensors.torch import load_file, save_file

SIZES = {
    "vocab_size": 100,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
LONG = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
GROUPS = {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5, "first_k_dense_replace": 1}
FAMILIES = {
    "llama": {
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **LONG,
        },
    },
    "qwen3": {},
    "qwen3_moe": {"num_experts": 8, "norm_topk_prob": True, **MOE},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "glm4_moe": {
        "n_routed_experts": 8,
        "use_qk_norm": True,
        "attention_bias": True,
        **MOE,
        **GROUPS,
    },
    "gpt_oss": {
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "sliding_window": 5,
        "rope_parameters": {
            "rope_type": "yarn",
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
            **LONG,
        },
    },
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def random_model(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.state_dict().items():
        weight.normal_(1 if "norm" in name else 0, 0.08)
    return model.eval()


def fp8_model(family):
    """As loading a checkpoint on a GPU makes it. On the host it would dequantise instead."""
    model, left_out = random_model(family), ["lm_head"]
    quantization = transformers.FineGrainedFP8Config(modules_to_not_convert=left_out)
    kept = model.state_dict()
    transformers.integrations.replace_with_fp8_linear(model, left_out, quantization)
    for name, weight in model.to_empty(device="cpu").state_dict().items():
        if "scale_inv" in name:
            weight.uniform_(0.04, 0.12)
        else:
            weight.copy_(torch.randn(weight.shape) if weight.element_size() == 1 else kept[name])
    left_out += ["model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]
    model.config.quantization_config = FP8 | {"modules_to_not_convert": left_out}
    return model


def save_coarse_fp8(family, folder, by_rows):
    """A checkpoint with a scale for each row or each matrix. Returns the model that it rounds."""
    model = random_model(family)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if re.search(r"(_proj|\.w\d)\.weight", name)]:
        sizes = tensors[name].float().abs()
        scale = (sizes.amax(1, keepdim=True) if by_rows else sizes.max()) / 448
        tensors[name] = (tensors[name].float() / scale).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale"] = scale
    save_file(tensors, folder / "model.safetensors")
    config = copy.deepcopy(model.config)
    config.quantization_config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    config.save_pretrained(folder)
    return model


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}
# The family, the config's settings, the maker of a matrix, and the names of its tensors.
FOUR_BITS = {
    "mxfp4": ("gpt_oss", {"quant_method": "mxfp4"}, mxfp4, ("_blocks", "_scales")),
    "gptq": (
        "mixtral",
        GPTQ,
        functools.partial(int4, format="gptq"),
        (".qweight", ".scales", ".qzeros"),
    ),
    "nvfp4": (
        "qwen3_moe",
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        nvfp4,
        (".weight", ".weight_scale", ".weight_scale_2"),
    ),
}


def four_bit_model(format, folder):
    """Saves and loads a checkpoint with such experts, and but for gpt-oss such a q_proj."""
    family, settings, make, leaves = FOUR_BITS[format]
    model = random_model(family)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    pattern = r"_proj$" if family == "gpt_oss" else r"\.experts\.|q_proj"
    for name in [name for name in tensors if re.search(pattern, name)]:
        weights = make(*(tensors[name].mT if family == "gpt_oss" else tensors[name]).shape)
        codes = weights.codes.unflatten(-1, (-1, 16)) if family == "gpt_oss" else weights.codes
        values = [codes, *(each for key, each in weights.keywords.items() if key != "format")]
        del tensors[name]
        tensors |= {
            name.removesuffix(".weight") + a: b for a, b in zip(leaves, values, strict=True)
        }
    save_file(tensors, folder / "model.safetensors")
    model.config.quantization_config = settings
    model.config.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="isobit"
    )


MODELS = {family: functools.partial(random_model, family) for family in FAMILIES}
MODELS["qwen3_moe-fp8"] = functools.partial(fp8_model, "qwen3_moe")


def scores_of(model, tokens):
    """The log-probability of each token but the first."""
    from isobit.transformers import log_probs

    ids = torch.tensor([tokens], device=model.device)
    with torch.no_grad():
        return log_probs(model(ids).logits[0, :-1], ids[0, 1:]).tolist()

"""A layer's experts as each maker's 4-bit checkpoint holds them."""

import functools
import sys
from pathlib import Path

import torch
from layer_cases import EXPERTS, HIDDEN, WIDTH

sys.path.append(str(Path(__file__).parents[1] / "python"))
from packed_cases import int4, mxfp4, nvfp4


def compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", **weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"": group}}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}
_PACKED = ("weight_packed", "weight_scale", "weight_zero_point", "weight_global_scale")
_WORDS = ("qweight", "scales", "qzeros", None)
_INT4 = {"type": "int", "group_size": 32}
# A config's settings, the maker of a matrix, and the names of its tensors.
CHECKPOINTS = {
    "mxfp4": (compressed("mxfp4-pack-quantized", type="float", group_size=32), mxfp4, _PACKED),
    "nvfp4": (
        compressed("nvfp4-pack-quantized", type="float", group_size=16, strategy="tensor_group"),
        nvfp4,
        _PACKED,
    ),
    "int4": (
        compressed("pack-quantized", **_INT4),
        functools.partial(int4, has_zeros=False),
        _PACKED,
    ),
    "int4 with zeros": (compressed("pack-quantized", **_INT4, symmetric=False), int4, _PACKED),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": []},
        nvfp4,
        ("weight", "weight_scale", None, "weight_scale_2"),
    ),
    "gptq": (GPTQ, functools.partial(int4, format="gptq", has_zeros=False), _WORDS),
    "awq": (AWQ, functools.partial(int4, format="awq"), _WORDS),
}


def load_checkpoint(experts, make, leaves, has_shapes=False):
    """Through the engine's loaders, a tensor at a time. Returns w1 and w2 in float64."""
    exact = {"w1": [], "w3": [], "w2": []}
    for index in range(EXPERTS):
        for shard in exact:
            weights = make(HIDDEN, WIDTH) if shard == "w2" else make(WIDTH, HIDDEN)
            exact[shard].append(weights.exact)
            found = map(weights.keywords.get, ("scales", "zeros", "global_scale"))
            tensors = list(zip(leaves, (weights.codes, *found), strict=True))
            tensors += [("weight_shape", torch.tensor(weights.exact.shape))] * has_shapes
            for leaf, value in tensors:
                if value is None:
                    continue
                name = f"{'w2' if shard == 'w2' else 'w13'}_{leaf}"
                stored = 1 / value if leaf == "weight_global_scale" else value
                parameter = getattr(experts, name)
                parameter.weight_loader(parameter, stored, name, shard, index)
    gate, up, down = map(torch.stack, exact.values())
    return torch.cat((gate, up), 1), down


def load_gpt_oss(experts, bias_name):
    """As the models' own loaders do: all the experts at once, into the corner of any padding."""
    exact, biases = [], []
    for matrix, shape in (("w13", (2 * WIDTH, HIDDEN)), ("w2", (HIDDEN, WIDTH))):
        weights = mxfp4(EXPERTS, *shape)
        exact.append(weights.exact)
        biases.append(torch.randn(EXPERTS, shape[0]).bfloat16())
        values = weights.codes, weights.keywords["scales"], biases[-1]
        for leaf, value in zip(("weight", "weight_scale", bias_name), values, strict=True):
            getattr(experts, f"{matrix}_{leaf}").data[tuple(map(slice, value.shape))] = value
    return *exact, biases


def bytes_in(module):
    return sum(each.nbytes for each in module.parameters())

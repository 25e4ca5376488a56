"""One decode step of a small decoder: as a PyTorch module, as isobit's kernels, and as ONNX.

It needs the extra `[edge]`.
"""

from isobit.edge._config import DecodeStepConfig
from isobit.edge._inputs import (
    attention_mask,
    example_inputs,
    input_names,
    output_names,
    rope_angles,
)
from isobit.edge._jit import JittedStep
from isobit.edge._module import DecodeLayer, DecodeStep
from isobit.edge._onnx import export_onnx
from isobit.edge._placement import PLACEMENT_MS_PER_FRAME, place
from isobit.edge._pretrained import Pretrained, load_pretrained
from isobit.edge._rope import RopeScaling

__all__ = [
    "PLACEMENT_MS_PER_FRAME",
    "DecodeLayer",
    "DecodeStep",
    "DecodeStepConfig",
    "JittedStep",
    "Pretrained",
    "RopeScaling",
    "attention_mask",
    "example_inputs",
    "export_onnx",
    "input_names",
    "load_pretrained",
    "output_names",
    "place",
    "rope_angles",
]

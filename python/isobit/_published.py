"""Packs the tensors of a 4-bit linear layer, by their names in a checkpoint or an engine."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from isobit._frameworks import Tensor
from isobit._pack import pack
from isobit._packed import Packed

CODES = ("weight_packed", "qweight", "blocks", "weight")
SCALES = ("weight_scale", "scales", "scale", "weight_scale_inv")
ZEROS = ("weight_zero_point", "qzeros")
GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")


class Quantization(NamedTuple):
    """What a checkpoint's tensors don't show."""

    format: str  # As `pack` takes it.
    group: int | None = None
    has_zeros: bool = False


def refuse_rotations(settings: Mapping[str, Any]) -> None:
    """Those of compressed-tensors' transforms that are not already part of the weights."""
    for group in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        for use in group.get("apply") or ():
            if not (location := str(use.get("location"))).startswith("weight_"):
                raise ValueError(
                    f"isobit doesn't read a checkpoint whose transform_config acts on {location}"
                )


def first_of(names: tuple[str, ...], tensors: Mapping[str, Tensor]) -> Tensor | None:
    return next((tensors[name] for name in names if name in tensors), None)


def pack_published(tensors: Mapping[str, Tensor], quantization: Quantization) -> Packed:
    """The names are what follows the layer's own, such as "weight_packed"."""
    zeros = first_of(ZEROS, tensors) if quantization.has_zeros else None
    if quantization.has_zeros and zeros is None:
        raise ValueError(f"the quantisation has zeros, but a layer has only {', '.join(tensors)}")
    global_scale = tensors.get("weight_scale_2")
    if "weight_global_scale" in tensors:  # compressed-tensors divides by it.
        global_scale = 1 / tensors["weight_global_scale"].float()
    return pack(
        first_of(CODES, tensors),
        quantization.format,
        scales=first_of(SCALES, tensors),
        global_scale=global_scale,
        zeros=zeros,
        group_size=quantization.group,
        g_idx=first_of(("g_idx", "weight_g_idx"), tensors),
    )

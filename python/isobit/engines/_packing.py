"""Packs a MoE layer's weights inside the engine's own parameters.

Both engines call those w13_NAME and w2_NAME, and both move an expert as a row of each parameter. A
packed matrix is one row, so load balancing, offloading and sleep go on working.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from isobit import _published
from isobit._pack import pack, unpack
from isobit._packed import Packed
from isobit._published import Quantization, first_of, pack_published
from isobit.engines._startup import Report, Unsupported

_MATRICES = ("w13", "w2")
NO_UPDATES = "isobit has packed these 4-bit experts, so they can't be updated in place"
_TOO_IRREGULAR = "isobit can't pack these new weights, which are too irregular; unset ISOBIT_PACK"

# From the arguments of a weight loader, the local experts that it writes, all with the same values.
# None stands for all the experts, each with its own.
WrittenBy = Callable[..., list[int] | None]


def is_lossless_on() -> bool:
    """Reads the variable as the library does."""
    setting = os.environ.get("ISOBIT_PACK", "").lower()
    if setting not in ("1", "true", "yes", "on", "0", "false", "no", "off", ""):
        raise SystemExit(f"isobit: ISOBIT_PACK is {setting!r}, but must be 1, 0 or unset")
    return setting in ("1", "true", "yes", "on")


def _int4(format: str, bits: int, group: int | None, has_zeros: bool) -> Quantization:
    if bits != 4:
        raise Unsupported(f"they have {bits} bits")
    return Quantization(format, None if group == -1 else group, has_zeros)


def gptq(config: Any) -> Quantization:
    if config.desc_act:
        raise Unsupported("they are quantised in act-order (desc_act)")
    version = config.full_config.get("checkpoint_format") or "gptq"
    if version not in ("gptq", "gptq_v2"):
        raise Unsupported(f"their checkpoint_format is {version}")
    return _int4(version, config.weight_bits, config.group_size, not config.is_sym)


def awq(config: Any) -> Quantization:
    return _int4("awq", config.weight_bits, config.group_size, True)


def compressed_int4(layer: Any, scheme: Any, order: Any) -> Quantization:
    if getattr(order, "value", order) not in (None, False, "weight", "static"):
        raise Unsupported("they are quantised in act-order (actorder)")
    # An engine that transposes these tensors as it loads them has made them those of GPTQ.
    format = "gptq_v2" if layer.w2_weight_packed.is_transposed else "int4"
    return _int4(format, scheme.num_bits, scheme.group_size, hasattr(layer, "w2_weight_zero_point"))


def _replace(parameter: Any, data: torch.Tensor) -> None:
    parameter.data = data
    # Or else the next matrix would take a part of the freed block, and the rest would be lost.
    if data.is_cuda:
        torch.cuda.empty_cache()


def _refuse_update(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(NO_UPDATES)


def save_unless_packed(original: Callable[..., None], model: Any, *rest: Any, **more: Any) -> None:
    """A packed layout has no version, and no loader would know it."""
    if any(hasattr(module, "isobit_packed") for module in model.modules()):
        raise RuntimeError("isobit has packed this model's experts, so it can't be saved")
    original(model, *rest, **more)


def _parameters(layer: Any, matrix: str) -> dict[str, Any]:
    return {
        name.removeprefix(f"{matrix}_"): parameter
        for name, parameter in layer.named_parameters(recurse=False)
        if name.startswith(f"{matrix}_")
    }


def _as_published(parameters: dict[str, Any], format: str) -> dict[str, torch.Tensor]:
    # With dummy weights g_idx is never filled, and the config has ruled out act-order.
    tensors = {name: each.data for name, each in parameters.items() if "g_idx" not in name}
    widened = tensors.get("weight_scale_inv")
    if format == "mxfp4" and widened is not None and widened.dtype == torch.float32:
        tensors["weight_scale_inv"] = (widened.view(torch.int32) >> 23).to(torch.uint8)
    return tensors


def _packed_codes(parameters: dict[str, Any], quantization: Quantization) -> Packed:
    tensors = _as_published(parameters, quantization.format)
    codes: Any = first_of(_published.CODES, tensors)
    scales: Any = first_of(_published.SCALES, tensors)
    if not scales.numel():
        raise ValueError(
            f"isobit can't pack these experts: a rank's share is narrower than their groups of "
            f"{quantization.group}; use fewer ranks, or expert parallelism"
        )
    # An engine's model may pass over tensors whose names it doesn't expect.
    is_blank = quantization.format == "mxfp4" and not codes.view(torch.uint8).any()
    if is_blank and len(scales.view(torch.uint8).unique()) > 1:
        raise ValueError(
            "isobit found the scales of these MXFP4 experts, but the engine has not loaded their "
            "codes: its class for this model doesn't know this checkpoint's names"
        )
    return pack_published(tensors, quantization)


def _packs_into(parts: list[Packed], plain: torch.Tensor) -> bool:
    try:
        for part in parts:
            pack(plain, out=part)
    except ValueError:
        return False
    return True


def _repacking(loader: Callable[..., Any], form: str, written_by: WrittenBy) -> Callable[..., Any]:
    """A weight loader that gives the engine's own one plain weights to write, and packs those."""

    @functools.wraps(loader)
    def load(param: Any, loaded_weight: torch.Tensor, *rest: Any, **named: Any) -> Any:
        experts = written_by(param, loaded_weight, *rest, **named)
        whole = Packed(param.data, form)
        parts = [whole] if experts is None else [whole[e : e + 1] for e in experts]

        def write_over(plain: torch.Tensor) -> Any:
            param.data = plain.expand(whole.shape)
            try:
                return loader(param, loaded_weight, *rest, **named)
            finally:
                param.data = whole.storage

        if not parts:
            return write_over(param.new_empty((), dtype=torch.bfloat16))
        result = write_over(plain := unpack(parts[0]))
        if _packs_into(parts, plain):
            return result
        # An engine that has slept may wake with any bytes here, and writes gate before up. No
        # weights are lost with them, for what was ever packed packs again.
        if not _packs_into(parts[:1], unpack(parts[0])):
            result = write_over(plain.zero_())
            if _packs_into(parts, plain):
                return result
        raise RuntimeError(_TOO_IRREGULAR)

    return load


class PackedMatrices:
    """Knows how one layer's two matrices are packed, if at all. It holds no tensor.

    Once it has packed one, it is that layer's `isobit_packed`.
    """

    def __init__(self, report: Report) -> None:
        self._report = report
        self._forms: dict[str, str | None] = {}  # None for one that stays plain.
        self._holders = {matrix: f"{matrix}_weight" for matrix in _MATRICES}

    def weights(self, w1: torch.Tensor, w2: torch.Tensor) -> dict[str, Any]:
        """The keywords of `fused_experts` for the parameters that hold the two."""
        first, second = self._forms.get("w13"), self._forms.get("w2")
        return {
            "w1": Packed(w1, first) if first else w1,
            "w2": Packed(w2, second) if second else w2,
        }

    def storage_in(self, layer: Any) -> dict[str, torch.Tensor]:
        return {
            "w1": getattr(layer, self._holders["w13"]),
            "w2": getattr(layer, self._holders["w2"]),
        }

    def pack_codes(self, layer: Any, quantization: Quantization) -> None:
        """Packs whichever matrices of 4 bits have been loaded since the last time.

        The parameters of their scales stay, as stubs, so that an update of one can't go unnoticed.
        """
        for matrix in _MATRICES:
            parameters = _parameters(layer, matrix)
            holder = next(name for name in _published.CODES if name in parameters)
            if parameters[holder].dim() == 2:
                continue
            packed, layer.isobit_packed = _packed_codes(parameters, quantization), self
            self._forms[matrix], self._holders[matrix] = packed._form, f"{matrix}_{holder}"
            for name, parameter in parameters.items():
                # A reload may write the last shape after it has had the layer packed.
                if "bias" in name or "input" in name or name == "weight_shape":
                    continue
                stub = packed.storage.new_zeros((len(packed.storage), 1))
                _replace(parameter, packed.storage if name == holder else stub)
                # In SGLang's own classes of parameters, `weight_loader` can only be read.
                is_property = hasattr(parameter, "_weight_loader")
                setattr(
                    parameter, "_weight_loader" if is_property else "weight_loader", _refuse_update
                )

    def pack_bf16(self, layer: Any, written_by: WrittenBy) -> None:
        """Packs whichever matrices are plain. Each keeps the form that it got first."""
        is_first = not self._forms
        for matrix in _MATRICES:
            parameter = getattr(layer, f"{matrix}_weight")
            if parameter.dtype == torch.float16:  # The start-up line then says that it is plain.
                self._forms[matrix] = None
            if parameter.dtype != torch.bfloat16 or not (is_first or self._forms[matrix]):
                continue
            packed = pack(parameter.data)
            if packed.format == "plain" and not is_first:  # Captured graphs read the packed form.
                raise RuntimeError(_TOO_IRREGULAR)
            self._forms[matrix] = None if packed.format == "plain" else packed._form
            if self._forms[matrix]:
                layer.isobit_packed = self
                _replace(parameter, packed.storage)
                parameter.weight_loader = _repacking(
                    parameter.weight_loader, packed._form, written_by
                )
        if is_first and self._forms:
            self._report.packed_layers += any(self._forms.values())
            self._report.irregular_layers += not all(self._forms.values())

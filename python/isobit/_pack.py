"""Packing weights, and getting them back."""

import math
import numbers
import sys
from typing import Any

from isobit import _core, _dtypes
from isobit._frameworks import Tensor, framework_of
from isobit._packed import Packed, Packing, form_of, read_form, weights_of
from isobit._planning import Call, Layout, dispatch
from isobit._schemas import define
from isobit._tracing import is_traced, traced_ops
from isobit.ops._text import variant

# PyTorch's own dtypes for these bytes.
_BYTES = {"codes": "torch.float4_e2m1fn_x2", "scales": "torch.float8_e8m0fnu"}


def pack(
    w: Tensor,
    format: str = "lossless",
    *,
    scales: Tensor | None = None,
    global_scale: Tensor | float | None = None,
    zeros: Tensor | None = None,
    group_size: int | None = None,
    g_idx: Tensor | None = None,
    out: Packed | None = None,
) -> Packed:
    """Packs weights on their device, into `out` if it is given. The result keeps no argument.

    By default `w` is bf16, and is packed with no loss. With the format "mxfp4", "nvfp4" or "int4"
    it holds the 4-bit codes of [N, K] or [E, N, K] weights as compressed-tensors stores them. With
    "gptq", "gptq_v2" or "awq" it is that checkpoint's `qweight`, and `zeros` its `qzeros`.
    """
    call = Call("pack")
    if is_traced(w):
        call.fail("it can't be traced; pack the weights before")
    if not isinstance(format, str):
        call.fail(f"format must be a name such as 'mxfp4', not {format!r}")
    if not isinstance(out, Packed | None):
        call.fail(f"out must be what pack() has returned, not {type(out).__name__}")
    is_size = isinstance(group_size, numbers.Integral) and 0 < int(group_size) < 2**40
    if group_size is not None and not is_size:
        call.fail(f"group_size must be a positive size, not {group_size!r}")
    values = _given(call, "w" if format == "lossless" else "codes", w)
    framework = framework_of(w)
    if isinstance(global_scale, numbers.Real):
        number, global_scale = global_scale, framework.empty((), framework.dtype("float32"))
        global_scale[...] = float(number)
    named = {"scales": scales, "zeros": zeros, "global_scale": global_scale}
    scale_view, zero_view, global_view = (
        None if value is None else call.placed_view(_given(call, name, value))
        for name, value in named.items()
    )
    axes = min(values.rank, 2) if format == "lossless" else 2
    lacking = (1,) * (2 - axes)
    matrices = values.viewed((*lacking, *values.shape), (*lacking, *values.strides))
    group = int(group_size or 0)
    weights = (format, call.placed_view(matrices), scale_view, zero_view, global_view, group)
    packing = Packing(*_core.packing_of(weights))
    if g_idx is not None:
        _refuse_act_order(call, g_idx, packing)

    def pack_into(target: Packed) -> bool:
        into = read_form(target._form)[0]
        storage = call.placed_view(call.tensor("out", target.storage, written=True))
        workspace = framework.workspace(_core.pack_workspace_bytes(weights, into, storage))
        scratch = call.placed_view(call.tensor("workspace", workspace))
        return _core.pack(weights, into, storage, framework.stream(), scratch)

    if out is not None:
        if not pack_into(out):
            call.fail(
                "w is too irregular to pack, so out is unchanged; without out= it stays plain"
            )
        return out
    leading = (scale_view or weights[1]).shape[:-2]
    plain = packing._replace(format_number=0)
    for attempt in [packing, plain] if axes == 2 else [plain]:
        storage = framework.empty((*leading, _core.matrix_bytes(attempt)), framework.dtype("uint8"))
        packed = Packed(storage, form_of(attempt, axes))
        if pack_into(packed):
            break
    return packed


def _given(call: Call, name: str, value: Tensor) -> Layout:
    tensor = call.tensor(name, value)
    return tensor._replace(dtype="u8") if tensor.dtype == _BYTES.get(name) else tensor


def _refuse_act_order(call: Call, g_idx: Tensor, packing: Packing) -> None:
    groups = call.tensor("g_idx", g_idx)
    if packing.format != "int4":
        call.fail(f"the format {packing.format} has no g_idx")
    if groups.shape[-1:] != (packing.columns,):
        call.fail(f"{groups}, but its last axis must have the {packing.columns} inputs")
    in_order = [k // packing.group for k in range(packing.columns)]
    if packing.columns and any(
        row != in_order for row in g_idx.reshape(-1, len(in_order)).tolist()
    ):
        call.fail(
            f"g_idx doesn't put each {packing.group} inputs in a group in turn, and isobit doesn't "
            "read act-order (desc_act) checkpoints"
        )


def unpack(packed: Packed, dtype: Any = None) -> Tensor:
    """The weights, as a new tensor.

    Those of 4 bits are rounded to `dtype`: by default bf16, or for int4 that of its scales.
    """
    if not isinstance(packed, Packed):
        Call("unpack").fail(f"it takes what pack() has returned, not {type(packed).__name__}")
    name = None if dtype is None else str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if is_traced(packed.storage):
        return traced_ops().unpack(packed.storage, packed._form, name)
    return _unpack(packed.storage, packed._form, name)


def _dtype_of(form: str, name: str | None) -> _dtypes.DType:
    packing, _ = read_form(form)
    allowed = ("bf16",) if packing.is_bf16 else _dtypes.FLOATS
    known = (_dtypes.BY_NAME | _dtypes.BY_FRAMEWORK_NAME).get(name or packing.scale_dtype)
    if known is None or known.name not in allowed:
        Call("unpack").fail(f"dtype is {name}, but must be {' or '.join(allowed)}")
    return known


def _unpack(storage: Tensor, form: str, dtype: str | None) -> Tensor:
    matrices = storage.reshape(math.prod(storage.shape[:-1]), storage.shape[-1])
    (weights,) = dispatch(_plan_unpack, (form, dtype), matrices)
    return weights.reshape(Packed(storage, form).shape)


def _plan_unpack(settings: tuple[str, str | None], storage: Tensor) -> _core.DispatchPlan:
    call, dtype = Call("unpack"), _dtype_of(*settings).name
    form = form_of(read_form(settings[0])[0], 2)
    weights = weights_of(call, call.tensor("storage", storage), form, "w", dtype)
    out = call.allocate("out", weights.plain.shape, dtype)
    return call.plan(variant("unpack", **weights.options), [*weights.arguments, out])


def _fake_unpack(storage: Tensor, form: str, dtype: str | None) -> Tensor:
    element = getattr(sys.modules["torch"], _dtype_of(form, dtype).framework_name)
    return storage.new_empty(Packed(storage, form).shape, dtype=element)


define("unpack(Tensor storage, str form, str? dtype) -> Tensor", _unpack, _fake_unpack)

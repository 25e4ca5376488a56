"""Tensors whose bytes aren't their values, and callers in another floating-point mode."""

import contextlib
import ctypes
import ctypes.util

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import DEVICE, assert_same_bits, launches, randn, tensor

import isobit
from isobit import edge, ops

COPY = isobit.kernel("kernel copy<F>(x: F[dyn T, D]) -> (y: F[T, D]) { y[t, d] = x[t, d] }")


class Doubled(torch.Tensor):
    """It has storage, but PyTorch's operations see twice what that holds."""

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            return function(*(2 * a if isinstance(a, cls) else a for a in args), **(kwargs or {}))


def without_storage(x):
    whole = torch.cat([x, x])
    view = whole[len(x) :]
    whole.untyped_storage().resize_(0)
    return view


ODD = {
    "negation": torch._neg_view,
    "Doubled": lambda x: torch.Tensor._make_subclass(Doubled, x),
    "no memory": without_storage,
    "memory of its own": lambda x: torch._efficientzerotensor(12, 32, dtype=x.dtype, device=DEVICE)[
        6:
    ],
}
USES = {
    "input": ops.silu_and_mul,
    "written": lambda x: ops.sigmoid_mul(x, randn(6, 32)),
    "copied": lambda x: ops.gather_rows(tensor([0]), x),
    "own kernel": COPY,
    "reference": COPY.reference,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("cause", ODD)
def test_a_tensor_that_is_not_its_bytes_is_refused_after_a_plain_one_of_its_layout(cause, use):
    USES[use](randn(6, 32))
    odd = ODD[cause](randn(6, 32))
    with launches(0), pytest.raises(ValueError, match=f"can't be used: .*{cause}"):
        USES[use](odd)


def test_negated_integers_are_refused_too():
    with pytest.raises(ValueError, match=r"indices can't be used: .*negation"):
        ops.gather_rows(torch._neg_view(tensor([1, 2])), randn(6, 32))


def test_a_parameter_is_a_plain_tensor():
    x = randn(6, 32)
    assert_same_bits(COPY(torch.nn.Parameter(x)), x)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_masked_or_byte_swapped_arrays_are_refused(dtype):
    x = np.arange(8).reshape(2, 4).astype(dtype)
    assert COPY(np.ma.array(x)).tobytes() == x.tobytes()
    with pytest.raises(ValueError, match=r"x can't be used: .*masked"):
        COPY(np.ma.array(x, mask=x > 3))
    with pytest.raises(ValueError, match=r"x can't be used: .*byte order"):
        COPY(x.byteswap().view(x.dtype.newbyteorder()))


def test_float8_needs_no_dlpack_export_of_its_own(monkeypatch):
    """As in PyTorch 2.8, which has no exchange table and refuses to export these."""
    export = torch.utils.dlpack.to_dlpack

    def older_export(value):
        if "float8" in str(value.dtype):
            raise RuntimeError("float8 types are not supported by dlpack")
        return export(value)

    class Older(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    monkeypatch.setattr(torch.utils.dlpack, "to_dlpack", older_export)
    widen = isobit.kernel(
        "kernel widen<F>(x: F[T, D]) -> (y: f32[T, D]) { y[t, d] = f32(x[t, d]) }"
    )
    for dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        codes = randn(4, 6, dtype=dtype).T
        assert_same_bits(widen(codes.as_subclass(Older)), codes.float())
    for dtype in (torch.float8_e5m2, torch.float8_e5m2fnuz):
        codes = randn(4, 6, dtype=dtype)
        assert_same_bits(ops.pad(codes.as_subclass(Older), (4, 6)), codes)


@contextlib.contextmanager
def flush_to_zero():
    assert torch.set_flush_denormal(True)
    try:
        yield
        assert np.float32(2e-38) / np.float32(4) == 0, "the caller's mode is kept"
    finally:
        torch.set_flush_denormal(False)


@contextlib.contextmanager
def toward_zero():
    libm, mode = ctypes.CDLL(ctypes.util.find_library("m")), 0xC00
    libm.fesetround(mode)
    try:
        yield
        assert libm.fegetround() == mode, "the caller's mode is kept"
    finally:
        libm.fesetround(0)


def test_a_subnormal_eps_survives_flush_to_zero():
    x, weight = tensor([[1e-30] * 8]), tensor([1.0] * 8)
    with flush_to_zero():
        y = ops.rms_norm(x, weight, eps=3e-40)
    torch.testing.assert_close(y, x * 3e-40**-0.5, rtol=1e-5, atol=0)


def test_a_python_float_is_rounded_to_nearest_in_any_mode():
    logits = tensor([[0.0]])
    with toward_zero():
        weights, _ = ops.route(logits, 1, scale=0.1)
    assert_same_bits(weights, tensor([[0.1]]))


def test_a_decode_step_that_is_made_under_flush_to_zero_keeps_its_eps():
    config = edge.DecodeStepConfig(16, 1, 2, 1, 8, 16, 8, rms_norm_eps=3e-40)
    module, (x, *rest) = edge.DecodeStep(config), edge.example_inputs(config, 2)
    with flush_to_zero():
        step = module.jit()
    inputs = (x * 1e-30, *rest)
    assert_same_bits(step.reference(*inputs)[1], module.jit().reference(*inputs)[1])

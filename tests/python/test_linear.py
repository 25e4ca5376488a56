import pytest
import torch
from helpers import DEVICE, assert_rounded, assert_same_bits, launches, randn

import isobit
from isobit import ops

E4M3, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def fp8_weights(rows, depth, codes=E4M3):
    w = (50 * torch.randn(rows, depth)).clamp(-240, 240).to(DEVICE, codes)
    return w, 4 ** torch.rand(-(-rows // 128), -(-depth // 128), device=DEVICE) / (100 * depth**0.5)


@pytest.mark.parametrize("bias_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_bias_and_a_residual_share_one_rounding(bias_dtype):
    x, w, bias = randn(2, 3, 40), randn(24, 40, scale=0.2), randn(24, dtype=bias_dtype)
    exact, residual = x.double() @ w.double().T + bias, randn(2, 3, 24)
    assert_rounded(ops.linear(x, w, bias=bias), exact, x.dtype)
    assert_rounded(ops.linear(x, w, residual, bias=bias), exact + residual, x.dtype)


def test_out_may_have_any_strides():
    x, w, bias = randn(2, 3, 40), randn(24, 40), randn(24)
    out = randn(3, 2, 30).transpose(0, 1)[..., :24]
    for more in ({}, {"bias": bias}):
        with launches(1):
            assert ops.linear(x, w, out=out, **more) is out
        assert_same_bits(out, ops.linear(x, w, **more))


def test_the_kernel_without_options_has_the_bits_of_gemm():
    x, w, residual = randn(3, 40), randn(24, 40), randn(3, 24)
    kernel = isobit.load("linear")
    assert_same_bits(kernel(x, w), ops.linear(x, w))
    assert_same_bits(kernel.with_options(residual=True)(x, w, residual), ops.linear(x, w, residual))


@pytest.mark.parametrize("codes", [E4M3, FNUZ], ids=str)
def test_fp8_quantises_each_block_of_a_token(codes):
    x, bias, (w, scale) = randn(2, 3, 200), randn(136), fp8_weights(136, 200, codes)
    x[..., 128:] *= 64
    pieces = []
    for piece in x.cpu().float().split(128, -1):
        step = piece.abs().amax(-1, keepdim=True) * torch.tensor(1 / torch.finfo(codes).max)
        pieces.append((piece * step.reciprocal()).to(codes).double() * step)
    spread = scale.cpu().repeat_interleave(128, 0).repeat_interleave(128, 1)[:136, :200]
    exact = torch.cat(pieces, -1) @ (w.cpu().double() * spread).T + bias.cpu()
    y = ops.linear(x, w, bias=bias, weight_scale=scale, block_shape=[128, 128])
    # Hopper's unit keeps 14 bits of an FP8 product's sum.
    assert (y.cpu() - exact).norm() < 2**-8 * exact.norm()
    assert_same_bits(ops.linear(x[1, 2], w, bias=bias, weight_scale=scale), y[1, 2])


def test_they_compile_into_one_graph():
    def layers(x, w, bias, codes, scale):
        y = ops.linear(x, w, bias=bias, out=torch.empty_like(x))
        return ops.linear(y, codes, weight_scale=scale)

    inputs = (randn(3, 40), randn(40, 40), randn(40), *fp8_weights(24, 40))
    compiled = torch.compile(layers, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*inputs), layers(*inputs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"bias": randn(5)}, r"bias shape mismatch: it is \[5\], but must be \[4\]"),
        (lambda: {"bias": randn(4).half()}, "bias is f16.*must be bf16 or f32"),
        (lambda: {"out": randn(2, 5)}, r"out shape mismatch.*must be \[2, 4\]"),
        (lambda: {"residual": randn(2, 4).float()}, "dtype mismatch: residual"),
        (lambda: {"weight_scale": randn(1, 1)}, "is for FP8 weights"),
        (lambda: {"weight": fp8_weights(4, 8)[0]}, r"needs a weight_scale of \[1, 1\]"),
        (
            lambda: {"weight": fp8_weights(4, 8)[0], "weight_scale": randn(4, 1)},
            r"weight_scale shape mismatch.*must be \[1, 1\]",
        ),
        (lambda: {"block_shape": [1, 32]}, "block_shape is"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        ops.linear(**{"x": randn(2, 8), "weight": randn(4, 8)} | change())

"""The copies and activations in Triton, written as serving engines write them."""

import torch
import triton
import triton.language as tl

Tensor = torch.Tensor


@triton.jit
def _silu_and_mul(x, out, width, x_stride, out_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    gate = tl.load(x + row * x_stride + column, mask=inside).to(tl.float32)
    up = tl.load(x + row * x_stride + width + column, mask=inside).to(tl.float32)
    tl.store(out + row * out_stride + column, gate * tl.sigmoid(gate) * up, mask=inside)


def silu_and_mul(x: Tensor, out: Tensor, block: int = 1024, warps: int = 4) -> Tensor:
    rows, width = out.shape
    _silu_and_mul[rows, triton.cdiv(width, block)](
        x, out, width, x.stride(0), out.stride(0), BLOCK=block, num_warps=warps
    )
    return out


@triton.jit
def _sigmoid_mul(x, gate, width, x_stride, gate_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    value = tl.load(x + row * x_stride + column, mask=inside).to(tl.float32)
    logit = tl.load(gate + row * gate_stride + column, mask=inside).to(tl.float32)
    tl.store(x + row * x_stride + column, value * tl.sigmoid(logit), mask=inside)


def sigmoid_mul(x: Tensor, gate: Tensor, block: int, warps: int) -> Tensor:
    rows, width = x.shape
    _sigmoid_mul[rows, triton.cdiv(width, block)](
        x, gate, width, x.stride(0), gate.stride(0), BLOCK=block, num_warps=warps
    )
    return x


@triton.jit
def _gate_add(hidden, weight, shared, final, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    products = tl.load(hidden + at, mask=inside, other=0).to(tl.float32)
    products *= tl.load(weight + column, mask=inside, other=0).to(tl.float32)
    extra = tl.load(shared + at, mask=inside).to(tl.float32)
    base = tl.load(final + at, mask=inside).to(tl.float32)
    tl.store(final + at, base + tl.sigmoid(tl.sum(products)) * extra, mask=inside)


def gate_add(hidden: Tensor, weight: Tensor, shared: Tensor, final: Tensor, warps: int) -> Tensor:
    rows, width = hidden.shape
    _gate_add[(rows,)](
        hidden, weight, shared, final, width, triton.next_power_of_2(width), num_warps=warps
    )
    return final


@triton.jit
def _copy_row(source, out, source_row, out_row, column, width):
    inside = column < width
    values = tl.load(source + source_row * width + column, mask=inside)
    tl.store(out + out_row * width + column, values, mask=inside)


@triton.jit
def _gather4(indices, a, a_out, b, b_out, c, c_out, d, d_out, k, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    source = tl.load(indices + row)
    _copy_row(d, d_out, source, row, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), width)
    if tl.program_id(1) == 0:
        few = tl.arange(0, 32)
        _copy_row(a, a_out, source, row, few, k)
        _copy_row(b, b_out, source, row, few, k)
        tl.store(c_out + row, tl.load(c + source))


def gather_spec_extras(
    indices: Tensor, *buffers: Tensor, block: int = 1024, warps: int = 4
) -> tuple[Tensor, ...]:
    """For contiguous buffers, and a top-k of at most 32."""
    rows = indices.shape[0]
    outputs = tuple(buffer.new_empty((rows, *buffer.shape[1:])) for buffer in buffers)
    pairs = [tensor for pair in zip(buffers, outputs, strict=True) for tensor in pair]
    k, width = buffers[0].shape[1], buffers[3].shape[1]
    _gather4[rows, triton.cdiv(width, block)](indices, *pairs, k, width, block, num_warps=warps)
    return outputs


@triton.jit
def _sum_slots(parts, out, width, SLOTS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    total = tl.zeros([BLOCK], tl.float32)
    for slot in tl.static_range(SLOTS):
        total += tl.load(parts + (row * SLOTS + slot) * width + column, mask=inside).to(tl.float32)
    tl.store(out + row * width + column, total, mask=inside)


def sum_slots(parts: Tensor, out: Tensor) -> Tensor:
    rows, slots, width = parts.shape
    _sum_slots[rows, triton.cdiv(width, 1024)](parts, out, width, slots, 1024)
    return out


@triton.jit
def _weigh_slots(parts, places, weights, out, width, SLOTS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    total = tl.zeros([BLOCK], tl.float32)
    for slot in tl.static_range(SLOTS):
        part = tl.load(parts + tl.load(places + row * SLOTS + slot) * width + column, mask=inside)
        total += tl.load(weights + row * SLOTS + slot) * part.to(tl.float32)
    tl.store(out + row * width + column, total, mask=inside)


def weigh_slots(parts: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum of its slots, whose results are at these places in `parts`."""
    (rows, slots), width = weights.shape, parts.shape[1]
    out = parts.new_empty(rows, width)
    _weigh_slots[rows, triton.cdiv(width, 1024)](parts, places, weights, out, width, slots, 1024)
    return out


@triton.jit
def _quantise(x, codes, scales, groups, row_step, step, WIDTH: tl.constexpr, GROUP: tl.constexpr):
    group = tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32)
    at = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside = group < groups
    values = tl.load(x + at, mask=inside[:, None], other=0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448
    tl.store(codes + at, (values / scale[:, None]).to(tl.float8e4nv), mask=inside[:, None])
    tl.store(scales + group // WIDTH * row_step + group % WIDTH * step, scale, mask=inside)


def quantise(x: Tensor, group: int, by_column: bool = False) -> tuple[Tensor, Tensor]:
    """A contiguous matrix as e4m3 codes and a scale for each group, many groups to a block.

    DeepGEMM wants the scales `by_column`, with each column aligned to 16 bytes.
    """
    codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    rows, width = len(x), x.shape[1] // group
    strides = (1, triton.cdiv(rows, 4) * 4) if by_column else (width, 1)
    scales = x.new_empty_strided((rows, width), strides, dtype=torch.float32)
    blocks = triton.cdiv(rows * width, 32)
    _quantise[(blocks,)](x, codes, scales, rows * width, *strides, width, group)
    return codes, scales


@triton.jit(repr=lambda _: "_interleaved_swiglu")
def interleaved_swiglu(tile):
    """An epilogue for a GEMM whose columns alternate gate and up."""
    gate, up = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
    return gate * tl.sigmoid(gate) * up

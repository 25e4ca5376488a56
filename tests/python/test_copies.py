import random

import pytest
import torch
from helpers import DEVICE, assert_same_bits, bytes_of, launches, randn, random_bytes, tensor

from isobit import ops

DTYPES = [
    torch.bool,
    torch.uint8,
    torch.float8_e4m3fn,
    torch.float8_e8m0fnu,
    torch.bfloat16,
    torch.int32,
    torch.float64,
    torch.complex64,
    torch.complex128,
]


def assert_gathered(outputs, indices, buffers):
    assert isinstance(outputs, tuple)
    for output, buffer in zip(outputs, buffers, strict=True):
        if buffer is None:
            assert output is None
        else:
            assert output.dtype == buffer.dtype
            assert torch.equal(bytes_of(output), bytes_of(buffer)[indices])


def spec_extras(pool, k, hidden):
    return (
        random_bytes(pool, k, dtype=torch.float32),
        random_bytes(pool, k, dtype=torch.int64),
        random_bytes(pool, dtype=torch.int64),
        None if hidden is None else random_bytes(pool, hidden, dtype=torch.bfloat16),
    )


@pytest.mark.parametrize(
    ("pool", "rows", "k", "hidden"),
    [
        (16, 8, 1, 7),
        (128, 128, 8, 1024),
        (257, 200, 16, 4097),
        (2048, 777, 8, 5120),
        (16, 8, 4, None),
    ],
)
def test_gather_spec_extras_is_one_launch(pool, rows, k, hidden):
    indices, buffers = torch.randint(pool, (rows,), device=DEVICE), spec_extras(pool, k, hidden)
    with launches(1):
        outputs = ops.gather_spec_extras(indices, *buffers)
    assert_gathered(outputs, indices, buffers)


def test_gather_takes_any_dtypes_ranks_and_lengths_in_one_launch():
    shapes = [(9,), (12, 5), (9, 2, 3), (30, 1, 1)]
    buffers = [random_bytes(*shapes[i % 4], dtype=dtype) for i, dtype in enumerate(DTYPES)]
    buffers.insert(2, None)
    indices = tensor([8, 0, -1, 3, 3, -9])
    with launches(1):
        outputs = ops.gather_rows(indices, *buffers)
    assert_gathered(outputs, indices, buffers)


INDICES = {
    "int32": lambda: tensor([5, -2, 0], torch.int32),
    "strided": lambda: tensor([5, 99, 1, 99, 5, 99])[::2],
    "two axes": lambda: tensor([[0, 1, 2], [3, -4, 5]]).T,
    "no axes": lambda: tensor(-3),
}


@pytest.mark.parametrize("kind", INDICES)
def test_gather_reads_strided_buffers_and_indices(kind):
    base, indices = randn(12, 6, 10), INDICES[kind]()
    buffers = [base[::2], base[:, 1:4, :7], base.transpose(0, 2), base[:1].expand(6, -1, -1)]
    assert_gathered(ops.gather_rows(indices, *buffers), indices, buffers)


def test_more_buffers_than_a_launch_holds():
    indices, buffers = tensor([2, 0]), [randn(3, 2) for _ in range(66)]
    blanks = [torch.zeros_like(buffer) for buffer in buffers]
    with launches(2):
        rows = ops.gather_rows(indices, *buffers)
    with launches(5):
        ops.scatter_rows(indices, *zip(rows, blanks, strict=True))
    assert_gathered(rows, indices, buffers)
    assert_gathered(rows, indices, blanks)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows, buffer: (rows.half(), buffer), r"dtype mismatch: rows\[17\]"),
        (lambda rows, buffer: (buffer[:2], buffer), r"overlaps.*rows\[17\]"),
    ],
)
def test_a_scatter_that_is_refused_in_a_later_launch_writes_nothing(spoil, message):
    pairs = [(randn(2, 2), torch.zeros_like(randn(3, 2))) for _ in range(17)]
    with launches(0), pytest.raises(ValueError, match=message):
        ops.scatter_rows(tensor([2, 0]), (None, None), *pairs[:16], spoil(*pairs[16]))
    assert not any(buffer.any() for _, buffer in pairs)


def test_gathered_rows_are_new_storage():
    buffer = randn(4, 8)
    original = buffer.clone()
    (rows,) = ops.gather_rows(torch.arange(4, device=DEVICE), buffer)
    rows.zero_()
    assert_same_bits(buffer, original)


def test_gather_of_nothing_launches_nothing():
    none, buffers = tensor([], torch.int64), spec_extras(4, 2, 8)
    with launches(0):
        assert_gathered(ops.gather_spec_extras(none, *buffers), none, buffers)
        assert ops.gather_rows(tensor([0])) == ()
        assert ops.gather_rows(tensor([0]), None, None) == (None, None)
        assert ops.gather_rows(tensor([0, 1]), randn(3, 0))[0].shape == (2, 0)


@pytest.mark.parametrize("pool", [0, 4])
def test_an_index_out_of_range_gathers_zeros(pool):
    (rows,) = ops.gather_rows(tensor([4, -5, 2**40]), randn(pool, 8))
    assert_same_bits(rows, torch.zeros(3, 8, dtype=torch.bfloat16))


def test_scatter_is_the_inverse_and_the_last_index_wins():
    indices = [3, -1, 3, 0, 5, 99, -7, -3]
    buffers = [random_bytes(6, 5, dtype=dtype) for dtype in DTYPES]
    buffers += [random_bytes(6, dtype=torch.int64), randn(6, 4, 8)[:, :2, :3]]
    pairs = [(random_bytes(8, *each.shape[1:], dtype=each.dtype), each) for each in buffers]
    expected = [bytes_of(buffer) for buffer in buffers]
    for (rows, _), wanted in zip(pairs, expected, strict=True):
        for row, index in zip(bytes_of(rows), indices, strict=True):
            if -6 <= index < 6:
                wanted[index] = row
    with launches(1):
        ops.scatter_rows(tensor(indices), *pairs)
    for buffer, wanted in zip(buffers, expected, strict=True):
        assert torch.equal(bytes_of(buffer), wanted)


def assert_padded(x, shape):
    padded = ops.pad(x, shape)
    expected = torch.zeros(*shape, x.element_size(), dtype=torch.uint8, device=DEVICE)
    expected[tuple(slice(size) for size in x.shape)] = bytes_of(x)
    assert padded.dtype == x.dtype
    assert padded.is_contiguous()
    assert torch.equal(bytes_of(padded), expected)
    assert x.numel() == 0 or padded.data_ptr() != x.data_ptr()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_pad_moves_bytes(dtype):
    assert_padded(random_bytes(3, 5, dtype=dtype), (4, 8))


@pytest.mark.parametrize(
    ("shape", "padded"),
    [((), ()), ((5,), (9,)), ((3, 4), (3, 4)), ((0, 4), (2, 4)), ((2, 0), (2, 3)), ((0,), (0,))],
)
def test_pad_at_the_edges(shape, padded):
    assert_padded(randn(*shape), padded)


def test_pad_of_random_ranks_and_views():
    chance = random.Random(0)
    for _ in range(25):
        rank = chance.randint(1, 5)
        x = randn(*(chance.randint(1, 5) for _ in range(rank)))
        x = x[tuple(slice(None, None, chance.choice([1, 1, 2])) for _ in range(rank))]
        x = x.permute(chance.sample(range(rank), rank)) if chance.random() < 0.3 else x
        assert_padded(x, [size + chance.choice([0, 0, 1, 3]) for size in x.shape])


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w[:, :, :100]], ids=["whole", "cut"])
def test_pad_stride_adds_256_bytes_to_a_row(dtype, view):
    w = view(randn(2, 3, 256, dtype=dtype))
    padded = ops.pad_stride(w)
    assert_same_bits(padded, w)
    assert padded.stride()[-2:] == (w.stride(-2) + 256 // dtype.itemsize, 1)
    assert padded.data_ptr() != w.data_ptr()


def test_pad_stride_otherwise_returns_its_argument():
    w = randn(256, 256)
    assert ops.pad_stride(w, enabled=False) is w
    for other in (randn(4, 200), w.T, w[:, ::2], w[0], w[:1].expand(3, -1)):
        assert ops.pad_stride(other) is other


AT, X = tensor([0, 1]), randn(4, 8)
P, I, O, H = spec_extras(4, 2, 8)  # noqa: E741
WRONG = {
    "indices is f32": lambda: ops.gather_rows(AT.float(), X),
    "indices can't be used": lambda: ops.gather_rows([0, 1], X),
    r"buffers\[1\] is bf16\[\]": lambda: ops.gather_rows(AT, X, X[0, 0]),
    r"buffers\[0\] can't be used": lambda: ops.gather_rows(AT, "rows"),
    r"buffers\[64\] can't be used": lambda: ops.gather_rows(AT, *[None] * 64, "rows"),
    "conjugation": lambda: ops.gather_rows(AT, tensor([1j, 2j]).conj()),
    "negation": lambda: ops.gather_rows(AT, tensor([1j, 2j]).conj().imag),
    "topk_p can't be used": lambda: ops.gather_spec_extras(AT, None, I, O, H),
    r"pairs\[0\] must be": lambda: ops.scatter_rows(AT, X),
    r"rows\[0\] shape mismatch": lambda: ops.scatter_rows(AT, (randn(3, 8), X)),
    r"dtype mismatch: rows\[0\]": lambda: ops.scatter_rows(AT, (randn(2, 8).half(), X)),
    "overlap": lambda: ops.scatter_rows(AT, (X[1:3], X)),
    r"shape \[4, 7\]": lambda: ops.pad(X, (4, 7)),
    r"shape \[4, 8, 1\]": lambda: ops.pad(X, (4, 8, 1)),
    "shape must be": lambda: ops.pad(X, (4.5, 8)),
    "shape .* too large": lambda: ops.pad(X, (2**62, 2**62)),
    "w can't be used": lambda: ops.pad_stride([[1.0]]),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_argument_is_named(message):
    with launches(0), pytest.raises(ValueError, match=message):
        WRONG[message]()

"""Inputs, comparisons and independent formulas that several test files use."""

import contextlib
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import isobit

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COMMAND = [sys.executable, "-m", "isobit"]

needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")

ACTIVATIONS = {
    "silu": lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "gelu": lambda x: F.gelu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "gelu_tanh": lambda x: F.gelu(x.chunk(2, -1)[0], approximate="tanh") * x.chunk(2, -1)[1],
    "swigluoai": lambda x: (
        (gate := x[..., 0::2].clamp(max=7))
        * (1.702 * gate).sigmoid()
        * (x[..., 1::2].clamp(-7, 7) + 1)
    ),
}


def randn(*shape, dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(shape) * scale).to(DEVICE, dtype)


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def random_bytes(*shape, dtype):
    """Any bit patterns, NaNs with payloads among them."""
    high = 2 if dtype == torch.bool else 256
    data = torch.randint(high, (*shape, dtype.itemsize), dtype=torch.uint8, device=DEVICE)
    return data.view(dtype).squeeze(-1)


def bytes_of(value):
    """The tensor with one more axis, that of each element's bytes."""
    compact = value.clone(memory_format=torch.contiguous_format).flatten()
    return compact.view(torch.uint8).view(*value.shape, value.element_size())


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(bytes_of(actual).cpu(), bytes_of(expected).cpu())


def assert_all_same_bits(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*pair)


def assert_rounded(actual, exact, dtype, slack=4e-6):
    """`actual` is the float64 value `exact`, but for f32 arithmetic and one rounding to `dtype`."""
    assert actual.dtype == dtype
    half_ulp = torch.finfo(dtype).eps / 2
    torch.testing.assert_close(actual.double(), exact, rtol=half_ulp + slack, atol=slack)


@contextlib.contextmanager
def launches(count):
    before = isobit.stats()["launches"]
    yield
    assert isobit.stats()["launches"] - before == count


def moe_inputs(tokens=5, experts=4, top_k=2, hidden=64, inner=48, dtype=torch.bfloat16):
    return (
        randn(tokens, hidden, dtype=dtype),
        randn(experts, 2 * inner, hidden, dtype=dtype, scale=hidden**-0.5),
        randn(experts, hidden, inner, dtype=dtype, scale=inner**-0.5),
        torch.rand(tokens, top_k, device=DEVICE),
        torch.randint(experts, (tokens, top_k), dtype=torch.int32, device=DEVICE),
    )


def run_python(script, *words, **options):
    """Runs a script in a new interpreter, and returns what it printed."""
    command = [sys.executable, "-c", script, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_command(*words, **options):
    command = [*COMMAND, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)

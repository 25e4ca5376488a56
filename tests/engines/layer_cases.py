"""What both engines' tests share: a layer's weights, its formula, and the plugin's loading."""

import contextlib
import tempfile
from pathlib import Path

import pytest
import tomllib
import torch
import torch.nn.functional as F

import isobit

EXPERTS, TOP_K, HIDDEN, WIDTH, MOST_TOKENS = 8, 2, 128, 256, 4
PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@contextlib.contextmanager
def installed_and_on(mode="experts"):
    """A checkout has no metadata, so this gives it the entry points that the wheel has."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        info = Path(folder, "isobit-0.dist-info")
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: isobit\nVersion: 0\n")
        groups = PROJECT["entry-points"].items()
        text = "".join(f"[{group}]\nisobit = {points['isobit']}\n" for group, points in groups)
        (info / "entry_points.txt").write_text(text)
        patch.syspath_prepend(folder)
        patch.setenv("ISOBIT_ENGINE", mode)
        yield


def randn(*shape, scale=1.0, dtype=torch.bfloat16):
    return (torch.randn(shape) * scale).to(dtype)


def inputs(tokens=MOST_TOKENS, dtype=torch.bfloat16):
    """Rows and logits. No two logits of a token are equal."""
    logits = torch.rand(tokens, EXPERTS).argsort() / 2 - 2
    return randn(tokens, HIDDEN, dtype=dtype), logits.to(dtype)


def weights(dtype=torch.bfloat16, rows=2 * WIDTH):
    w1 = randn(EXPERTS, rows, HIDDEN, scale=HIDDEN**-0.5, dtype=dtype)
    return w1, randn(EXPERTS, HIDDEN, WIDTH, scale=WIDTH**-0.5, dtype=dtype)


def fill_fp8(codes, scale):
    """Fills FP8 weights and their scales, and returns the weights that they stand for."""
    codes.data.copy_(torch.randn(codes.shape))
    scale.data.copy_((torch.rand(scale.shape) + 0.5) * codes.shape[2] ** -0.5)
    spread = scale.data.reshape(scale.shape + (1,) * (3 - scale.dim()))
    for axis in (1, 2):
        spread = spread.repeat_interleave(codes.shape[axis] // spread.shape[axis], axis)
    return codes.float() * spread


def fill(experts, is_fp8):
    """Gives a rank's experts random weights, and returns them."""
    found, names = experts.get_parameter, ("w13_weight", "w2_weight")
    if is_fp8:
        return [fill_fp8(found(name), found(f"{name}_scale_inv")) for name in names]
    return [w.copy_(randn(*w.shape, scale=w.shape[2] ** -0.5)) for w in map(found, names)]


def softmax_routing(logits):
    values, ids = logits.double().softmax(-1).topk(TOP_K)
    return values / values.sum(-1, keepdim=True), ids


def grouped_routing(logits, bias, scale):
    """DeepSeek-V3's, with the better of two groups."""
    scores = logits.double().sigmoid()
    ranked = (scores + bias).unflatten(1, (2, -1))
    groups = ranked.topk(2).values.sum(-1, keepdim=True)
    ranked = ranked.masked_fill(groups < groups.amax(1, keepdim=True), -torch.inf)
    ids = ranked.flatten(1).topk(TOP_K).indices
    values = scores.gather(1, ids)
    return scale * values / values.sum(-1, keepdim=True), ids


def halves(function):
    return lambda y: function(*y.chunk(2, -1))


def oai(gate, up, alpha, limit):
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)


FORMULAS = {
    "silu": halves(lambda g, u: F.silu(g) * u),
    "gelu_tanh": halves(lambda g, u: F.gelu(g, approximate="tanh") * u),
    "limit": halves(lambda g, u: F.silu(g.clamp(max=0.5)) * u.clamp(-0.5, 0.5)),
    "limit_after": halves(lambda g, u: F.silu(g).clamp(max=0.5) * u.clamp(-0.5, 0.5)),
    "gpt_oss": lambda y: oai(y[..., 0::2], y[..., 1::2], 1.702, 7),
    "minimax": halves(lambda g, u: oai(g, u, 1.5, 0.5)),
    "situ": halves(lambda g, u: g.tanh() * g.sigmoid() * 2 * (u / 2).tanh()),
    "relu2": lambda y: y.relu().square(),
}


def exact_layer(x, w1, w2, routing, formula="silu", biases=None, on_input=False):
    shares, ids = routing
    shares = shares.double()[..., None]
    b1, b2 = [each.double()[ids] for each in biases] if biases else (0, 0)
    first = torch.einsum("th,tsnh->tsn", x.double(), w1.double()[ids])
    activated = FORMULAS[formula]((first * shares if on_input else first) + b1)
    parts = torch.einsum("tsi,tshi->tsh", activated, w2.double()[ids]) + b2
    return (parts if on_input else parts * shares).sum(1)


def as_sent(rows, is_fp8):
    """The rows and their scales, as DeepEP delivers them."""
    if not is_fp8:
        return rows, None
    blocks = rows.float().unflatten(-1, (-1, 128))
    scale = blocks.abs().amax(-1) / 448
    return (blocks / scale[..., None]).flatten(-2).to(torch.float8_e4m3fn), scale


class LowLatency:
    """DeepEP's low-latency mode, for one of two ranks that gets only this batch's tokens."""

    def __init__(self, rank):
        self.experts = torch.arange(EXPERTS).chunk(2)[rank]

    def dispatch(self, x, ids, is_fp8):
        rows = x.new_full((len(self.experts), 2 * MOST_TOKENS, HIDDEN), torch.nan)
        chosen = (ids == self.experts[:, None, None]).any(-1)
        for batch, tokens in zip(rows, chosen, strict=True):
            batch[: tokens.sum()] = x[tokens]
        return *as_sent(rows, is_fp8), chosen.sum(1).int()

    def combine(self, results, ids, shares):
        total = torch.zeros(len(ids), HIDDEN)
        for batch, expert in zip(results, self.experts, strict=True):
            tokens, slots = (ids == expert).nonzero().T
            total[tokens] += shares[tokens, slots, None] * batch[: len(tokens)]
        return total


def assert_near(actual, exact, is_fp8=False):
    """Within a few roundings: bf16 keeps 8 bits, and FP8 activations 4."""
    assert actual.shape == exact.shape
    assert (actual.double() - exact).norm() / exact.norm() < (2**-4 if is_fp8 else 2**-7)


def binaries():
    return sum(isobit.stats()[name] for name in ("compiles", "disk_hits", "bundle_hits"))

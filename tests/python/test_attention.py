"""ops.attention, against float64 and against itself."""

import random

import pytest
import torch
from helpers import DEVICE, assert_same_bits, randn, tensor

from isobit import ops
from isobit.ops._attention import bind_attention

NAN = float("nan")
UNITS = ["host", "sm_80", "sm_90a", "gfx90a", "gfx942"]


def sequence(length, heads=4, kv_heads=2, width=64, dtype=torch.bfloat16, scale=1.0):
    q = randn(length, heads, width, dtype=dtype, scale=scale)
    return q, *(randn(length, kv_heads, width, dtype=dtype) for _ in "kv")


def paged(chunks, page=16, seed=0, spare_rows=0):
    """The arguments for rows [first, last) of each (sequence, first, last), in shuffled pages.

    Every slot that holds no key is NaN, and every unused entry of the table is out of range.
    """
    counts = [-(-last // page) for _, _, last in chunks]
    order = list(range(sum(counts) + 2))
    random.Random(seed).shuffle(order)
    q, k, _ = chunks[0][0]
    caches = k.new_full((2, len(order), page, *k.shape[1:]), NAN)
    table = torch.full((len(chunks), max(counts) + 3), 2**30, dtype=torch.int32, device=DEVICE)
    for b, ((_, *cached), _, last) in enumerate(chunks):
        table[b, : counts[b]] = tensor([order.pop() for _ in range(counts[b])])
        keys = torch.arange(last, device=DEVICE)
        caches[:, table[b, keys // page].long(), keys % page] = torch.stack(cached)[:, :last]
    rows = [whole[0][first:last] for whole, first, last in chunks]
    starts = tensor([0, *map(len, rows)]).cumsum(0).int()
    rows.append(q.new_full((spare_rows, *q.shape[1:]), NAN))
    return torch.cat(rows), *caches, table, tensor([c[2] for c in chunks], torch.int32), starts


def on(target, *tensors, scale=None, window=None, softcap=None, sinks=None):
    """What the reference gives for a call of ops.attention."""
    call, kernel, arguments = bind_attention((scale, window, softcap), *tensors, sinks, None)
    return call.reference(kernel, arguments, target)[0]


def in_float64(whole, first, scale=None, window=None, softcap=None, sinks=None, flash=False):
    """With `flash`, it has FlashAttention's two roundings: of the weights, and of the result."""
    dtype, (length, heads, width) = whole[0].dtype, whole[0].shape
    q, k, v = (each.double().repeat_interleave(heads // each.shape[1], 1) for each in whole)
    scores = torch.einsum("tnd,knd->ntk", q[first:], k) * (scale or width**-0.5)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    positions = torch.arange(length, device=DEVICE)
    age = positions[first:, None] - positions
    scores = scores.masked_fill((age < 0) | (age >= (window or length)), -torch.inf)
    peak = scores.amax(-1, keepdim=True)
    weights = (scores - peak).exp()
    mass = weights.sum(-1, keepdim=True)
    if sinks is not None:
        mass += (sinks.double()[:, None, None] - peak).exp()
    y = torch.einsum("ntk,knd->tnd", (weights.to(dtype).double() if flash else weights) / mass, v)
    return y.to(dtype).double() if flash else y


def error_of(actual, exact):
    return (actual.double() - exact).square().mean().sqrt().item()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"scale": 2.0}, {}),
        ({"scale": 6.0, "width": 128, "kv_heads": 1}, {"window": 100, "sinks": True}),
        ({"dtype": torch.float16, "scale": 3.0}, {"softcap": 5.0, "scale": 0.2}),
    ],
)
def test_it_is_as_close_to_float64_as_flash_attention_and_has_the_references_bits(shape, options):
    whole = sequence(1100, **shape)
    if "sinks" in options:
        options = {**options, "sinks": randn(4, scale=8.0)}
    arguments = paged([(whole, 1010, 1100)])
    exact = in_float64(whole, 1010, **options)
    allowed = 1.1 * error_of(in_float64(whole, 1010, flash=True, **options), exact)
    assert_same_bits(ops.attention(*arguments, **options), on("", *arguments, **options))
    for target in UNITS:
        assert error_of(on(target, *arguments, **options), exact) <= allowed


def test_f32_keeps_its_precision_at_any_width():
    whole = sequence(70, width=20, dtype=torch.float32)
    y = ops.attention(*paged([(whole, 0, 70)]))
    torch.testing.assert_close(y.double(), in_float64(whole, 0), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("target", [None, "sm_90a", "gfx90a"])
@pytest.mark.parametrize("window", [None, 70])
def test_a_tokens_bits_depend_on_its_sequence_alone(target, window):
    def run(*arguments):
        if target:
            return on(target, *arguments, window=window)
        return ops.attention(*arguments, window=window)

    # Scores are far enough apart for peaks to move within a segment.
    one, other = sequence(600, 2, 1, scale=5.0), sequence(90, 2, 1)
    whole = run(*paged([(one, 0, 600)]))
    assert whole.isfinite().all()
    draw = random.Random(1)
    for seed, first in enumerate([0, 63, 64, 511, 512, 599, *draw.sample(range(600), 4)]):
        last = min(first + draw.choice([1, 1, 7, 40]), 600)
        ahead = draw.randrange(3)
        chunks = [(other, 90 - ahead, 90), (one, first, last), (other, 30, 31)]
        y = run(*paged(chunks, draw.choice([1, 16, 100]), seed, spare_rows=2))
        assert_same_bits(y[ahead:-3], whole[first:last])
        assert not y[-2:].any()


def test_a_key_that_a_token_does_not_see_may_hold_anything():
    whole = sequence(40)
    clean = ops.attention(*paged([(whole, 0, 40)]), window=70)
    whole[1][30], whole[2][20] = NAN, torch.inf
    y = ops.attention(*paged([(whole, 0, 40)]), window=70)
    assert_same_bits(y[:20], clean[:20])
    assert not y[20:].isfinite().any()


def test_any_strides_and_out():
    q, k, v, *rest = paged([(sequence(80), 50, 80)])
    expected = ops.attention(q, k, v, *rest)
    heads_first = k.transpose(1, 2).contiguous().transpose(1, 2)
    slots_last = v.transpose(1, 3).contiguous().transpose(1, 3)
    out = q.new_empty(30, 4, 65)[..., 1:]
    assert ops.attention(q, heads_first, slots_last, *(e.long() for e in rest), out=out) is out
    assert_same_bits(out, expected)


def test_time_follows_the_lengths_and_a_length_stays_within_the_table():
    q, k, v, table, lengths, starts = paged([(sequence(16), 10, 16)])
    expected = ops.attention(q, k, v, table, lengths, starts)
    # Walking these 2^40 keys would never end.
    endless = table[:, :1].expand(1, 2**36)
    assert_same_bits(ops.attention(q, k, v, endless, lengths, starts), expected)
    absurd = ops.attention(q, k, v, table[:, :1], tensor([2**60]), starts)
    assert_same_bits(absurd[-1], expected[-1])
    assert not ops.attention(q, k, v, table, -lengths, starts).any()


def test_empty_calls():
    q, k, v, table, lengths, starts = paged([(sequence(5), 0, 5)])
    assert ops.attention(q[:0], k, v, table, lengths, starts * 0).shape == (0, 4, 64)
    assert ops.attention(q[:, :0], k, v, table, lengths, starts).shape == (5, 0, 64)
    assert not ops.attention(q, k[:0], v[:0], table[:0], lengths[:0], starts[:1]).any()


def test_it_can_be_traced():
    arguments = paged([(sequence(20), 0, 20)])
    traced = torch.compile(ops.attention, backend="eager", fullgraph=True)
    assert_same_bits(traced(*arguments, window=70), ops.attention(*arguments, window=70))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q", lambda q: q[0], r"q is bf16\[4, 64\], but must be \[tokens, heads, width\]"),
        ("q", lambda q: q[:, :3], "3 query heads don't group onto 2 KV heads"),
        ("k_cache", lambda k: k[..., :32], "k_cache shape mismatch"),
        ("k_cache", lambda k: k.half(), "dtype mismatch: k_cache"),
        ("v_cache", lambda v: v[1:], "v_cache shape mismatch"),
        ("block_table", lambda t: t[0], r"must be \[sequences, pages\]"),
        ("block_table", lambda t: t.float(), "must be i32 or i64"),
        ("kv_lengths", lambda n: n.repeat(2), r"kv_lengths shape mismatch.* must be \[1\]"),
        ("query_starts", lambda n: n[1:], r"query_starts shape mismatch.* must be \[2\]"),
        ("sinks", lambda _: randn(3), "sinks shape mismatch"),
        ("out", lambda _: randn(5, 4, 32), "out shape mismatch"),
        ("scale", lambda _: -1.0, "scale must be None or a number"),
        ("softcap", lambda _: NAN, "softcap must be None or a number"),
        ("window", lambda _: 0, "window must be None or a whole number"),
        ("window", lambda _: 1.5, "window must be None or a whole number"),
    ],
)
def test_bad_arguments_are_named(name, change, message):
    names = ("q", "k_cache", "v_cache", "block_table", "kv_lengths", "query_starts")
    arguments = dict(zip(names, paged([(sequence(5), 0, 5)]), strict=True))
    arguments[name] = change(arguments.get(name))
    with pytest.raises(ValueError, match=message):
        ops.attention(**arguments)

"""Packing, unpacking, and packed weights in `linear` and in a user's kernel."""

import copy
import functools
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import DEVICE, assert_rounded, assert_same_bits, needs_gpu, randn, random_bytes
from packed_cases import int4, mxfp4, nvfp4

import isobit
from isobit import ops

BF16 = torch.bfloat16
SHAPE = (2, 48, 360)
FORMATS = {
    "mxfp4": mxfp4,
    "nvfp4": functools.partial(nvfp4, parts=2),
    "int4": int4,
    "symmetric": functools.partial(int4, has_zeros=False, group=128, dtype=torch.float16),
    **{name: functools.partial(int4, format=name) for name in ("gptq", "gptq_v2", "awq")},
}


def packed(weights, **more):
    weights = weights.to(DEVICE)
    return isobit.pack(weights.codes, **weights.keywords | more)


def assert_same_values(actual, expected):
    """Bit for bit, but for the payloads of NaNs."""
    assert torch.equal(actual.isnan(), expected.isnan().to(DEVICE))
    assert_same_bits(
        actual.masked_fill(actual.isnan(), 0), expected.masked_fill(expected.isnan(), 0)
    )


def with_changes(index, value):
    w = randn(*SHAPE, scale=0.02)
    w[index] = value
    return w


BF16_CASES = {
    "trained": (lambda: randn(*SHAPE, scale=0.02), "lossless"),
    "zeros": (lambda: randn(*SHAPE) * 0, "lossless"),
    "dead rows": (lambda: with_changes((0, slice(5, 9)), 0), "lossless"),
    "an outlier": (lambda: with_changes((1, 7, 359), 1e30), "lossless"),
    "an infinity": (lambda: with_changes((1, 7, 0), -torch.inf), "lossless"),
    "many outliers": (lambda: with_changes((1, slice(None), 3), 1e30), "plain"),
    "a NaN": (lambda: with_changes((1, 47, 3), torch.nan), "plain"),
    "random bits": (lambda: random_bytes(*SHAPE, dtype=BF16), "plain"),
    "narrow": (lambda: randn(48, 8), "plain"),
    "a vector": (lambda: randn(360), "plain"),
    "a number": (lambda: randn(), "plain"),
    "empty": (lambda: randn(0, 48, 360), "lossless"),
    "transposed": (lambda: randn(360, 48).T, "lossless"),
    "four axes": (lambda: randn(2, *SHAPE).transpose(0, 1), "lossless"),
}


@pytest.mark.parametrize("case", BF16_CASES)
def test_any_bf16_tensor_comes_back_and_takes_no_more_room(case):
    make, format = BF16_CASES[case]
    w = make()
    p = isobit.pack(w)
    assert (p.format, p.shape) == (format, w.shape)
    assert p.nbytes <= w.nbytes * (0.83 if format == "lossless" else 1)
    assert_same_bits(isobit.unpack(p), w)


@pytest.mark.parametrize("name", FORMATS)
def test_published_codes_unpack_to_their_values(name):
    weights = FORMATS[name](*SHAPE)
    p = packed(weights)
    assert p.shape == SHAPE
    assert p.nbytes < 0.64 * weights.exact.numel()
    dtype = torch.float16 if name == "symmetric" else BF16
    assert_same_bits(isobit.unpack(p), weights.exact.float().to(dtype))
    assert_same_bits(isobit.unpack(p[1]), isobit.unpack(p)[1])


def test_every_mxfp4_scale_byte_in_each_dtype(dtype):
    weights = mxfp4(4, 2048, exponents=torch.arange(256).view(4, 64))
    assert_same_values(isobit.unpack(packed(weights), dtype), weights.exact.to(dtype))


def test_other_spellings_of_the_same_tensors():
    weights = mxfp4(2, 48, 64)
    codes, scales = weights.codes, weights.keywords["scales"]
    spellings = [
        (codes.unflatten(-1, (2, 16)), scales),
        (codes.view(torch.int8), scales.view(torch.float8_e8m0fnu)),
        (codes.view(torch.float4_e2m1fn_x2), scales),
    ]
    for codes, scales in spellings:
        p = isobit.pack(codes.to(DEVICE), "mxfp4", scales=scales.to(DEVICE))
        assert_same_bits(isobit.unpack(p), weights.exact.to(BF16))

    weights = int4(*SHAPE, has_zeros=False)
    eights = torch.full((2, 48, 12), 8, dtype=torch.uint8, device=DEVICE)
    p = packed(weights._replace(codes=weights.codes.view(torch.uint8)), zeros=eights)
    assert_same_bits(isobit.unpack(p), weights.exact.to(BF16))

    weights = nvfp4(*SHAPE)
    whole = weights.keywords["global_scale"].to(DEVICE)
    assert_same_bits(
        *(isobit.unpack(packed(weights, global_scale=g)) for g in (whole, whole[:, 0]))
    )
    assert_same_bits(
        isobit.unpack(packed(weights, global_scale=float(whole[0])))[0],
        weights.exact[0].float().to(BF16),
    )


def test_the_group_of_int4_may_be_named_or_a_whole_row():
    for group, more in ((120, {"group_size": 120}), (360, {})):
        weights = int4(*SHAPE, group=group, has_zeros=False)
        assert_same_bits(isobit.unpack(packed(weights, **more)), weights.exact.to(BF16))


def test_act_order_is_refused_by_name():
    weights, groups = int4(*SHAPE, format="gptq"), torch.arange(360, device=DEVICE) // 32
    assert packed(weights, g_idx=groups).format == "int4"
    with pytest.raises(ValueError, match="act-order"):
        packed(weights, g_idx=groups.flip(0))


def test_repacking_keeps_the_storage_or_changes_nothing():
    first, second = randn(*SHAPE), randn(*SHAPE)
    p = isobit.pack(first)
    address = p.storage.data_ptr()
    assert isobit.pack(second, out=p) is p
    isobit.pack(first[1], out=p[0])
    expected = torch.stack((first[1], second[1]))
    assert p.storage.data_ptr() == address
    assert_same_bits(isobit.unpack(p), expected)
    with pytest.raises(ValueError, match="too irregular"):
        isobit.pack(with_changes((1, 0, 0), torch.nan), out=p)
    assert_same_bits(isobit.unpack(p), expected)
    with pytest.raises(
        ValueError, match=r"are mxfp4\[2, 48, 360\], but the storage is for lossless"
    ):
        packed(mxfp4(*SHAPE), out=p)


def test_experts_move_as_rows_of_the_storage():
    weights = int4(*SHAPE)
    p = packed(weights)
    swapped = p.with_storage(p.storage.flip(0))
    for same in (swapped, copy.deepcopy(swapped), pickle.loads(pickle.dumps(swapped))):
        assert_same_bits(isobit.unpack(same), weights.exact.flip(0).to(BF16))


def test_another_release_refuses_a_saved_layout():
    saved = pickle.dumps(isobit.pack(randn(*SHAPE)))
    version = isobit.__version__.encode()
    with pytest.raises(ValueError, match="pack them again"):
        isobit.unpack(pickle.loads(saved.replace(b'"' + version, b'"' + b"9" * len(version))))


def test_numpy_arrays_pack_too():
    w = np.random.default_rng(0).standard_normal(SHAPE).astype(ml_dtypes.bfloat16)
    assert isobit.unpack(isobit.pack(w)).tobytes() == w.tobytes()


@pytest.mark.parametrize("name", ["lossless", "plain", "mxfp4", "int4"])
def test_linear_has_the_bits_of_the_unpacked_weights(name):
    x, bias, w = randn(2, 3, 360), randn(48), randn(48, 360)
    if name == "plain":
        w[:, 0] = 1e30
    p = packed(FORMATS[name](*SHAPE))[1] if name in FORMATS else isobit.pack(w)
    assert p.format == name
    assert_same_bits(ops.linear(x, p, bias=bias), ops.linear(x, isobit.unpack(p), bias=bias))


def test_the_global_scale_multiplies_the_product_before_the_bias():
    x, bias, weights = randn(3, 360), randn(48), nvfp4(48, 360, parts=2).to(DEVICE)
    exact = x.double() @ weights.exact.T + bias
    assert_rounded(ops.linear(x, packed(weights), bias=bias), exact, BF16, 2e-5)


COLUMN_SUMS = """kernel sums<F>(w: F[E, N, K], factor: f32[N]) -> (y: f32[E, K]) {
  y[e, k] = sum(n: w[e, n, k] * factor[n])
}"""


def test_any_kernel_takes_lossless_weights():
    kernel, w, factor = isobit.kernel(COLUMN_SUMS), randn(*SHAPE), randn(48).float()
    p, expected = isobit.pack(w), kernel(w, factor)
    assert_same_bits(kernel(p, factor), expected)
    assert_same_bits(kernel.reference(p, factor), expected)
    w[..., 0] = 1e30
    assert_same_bits(kernel(isobit.pack(w), factor), kernel(w, factor))
    with pytest.raises(ValueError, match="only bf16"):
        kernel(packed(mxfp4(*SHAPE)), factor)
    with pytest.raises(ValueError, match=r"b is \[48, 360\], but a makes K = 358"):
        isobit.load("gemm")(randn(1, 358), p[0])


class Model(torch.nn.Module):
    sums = isobit.kernel(COLUMN_SUMS)

    def forward(self, x, codes, lossless):
        y = ops.linear(x, codes, bias=x[0, :48])
        return y, isobit.unpack(codes), self.sums(lossless, y[0].float())


def test_tracers_follow_packed_weights():
    inputs = (randn(3, 360), packed(mxfp4(*SHAPE))[0], isobit.pack(randn(*SHAPE)))
    compiled = torch.compile(lambda x, p: ops.linear(x, p), fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*inputs[:2]), ops.linear(*inputs[:2]))
    exported = torch.export.export(Model(), inputs).module()
    for pair in zip(exported(*inputs), Model()(*inputs), strict=True):
        assert_same_bits(*pair)


@needs_gpu
def test_a_graph_sees_weights_that_are_packed_again():
    x, w, graph = randn(3, 360), randn(48, 360), torch.cuda.CUDAGraph()
    p = isobit.pack(randn(48, 360))
    with torch.cuda.graph(graph):
        y = ops.linear(x, p)
    isobit.pack(w, out=p)
    graph.replay()
    assert_same_bits(y, ops.linear(x, w))


@pytest.mark.parametrize(
    ("name", "keyword", "change", "message"),
    [
        ("mxfp4", "scales", lambda s: s[..., :11], r"must be \[2, 48, 12\], for groups of 32"),
        ("mxfp4", "scales", lambda s: s.float(), "must be u8 or e8m0"),
        ("mxfp4", "scales", lambda _: None, "needs scales"),
        ("mxfp4", "global_scale", lambda _: 1.0, "has no global_scale"),
        ("mxfp4", "format", lambda _: "fp4", "must be lossless, mxfp4"),
        ("nvfp4", "scales", lambda s: s.view(torch.uint8), "must be e4m3"),
        ("nvfp4", "scales", lambda s: s[0], r"must be \[2, 48, 23\]"),
        ("nvfp4", "global_scale", lambda g: g.flatten(), r"must be \[2\], or have one more axis"),
        ("nvfp4", "global_scale", lambda _: None, "needs a global_scale"),
        ("int4", "scales", lambda s: s[..., :7], r"must be \[2, 48, 3\], for groups of 128"),
        ("int4", "scales", lambda s: s.float(), "must be bf16 or f16"),
        ("int4", "zeros", lambda z: z.mT, r"zeros shape mismatch.*must be \[2, 6, 12\]"),
        ("int4", "group_size", lambda _: 64, r"must be \[2, 48, 6\]"),
        ("int4", "group_size", lambda _: "32", "must be a positive size, not '32'"),
        ("int4", "codes", lambda c: c.to(torch.int8), "must be i32 or u8"),
        ("int4", "codes", lambda c: c[0, 0], "must be 2D, or 3D"),
        ("gptq", "scales", lambda s: s[..., :40], r"must be \[2, 12, 48\]"),
        ("awq", "zeros", lambda _: None, "awq needs zeros"),
    ],
)
def test_a_wrong_tensor_is_told_the_right_shape_or_dtype(name, keyword, change, message):
    weights = FORMATS[name](*SHAPE).to(DEVICE)
    keywords = {"codes": weights.codes, **weights.keywords}
    keywords[keyword] = change(keywords.get(keyword))
    with pytest.raises(ValueError, match=message):
        isobit.pack(keywords.pop("codes"), **keywords)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: isobit.pack(randn(4, 4).half()), "must be bf16"),
        (lambda p: isobit.pack(randn(48, 360), out=p.storage), "out must be what pack"),
        (lambda p: isobit.unpack(p, torch.float16), "must be bf16"),
        (lambda p: isobit.unpack(p.with_storage(p.storage[16:])), "last axis of 28352"),
        (lambda p: p[0], "only a leading axis"),
        (lambda p: ops.linear(randn(1, 358), p), r"it is \[48, 360\], but must be \[48, 358\]"),
        (lambda p: ops.linear(randn(1, 360).half(), p), "weight is bf16"),
        (lambda p: ops.rms_norm(randn(1, 360), p), "it is Packed"),
    ],
)
def test_a_misuse_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(isobit.pack(randn(48, 360)))

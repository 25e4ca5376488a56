"""A call of each operation and of each of its options, on inputs that never change."""

import hashlib
import itertools
from unittest import mock

import ml_dtypes
import numpy as np

import isobit
from isobit import _planning, ops

# One target of each matrix unit.
UNITS = {
    "portable": "host",
    "ampere": "sm_80",
    "hopper": "sm_90a",
    "blackwell": "sm_100",
    "cdna2": "gfx90a",
    "cdna3": "gfx942",
}
DTYPES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32}
T, E, S, H, WIDTH = 5, 4, 2, 144, 160


class Inputs:
    """Values that come from a hash, and so don't depend on NumPy's version."""

    def __init__(self, dtype):
        self.dtype = dtype
        self._count = itertools.count()

    def _words(self, shape):
        seed = str(next(self._count)).encode()
        data = hashlib.shake_128(seed).digest(2 * int(np.prod(shape)))
        return np.frombuffer(data, "<i2").reshape(shape)

    def __call__(self, *shape, scale=2.0, dtype=None):
        return (self._words(shape) * np.float32(scale / 32768)).astype(dtype or self.dtype)

    def indices(self, *shape, low=0, high, dtype=np.int32):
        return (self._words(shape) % (high - low) + low).astype(dtype)


def _experts(x, codes=None, scales=None, mapped=False, biased=False, weights=np.float32, **options):
    size = 200.0 if codes else 0.2
    w1, w2 = x(E, 2 * WIDTH, H, scale=size, dtype=codes), x(E, H, WIDTH, scale=size, dtype=codes)
    if codes:
        shapes = {
            "block": [(E, 3, 2), (E, 2, 2)],
            "channel": [(E, 2 * WIDTH, 1), (E, H, 1)],
            "tensor": [(E,), (E,)],
        }[scales]
        for name, shape in zip(("w1_scale", "w2_scale"), shapes, strict=True):
            options[name] = x(*shape, scale=0.002, dtype=np.float32)
        options["block_shape"] = [128, 128] if scales == "block" else None
    if mapped:
        options["expert_map"] = np.array([3, -1, 0, 1, -1, 2], np.int32)
    if biased:
        options |= {"w1_bias": x(E, 2 * WIDTH), "w2_bias": x(E, H, dtype=np.float32)}
    ids = x.indices(T, S, low=-1, high=6 if mapped else E)
    return ops.fused_experts(x(T, H), w1, w2, x(T, S, dtype=weights), ids, **options)


def _scatter(x):
    buffer = x(7, 9)
    ops.scatter_rows(x.indices(9, low=-7, high=7), (x(9, 9), buffer))
    return buffer


def _bare_dot(x, dtype=None):
    """Its f32 results show each unit's rounding, which a cast to 16 bits mostly hides."""
    product = isobit.kernel("""kernel product<F>(a: F[M, K], b: F[N, K]) -> (y: f32[M, N]) {
      y[m, n] = dot(k: a[m, k], b[n, k])
    }""")
    a, b = (x(16, H, dtype=np.float32) for _ in range(2))
    return product(*((each * each * each).astype(dtype or x.dtype) for each in (a, b)))


def _moe(**options):
    return lambda x: _experts(x, **options)


E4M3, FNUZ = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz
GATED = ["silu", "gelu", "gelu_tanh", "swigluoai"]

WITH_DOTS = {
    "dot": _bare_dot,
    "dot/e4m3": lambda x: _bare_dot(x, E4M3),
    "linear": lambda x: ops.linear(x(T, H), x(24, H)),
    "linear/residual": lambda x: ops.linear(x(T, H), x(24, H), x(T, 24)),
    "swiglu_mlp": lambda x: ops.swiglu_mlp(x(T, H), x(80, H, scale=0.2), x(H, 40), x(T, H)),
    **{f"fused_experts/{name}": _moe(activation=name) for name in GATED},
    "fused_experts/on_input": _moe(apply_router_weight_on_input=True, weights=None),
    "fused_experts/mapped_biased": _moe(mapped=True, biased=True, activation="swigluoai"),
    **{f"fused_experts/e4m3_{s}": _moe(codes=E4M3, scales=s) for s in ("block", "channel")},
    "fused_experts/e4m3_tensor": _moe(codes=E4M3, scales="tensor", mapped=True, biased=True),
    "fused_experts/e4m3fnuz": _moe(codes=FNUZ, scales="block", activation="gelu_tanh"),
}

# These have the same bits under every matrix unit.
WITHOUT_DOTS = {
    **{
        f"{n}_and_mul": lambda x, n=n: getattr(ops, f"{n}_and_mul")(x(T, 70, scale=9))
        for n in GATED
    },
    "sigmoid_mul": lambda x: ops.sigmoid_mul(x(T, 48), x(T, 3, 16)),
    "fused_gate_sigmoid_mul_add": lambda x: ops.fused_gate_sigmoid_mul_add(
        x(T, H), x(H, scale=0.2), x(T, H), x(T, H)
    ),
    "rms_norm": lambda x: ops.rms_norm(x(T, H), x(H), 1e-5),
    "rms_norm/strided": lambda x: ops.rms_norm(x(3, 4, H)[:, :2], x(H)),
    "add_rms_norm": lambda x: ops.add_rms_norm(x(T, H), x(T, H), x(H)),
    "rope": lambda x: ops.rope(x(T, 4, 16), x(T, 2, 16), x(T, 16), x(T, 16)),
    "qk_norm_rope": lambda x: ops.qk_norm_rope(
        x(T, 4, 16), x(T, 2, 16), x(T, 16), x(T, 16), x(16), x(16)
    ),
    "decode_attention": lambda x: ops.decode_attention(
        x(2, 4, 16), x(2, 2, 16), x(2, 2, 16), x(2, 2, 70, 16), x(2, 2, 70, 16), x(2, 71)
    ),
    "route": lambda x: ops.route(x(T, 16), 4),
    "route/plain": lambda x: ops.route(x(T, 16), 4, renormalize=False, scale=0.1),
    "route/grouped": lambda x: ops.route(
        x(T, 16), 3, scoring="sigmoid", bias=x(16), groups=4, top_groups=2, scale=2.5
    ),
    "gather_rows": lambda x: ops.gather_rows(x.indices(6, low=-7, high=7), x(7, 9), x(7)),
    "gather_spec_extras": lambda x: ops.gather_spec_extras(
        x.indices(6, high=7),
        x(7, 2, dtype=np.float32),
        x.indices(7, 2, high=99, dtype=np.int64),
        x.indices(7, high=99, dtype=np.int64),
        x(7, 9),
    ),
    "scatter_rows": _scatter,
    "pad": lambda x: ops.pad(x(2, 3, 5), (3, 3, 8)),
    "pad_stride": lambda x: ops.pad_stride(x(2, 3, 256)),
}


def _hash(results):
    digest = hashlib.sha256()
    for result in results if isinstance(results, tuple) else (results,):
        digest.update(f"{result.dtype} {result.shape}".encode() + result.tobytes())
    return digest.hexdigest()[:16]


def compiled_hashes(name):
    """By dtype, of what the operation gives on the host."""
    call = (WITH_DOTS | WITHOUT_DOTS)[name]
    return {label: _hash(call(Inputs(dtype))) for label, dtype in DTYPES.items()}


def reference_hashes(name, unit):
    """By dtype, of what the reference makes of the kernel that the operation plans."""
    results = []
    plan = _planning.Call.plan

    def interpret(call, kernel, arguments):
        results.append(call.reference(kernel, arguments, UNITS[unit]))
        return plan(call, kernel, arguments)

    with mock.patch.object(_planning.Call, "plan", interpret):
        for dtype in DTYPES.values():
            _planning._dispatcher.forget_plans()
            WITH_DOTS[name](Inputs(dtype))
    return dict(zip(DTYPES, map(_hash, results), strict=True))


def call_tuned(folder):
    """One call for each entry of the recorded table, on the host."""
    x = Inputs(ml_dtypes.bfloat16)
    ops.silu_and_mul(x(4, 256))
    isobit.load(folder / "user.kern")(x(4, 64), x(32, 64))
    weights, ids = ops.route(x(4, 8), 2, renormalize=False)
    ops.fused_experts(x(4, 64), x(8, 64, 64), x(8, 64, 32), weights, ids, activation="gelu_tanh")

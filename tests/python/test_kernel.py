"""Kernels that the caller writes, and the frameworks whose tensors they take."""

import copy
import os
import pickle
import weakref

import numpy as np
import pytest
import torch
from helpers import DEVICE, assert_same_bits, launches, moe_inputs, needs_gpu, randn, tensor

import isobit
from isobit import ops

SOURCE = """
kernel scaled<F>(x: F[dyn T, D], scale: f32[D]) -> (y: F[T, D], total: f32[T]) {
  y[t, d] = F(x[t, d] * scale[d])
  total[t] = sum(d: x[t, d])
}

kernel double<F>(inout x: F[dyn N]) {
  x[n] = F(2 * x[n])
}

kernel repeat<F, To, R>(x: F[dyn N]) -> (y: To[N, R]) {
  y[n, r] = To(x[n])
}
"""


def test_a_call_allocates_its_outputs_and_matches_the_reference():
    scaled = isobit.kernel(SOURCE, "scaled")
    x, scale = randn(5, 40), randn(40, dtype=torch.float32)
    y, total = scaled(x, scale)
    assert_same_bits(y, (x * scale).to(x.dtype))
    torch.testing.assert_close(total, x.float().sum(-1))
    with launches(0):
        expected = scaled.reference(x, scale)
    assert expected[1].device == x.device
    assert_same_bits(total, expected[1])

    out = torch.zeros_like(y), torch.zeros_like(total)
    assert scaled(x, scale, out=out) is out
    assert_same_bits(out[0], y)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_kernel_can_be_copied_and_pickled(clone):
    x = tensor([1.0, -3.0])
    clone(isobit.kernel(SOURCE, "double"))(x)
    assert x.tolist() == [2.0, -6.0]


def test_a_file_with_latin_1_in_its_comments_and_its_name_is_like_any_other(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.kern")
    path.write_bytes(b"# caf\xe9\nkernel k(inout x: f32[N]) {  # \xb5s\n x[n] = 2 * x[n] }")
    loaded, x = isobit.load(path), tensor([1.0])
    escaped = isobit.kernel(path.read_text("utf-8", "surrogateescape"))
    for each in (copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded)), escaped):
        each(x)
    assert x.tolist() == [8.0]


def test_a_name_or_a_target_that_is_not_text_is_named():
    with pytest.raises(ValueError, match="name must be"):
        isobit.kernel(SOURCE, 1)
    with pytest.raises(ValueError, match="target must be"):
        isobit.kernel(SOURCE, "double").reference(tensor([1.0]), target=90)


def test_an_inout_is_updated_by_a_call_and_by_the_reference():
    double, x = isobit.kernel(SOURCE, "double"), tensor([1.0, -3.0])
    assert double(x) is None
    double.reference(x)
    assert x.tolist() == [4.0, -12.0]


@pytest.mark.parametrize("to", ["f16", "float16", torch.float16, np.float16, np.dtype("float16")])
def test_keywords_bind_what_no_input_shows(to):
    y = isobit.kernel(SOURCE, "repeat")(tensor([1.0, 2.0]), To=to, R=3)
    assert_same_bits(y, tensor([[1.0] * 3, [2.0] * 3], torch.float16))


def test_the_reference_models_the_matrix_unit_of_a_target():
    gemm = isobit.kernel("""
        kernel product(a: bf16[dyn M, K], b: bf16[N, K]) -> (c: f32[M, N]) {
          c[m, n] = dot(k: a[m, k], b[n, k])
        }""")
    a, b = randn(4, 512), randn(8, 512)
    hopper, ampere = (gemm.reference(a, b, target=target) for target in ("sm_90a", "sm_80"))
    assert not torch.equal(hopper, ampere)
    torch.testing.assert_close(hopper, a.float() @ b.float().T, rtol=0, atol=1e-3)


def test_a_new_batch_size_compiles_nothing_and_stats_count_it():
    double = isobit.kernel(SOURCE.replace("2 * x", "7 * x"), "double")
    before = isobit.stats()
    double(randn(40))
    first = isobit.stats()
    assert first["compiles"] > before["compiles"]
    double(randn(41))
    isobit.kernel(double.source, "double")(randn(40))
    last = isobit.stats()
    assert (last["compiles"], last["launches"]) == (first["compiles"], first["launches"] + 2)
    assert f"isobit_launches_total {last['launches']}" in isobit.prometheus_stats()


def test_tune_stores_a_winner_and_writes_no_tensor():
    double, x = isobit.kernel(SOURCE, "double"), randn(300)
    original = x.clone()
    result = double.tune(x)
    assert_same_bits(x, original)
    assert (result.cached, result.faults, result.bits_compared) == (False, {}, 300 * 16)
    again = double.tune(x)
    assert (again.cached, again.schedule) == (True, result.schedule)


def test_operations_are_tuned_inside_tuning_and_still_run_once():
    x, gate = randn(3, 72), randn(3, 72)
    expected = ops.sigmoid_mul(x.clone(), gate)
    with isobit.tuning() as results:
        assert_same_bits(ops.sigmoid_mul(x.clone(), gate), expected)
        ops.sigmoid_mul(x, gate)
    ops.sigmoid_mul(x[:1], gate[:1])
    assert [result.faults for result in results] == [{}]


def test_wrong_text_is_a_compile_error_with_the_place():
    with pytest.raises(isobit.CompileError, match=r"(?s)sigmod.*\^") as caught:
        isobit.kernel("kernel k(x: f32[N]) -> (y: f32[N]) { y[n] = sigmod(x[n]) }")
    assert isinstance(caught.value, ValueError)


SCALED, REPEAT = isobit.kernel(SOURCE, "scaled"), isobit.kernel(SOURCE, "repeat")
X, SCALE = randn(2, 8), randn(8, dtype=torch.float32)
WRONG = {
    r"takes 2 tensors \(x, scale\), but got 1": lambda: SCALED(X),
    r"out= takes 2 tensors \(y, total\)": lambda: SCALED(X, SCALE, out=X),
    r"scale is .*\[4\]": lambda: SCALED(X, SCALE[:4]),
    "scale can't be used": lambda: SCALED(X, 2.0),
    "x can't be used": lambda: SCALED(X.to_sparse(), SCALE),
    "x is torch.complex64": lambda: SCALED(X.to(torch.complex64), SCALE),
    "x: .* 9 axes": lambda: SCALED(X.view(2, 8, *[1] * 7), SCALE),
    r"\bR\b": lambda: REPEAT(SCALE, To="f16"),
    "R must be": lambda: REPEAT(SCALE, To="f16", R=2**70),
    "float17": lambda: REPEAT(SCALE, To="float17", R=2),
    r"\bQ\b": lambda: REPEAT(SCALE, To="f16", R=2, Q=1),
    "source must be": lambda: isobit.kernel(b"kernel"),
    "double": lambda: isobit.kernel(SOURCE),
    "no_such_kernel": lambda: isobit.load("no_such_kernel"),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_argument_is_named(message):
    with pytest.raises(ValueError, match=message):
        WRONG[message]()


def test_a_number_is_passed_as_a_tensor_with_no_axes():
    add = isobit.kernel("kernel add(x: f32[N], a: f32[]) -> (y: f32[N]) { y[n] = x[n] + a }")
    x = torch.ones(4, device=DEVICE)
    assert_same_bits(add(x, torch.tensor(2.0, device=DEVICE)), x + 2)
    with pytest.raises(ValueError, match=r"a can't be used.*a tensor with no axes"):
        add(x, 2.0)


def test_a_call_keeps_no_tensor_alive():
    x = np.ones((2, 8), np.float32)
    out = ops.silu_and_mul(x)
    references = weakref.ref(x), weakref.ref(out)
    del x, out
    assert [reference() for reference in references] == [None, None]


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=needs_gpu)])
def arrays(request):
    return pytest.importorskip(request.param)


def test_arrays_come_back_as_arrays_with_the_same_bits(arrays):
    device = "cpu" if arrays is np else "cuda"
    inputs = [each.to(device) for each in moe_inputs(dtype=torch.float16)]
    output = ops.fused_experts(*map(arrays.from_dlpack, inputs))
    assert isinstance(output, arrays.ndarray)
    assert_same_bits(torch.from_dlpack(output), ops.fused_experts(*inputs))

    backwards = arrays.arange(24, dtype="int16").reshape(4, 6)[::-1, ::-2]
    (rows,) = ops.gather_rows(arrays.array([3, 0]), backwards)
    assert rows.tolist() == [[5, 3, 1], [23, 21, 19]]


def test_numpy_takes_bf16_from_ml_dtypes():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    x = randn(3, 16).cpu()
    output = ops.silu_and_mul(x.float().numpy().astype(bfloat16))
    assert output.dtype == bfloat16
    assert output.tobytes() == ops.silu_and_mul(x).view(torch.int16).numpy().tobytes()
    assert REPEAT(np.ones(2, np.float32), To="bf16", R=1).dtype == bfloat16


def test_a_read_only_array_is_read_but_not_written():
    x = np.zeros((2, 8), np.float32)
    ops.sigmoid_mul(x, np.broadcast_to(np.float32(1), (2, 8)))
    ops.sigmoid_mul(x, x.copy())
    x.flags.writeable = False
    with pytest.raises(ValueError, match="x is read-only"):
        ops.sigmoid_mul(x, x.copy())


def test_a_pytorch_without_the_exchange_table_works():
    class Older(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    x = randn(3, 16)
    assert_same_bits(ops.silu_and_mul(x.as_subclass(Older)), ops.silu_and_mul(x))


def test_frameworks_do_not_mix():
    with pytest.raises(ValueError, match="gate and x belong to different frameworks"):
        ops.sigmoid_mul(torch.ones(2, 8), np.ones((2, 8), np.float32))


@needs_gpu
def test_devices_do_not_mix():
    with pytest.raises(ValueError, match="gate is on cpu, but x is on cuda:0"):
        ops.sigmoid_mul(X.clone(), X.cpu())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_device_need_not_be_the_current_one():
    output = ops.silu_and_mul(X.to(f"{DEVICE}:1"))
    assert output.device.index == 1
    assert_same_bits(output, ops.silu_and_mul(X))

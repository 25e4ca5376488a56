"""Under each of PyTorch's tracers a call is recorded or refused, and never becomes a constant."""

import io
import warnings

import pytest
import torch
from helpers import assert_all_same_bits, assert_same_bits, moe_inputs, randn, tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import isobit
from isobit import ops

SOURCE = """
kernel repeat<F, R>(x: F[dyn T, D]) -> (y: F[T, D, R], total: f32[T]) {
  y[t, d, r] = x[t, d]
  total[t] = sum(d: x[t, d])
}

kernel add_to<F>(inout y: F[dyn T, D], x: F[T, D]) {
  y[t, d] = F(y[t, d] + x[t, d])
}

kernel halve<F>(x: F[dyn T, D]) -> (y: F[T, D]) {
  y[t, d] = F(x[t, d] * 0.5)
}
"""
REPEAT, ADD_TO, HALVE = (isobit.kernel(SOURCE, name) for name in ("repeat", "add_to", "halve"))


def operations(x, w1, w2, indices):
    y = ops.fused_experts(x, w1, w2, *ops.route(x[:, :4], 2))
    ops.sigmoid_mul(y, x)
    half = ops.silu_and_mul(ops.pad(ops.rms_norm(y, x[0]), (5, 128)))
    ops.gelu_and_mul(y, out=half[:, :32])
    return y, *ops.gather_rows(indices, half)


def own_kernels(x, _w1, _w2, _indices):
    return HALVE.reference(x), *REPEAT(HALVE(x), R=2)


def own_writes(x, _w1, _w2, _indices):
    y, other = x * 3, torch.empty_like(x)
    ADD_TO(y, x)
    HALVE(y, out=other)
    return y, other


def scatter(x, _w1, _w2, indices):
    y = x * 3
    ops.scatter_rows(indices, (x[:2], y))
    return (y,)


def inputs():
    return (*moe_inputs()[:3], torch.randint_like(tensor([0, 0]), 5))


def module_of(function):
    return type("Module", (torch.nn.Module,), {"forward": lambda _, *args: function(*args)})()


def jit_trace(function, arguments):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        saved = io.BytesIO()
        torch.jit.save(torch.jit.trace(function, arguments, check_trace=False), saved)
        return torch.jit.load(io.BytesIO(saved.getvalue()))


TRACERS = {
    "jit.trace": jit_trace,
    "make_fx": lambda function, arguments: make_fx(function)(*arguments),
    "make_fx, fake": lambda function, arguments: make_fx(function, tracing_mode="fake")(*arguments),
    "make_fx, pre_dispatch": lambda f, arguments: make_fx(f, pre_dispatch=True)(*arguments),
    "export": lambda f, args: torch.export.export(module_of(f), args, strict=False).module(),
}


@pytest.mark.parametrize("function", [operations, own_kernels, own_writes, scatter])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_computes_on_its_new_inputs(tracer, function):
    if tracer == "jit.trace" and function in (own_writes, scatter):
        with pytest.raises(ValueError, match="would drop this call's writes"):
            jit_trace(function, inputs())
        return
    traced, fresh = TRACERS[tracer](function, inputs()), inputs()
    assert_all_same_bits(traced(*fresh), function(*fresh))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.pad(x, (x.shape[0], 9)),
        lambda x: ops.route(x, x.shape[0]),
        lambda x: REPEAT(x, R=x.shape[0]),
    ],
)
def test_jit_trace_does_not_fix_a_size_in_silence(function):
    with pytest.raises(ValueError, match="can't follow a size"):
        jit_trace(function, (randn(2, 8),))


def test_torch_compile_runs_a_users_kernel_between_graphs():
    compiled = torch.compile(lambda x: HALVE(x + 1) + 1, backend="eager")
    for x in (randn(2, 8), randn(2, 8)):
        assert_same_bits(compiled(x), HALVE(x + 1) + 1)


def test_a_mode_that_only_watches_gets_the_same_bits():
    arguments = inputs()
    with FlopCounterMode(display=False):
        watched = own_writes(*arguments)
    assert_all_same_bits(watched, own_writes(*arguments))


TRANSFORMS = {
    "symbolic_trace": lambda function, _: torch.fx.symbolic_trace(lambda x: function(x)),
    "vmap": lambda function, x: torch.vmap(function)(x[None]),
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x,)),
    "traced jvp": lambda f, x: make_fx(lambda x: torch.func.jvp(f, (x,), (x,)))(x),
    "functionalize": lambda function, x: torch.func.functionalize(lambda x: function(x[1:]))(x),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("function", [ops.silu_and_mul, HALVE], ids=["operation", "own"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_that_isobit_cannot_follow_is_refused(transform, function):
    x = randn(3, 8)
    function(x), function(x[1:])  # A plan for the same layout must not let it through.
    with pytest.raises(ValueError, match=r"x can't be used|forward-mode"):
        TRANSFORMS[transform](function, x)

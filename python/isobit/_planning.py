"""Plans: how a call's tensors become a kernel's arguments.

A planner runs once for each layout of a call's tensors. It checks them, picks a kernel, and says
how the kernel sees each one. `dispatch` then repeats such calls in C++ alone.
"""

import concurrent.futures
import contextlib
import contextvars
import dataclasses
import functools
import math
import numbers
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from isobit import _core, _dtypes, _frameworks
from isobit._frameworks import Shape, Tensor, compact_strides

_dispatcher = _core.Dispatcher(_frameworks.export)
dispatch = _dispatcher.call
# Raises what `dispatch` would, and writes nothing.
check_dispatch = _dispatcher.check


class Layout(NamedTuple):
    """An argument of a call, or a view of one."""

    name: str
    source: int  # Its place among the call's tensors, followed by the allocated ones.
    dtype: str  # isobit's name for it, or else the framework's.
    framework_dtype: Any
    item_bytes: int
    shape: Shape
    strides: Shape
    offset: int = 0  # In bytes, from the first element of the source.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_known_dtype(self) -> bool:
        return self.dtype in _dtypes.BY_NAME

    def viewed(self, shape: Sequence[int], strides: Sequence[int]) -> "Layout":
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def __str__(self) -> str:
        return f"{self.name} is {self.dtype}{list(self.shape)}"


def merge_axes(count: int, *spans: tuple[Layout, int]) -> list[Layout]:
    """Views with as few axes as strides allow, and at least one, in place of `count` equal axes.

    Each span is a tensor and the first of those axes in it.
    """
    first, start = spans[0]
    shape = first.shape[start : start + count]
    # A lone axis of size 1 keeps its stride, so that one row and many share a compiled kernel.
    kept = [axis for axis in range(count) if shape[axis] != 1] or list(range(count))[-1:]
    if 0 in shape:
        kept = [count - 1]
    sizes: list[int] = []
    strides: list[Shape] = []
    for axis in kept:
        steps = tuple(tensor.strides[at + axis] for tensor, at in spans)
        if sizes and strides[-1] == tuple(step * shape[axis] for step in steps):
            sizes[-1] *= shape[axis]
            strides[-1] = steps
        else:
            sizes.append(shape[axis] if all(shape) else 0)
            strides.append(steps)
    if not sizes:
        sizes, strides = [1], [tuple(math.prod(tensor.shape[at:]) for tensor, at in spans)]
    return [
        tensor.viewed(
            (*tensor.shape[:at], *sizes, *tensor.shape[at + count :]),
            (*tensor.strides[:at], *(each[i] for each in strides), *tensor.strides[at + count :]),
        )
        for i, (tensor, at) in enumerate(spans)
    ]


@dataclasses.dataclass(frozen=True)
class TuningResult:
    """The winning schedule, with times for one call from cold caches."""

    schedule: str
    microseconds: float
    default_microseconds: float
    floor_microseconds: float
    bits_compared: int
    cached: bool  # Whether the table had it already.
    faults: dict[str, str]  # Schedules that were rejected, and why. Each is a bug in isobit.


_tuned: contextvars.ContextVar[list[TuningResult] | None] = contextvars.ContextVar(
    "tuned", default=None
)


@contextlib.contextmanager
def tuning() -> Iterator[list[TuningResult]]:
    """Inside, the first call of each layout is tuned before it runs. Yields the results."""
    results: list[TuningResult] = []
    token = _tuned.set(results)
    _dispatcher.forget_plans()
    try:
        yield results
    finally:
        _tuned.reset(token)


@contextlib.contextmanager
def interpreting(target: str = "") -> Iterator[None]:
    """Inside, the interpreter makes this thread's calls, on tensors that are on the CPU.

    `dot` rounds as on `target`, such as "sm_90a", so every result has that device's bits.
    """
    if not isinstance(target, str):
        raise ValueError(f"target must be a name such as 'sm_90a', not {target!r}")
    before = _dispatcher.interpret(target)
    try:
        yield
    finally:
        _dispatcher.interpret(before)


class _Planned(Exception):
    """Carries a plan out of a call that must not run."""


_only_planning = contextvars.ContextVar("only_planning", default=False)


def prepare_all(calls: Iterable[Callable[[], object]]) -> list[int]:
    """Compiles, in parallel, what each of these calls of one operation needs. None of them runs.

    Returns the bytes of workspace that each takes.
    """
    plans: list[_core.DispatchPlan] = []
    token = _only_planning.set(True)
    _dispatcher.forget_plans()
    try:
        for call in calls:
            try:
                call()
            except _Planned as planned:
                plans += planned.args
    finally:
        _only_planning.reset(token)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        return list(threads.map(_core.DispatchPlan.prepare, plans))


class Call:
    """Collects a call's tensors, each in turn, and what it allocates; then makes the plan."""

    def __init__(self, operation: str) -> None:
        self._operation = operation
        self._tensors: list[Tensor] = []
        self._outputs: list[_frameworks.Output | None] = []
        # The first tensor's name, device and framework, which the others must share.
        self._first: tuple[str, str, _frameworks.Framework] | None = None
        self._workspace = (-1, 0)  # Its place among the tensors, and its bytes.

    def fail(self, problem: str) -> NoReturn:
        raise ValueError(f"{self._operation}: {problem}") from None

    def tensor(self, name: str, value: Tensor, *, written: bool = False) -> Layout:
        if isinstance(value, numbers.Number):
            self.fail(
                f"{name} can't be used: it is {type(value).__name__}, not a tensor. For one "
                "number, pass a tensor with no axes, on the call's device"
            )
        try:
            framework = _frameworks.framework_of(value)
            framework.check_type(type(value))
            dlpack_dtype, device, shape, strides, read_only = _dispatcher.layout(value)
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            self.fail(f"{name} can't be used: {str(error).splitlines()[0]}")
        if written and read_only:
            self.fail(f"{name} is read-only")
        first_name, first_device, first = self._first = self._first or (name, device, framework)
        if device != first_device:
            self.fail(f"{name} is on {device}, but {first_name} is on {first_device}")
        if type(framework) is not type(first):
            self.fail(f"{name} and {first_name} belong to different frameworks")
        known = _dtypes.BY_DLPACK.get(dlpack_dtype)
        _, bits, lanes = dlpack_dtype
        self._tensors.append(value)
        return Layout(
            name,
            len(self._tensors) - 1,
            known.name if known else str(value.dtype),
            value.dtype,
            bits * lanes // 8,
            tuple(shape),
            compact_strides(shape) if strides is None else framework.strides(value, strides),
        )

    def optional(self, name: str, value: Tensor | None, *, written: bool = False) -> Layout | None:
        if value is None:
            self._tensors.append(None)
            return None
        return self.tensor(name, value, written=written)

    def rows(self, name: str, value: Tensor, *, written: bool = False) -> Layout:
        """A tensor of floats with at least one axis."""
        tensor = self.tensor(name, value, written=written)
        self.require_dtype(tensor, *_dtypes.FLOATS)
        if tensor.rank == 0:
            self.fail(f"{tensor}, but must have an axis")
        return tensor

    def use_workspace(self, value: Tensor | None) -> None:
        """The caller's scratch memory, of any shape and dtype, in place of the framework's."""
        if not (tensor := self.optional("workspace", value, written=True)):
            return
        axes = zip(tensor.shape, tensor.strides, compact_strides(tensor.shape), strict=True)
        if any(size > 1 and stride != compact for size, stride, compact in axes):
            self.fail(f"workspace must be contiguous, but its strides are {list(tensor.strides)}")
        self._workspace = (tensor.source, math.prod(tensor.shape) * tensor.item_bytes)

    def allocate(self, name: str, shape: Sequence[int], dtype: Layout | str) -> Layout:
        """Adds a new tensor to the call's result. All the call's own tensors must have come."""
        if isinstance(dtype, str):
            known = _dtypes.BY_NAME[dtype]
            element = (dtype, self._framework.dtype(known.framework_name), known.bits // 8)
        else:
            element = (dtype.dtype, dtype.framework_dtype, dtype.item_bytes)
        if math.prod(filter(None, shape)) * element[2] >= 2**63:
            self.fail(f"shape {list(shape)} of {name} is too large")
        source = len(self._tensors) + len(self._outputs)
        self._outputs.append(_frameworks.Output(tuple(shape), element[1]))
        return Layout(name, source, *element, tuple(shape), compact_strides(shape))

    def allocate_none(self) -> None:
        """Adds None to the call's result."""
        self._outputs.append(None)

    def require_dtype(self, tensor: Layout, *dtypes: str) -> None:
        if tensor.dtype not in dtypes:
            self.fail(f"dtype mismatch: {tensor}, but must be {' or '.join(dtypes)}")

    def require_shape(self, tensor: Layout, shape: Sequence[int], because: Layout) -> None:
        if tensor.shape != tuple(shape):
            self.fail(
                f"{tensor.name} shape mismatch: it is {list(tensor.shape)}, "
                f"but must be {list(shape)} as {because}"
            )

    def require_like(self, tensor: Layout, shape: Sequence[int], like: Layout) -> None:
        """The tensor must have this shape, which follows from `like`, and the dtype of `like`."""
        self.require_shape(tensor, shape, like)
        self.require_dtype(tensor, like.dtype)

    def view(self, tensor: Layout) -> _core.View:
        if not tensor.is_known_dtype:
            self.fail(f"{tensor}, a dtype that kernels can't take")
        assert self._first is not None
        try:
            return _core.View(
                tensor.dtype, self._first[1], tensor.shape, tensor.strides, tensor.offset
            )
        except ValueError as error:
            self.fail(f"{tensor.name}: {error}")

    def placed_view(self, tensor: Layout) -> _core.View:
        """A view with its address, for a function of the library that makes its own launches."""
        address = _dispatcher.address(self._tensors[tensor.source])
        return self.view(tensor._replace(offset=address + tensor.offset))

    def plan(self, kernel: _core.Kernel | None, arguments: Sequence[Layout]) -> _core.DispatchPlan:
        plan = self._plan(kernel, arguments)
        if _only_planning.get():
            raise _Planned(plan)
        results = _tuned.get()
        if results is not None and kernel and all(all(each.shape) for each in arguments):
            results.append(self.tune(kernel, arguments))
        return plan

    def tune(self, kernel: _core.Kernel, arguments: Sequence[Layout]) -> TuningResult:
        self._framework.synchronize()
        return TuningResult(**_dispatcher.tune(self._plan(kernel, arguments), (*self._tensors,)))

    def reference(
        self, kernel: _core.Kernel, arguments: Sequence[Layout], target: str
    ) -> tuple[Tensor, ...]:
        self._framework.synchronize()
        return _dispatcher.reference(self._plan(kernel, arguments), (*self._tensors,), target)

    @property
    def _framework(self) -> _frameworks.Framework:
        if self._first is None:
            self.fail("no argument shows the framework and the device; pass the outputs as out=")
        return self._first[2]

    def _plan(self, kernel: _core.Kernel | None, arguments: Sequence[Layout]) -> _core.DispatchPlan:
        return _core.DispatchPlan(
            kernel,
            [self.view(tensor) for tensor in arguments],
            [tensor.source for tensor in arguments],
            self._framework.allocator(self._outputs),
            self._framework.workspace,
            self._framework.stream,
            functools.partial(_explain, kernel, arguments),
            *self._workspace,
        )


def _explain(kernel: Any, arguments: Sequence[Layout], message: str) -> str:
    words = re.findall(r"\w+", message)
    names = [
        f"{parameter.name} is {argument.name}"
        for parameter, argument in zip(kernel.parameters, arguments, strict=True)
        if parameter.name in words and parameter.name != argument.name
    ]
    return f"{message} (in this call, {' and '.join(names)})" if names else message

"""Kernels that the caller writes, or takes from those that isobit ships."""

import functools
import operator
import os
from collections.abc import Sequence
from typing import Any

from isobit import _core
from isobit._frameworks import Tensor
from isobit._options import values_of
from isobit._planning import Call, Layout, TuningResult, dispatch

Bindings = tuple[tuple[str, int | str], ...]


class Kernel:
    """Call it with its inputs. It returns its output, a tuple if it has several, or None.

    `out` gives the outputs' storage, in that same form. Other keywords set the sizes and types
    that no input shows: `pad(x, R2=8, C2=128)`, `cast(x, To="bf16")`.
    """

    def __init__(self, kernel: _core.Kernel) -> None:
        self._kernel = kernel
        self._parameters = kernel.parameters
        self._input_count = sum(not parameter.is_output for parameter in self._parameters)
        # Each of these compiles on its own, so they are kept.
        self._bound = functools.lru_cache(maxsize=1024)(
            lambda bindings: kernel.with_bindings(dict(bindings)) if bindings else kernel
        )

    @property
    def name(self) -> str:
        return self._kernel.name

    @property
    def source(self) -> str:
        return self._kernel.source

    def __repr__(self) -> str:
        return f"<isobit {self._kernel.declaration}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Engines deep-copy their modules, and pickle them for worker processes.
        return kernel, (self.source, self.name)

    def with_options(self, /, **options: Any) -> "Kernel":
        """The kernel with some of the options that its text declares set, as in `limit=7.0`.

        A tensor's name takes a dtype, a number to compile in, or whether an optional one is given.
        """
        values = values_of(options.items())
        return kernel(_core.with_options(self.source, values, self.name), self.name)

    def __call__(self, *inputs: Tensor, out: Any = None, **bindings: Any) -> Any:
        tensors = self._tensors(inputs, out)
        return _result(dispatch(self._plan, self._bindings(bindings), *tensors), out)

    def reference(self, *inputs: Tensor, out: Any = None, target: str = "", **bindings: Any) -> Any:
        """Does what a call does, with the interpreter on the CPU.

        `dot` rounds as on `target`, such as "sm_90a"; by default, as on the tensors' device.
        """
        call, kernel, arguments = self._bind(self._bindings(bindings), self._tensors(inputs, out))
        if not isinstance(target, str):
            call.fail(f"target must be a name such as 'sm_90a', not {target!r}")
        return _result(call.reference(kernel, arguments, target), out)

    def tune(self, *inputs: Tensor, out: Any = None, **bindings: Any) -> TuningResult:
        """Finds the fastest schedule for calls like this one and stores it. Writes no tensor."""
        call, kernel, arguments = self._bind(self._bindings(bindings), self._tensors(inputs, out))
        return call.tune(kernel, arguments)

    def _tensors(self, inputs: tuple[Tensor, ...], out: Any) -> tuple[Tensor, ...]:
        if len(inputs) != self._input_count:
            raise self._wrong_count("takes", self._parameters[: self._input_count], len(inputs))
        if out is None:
            return inputs
        outputs = tuple(out) if isinstance(out, tuple | list) else (out,)
        if len(inputs) + len(outputs) != len(self._parameters):
            raise self._wrong_count("out= takes", self._parameters[len(inputs) :], len(outputs))
        return inputs + outputs

    def _wrong_count(self, what: str, wanted: Sequence[_core.Parameter], given: int) -> ValueError:
        names = ", ".join(parameter.name for parameter in wanted)
        return ValueError(f"{self.name}: {what} {len(wanted)} tensors ({names}), but got {given}")

    def _bindings(self, values: dict[str, Any]) -> Bindings:
        if not values:
            return ()
        return tuple((name, _size_or_dtype(value)) for name, value in values.items())

    def _bind(
        self, bindings: Bindings, tensors: Sequence[Tensor]
    ) -> tuple[Call, _core.Kernel, list[Layout]]:
        call, kernel = Call(self.name), self._bound(bindings)
        arguments = [
            call.tensor(parameter.name, tensor, written=parameter.is_written)
            for parameter, tensor in zip(self._parameters, tensors, strict=False)
        ]
        if missing := self._parameters[len(tensors) :]:
            outputs = kernel.outputs([call.view(tensor) for tensor in arguments])
            arguments += [
                call.allocate(parameter.name, output.shape, output.dtype)
                for parameter, output in zip(missing, outputs, strict=True)
            ]
        return call, kernel, arguments

    def _plan(self, bindings: Bindings, *tensors: Tensor) -> _core.Plan:
        call, kernel, arguments = self._bind(bindings, tensors)
        return call.plan(kernel, arguments)


def _size_or_dtype(value: Any) -> int | str:
    try:
        return operator.index(value)
    except TypeError:
        # A name, a PyTorch dtype, a NumPy dtype or a NumPy scalar type.
        return str(getattr(value, "__name__", value)).removeprefix("torch.")


def _result(allocated: tuple[Tensor, ...], out: Any) -> Any:
    if not allocated:
        return out
    return allocated[0] if len(allocated) == 1 else allocated


def kernel(source: str, name: str | None = None) -> Kernel:
    """The kernel in this text. `name` picks one of several."""
    if not isinstance(source, str):
        raise ValueError(f"source must be kernel text in a str, not {type(source).__name__}")
    if not isinstance(name, str | None):
        raise ValueError(f"name must be a kernel's name in a str, not {type(name).__name__}")
    return Kernel(_core.Kernel.from_source(source, name or ""))


def load(name_or_path: str | os.PathLike[str]) -> Kernel:
    """A shipped kernel by its name, or one from a file, as "path.kern" or "path.kern:name"."""
    return Kernel(_core.Kernel.load(os.fspath(name_or_path)))

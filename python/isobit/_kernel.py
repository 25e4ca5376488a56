"""Kernels that the caller writes, or takes from those that isobit ships."""

import functools
import json
import operator
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from isobit import _core, _dtypes
from isobit._frameworks import Tensor, compact_strides
from isobit._options import values_of
from isobit._packed import Packed, read_form, weights_of
from isobit._planning import Call, Layout, TuningResult, dispatch
from isobit._schemas import define
from isobit._tracing import is_traced, refuse_traced_numbers, traced_ops

Bindings = tuple[tuple[str, int | str], ...]
# The form of a packed input goes among a call's bindings, under the input's name followed by this.
_FORM = ".form"


class Kernel:
    """Call it with its inputs. It returns its output, a tuple if it has several, or None.

    `out` gives the outputs' storage, in that same form. Other keywords set the sizes and types
    that no input shows: `pad(x, R2=8, C2=128)`, `cast(x, To="bf16")`. What `isobit.pack` has
    made of a bf16 tensor can stand for that tensor.
    """

    def __init__(self, kernel: _core.Kernel) -> None:
        self._kernel = kernel
        self._parameters = kernel.parameters
        self._input_count = sum(not parameter.is_output for parameter in self._parameters)
        # Each of these compiles on its own, so they are kept.
        self._bound = functools.lru_cache(maxsize=1024)(
            lambda bindings: kernel.with_bindings(dict(bindings)) if bindings else kernel
        )
        self._with_packed = functools.cache(
            lambda *names: self.with_options(**dict.fromkeys(names, "packed"))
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
        tensors = self._tensors(inputs, out, bindings)
        if tensors and is_traced(tensors[0]):
            return _result(self._run_traced(None, bindings, tensors), out)
        return _result(dispatch(self._plan, self._bindings(bindings), *tensors), out)

    def reference(self, *inputs: Tensor, out: Any = None, target: str = "", **bindings: Any) -> Any:
        """Does what a call does, with the interpreter on the CPU.

        `dot` rounds as on `target`, such as "sm_90a"; by default, as on the tensors' device.
        """
        tensors = self._tensors(inputs, out, bindings)
        if not isinstance(target, str):
            Call(self.name).fail(f"target must be a name such as 'sm_90a', not {target!r}")
        if tensors and is_traced(tensors[0]):
            return _result(self._run_traced(target, bindings, tensors), out)
        return _result(self._run(target, self._bindings(bindings), tensors), out)

    def tune(self, *inputs: Tensor, out: Any = None, **bindings: Any) -> TuningResult:
        """Finds the fastest schedule for calls like this one and stores it. Writes no tensor."""
        tensors = self._tensors(inputs, out, bindings)
        call, kernel, arguments = self._bind(self._bindings(bindings), tensors)
        return call.tune(kernel, arguments)

    def _tensors(
        self, inputs: tuple[Tensor, ...], out: Any, bindings: dict[str, Any]
    ) -> tuple[Tensor, ...]:
        """Adds the forms of any packed inputs to the bindings."""
        if Packed in map(type, inputs):
            inputs = self._with_storage(inputs, bindings)
        if len(inputs) != self._input_count:
            raise self._wrong_count("takes", self._parameters[: self._input_count], len(inputs))
        if out is None:
            return inputs
        outputs = tuple(out) if isinstance(out, tuple | list) else (out,)
        if len(inputs) + len(outputs) != len(self._parameters):
            raise self._wrong_count("out= takes", self._parameters[len(inputs) :], len(outputs))
        return inputs + outputs

    def _with_storage(self, inputs: Sequence[Any], bindings: dict[str, Any]) -> tuple[Tensor, ...]:
        if any(parameter.name.endswith(".headers") for parameter in self._parameters):
            Call(self.name).fail("packed weights set the layout; leave `packed` out of the text")
        for parameter, each in zip(self._parameters, inputs, strict=False):
            if not isinstance(each, Packed):
                continue
            if parameter.is_written or each.format not in ("lossless", "plain"):
                Call(self.name).fail(
                    f"{parameter.name} is {each!r}, but only bf16 that is just read can be packed"
                )
            bindings[parameter.name + _FORM] = each._form
        return tuple(each.storage if isinstance(each, Packed) else each for each in inputs)

    def _wrong_count(self, what: str, wanted: Sequence[_core.Parameter], given: int) -> ValueError:
        names = ", ".join(parameter.name for parameter in wanted)
        return ValueError(f"{self.name}: {what} {len(wanted)} tensors ({names}), but got {given}")

    def _bindings(self, values: dict[str, Any]) -> Bindings:
        if not values:
            return ()
        for name, value in values.items():
            if isinstance(value, float):
                Call(self.name).fail(
                    f"{name}={value!r} is neither a size nor a dtype. Options are set by "
                    "with_options(), not by a call"
                )
        return tuple((name, _size_or_dtype(value)) for name, value in values.items())

    def _bind(
        self, bindings: Bindings, tensors: Sequence[Tensor]
    ) -> tuple[Call, _core.Kernel, list[Layout]]:
        forms, bindings = _without_forms(bindings)
        call, kernel = Call(self.name), self._bound(bindings)
        given = [
            call.tensor(parameter.name, tensor, written=parameter.is_written)
            for parameter, tensor in zip(self._parameters, tensors, strict=False)
        ]
        weights = [
            weights_of(call, each, forms.get(each.name), each.name, "bf16") for each in given
        ]
        arguments = [each.plain for each in weights]
        if missing := self._parameters[len(tensors) :]:
            outputs = kernel.outputs([call.view(tensor) for tensor in arguments])
            arguments += [
                call.allocate(parameter.name, output.shape, output.dtype)
                for parameter, output in zip(missing, outputs, strict=True)
            ]
        if packed := [name for each in weights for name in each.options]:
            # The packed tensors don't show all their sizes, so the plain ones are bound.
            sizes = kernel.static_bindings([call.view(tensor) for tensor in arguments])
            kernel = self._with_packed(*packed)._bound(tuple(sizes.items()))
            arguments[: len(given)] = [part for each in weights for part in each.arguments]
        return call, kernel, arguments

    def _plan(self, bindings: Bindings, *tensors: Tensor) -> _core.DispatchPlan:
        call, kernel, arguments = self._bind(bindings, tensors)
        return call.plan(kernel, arguments)

    def _run(
        self, target: str | None, bindings: Bindings, tensors: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """Launches the kernel, or interprets it if there is a target."""
        if target is None:
            return dispatch(self._plan, bindings, *tensors)
        call, kernel, arguments = self._bind(bindings, tensors)
        return call.reference(kernel, arguments, target)

    def _run_traced(
        self, target: str | None, bindings: dict[str, Any], tensors: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """`_run` as a custom operation. It holds the kernel's text, so a saved trace is whole."""
        torch = sys.modules["torch"]
        if torch.compiler.is_dynamo_compiling():
            # Between two graphs instead, so that they needn't be compiled for each batch size.
            run: Callable[..., tuple[Tensor, ...]] = torch.compiler.disable(Kernel._run)
            return run(self, target, self._bindings(bindings), tensors)
        read: list[Tensor] = []
        written: list[Tensor] = []
        for parameter, tensor in zip(self._parameters, tensors, strict=False):
            if not isinstance(tensor, torch.Tensor):
                Call(self.name).fail(f"{parameter.name} can't be used: it is no tensor of PyTorch")
            (written if parameter.is_written else read).append(tensor)
        refuse_traced_numbers(self.name, "a keyword", bindings.values())
        description = (self.source, self.name, json.dumps(self._bindings(bindings)), target)
        if written:
            return tuple(traced_ops().kernel_in_place(*description, read, written))
        return tuple(traced_ops().kernel(*description, read))

    def _in_order(self, read: Sequence[Tensor], written: Sequence[Tensor]) -> list[Tensor]:
        groups = iter(read), iter(written)
        given = self._parameters[: len(read) + len(written)]
        return [next(groups[parameter.is_written]) for parameter in given]


def _without_forms(bindings: Bindings) -> tuple[dict[str, str], Bindings]:
    forms = {name.removesuffix(_FORM): str(form) for name, form in bindings if name.endswith(_FORM)}
    return forms, tuple(each for each in bindings if not each[0].endswith(_FORM))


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
    # Text that was read with errors="surrogateescape" may hold what no encoding has.
    return Kernel(_core.Kernel.from_source(source.encode(errors="replace").decode(), name or ""))


def load(name_or_path: str | os.PathLike[str]) -> Kernel:
    """A shipped kernel by its name, or one from a file, as "path.kern" or "path.kern:name"."""
    return Kernel(_core.Kernel.load(os.fsencode(name_or_path)))


@functools.lru_cache(maxsize=1024)
def _recorded(source: str, name: str, bindings: str) -> tuple[Kernel, Bindings]:
    return kernel(source, name), tuple(map(tuple, json.loads(bindings)))


def _replay(
    source: str,
    name: str,
    bindings: str,
    target: str | None,
    read: Sequence[Tensor],
    written: Sequence[Tensor] = (),
) -> list[Tensor]:
    recorded, values = _recorded(source, name, bindings)
    return list(recorded._run(target, values, recorded._in_order(read, written)))


def _fake_outputs(
    source: str,
    name: str,
    bindings: str,
    _: str | None,
    read: Sequence[Tensor],
    written: Sequence[Tensor] = (),
) -> list[Tensor]:
    recorded, values = _recorded(source, name, bindings)
    tensors, views = recorded._in_order(read, written), []
    if len(tensors) == len(recorded._parameters):
        return []
    forms, values = _without_forms(values)
    for parameter, tensor in zip(recorded._parameters, tensors, strict=False):
        shape = [int(size) for size in tensor.shape]  # A symbolic size is fixed here.
        dtype = str(_size_or_dtype(tensor.dtype))
        if parameter.name in forms:
            dtype, shape[-1:] = "bf16", read_form(forms[parameter.name])[1]
        views.append(_core.View(dtype, "cpu", shape, compact_strides(shape)))
    torch = sys.modules["torch"]
    return [
        tensors[0].new_empty(
            each.shape, dtype=getattr(torch, _dtypes.BY_NAME[each.dtype].framework_name)
        )
        for each in recorded._bound(values).outputs(views)
    ]


_RECORD = "str source, str name, str bindings, str? target, Tensor[] read"
define(f"kernel({_RECORD}) -> Tensor[]", _replay, _fake_outputs)
define(f"kernel_in_place({_RECORD}, Tensor(a!)[] written) -> Tensor[]", _replay, _fake_outputs)

"""What DLPack leaves to each framework: new tensors, streams, and NumPy's extra dtypes.

A framework is never imported here. One of its tensors shows that the caller has done so.
"""

import abc
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from isobit import _dtypes

Tensor = Any
Shape = tuple[int, ...]
Allocator = Callable[[], tuple[Tensor, ...]]


class Output(NamedTuple):
    shape: Shape
    dtype: Any  # The framework's own.


def compact_strides(shape: Sequence[int]) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def _allocator(empty: Callable[..., Tensor], calls: Sequence[tuple[Any, ...] | None]) -> Allocator:
    present = [arguments for arguments in calls if arguments]
    if len(present) < len(calls):
        return lambda: tuple([arguments and empty(*arguments) for arguments in calls])
    return (lambda: tuple(itertools.starmap(empty, present))) if present else tuple


class Framework(abc.ABC):
    """A framework on one device."""

    def __init__(self, module: Any, device: Any) -> None:
        self._module = module
        self._device = device

    @abc.abstractmethod
    def export(self, tensor: Tensor) -> tuple[object, int | None]:
        """A DLPack capsule, made with no wait, and the type code that stands in for its own.

        It refuses a tensor whose bytes aren't its values.
        """

    def check_type(self, kind: type[Tensor]) -> None:  # noqa: B027
        """Refuses a subclass whose bytes need not be its values."""

    def strides(self, tensor: Tensor, exported: Sequence[int]) -> Shape:
        return tuple(exported)

    @abc.abstractmethod
    def dtype(self, framework_name: str) -> Any: ...

    @abc.abstractmethod
    def empty(self, shape: Shape, dtype: Any) -> Tensor: ...

    def allocator(self, outputs: Sequence[Output | None]) -> Allocator:
        """The quickest way to make these tensors, with None for None, again and again."""
        return _allocator(self.empty, outputs)

    def workspace(self, size: int) -> Tensor:
        return self.empty((size,), self.dtype("uint8"))

    @abc.abstractmethod
    def stream(self) -> int: ...

    @abc.abstractmethod
    def synchronize(self) -> None: ...


class _Torch(Framework):
    def export(self, tensor: Tensor) -> tuple[object, int | None]:
        if tensor.is_conj():
            raise BufferError("its conjugation is pending; pass its .resolve_conj()")
        if tensor.is_neg():
            raise BufferError("its negation is pending; pass its .resolve_neg()")
        if tensor.numel() and tensor.data_ptr() == tensor.storage_offset() * tensor.element_size():
            raise BufferError("it has no memory of its own")
        # Older releases refuse to export the 8-bit floats, so they travel as bytes.
        code = _dtypes.FLOAT8_CODES.get(str(tensor.dtype).removeprefix("torch."))
        carrier = tensor if code is None else tensor.view(self._module.uint8)
        return self._module.utils.dlpack.to_dlpack(carrier), code

    def check_type(self, kind: type[Tensor]) -> None:
        if kind.__torch_dispatch__ is not self._module.Tensor.__torch_dispatch__:
            raise TypeError(
                f"it is {kind.__name__}, which gives its bytes a meaning of its own through "
                "__torch_dispatch__; pass a plain tensor"
            )

    def dtype(self, framework_name: str) -> Any:
        return getattr(self._module, framework_name)

    def empty(self, shape: Shape, dtype: Any) -> Tensor:
        return self._module.empty(shape, dtype=dtype, device=self._device)

    def allocator(self, outputs: Sequence[Output | None]) -> Allocator:
        # Inductor's allocator skips the dispatcher, which would cost as much as the launch.
        core, index = self._module._C, self._device.index
        guards = getattr(getattr(core, "_dynamo", None), "guards", None)
        direct = getattr(guards, f"_empty_strided_{self._device.type}", None)
        usual = super().allocator(outputs)
        if direct is None or not outputs:
            return usual
        strided = [
            each and (each.shape, compact_strides(each.shape), each.dtype) for each in outputs
        ]
        on_current_device = _allocator(direct, strided)
        if self._device.type == "cpu":
            return on_current_device
        current_device = core._cuda_getDevice
        return lambda: on_current_device() if current_device() == index else usual()

    def stream(self) -> int:
        if self._device.type == "cpu":
            return 0
        return int(self._module.cuda.current_stream(self._device).cuda_stream)

    def synchronize(self) -> None:
        if self._device.type != "cpu":
            self._module.cuda.current_stream(self._device).synchronize()


class _NumPy(Framework):
    def export(self, tensor: Tensor) -> tuple[object, int | None]:
        if not tensor.dtype.isnative:
            raise BufferError("its bytes are swapped; pass it in the machine's byte order")
        masked = sys.modules.get("numpy.ma")
        if masked and isinstance(tensor, masked.MaskedArray) and masked.is_masked(tensor):
            raise BufferError("some of its elements are masked; pass its .filled()")
        # DLPack refuses ml_dtypes' types, so they travel as unsigned integers.
        if tensor.dtype.type.__module__ == "ml_dtypes":
            known = _dtypes.BY_FRAMEWORK_NAME.get(tensor.dtype.name)
            if known is None:
                raise BufferError(f"isobit has no {tensor.dtype.name}")
            return self._capsule(tensor.view(f"u{tensor.itemsize}")), known.dlpack_code
        return self._capsule(tensor), None

    def _capsule(self, tensor: Tensor) -> object:
        # Only DLPack 1 can mark a tensor read-only, and only NumPy 2.1 and later speak it.
        if tensor.flags.writeable:
            return tensor.__dlpack__()
        return tensor.__dlpack__(max_version=(1, 0))

    def dtype(self, framework_name: str) -> Any:
        if not framework_name.startswith(("bfloat", "float8")):
            return framework_name
        try:
            import ml_dtypes
        except ImportError:
            raise ValueError(f"an array of {framework_name} needs the package ml_dtypes") from None
        return getattr(ml_dtypes, framework_name)

    def empty(self, shape: Shape, dtype: Any) -> Tensor:
        return self._module.empty(shape, dtype)

    def stream(self) -> int:
        return 0

    def synchronize(self) -> None:
        pass


class _CuPy(_NumPy):
    def _capsule(self, tensor: Tensor) -> object:
        with self._device:
            return tensor.__dlpack__(stream=-1)

    def strides(self, tensor: Tensor, exported: Sequence[int]) -> Shape:
        # CuPy's DLPack export turns a negative stride into a huge positive one.
        return tuple(stride // tensor.itemsize for stride in tensor.strides)

    def empty(self, shape: Shape, dtype: Any) -> Tensor:
        with self._device:
            return super().empty(shape, dtype)

    def stream(self) -> int:
        return int(self._module.cuda.get_current_stream(self._device.id).ptr)

    def synchronize(self) -> None:
        self._module.cuda.get_current_stream(self._device.id).synchronize()


_FRAMEWORKS: tuple[tuple[str, str, Callable[[Any, Any], Framework]], ...] = (
    ("torch", "Tensor", _Torch),
    ("numpy", "ndarray", _NumPy),
    ("cupy", "ndarray", _CuPy),
)


def framework_of(tensor: Tensor) -> Framework:
    for module_name, type_name, framework in _FRAMEWORKS:
        module = sys.modules.get(module_name)
        if module is not None and isinstance(tensor, getattr(module, type_name)):
            return framework(module, getattr(tensor, "device", None))
    raise TypeError(f"it is {type(tensor).__name__}, not a tensor of PyTorch, NumPy or CuPy")


def export(tensor: Tensor) -> tuple[object, int | None]:
    return framework_of(tensor).export(tensor)

"""Under a tracer of PyTorch's, a call must be a custom operation, or the tracer would take its
result for a constant and miss its writes."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from isobit._frameworks import Tensor


def is_traced(tensor: Tensor) -> bool:
    """Whether torch.compile, torch.export, torch.jit.trace or a dispatch mode watches this."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    core = torch._C
    is_watched = (
        torch.compiler.is_compiling()
        or core._len_torch_dispatch_stack()
        or core._is_tracing()
        # make_fx(pre_dispatch=True) has a stack of its own, which is slow to ask for.
        or (
            core._is_torch_function_mode_enabled()
            and torch._ops._len_torch_dispatch_stack_pre_dispatch()
        )
    )
    if not is_watched:
        return False
    return isinstance(tensor, torch.Tensor)


def traced_ops() -> Any:
    import isobit.torch_ops

    torch = sys.modules["torch"]
    # PyTorch gives a custom operation's result a tangent of zero, and says nothing.
    if torch.autograd.forward_ad._current_level >= 0:
        raise ValueError("isobit's operations can't be traced under forward-mode differentiation")
    return _JitOperations() if torch.jit.is_tracing() else isobit.torch_ops.NAMESPACE


def refuse_traced_numbers(operation: str, name: str, values: Iterable[object]) -> None:
    """torch.jit.trace follows a size as a tensor, but would record it here as a constant."""
    torch = sys.modules["torch"]
    if torch.jit.is_tracing() and any(isinstance(value, torch.Tensor) for value in values):
        raise ValueError(
            f"{operation}: torch.jit.trace can't follow a size into {name}; fix it with int(), "
            "or use torch.export"
        )


class _JitOperations:
    """The custom operations, less the calls that torch.jit.trace would record wrongly."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        operation = getattr(sys.modules["torch"].ops.isobit, name)

        def call(*values: Any) -> Any:
            for argument, value in zip(operation.default._schema.arguments, values, strict=True):
                is_list = isinstance(value, list | tuple)
                if "Tensor" not in str(argument.type):
                    refuse_traced_numbers(name, argument.name, value if is_list else [value])
                elif is_list and argument.alias_info:
                    raise ValueError(
                        f"{name}: torch.jit.trace would drop this call's writes to its "
                        "arguments; use torch.export"
                    )
            return operation(*values)

        return call

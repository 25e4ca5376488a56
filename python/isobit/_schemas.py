"""The operations as a tracer sees them. Modules define theirs here, with no need of PyTorch, and
`isobit.torch_ops` registers them all."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Definition(NamedTuple):
    schema: str  # In PyTorch's notation, with the operation's name.
    real: Callable[..., Any]
    fake: Callable[..., Any]  # Makes results of the right shapes, and reads no data.


DEFINITIONS: list[Definition] = []


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    DEFINITIONS.append(Definition(schema, real, fake))


def define_in_place(schema: str, real: Callable[..., object]) -> None:
    def run(*arguments: Any) -> None:
        real(*arguments)

    define(f"{schema} -> ()", run, lambda *_: None)

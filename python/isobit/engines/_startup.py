"""What any engine's plugin does at start-up: check the version, set hooks, and say what it did."""

import collections
import functools
import importlib.metadata
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from isobit.engines import _metrics

TESTED = {"vllm": ("0.26", "0.35"), "sglang": ("0.5.15", "1.0")}


class Unsupported(Exception):
    """A part of a layer stays with the engine. The message says why."""


def say(text: str) -> None:
    # An engine's logging shows only the engine's own loggers.
    print(f"isobit: {text}", file=sys.stderr, flush=True)


def check_version(engine: str) -> None:
    version, tested = importlib.metadata.version(engine), TESTED[engine]
    if not any(f"{version}.".startswith(f"{each}.") for each in tested):
        say(f"warning: {engine} {version} is untested; the tested ones are {' and '.join(tested)}")


def wrap(owner: str, name: str, around: Callable[..., Any]) -> None:
    """Has `around(original, ...)` take the calls of a function in "module" or "module:Class"."""
    holder = pkgutil.resolve_name(owner)
    original = getattr(holder, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return around(original, *arguments, **keywords)

    setattr(holder, name, wrapped)


class Report:
    """Counts the parts of a model that isobit took, and those that it left, by reason."""

    def __init__(self) -> None:
        self._taken: collections.Counter[str] = collections.Counter()
        self._left: collections.Counter[tuple[str, str]] = collections.Counter()
        self.packed_layers = self.irregular_layers = 0

    def offer(self, part: str, take: Callable[[], None]) -> None:
        """`take` raises Unsupported before it changes anything, or else replaces the part."""
        try:
            take()
            self._taken[part] += 1
        except Unsupported as reason:
            self._left[part, str(reason)] += 1

    def announce(self, engine: str) -> None:
        """Prints the line for the model that has just been loaded, and begins to count anew."""

        def of(part: str, count: int) -> str:
            return f"the {part} of {count} layer{'s' * (count > 1)}"

        taken = " and ".join(of(*each) for each in self._taken.items())
        left = [f"{engine} keeps {of(part, n)}: {why}" for (part, why), n in self._left.items()]
        if not taken and not left:
            left = ["the model has no MoE layer"]
        packed = [f"packed {of('weights', self.packed_layers)}"] if self.packed_layers else []
        if self.irregular_layers:
            packed.append(
                f"some of {of('weights', self.irregular_layers)} don't pack, and stay plain"
            )
        say("; ".join([f"replaced {taken or 'nothing'}", *packed, *left]))
        self.packed_layers = self.irregular_layers = 0
        self._taken.clear()
        self._left.clear()
        _metrics.start()

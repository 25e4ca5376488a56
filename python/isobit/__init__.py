"""Kernels for LLM serving: compiled on first use, tuned for the device, and exact to the bit."""

import sys

from isobit import _core, ops
from isobit._core import CompileError, prometheus_stats, set_launch_overlap, stats
from isobit._kernel import Kernel, kernel, load
from isobit._pack import pack, unpack
from isobit._packed import Packed
from isobit._padding import pad_weights
from isobit._planning import TuningResult, interpreting, tuning

__version__ = _core.version()

__all__ = [
    "CompileError",
    "Kernel",
    "Packed",
    "TuningResult",
    "interpreting",
    "kernel",
    "load",
    "ops",
    "pack",
    "pad_weights",
    "prometheus_stats",
    "set_launch_overlap",
    "stats",
    "tuning",
    "unpack",
]

if "torch" in sys.modules:
    import isobit.torch_ops  # noqa: F401

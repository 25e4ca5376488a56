"""What isobit costs the host: one Python call beside Triton's and PyTorch's, and the import."""

import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import copies
import harness
import torch
import triton_peers

import isobit

# Few enough that the driver's queue never fills and makes the host wait.
_CALLS = 200
_ROUNDS = 25


def microseconds_per_call(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    first = next(iter(calls.values()))()
    expected = first.clone() if isinstance(first, torch.Tensor) else first
    for call in calls.values():
        torch.testing.assert_close(call(), expected, rtol=0.03, atol=0.03)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_CALLS):
                call()
            samples[name].append((time.perf_counter() - start) * 1e6 / _CALLS)
    return {name: statistics.median(times) for name, times in samples.items()}


def call_costs() -> dict[str, dict[str, float]]:
    results = {}
    for operation in copies.OPERATIONS:
        if operation.name not in ("silu_and_mul", "gather_spec_extras"):
            continue
        inputs = operation.inputs(*operation.shapes[0])
        versions = {
            "isobit": operation.ours,
            "Triton": getattr(triton_peers, operation.name),
            "PyTorch": operation.pytorch,
        }
        costs = results[operation.name] = microseconds_per_call(
            {name: functools.partial(version, *inputs) for name, version in versions.items()}
        )
        before = isobit.stats()["launches"]
        operation.ours(*inputs)
        launches = isobit.stats()["launches"] - before
        times = "  ".join(f"{name} {us:.2f} us" for name, us in costs.items())
        share = costs["isobit"] / costs["Triton"]
        print(f"{operation.name:<20} {times}  | {share:.3f} of Triton's, {launches} launch")
    return results


def import_milliseconds() -> float:
    script = "import time; t = time.perf_counter(); import isobit; print(time.perf_counter() - t)"
    runs = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5)]
    return statistics.median(runs) * 1e3


def main() -> None:
    arguments = harness.argument_parser(__doc__).parse_args()
    milliseconds = import_milliseconds()
    print(f"import isobit: {milliseconds:.0f} ms")
    harness.start_gpu()
    harness.write_json(arguments.json, {"import_ms": milliseconds, "call_us": call_costs()})


if __name__ == "__main__":
    main()

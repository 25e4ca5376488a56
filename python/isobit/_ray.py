"""`isobit tune --ray`: a sweep on a Ray cluster, as one task for each case and kind of device.

A task runs `isobit tune` on its node. Its table is merged here as soon as it arrives.
"""

import collections
import contextlib
import ctypes
import dataclasses
import json
import logging
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ray

from isobit.__main__ import PROGRAM

_NODE_LABEL = "ray.io/node-id"
_RETRIES = 3
_CONNECT_SECONDS = 10
_PROBE_SECONDS = 120
_PR_SET_PDEATHSIG = 1
_MISMATCH, _ENVIRONMENT = 1, 3


@dataclasses.dataclass(frozen=True)
class Request:
    """As cli/ray.cpp writes it."""

    address: str
    device: str  # "cpu", "cuda" or "hip"; if empty, GPUs where the cluster has any.
    workloads: dict[str, Any]  # The workload for "cpu", and the one for "gpu".
    flags: list[str]  # For each task's `isobit tune`.
    budget_seconds: float | None
    cache: str
    out: str
    as_json: bool


@dataclasses.dataclass(frozen=True)
class _Outcome:
    status: int
    results: list[dict[str, Any]]
    messages: str
    table: str


@dataclasses.dataclass(frozen=True)
class _Pool:
    """The nodes of one kind of device. Its name counts: an H100 and an H200 have one SKU."""

    sku: str
    name: str
    device: str
    nodes: list[Any]

    def task_options(self) -> dict[str, Any]:
        ids = ",".join(node["NodeID"] for node in self.nodes)
        # A timing needs its device to itself, and the host's is all its cores.
        cores = min(node["Resources"].get("CPU", 0) for node in self.nodes)
        needs = {"num_cpus": cores} if self.device == "cpu" else {"num_gpus": 1, "num_cpus": 0}
        return {"label_selector": {_NODE_LABEL: f"in({ids})"}, **needs}


def _isobit(*words: str | Path) -> subprocess.CompletedProcess[str]:
    """The program dies with this process. Left running, it would disturb a retry's timings."""
    prctl = ctypes.CDLL(None).prctl
    done = subprocess.run(
        [PROGRAM, *words],
        capture_output=True,
        text=True,
        errors="replace",
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
    )
    if done.returncode < 0:
        raise ChildProcessError(f"isobit {words[0]} ended with signal {-done.returncode}")
    return done


def _merge(*words: str | Path) -> None:
    if (done := _isobit("merge", *words)).returncode != 0:
        raise OSError(done.stderr.removeprefix("isobit: ").strip())


def _devices() -> Any:
    return json.loads(_isobit("doctor", "--json").stdout)["devices"]


def _tune(
    workload: dict[str, Any], words: list[str], known_table: str, device_name: str
) -> _Outcome:
    with tempfile.TemporaryDirectory() as folder:
        case, known, table = (Path(folder, name) for name in ("case.json", "known", "table"))
        if known_table:
            known.write_text(known_table, "utf-8")
            _merge(known)
        case.write_text(json.dumps(workload))
        done = _isobit("tune", case, "--json", "--out", table, *words)
        results = json.loads(done.stdout)["results"] if done.stdout else []
        text = table.read_text("utf-8") if table.exists() else ""
    results = [result | {"device": device_name} for result in results]
    return _Outcome(done.returncode, results, done.stderr, text)


def _remote(function: Callable[..., object], **options: Any) -> Any:
    return ray.remote(max_retries=_RETRIES, **options)(function)


def _pools(wanted: str) -> list[_Pool]:
    nodes = [node for node in ray.nodes() if node["Alive"]]
    with_gpus = [node for node in nodes if node["Resources"].get("GPU")]
    on_gpus = wanted != "cpu" and bool(wanted or with_gpus)
    nodes = with_gpus if on_gpus else [node for node in nodes if node["Resources"].get("CPU")]
    probe = _remote(_devices, num_cpus=0, num_gpus=int(on_gpus))
    probes = [
        probe.options(label_selector={_NODE_LABEL: node["NodeID"]}).remote() for node in nodes
    ]
    groups = collections.defaultdict(list)
    for node, devices in zip(nodes, ray.get(probes, timeout=_PROBE_SECONDS), strict=True):
        device = devices[0 if on_gpus else -1]
        kind = device["device"].partition(":")[0]
        if on_gpus and kind == "cpu":
            raise OSError(f"{node['NodeName']} has GPUs that isobit can't use; run isobit doctor")
        if wanted in ("", kind):
            groups[device["sku"], device["name"], kind].append(node)
    if not groups:
        raise OSError(f"the Ray cluster has no {wanted or 'usable'} device")
    pools = [_Pool(*key, members) for key, members in groups.items()]
    for sku in sorted({pool.sku for pool in pools}):
        if len(names := [pool.name for pool in pools if pool.sku == sku]) > 1:
            print(
                f"isobit: {' and '.join(names)} are tuned apart, but share the table of {sku}, "
                "which keeps the faster entry of each bucket",
                file=sys.stderr,
            )
    return pools


def _submit(request: Request, known_table: str) -> Iterator[Any]:
    known = ray.put(known_table)
    for pool in _pools(request.device):
        workload = request.workloads["cpu" if pool.device == "cpu" else "gpu"]
        task = _remote(_tune, retry_exceptions=[ChildProcessError], **pool.task_options())
        words = ["--device", pool.device, *request.flags]
        for case in workload["kernels"]:
            yield task.remote(workload | {"kernels": [case]}, words, known, pool.name)


def _outcomes(tasks: list[Any], budget_seconds: float | None) -> Iterator[_Outcome]:
    start = time.monotonic()
    while tasks:
        left = budget_seconds and max(budget_seconds - (time.monotonic() - start), 0)
        ready, tasks = ray.wait(tasks, timeout=left)
        if not ready:
            return
        try:
            yield ray.get(ready[0])
        except ray.exceptions.RayError as error:
            yield _Outcome(_ENVIRONMENT, [], f"isobit: a task failed: {error}\n", "")


def _row(result: dict[str, Any]) -> str:
    figures = f"{'-':>13} {'-':>6}"
    if result["schedule"] and (time_us := result["microseconds"]):
        figures = f"{time_us:10.2f} us {result['default_microseconds'] / time_us:5.2f}x"
    where = f"{result['device']} ({result['sku']})"
    return f"{where:<36} {figures}  {result['status']:<8}  {result['name']}"


def _sweep(request: Request, scratch: Path) -> Sequence[_Outcome]:
    # The tasks get what is known here, so that a rerun resumes on any node.
    known = scratch / "known"
    _isobit("merge", request.cache, "--out", known)
    tasks = list(_submit(request, known.read_text("utf-8") if known.exists() else ""))
    outcomes, tables = [], []
    try:
        for number, outcome in enumerate(_outcomes(tasks, request.budget_seconds)):
            outcomes.append(outcome)
            if outcome.table:
                table = scratch / f"{number}.jsonl"
                table.write_text(outcome.table, "utf-8")
                tables.append(table)
                _merge(table)
            print(outcome.messages, end="", file=sys.stderr)
            for result in [] if request.as_json else outcome.results:
                print(_row(result), file=sys.__stdout__, flush=True)
    finally:
        # A sweep that is interrupted keeps what it has finished.
        if request.out and tables:
            _merge(scratch, "--out", request.out)
    if left := len(tasks) - len(outcomes):
        print(f"isobit: the budget left {left} cases for another run", file=sys.stderr)
    return outcomes


def _require_listener(address: str) -> None:
    """Ray itself retries a mistyped address for many minutes."""
    if address in ("auto", "local"):
        return
    parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
    if not (parts.hostname and parts.port):
        raise ValueError(f"--ray is {address!r}; write HOST:PORT, ray://HOST:PORT, auto or local")
    try:
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise OSError(f"no Ray cluster answers at {address}: {error}") from None


def tune(request: Request) -> int:
    """Returns the command's exit status."""
    _require_listener(request.address)
    # Ray prints its notices, such as a worker's death, on standard output.
    with contextlib.redirect_stdout(sys.stderr), tempfile.TemporaryDirectory() as scratch:
        ray.init(request.address, logging_level=logging.WARNING, log_to_driver=False)
        try:
            outcomes = _sweep(request, Path(scratch))
        except ray.exceptions.RayError as error:
            raise OSError(f"the cluster's nodes can't run isobit: {error}") from None
        finally:
            ray.shutdown()
    if request.as_json:
        results = [result for outcome in outcomes for result in outcome.results]
        print(json.dumps({"version": 1, "results": results}, indent=2))
    statuses = {outcome.status for outcome in outcomes}
    return _MISMATCH if _MISMATCH in statuses else max(statuses, default=0)

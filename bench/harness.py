"""What the GPU benchmarks share: timing in CUDA graphs, choosing a peer's best, and reporting."""

import argparse
import contextlib
import json
import random
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import torch

import isobit

Config = dict[str, Any]
Inputs = TypeVar("Inputs")

_FLUSH_BYTES = 128 << 20
_ROUNDS = 11
_SEARCH_ROUNDS = 3


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", type=Path, help="write the results here")
    return parser


def _add_comparison_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", default="", metavar="REGEX", help="run the rows that match")
    parser.add_argument("--tune", action="store_true", help="tune isobit on each row first")
    parser.add_argument("--no-peers", action="store_true", help="time isobit alone")
    parser.add_argument("--configs", type=Path, help="keeps the peers' best configurations")


def add_floor_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--read-tbs", type=float, help="the read bandwidth; by default, measured")
    parser.add_argument(
        "--tflops",
        type=float,
        default=797,
        help="the 16-bit GEMM rate, an H100's by default; FP8 has twice that",
    )


def start_gpu() -> None:
    """Moves to a stream that can be captured, or exits if there is no GPU."""
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    torch.cuda.set_stream(torch.cuda.Stream())
    torch.set_grad_enabled(False)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)


def target() -> str:
    """isobit's name for this GPU's architecture."""
    major, minor = torch.cuda.get_device_capability()
    return f"sm_{major}{minor}{'a' * (major >= 9)}"


def write_json(path: Path | None, results: object) -> None:
    if path is not None:
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
        report = {"version": 1, "device": device, "torch": torch.__version__, "results": results}
        path.write_text(json.dumps(report, indent=1) + "\n")


class Graph:
    """The calls, captured in order. Their results stay alive, so each call has its own output."""

    def __init__(self, calls: Sequence[Callable[[], Any]]) -> None:
        self._calls = calls  # They own tensors that the graph reads.
        calls[0]()
        torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        self.graph.capture_begin()
        try:
            self.results = [call() for call in calls]
        finally:
            self.graph.capture_end()


def microseconds_per_call(
    graphs: Mapping[str, Graph], reset: Callable[[], None], rounds: int = _ROUNDS
) -> dict[str, float]:
    """Replays the graphs in turn, each from a cold L2, and returns the median of each."""
    # Reading evicts the cache and leaves no dirty lines. It also keeps the GPU busy while the host
    # queues the replay, so no launch latency lies between the events.
    flush = torch.empty(_FLUSH_BYTES // 4, device="cuda")
    events: dict[str, list[Any]] = {name: [] for name in graphs}
    order = random.Random(0)
    for _ in range(rounds + 1):
        # Under a power limit, a replay's clock depends on what ran before it.
        for name, graph in order.sample(list(graphs.items()), len(graphs)):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            reset()
            flush.sum()
            flush.sum()
            start.record()
            graph.graph.replay()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in pairs[1:])
        * 1e3
        / len(graphs[name].results)
        for name, pairs in events.items()
    }


@dataclass
class Contender(Generic[Inputs]):
    """`prepare` does what isn't timed, and returns the call that is."""

    name: str
    prepare: Callable[[Inputs, Config], Callable[[], Any]]
    configs: Sequence[Config] = ({},)
    is_whole: bool = True  # If it does only part of the work, it is shown but is no one's rival.
    # How precompile.py readies it: as Triton kernels, by a first call in a thread, or not at all.
    ahead: Literal["triton", "thread", "no"] = "triton"


@dataclass
class Trial(Generic[Inputs]):
    """One row of a table: the same inputs for everyone, and how to judge a result."""

    name: str
    inputs: Sequence[Inputs]
    floor_us: float
    # Each raises AssertionError unless its argument is the right result for inputs[0].
    check_peer: Callable[[Any], None]
    check_bits: Callable[[Any], None]
    reset: Callable[[], None] = lambda: None  # Restores what a call updates in place.

    def capture(
        self, contender: Contender[Inputs], config: Config, check: Callable[[Any], None]
    ) -> Graph:
        graph = Graph([contender.prepare(inputs, config) for inputs in self.inputs])
        self.reset()
        graph.graph.replay()
        check(graph.results[0])
        return graph


class BestConfigs:
    """The peers' fastest configuration for each row, searched once and kept in a file."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._best: dict[str, Config] = {}
        if path is not None and path.exists():
            self._best = json.loads(path.read_text())

    def candidates(self, row: str, peer: Contender[Any]) -> Sequence[Config]:
        key = f"{peer.name} {row}"
        return [self._best[key]] if key in self._best else peer.configs

    def choose(self, trial: Trial[Inputs], peer: Contender[Inputs]) -> Config:
        candidates = self.candidates(trial.name, peer)
        if len(candidates) == 1:
            return candidates[0]
        timed, failures = [], []
        graphs: dict[str, Graph] = {}
        for config in candidates:
            graphs.clear()
            torch.cuda.empty_cache()  # A capture can't free the memory of earlier graphs.
            try:
                graphs[peer.name] = trial.capture(peer, config, trial.check_peer)
            except Exception as error:  # A tile may need more shared memory than the GPU has.
                failures.append(error)
                continue
            times = microseconds_per_call(graphs, trial.reset, _SEARCH_ROUNDS)
            timed.append((times[peer.name], config))
        if not timed:
            raise failures[0]
        best = self._best[f"{peer.name} {trial.name}"] = min(timed, key=lambda pair: pair[0])[1]
        if self._path is not None:
            self._path.write_text(json.dumps(self._best, indent=1) + "\n")
        return best


@dataclass
class Result:
    name: str
    floor_us: float
    us: dict[str, float] = field(default_factory=dict)
    configs: dict[str, Config] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    partial: list[str] = field(default_factory=list)  # Those who do only part of the work.
    errors: dict[str, float] = field(default_factory=dict)  # Relative, against float64.

    @property
    def speedup(self) -> float | None:
        """The best peer's time over isobit's."""
        whole = {name: us for name, us in self.us.items() if name not in self.partial}
        peers = [us for name, us in whole.items() if not name.startswith("isobit")]
        return min(peers) / self.us["isobit"] if peers and "isobit" in self.us else None

    def __str__(self) -> str:
        parts = [f"{self.name:<46} floor {self.floor_us:7.2f}"]
        parts += [f"{name} {us:8.2f}" for name, us in self.us.items()]
        if "isobit" in self.us:
            parts.append(f"| {self.us['isobit'] / self.floor_us:.2f}x the floor")
        if self.speedup is not None:
            parts.append(f"{self.speedup:.3f}x the best peer's speed")
        parts += [f"\n    {name} FAILED: {why}" for name, why in self.failures.items()]
        return "  ".join(parts)


def compare(
    trial: Trial[Inputs],
    ours: Sequence[Contender[Inputs]],
    peers: Sequence[Contender[Inputs]],
    best: BestConfigs,
    tune: bool,
) -> Result:
    """Checks and times all who can run the trial, side by side. A failure is recorded."""
    result = Result(
        trial.name, trial.floor_us, partial=[peer.name for peer in peers if not peer.is_whole]
    )
    graphs = {}
    for contender in (*ours, *peers):
        try:
            if contender in peers:
                config = result.configs[contender.name] = best.choose(trial, contender)
                graphs[contender.name] = trial.capture(contender, config, trial.check_peer)
                continue
            with isobit.tuning() if tune and contender is ours[0] else contextlib.nullcontext():
                contender.prepare(trial.inputs[0], {})()
            graphs[contender.name] = trial.capture(contender, {}, trial.check_bits)
        except Exception as error:
            result.failures[contender.name] = f"{type(error).__name__}: {error}"[:600]
    result.us = microseconds_per_call(graphs, trial.reset)
    graphs.clear()
    torch.cuda.empty_cache()
    print(result, flush=True)
    return result


def assert_same_bits(actual: torch.Tensor, expected: torch.Tensor) -> None:
    actual, expected = (t.contiguous().view(torch.uint8) for t in (actual, expected))
    if not torch.equal(actual, expected.to(actual.device)):
        raise AssertionError("the output's bits differ from the reference's")


def _speed(speedups: Sequence[float], whose: str) -> str:
    if not speedups:
        return ""
    mean = statistics.geometric_mean(speedups)
    return f", {mean:.3f}x {whose}'s speed (worst {min(speedups):.3f}x of {len(speedups)})"


def summarize(
    results: Sequence[Result], groups: Mapping[str, str], rivals: Sequence[str] = ()
) -> None:
    """For each group of rows, given by a pattern, prints the geometric means and the worst row.

    isobit is compared with the best peer of each row, and with each of `rivals` alone.
    """
    for title, pattern in groups.items():
        rows = [row for row in results if re.search(pattern, row.name) and "isobit" in row.us]
        if not rows:
            continue
        floor = statistics.geometric_mean(row.us["isobit"] / row.floor_us for row in rows)
        line = f"{title}, {len(rows)} rows: {floor:.3f}x the floor"
        line += _speed([row.speedup for row in rows if row.speedup is not None], "the best peer")
        for name in rivals:
            line += _speed(
                [row.us[name] / row.us["isobit"] for row in rows if name in row.us], name
            )
        print(line)


def _run_all(
    results: Iterable[Result],
    groups: Mapping[str, str],
    output: Path | None,
    rivals: Sequence[str] = (),
) -> None:
    """Saves each result as it comes, then summarizes. Exits with 1 if isobit failed a row."""
    start = time.perf_counter()
    done = []
    for result in results:
        done.append(result)
        write_json(output, [asdict(row) | {"speedup": row.speedup} for row in done])
    summarize(done, groups, rivals)
    print(f"times in us; the run took {time.perf_counter() - start:.0f} s")
    if any(name.startswith("isobit") for row in done for name in row.failures):
        raise SystemExit(1)


def main(
    parser: argparse.ArgumentParser,
    results: Callable[[argparse.Namespace], Iterable[Result]],
    groups: Mapping[str, str],
    rivals: Sequence[str] = (),
) -> None:
    """Runs a comparison from the command line. `parser` has the benchmark's own flags."""
    _add_comparison_arguments(parser)
    arguments = parser.parse_args()
    start_gpu()
    torch.manual_seed(0)
    _run_all(results(arguments), groups, arguments.json, rivals)

"""Compiles on all cores ahead of a search, which would compile one kernel at a time."""

import contextlib
import functools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
from harness import BestConfigs, Contender, Inputs
from triton.runtime import JITFunction, driver

# Forked workers inherit these; Triton's functions can't be pickled.
_jobs: list[Callable[[], Any]] = []


def contenders(
    rows: Sequence[tuple[str, Inputs, Sequence[Contender[Inputs]]]], best: BestConfigs
) -> None:
    """Compiles what the search may try. A row is its name, sample inputs and its contenders."""

    def each_call(ahead: str, run: Callable[[Callable[[], Any]], object]) -> None:
        for name, inputs, everyone in rows:
            for each in filter(lambda each: each.ahead == ahead, everyone):
                for config in best.candidates(name, each):
                    try:
                        run(each.prepare(inputs, config))
                    except Exception as error:
                        print(f"{each.name} {config} fails on {name}: {error!r}")

    with in_parallel():
        each_call("triton", lambda call: call())

    stream = torch.cuda.current_stream()

    # A failure comes again, and is reported, when the call is made in earnest.
    def in_thread(call: Callable[[], Any]) -> None:
        with torch.cuda.stream(stream):
            call()

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        each_call("thread", lambda call: pool.submit(in_thread, call))


@contextlib.contextmanager
def in_parallel() -> Iterator[None]:
    """Inside, Triton kernels are noted and skipped. On exit all compile."""
    compile_now, run = JITFunction._do_compile, JITFunction.run
    jobs = {}

    def note(function: Any, key: str, *arguments: Any) -> None:
        jobs[id(function), key] = functools.partial(compile_now, function, key, *arguments)

    # Even a compiled one mustn't run: its indices may be the output of one that was skipped.
    def skip(function: Any, *arguments: Any, **options: Any) -> Any:
        return run(function, *arguments, **options | {"warmup": True})

    with mock.patch.multiple(JITFunction, _do_compile=note, run=skip):
        yield
    if not jobs:
        return
    start = time.perf_counter()
    _jobs[:] = jobs.values()
    workers = min(len(os.sched_getaffinity(0)), len(_jobs))
    target = driver.active.get_current_target()
    # A forked process may not call CUDA, so it gets the target ready-made.
    with (
        mock.patch.object(driver.active, "get_current_target", return_value=target),
        multiprocessing.get_context("fork").Pool(workers) as pool,
    ):
        # A worker that dies never answers. What it left compiles when it is used.
        pool.map_async(_compile, range(len(_jobs)), chunksize=1).wait(10 + 4 * len(_jobs) / workers)
    print(f"compiled {len(_jobs)} Triton kernels in {time.perf_counter() - start:.1f} s")


def _compile(job: int) -> None:
    # A failure comes again, and is reported, when the kernel is used.
    with contextlib.suppress(Exception):
        kernel = _jobs[job]()
        driver.active.launcher_cls(kernel.src, kernel.metadata)

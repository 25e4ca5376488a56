"""Fills Triton's disk cache on all cores, since a search would compile one kernel at a time."""

import contextlib
import functools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from triton.runtime import JITFunction, driver

# Forked workers inherit these; Triton's functions can't be pickled.
_jobs: list[Callable[[], Any]] = []


@contextlib.contextmanager
def in_parallel() -> Iterator[None]:
    """Inside, a Triton kernel that isn't compiled is noted and skipped. On exit all compile."""
    compile_now = JITFunction._do_compile
    jobs = {}

    def note(function: Any, key: str, *arguments: Any) -> None:
        jobs[id(function), key] = functools.partial(compile_now, function, key, *arguments)

    with mock.patch.object(JITFunction, "_do_compile", note):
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

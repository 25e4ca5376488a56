"""Copies isobit's counters to the engine's /metrics.

An engine serves that page from another process than the one that runs the model. Both engines merge
in whatever their processes write through prometheus_client to PROMETHEUS_MULTIPROC_DIR.
"""

import functools
import os
import threading
import time

import isobit

_SECONDS_BETWEEN_COPIES = 5


@functools.cache
def start() -> None:
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        return
    from prometheus_client import Counter

    copied = dict.fromkeys(isobit.stats(), 0)
    counters = {name: Counter(f"isobit_{name}", f"isobit's {name}") for name in copied}

    def copy() -> None:
        while True:
            for name, value in isobit.stats().items():
                counters[name].inc(value - copied[name])
                copied[name] = value
            time.sleep(_SECONDS_BETWEEN_COPIES)

    threading.Thread(target=copy, name="isobit-metrics", daemon=True).start()

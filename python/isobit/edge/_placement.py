"""Chooses the unit of a phone on which each part of a model runs."""

import numbers
from collections.abc import Mapping

# Measured by vLLM-Omni, not by isobit: a speech model's parts on a Snapdragon 8 Elite in fp16, in
# milliseconds for each 80 ms frame of audio.
PLACEMENT_MS_PER_FRAME = {
    "talker_step": {"npu": 15.8, "gpu": 29.9, "cpu": 29.8},
    "predictor_step_x15": {"npu": 33.9, "gpu": 65.0, "cpu": 72.3},
    "code2wav_chunk": {"npu": 182.0, "gpu": 21.7, "cpu": 109.0},
}


def place(timings: Mapping[str, Mapping[str, float]] | None = None) -> dict[str, str]:
    """Each component's fastest unit, the first of those that tie, from `{key: {unit: ms}}`."""
    timings = PLACEMENT_MS_PER_FRAME if timings is None else timings
    for key, times in timings.items():
        if not times:
            raise ValueError(f"{key} has no timings")
        for unit, time in times.items():
            if not (isinstance(time, numbers.Real) and float(time) >= 0):
                raise ValueError(f"{key} on {unit}: {time!r} is not a time")
    return {key: min(times, key=times.__getitem__) for key, times in timings.items()}

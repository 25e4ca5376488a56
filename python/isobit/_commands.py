"""The commands that the native program parses and then hands to Python (cli/python.h)."""

import importlib.util
import json
import signal
import sys
from pathlib import Path

from isobit._checkpoint import pad_checkpoint
from isobit._model_files import CONFIGS, model_folder
from isobit.exact import records

_BAD_INPUT = 2
_ENVIRONMENT = 3


def _require(feature: str, library: str, extra: str, *modules: str) -> None:
    if not all(importlib.util.find_spec(module) for module in modules):
        raise OSError(
            f"{feature} needs {library}: {sys.executable} -m pip install 'isobit[{extra}]'"
        )


def _run(command: str, *words: str) -> int:
    if command == "fetch-configs":
        sys.stdout.buffer.write(bytes(model_folder(words[0], only=CONFIGS)))
        return 0
    if command == "pad":
        model, target, gpus = words
        pad_checkpoint(model, Path(target), int(gpus))
        return 0
    if command == "export-onnx":
        _require(command, "PyTorch and ONNX", "edge", "torch", "onnxscript", "safetensors")
        from isobit.edge._onnx import export_checkpoint

        model, target, cache_len = words
        export_checkpoint(model, int(cache_len), Path(target))
        return 0
    if command == "replay":
        _require(command, "PyTorch and transformers", "transformers", "torch", "transformers")
        model, path, target, dtype = words
        served = records.read(Path(path))
        from isobit.exact._replay import replay

        return replay(model, served, target, dtype)
    _require("--ray", "Ray", "ray", "ray")
    from isobit import _ray

    return _ray.tune(_ray.Request(**json.loads(Path(words[0]).read_bytes())))


def main() -> int:
    # As an exception, a request to stop removes unfinished work and keeps what is finished.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        return _run(*sys.argv[1:])
    except (ValueError, OSError) as error:
        print(f"isobit: {error}", file=sys.stderr)
        return _BAD_INPUT if isinstance(error, ValueError) else _ENVIRONMENT
    except KeyboardInterrupt:
        print("isobit: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT

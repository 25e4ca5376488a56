"""The entry points that vLLM and SGLang call in each of their processes.

They stand outside the package `isobit`, so that an engine loads none of it unless ISOBIT_ENGINE
is set.
"""

import importlib
import os


def _start(engine: str) -> None:
    setting = os.environ.get("ISOBIT_ENGINE", "")
    if not setting:
        return
    # SGLang logs a plugin's exception and serves without the plugin, so these end the process.
    if setting not in ("experts", "exact"):
        raise SystemExit(
            f"isobit: ISOBIT_ENGINE is {setting!r}, but must be 'experts', 'exact' or unset"
        )
    module = engine if setting == "experts" else f"{engine}_exact"
    try:
        importlib.import_module("isobit.engines._startup").check_version(engine)
        importlib.import_module(f"isobit.engines.{module}").install()
    except (ImportError, AttributeError) as error:
        raise SystemExit(
            f"isobit: this {engine} lacks something that the plugin needs ({error}). Install a "
            "version that isobit's manual names, or unset ISOBIT_ENGINE"
        ) from error


def vllm() -> None:
    _start("vllm")


def sglang() -> None:
    _start("sglang")

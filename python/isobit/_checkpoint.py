"""`isobit pad`: writes a copy of a checkpoint whose sizes divide by a number of GPUs."""

import contextlib
import fcntl
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from isobit import _padding
from isobit._padding import HEADS, INTERMEDIATE, LINEAR_HEADS, ORIGINALS, Growth
from isobit._safetensors import Entry, Shard

_CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".index.json")
_DTYPES = {"U8": "uint8", "F8_E4M3": "float8_e4m3fn"}
_KV_HEADS = "num_key_value_heads"
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_UNPADDED = ("intermediate_size", "shared_expert_intermediate_size", _KV_HEADS, "vocab_size")
_MOST_GPUS = 1024
# Each GPU's rows of 16-bit weights then start on 16 bytes.
_ALIGNED_WIDTH = 8


def read_object(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ValueError(f"{path} is missing")
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return value


def read_shards(folder: Path) -> list[Shard]:
    if not (folder / _INDEX).exists():
        shards = [Shard(path) for path in sorted(folder.glob("*.safetensors"))]
        if not shards:
            raise ValueError(f"{folder} holds no .safetensors file")
        return shards
    files = read_object(folder / _INDEX).get("weight_map")
    if not isinstance(files, dict):
        raise ValueError(f"{folder / _INDEX} has no weight_map")
    by_file: dict[str, Shard] = {}
    for name, file in files.items():
        if not isinstance(file, str) or "/" in file or not (folder / file).is_file():
            raise ValueError(f"{_INDEX} puts {name} in {file!r}, which is not a file in {folder}")
        if file not in by_file:
            by_file[file] = Shard(folder / file)
        if name not in by_file[file].entries:
            raise ValueError(f"{_INDEX} puts {name} in {file}, which doesn't hold it")
    return list(by_file.values())


def _scale_block(entries: Mapping[str, Entry]) -> int:
    """How many of an expert's channels share a scale, and so must stay on one GPU."""
    for name, entry in entries.items():
        if name.endswith("down_proj.weight_scale_inv"):
            return _padding.FP8_BLOCK
        if name.endswith("down_proj.weight_scale") and entry.dtype in _DTYPES:
            return _padding.NVFP4_BLOCK
    return 1


def _is_indivisible(config: Mapping[str, Any], key: str, gpus: int) -> bool:
    size = config.get(key)
    if not isinstance(size, int) or size % gpus == 0:
        return False
    # Engines give several GPUs a copy of one KV head.
    return key != _KV_HEADS or gpus % size != 0


def _padded_config(config: dict[str, Any], gpus: int, scale_block: int) -> dict[str, Any]:
    sizes = {key: config[key] for key in (HEADS, LINEAR_HEADS, INTERMEDIATE) if config.get(key)}
    if not sizes:
        raise ValueError(f"{_CONFIG} has none of {HEADS}, {LINEAR_HEADS} and {INTERMEDIATE}")
    is_experts_width = INTERMEDIATE not in sizes and any(map(config.get, _EXPERT_COUNTS))
    if is_experts_width and _is_indivisible(config, "intermediate_size", gpus):
        raise ValueError(
            f"the experts' width, intermediate_size, doesn't divide by {gpus}, "
            f"and only a model with a {INTERMEDIATE} can be padded"
        )
    padded = dict(sizes)
    for key, size in sizes.items():
        if not isinstance(size, int) or size < 0:
            raise ValueError(f"{_CONFIG}: {key} must be a size, not {size!r}")
        needed = gpus * (scale_block if key == INTERMEDIATE else 1)
        step = max(needed, gpus * _ALIGNED_WIDTH) if key == INTERMEDIATE else needed
        if size % needed:
            padded[key] = size + -size % step
    if padded.get(HEADS) != sizes.get(HEADS):
        if "qk_nope_head_dim" not in config:
            raise ValueError(
                f"{sizes[HEADS]} attention heads don't divide by {gpus}, "
                "and only MLA and linear-attention heads can be padded"
            )
        if config.get(_KV_HEADS) == sizes[HEADS]:
            padded[_KV_HEADS] = padded[HEADS]
    return config | padded | {ORIGINALS: sizes}


def _growths(entries: Mapping[str, Entry], config: dict[str, Any]) -> dict[str, Growth]:
    padding = _padding.Padding(config)
    growths = {
        name: growth
        for name, entry in sorted(entries.items())
        if (growth := padding.growth(name, entry.shape, _DTYPES.get(entry.dtype, entry.dtype)))
    }
    # A tensor that the rules miss would leave a checkpoint that disagrees with its config.
    grown_keys = {growth.key for growth in growths.values()}
    for key, original in config[ORIGINALS].items():
        if config[key] != original and key not in grown_keys:
            raise ValueError(f"{key} needs padding, but no tensor has a name that isobit can pad")
    for name in entries.keys() - growths.keys():
        module, _, leaf = name.rpartition(".")
        weight = growths.get(f"{module}.weight")
        if weight and not leaf.startswith("weight_scale") and _has_axis(entries[name], weight.axis):
            raise ValueError(f"{module}.weight needs padding, but isobit can't pad {name} with it")
    return growths


def _has_axis(entry: Entry, axis: int) -> bool:
    return math.prod(entry.shape[axis : axis + 1]) > 1


@contextlib.contextmanager
def _new_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder, which becomes `path` if all goes well."""
    partial = path.with_name(f".{path.name}.isobit-partial")
    partial.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as cleanup:
        lock = os.open(partial, os.O_RDONLY | os.O_NOFOLLOW)
        cleanup.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another isobit pad is writing {path}") from None
        cleanup.callback(shutil.rmtree, partial, ignore_errors=True)
        for leftover in partial.iterdir():
            leftover.unlink()
        yield partial
        partial.rename(path)


def _write_json(path: Path, value: object) -> None:
    with path.open("x") as file:
        file.write(json.dumps(value, indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())


def _index(shards: Sequence[Shard], growths: Mapping[str, Growth]) -> dict[str, Any]:
    entries = [(shard, *item) for shard in shards for item in shard.entries.items()]
    total = sum(entry.grown_size(growths.get(name)) for _, name, entry in entries)
    files = {name: shard.path.name for shard, name, _ in entries}
    return {"metadata": {"total_size": total}, "weight_map": dict(sorted(files.items()))}


def pad_checkpoint(source: Path, target: Path, gpus: int) -> None:
    if not 1 <= gpus <= _MOST_GPUS:
        raise ValueError(f"--tp must be from 1 to {_MOST_GPUS}, not {gpus}")
    target = target.resolve()
    if target.is_relative_to(source.resolve()):
        raise ValueError(f"{target} is inside the model's folder; choose another with -o")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ValueError(f"{target} exists and is not an empty folder; choose another with -o")
    original = read_object(source / _CONFIG)
    shards = read_shards(source)
    entries = {name: entry for shard in shards for name, entry in shard.entries.items()}
    config = _padded_config(original, gpus, _scale_block(entries))
    growths = _growths(entries, config)

    for key, size in config[ORIGINALS].items():
        print(f"{key}: {size} -> {config[key]}")
    for key in _UNPADDED:
        if _is_indivisible(config, key, gpus):
            print(f"note: {key} {config[key]} doesn't divide by {gpus}, and is not padded")
    with _new_folder(target) as folder:
        for number, shard in enumerate(shards, 1):
            print(f"[{number}/{len(shards)}] {shard.path.name}", flush=True)
            shard.write_grown(folder / shard.path.name, growths)
        written = {_CONFIG, *(shard.path.name for shard in shards)}
        for path in source.iterdir():
            if path.is_file() and not (
                path.name in written or path.name.endswith(_WEIGHT_SUFFIXES)
            ):
                shutil.copyfile(path, folder / path.name)
        _write_json(folder / _INDEX, _index(shards, growths))
        _write_json(folder / _CONFIG, config)
    print(f"padded {len(growths)} of {len(entries)} tensors into {target}")

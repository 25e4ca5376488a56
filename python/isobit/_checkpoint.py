"""`isobit pad`: writes a copy of a checkpoint whose sizes divide by a number of GPUs."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from isobit._model_files import CONFIG, files_not_fetched, model_folder, read_object
from isobit._pad_plan import PadPlan, plan_padding
from isobit._padding import Growth
from isobit._safetensors import Shard
from isobit._sizes import VOCABULARY, scopes_of

_INDEX = "model.safetensors.index.json"
_GENERATION = "generation_config.json"
_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".gguf", ".ckpt", ".h5", ".msgpack", ".onnx")
_WEIGHTS = (".safetensors", ".index.json", *_OTHER_WEIGHTS)
_TOOLS_FOLDERS = (".git", ".cache")
_UNPADDED = "it may hold weights that are not padded"
_MOST_GPUS = 1024


def _is_resource_fork(path: Path) -> bool:
    """macOS puts one beside each file that it copies to another kind of disk."""
    return path.name.startswith("._")


def read_shards(folder: Path) -> list[Shard]:
    if not (folder / _INDEX).exists():
        paths = sorted(folder.glob("*.safetensors"))
        shards = [Shard(path) for path in paths if not _is_resource_fork(path)]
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
            if leftover.is_dir() and not leftover.is_symlink():
                shutil.rmtree(leftover)
            else:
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


def _copy_other_files(source: Path, target: Path, above: tuple[Path, ...]) -> Iterator[str]:
    """Copies what `target` lacks, and yields a note for each file or folder that it leaves out.

    `above` is the new checkpoint's folder, and then those that are being copied.
    """
    above = (*above, source.resolve())
    for path in sorted(source.iterdir()):
        copy, reason = target / path.name, ""
        if copy.exists() or copy == above[0] / CONFIG:
            continue
        if _is_resource_fork(path) or path.name in _TOOLS_FOLDERS:
            reason = "it is no part of the model"
        elif path.is_dir() and any(each.is_relative_to(path.resolve()) for each in above):
            reason = "it links to a folder that holds it"
        elif path.is_dir():
            copy.mkdir()
            yield from _copy_other_files(path, copy, above)
        elif not path.is_file():
            reason = "it is not a file"
        elif path.name.endswith(_WEIGHTS):
            reason = _UNPADDED
        else:
            shutil.copyfile(path, copy)
        if reason:
            yield f"{path} is left out, as {reason}"


def _hide_new_tokens(source: Path, target: Path, plan: PadPlan) -> Iterator[str]:
    old, new = plan.changes.get(VOCABULARY, (0, 0))
    if old == new:
        return
    if (source / _GENERATION).is_file():
        settings = read_object(source / _GENERATION)
    else:
        # With that file, transformers no longer takes the special tokens from config.json.
        settings = {
            key: scope[key]
            for scope in reversed(scopes_of(plan.config))
            for key in _SPECIAL_TOKENS
            if scope.get(key) is not None
        }
    hidden = settings.get("suppress_tokens") or []
    if not isinstance(hidden, list):
        raise ValueError(f"{_GENERATION}: suppress_tokens must be a list, not {hidden!r}")
    settings["suppress_tokens"] = [*hidden, *range(old, new)]
    # Otherwise transformers may make the settings anew from config.json.
    settings.pop("_from_model_config", None)
    _write_json(target / _GENERATION, settings)
    yield (
        f"the new tokens {old} to {new - 1} have logits of 0, and must not be sampled; "
        f"{_GENERATION} suppresses them for transformers"
    )


def pad_checkpoint(model: str | Path, target: Path, gpus: int) -> None:
    if not 1 <= gpus <= _MOST_GPUS:
        raise ValueError(f"--tp must be from 1 to {_MOST_GPUS}, not {gpus}")
    target = target.resolve()
    if target.is_relative_to(Path(model).resolve()):
        raise ValueError(f"{target} is inside the model's folder; choose another with -o")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ValueError(f"{target} exists and is not an empty folder; choose another with -o")
    source = model_folder(model, but=[f"*{suffix}" for suffix in _OTHER_WEIGHTS])
    original = read_object(source / CONFIG)
    shards = read_shards(source)
    entries = {name: entry for shard in shards for name, entry in shard.entries.items()}
    for shard in shards:
        for name in shard.entries:
            if entries[name].path != shard.path:
                raise ValueError(f"{name} is in both {shard.path} and {entries[name].path}")
    plan = plan_padding(original, entries, gpus)

    for key, (size, padded) in plan.changes.items():
        print(f"{key}: {size} -> {padded}")
    with _new_folder(target) as folder:
        for note in (*plan.notes, *_hide_new_tokens(source, folder, plan)):
            print(f"note: {note}")
        for number, shard in enumerate(shards, 1):
            print(f"[{number}/{len(shards)}] {shard.path.name}", flush=True)
            shard.write_grown(folder / shard.path.name, plan.growths)
        _write_json(folder / _INDEX, _index(shards, plan.growths))
        for note in _copy_other_files(source, folder, (folder,)):
            print(f"note: {note}")
        for name in files_not_fetched(model, source):
            print(f"note: {model}/{name} is left out, as {_UNPADDED}")
        # The config comes last, since it makes a folder look like a model.
        _write_json(folder / CONFIG, plan.config)
    print(f"padded {len(plan.growths)} of {len(entries)} tensors into {target}")

"""Finds a model's folder, on this machine or on the Hugging Face Hub, and reads its JSON files."""

import importlib.util
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

CONFIG, MODELOPT = "config.json", "hf_quant_config.json"
CONFIGS = (CONFIG, MODELOPT)

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_STRING = r'("(?:\\.|[^"\\])*"?)'
_COMMENT = re.compile(_STRING + r"|//[^\n\r]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*[\]}])", re.DOTALL)


def model_folder(
    model: str | os.PathLike[str], only: Sequence[str] | None = None, but: Sequence[str] = ()
) -> Path:
    """The folder itself, or else the Hub's files for OWNER/NAME that match `only` and not `but`."""
    name = os.fspath(model)
    if Path(name).exists() or not _HUB_NAME.fullmatch(name):
        return Path(name)
    if not importlib.util.find_spec("huggingface_hub"):
        raise OSError(
            f"{name} is no folder here, and a Hugging Face name needs its client: "
            f"{sys.executable} -m pip install 'isobit[hub]'"
        )
    from huggingface_hub import errors, snapshot_download

    try:
        patterns = list(only) if only else None
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=list(but)))
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ValueError(
            f"{name} is neither a folder here nor a model that the Hugging Face Hub shows you: "
            f"{error}"
        ) from None
    except Exception as error:  # The client's transport has exceptions of its own.
        raise OSError(f"{name} is no folder here, and can't be downloaded: {error}") from None


def files_not_fetched(model: str | os.PathLike[str], folder: Path) -> list[str]:
    """Those on the Hub that `folder`, from model_folder, lacks. Offline, it gives a placeholder."""
    if folder == Path(model):
        return []
    from huggingface_hub import list_repo_files

    try:
        names = list_repo_files(os.fspath(model), revision=folder.name)
    except Exception:  # As above.
        return ["(any file that the cache lacks)"]
    return [name for name in names if not (folder / name).exists()]


def read_object(path: Path) -> dict[str, Any]:
    """Comments and trailing commas are allowed. Key order and infinities are kept."""
    if not path.is_file():
        raise ValueError(f"{path} is missing")
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data), "surrogateescape")
        text = _COMMENT.sub(lambda found: found[1] or " " + "\n" * found[0].count("\n"), text)
        value = json.loads(_LAST_COMMA.sub(r"\1", text))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return value

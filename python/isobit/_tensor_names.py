"""Says from a tensor's name which of a model's sizes it depends on, by models/tensors.jsonc."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from isobit import _core


class Role(NamedTuple):
    """What a tensor is to the layer that it belongs to."""

    extents: tuple[str, ...]  # Of which the layer has one.
    side: str  # Whether that is its "outputs" or its "inputs".
    stacked: bool
    parts: int
    leaf: Mapping[str, Any] | None  # An entry of "leaves", or None for a vector.


@functools.cache
def _table() -> Any:
    return json.loads(_core.model_table("tensors"))


@functools.cache
def _pattern(text: str, *, anywhere: bool = False) -> re.Pattern[str]:
    table = _table()
    while (word := re.search("|".join(table["words"]), text)) is not None:
        text = text.replace(word[0], f"(?:{table['words'][word[0]]})")
    layer = f"(?:{table['layer']})" + ("?" if anywhere else "")
    return re.compile(f"{table['decoder']}{layer}(?:{text})")


def _role(module: Mapping[str, Any], leaf: Mapping[str, Any] | None) -> Role:
    side = "outputs" if "outputs" in module else "inputs"
    stacked = module.get("stacked", False)
    return Role(tuple(module[side]), side, stacked, module.get("parts", 1), leaf)


@functools.lru_cache(maxsize=1024)
def _role_of_first(name: str) -> Role | None:
    table = _table()
    for vector in table["vectors"]:
        if _pattern(vector["name"]).fullmatch(name):
            return _role(vector, None)
    for module in table["modules"]:
        stacked = module.get("stacked", False)
        # A stack of experts is a parameter, whose companions' names extend its own.
        ending = r"(?:[._](?P<leaf>\w+))?" if stacked else r"\.(?P<leaf>\w+)"
        pattern = _pattern(f"(?:{module['name']}){ending}", anywhere=module.get("anywhere", False))
        if (found := pattern.fullmatch(name)) is None:
            continue
        for leaf in table["leaves"]:
            if re.fullmatch(leaf["name"], found["leaf"] or "") and stacked >= ("stacked" in leaf):
                return _role(module, leaf)
    return None


def role_of(name: str) -> Role | None:
    return _role_of_first(re.sub(r"(?<=\.)\d+(?=\.)", "0", name))


def is_of_decoder(name: str) -> bool:
    return not re.search(_table()["others"], name)


def is_in_scope(name: str, scope: str) -> bool:
    return bool(re.search(_table()["scopes"][scope], name))


def is_fixed(name: str) -> bool:
    """Whether it is known to depend on no size that is padded."""
    return any(_pattern(each).fullmatch(name) for each in _table()["fixed"])


def is_head_norm(name: str) -> bool:
    return bool(_pattern(_table()["head_norms"]).fullmatch(name))

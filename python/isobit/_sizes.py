"""The sizes in a config that can be padded, and the extents of tensors that follow from them."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from isobit import _core

HEADS = "num_attention_heads"
KV_HEADS = "num_key_value_heads"
LINEAR_HEADS = "linear_num_heads"
VOCABULARY = "vocab_size"
ORIGINALS = "tp_pad_orig"

_DECODERS = ("thinker_config", "text_config", "language_config", "llm_config")
_WIDTHS = ("width", "any_width", "shared_width", "dense_width")


class Extent(NamedTuple):
    """An axis of `parts` equal runs of `size` values, which follows from the config's `key`."""

    key: str
    given: int  # The config's number.
    size: int
    parts: int = 1


def get(config: Any, key: str, absent: object = None) -> Any:
    return config.get(key, absent) if isinstance(config, Mapping) else getattr(config, key, absent)


def scopes_of(config: Any) -> list[Any]:
    """The config, and each one inside it down to the decoder's."""
    scopes = [config]
    for key in _DECODERS:
        inner = get(scopes[-1], key)
        if isinstance(inner, Mapping) or hasattr(inner, "__dict__"):
            scopes.append(inner)
    return scopes


@functools.cache
def _families() -> Any:
    return json.loads(_core.model_table("families"))


def keys_of(*fields: str) -> list[str]:
    return [key for field in fields for key in _families()["fields"][field]["keys"]]


def width_keys() -> list[str]:
    return keys_of(*_WIDTHS)


def family_of(config: Any) -> Mapping[str, Any]:
    """Its entry in models/families.jsonc, or an empty one."""
    types = [get(scope, "model_type") for scope in reversed(scopes_of(config))]
    kind = str(next(filter(None, types), "")).lower().removesuffix("_text")
    return next((each for each in _families()["families"] if kind in each["types"]), {})


def numbers_in(key: str, value: object) -> list[int]:
    """A key's size, or its size in each layer."""
    numbers: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(each, int) and each >= 0 for each in numbers):
        raise ValueError(f"the config's {key} must be a size, not {value!r}")
    return numbers


class Sizes:
    """A decoder's config, with `changes` in place of its own values."""

    def __init__(self, config: Any, changes: Mapping[str, Any], unpadded: "Sizes | None") -> None:
        self._decoder = scopes_of(config)[-1]
        self._changes = changes
        self._unpadded = unpadded or self
        self.family = family_of(config)

    def __getitem__(self, key: str) -> Any:
        return self._changes[key] if key in self._changes else get(self._decoder, key)

    def size(self, key: str) -> int:
        value = self[key]
        if not isinstance(value, int) or value < 0:
            raise ValueError(f"the config's {key} must be a size, not {value!r}")
        return value

    @property
    def is_latent(self) -> bool:
        """Whether its attention is MLA."""
        return bool(self["qk_nope_head_dim"])

    @property
    def head_dim(self) -> int:
        """0 if the config doesn't say."""
        if self["head_dim"]:
            return self.size("head_dim")
        sizes = self._unpadded
        is_given = sizes["hidden_size"] and sizes[HEADS]
        return sizes.size("hidden_size") // sizes.size(HEADS) if is_given else 0

    @property
    def kv_heads(self) -> int:
        return self.size(KV_HEADS if self[KV_HEADS] else HEADS)

    def expert_keys(self) -> list[str]:
        return self._present("width") or self._present("any_width")

    def extents(self, name: str) -> list[Extent]:
        """What an extent of models/tensors.jsonc may be in this model, the likeliest first."""
        if name in ("expert", "shared", "dense"):
            return list(self._widths(name))
        if name == "vocabulary":
            return self._counted(VOCABULARY, 1)
        if name in ("linear", "linear_heads"):
            has_size = name == "linear" and self[LINEAR_HEADS]
            return self._counted(LINEAR_HEADS, self.size("linear_head_dim") if has_size else 1)
        if not self[HEADS]:
            return []
        return self._of_latent_heads(name) if self.is_latent else self._of_grouped_heads(name)

    def _present(self, *fields: str) -> list[str]:
        ignored = self.family.get("ignores", ())
        return [key for key in keys_of(*fields) if self[key] and key not in ignored]

    def _counted(self, key: str, each: int) -> list[Extent]:
        numbers = numbers_in(key, self[key] or [])
        return [Extent(key, number, number * each) for number in numbers]

    def _widths(self, name: str) -> Iterator[Extent]:
        choices = [(key, 1) for key in self.expert_keys()]
        if name == "dense":
            choices = [(key, 1) for key in self._present("dense_width", "any_width")]
        if name == "shared":
            counts = [numbers_in(key, self[key])[0] for key in self._present("shared_experts")]
            count = counts[0] if counts else self.family.get("shared_experts", 1)
            own = count if self.family.get("shared_width_is_each") else 1
            choices = [(key, own) for key in self._present("shared_width")] or [
                (key, count) for key, _ in choices
            ]
        for key, each in choices:
            yield from self._counted(key, each)

    def _of_latent_heads(self, name: str) -> list[Extent]:
        if name == "full_rank_query":
            # A config that is silent on the rank leaves q_proj to any linear-attention layers.
            rank = get(self._decoder, "q_lora_rank", absent=self[LINEAR_HEADS])
            name = "" if rank else "latent_query"
        addends = {
            "latent_query": ("qk_nope_head_dim", "qk_rope_head_dim"),
            "latent_key_value": ("qk_nope_head_dim", "v_head_dim"),
            "attended": ("v_head_dim",),
        }
        if name in addends:
            return self._counted(HEADS, sum(map(self.size, addends[name])))
        return self._counted(HEADS, 1) if name == "heads" else []

    def _of_grouped_heads(self, name: str) -> list[Extent]:
        key_dim = self.head_dim
        value_dim = self.size("v_head_dim") if self["v_head_dim"] else key_dim
        heads, groups = self.size(HEADS), self.kv_heads
        if not value_dim or heads % groups:
            return []
        if name in ("key", "value"):
            return [Extent(KV_HEADS, groups, groups * (key_dim if name == "key" else value_dim))]
        # A query's projection may hold a gate for each head too.
        sizes = {"query": (key_dim, 2 * key_dim), "attended": (value_dim,), "heads": (1,)}
        return [
            Extent(HEADS, heads, heads // groups * each, groups) for each in sizes.get(name, ())
        ]

"""Chooses a checkpoint's padded sizes, and makes sure that every tensor follows them."""

import collections
import copy
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from isobit import _sizes, _tensor_names
from isobit._padding import Growth, Padding
from isobit._safetensors import Entry
from isobit._sizes import HEADS, KV_HEADS, LINEAR_HEADS, ORIGINALS, VOCABULARY, Sizes

# Each GPU's rows of 16-bit weights then start on 16 bytes.
_ALIGNED_WIDTH = 8
# vLLM and SGLang round the vocabulary up to a multiple of this before they divide it.
_ALIGNED_VOCABULARY = 64
# How many times the least possible number of heads the search goes up to.
_HEADS_REACH = 4
_ALWAYS_RECORDED = (HEADS, LINEAR_HEADS, "moe_intermediate_size")
_OTHER_HEADS = r"(attention|key_value)_heads|attention_(groups|other_setting)|per_layer_config"


class PadPlan(NamedTuple):
    config: dict[str, Any]
    changes: dict[str, tuple[Any, Any]]  # From each size's original to its padded value.
    growths: dict[str, Growth]
    notes: list[str]


class _Survey:
    """What a checkpoint's tensors ask of each size."""

    def __init__(self, config: Mapping[str, Any], entries: Mapping[str, Entry]) -> None:
        # By key and value: the multiple that leaves whole blocks of scales and words of codes.
        self.units: dict[tuple[str, int], int] = collections.defaultdict(lambda: 1)
        self.has_experts = False
        self.strays: dict[str, Entry] = {}  # The decoder's tensors that no rule covers.
        padding = Padding(config)
        for name, entry in sorted(entries.items()):
            role = _tensor_names.role_of(name)
            fit = role and padding.fit(name, role, entry.shape, entry.framework_dtype)
            if role and fit:
                extent = fit.before
                unit = fit.packing // math.gcd(fit.packing, extent.size // extent.given)
                place = (extent.key, extent.given)
                self.units[place] = math.lcm(self.units[place], unit)
                self.has_experts |= "expert" in role.extents
            elif role and (padding.extents(role) or "dense" in role.extents):
                continue
            elif _tensor_names.is_of_decoder(name) and not _tensor_names.is_fixed(name):
                self.strays[name] = entry
        self.units = dict(self.units)

    def unit(self, keys: list[str], value: int) -> int:
        """Sizes that are equal stay equal, so that a tensor may follow any of them."""
        return math.lcm(*(self.units.get((key, value), 1) for key in keys))

    def is_used(self, key: str) -> bool:
        return any(key == each for each, _ in self.units)


def _rounded(size: int, needed: int, step: int) -> int:
    return size + -size % step if size % needed else size


class _Planner:
    def __init__(self, config: dict[str, Any], entries: Mapping[str, Entry], gpus: int) -> None:
        self.decoder: dict[str, Any] = _sizes.scopes_of(config)[-1]
        self.sizes = Sizes(config, {}, None)
        self.gpus = gpus
        self.notes: list[str] = []
        self.keys = [
            key for key in (HEADS, LINEAR_HEADS, *_sizes.width_keys()) if self.decoder.get(key)
        ]
        if not self.keys:
            raise ValueError(
                f"config.json has none of {HEADS}, {LINEAR_HEADS} and moe_intermediate_size"
            )
        for key in self.keys:
            _sizes.numbers_in(key, self.decoder[key])
        self.survey = _Survey(config, entries)
        self.packs_heads = any(
            _tensor_names.is_in_scope(name, "heads") and entry.dtype not in ("BF16", "F16", "F32")
            for name, entry in entries.items()
        )

    def padded(self) -> dict[str, Any]:
        """The new value of each key that changes."""
        values = self._heads() | self._widths() | self._vocabulary()
        return {key: value for key, value in values.items() if value != self.decoder.get(key)}

    def _stray_of_size(self, size: int) -> str | None:
        """A tensor that may depend on a size, by nothing but its shape."""
        names = (name for name, entry in self.survey.strays.items() if size in entry.shape)
        return None if size == self.decoder.get("hidden_size") else next(names, None)

    def _lacks(self, scope: str) -> bool:
        """Whether the model has no such layer, and not one under names that isobit doesn't know."""
        is_stray = (_tensor_names.is_in_scope(name, scope) for name in self.survey.strays)
        return bool(self.sizes.family and self.survey.units) and not any(is_stray)

    def _widths(self) -> dict[str, Any]:
        keys = _sizes.width_keys()

        def padded(size: int) -> int:
            unit = self.survey.unit(keys, size)
            return _rounded(size, self.gpus * unit, self.gpus * math.lcm(unit, _ALIGNED_WIDTH))

        values: dict[str, Any] = {}
        for key in filter(keys.__contains__, self.keys):
            value = self.decoder[key]
            if isinstance(value, list):
                values[key] = list(map(padded, value))
            elif self.survey.is_used(key) or not self._stray_of_size(value):
                values[key] = padded(value)
        counts = any(map(self.decoder.get, _sizes.keys_of("experts", "width")))
        for key in self.sizes.expert_keys() if counts and not self.survey.has_experts else ():
            if values.get(key) != self.decoder[key] and not self._lacks("width"):
                raise ValueError(
                    f"the experts' width, {key}, needs padding, but no tensor has a name that "
                    "isobit can pad as an expert's"
                )
        return values

    def _vocabulary(self) -> dict[str, Any]:
        if not self.survey.is_used(VOCABULARY):
            return {}
        size = self.sizes.size(VOCABULARY)
        # Another table, or a hash of tokens, may be built on this size.
        others = [key for key in self.decoder if "vocab" in key and self.decoder[key]]
        if set(others) - {VOCABULARY, "org_vocab_size"} or self._stray_of_size(size):
            return {}
        unit = self.survey.unit([VOCABULARY], size) if self.gpus > 1 else 1
        step = math.lcm(self.gpus * unit, _ALIGNED_VOCABULARY)
        return {VOCABULARY: _rounded(size, self.gpus * unit, step)}

    def _head_step(self, keys: list[str], count: int) -> int:
        return self.gpus * self.survey.unit(keys, count) if self.gpus > 1 else 1

    def _heads(self) -> dict[str, Any]:
        values = {}
        if LINEAR_HEADS in self.keys:
            count = self.sizes.size(LINEAR_HEADS)
            step = self._head_step([HEADS, LINEAR_HEADS], count)
            values[LINEAR_HEADS] = _rounded(count, step, step)
        if HEADS not in self.keys:
            return values
        count = self.sizes.size(HEADS)
        try:
            grown = self._attention_heads(count)
            self._check_scope("heads", [*grown])
        except ValueError:
            # Where only the KV heads don't divide, the rest is padded, and a note names them.
            if count % self._head_step([HEADS, LINEAR_HEADS], count):
                raise
            return values
        return values | grown

    def _attention_heads(self, count: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        groups = self.sizes.kv_heads
        hidden = self.decoder.get("hidden_size")
        choices = list(self._head_choices(count, groups))
        if choices[0] == (count, groups):
            return values
        problem = f"{count} attention heads in {groups} groups don't divide by {self.gpus}"
        if not self.survey.is_used(HEADS):
            if count % self.gpus == 0:
                return values
            if not self._lacks("heads"):
                raise ValueError(f"{problem}, but no tensor has a name that isobit can pad")
        rule = self.sizes.family.get("heads")
        others = [key for key in self.decoder if re.search(_OTHER_HEADS, key) and self.decoder[key]]
        others = [key for key in others if key not in (HEADS, KV_HEADS)]
        if rule == "fixed" or others:
            cause = f"the config has {others[0]}" if others else "this model's code fixes them"
            raise ValueError(f"{problem}, and can't be padded, as {cause}")
        if rule == "divide_hidden" and isinstance(hidden, int):
            least, _ = choices[0]
            choices = [each for each in choices if hidden % each[0] == 0]
            if not choices:
                raise ValueError(
                    f"{problem}, and transformers would not load this model with {least}, as its "
                    f"heads must divide hidden_size, {hidden}"
                )
        values[HEADS], padded_groups = choices[0]
        if not self.sizes.is_latent:
            values |= {KV_HEADS: padded_groups, "head_dim": self.sizes.head_dim}
        elif self.decoder.get(KV_HEADS) == count:
            values[KV_HEADS] = values[HEADS]
        if not self.sizes.family and isinstance(hidden, int):
            self.notes.append(
                "the model's type is unknown to isobit: it loads only if its code allows heads "
                "that are not hidden_size / head_dim"
            )
        return values

    def _head_choices(self, count: int, groups: int) -> Iterator[tuple[int, int]]:
        """Numbers of heads and of KV heads that divide, the smallest first."""
        step = self._head_step([HEADS, LINEAR_HEADS], count)
        if self.sizes.is_latent:
            least = _rounded(count, step, step)
            for heads in range(least, _HEADS_REACH * least + 1, step):
                yield heads, groups if heads == count else heads
            return
        if count % groups:
            raise ValueError(f"config.json: {KV_HEADS}, {groups}, doesn't divide {HEADS}, {count}")
        kv_step, size = self._head_step([KV_HEADS], groups), count // groups
        whole = math.lcm(step, kv_step)
        # Engines give several GPUs a copy of one KV head.
        copied = [each for each in range(groups, self.gpus) if self.gpus % each == 0]
        least = _rounded(groups, kv_step, kv_step)
        most = _HEADS_REACH * _rounded(groups, whole, whole)
        choices = []
        for kv_heads in (*(copied if kv_step == self.gpus else ()), *range(least, most, kv_step)):
            multiple = step // math.gcd(step, kv_heads)
            for extra in range(_HEADS_REACH):
                padded = _rounded(size, multiple, multiple) + extra * multiple
                # A zero head inside a group sees real values, so its columns must be true zeros.
                if padded == size or not self.packs_heads:
                    choices.append((kv_heads * padded, kv_heads))
        yield from sorted(choices)

    def check_strays(self, changed: Mapping[str, Any]) -> None:
        """A tensor that the rules miss would leave a checkpoint that disagrees with its config."""
        scopes = {
            "width": [key for key in _sizes.width_keys() if key in changed],
            "heads": [key for key in (HEADS, KV_HEADS, LINEAR_HEADS) if key in changed],
        }
        for key in scopes["width"]:
            if key in str(self.decoder.get("per_layer_config")):
                raise ValueError(f"{key} needs padding, but per_layer_config sets it too")
        is_found = self.survey.is_used(LINEAR_HEADS) or self._lacks("heads")
        if LINEAR_HEADS in changed and not is_found:
            raise ValueError(
                f"{LINEAR_HEADS} needs padding, but no tensor has a name that isobit can pad"
            )
        for scope, keys in scopes.items():
            self._check_scope(scope, keys)

    def _check_scope(self, scope: str, keys: list[str]) -> None:
        for name, entry in self.survey.strays.items():
            is_norm = _tensor_names.is_head_norm(name)
            if math.prod(entry.shape) == 1 or (is_norm and entry.shape == [self.sizes.head_dim]):
                continue
            if keys and _tensor_names.is_in_scope(name, scope):
                cause = ": a norm over all the heads changes with their number" * is_norm
                raise ValueError(
                    f"{keys[0]} needs padding, but isobit can't pad {name} with it{cause}"
                )


def _indivisible(values: Mapping[str, Any], gpus: int, prefix: str = "") -> Iterator[str]:
    for key, size in values.items():
        if isinstance(size, dict) and "attn" in key and not prefix:
            yield from _indivisible(size, gpus, f"{key}.")
        is_heads = key.endswith("_heads") and "index" not in key
        is_size = is_heads or key in (VOCABULARY, *_sizes.width_keys())
        if not is_size or not isinstance(size, int) or size % gpus == 0:
            continue
        if not key.endswith(KV_HEADS) or gpus % size:
            yield f"{prefix}{key} {size} doesn't divide by {gpus}, and is not padded"


def plan_padding(original: dict[str, Any], entries: Mapping[str, Entry], gpus: int) -> PadPlan:
    config = copy.deepcopy(original)
    *outer, decoder = _sizes.scopes_of(config)
    for scope in (*outer, decoder):
        scope.pop(ORIGINALS, None)
    planner = _Planner(config, entries, gpus)
    changed = planner.padded()
    planner.check_strays(changed)

    recorded = [key for key in _ALWAYS_RECORDED if decoder.get(key)]
    # In MLA the KV heads only repeat the heads.
    skipped = ("head_dim", KV_HEADS) if planner.sizes.is_latent else ("head_dim",)
    originals = {
        key: planner.sizes.kv_heads if key == KV_HEADS else decoder[key]
        for key in (*recorded, *changed)
        if key not in skipped
    }
    for scope in outer:
        scope |= {
            key: new for key, new in changed.items() if scope.get(key, ()) == decoder.get(key)
        }
    decoder |= changed | {ORIGINALS: originals}

    padding = Padding(config)
    growths = {
        name: growth
        for name, entry in sorted(entries.items())
        if (growth := padding.growth(name, entry.shape, entry.framework_dtype, entry.integers))
    }
    changes = {key: (size, decoder[key]) for key, size in originals.items()}
    return PadPlan(config, changes, growths, [*planner.notes, *_indivisible(decoder, gpus)])

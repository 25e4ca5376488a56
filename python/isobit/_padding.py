"""Zero-pads a checkpoint's tensors, so that a model splits over any number of GPUs."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from isobit import ops
from isobit._frameworks import Tensor
from isobit._sizes import HEADS, LINEAR_HEADS, ORIGINALS, Extent, Sizes, get, scopes_of
from isobit._tensor_names import Role, role_of

_ALL = 0  # As the number of values for each element: all that there are.


class Growth(NamedTuple):
    """An axis of `parts` equal runs becomes one of `new_parts` runs and `size` elements in all."""

    axis: int
    size: int
    parts: int = 1
    new_parts: int = 1
    fills: tuple[tuple[int, int, int], ...] = ()  # Of a vector of integers: start, stop and value.

    def of(self, shape: Sequence[int]) -> list[int]:
        return [*shape[: self.axis], self.size, *shape[self.axis + 1 :]]


class Fit(NamedTuple):
    """How a tensor's axis holds an extent."""

    axis: int
    before: Extent
    after: Extent
    packing: int  # The values that share an element.
    is_turned: bool  # Whether it is transposed, when its family's tensors are not.


def _length(extent: Extent, packing: int) -> int:
    return extent.parts * -(-extent.size // packing)


def _groups_in(quantization: Any, found: dict[str, list[int]]) -> dict[str, list[int]]:
    """Adds how many outputs, and how many inputs, a quantiser lets share a scale."""
    for key in ("weight_block_size", "block_structure"):
        block = get(quantization, key)
        if isinstance(block, list | tuple) and all(isinstance(each, int) for each in block):
            for sizes, size in zip(found.values(), block, strict=False):
                sizes += [size] if size > 0 else []
    for key in ("group_size", "q_group_size"):
        if isinstance(size := get(quantization, key), int):
            found["inputs"].append(max(size, _ALL))
    groups = get(quantization, "config_groups")
    for group in groups.values() if isinstance(groups, Mapping) else ():
        _groups_in(get(group, "weights"), found)
    return found


class Padding:
    """Says how each tensor grows under a config. A dtype is as PyTorch and NumPy name it."""

    def __init__(self, config: Any, *, may_be_padded: bool = False) -> None:
        self._may_be_padded = may_be_padded  # Whether a tensor may have its new size already.
        scopes = scopes_of(config)
        given = [get(each, ORIGINALS) for each in reversed(scopes)]
        originals: Any = next(filter(None, given), {})
        if not isinstance(originals, Mapping):
            raise ValueError(f"config: {ORIGINALS} must map the padded sizes to their originals")
        self._has_originals = bool(originals)
        self._before = Sizes(config, originals, None)
        self._after = Sizes(config, {}, self._before)
        self._groups: dict[str, list[int]] = {"outputs": [], "inputs": []}
        for scope in scopes:
            _groups_in(get(scope, "quantization_config"), self._groups)
        # Each projection's kind, as its weight showed it. Block scales may be too coarse to tell.
        self._keys: dict[str, str] = {}

    def extents(self, role: Role) -> list[tuple[Extent, Extent]]:
        """Each that the tensor may have, as it was and as it becomes."""
        family, pairs = self._before.family, []
        for name in role.extents:
            extents = (self._before.extents(name), self._after.extents(name))
            if len(extents[0]) != len(extents[1]):
                raise ValueError(f"config: {ORIGINALS} doesn't match the sizes of the {name}")
            for before, after in zip(*extents, strict=True):
                if after.given < before.given or after.size < before.size:
                    raise ValueError(
                        f"config: {after.key} is less than its original, {before.given}"
                    )
                is_interleaved = name == "expert" and family.get(
                    "interleaved", family.get("activation") == "swigluoai"
                )
                pairs.append(_joined(before, after, role.parts, is_interleaved))
        return list(dict.fromkeys(pairs))

    def fit(self, name: str, role: Role, shape: Sequence[int], dtype: str) -> Fit | None:
        """None if the tensor has no axis for the extent, is padded already, or needs no padding."""
        try:
            pairs = self.extents(role)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        axes = self._axes(role, shape)
        if not axes:
            return None
        for packing in self._packings(role, dtype):
            for axis in axes:
                length = shape[axis] if axis < len(shape) else None
                if packing == _ALL and length in (1, role.parts):
                    return None
                is_turned = axis != axes[0] and not self._before.family.get("transposed")
                fits = [
                    Fit(axis, before, after, packing, is_turned)
                    for before, after in pairs
                    if packing != _ALL and length == _length(before, packing)
                ]
                if fits:
                    return self._one_of(name, fits)
            lengths = {shape[axis] for axis in axes if axis < len(shape) and self._may_be_padded}
            if packing != _ALL and any(_length(after, packing) in lengths for _, after in pairs):
                return None
        if all(before == after for before, after in pairs):
            return None
        packing = next(filter(None, self._packings(role, dtype)))
        wanted = " or ".join(str(_length(before, packing)) for before, _ in pairs)
        raise ValueError(f"{name} is {list(shape)}, but the config makes axis {axes[0]} {wanted}")

    def growth(
        self, name: str, shape: Sequence[int], dtype: str, values: Callable[[], Sequence[int]]
    ) -> Growth | None:
        """None if the tensor stays as it is. Few need their `values` read."""
        role = role_of(name) if self._has_originals else None
        if role is None:
            return None
        holds = role.leaf and role.leaf.get("holds")
        if holds and (len(shape) != 1 or "int" not in dtype):
            if all(before == after for before, after in self.extents(role)):
                return None
            raise ValueError(f"{name} is {dtype}{list(shape)}, but must be a vector of integers")
        if holds == "shape":
            weight = self.growth(name.removesuffix("_shape"), values(), "", values)
            return weight and Growth(
                0, shape[0], fills=((weight.axis, weight.axis + 1, weight.size),)
            )
        fit = self.fit(name, role, shape, dtype)
        if fit is None or fit.before == fit.after:
            return None
        growth = _growth(name, fit, shape)
        if holds == "groups":
            growth = growth._replace(fills=self._new_groups(name, shape[0], growth.size))
        return growth if growth.size != shape[growth.axis] else None

    def _axes(self, role: Role, shape: Sequence[int]) -> list[int]:
        """Those that may hold the extent, the likelier first."""
        if role.leaf is None:
            return [max(range(len(shape)), key=shape.__getitem__, default=0)]
        outputs, inputs = role.leaf.get("axes", (None, None))
        axis = outputs if role.side == "outputs" else inputs
        if axis is None or (role.leaf.get("is_scale") and axis + role.stacked >= len(shape)):
            return []
        axes = [axis + role.stacked]
        if role.stacked and (role.leaf.get("transposes") or self._before.family.get("transposed")):
            # The other axis is tried only if the likelier doesn't fit, as transformers does.
            axes += [2 - axis] if len(shape) == 3 and inputs is not None else []
            if self._before.family.get("transposed") and "stacked" not in role.leaf:
                axes.reverse()
        return axes

    def _packings(self, role: Role, dtype: str) -> Iterator[int]:
        leaf = role.leaf or {role.side: [1]}
        for each in leaf.get(f"{role.side}_by_dtype", {}).get(dtype, leaf[role.side]):
            if each == "group":
                yield from self._groups[role.side]
            else:
                yield _ALL if each == "all" else each

    def _one_of(self, name: str, fits: Sequence[Fit]) -> Fit:
        module = name.rpartition(".")[0]
        is_either = {HEADS, LINEAR_HEADS} <= {fit.before.key for fit in fits}
        if is_either and len({_length(fit.after, fit.packing) for fit in fits}) > 1:
            width = _length(fits[0].before, fits[0].packing)
            fits = [fit for fit in fits if fit.before.key == self._keys.get(module)]
            if not fits:
                raise ValueError(f"{name}: its width {width} fits both an MLA and a linear layer")
        if name.endswith(".weight") and fits[0].before.key in (HEADS, LINEAR_HEADS):
            self._keys[module] = fits[0].before.key
        return fits[0]

    def _new_groups(self, name: str, start: int, stop: int) -> tuple[tuple[int, int, int], ...]:
        if not self._groups["inputs"]:
            raise ValueError(f"{name} needs the group_size of the config's quantization_config")
        size = self._groups["inputs"][0] or stop
        groups = range(start // size, -(-stop // size))
        return tuple((max(g * size, start), min(g * size + size, stop), g) for g in groups)


def _joined(
    before: Extent, after: Extent, layers: int, is_interleaved: bool
) -> tuple[Extent, Extent]:
    """For a tensor that holds several layers, and with one run wherever zeros only follow it."""
    if layers > 1 and not is_interleaved:
        return before._replace(parts=layers), after._replace(parts=layers)
    if before.size != after.size and before.parts > 1:
        return before, after
    old, new = (
        each._replace(size=each.size * each.parts * layers, parts=1) for each in (before, after)
    )
    return old, new


def _growth(name: str, fit: Fit, shape: Sequence[int]) -> Growth:
    axis, before, after, packing, is_turned = fit
    is_cut = before.parts > 1 and before.size % packing
    if is_cut and shape[axis] == -(-before.parts * before.size // packing):
        raise ValueError(
            f"{name} can't be padded: its parts of {before.size} may share blocks of {packing}"
        )
    growth = Growth(axis, _length(after, packing), before.parts, after.parts)
    if is_turned and math.prod(growth.of(shape)[1:]) == growth.size**2:
        raise ValueError(
            f"{name} is transposed, which its shape would no longer show at {growth.of(shape)}; "
            "save the checkpoint again with transformers first"
        )
    return growth


def _grown(tensor: Tensor, growth: Growth) -> Tensor:
    shape, axis = list(tensor.shape), growth.axis
    if growth.parts == 1:
        result = ops.pad(tensor, growth.of(shape))
    else:
        runs = tensor.reshape(*shape[:axis], growth.parts, -1, *shape[axis + 1 :])
        shape[axis : axis + 1] = [growth.new_parts, growth.size // growth.new_parts]
        result = ops.pad(runs, shape).reshape(growth.of(tensor.shape))
    for start, stop, value in growth.fills:
        result[start:stop] = value
    return result


def pad_weights(
    named_tensors: Iterable[tuple[str, Tensor]], config: Any
) -> Iterator[tuple[str, Tensor]]:
    """Lazily pads (name, tensor) pairs from the sizes in `config.tp_pad_orig` to the config's own.

    `config` is an object or a mapping. A tensor that doesn't grow comes back as the same object.
    """
    if isinstance(named_tensors, Mapping):
        raise ValueError("pad_weights: named_tensors must be (name, tensor) pairs; add .items()")
    padding = Padding(config, may_be_padded=True)
    for name, tensor in named_tensors:
        dtype = str(getattr(tensor, "dtype", "")).removeprefix("torch.")
        values = getattr(tensor, "tolist", list)
        growth = padding.growth(name, getattr(tensor, "shape", ()), dtype, values)
        yield name, tensor if growth is None else _grown(tensor, growth)

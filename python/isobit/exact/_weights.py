"""Finds a layer's weights among its tensors, by the names of checkpoints, transformers or engines.

What it returns are views, so they follow a weight that is overwritten. A tensor that has no place
is refused, since whatever it stands for would be left out.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from isobit._packed import Packed
from isobit.exact._parts import BLOCK, Matrix

_CODES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_RENAMINGS = (
    (r"^attn\.", "self_attn."),
    (r"^block_sparse_moe\.", "mlp."),
    (r"^mlp\.router\.", "mlp.gate."),
    (r"experts\.(routed_experts\.)?w13_", "experts.gate_up_proj."),
    (r"experts\.(routed_experts\.)?w2_", "experts.down_proj."),
    (r"(experts\.\w+_proj)$", r"\1.weight"),
    (r"(experts\.\w+_proj)_(scale|blocks)", r"\1.weight_\2"),
    (r"(experts\.\w+_proj)_", r"\1."),
    (r"\.weight_bias$", ".bias"),
)
# Activations are quantised by their own scales, the cache isn't, and RoPE follows from the config.
_UNUSED = re.compile(r"(\b(input|activation|_?[qkv]|_?prob)_scale|\.inv_freq|\.cos_sin_cache)$")


class Mlp(NamedTuple):
    gate_up: Sequence[Matrix]
    down: Matrix


class Moe(NamedTuple):
    router: Matrix
    choice_bias: Tensor | None
    first: Matrix
    second: Matrix


class Layer(NamedTuple):
    first_norm: Tensor
    qkv: Sequence[Matrix]
    head_norms: tuple[Tensor | None, Tensor | None]
    sinks: Tensor | None
    out: Matrix
    second_norm: Tensor
    moe: Moe | None
    mlp: Mlp | None  # The dense one, or the shared expert.


@functools.lru_cache(maxsize=1 << 14)
def _plain_name(name: str) -> str:
    for pattern, replacement in _RENAMINGS:
        name = re.sub(pattern, replacement, name)
    return "" if _UNUSED.search(name) else name


class Tensors:
    """The tensors under `prefix`, each of which must be taken once."""

    def __init__(self, prefix: str, named: Iterable[tuple[str, Tensor | Packed]]) -> None:
        self._prefix = prefix
        self._left: dict[str, tuple[str, Tensor]] = {}
        self._forms: dict[str, str] = {}
        for name, tensor in named:
            if plain := _plain_name(name):
                self._left[plain] = name, tensor.storage if isinstance(tensor, Packed) else tensor
            if isinstance(tensor, Packed):
                self._forms[plain] = tensor._form

    def has(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self._left)

    def optional(self, name: str) -> Tensor | None:
        return self._left.pop(name, ("", None))[1]

    def take(self, name: str) -> Tensor:
        tensor = self.optional(name)
        if tensor is None:
            module = name.rpartition(".")[0]
            self.finish(module and f"{module}.")
            raise ValueError(f"the model lacks {self._prefix}{name}")
        return tensor

    def finish(self, under: str = "") -> None:
        for plain, (name, _) in self._left.items():
            if plain.startswith(under):
                raise ValueError(f"{self._prefix}{name} belongs to a part that is not exact yet")

    def matrix(self, module: str) -> Matrix:
        weight, bias = self.take(f"{module}.weight"), self.optional(f"{module}.bias")
        if weight.dtype not in _CODES:
            self.finish(f"{module}.weight")
            return Matrix(weight, bias, form=self._forms.get(f"{module}.weight"))
        scale = self.optional(f"{module}.weight_scale_inv")
        scale = self.take(f"{module}.weight_scale") if scale is None else scale
        *experts, rows, columns = weight.shape
        if list(scale.shape) == [*experts, -(-rows // BLOCK), -(-columns // BLOCK)]:
            return Matrix(weight, bias, scale, has_blocks=True)
        if scale.dim() == weight.dim() and scale.shape[-2:] not in ((rows, 1), (1, 1)):
            raise ValueError(
                f"{self._prefix}{module} is {list(weight.shape)} with scales of "
                f"{list(scale.shape)}, and only FP8 blocks of {BLOCK} by {BLOCK} are exact"
            )
        return Matrix(weight, bias, scale.view(*experts, -1, 1))

    def joined(self, module: str, name: str, parts: dict[str, int]) -> list[Matrix]:
        """One matrix for all the parts if they are stored so, and else one for each.

        The values of `parts` are in the ratios of their rows.
        """
        if not self.has(f"{module}.{name}"):
            return [self.matrix(f"{module}.{part}") for part in parts]
        whole = self.matrix(f"{module}.{name}")
        if whole.scale is None or whole.has_blocks or len(whole.scale) != len(parts):
            return [whole]
        rows = [len(whole.weight) * share // sum(parts.values()) for share in parts.values()]
        biases = [None] * len(rows) if whole.bias is None else whole.bias.split_with_sizes(rows)
        return list(map(Matrix, whole.weight.split_with_sizes(rows), biases, whole.scale[:, None]))


def _experts(tensors: Tensors, module: str, is_transposed: bool) -> Matrix:
    matrix = tensors.matrix(module)
    return matrix._replace(weight=matrix.weight.mT) if is_transposed and not matrix.form else matrix


def read_layer(tensors: Tensors, heads: Sequence[int], is_transposed: bool = False) -> Layer:
    """`heads` counts those of q, k and v. Transposed experts are [E, K, N], as gpt-oss's may be."""
    moe, mlp, dense = None, None, "mlp"
    if tensors.has("mlp.experts"):
        dense = "mlp.shared_experts"
        moe = Moe(
            tensors.matrix("mlp.gate"),
            tensors.optional("mlp.gate.e_score_correction_bias"),
            _experts(tensors, "mlp.experts.gate_up_proj", is_transposed),
            _experts(tensors, "mlp.experts.down_proj", is_transposed),
        )
        # The scales of gate and up were made apart, and have been joined.
        if moe.first.has_blocks and moe.first.weight.shape[1] % (2 * BLOCK):
            raise ValueError("FP8 experts that end in a partial block are not exact yet; pad them")
    if not moe or tensors.has(dense):
        gate_up = tensors.joined(dense, "gate_up_proj", {"gate_proj": 1, "up_proj": 1})
        mlp = Mlp(gate_up, tensors.matrix(f"{dense}.down_proj"))
    projections = dict(zip(("q_proj", "k_proj", "v_proj"), heads, strict=True))
    layer = Layer(
        tensors.take("input_layernorm.weight"),
        tensors.joined("self_attn", "qkv_proj", projections),
        (tensors.optional("self_attn.q_norm.weight"), tensors.optional("self_attn.k_norm.weight")),
        tensors.optional("self_attn.sinks"),
        tensors.matrix("self_attn.o_proj"),
        tensors.take("post_attention_layernorm.weight"),
        moe,
        mlp,
    )
    tensors.finish()
    return layer


def read_head(tensors: Tensors) -> Matrix:
    """From tensors whose names start with `lm_head.`."""
    head = tensors.matrix("lm_head")
    tensors.finish()
    return head

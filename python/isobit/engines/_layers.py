"""A MoE layer's two calls as any engine makes them, compiled for all batch sizes at the first.

Neither holds a tensor, so an engine may overwrite, move or replace weights between calls.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from isobit import _core, ops
from isobit._frameworks import Tensor
from isobit._planning import prepare_all
from isobit.engines._startup import Unsupported

Options = dict[str, Any]
FP8_BLOCK = [128, 128]


class _Warmed:
    """Calls an operation whose first arguments have a row for each token.

    An engine's first call is part of its warm-up, and shows the very dtypes and strides that the
    requests will have.
    """

    def __init__(self, most_tokens: int, options: Options) -> None:
        self._most_tokens = most_tokens
        self._options = options
        self._is_warm = False

    def _call(self, operation: Callable[..., Any], *rows: Tensor, **others: Any) -> Any:
        if not torch.compiler.is_compiling() and not self._is_warm:
            shared = {name: value for name, value in others.items() if name != "out"}
            self._warm_up(functools.partial(operation, **self._options, **shared), rows)
        return operation(*rows, **self._options, **others)

    def _warm_up(self, bound: Callable[..., Any], rows: tuple[Tensor, ...]) -> None:
        # A schedule serves the token counts that round up to one power of two.
        counts = [1 << bits for bits in range((self._most_tokens - 1).bit_length() + 1)]
        blanks = [
            each.new_empty_strided((counts[-1], each.shape[1]), each.stride()) for each in rows
        ]
        prepare_all(functools.partial(bound, *(each[:n] for each in blanks)) for n in counts)
        self._is_warm = True


def _fused_experts(x: Tensor, weights: Tensor, ids: Tensor, **others: Any) -> Tensor:
    return ops.fused_experts(x, topk_weights=weights, topk_ids=ids, **others)


class Experts(_Warmed):
    def __init__(
        self, most_tokens: int, dtype: torch.dtype, weight_on_input: bool, activation: Options
    ) -> None:
        """`activation` has that keyword of `fused_experts`, and any options that go with it."""
        if dtype not in (torch.bfloat16, torch.float16):
            raise Unsupported(f"the model's dtype is {dtype}")
        more = {name: value for name, value in activation.items() if value is not None}
        try:
            name = more.pop("activation")
            scales = _core.MoeScales.BLOCK
            _core.moe_source(name, False, "f32", None, scales, "f32", False, None, None, more)
        except ValueError as error:
            raise Unsupported(str(error).splitlines()[0]) from error
        super().__init__(
            most_tokens, {**activation, "apply_router_weight_on_input": weight_on_input}
        )

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, **tensors: Any) -> Tensor:
        # Tuning tables and bundles have the layer with f32 routing weights.
        return self._call(_fused_experts, x, weights.float(), ids, **tensors)


def require_fp8_block(block_shape: Any) -> None:
    if block_shape is not None and list(block_shape) != FP8_BLOCK:
        raise Unsupported(f"their FP8 scales are for blocks of {list(block_shape)}")


class Router(_Warmed):
    def __init__(self, most_tokens: int, **options: Any) -> None:
        """The options are those of `route`."""
        if options["scoring"] not in ("softmax", "sigmoid", "sqrtsoftplus"):
            raise Unsupported(f"it scores by {options['scoring']}")
        super().__init__(most_tokens, options)

    def __call__(self, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        if bias is not None:
            # Tuning tables and bundles have a router with a bias in f32.
            logits, bias = logits.float(), bias.detach().float()
        weights, ids = self._call(ops.route, logits, bias=bias)
        return weights, ids

"""A MoE layer's calls as any engine makes them, compiled for all batch sizes at the first.

None holds a tensor, so an engine may overwrite, move or replace weights between calls.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from isobit import _core, ops
from isobit._frameworks import Tensor
from isobit._kernel import load
from isobit._planning import prepare_all
from isobit.engines._packing import PackedMatrices
from isobit.engines._startup import Unsupported

Options = dict[str, Any]
FP8_BLOCK = [128, 128]


class _Warmed:
    """Calls an operation, some of whose arguments have a row for each token.

    An engine's first call is part of its warm-up, and shows the very dtypes and strides that the
    requests will have.
    """

    def __init__(self, most_tokens: int, options: Options) -> None:
        self._most_tokens = most_tokens
        self._options = options
        self._is_warm = False
        self._workspace_bytes = 0  # Enough for any call.

    def _warm_up(self, operation: Callable[..., Any], rows: Options, others: Options) -> None:
        if torch.compiler.is_compiling() or self._is_warm:
            return
        most = self._most_tokens
        blanks = {
            name: each.new_empty_strided((most, *each.shape[1:]), each.stride())
            for name, each in rows.items()
            if each is not None
        }
        # A schedule serves the token counts that round up to one power of two.
        counts = [min(1 << bits, most) for bits in range((most - 1).bit_length() + 1)]
        batches = [rows | {name: each[:n] for name, each in blanks.items()} for n in counts]
        bound = functools.partial(operation, **self._options, **others)
        calls = [functools.partial(bound, **batch) for batch in (batches if blanks else [rows])]
        self._workspace_bytes = max(prepare_all(calls))
        self._is_warm = True


class Experts(_Warmed):
    def __init__(
        self,
        most_tokens: int,
        dtype: torch.dtype,
        weight_on_input: bool,
        activation: Options,
        matrices: PackedMatrices,
        **options: Any,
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
        options |= activation | {"apply_router_weight_on_input": weight_on_input}
        super().__init__(most_tokens, options)
        self._matrices = matrices

    def __call__(
        self,
        x: Tensor,
        weights: Tensor | None,
        ids: Tensor | None,
        *,
        hidden_scale: Tensor | None = None,
        out: Tensor | None = None,
        reserve: Callable[[int], Tensor] | None = None,
        **others: Any,
    ) -> Tensor:
        """`reserve` gives a workspace of so many bytes, and is always asked for the same number."""
        rows = {
            "hidden_states": x,
            # Tuning tables and bundles have the layer with f32 routing weights.
            "topk_weights": None if weights is None else weights.float(),
            "topk_ids": ids,
            "hidden_scale": hidden_scale,
            "out": out,
        }
        others |= self._matrices.weights(others["w1"], others["w2"])
        if self._options.get("layout") == "batched":  # Its shapes never change.
            rows, others = {}, rows | others
        self._warm_up(ops.fused_experts, rows, others)
        workspace = reserve(self._workspace_bytes) if reserve and self._workspace_bytes else None
        return ops.fused_experts(**rows, **others, **self._options, workspace=workspace)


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
        self._warm_up(ops.route, {"logits": logits}, {"bias": bias})
        weights, ids = ops.route(logits, bias=bias, **self._options)
        return weights, ids


class Logits(_Warmed):
    """The product before a router, for so few tokens that its time is all latency."""

    MOST_TOKENS = 4  # As in a model's plan.

    def __init__(self, otherwise: Callable[[Tensor], Tensor]) -> None:
        super().__init__(self.MOST_TOKENS, {})
        self._kernel = load("router_logits")
        self._otherwise = otherwise

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        self._warm_up(lambda x: self._kernel(x, weight), {"x": x}, {})
        return self._kernel(x, weight) if len(x) <= self.MOST_TOKENS else self._otherwise(x)

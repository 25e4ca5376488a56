"""Compiles all that an engine's steps will need, in parallel, by running them on blank tokens."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from isobit import ops
from isobit._planning import prepare_all
from isobit.exact._decoder import Attend
from isobit.exact._parts import likeliest

# Takes tokens, their positions and every layer's attention. Returns the hidden states.
Forward = Callable[[Tensor, Tensor, Attend], Tensor]


class Limits(NamedTuple):
    tokens: int  # In a step.
    sequences: int
    page: int  # The keys in one.


def _counts(most: int) -> list[int]:
    """A schedule serves the sizes that round up to one power of two."""
    return [min(1 << bits, most) for bits in range((most - 1).bit_length() + 1)]


def _sample(logits: Tensor) -> None:
    zeros, ones = logits.new_zeros(len(logits)).long(), logits.new_ones(len(logits)).float()
    likeliest(logits)
    ops.sample(logits, zeros, zeros, ones)
    tokens = ops.sample(logits, zeros, zeros, ones, top_k=zeros.int(), top_p=ones, min_p=ones)
    ops.log_probs(logits, tokens[:, None])


def warm_up(
    forward: Forward,
    logits_of: Callable[[Tensor], Tensor],
    limits: Limits,
    device: torch.device,
    are_caches_apart: bool = False,
) -> None:
    """For int32 tables, and a cache of [pages, KV, page size, 2 * D] as vLLM's is.

    Caches that are apart are each [pages, page size, KV, D], as SGLang's are.
    """
    attentions: dict[tuple[int, int, int | None], Callable[[], Tensor]] = {}
    blanks = functools.partial(torch.zeros, dtype=torch.int32, device=device)

    def attend(q: Tensor, k: Tensor, v: Tensor, window: int | None, sinks: Tensor | None) -> Tensor:
        if (len(q), 1, window) not in attentions:
            cache = k.new_zeros(2, k.shape[1], limits.page, 2 * k.shape[2])
            keys, values = cache.transpose(1, 2).chunk(2, -1)
            if are_caches_apart:
                keys, values = k.new_zeros(2, *keys.shape)
            ops.write_cache(k, v, keys, values, blanks(len(q)).long() - 1)
            for count in _counts(min(len(q), limits.sequences)):
                batch = blanks(count, 8), blanks(count), blanks(count + 1)
                attentions[len(q), count, window] = functools.partial(
                    ops.attention, q, keys, values, *batch, window=window, sinks=sinks
                )
        return q.new_zeros(q.shape)

    @torch.no_grad()
    def step(count: int) -> None:
        hidden = forward(blanks(count), blanks(count).long(), attend)
        if count < 2 * limits.sequences:
            _sample(logits_of(hidden[: limits.sequences]))

    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(step, _counts(limits.tokens)))
    prepare_all(attentions.values())

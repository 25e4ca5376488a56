"""Attention to whole sequences whose keys lie in a row, for callers that have no paged cache."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from isobit import ops
from isobit.exact._parts import tracked

_PAGE = 64


class Sequences:
    """A step's sequences. Each has `lengths` tokens, of which the last `new` are the step's."""

    def __init__(self, lengths: Sequence[int], new: Sequence[int], device: torch.device) -> None:
        self.lengths, self.new, self._device = lengths, new, device
        pages = [-(-length // _PAGE) for length in lengths]
        self._page_starts = [0, *itertools.accumulate(pages)]
        # Few widths of the table mean few plans. What lies past a sequence's end is not read.
        width = 1 << (max(pages, default=1) - 1).bit_length()
        table = self._indices(self._page_starts[:-1])[:, None] + self._indices(range(width))
        starts = self._indices([0, *itertools.accumulate(new)])
        self._layout = (table, self._indices(lengths), starts)
        self._slots: dict[tuple[int, ...], Tensor] = {}

    def _indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)

    def _last(self, counts: Sequence[int], starts: Sequence[int]) -> Tensor:
        """The positions of each sequence's last tokens, plus that sequence's start."""
        triples = zip(starts, self.lengths, counts, strict=False)
        runs = [torch.arange(start + end - count, start + end) for start, end, count in triples]
        return torch.cat(runs).to(self._device)

    def positions(self) -> Tensor:
        return self._last(self.new, [0] * len(self.new))

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None,
        sinks: Tensor | None,
        held: Sequence[int] | None = None,
    ) -> Tensor:
        """`k` and `v` have each sequence's last `held` tokens, and by default all of them."""
        counts = tuple(self.lengths if held is None else held)
        if counts not in self._slots:
            self._slots[counts] = self._last(counts, [_PAGE * each for each in self._page_starts])

        def exact(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
            keys, values = k.new_zeros(2, self._page_starts[-1], _PAGE, *k.shape[1:])
            ops.write_cache(k, v, keys, values, self._slots[counts])
            y: Tensor = ops.attention(q, keys, values, *self._layout, window=window, sinks=sinks)
            return y

        def formula(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
            parts = q.split_with_sizes(self.new), *(x.split_with_sizes(counts) for x in (k, v))
            present = (each for each in zip(*parts, strict=True) if len(each[0]))
            return torch.cat([_attention(q, k, v, window, sinks) for q, k, v in present])

        y: Tensor = tracked(exact, formula, q, k, v, sinks)
        return y


def _attention(q: Tensor, k: Tensor, v: Tensor, window: int | None, sinks: Tensor | None) -> Tensor:
    keys = torch.arange(len(k), device=k.device)
    age = keys[len(k) - len(q) :, None] - keys
    mask = (age >= 0) & (age < (window or len(k)))
    q, k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
    if sinks is not None:
        # A sink is one more key, whose score is given and whose value is zero.
        k, v = (functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
        scores = torch.where(mask, 0, -torch.inf).to(q.dtype).expand(len(q), -1, -1)
        mask = torch.cat((scores, sinks.to(q.dtype)[:, None, None].expand(*q.shape[:2], 1)), 2)
    return functional.scaled_dot_product_attention(q[None], k[None], v[None], mask)[0].transpose(
        0, 1
    )

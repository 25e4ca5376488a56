"""isobit's attention and cache write, as a backend of SGLang's."""

import functools
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend

from isobit import ops
from isobit._frameworks import Tensor
from isobit.exact._decoder import Attend, inexact


def _require_plain(pool: Any, dtype: torch.dtype) -> None:
    if type(pool).__name__ != "MHATokenToKVPool":
        raise inexact(f"a cache that is a {type(pool).__name__}")
    if pool.dtype != dtype or pool.is_quantized_kv_cache:
        raise inexact(f"a cache of {pool.dtype}")
    if pool.kv_cache_layout != "nhd":
        raise inexact(f"a cache in the layout {pool.kv_cache_layout}")
    if pool.post_capture_active:
        raise inexact("a cache that is sized after capture (SGLANG_ENABLE_POST_CAPTURE_KV_SIZING)")


class Backend(AttentionBackend):  # type: ignore[misc]
    """The exact step calls `attends`, one for each layer, in the place of its `forward`."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any) -> None:
        pool, self.req_to_token_pool = runner.token_to_kv_pool, runner.req_to_token_pool
        _require_plain(pool, runner.dtype)
        self.token_to_kv_pool, self._page = pool, pool.page_size
        # The first token of each page. A multiple of 8 of them suits the kernel of the warm-up.
        slots = self.req_to_token_pool.req_to_token
        width, step = slots.shape[1], 8 * self._page
        firsts = torch.arange(0, -(-width // step) * step, self._page, device=slots.device)
        self._firsts = firsts.clamp(max=width - 1)
        self.attends: list[Attend] = [
            functools.partial(self._attend, *map(self._in_pages, pool.get_kv_buffer(index)))
            for index in range(pool.layer_num)
        ]

    def _in_pages(self, slots: Tensor) -> Tensor:
        return slots[: len(slots) - len(slots) % self._page].unflatten(0, (-1, self._page))

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """A graph makes its own tables, from the buffers into which SGLang copies each batch."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """Nothing here is read on the host. The table is a copy, as the scheduler runs ahead."""
        batch, lengths = forward_batch, forward_batch.seq_lens.int()
        table = self.req_to_token_pool.req_to_token[batch.req_pool_indices[:, None], self._firsts]
        if self._page > 1:
            table //= self._page
        starts = torch.arange(len(lengths) + 1, dtype=torch.int32, device=lengths.device)
        if not batch.forward_mode.is_decode():
            starts[1:] = batch.extend_seq_lens.cumsum(0)
        self.forward_metadata = batch.out_cache_loc, table, lengths, starts

    def _attend(
        self,
        keys: Tensor,
        values: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        slots, table, lengths, starts = self.forward_metadata
        ops.write_cache(k, v, keys, values, slots)
        return ops.attention(q, keys, values, table, lengths, starts, window=window, sinks=sinks)

"""isobit's attention and cache write, as a backend of vLLM's."""

from typing import Any

from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.v1.attention import backend

from isobit import ops
from isobit._frameworks import Tensor


class Builder(backend.AttentionMetadataBuilder):  # type: ignore[misc]
    """The kernels read the batch's layout on the device, so any batch can be a CUDA graph."""

    _cudagraph_support = backend.AttentionCGSupport.ALWAYS

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Any:
        """The last arguments of `ops.attention`, which all the layers share."""
        batch, count = common_attn_metadata, common_attn_metadata.num_reqs
        starts = batch.query_start_loc[: count + 1]
        return batch.block_table_tensor[:count], batch.seq_lens[:count], starts


class Attention(backend.AttentionImpl):  # type: ignore[misc]
    """The exact step calls `attend` in its place, which costs the host less."""

    def __init__(
        self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, *_: Any, **__: Any
    ) -> None:
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, scale, "auto"

    def forward(self, *_: Any, **__: Any) -> None:
        raise ValueError("ISOBIT_ENGINE=exact: this --load-format is not exact yet")

    do_kv_cache_update = forward


def attend(
    layer: str, q: Tensor, k: Tensor, v: Tensor, window: int | None, sinks: Tensor | None
) -> Tensor:
    batch, _, cache, slots = get_attention_context(layer)
    if batch is None:  # vLLM is measuring memory, and has no cache yet.
        return q.new_zeros(q.shape)
    keys, values = cache.transpose(1, 2).chunk(2, -1)
    ops.write_cache(k, v, keys, values, slots)
    return ops.attention(q, keys, values, *batch, window=window, sinks=sinks)


class Backend(backend.AttentionBackend):  # type: ignore[misc]
    forward_includes_kv_cache_update = False
    get_name = staticmethod(lambda: "CUSTOM")
    get_impl_cls = staticmethod(lambda: Attention)
    get_builder_cls = staticmethod(lambda: Builder)
    supports_sink = supports_sliding_window = supports_batch_invariance = staticmethod(lambda: True)

    @staticmethod
    def get_supported_kernel_block_sizes(*_: Any, **__: Any) -> list[Any]:
        return [backend.MultipleOf(16)]

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, *_: Any, **__: Any
    ) -> tuple[int, ...]:
        """vLLM 0.26 asks for this. Later ones give every backend this shape."""
        return num_blocks, num_kv_heads, block_size, 2 * head_size

"""isobit's attention and cache write, as a backend of vLLM's."""

from typing import Any

from vllm.v1.attention import backend

from isobit import ops
from isobit._frameworks import Tensor


class Builder(backend.AttentionMetadataBuilder):  # type: ignore[misc]
    """The kernels read the batch's layout on the device, so any batch can be a CUDA graph."""

    _cudagraph_support = backend.AttentionCGSupport.ALWAYS

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Any:
        return common_attn_metadata


class Attention(backend.AttentionImpl):  # type: ignore[misc]
    # The exact step sets these before each call.
    options: dict[str, Any] | None = None

    def __init__(
        self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, *_: Any, **__: Any
    ) -> None:
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, scale, "auto"

    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = kv_cache.transpose(1, 2).split(self.head_size, -1)
        return keys, values

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if kv_cache.numel():
            count = min(len(key), len(slot_mapping))
            ops.write_cache(
                key[:count], value[:count], *self._caches(kv_cache), slot_mapping[:count]
            )

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        if self.options is None:
            raise ValueError("ISOBIT_ENGINE=exact: this --load-format is not exact yet")
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet.
            return output.zero_()
        count = attn_metadata.num_reqs
        return ops.attention(
            query,
            *self._caches(kv_cache),
            attn_metadata.block_table_tensor[:count],
            attn_metadata.seq_lens[:count],
            attn_metadata.query_start_loc[: count + 1],
            out=output,
            **self.options,
        )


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

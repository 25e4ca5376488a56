"""The MoE layer's tensors that have an entry for each row, in each of its layouts."""

from typing import NamedTuple

from isobit._dtypes import FLOATS, INDICES
from isobit._frameworks import Shape
from isobit._options import Value
from isobit._planning import Call, Layout

CODES = ("e4m3", "e4m3fnuz")
BLOCK = 128
# The dtype of the results of FP8 rows, unless `out` has another.
FP8_RESULTS = "bf16"


class Rows(NamedTuple):
    x: Layout
    weights: Layout | None
    ids: Layout | None
    counts: Layout | None
    scale: Layout | None


def result_shape(x: Shape, ids: Shape, options: dict[str, Value]) -> Shape:
    has_slots = options.get("layout", "tokens") == "tokens" and not options.get("combine", True)
    return (*ids, x[-1]) if has_slots else x


def require_rank(call: Call, tensor: Layout | None, rank: int) -> None:
    if tensor and tensor.rank != rank:
        call.fail(f"{tensor}, but must be {rank}D")


def _spread_scale(call: Call, scale: Layout, x: Layout) -> Layout:
    """Seen with an entry for each block of each row, which many may share."""
    shape = (*x.shape[:-1], -(-x.shape[-1] // BLOCK))
    call.require_dtype(scale, "f32")
    if set(scale.shape) <= {1} and scale.rank != x.rank:
        return scale.viewed(shape, [0] * x.rank)
    if scale.rank != x.rank or any(
        a not in (1, b) for a, b in zip(scale.shape, shape, strict=True)
    ):
        call.require_shape(scale, shape, x)
    sizes = zip(scale.shape, shape, scale.strides, strict=True)
    return scale.viewed(shape, [stride * (own == size) for own, size, stride in sizes])


def checked_rows(call: Call, rows: Rows, layout: Value, w1: Layout) -> Rows:
    x, weights, ids, counts, scale = rows
    is_batched = layout == "batched"
    routing, unused = (counts, ids) if is_batched else (ids, counts)
    if not routing or unused:
        call.fail('layout="batched" takes expert_counts, and the other layouts take topk_ids')
    call.require_dtype(routing, *INDICES)
    require_rank(call, x, 3 if is_batched else 2)
    require_rank(call, routing, 1 if is_batched or layout == "contiguous" else 2)
    call.require_shape(routing, (x.shape[0], *routing.shape[1:]), x)
    if is_batched:
        call.require_shape(x, (w1.shape[0], *x.shape[1:]), w1)
    if weights:
        call.require_shape(weights, ids.shape if ids else x.shape[:2], ids or x)
    if x.dtype not in CODES:
        call.require_dtype(x, *FLOATS)
        if scale:
            call.fail(f"hidden_scale is for FP8 rows, but {x}")
        return rows
    if not scale:
        call.fail(f"{x}, so hidden_scale is needed")
    return rows._replace(scale=_spread_scale(call, scale, x))


def with_one_slot(tensor: Layout) -> Layout:
    """The kernel takes the rows of the contiguous layout as [N, 1, ...]."""
    return tensor.viewed(
        (tensor.shape[0], 1, *tensor.shape[1:]), (tensor.strides[0], *tensor.strides)
    )

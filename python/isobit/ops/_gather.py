"""Gathers and scatters rows of any number of buffers, in one launch."""

from collections.abc import Sequence
from typing import NamedTuple

from isobit import _core
from isobit._dtypes import INDICES
from isobit._frameworks import Tensor
from isobit._planning import Call, Layout, check_dispatch, dispatch, merge_axes
from isobit._tracing import is_traced, traced_ops
from isobit.ops._text import as_copyable, axes, numbered, printed, shipped

_SPEC_EXTRAS = ("topk_p", "topk_index", "output_tokens", "hidden_states")
# A launch has room for 4 KiB of addresses, strides and sizes. More buffers take more launches.
_MOST_BUFFERS = 64
# Each buffer of a scatter adds a search for the last writer; 64 take many seconds to assemble.
_MOST_PAIRS = 16


def gather_rows(indices: Tensor, *buffers: Tensor | None) -> tuple[Tensor, ...]:
    """`buffer[indices]` for each buffer, and None for None. An index out of range gives zeros."""
    if is_traced(indices):
        return _traced_gather(indices, buffers)
    return launch_gathers(indices, buffers)


def gather_spec_extras(
    indices: Tensor,
    topk_p: Tensor,
    topk_index: Tensor,
    output_tokens: Tensor,
    hidden_states: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`gather_rows` over the four buffers of speculative decoding."""
    if is_traced(indices):
        return _traced_gather(indices, (topk_p, topk_index, output_tokens, hidden_states))
    return dispatch(
        _plan_spec_extras, None, indices, topk_p, topk_index, output_tokens, hidden_states
    )


def scatter_rows(indices: Tensor, *pairs: tuple[Tensor, Tensor]) -> None:
    """`buffer[indices] = rows` for each (rows, buffer). Of repeated indices, the last wins."""
    for number, pair in enumerate(pairs):
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise ValueError(f"scatter_rows: pairs[{number}] must be a tuple (rows, buffer)")
    if not is_traced(indices):
        launch_scatters(indices, pairs)
    elif present := [pair for pair in pairs if _is_present(pair)]:
        traced_ops().scatter_rows(indices, *map(list, zip(*present, strict=True)))


def launch_gathers(indices: Tensor, buffers: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    rows = dispatch(_plan_gather, 0, indices, *buffers[:_MOST_BUFFERS])
    for first in range(_MOST_BUFFERS, len(buffers), _MOST_BUFFERS):
        rows += dispatch(_plan_gather, first, indices, *buffers[first : first + _MOST_BUFFERS])
    return rows


def launch_scatters(indices: Tensor, pairs: Sequence[Sequence[Tensor]]) -> None:
    numbers = [number for number, pair in enumerate(pairs) if _is_present(pair)]
    launches = []
    for start in range(0, len(numbers), _MOST_PAIRS):
        some = tuple(numbers[start : start + _MOST_PAIRS])
        launches.append((some, indices, *[tensor for number in some for tensor in pairs[number]]))
    # A call that is refused has written nothing.
    for launch in launches[1:]:
        check_dispatch(_plan_scatter, *launch)
    for launch in launches:
        dispatch(_plan_scatter, *launch)


def _is_present(pair: Sequence[Tensor]) -> bool:
    return pair[0] is not None or pair[1] is not None


def _traced_gather(indices: Tensor, buffers: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    present = [buffer for buffer in buffers if buffer is not None]
    outputs = list(traced_ops().gather_rows(indices, present)) if present else []
    return tuple([None if buffer is None else outputs.pop(0) for buffer in buffers])


class _Copy(NamedTuple):
    """`rows` has the indices' axes where `buffer` has its first."""

    buffer: Layout
    rows: Layout


def _indices(call: Call, value: Tensor) -> Layout:
    indices = call.tensor("indices", value)
    call.require_dtype(indices, *INDICES)
    return indices


def _rows_shape(call: Call, indices: Layout, buffer: Layout) -> tuple[int, ...]:
    if buffer.rank == 0:
        call.fail(f"{buffer}, but must have an axis")
    return (*indices.shape, *buffer.shape[1:])


def _merged(indices: Layout, copies: Sequence[_Copy]) -> tuple[Layout, list[_Copy]]:
    """The same copies with the fewest axes, and without those of empty rows."""
    merged = []
    for copy in copies:
        buffer, rows = map(as_copyable, copy)
        if buffer.rank > 1:
            buffer, rows = merge_axes(buffer.rank - 1, (buffer, 1), (rows, indices.rank))
        if all(buffer.shape[1:]):
            merged.append(_Copy(buffer, rows))
    indices, *all_rows = merge_axes(indices.rank, (indices, 0), *((c.rows, 0) for c in merged))
    return indices, [c._replace(rows=rows) for c, rows in zip(merged, all_rows, strict=True)]


class _CopyText:
    """The pieces of kernel text for one copy."""

    def __init__(self, number: int, copy: _Copy, index_axes: int) -> None:
        dtype, inner_axes = copy.buffer.dtype, copy.buffer.rank - 1
        sizes, inner = numbered(f"K{number}_", inner_axes), numbered("k", inner_axes)
        slot = numbered("m", index_axes)
        row = f"indices{axes(slot)}"
        wrapped = f"if {row} < 0 then {row} + P{number} else {row}"
        self.buffer = f"buffer{number}: {dtype}{axes([f'dyn P{number}'], sizes)}"
        self.rows = f"rows{number}: {dtype}{axes(numbered('M', index_axes), sizes)}"
        self.in_buffer = f"buffer{number}{axes([wrapped], inner)}"
        self.in_rows = f"rows{number}{axes(slot, inner)}"


def _texts(indices: Layout, copies: Sequence[_Copy]) -> tuple[str, list[_CopyText]]:
    declaration = f"indices: index{axes(numbered('dyn M', indices.rank))}"
    return declaration, [_CopyText(i, copy, indices.rank) for i, copy in enumerate(copies)]


def _is_one_matrix(indices: Layout, copies: Sequence[_Copy]) -> bool:
    return indices.rank == 1 and [copy.buffer.rank for copy in copies] == [2]


def _is_spec_extras(indices: Layout, copies: Sequence[_Copy]) -> bool:
    if indices.rank != 1 or [copy.buffer.rank for copy in copies] != [2, 2, 1, 2]:
        return False
    p, index, tokens, hidden = (copy.buffer for copy in copies)
    fit = p.shape == index.shape and p.shape[0] == tokens.shape[0] == hidden.shape[0]
    return fit and (p.dtype, index.dtype, tokens.dtype) == ("f32", "i64", "i64")


def _gather_kernel(indices: Layout, copies: Sequence[_Copy]) -> _core.Kernel:
    # Tuning tables know the shipped kernels.
    if _is_one_matrix(indices, copies):
        return shipped("gather")
    if _is_spec_extras(indices, copies):
        return shipped("gather_spec_extras")
    declaration, texts = _texts(indices, copies)
    inputs = ", ".join(text.buffer for text in texts)
    outputs = ", ".join(text.rows for text in texts)
    body = "".join(f"  {text.in_rows} = {text.in_buffer}\n" for text in texts)
    return printed(f"kernel gather_rows({declaration}, {inputs}) -> ({outputs}) {{\n{body}}}\n")


def _scatter_kernel(indices: Layout, copies: Sequence[_Copy]) -> _core.Kernel:
    if _is_one_matrix(indices, copies):
        return shipped("scatter")
    declaration, texts = _texts(indices, copies)
    parameters = ", ".join(f"{text.rows}, inout {text.buffer}" for text in texts)
    body = "".join(f"  {text.in_buffer} = {text.in_rows}\n" for text in texts)
    return printed(f"kernel scatter_rows({declaration}, {parameters}) {{\n{body}}}\n")


def _gather(call: Call, indices: Layout, buffers: Sequence[Layout | None]) -> _core.DispatchPlan:
    copies = []
    for buffer in buffers:
        if buffer is None:
            call.allocate_none()
        else:
            rows = call.allocate(buffer.name, _rows_shape(call, indices, buffer), buffer)
            copies.append(_Copy(buffer, rows))
    indices, copies = _merged(indices, copies)
    arguments = [indices, *(copy.buffer for copy in copies), *(copy.rows for copy in copies)]
    return call.plan(_gather_kernel(indices, copies) if copies else None, arguments)


def _plan_gather(first: int, indices_value: Tensor, *values: Tensor | None) -> _core.DispatchPlan:
    call = Call("gather_rows")
    indices = _indices(call, indices_value)
    buffers = [call.optional(f"buffers[{i}]", value) for i, value in enumerate(values, first)]
    return _gather(call, indices, buffers)


def _plan_spec_extras(_: None, indices_value: Tensor, *values: Tensor | None) -> _core.DispatchPlan:
    call = Call("gather_spec_extras")
    indices = _indices(call, indices_value)
    required = map(call.tensor, _SPEC_EXTRAS[:3], values[:3])
    return _gather(call, indices, [*required, call.optional(_SPEC_EXTRAS[3], values[3])])


def _plan_scatter(
    numbers: Sequence[int], indices_value: Tensor, *values: Tensor
) -> _core.DispatchPlan:
    call = Call("scatter_rows")
    indices = _indices(call, indices_value)
    copies = []
    for i, number in enumerate(numbers):
        rows = call.tensor(f"rows[{number}]", values[2 * i])
        buffer = call.tensor(f"buffers[{number}]", values[2 * i + 1], written=True)
        call.require_like(rows, _rows_shape(call, indices, buffer), buffer)
        copies.append(_Copy(buffer, rows))
    indices, copies = _merged(indices, copies)
    arguments = [indices, *(tensor for copy in copies for tensor in (copy.rows, copy.buffer))]
    return call.plan(_scatter_kernel(indices, copies) if copies else None, arguments)

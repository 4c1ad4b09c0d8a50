"""Rules for subscripts and table look-ups."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from headrace._core import Opcode
from headrace.capture.lazy import Lazy, require
from headrace.capture.rules import arithmetic
from headrace.capture.rules.creation import assign
from headrace.capture.rules.table import Trace, integer, lowers


def _indices(trace: Trace, tensor: Any) -> Lazy:
    indices = trace.lazy(tensor)
    require(indices.dtype in (torch.int64, torch.int32))
    return trace.computed(indices.value_as(torch.int64))


def _subscript(trace: Trace, x: Lazy, subscript: Any) -> tuple[Lazy, dict[int, Lazy]]:
    """The view that the integers, slices and Nones select, and the index tensors by their axis in that view."""
    items = list(subscript) if type(subscript) is tuple else [subscript]
    unnamed = x.rank - sum(item is not None and item is not ... for item in items)
    require(unnamed >= 0 and sum(item is ... for item in items) <= 1)
    x = x.permute(list(range(x.rank)))
    axis, tensors = 0, {}
    for item in items:
        if item is ...:
            axis += unnamed - 1
        elif item is None:
            x = x.unsqueeze(axis)
        elif type(item) is slice:
            bounds = [None if bound is None else integer(bound) for bound in (item.start, item.stop, item.step)]
            require(bounds[2] is None or bounds[2] > 0)
            chosen = range(x.shape[axis])[slice(*bounds)]
            if len(chosen) != x.shape[axis]:
                x = x.slice(axis, chosen.start, len(chosen), chosen.step)
        elif isinstance(item, torch.Tensor):
            # A rank-0 index selects a view, which takes its value.
            require(item.ndim > 0)
            tensors[axis] = _indices(trace, item)
        else:
            x = x.select(axis, integer(item))
            continue
        axis += 1
    return x, tensors


def _flat_index(trace: Trace, indices: Sequence[Lazy], sizes: Sequence[int]) -> Lazy:
    """One index into the flattened axes. Negative ones count from the end, and any outside its axis gives -1."""

    def less(a: Any, b: Any) -> Lazy:
        return arithmetic.apply(trace, Opcode.LESS, a, b, truth=True)

    wrapped = [
        arithmetic.where(trace, less(index, 0), arithmetic.add(trace, index, size), index)
        for index, size in zip(indices, sizes, strict=True)
    ]
    flat = wrapped[0]
    for index, size in zip(wrapped[1:], sizes[1:], strict=True):
        inside = arithmetic.apply(trace, Opcode.AND, less(-1, index), less(index, size), truth=True)
        flat = arithmetic.where(trace, inside, arithmetic.add(trace, arithmetic.multiply(trace, flat, size), index), -1)
    return flat


def _gather(trace: Trace, x: Lazy, first: int, count: int, index: Lazy) -> Lazy:
    """Replaces `count` axes, taken as one, by the index's axes."""
    chosen, graph = range(first, first + count), trace.graph
    table = x.permute([*chosen, *(axis for axis in range(x.rank) if axis not in chosen)])
    value = graph.gather(
        graph.reshape(table.value, (math.prod(table.shape[:count]), *table.shape[count:])), index.value
    )
    rank = index.rank + x.rank - count
    order = [*range(index.rank, index.rank + first), *range(index.rank), *range(index.rank + first, rank)]
    return trace.computed(graph.permute(value, order))


@lowers("Tensor.__getitem__")
def getitem(trace: Trace, input: Any, subscript: Any) -> Lazy:
    x, tensors = _subscript(trace, trace.lazy(input), subscript)
    if not tensors:
        return x
    first, count = min(tensors), len(tensors)
    require(max(tensors) == first + count - 1)
    return _gather(trace, x, first, count, _flat_index(trace, list(tensors.values()), x.shape[first : first + count]))


@lowers("Tensor.__setitem__")
def setitem(trace: Trace, input: Any, subscript: Any, value: Any) -> None:
    target, tensors = _subscript(trace, trace.lazy(input), subscript)
    require(not tensors)
    assign(trace, target, value)


@lowers("index_select")
def index_select(trace: Trace, input: Any, dim: int, index: Any) -> Lazy:
    x, indices = trace.lazy(input), _indices(trace, index)
    require(indices.rank == 1)
    return _gather(trace, x, x.axis(dim), 1, indices)


@lowers("F.embedding")
def embedding(
    trace: Trace,
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Lazy:
    table = trace.lazy(weight)
    require(max_norm is None and table.rank == 2)
    require(not trace.needs_gradient(table) or (padding_idx is None and not scale_grad_by_freq and not sparse))
    return _gather(trace, table, 0, 1, _indices(trace, input))

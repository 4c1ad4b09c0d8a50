"""Rules for views, and for joining and repeating tensors."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from headrace.capture.lazy import FLOAT8, Lazy, require
from headrace.capture.rules.table import Trace, image_order, integer, integers, lowers
from headrace.capture.strides import Dims


def _resolved(sizes: Dims, count: int) -> Dims:
    """The sizes with a -1 replaced by what is left of `count`."""
    if -1 not in sizes:
        return sizes
    require(sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0)
    return tuple([count // known if size == -1 else size for size in sizes])


@lowers("reshape")
def reshape(trace: Trace, input: Any, *sizes: Any, shape: Any = None) -> Lazy:
    x = trace.lazy(input)
    require(bool(sizes) != (shape is not None))
    return x.reshape(_resolved(integers(sizes or (shape,)), math.prod(x.shape)))


@lowers("view")
def view(trace: Trace, input: Any, *sizes: Any) -> Lazy:
    result = reshape(trace, input, *sizes)
    require(result.parent is not None)
    return result


@lowers("view_as")
def view_as(trace: Trace, input: Any, other: torch.Tensor) -> Lazy:
    return view(trace, input, other.shape)


@lowers("reshape_as")
def reshape_as(trace: Trace, input: Any, other: torch.Tensor) -> Lazy:
    return reshape(trace, input, other.shape)


@lowers("flatten")
def flatten(trace: Trace, input: Any, start_dim: int = 0, end_dim: int = -1) -> Lazy:
    x = trace.lazy(input)
    if x.rank == 0:
        return x.reshape((1,))
    start, end = x.axis(start_dim), x.axis(end_dim) + 1
    require(start < end)
    return x.reshape((*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:]))


@lowers("unflatten")
def unflatten(trace: Trace, input: Any, dim: int, sizes: Sequence[int]) -> Lazy:
    x = trace.lazy(input)
    axis = x.axis(dim)
    require(sizes)
    return x.reshape((*x.shape[:axis], *_resolved(integers(sizes), x.shape[axis]), *x.shape[axis + 1 :]))


@lowers("unsqueeze")
def unsqueeze(trace: Trace, input: Any, dim: int) -> Lazy:
    x = trace.lazy(input)
    return x.unsqueeze(x.axis(dim, extra=1))


@lowers("squeeze")
def squeeze(trace: Trace, input: Any, dim: Any = None) -> Lazy:
    x = trace.lazy(input)
    axes = range(x.rank) if dim is None else [x.axis(it) for it in integers((dim,))]
    return x.squeeze(axes)


@lowers("detach", "Tensor.data")
def detach(trace: Trace, input: Any) -> Lazy:
    x = trace.lazy(input)
    return x.detach() if trace.needs_gradient(x) else x.permute(list(range(x.rank)))


@lowers("permute")
def permute(trace: Trace, input: Any, *order: Any, dims: Any = None) -> Lazy:
    x = trace.lazy(input)
    return x.permute([x.axis(dim) for dim in integers(order or (dims,))])


@lowers("transpose", "swapaxes", "swapdims")
def transpose(trace: Trace, input: Any, dim0: int, dim1: int) -> Lazy:
    x = trace.lazy(input)
    order, a, b = list(range(x.rank)), x.axis(dim0), x.axis(dim1)
    order[a], order[b] = b, a
    return x.permute(order)


@lowers("t", "Tensor.T")
def transpose_matrix(trace: Trace, input: Any) -> Lazy:
    require(trace.lazy(input).rank <= 2)
    return transpose(trace, input, 0, -1)


@lowers("Tensor.mT")
def transpose_last_two(trace: Trace, input: Any) -> Lazy:
    return transpose(trace, input, -2, -1)


@lowers("movedim", "moveaxis")
def movedim(trace: Trace, input: Any, source: int, destination: int) -> Lazy:
    x = trace.lazy(input)
    order = list(range(x.rank))
    order.insert(x.axis(destination), order.pop(x.axis(source)))
    return x.permute(order)


@lowers("expand", "broadcast_to")
def expand(trace: Trace, input: Any, *sizes: Any) -> Lazy:
    x, shape = trace.lazy(input), integers(sizes)
    require(len(shape) >= x.rank)
    current = (*[0] * (len(shape) - x.rank), *x.shape)
    return x.broadcast(tuple([old if new == -1 else new for old, new in zip(current, shape, strict=True)]))


@lowers("expand_as")
def expand_as(trace: Trace, input: Any, other: torch.Tensor) -> Lazy:
    return expand(trace, input, other.shape)


@lowers("narrow")
def narrow(trace: Trace, input: Any, dim: int, start: int, length: int) -> Lazy:
    x = trace.lazy(input)
    axis = x.axis(dim)
    return x.slice(axis, start + x.shape[axis] if integer(start) < 0 else integer(start), integer(length))


@lowers("select")
def select(trace: Trace, input: Any, dim: int, index: int) -> Lazy:
    x = trace.lazy(input)
    return x.select(x.axis(dim), index)


@lowers("unbind")
def unbind(trace: Trace, input: Any, dim: int = 0) -> tuple[Lazy, ...]:
    x = trace.lazy(input)
    return tuple(x.select(x.axis(dim), index) for index in range(x.shape[x.axis(dim)]))


@lowers("split", "split_with_sizes")
def split(trace: Trace, input: Any, split_size: Any, dim: int = 0) -> tuple[Lazy, ...]:
    x = trace.lazy(input)
    axis = x.axis(dim)
    total = x.shape[axis]
    if isinstance(split_size, list | tuple):
        sizes = integers(split_size)
    else:
        require(integer(split_size) > 0)
        sizes = integers([min(split_size, total - start) for start in range(0, total, split_size)])
    require(sum(sizes) == total)
    return tuple(x.slice(axis, sum(sizes[:index]), size) for index, size in enumerate(sizes))


@lowers("chunk")
def chunk(trace: Trace, input: Any, chunks: int, dim: int = 0) -> tuple[Lazy, ...]:
    x = trace.lazy(input)
    require(integer(chunks) > 0)
    return split(trace, input, -(-x.shape[x.axis(dim)] // chunks), dim)


def _joined(trace: Trace, parts: Sequence[Lazy], axis: int) -> Lazy:
    dtypes = {part.dtype for part in parts}
    require(len(dtypes) == 1 or dtypes.isdisjoint(FLOAT8))
    dtype = functools.reduce(torch.promote_types, dtypes)
    order = image_order(*parts) if all(part.looks_channels_last() for part in parts) else None
    return trace.computed(trace.graph.concat([part.value_as(dtype) for part in parts], axis), order)


@lowers("cat", "concat", "concatenate")
def cat(trace: Trace, tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> Lazy:
    require(isinstance(tensors, list | tuple) and tensors)
    parts = [trace.lazy(tensor) for tensor in tensors]
    return _joined(trace, parts, parts[0].axis(dim if axis is None else axis))


@lowers("stack")
def stack(trace: Trace, tensors: Sequence[Any], dim: int = 0) -> Lazy:
    require(isinstance(tensors, list | tuple) and tensors)
    parts = [trace.lazy(tensor) for tensor in tensors]
    axis = parts[0].axis(dim, extra=1)
    return _joined(trace, [part.unsqueeze(axis) for part in parts], axis)


def _repeated(trace: Trace, value: int, axis: int, count: int, whole: bool) -> int:
    """Repeats an axis as a whole, or each of its entries in turn."""
    graph, shape = trace.graph, trace.graph.shape(value)
    cut = axis if whole else axis + 1
    value = graph.broadcast(graph.reshape(value, (*shape[:cut], 1, *shape[cut:])), (*shape[:cut], count, *shape[cut:]))
    return graph.reshape(value, (*shape[:axis], shape[axis] * count, *shape[axis + 1 :]))


@lowers("Tensor.repeat")
def repeat(trace: Trace, input: Any, *repeats: Any) -> Lazy:
    x, counts = trace.lazy(input), integers(repeats)
    require(len(counts) >= x.rank)
    value = trace.graph.reshape(x.value, (*[1] * (len(counts) - x.rank), *x.shape))
    for axis, count in enumerate(counts):
        value = value if count == 1 else _repeated(trace, value, axis, count, whole=True)
    return trace.computed(value)


@lowers("repeat_interleave")
def repeat_interleave(trace: Trace, input: Any, repeats: int, dim: int, *, output_size: int | None = None) -> Lazy:
    x = trace.lazy(input)
    axis = x.axis(dim)
    require(output_size in (None, x.shape[axis] * integer(repeats)))
    return trace.computed(_repeated(trace, x.value, axis, repeats, whole=False))


@lowers("F.pad")
def pad(trace: Trace, input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Lazy:
    x, amounts = trace.lazy(input), integers(pad)
    require(x.dtype not in FLOAT8)  # The engine cannot write their zero.
    require(mode == "constant" and not value and len(amounts) % 2 == 0 and len(amounts) <= 2 * x.rank)
    amounts = (*amounts, *[0] * (2 * x.rank - len(amounts)))
    return trace.computed(trace.graph.pad(x.value, amounts[-2::-2], amounts[::-2]), image_order(x))

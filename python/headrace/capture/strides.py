"""The strides that PyTorch gives its results.

Those of axes of size one move nothing, but PyTorch reads them to decide whether an image is channels-last. That decides
the layout of later results, and so which `view` works and where a dropout's mask falls.
"""

import functools
from collections.abc import Sequence

import torch

from headrace import _core

Dims = tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def row_major(shape: Dims) -> Dims:
    return _core.dense_strides(shape, range(len(shape)))


def span_of(tensor: torch.Tensor) -> int:
    """The elements from its first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.size(), tensor.stride(), strict=True))


def channels_last(rank: int) -> Dims:
    """As an order: the axes from the outermost in memory to the innermost."""
    return (0, *range(2, rank), 1)


@functools.lru_cache(maxsize=1024)
def order_of(shape: Dims, strides: Dims) -> Dims:
    if 1 not in shape or 0 in strides:
        return _core.memory_order(shape, strides)
    return tuple(sorted(range(len(shape)), key=lambda axis: (-strides[axis], -shape[axis])))


def is_dense_in(shape: Dims, strides: Dims, order: Sequence[int]) -> bool:
    dense = _core.dense_strides(shape, order)
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, dense, strict=True))


@functools.lru_cache(maxsize=1024)
def looks_channels_last(shape: Dims, strides: Dims) -> bool:
    """What `suggest_memory_format` says in PyTorch's C++. Where both layouts would fit, it says no."""
    if len(shape) not in (4, 5) or strides[1] == 0:
        return False
    reach = 0
    for axis in reversed(channels_last(len(shape))):
        if strides[axis] < reach or (axis == 0 and reach == strides[1]):
            return False
        reach = strides[axis] * shape[axis]
    return True


def of_view(shape: Dims, strides: Dims, new_shape: Dims) -> Dims | None:
    """None if the reshape needs a copy."""
    result = _core.reshape_strides(shape, strides, new_shape)
    if result is None or not shape or new_shape[-1:] != (1,):
        return result
    ones = next((count for count, size in enumerate(reversed(new_shape)) if size != 1), len(new_shape))
    return (*result[:-ones], *[strides[-1]] * ones)


@functools.lru_cache(maxsize=1024)
def elementwise_order(shape: Dims, operands: tuple[tuple[Dims, Dims], ...]) -> Dims:
    """From the operands' shapes and strides. Of two axes, the first operand that spans both says which is inner."""
    rank = len(shape)
    if all(own_shape == shape for own_shape, _ in operands):
        for order in (tuple(range(rank)), *([channels_last(rank)] if rank == 4 else [])):
            if all(is_dense_in(*operand, order) for operand in operands):
                return order
    spans = [
        {axis: strides[axis] for axis in range(-len(sizes), 0) if sizes[axis] == shape[axis] and strides[axis]}
        for sizes, strides in operands
    ]

    def belongs_inside(axis: int, other: int) -> bool | None:
        for span in (it for it in spans if axis in it and other in it):
            if span[axis] != span[other]:
                return span[axis] < span[other]
            if shape[axis] < shape[other]:
                return True
        return None

    inner_first = list(range(-1, -rank - 1, -1))
    for place in range(1, rank):
        for earlier in reversed(range(place)):
            verdict = belongs_inside(inner_first[place], inner_first[earlier])
            if verdict is False:
                break
            if verdict:
                inner_first[place], inner_first[earlier] = inner_first[earlier], inner_first[place]
                place = earlier
    return tuple(axis + rank for axis in reversed(inner_first))

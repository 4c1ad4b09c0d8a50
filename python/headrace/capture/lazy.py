"""What capture knows of a tensor whose values have not been computed.

The graph is pure, while PyTorch's tensors share memory. So a Lazy is either a root, which stands for a block of memory,
or a view of another Lazy. A write through any of them gives the root a new graph value, and views catch up when next
read. Strides are those that plain PyTorch would show; the planner chooses the real ones.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from headrace import _core
from headrace.capture import strides as layouts
from headrace.capture.strides import Dims

TensorSpec = tuple[Dims, Dims, torch.dtype]
"""Shape, strides and dtype."""

ENGINE_DTYPES = {
    torch.float32: _core.DType.FLOAT32,
    torch.float16: _core.DType.FLOAT16,
    torch.bfloat16: _core.DType.BFLOAT16,
    torch.float64: _core.DType.FLOAT64,
    torch.int64: _core.DType.INT64,
    torch.int32: _core.DType.INT32,
    torch.bool: _core.DType.BOOL,
    torch.uint8: _core.DType.UINT8,
    torch.int8: _core.DType.INT8,
    torch.float8_e4m3fn: _core.DType.FLOAT8_E4M3,
    torch.float8_e5m2: _core.DType.FLOAT8_E5M2,
}
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
TORCH_DTYPES = {engine: dtype for dtype, engine in ENGINE_DTYPES.items()}


class UnsupportedError(Exception):
    """The engine does not take this call as it is. PyTorch runs it, or raises its own error for it."""


def require(condition: object) -> None:
    if not condition:
        raise UnsupportedError


def engine_dtype(dtype: torch.dtype) -> _core.DType:
    if dtype not in ENGINE_DTYPES:
        raise UnsupportedError
    return ENGINE_DTYPES[dtype]


@dataclass(frozen=True)
class Recipe:
    """If the tensor has to become real, PyTorch makes it with this call. Nothing can be written to it until then."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Fill:
    """It holds one number throughout, but for another inside a box, which has a range for each axis."""

    number: float
    box: tuple[range, ...] = ()
    inside: float = 0


@dataclass(frozen=True)
class Cast:
    """It is an input, widened with no rounding, and if `undone` narrowed again."""

    source: "Lazy"
    undone: bool = False


Note = Recipe | Fill | Cast | None

_NO_GRAPH = _core.Graph()


class Lazy:
    __slots__ = (
        "_value",
        "_version",
        "dtype",
        "graph",
        "note",
        "offset",
        "parent",
        "real",
        "root",
        "shape",
        "strides",
        "view",
    )

    def __init__(
        self, graph: _core.Graph, value: int, shape: Dims, strides: Dims, dtype: torch.dtype, note: Note = None
    ) -> None:
        self.graph = graph
        self.shape = shape
        self.strides = strides
        self.dtype = dtype
        self.note = note
        """What else is known of a root. A write ends that."""
        self.offset = 0
        """In elements, from the root's first."""
        self.real: torch.Tensor | None = None
        """The tensor that a root stands for, if it has values already."""
        self.parent: Lazy | None = None
        self.root: Lazy | None = None
        self.view: tuple[str, tuple[object, ...]] = ("", ())
        """The Graph method, and its arguments, that derive this from the parent."""
        self._value = value
        self._version = 0

    @classmethod
    def computed(cls, graph: _core.Graph, value: int, order: Sequence[int] | None = None) -> "Lazy":
        """A new root, dense with its axes in `order` (outermost first), by default row-major."""
        shape = graph.shape(value)
        strides = layouts.row_major(shape) if order is None else _core.dense_strides(shape, order)
        return cls(graph, value, shape, strides, TORCH_DTYPES[graph.dtype(value)])

    @classmethod
    def without_value(cls, shape: Dims, dtype: torch.dtype, recipe: Recipe) -> "Lazy":
        """A root that no graph can hold, so that only rules that look for its note take it."""
        return cls(_NO_GRAPH, _core.NO_VALUE, shape, layouts.row_major(shape), dtype, recipe)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def value(self) -> int:
        if self.root is not None and self.parent is not None and self._version != self.root._version:
            method, arguments = self.view
            self._value = getattr(self.graph, method)(self.parent.value, *arguments)
            self._version = self.root._version
        return self._value

    def value_as(self, dtype: torch.dtype) -> int:
        if dtype == self.dtype:
            return self.value
        # PyTorch wraps a float that is too large for a byte, by way of int64.
        wraps = self.dtype.is_floating_point and dtype in (torch.uint8, torch.int8)
        return self.graph.cast(self.value_as(torch.int64) if wraps else self.value, engine_dtype(dtype))

    def order(self) -> Dims:
        """The axes from the outermost in memory to the innermost."""
        return layouts.order_of(self.shape, self.strides)

    def is_dense_in(self, order: Sequence[int]) -> bool:
        return layouts.is_dense_in(self.shape, self.strides, order)

    def looks_channels_last(self) -> bool:
        return layouts.looks_channels_last(self.shape, self.strides)

    def axis(self, dim: int, extra: int = 0) -> int:
        """A dimension argument as an axis, among this tensor's and `extra` more."""
        rank = len(self.shape) + extra
        require(type(dim) is int and -rank <= dim < rank)
        return dim % rank

    def _derive(self, method: str, arguments: tuple[object, ...], shape: Dims, strides: Dims, skip: int = 0) -> "Lazy":
        view = Lazy(self.graph, getattr(self.graph, method)(self.value, *arguments), shape, strides, self.dtype)
        view.parent, view.root, view.view = self, self.root or self, (method, arguments)
        view.offset = self.offset + skip
        view._version = view.root._version
        return view

    def reshape(self, shape: Dims) -> "Lazy":
        """A view where strides allow, and otherwise a copy."""
        require(math.prod(shape) == math.prod(self.shape) and min(shape, default=1) > 0)
        strides = layouts.of_view(self.shape, self.strides, shape)
        if strides is None:
            return Lazy.computed(self.graph, self.graph.reshape(self.value, shape))
        return self._derive("reshape", (shape,), shape, strides)

    def permute(self, order: Sequence[int]) -> "Lazy":
        shape, strides = (tuple([dims[axis] for axis in order]) for dims in (self.shape, self.strides))
        return self._derive("permute", (order,), shape, strides)

    def slice(self, axis: int, start: int, length: int, step: int = 1) -> "Lazy":
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        strides = (*self.strides[:axis], self.strides[axis] * step, *self.strides[axis + 1 :])
        return self._derive("slice", (axis, start, length, step), shape, strides, start * self.strides[axis])

    def detach(self) -> "Lazy":
        """A view through which no gradient flows, and nothing can be written."""
        return self._derive("detach", (), self.shape, self.strides)

    def select(self, axis: int, index: int) -> "Lazy":
        require(type(index) is int and -self.shape[axis] <= index < self.shape[axis])
        return self.slice(axis, index % self.shape[axis], 1).squeeze((axis,))

    def squeeze(self, axes: Sequence[int]) -> "Lazy":
        kept = [axis for axis, size in enumerate(self.shape) if size != 1 or axis not in axes]
        shape, strides = (tuple([dims[axis] for axis in kept]) for dims in (self.shape, self.strides))
        return self._derive("reshape", (shape,), shape, strides)

    def unsqueeze(self, axis: int) -> "Lazy":
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        stride = self.shape[axis] * self.strides[axis] if axis < self.rank else 1
        return self._derive("reshape", (shape,), shape, (*self.strides[:axis], stride, *self.strides[axis:]))

    def broadcast(self, shape: Dims) -> "Lazy":
        added = len(shape) - len(self.shape)
        require(added >= 0)
        kept = (
            old if size == new else 0 for old, size, new in zip(self.strides, self.shape, shape[added:], strict=True)
        )
        return self._derive("broadcast", (shape,), shape, (*[0] * added, *kept))

    def _with_slice(self, part: int, axis: int, start: int, length: int, step: int) -> int:
        """This value with a slice replaced. A strided slice is one column of the axis folded into rows of `step`."""
        graph = self.graph
        if step == 1 or length == 1:
            return graph.replace_slice(self.value, part, axis, start)
        require(self.shape[axis] % step == 0)
        before, after = self.shape[:axis], self.shape[axis + 1 :]
        folded = graph.reshape(self.value, (*before, self.shape[axis] // step, step, *after))
        column = graph.reshape(part, (*before, length, 1, *after))
        column = graph.replace_slice(graph.slice(folded, axis + 1, start % step, 1, 1), column, axis, start // step)
        return graph.reshape(graph.replace_slice(folded, column, axis + 1, start % step), self.shape)

    def write(self, value: int) -> None:
        """Stores a value of this shape and dtype. Memory that the caller can see is left for PyTorch to write."""
        graph, lazy, root = self.graph, self, self.root or self
        require(root.real is None and not isinstance(root.note, Recipe) and graph.shape(value) == self.shape)
        while (parent := lazy.parent) is not None:
            match lazy.view:
                case ("permute", (tuple() | list() as order,)):
                    value = graph.permute(value, sorted(range(len(order)), key=order.__getitem__))
                case ("slice", (int(axis), int(start), int(length), int(step))):
                    value = parent._with_slice(value, axis, start, length, step)
                case (method, _):
                    require(method == "reshape" or (method == "broadcast" and lazy.shape == parent.shape))
                    value = graph.reshape(value, parent.shape)
            lazy = parent
        root._value, root.note = value, None
        root._version += 1

"""Rules for sums, extremes and softmax."""

import functools
from typing import Any

import torch

from headrace._core import Opcode, Reduction
from headrace.capture.lazy import Lazy, engine_dtype, require
from headrace.capture.rules import arithmetic
from headrace.capture.rules.table import COMPUTE_FLOATS, Trace, autocast, integers, lowers, register, widening_dtype


def _reduce(trace: Trace, kind: Reduction, x: Lazy, dim: Any, keepdim: bool, dtype: torch.dtype | None) -> Lazy:
    """Integers and truth values are reduced as int64; the result is then cast to `dtype`, if given."""
    axes = list(range(x.rank)) if dim is None else [x.axis(it) for it in integers((dim,))]
    require((axes or dim is None) and len(set(axes)) == len(axes) and isinstance(keepdim, bool))
    graph = trace.graph
    value = graph.reduce(x.value if x.dtype.is_floating_point else x.value_as(torch.int64), sorted(axes), kind)
    if keepdim:
        value = graph.reshape(value, [1 if axis in axes else size for axis, size in enumerate(x.shape)])
    return trace.computed(value if dtype is None else graph.cast(value, engine_dtype(dtype)))


def _as_dtype(trace: Trace, input: Any, dtype: torch.dtype | None, aten_name: str) -> Lazy:
    x = trace.lazy(input)
    if dtype is None:
        return autocast(trace, x, widening_dtype(trace, aten_name))
    return trace.computed(x.value_as(dtype))


@lowers("sum")
def sum_(trace: Trace, input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Lazy:
    return _reduce(trace, Reduction.SUM, _as_dtype(trace, input, dtype, "sum"), dim, keepdim, dtype)


@lowers("mean")
def mean(trace: Trace, input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Lazy:
    return _reduce(trace, Reduction.MEAN, _as_dtype(trace, input, dtype, "mean"), dim, keepdim, dtype)


@lowers("F.adaptive_avg_pool2d")
def adaptive_avg_pool2d(trace: Trace, input: Any, output_size: Any) -> Lazy:
    require(integers((output_size,)) in ((1,), (1, 1)) and trace.lazy(input).rank in (3, 4))
    return mean(trace, input, (-2, -1), keepdim=True)


def _extreme_along(kind: Reduction, trace: Trace, input: Any, dim: Any = None, keepdim: bool = False) -> Lazy:
    x = trace.lazy(input)
    return _reduce(trace, kind, x, dim, keepdim, x.dtype)


def _extreme(kind: Reduction, trace: Trace, input: Any, other: Any = None) -> Lazy:
    """Of everything, or of two tensors. The form with a dimension also gives positions, and is left to PyTorch."""
    if other is None:
        return _extreme_along(kind, trace, input)
    return arithmetic.extreme(Opcode[kind.name], trace, input, other)


def _any_or_all(kind: Reduction, trace: Trace, input: Any, dim: Any = None, keepdim: bool = False) -> Lazy:
    x = trace.lazy(input)
    require(x.dtype != torch.uint8)  # PyTorch keeps that dtype.
    return _reduce(trace, kind, trace.computed(x.value_as(torch.bool)), dim, keepdim, torch.bool)


for _kind, _truth_name in ((Reduction.MAX, "any"), (Reduction.MIN, "all")):
    register(functools.partial(_extreme_along, _kind), f"a{_kind.name.lower()}")
    register(functools.partial(_extreme, _kind), _kind.name.lower())
    register(functools.partial(_any_or_all, _kind), _truth_name)


@lowers("argmax")
def argmax(trace: Trace, input: Any, dim: int | None = None, keepdim: bool = False) -> Lazy:
    x = trace.lazy(input)
    require(x.dtype != torch.bool and (dim is None or type(dim) is int))
    return _reduce(trace, Reduction.ARGMAX, x, dim, keepdim, None)


@lowers("torch.softmax", "Tensor.softmax")
def softmax(trace: Trace, input: Any, dim: int, dtype: torch.dtype | None = None) -> Lazy:
    x = _as_dtype(trace, input, dtype, "softmax.int")
    require(x.dtype in COMPUTE_FLOATS)
    return trace.computed(trace.graph.softmax(x.value, x.axis(dim)))


@lowers("F.softmax")
def functional_softmax(trace: Trace, input: Any, dim: int, _stacklevel: int = 3, dtype: Any = None) -> Lazy:
    return softmax(trace, input, dim, dtype)

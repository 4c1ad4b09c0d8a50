"""Rules for norms, resampling, pooling and dropout."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from headrace._core import Graph, Opcode
from headrace.capture.lazy import Lazy, engine_dtype, require
from headrace.capture.rules import arithmetic, signals
from headrace.capture.rules.table import (
    COMPUTE_FLOATS,
    Trace,
    autocast,
    image_order,
    integer,
    integers,
    lowers,
    pair,
    widening_dtype,
)


@lowers("F.dropout1d", "F.dropout2d", "F.dropout3d")
def idle_dropout(trace: Trace, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    require(0 <= p <= 1 and (not training or p == 0))
    return input


@lowers("F.dropout")
def dropout(trace: Trace, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not training or p == 0:
        return idle_dropout(trace, input, p, training)
    x = trace.lazy(input)
    require(0 < p < 1 and not inplace and x.dtype in COMPUTE_FLOATS)
    kept = arithmetic.multiply(trace, x, trace.kept_by_dropout(x, p))
    return arithmetic.multiply(trace, kept, 1 / (1 - p))


def _norm_operands(trace: Trace, name: str, input: Any, weight: Any, bias: Any) -> tuple[Lazy, int, int, int]:
    """The input as the result will be typed, and the values of the three in the dtype to compute in."""
    dtype = widening_dtype(trace, name)
    x = autocast(trace, trace.lazy(input), dtype)
    # On the CPU, PyTorch takes float32 weights beside a 16-bit input, which is what autocast leaves them.
    if trace.device.type == "cpu" and name != "rms_norm" and weight is not None and x.dtype in COMPUTE_FLOATS:
        dtype = torch.float32 if trace.lazy(weight).dtype == torch.float32 else dtype
    return x, x.value_as(dtype or x.dtype), trace.optional(weight, dtype), trace.optional(bias, dtype)


@lowers("F.group_norm")
def group_norm(
    trace: Trace, input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Lazy:
    x, value, weight_value, bias_value = _norm_operands(trace, "group_norm", input, weight, bias)
    require(math.prod(x.shape) > integer(num_groups))
    value = trace.graph.cast(
        trace.graph.group_norm(value, weight_value, bias_value, num_groups, eps), engine_dtype(x.dtype)
    )
    return trace.computed(value, image_order(x) if trace.device.type == "cpu" else None)


def _normalise(trace: Trace, name: str, input: Any, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Lazy:
    x, value, weight_value, bias_value = _norm_operands(trace, name, input, weight, bias)
    shape = integers(shape)
    require(shape and x.shape[-len(shape) :] == shape)
    require(all(it is None or trace.lazy(it).shape == shape for it in (weight, bias)))
    value = trace.graph.layer_norm(value, weight_value, bias_value, len(shape), eps, name == "layer_norm")
    return trace.computed(trace.graph.cast(value, engine_dtype(x.dtype)))


@lowers("F.layer_norm")
def layer_norm(
    trace: Trace, input: Any, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Lazy:
    return _normalise(trace, "layer_norm", input, normalized_shape, weight, bias, eps)


@lowers("F.rms_norm")
def rms_norm(trace: Trace, input: Any, normalized_shape: Sequence[int], weight: Any = None, eps: Any = None) -> Lazy:
    # The default for 16-bit types differs between versions of PyTorch.
    require(eps is not None or trace.lazy(input).dtype == torch.float32)
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _normalise(trace, "rms_norm", input, normalized_shape, weight, None, eps)


@lowers("F.normalize")
def normalize(trace: Trace, input: Any, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None) -> Lazy:
    x = trace.lazy(input)
    # Autocast widens the norm on some devices, and float16 cannot hold the default bound.
    require(p == 2 and out is None and x.dtype != torch.float16)
    require(x.dtype == torch.float32 or not torch.is_autocast_enabled(trace.device.type))
    order = list(range(x.rank))
    order.append(order.pop(x.axis(dim)))
    value = trace.graph.unit_length(trace.graph.permute(x.value, order), eps)
    return trace.computed(trace.graph.permute(value, [order.index(axis) for axis in range(x.rank)]), x.order())


@lowers("F.batch_norm")
def batch_norm(
    trace: Trace,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Lazy:
    x = trace.lazy(input)
    require(not training and x.rank >= 2 and x.dtype in COMPUTE_FLOATS)

    def per_channel(tensor: Any) -> Lazy:
        lazy = trace.lazy(tensor)
        require(lazy.shape == (x.shape[1],) and lazy.dtype in (x.dtype, torch.float32))
        return autocast(trace, lazy.reshape((x.shape[1], *[1] * (x.rank - 2))), torch.float32)

    scale = arithmetic.apply(trace, Opcode.RSQRT, arithmetic.add(trace, per_channel(running_var), eps))
    if weight is not None:
        scale = arithmetic.multiply(trace, scale, per_channel(weight))
    y = arithmetic.multiply(trace, arithmetic.subtract(trace, x, per_channel(running_mean)), scale)
    if bias is not None:
        y = arithmetic.add(trace, y, per_channel(bias))
    return trace.computed(y.value_as(x.dtype), image_order(x))


def _resize_picture(graph: Graph, value: int, shape: Sequence[int], size: Sequence[int]) -> int:
    return graph.resize_nearest(value, size, [old / new for old, new in zip(shape[2:], size, strict=True)])


def _resize_clip(graph: Graph, value: int, shape: Sequence[int], size: Sequence[int]) -> int:
    """First in time, as pictures with a line for each frame, and then frame by frame."""
    batch, channels, frames, height, width = shape
    if size[0] != frames:
        require(height * width <= 2**24)  # Places along a line are worked out in float32.
        lines = batch, channels, frames, height * width
        value = _resize_picture(graph, graph.reshape(value, lines), lines, (size[0], height * width))
        value = graph.reshape(value, (batch, channels, size[0], height, width))
    pictures = batch * size[0], channels, height, width
    value = _resize_picture(graph, graph.reshape(graph.permute(value, (0, 2, 1, 3, 4)), pictures), pictures, size[1:])
    return graph.permute(graph.reshape(value, (batch, size[0], channels, *size[1:])), (0, 2, 1, 3, 4))


@lowers("F.interpolate")
def interpolate(
    trace: Trace,
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Lazy:
    if trace.lazy(input).rank == 3 and not recompute_scale_factor and not antialias:
        return signals.interpolate_line(trace, input, size, scale_factor, mode, align_corners)
    require(mode in ("nearest", "nearest-exact"))
    axes = trace.lazy(input).rank - 2
    require(axes in (2, 3))
    aten_name = f"upsample_nearest{axes}d" if mode == "nearest" else f"_upsample_nearest_exact{axes}d"
    x = autocast(trace, trace.lazy(input), widening_dtype(trace, aten_name))
    require(align_corners is None and not recompute_scale_factor and not antialias)
    require((size is None) != (scale_factor is None))
    if size is None:
        factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * axes
        require(len(factors) == axes and all(isinstance(factor, int | float) for factor in factors))
        # PyTorch's kernels disagree with each other on factors that do not give a whole size.
        lengths = [length * factor for length, factor in zip(x.shape[2:], factors, strict=True)]
        require(all(float(length).is_integer() for length in lengths))
        size = [int(length) for length in lengths]
    size = integers(size) if isinstance(size, list | tuple) else [integer(size)] * axes
    require(len(size) == axes and min(size) > 0)
    # Sampling at the pixels' centres picks the same ones only when each is repeated a whole number of times. Powers of
    # two keep the rounding of the step out of it.
    require(
        mode == "nearest"
        or all(new % old == 0 and (new // old).bit_count() == 1 for old, new in zip(x.shape[2:], size, strict=True))
    )
    resize = _resize_picture if axes == 2 else _resize_clip
    return trace.computed(resize(trace.graph, x.value, x.shape, size), image_order(x))


def _pool(trace: Trace, input: Any, mean: bool, kernel_size: Any, stride: Any, padding: Any) -> Lazy:
    x = trace.lazy(input)
    value = trace.graph.pool2d(
        x.value, mean, pair(kernel_size), pair(kernel_size if stride is None else stride), pair(padding)
    )
    return trace.computed(value, image_order(x))


@lowers("F.max_pool2d")
def max_pool2d(
    trace: Trace,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Lazy:
    require(pair(dilation) == (1, 1) and not ceil_mode and not return_indices)
    return _pool(trace, input, False, kernel_size, stride, padding)


@lowers("F.avg_pool2d")
def avg_pool2d(
    trace: Trace,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Lazy:
    require(not ceil_mode and divisor_override is None and (count_include_pad or pair(padding) == (0, 0)))
    return _pool(trace, input, True, kernel_size, stride, padding)

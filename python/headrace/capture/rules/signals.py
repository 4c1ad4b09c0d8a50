"""Rules for the layers of speech models: transposed convolutions, instance and weight norms, LSTMs and running sums."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from headrace._core import NO_VALUE, Opcode
from headrace.capture.lazy import Lazy, engine_dtype, require
from headrace.capture.rules.table import COMPUTE_FLOATS, Trace, for_each_axis, integer, lowers

# Beyond these, PyTorch's kernels share the work of one step, or of one line, among more of the device than ours do.
_LARGEST_LSTM_BATCH = 8
_LARGEST_LSTM_SIZE = 256
_LONGEST_GPU_RUNNING_SUM = 4096


def _uncast(trace: Trace, tensor: Any) -> Lazy:
    """A float operand of a function that autocast treats differently from one device to the next."""
    x = trace.lazy(tensor)
    require(x.dtype in COMPUTE_FLOATS and not torch.is_autocast_enabled(trace.device.type))
    return x


@lowers("conv_transpose1d")
def conv_transpose1d(
    trace: Trace,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Lazy:
    x = _uncast(trace, input)
    (stride,), (padding,), (extra,), (dilation,) = (
        for_each_axis(it, 1) for it in (stride, padding, output_padding, dilation)
    )
    require(x.rank == 3 and 0 <= extra < stride)
    operands = x.value, trace.lazy(weight).value, trace.optional(bias)
    return trace.computed(
        trace.graph.conv1d(*operands, stride, dilation, padding, padding - extra, integer(groups), True, False)
    )


@lowers("F.instance_norm")
def instance_norm(
    trace: Trace,
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Lazy:
    x = _uncast(trace, input)
    require(use_input_stats and running_mean is None and running_var is None and math.prod(x.shape[2:]) > 1)
    return trace.computed(
        trace.graph.group_norm(x.value, trace.optional(weight), trace.optional(bias), x.shape[1], eps)
    )


@lowers("torch._weight_norm")
def weight_norm(trace: Trace, v: Any, g: Any, dim: int = 0) -> Lazy:
    direction, length, graph = _uncast(trace, v), trace.lazy(g), trace.graph
    require(integer(dim) == 0 and direction.rank > 1 and direction.is_dense_in(range(direction.rank)))
    require(length.dtype == direction.dtype and length.shape == (direction.shape[0], *[1] * (direction.rank - 1)))
    matrix = graph.reshape(direction.value_as(torch.float32), (direction.shape[0], math.prod(direction.shape[1:])))
    rows = graph.unit_length(matrix, 0)
    scaled = graph.apply(
        Opcode.MUL, [graph.reshape(rows, direction.shape), length.value], engine_dtype(direction.dtype)
    )
    return trace.computed(scaled)


def _lstm_layers(
    trace: Trace,
    sequence: Lazy,
    hx: Sequence[Any],
    params: Sequence[Any],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[int, Lazy, Lazy]:
    """Takes and gives [steps, batch, features], and then gives the last hidden and cell states."""
    graph, directions, count = trace.graph, 1 + bidirectional, 4 if has_biases else 2
    states, weights = [trace.lazy(it) for it in hx], [trace.lazy(it) for it in params]
    require(len(states) == 2 and len(weights) == num_layers * directions * count and not (train and dropout))
    require(all(it.rank == 3 and it.shape[0] == num_layers * directions for it in states))
    require(all(it.dtype == sequence.dtype for it in (*states, *weights)))
    require(states[0].shape[1] <= _LARGEST_LSTM_BATCH and states[0].shape[2] <= _LARGEST_LSTM_SIZE)

    def operands(index: int) -> list[int]:
        own = [it.value for it in weights[index * count : (index + 1) * count]]
        return [*own, *[NO_VALUE] * (4 - count), *(it.select(0, index).value for it in states)]

    value, last_states = sequence.value, []
    for layer in range(num_layers):
        value, *last = graph.lstm(value, [operands(layer * directions + i) for i in range(directions)])
        last_states.append(last)
    hidden, cell = (trace.computed(graph.concat(parts, 0)) for parts in zip(*last_states, strict=True))
    return value, hidden, cell


@lowers("torch.lstm")
def lstm(trace: Trace, input: Any, *arguments: Any) -> tuple[Lazy, Lazy, Lazy]:
    x, graph = _uncast(trace, input), trace.graph
    require(len(arguments) == 8)
    if isinstance(arguments[0], torch.Tensor):
        # A packed sequence. Its shapes alone tell whether every sample has all the steps.
        batch_sizes, hx = arguments[:2]
        require(x.rank == 2 and batch_sizes.dim() == 1 and hx[0].dim() == 3)
        steps, batch = len(batch_sizes), hx[0].shape[1]
        require(x.shape[0] == steps * batch)
        value, hidden, cell = _lstm_layers(trace, x.reshape((steps, batch, x.shape[1])), *arguments[1:])
        return trace.computed(graph.reshape(value, (steps * batch, graph.shape(value)[2]))), hidden, cell
    require(x.rank == 3)
    order = (1, 0, 2) if arguments[-1] else (0, 1, 2)
    value, hidden, cell = _lstm_layers(trace, x.permute(order), *arguments[:-1])
    return trace.computed(graph.permute(value, order), order), hidden, cell


@lowers("cumsum")
def cumsum(trace: Trace, input: Any, dim: int) -> Lazy:
    x = trace.lazy(input)
    axis = x.axis(dim)
    require(trace.device.type == "cpu" or x.shape[axis] <= _LONGEST_GPU_RUNNING_SUM)
    value = _uncast(trace, input).value if x.dtype.is_floating_point else x.value_as(torch.int64)
    return trace.computed(trace.graph.cumulative_sum(value, axis))


def interpolate_line(trace: Trace, input: Any, size: Any, scale_factor: Any, mode: str, align_corners: Any) -> Lazy:
    """F.interpolate on [batch, channels, length]."""
    x, graph = _uncast(trace, input), trace.graph
    batch, channels, length = x.shape
    require((size is None) != (scale_factor is None))
    if size is None:
        factor = scale_factor[0] if isinstance(scale_factor, list | tuple) and len(scale_factor) == 1 else scale_factor
        require(isinstance(factor, int | float) and 0 < factor < math.inf)
        size = math.floor(length * factor)
        # PyTorch's kernels disagree with each other on these.
        require(size == length * factor or (mode == "linear" and size != length))
    else:
        (size,), factor = for_each_axis(size, 1), None
    require(size > 0)
    step = length / size if factor is None else 1 / factor
    if mode == "linear":
        centre, step = (0, (length - 1) / max(size - 1, 1)) if align_corners else (0.5, step)
        return trace.computed(graph.resize_linear(x.value, 2, size, centre, step))
    require(mode == "nearest" and align_corners is None)
    image = graph.resize_nearest(x.unsqueeze(2).value, (1, size), (1, step))
    return trace.computed(graph.reshape(image, (batch, channels, size)))

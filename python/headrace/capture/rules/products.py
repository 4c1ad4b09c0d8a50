"""Rules for the functions that autocast runs in 16 bits: products, convolutions and attention."""

import math
from typing import Any

import torch

from headrace._core import NO_VALUE
from headrace.capture.fingerprint import allows_tf32
from headrace.capture.lazy import Lazy, require
from headrace.capture.rules import arithmetic
from headrace.capture.rules.table import (
    Trace,
    autocast,
    for_each_axis,
    image_order,
    integer,
    lowers,
    product_dtype,
)

_LEAST_TF32_DEPTH = 64
_LEAST_TF32_MULTIPLY_ADDS = 2**29  # About 30 µs in true float32 on an H100.


def _operands(trace: Trace, *tensors: Any) -> list[Lazy]:
    if (dtype := product_dtype(trace)) is None:
        return [*map(trace.lazy, tensors)]
    return [autocast(trace, trace.lazy(tensor), dtype) for tensor in tensors]


def _bias(trace: Trace, bias: Any) -> int:
    return NO_VALUE if bias is None else _operands(trace, bias)[0].value


def _tf32(trace: Trace, x: Lazy, depth: int, uses_per_element: int, kind: Any = "matmul") -> bool:
    """NVIDIA's libraries often keep float32 for narrow or small work where TF32 is allowed, so ours must too."""
    if x.dtype != torch.float32 or trace.device.type != "cuda" or torch.version.hip or depth < _LEAST_TF32_DEPTH:
        return False
    return math.prod(x.shape) * uses_per_element >= _LEAST_TF32_MULTIPLY_ADDS and allows_tf32(kind)


@lowers("F.linear")
def linear(trace: Trace, input: Any, weight: Any, bias: Any = None) -> Lazy:
    x, matrix = _operands(trace, input, weight)
    require(matrix.rank == 2)
    tf32 = _tf32(trace, x, matrix.shape[1], matrix.shape[0])
    return trace.computed(trace.graph.linear(x.value, matrix.value, _bias(trace, bias), tf32))


@lowers("matmul", "Tensor.__matmul__")
def matmul(trace: Trace, input: Any, other: Any) -> Lazy:
    (a, b), graph = _operands(trace, input, other), trace.graph
    require(a.rank >= 1 and b.rank >= 2)
    tf32 = _tf32(trace, a, b.shape[-2], b.shape[-1])
    if b.rank > 2:
        return trace.computed(graph.matmul(a.value, b.value, tf32))
    if b.strides[0] == 1:
        return trace.computed(graph.linear(a.value, graph.permute(b.value, (1, 0)), NO_VALUE, tf32))
    rows = graph.reshape(a.value, (math.prod(a.shape[:-1]), a.shape[-1]))
    return trace.computed(graph.reshape(graph.matmul(rows, b.value, tf32), (*a.shape[:-1], b.shape[1])))


@lowers("mm")
def mm(trace: Trace, input: Any, mat2: Any) -> Lazy:
    require(trace.lazy(input).rank == trace.lazy(mat2).rank == 2)
    return matmul(trace, input, mat2)


@lowers("bmm")
def bmm(trace: Trace, input: Any, mat2: Any) -> Lazy:
    a, b = trace.lazy(input), trace.lazy(mat2)
    require(a.rank == b.rank == 3 and a.shape[0] == b.shape[0])
    return matmul(trace, input, mat2)


def _scaled_sum(trace: Trace, input: Any, product: Lazy, beta: float, alpha: float) -> Lazy:
    (addend,) = _operands(trace, input)
    require(addend.dtype == product.dtype)
    addend = addend.broadcast(product.shape)
    if alpha != 1:
        # PyTorch scales before it rounds, so an unscaled float16 product could overflow where PyTorch's does not.
        require(product.dtype != torch.float16)
        product = arithmetic.multiply(trace, product, alpha)
    return product if beta == 0 else trace.computed(arithmetic.add(trace, product, addend, alpha=beta).value)


@lowers("addmm")
def addmm(trace: Trace, input: Any, mat1: Any, mat2: Any, *, beta: float = 1, alpha: float = 1) -> Lazy:
    return _scaled_sum(trace, input, mm(trace, mat1, mat2), beta, alpha)


@lowers("baddbmm")
def baddbmm(trace: Trace, input: Any, batch1: Any, batch2: Any, *, beta: float = 1, alpha: float = 1) -> Lazy:
    return _scaled_sum(trace, input, bmm(trace, batch1, batch2), beta, alpha)


def _convolve(
    trace: Trace, x: Lazy, kernel: Lazy, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> int:
    axes = kernel.rank - 2
    stride, dilation = for_each_axis(stride, axes), for_each_axis(dilation, axes)
    if padding == "same":
        require(set(stride) == {1})
        reach = [(taps - 1) * gap for taps, gap in zip(kernel.shape[2:], dilation, strict=True)]
        before, after = [total // 2 for total in reach], [total - total // 2 for total in reach]
    else:
        before = after = list(for_each_axis(0 if padding == "valid" else padding, axes))
    operands, groups = (x.value, kernel.value, _bias(trace, bias)), integer(groups)
    tf32 = _tf32(trace, x, kernel.shape[1], kernel.shape[0] * math.prod(kernel.shape[2:]), "conv")
    if axes == 1:
        return trace.graph.conv1d(*operands, stride[0], dilation[0], before[0], after[0], groups, False, tf32)
    convolve = trace.graph.conv2d if axes == 2 else trace.graph.conv3d
    return convolve(*operands, stride, dilation, before, after, groups, tf32)


@lowers("conv2d")
def conv2d(
    trace: Trace,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Lazy:
    x, kernel = _operands(trace, input, weight)
    require(kernel.rank == 4)
    return trace.computed(_convolve(trace, x, kernel, bias, stride, padding, dilation, groups), image_order(x, kernel))


@lowers("conv3d")
def conv3d(
    trace: Trace,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Lazy:
    x, kernel = _operands(trace, input, weight)
    require(x.rank == kernel.rank == 5)
    return trace.computed(_convolve(trace, x, kernel, bias, stride, padding, dilation, groups), image_order(x, kernel))


@lowers("conv1d")
def conv1d(
    trace: Trace,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Lazy:
    x, kernel = _operands(trace, input, weight)
    require(x.rank == kernel.rank == 3)
    return trace.computed(_convolve(trace, x, kernel, bias, stride, padding, dilation, groups))


@lowers("F.scaled_dot_product_attention")
def attention(
    trace: Trace,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Lazy:
    q, k, v = _operands(trace, query, key, value)
    require(dropout_p == 0 and q.rank == k.rank == v.rank and q.rank in (3, 4))
    require(isinstance(is_causal, bool) and isinstance(scale, int | float | None))
    mask = NO_VALUE
    if attn_mask is not None:
        (bias,) = _operands(trace, attn_mask)
        require(2 <= bias.rank <= q.rank)
        mask = bias.value
    heads = [(it if it.rank == 4 else it.unsqueeze(0)).value for it in (q, k, v)]
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    result = trace.graph.attention(heads[0], heads[1], heads[2], mask, scale, is_causal)
    order = q.order() if q.rank == 4 and q.strides[-1] == 1 else None
    # Float32 and masks take PyTorch's memory-efficient kernel on CUDA, which writes tokens outside heads.
    if q.rank == 4 and trace.device.type == "cuda" and (q.dtype == torch.float32 or attn_mask is not None):
        order = (0, 2, 1, 3)
    return trace.computed(trace.graph.reshape(result, q.shape), order)

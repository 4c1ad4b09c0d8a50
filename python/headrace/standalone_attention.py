"""`headrace.attention`: the engine's attention by itself, with the call and layouts of xformers."""

import contextlib
import functools
import math
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from headrace import _core
from headrace.capture.lazy import engine_dtype
from headrace.errors import DeviceError, ShapeError, UsageError
from headrace.programs import Policy, Program, Programs
from headrace.reporting import Report

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_MAX_HEAD_SIZE = 512
_VECTOR_BYTES = 16
_BY_HEAD = (0, 2, 1, 3)

REPORT = Report()
"""Of all calls in the process."""


_Layout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...], int]
"""Dtype, shape, strides, and the address's remainder in a vector."""


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: object = None,
    output_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """softmax(scale * query key^T + attn_bias) value, differentiable, as xformers' `memory_efficient_attention`.

    Args:
        query: [batch, queries, heads, size], [batch, queries, size] or [batch, queries, groups, heads, size].
        key: The same, with keys in place of queries.
        value: Like the key; its size may differ.
        attn_bias: A tensor to add to the scores, [batch, heads, queries, keys] with heads as in the query, or
            xformers' `LowerTriangularMask()`.
        p: The probability of dropout.
        scale: By default 1 / sqrt(size).
        op: Ignored. In xformers it names a kernel.
        output_dtype: By default the query's.

    Dropout, a value of another size, float64 and the gradient of a bias are left to PyTorch.
    """
    causal = type(attn_bias).__name__ == "LowerTriangularMask"
    bias = None if causal else attn_bias
    _check(query, key, value, bias, p)
    shape = (*query.shape[:-1], value.shape[-1])
    if query.ndim != 4:
        query, key, value = (it.unsqueeze(2) if it.ndim == 3 else it.flatten(2, 3) for it in (query, key, value))
        bias = None if bias is None else bias.unsqueeze(1) if bias.ndim == 3 else bias.flatten(1, 2)
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else float(scale)
    REPORT.calls += 1
    if not _is_native(query, key, value, bias, p):
        REPORT.fallback_ops["scaled_dot_product_attention"] += 1
        by_head = (it.transpose(1, 2) for it in (query, key, value))
        attend: Any = torch.nn.functional.scaled_dot_product_attention
        # PyTorch's fused kernel keeps no statistics for a backward pass that only the bias asks for, and then fails.
        only_bias = bias is not None and bias.requires_grad and not any(it.requires_grad for it in (query, key, value))
        with sdpa_kernel(SDPBackend.MATH) if only_bias else contextlib.nullcontext():
            result: torch.Tensor = attend(*by_head, bias, p, causal, scale=scale).transpose(1, 2)
    elif torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad):
        result = HeadraceAttention.apply(query, key, value, bias, scale, causal)
    else:
        result = _run((query, key, value, bias), scale, causal)
    result = result if len(shape) == 4 else result.reshape(shape)
    return result if output_dtype is None else result.to(output_dtype)


def _check(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: object, p: float) -> None:
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) in (3, 4, 5) and len(q) == len(k) and k[:-1] == v[:-1] and q[0] == k[0] and q[2:] == k[2:]):
        raise ShapeError(
            f"attention got a query {list(q)}, a key {list(k)} and a value {list(v)}. Each must be [batch, tokens, "
            "heads, size], or all without heads or with groups before them; expand keys that heads share."
        )
    if not (query.dtype == key.dtype == value.dtype and query.device == key.device == value.device):
        found = ", ".join(f"{it.dtype} on {it.device}" for it in (query, key, value))
        raise UsageError(f"attention needs one dtype and one device for query, key and value, not {found}.")
    if not 0 <= p <= 1:
        raise UsageError(f"The probability of dropout must be from 0 to 1, not {p}.")
    if bias is None:
        return
    if not isinstance(bias, torch.Tensor) or type(bias).__module__.partition(".")[0] in ("xformers", "mslk"):
        raise UsageError(
            f"attention takes a tensor or a LowerTriangularMask as attn_bias, not a {type(bias).__name__}. Its "
            "`materialize` method gives a tensor."
        )
    scores = (q[0], *q[2:-1], q[1], k[1])
    if bias.shape != scores or bias.dtype != query.dtype or bias.device != query.device:
        raise ShapeError(
            f"attn_bias must be {query.dtype} {list(scores)} on {query.device}, not {bias.dtype} {list(bias.shape)} on "
            f"{bias.device}. Expanding it costs no memory."
        )


def _is_native(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: Any, p: float) -> bool:
    # Under capture, or another tool that follows PyTorch's functions, the tensors may have no memory.
    if torch.overrides.has_torch_function((query, key, value)) or torch.compiler.is_compiling():
        return False
    if p or query.dtype not in _FLOATS or not (query.numel() and key.numel()) or _programs(query.device) is None:
        return False
    if query.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    wants_bias_gradient = bias is not None and bias.requires_grad and torch.is_grad_enabled()
    return value.shape[-1] == query.shape[-1] <= _MAX_HEAD_SIZE and not wants_bias_gradient


@functools.cache
def _programs(device: torch.device) -> Programs | None:
    try:
        programs = Programs(device, Policy(), REPORT)
    except DeviceError:
        return None
    REPORT.backend, REPORT.hardware = device.type, programs.hardware
    return programs


@functools.lru_cache(maxsize=1024)
def _program(device: torch.device, layouts: tuple[_Layout | None, ...], scale: float, causal: bool) -> Program:
    """For query, key, value and bias; with the result and its gradient after them, the backward pass."""
    graph = _core.Graph()
    values = [
        _core.NO_VALUE if it is None else graph.input(engine_dtype(it[0]), it[1], it[2], it[3], False) for it in layouts
    ]
    if len(values) > 4:
        result = graph.attention_gradient(values, scale, causal)
    else:
        query, key, value = (graph.permute(it, _BY_HEAD) for it in values[:3])
        result = graph.permute(graph.attention(query, key, value, values[3], scale, causal), _BY_HEAD)
    shape, first, programs = graph.shape(result), layouts[0], _programs(device)
    assert first is not None
    assert programs is not None
    strides = _core.dense_strides(shape, range(len(shape)))
    return programs.get(graph.with_outputs([(result, strides)]), [(shape, strides, first[0])], reads_float16=False)


def _run(tensors: tuple[Any, ...], scale: float, causal: bool) -> torch.Tensor:
    layouts = tuple(
        [None if it is None else (it.dtype, it.shape, it.stride(), it.data_ptr() % _VECTOR_BYTES) for it in tensors]
    )
    program = _program(tensors[0].device, layouts, scale, causal)
    return program.run([it.data_ptr() for it in tensors if it is not None], (), 0)[0]


class HeadraceAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, bias: Any, scale: float, causal: bool) -> torch.Tensor:
        result = _run((query, key, value, bias), scale, causal)
        ctx.save_for_backward(query, key, value, bias, result)
        ctx.options = scale, causal
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            raise UsageError("headrace.attention has no double backward (create_graph=True).")
        saved = ctx.saved_tensors
        flat, start, results = _run((*saved, gradients[0].resolve_neg()), *ctx.options), 0, []
        for tensor in saved[:3]:
            _, tokens, heads, size = tensor.shape
            results.append(flat.as_strided(tensor.shape, (tokens * heads * size, heads * size, size, 1), start))
            start += tensor.numel()
        return *results, None, None, None

"""Rules for functions that are a few other functions, written as those. Sums of 16-bit floats are made in float32."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from headrace.capture.lazy import require
from headrace.capture.rules.table import (
    COMPUTE_FLOATS,
    SECOND_RULES,
    Rule,
    Trace,
    image_order,
    integer,
    integers,
    register,
)
from headrace.capture.templates import tensors_in

Decomposition = Callable[..., Any]


def as_rule(decomposition: Decomposition, follows_autocast: bool = False) -> Rule:
    """The function must write nothing before it is sure of its arguments."""

    def rule(trace: Trace, *args: Any, **kwargs: Any) -> Any:
        require(follows_autocast or not torch.is_autocast_enabled(trace.device.type))
        for tensor in tensors_in((args, kwargs)):
            trace.lazy(tensor)
        return trace.inline(decomposition, *args, **kwargs)

    return rule


def _decomposes(*names: str, follows_autocast: bool = False) -> Callable[[Decomposition], Decomposition]:
    def decorate(decomposition: Decomposition) -> Decomposition:
        register(as_rule(decomposition, follows_autocast), *names, table=SECOND_RULES)
        return decomposition

    return decorate


def _widened(*tensors: Tensor) -> list[Tensor]:
    require(all(isinstance(it, Tensor) and it.dtype in COMPUTE_FLOATS for it in tensors))
    return [it.float() for it in tensors]


def _require_no_gradient(x: Tensor) -> None:
    """Where the parts' gradient is not PyTorch's: at a root of zero, or among equal maxima."""
    require(not (x.requires_grad and torch.is_grad_enabled()))


def _promoted(*tensors: Tensor) -> torch.dtype:
    require(all(it.ndim > 0 for it in tensors))
    return functools.reduce(torch.promote_types, (it.dtype for it in tensors))


@_decomposes("outer", follows_autocast=True)
def _outer(input: Tensor, vec2: Tensor) -> Tensor:
    require(input.ndim == vec2.ndim == 1)
    return input[:, None] * vec2


@_decomposes("addcmul")
def _addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    x, a, b = _widened(input, tensor1, tensor2)
    return (x + (a if value == 1 else a * value) * b).to(_promoted(input, tensor1, tensor2))


@_decomposes("addcmul_")
def _addcmul_in_place(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result = _addcmul(input, *args, **kwargs)
    require(result.shape == input.shape)
    return input.copy_(result)


@_decomposes("lerp")
def _lerp(input: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    require(input.dtype == end.dtype == getattr(weight, "dtype", end.dtype))
    a, b = _widened(input, end)
    return (a + (b - a) * weight).to(input.dtype)


@_decomposes("F.mish")
def _mish(input: Tensor, inplace: bool = False) -> Tensor:
    (x,) = _widened(input)
    require(not inplace)
    growth = x.clamp(max=20).exp()
    square = growth * (growth + 2)
    return (x * (square / (square + 2))).to(input.dtype)


@_decomposes("linalg.vector_norm")
def _vector_norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Tensor:
    require(ord in (2, None, "fro"))
    _require_no_gradient(x)
    return _widened(x)[0].square().sum(dim, keepdim).sqrt().to(x.dtype)


@_decomposes("linalg.norm")
def _linalg_norm(A: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Tensor:
    require(type(dim) is int and ord in (None, 2))
    result: Tensor = _vector_norm(A, 2, dim, keepdim)
    return result


@_decomposes("norm")
def _norm(
    input: Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, out: None = None, dtype: None = None
) -> Tensor:
    require(out is None and dtype is None and (p == 2 or dim is None or type(dim) is int))
    result: Tensor = _vector_norm(input, p, dim, keepdim)
    return result


def _spread(
    root: bool, input: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Tensor:
    if root:
        _require_no_gradient(input)
    (x,) = _widened(input)
    total = (x - x.mean(dim, True)).square().sum(dim, keepdim)
    count = x.numel() // total.numel() - (unbiased if correction is None else correction)
    require(count > 0)
    return ((total / count).sqrt() if root else total / count).to(input.dtype)


_decomposes("var")(functools.partial(_spread, False))
_decomposes("std")(functools.partial(_spread, True))


@_decomposes("max", follows_autocast=True)
def _max_along(input: Tensor, dim: int, keepdim: bool = False) -> Any:
    _require_no_gradient(input)
    return torch.return_types.max((input.amax(integer(dim), keepdim), input.argmax(dim, keepdim)))


@_decomposes("min", follows_autocast=True)
def _min_along(input: Tensor, dim: int, keepdim: bool = False) -> Any:
    require(input.is_floating_point())
    _require_no_gradient(input)
    return torch.return_types.min((input.amin(integer(dim), keepdim), (-input).argmax(dim, keepdim)))


@_decomposes("torch.eye", follows_autocast=True)
def _eye(n: int, m: int | None = None, *, dtype: torch.dtype | None = None, device: Any) -> Tensor:
    rows, columns = (torch.arange(integer(count), device=device) for count in (n, n if m is None else m))
    return (rows[:, None] == columns).to(dtype or torch.get_default_dtype())


def _spaced(logarithmic: bool, start: float, end: float, steps: int, *, dtype: Any = None, device: Any) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    require(
        type(start) in (int, float) and type(end) in (int, float) and integer(steps) > 0 and dtype.is_floating_point
    )
    indices = torch.arange(steps, dtype=torch.float64, device=device)
    last = max(steps - 1, 1)
    values = torch.where(indices < last, indices * ((end - start) / last) + start, end)
    result: Tensor = (10**values if logarithmic else values).to(dtype)
    return result


_decomposes("torch.linspace", follows_autocast=True)(functools.partial(_spaced, False))
_decomposes("torch.logspace", follows_autocast=True)(functools.partial(_spaced, True))


@_decomposes("tile", follows_autocast=True)
def _tile(input: Tensor, *dims: Any) -> Tensor:
    counts = integers(dims)
    return input.repeat(*[1] * (input.ndim - len(counts)), *counts)


@_decomposes("torch.meshgrid", follows_autocast=True)
def _meshgrid(*tensors: Any, indexing: str) -> tuple[Tensor, ...]:
    lines = list(tensors[0] if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else tensors)
    require(
        indexing in ("ij", "xy") and len(lines) > 1 and all(it.ndim == 1 and it.dtype == lines[0].dtype for it in lines)
    )
    axes = [*range(len(lines))] if indexing == "ij" else [1, 0, *range(2, len(lines))]
    shape = [len(lines[axis]) for axis in axes]
    return tuple(
        line[(slice(None), *[None] * (len(lines) - 1 - axis))].expand(shape)
        for line, axis in zip(lines, axes, strict=True)
    )


@_decomposes("pixel_shuffle")
def _pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    require(input.ndim == 4 and input.is_contiguous())
    blocks: Tensor = input.unflatten(1, (-1, upscale_factor, upscale_factor))
    return blocks.permute(0, 1, 4, 2, 5, 3).clone(memory_format=torch.contiguous_format).flatten(4).flatten(2, 3)


@_decomposes("pixel_unshuffle")
def _pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    require(input.ndim == 4 and input.is_contiguous())
    blocks: Tensor = input.unflatten(3, (-1, downscale_factor)).unflatten(2, (-1, downscale_factor))
    return blocks.permute(0, 1, 3, 5, 2, 4).clone(memory_format=torch.contiguous_format).flatten(1, 3)


@_decomposes("torch.cudnn_convolution")
def _cudnn_convolution(
    input: Tensor, weight: Tensor, padding: Any, stride: Any, dilation: Any, groups: int, **_flags: bool
) -> Tensor:
    """Of its flags, only the one for TF32 could change the result, and only in float32."""
    require(input.is_cuda and input.dtype != torch.float32 and input.ndim in (4, 5))
    return (torch.conv2d if input.ndim == 4 else torch.conv3d)(input, weight, None, stride, padding, dilation, groups)


def _pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    amounts = integers(pad)
    if mode == "constant":
        require(value)
        is_inside = torch.nn.functional.pad(torch.ones_like(input, dtype=torch.bool), amounts)
        return torch.nn.functional.pad(input, amounts).masked_fill(~is_inside, value or 0)
    require(mode in ("replicate", "circular") and value is None and len(amounts) % 2 == 0 and min(amounts) >= 0)
    require(input.ndim - len(amounts) // 2 in (1, 2) and len(amounts) <= 6)
    input = input.clone(memory_format=torch.contiguous_format)
    for axis, before, after in zip(range(-1, -4, -1), amounts[::2], amounts[1::2], strict=False):
        x = input.movedim(axis, 0)
        if mode == "replicate":
            ends = (
                x[:1].expand(before, *x.shape[1:]) if before else None,
                x[-1:].expand(after, *x.shape[1:]) if after else None,
            )
        else:
            require(max(before, after) <= len(x))
            ends = x[-before:] if before else None, x[:after] if after else None
        input = torch.cat([part.movedim(0, axis) for part in (ends[0], x, ends[1]) if part is not None], axis)
    return input


def _pad_rule(trace: Trace, input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    x, padded = trace.lazy(input), trace.lazy(as_rule(_pad)(trace, input, pad, mode, value))
    replicates_image = mode == "replicate" and trace.device.type == "cpu" and len(pad) == 2 * (x.rank - 2)
    return trace.computed(padded.value, image_order(x) if mode == "constant" or replicates_image else None)


register(_pad_rule, "F.pad", table=SECOND_RULES)


def _labels(term: str, rank: int) -> list[str]:
    """One for each axis. Those under an ellipsis are numbered from the right."""
    before, dots, after = term.partition("...")
    hidden = rank - len(before + after)
    require((before + after or "a").isalpha() and (hidden >= 0 if dots else hidden == 0))
    labels = [*before, *map(str, reversed(range(hidden))), *after]
    require(len(set(labels)) == rank)
    return labels


@_decomposes("torch.einsum", follows_autocast=True)
def _einsum(equation: str, *operands: Any) -> Tensor:
    """Of two tensors, with the result's labels given, and no label that only one of the three has."""
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    require(isinstance(equation, str) and len(operands) in (1, 2))
    terms, arrow, result_term = equation.replace(" ", "").partition("->")
    require(arrow and terms.count(",") == len(operands) - 1)
    labels = [_labels(term, it.ndim) for term, it in zip(terms.split(","), operands, strict=True)]
    hidden = {label for each in labels for label in each if label.isdigit()}
    kept = _labels(result_term, len(result_term.replace("...", "")) + len(hidden))
    if len(operands) == 1:
        require(sorted(kept) == sorted(labels[0]))
        permuted: Tensor = operands[0].permute([labels[0].index(label) for label in kept])
        return permuted
    require(set(labels[0]) ^ set(labels[1]) <= set(kept) <= {*labels[0], *labels[1]})
    shared = [label for label in labels[0] if label in labels[1]]
    batch, summed = ([label for label in shared if (label in kept) == stays] for stays in (True, False))
    rows, columns = ([label for label in each if label not in shared] for each in labels)
    sizes = [dict(zip(each, it.shape, strict=True)) for each, it in zip(labels, operands, strict=True)]
    require(all(sizes[0][label] == sizes[1][label] for label in shared))
    size_of = sizes[0] | sizes[1]

    def as_matrices(which: int, *groups: list[str]) -> Tensor:
        x: Tensor = operands[which].permute([labels[which].index(label) for group in groups for label in group])
        return x.reshape([math.prod(size_of[label] for label in group) for group in groups])

    a, b = as_matrices(0, batch, rows, summed), as_matrices(1, batch, summed, columns)
    require(a.shape[-1] > 1 or not torch.is_autocast_enabled(a.device.type))
    order = [*batch, *rows, *columns]
    product = (a @ b if a.shape[-1] > 1 else a * b).reshape([size_of[label] for label in order])
    return product.permute([order.index(label) for label in kept])

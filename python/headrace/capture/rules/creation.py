"""Rules for new tensors, copies and casts."""

import functools
import math
from typing import Any

import torch

from headrace import devices
from headrace._core import Opcode
from headrace.capture import fingerprint
from headrace.capture.lazy import FLOAT8, Cast, Fill, Lazy, UnsupportedError, engine_dtype, require
from headrace.capture.rules.table import CHANNELS_LAST, Trace, integer, integers, lowers, register
from headrace.capture.strides import Dims

# Each number of a longer list would cost a kernel.
_MAX_LISTED_NUMBERS = 16
_EXACTLY_WIDENED = {
    torch.float32: (*FLOAT8, torch.float16, torch.bfloat16),
    torch.float16: FLOAT8,
    torch.bfloat16: FLOAT8,
}


def _require_here(trace: Trace, device: Any = None, layout: Any = None, **flags: Any) -> None:
    """The options of a factory function ask for an ordinary tensor on the engine's device."""
    device = fingerprint.default_device() if device is None else torch.device(device)
    require(device.type == trace.device.type and devices.indexed(device) == trace.device)
    require(layout in (None, torch.strided))
    require(flags.keys() <= {"requires_grad", "pin_memory"} and not any(flags.values()))


def _order_for(x: Lazy, memory_format: torch.memory_format | None) -> Dims:
    if memory_format in (None, torch.preserve_format):
        return x.order()
    if memory_format == torch.channels_last and x.rank == 4:
        return CHANNELS_LAST
    require(memory_format == torch.contiguous_format)
    return tuple(range(x.rank))


def dtype_of_number(number: object) -> torch.dtype:
    if isinstance(number, float):
        return torch.get_default_dtype()
    require(isinstance(number, int))
    return torch.bool if isinstance(number, bool) else torch.int64


def fill_value(trace: Trace, number: Any, dtype: torch.dtype) -> int:
    """A number that is stored in a tensor, which PyTorch refuses if it does not fit."""
    if dtype != torch.bool and isinstance(number, int | float) and math.isfinite(number):
        require(abs(number) <= (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max)
    return trace.number(number, dtype)


@lowers("contiguous")
def contiguous(trace: Trace, input: Any, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
    x = trace.lazy(input)
    order = _order_for(x, memory_format)
    return input if x.is_dense_in(order) else trace.computed(x.value, order)


@lowers("clone")
def clone(trace: Trace, input: Any, *, memory_format: torch.memory_format | None = None) -> Lazy:
    x = trace.lazy(input)
    # Cloning a view is how a model keeps a part of a tensor, such as its last frames, and lets the rest go.
    return trace.computed(x.value if x.root is None else trace.graph.copy(x.value), _order_for(x, memory_format))


@lowers("Tensor.to")
def to(trace: Trace, input: Any, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
    x = trace.lazy(input)
    if len(args) == 1 and args[0] is x.dtype and not (copy or kwargs):  # As after each LoRA.
        return input
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    try:
        device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    except RuntimeError:
        raise UnsupportedError from None
    _require_here(trace, trace.device if device is None else device)
    order = _order_for(x, memory_format)
    is_in_format = memory_format in (None, torch.preserve_format) or (order == CHANNELS_LAST) == x.looks_channels_last()
    if dtype in (None, x.dtype) and not copy and is_in_format:
        return input
    if isinstance(x.note, Cast) and not x.note.undone and dtype == x.note.source.dtype:
        result = trace.computed(x.note.source.value, order)
        result.note = Cast(x.note.source, undone=True)
        return result
    result = trace.computed(x.value_as(dtype or x.dtype), order)
    if x.real is not None and x.dtype in _EXACTLY_WIDENED.get(dtype, ()):
        result.note = Cast(x)
    return result


@lowers("type_as")
def type_as(trace: Trace, input: Any, other: torch.Tensor) -> Any:
    require(isinstance(other, torch.Tensor))
    return to(trace, input, other)


@lowers("Tensor.type")
def type_(trace: Trace, input: Any, dtype: torch.dtype) -> Any:
    require(isinstance(dtype, torch.dtype))
    return to(trace, input, dtype)


for _name, _target in {
    "float": torch.float32,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "double": torch.float64,
    "long": torch.int64,
    "int": torch.int32,
    "byte": torch.uint8,
    "char": torch.int8,
    "bool": torch.bool,
}.items():
    register(functools.partial(to, dtype=_target), f"Tensor.{_name}")
register(functools.partial(to, device="cpu"), "Tensor.cpu")


@lowers("torch.full")
def full(trace: Trace, size: Any, fill_value: Any, *, dtype: torch.dtype | None = None, **options: Any) -> Lazy:
    _require_here(trace, **options)
    result = trace.computed(_filled(trace, integers(size), fill_value, dtype or dtype_of_number(fill_value)))
    result.note = Fill(fill_value)
    return result


def _filled(trace: Trace, shape: Dims, number: Any, dtype: torch.dtype) -> int:
    return trace.graph.broadcast(fill_value(trace, number, dtype), shape)


@lowers("torch.full_like")
def full_like(
    trace: Trace, input: Any, fill_value: Any, *, dtype: Any = None, memory_format: Any = None, **options: Any
) -> Lazy:
    x = trace.lazy(input)
    _require_here(trace, **{**options, "device": options.get("device") or trace.device})
    return trace.computed(_filled(trace, x.shape, fill_value, dtype or x.dtype), _order_for(x, memory_format))


@lowers("new_full")
def new_full(trace: Trace, input: Any, size: Any, fill_value: Any, *, dtype: Any = None, **options: Any) -> Lazy:
    options["device"] = options.get("device") or input.device
    return full(trace, size, fill_value, dtype=dtype or input.dtype, **options)


def _register_fills(name: str, number: int) -> None:
    def plain(trace: Trace, *sizes: Any, size: Any = None, dtype: Any = None, **options: Any) -> Lazy:
        return full(trace, sizes or (size,), number, dtype=dtype or torch.get_default_dtype(), **options)

    def new(trace: Trace, input: Any, *sizes: Any, size: Any = None, **options: Any) -> Lazy:
        return new_full(trace, input, sizes or (size,), number, **options)

    register(plain, f"torch.{name}")
    register(new, f"new_{name}")
    register(functools.partial(full_like, fill_value=number), f"torch.{name}_like")


_register_fills("zeros", 0)
_register_fills("ones", 1)
_register_fills("empty", 0)


@lowers("torch.arange")
def arange(
    trace: Trace, start: Any = 0, end: Any = None, step: Any = 1, *, dtype: torch.dtype | None = None, **options: Any
) -> Lazy:
    _require_here(trace, **options)
    if end is None:
        start, end = 0, start
    require(all(type(bound) in (int, float) and math.isfinite(bound) for bound in (start, end, step)) and step != 0)
    whole = all(isinstance(bound, int) for bound in (start, end, step))
    dtype = dtype or (torch.int64 if whole else torch.get_default_dtype())
    # PyTorch steps in float64, which only whole numbers match in float32 or int64.
    require(start == int(start) and step == int(step) and (whole or dtype.is_floating_point) and dtype != torch.bool)
    graph, int64 = trace.graph, engine_dtype(torch.int64)
    value = graph.iota(len(range(start, end, step)) if whole else math.ceil((end - start) / step))
    if step != 1:
        value = graph.apply(Opcode.MUL, [value, trace.number(step, torch.int64)], int64)
    if start != 0:
        value = graph.apply(Opcode.ADD, [value, trace.number(start, torch.int64)], int64)
    return trace.computed(graph.cast(value, engine_dtype(dtype)))


@lowers("torch.tensor", "torch.as_tensor")
def tensor(trace: Trace, data: Any, dtype: torch.dtype | None = None, **options: Any) -> Lazy:
    """A few Python numbers, such as a time step."""
    _require_here(trace, **options)
    numbers = data if isinstance(data, list | tuple) else [data]
    require(0 < len(numbers) <= _MAX_LISTED_NUMBERS and all(type(it) in (int, float, bool) for it in numbers))
    dtype = dtype or functools.reduce(torch.promote_types, map(dtype_of_number, numbers))
    graph = trace.graph
    value = graph.concat([graph.reshape(fill_value(trace, number, dtype), (1,)) for number in numbers], 0)
    return trace.computed(value if numbers is data else graph.reshape(value, ()))


def assign(trace: Trace, target: Lazy, source: Any) -> None:
    """Writes a tensor or a number over the whole target."""
    if isinstance(source, torch.Tensor):
        value = trace.lazy(source).value_as(target.dtype)
    else:
        value = fill_value(trace, source, target.dtype)
    root = target.root or target
    note = root.note
    trace.require_gradient_rules()
    target.write(trace.graph.broadcast(value, target.shape))
    if isinstance(note, Fill) and not note.box and not isinstance(source, torch.Tensor) and (box := _box(target, root)):
        root.note = Fill(note.number, box, source)


def _box(view: Lazy, root: Lazy) -> tuple[range, ...]:
    """The indices that a view covers on each axis of a row-major root, if it is a box there."""
    if view.strides != root.strides:
        return ()
    starts = [view.offset // stride % size for stride, size in zip(root.strides, root.shape, strict=True)]
    box = tuple(range(start, start + size) for start, size in zip(starts, view.shape, strict=True))
    return box if all(span.stop <= size for span, size in zip(box, root.shape, strict=True)) else ()


@lowers("Tensor.copy_")
def copy_(trace: Trace, input: Any, src: Any, non_blocking: bool = False) -> Any:
    assign(trace, trace.lazy(input), src)
    return input


@lowers("Tensor.fill_")
def fill_(trace: Trace, input: Any, value: Any) -> Any:
    require(not isinstance(value, torch.Tensor) or value.ndim == 0)
    return copy_(trace, input, value)


register(functools.partial(fill_, value=0), "Tensor.zero_")


def _triangle(trace: Trace, input: Any, diagonal: int = 0, *, upper: bool) -> Lazy:
    x, graph, int64 = trace.lazy(input), trace.graph, engine_dtype(torch.int64)
    require(x.rank >= 2 and x.dtype != torch.float64)
    rows = graph.reshape(graph.iota(x.shape[-2]), (x.shape[-2], 1))
    edge = graph.apply(Opcode.ADD, [rows, trace.number(integer(diagonal), torch.int64)], int64)
    columns = graph.iota(x.shape[-1])
    kept = graph.apply(Opcode.LESS_EQUAL, [edge, columns] if upper else [columns, edge], engine_dtype(torch.bool))
    dtype = engine_dtype(x.dtype)
    return trace.computed(graph.apply(Opcode.SELECT, [kept, x.value, graph.constant(0, dtype, ())], dtype))


register(functools.partial(_triangle, upper=True), "triu")
register(functools.partial(_triangle, upper=False), "tril")

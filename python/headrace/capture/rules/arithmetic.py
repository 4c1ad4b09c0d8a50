"""Rules for elementwise functions, with PyTorch's promotion of types."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from headrace._core import DType, Opcode
from headrace.capture.lazy import FLOAT8, Lazy, engine_dtype, require
from headrace.capture.rules.creation import dtype_of_number, fill_value
from headrace.capture.rules.table import COMPUTE_FLOATS, RULES, Rule, Trace, autocast, register, widening_dtype
from headrace.capture.strides import elementwise_order

Operand = Lazy | int | float
"""Rules here also take a Lazy in place of a tensor, so that they can build on each other."""


def _operand(trace: Trace, value: Any) -> Operand:
    return value if isinstance(value, Lazy | int | float) else trace.lazy(value)


def _tensor(trace: Trace, value: Any) -> Lazy:
    return value if isinstance(value, Lazy) else trace.lazy(value)


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _common_dtype(operands: Sequence[Operand]) -> torch.dtype:
    """Tensors with axes decide; rank-0 tensors, and then numbers, count only if they are of a higher kind."""
    first, last = operands[0], operands[-1]
    is_alike = type(last) is float or (isinstance(last, Lazy) and last.dtype is getattr(first, "dtype", None))
    if is_alike and len(operands) <= 2 and isinstance(first, Lazy) and first.dtype in COMPUTE_FLOATS:
        return first.dtype
    tiers: tuple[list[torch.dtype], ...] = ([], [], [])
    for operand in operands:
        if isinstance(operand, Lazy):
            require(operand.dtype not in FLOAT8)
            tiers[0 if operand.shape else 1].append(operand.dtype)
        else:
            tiers[2].append(dtype_of_number(operand))
    dtype = max((functools.reduce(torch.promote_types, tier) for tier in tiers if tier), key=_kind)
    if dtype in (torch.uint8, torch.int8):
        limits = torch.iinfo(dtype)
        require(all(isinstance(it, Lazy) or limits.min <= it <= limits.max for it in operands))
    return dtype


def _value_in(trace: Trace, operand: Operand, dtype: torch.dtype, exact: bool) -> int:
    """Unless `exact`, a scalar keeps float32's precision beside a 16-bit tensor, as in PyTorch's arithmetic."""
    if not exact and dtype in COMPUTE_FLOATS and not (isinstance(operand, Lazy) and operand.shape):
        if isinstance(operand, Lazy) and operand.dtype == dtype:
            return operand.value
        dtype = torch.float32
    return operand.value_as(dtype) if isinstance(operand, Lazy) else trace.number(operand, dtype)


def _like(trace: Trace, value: int, operands: Sequence[Operand]) -> Lazy:
    """The result, laid out as PyTorch would."""
    layouts = tuple([(it.shape, it.strides) if isinstance(it, Lazy) else ((), ()) for it in operands])
    return trace.computed(value, elementwise_order(trace.graph.shape(value), layouts))


def apply(
    trace: Trace, opcode: Opcode, *arguments: Any, floats: bool = False, exact: bool = False, truth: bool = False
) -> Lazy:
    """One instruction. With `floats`, integers are promoted to the default dtype; with `truth` the result is bool."""
    operands = [_operand(trace, argument) for argument in arguments]
    require(any(isinstance(operand, Lazy) for operand in operands))
    dtype = _common_dtype(operands)
    if floats and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    require(truth or dtype != torch.bool)
    values = [_value_in(trace, operand, dtype, exact or truth) for operand in operands]
    return _like(trace, trace.graph.apply(opcode, values, DType.BOOL if truth else engine_dtype(dtype)), operands)


def _in_place(rule: Rule) -> Rule:
    def write(trace: Trace, input: Any, *args: Any, **kwargs: Any) -> Any:
        target = trace.lazy(input)
        result: Lazy = rule(trace, input, *args, **kwargs)
        require(_kind(result.dtype) <= _kind(target.dtype))
        value = result.value_as(target.dtype)
        trace.require_gradient_rules()
        target.write(value)
        return input

    return write


def elementwise(*names: str, operator: str = "", table: dict[object, Rule] = RULES) -> Callable[[Rule], Rule]:
    """Registers a function with its `name_` and `inplace=True` forms, and the three forms of its Python operator."""

    def decorate(rule: Rule) -> Rule:
        write = _in_place(rule)

        def either(trace: Trace, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
            return (write if inplace else rule)(trace, *args, **kwargs)

        register(either, *names, table=table)
        register(write, *(f"{name}_" for name in names), table=table)
        if operator:
            register(rule, f"Tensor.__{operator}__", table=table)
            register(write, f"Tensor.__i{operator}__", table=table)
            register(lambda trace, input, other: rule(trace, other, input), f"Tensor.__r{operator}__", table=table)
        return rule

    return decorate


def _add_or_subtract(opcode: Opcode, trace: Trace, input: Any, other: Any, *, alpha: float = 1) -> Lazy:
    operands = [_operand(trace, input), _operand(trace, other)]
    require(opcode is Opcode.ADD or all(getattr(it, "dtype", type(it)) not in (bool, torch.bool) for it in operands))
    if alpha != 1:
        dtype = _common_dtype(operands)
        require(
            isinstance(operands[1], Lazy)
            and operands[1].dtype == dtype
            and (dtype.is_floating_point or type(alpha) is int)
        )
        operands[1] = apply(trace, Opcode.MUL, operands[1], alpha)
    return apply(trace, opcode, *operands)


add = elementwise("add", operator="add")(functools.partial(_add_or_subtract, Opcode.ADD))
subtract = elementwise("sub", "subtract", operator="sub")(functools.partial(_add_or_subtract, Opcode.SUB))


@elementwise("mul", "multiply", operator="mul")
def multiply(trace: Trace, input: Any, other: Any) -> Lazy:
    return apply(trace, Opcode.MUL, input, other)


@elementwise("div", "divide", "true_divide", operator="truediv")
def divide(trace: Trace, input: Any, other: Any, *, rounding_mode: None = None) -> Lazy:
    require(rounding_mode is None)
    if not isinstance(other, int | float) or other == 0:
        return apply(trace, Opcode.DIV, input, other, floats=True)
    x = _tensor(trace, input)
    # diffusers divides the result of most blocks by a factor of 1, which would stand in the way of fusion.
    if other == 1 and x.dtype in COMPUTE_FLOATS:
        return trace.computed(x.value, x.order())
    # PyTorch multiplies by the reciprocal on CUDA. The last bit matters where a quotient is truncated to an index.
    if trace.device.type == "cuda":
        dtype = torch.promote_types(_common_dtype([x]), torch.float32)
        return apply(trace, Opcode.MUL, x, float(1 / torch.tensor(other, dtype=dtype, device="cpu")), floats=True)
    return apply(trace, Opcode.DIV, x, other, floats=True)


@elementwise("pow", operator="pow")
def power(trace: Trace, input: Any, exponent: Any) -> Lazy:
    dtype = widening_dtype(trace, "pow.Tensor_Scalar")
    base, exponent = (
        autocast(trace, it, dtype) if isinstance(it, Lazy) else it
        for it in (_operand(trace, input), _operand(trace, exponent))
    )
    require(_common_dtype([base, exponent]).is_floating_point)
    if exponent == 2:
        return apply(trace, Opcode.MUL, base, base, floats=True)
    if exponent in (0.5, -0.5):
        return apply(trace, Opcode.SQRT if exponent == 0.5 else Opcode.RSQRT, base, floats=True)
    return apply(trace, Opcode.POW, base, exponent)


elementwise("square")(functools.partial(power, exponent=2))


@elementwise("reciprocal")
def reciprocal(trace: Trace, input: Any) -> Lazy:
    return apply(
        trace, Opcode.DIV, 1, autocast(trace, trace.lazy(input), widening_dtype(trace, "reciprocal")), floats=True
    )


register(lambda trace, input, other: multiply(trace, reciprocal(trace, input), other), "Tensor.__rtruediv__")


def _unary(opcode: Opcode, aten_name: str, integers: str, trace: Trace, input: Any) -> Lazy:
    x = autocast(trace, trace.lazy(input), widening_dtype(trace, aten_name))
    require(integers != "refused" or x.dtype.is_floating_point)
    return apply(trace, opcode, x, floats=integers == "promoted")


for _integers, _names in {
    "kept": ("neg", "abs", "relu"),
    "promoted": ("exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid", "atan"),
    "refused": ("silu", "floor", "ceil", "round"),
}.items():
    for _name in _names:
        elementwise(_name)(functools.partial(_unary, Opcode[_name.upper()], _name, _integers))


@elementwise("gelu")
def gelu(trace: Trace, input: Any, approximate: str = "none") -> Lazy:
    require(approximate in ("none", "tanh"))
    return _unary(Opcode.GELU if approximate == "none" else Opcode.GELU_TANH, "gelu", "refused", trace, input)


@elementwise("leaky_relu")
def leaky_relu(trace: Trace, input: Any, negative_slope: float = 0.01) -> Lazy:
    x = trace.lazy(input)
    require(x.dtype in COMPUTE_FLOATS and isinstance(negative_slope, int | float))
    # A constant, unlike other numbers, so that a convolution can take it in.
    return apply(trace, Opcode.LEAKY_RELU, x, trace.computed(trace.graph.constant(negative_slope, DType.FLOAT32, ())))


@functools.cache
def _gradient_passes_at_a_bound() -> bool:
    """That differs between PyTorch's releases."""
    with torch._C.DisableTorchFunction():
        x = torch.zeros(1, device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(min=0), x)[0])


@elementwise("clamp", "clip")
def clamp(trace: Trace, input: Any, min: Any = None, max: Any = None) -> Lazy:
    require(min is not None or max is not None)
    x = trace.lazy(input)
    for opcode, bound in ((Opcode.MAX, min), (Opcode.MIN, max)):
        if bound is None:
            continue
        clamped = apply(trace, opcode, x, bound)
        if trace.needs_gradient(clamped):
            # At the bound itself all of the gradient passes or none, where a maximum would share it.
            require(isinstance(bound, int | float))
            if _gradient_passes_at_a_bound():
                clamped = where(
                    trace, _compare(Opcode.LESS, opcode is Opcode.MIN, trace, x, bound), clamped.detach(), x
                )
            else:
                clamped = where(
                    trace, _compare(Opcode.LESS, opcode is Opcode.MAX, trace, x, bound), x, clamped.detach()
                )
        x = clamped
    return x


elementwise("clamp_min")(lambda trace, input, min: clamp(trace, input, min=min))
elementwise("clamp_max")(lambda trace, input, max: clamp(trace, input, max=max))


@elementwise("hardtanh")
def hardtanh(trace: Trace, input: Any, min_val: float = -1.0, max_val: float = 1.0) -> Lazy:
    require(trace.lazy(input).dtype.is_floating_point and min_val <= max_val)
    return _saturate(trace, input, min_val, max_val)


def _saturate(trace: Trace, input: Any, low: float, high: float) -> Lazy:
    require(not trace.needs_gradient(input))  # Unlike a clamp's, it is zero at the bounds.
    clamped: Lazy = clamp(trace, input, low, high)
    return clamped


elementwise("relu6")(functools.partial(_saturate, low=0, high=6))


def extreme(opcode: Opcode, trace: Trace, input: Any, other: Any) -> Lazy:
    return apply(trace, opcode, trace.lazy(input), trace.lazy(other), exact=True)


register(functools.partial(extreme, Opcode.MAX), "maximum")
register(functools.partial(extreme, Opcode.MIN), "minimum")


def _compare(opcode: Opcode, swapped: bool, trace: Trace, input: Any, other: Any) -> Lazy:
    return apply(trace, opcode, *((other, input) if swapped else (input, other)), truth=True)


for _name, _opcode, _swapped in (
    ("eq", Opcode.EQUAL, False),
    ("ne", Opcode.NOT_EQUAL, False),
    ("lt", Opcode.LESS, False),
    ("le", Opcode.LESS_EQUAL, False),
    ("gt", Opcode.LESS, True),
    ("ge", Opcode.LESS_EQUAL, True),
):
    register(functools.partial(_compare, _opcode, _swapped), _name, f"Tensor.__{_name}__")


def _equality(opcode: Opcode, trace: Trace, input: Any, other: Any) -> Lazy | bool:
    """Models keep markers such as strings among their cached tensors. Python answers that without any value."""
    if other is None or type(other) is str:
        return opcode is Opcode.NOT_EQUAL
    return _compare(opcode, False, trace, input, other)


register(functools.partial(_equality, Opcode.EQUAL), "Tensor.__eq__")
register(functools.partial(_equality, Opcode.NOT_EQUAL), "Tensor.__ne__")


def _logic(opcode: Opcode, trace: Trace, *arguments: Any) -> Lazy:
    operands = [_operand(trace, argument) for argument in arguments]
    require(operands and _common_dtype(operands) == torch.bool)
    return apply(trace, opcode, *operands, truth=True)


elementwise("logical_and", "bitwise_and", operator="and")(functools.partial(_logic, Opcode.AND))
elementwise("logical_or", "bitwise_or", operator="or")(functools.partial(_logic, Opcode.OR))
elementwise("logical_not", "bitwise_not", operator="invert")(functools.partial(_logic, Opcode.NOT))


def _magnitude_test(opcode: Opcode, trace: Trace, input: Any) -> Lazy:
    return apply(trace, opcode, apply(trace, Opcode.ABS, trace.lazy(input)), math.inf, truth=True)


register(functools.partial(_magnitude_test, Opcode.EQUAL), "isinf")
register(functools.partial(_magnitude_test, Opcode.LESS), "isfinite")
register(lambda trace, input: apply(trace, Opcode.NOT_EQUAL, input, input, truth=True), "isnan")


def where(trace: Trace, condition: Any, input: Any, other: Any) -> Lazy:
    mask, operands = _tensor(trace, condition), [_operand(trace, input), _operand(trace, other)]
    require(mask.dtype == torch.bool)
    dtype = _common_dtype(operands)
    values = [it.value_as(dtype) if isinstance(it, Lazy) else fill_value(trace, it, dtype) for it in operands]
    return _like(trace, trace.graph.apply(Opcode.SELECT, [mask.value, *values], engine_dtype(dtype)), [mask, *operands])


register(where, "torch.where")
register(lambda trace, input, condition, other: where(trace, condition, input, other), "Tensor.where")


@elementwise("masked_fill")
def masked_fill(trace: Trace, input: Any, mask: Any, value: Any) -> Lazy:
    x, filler = trace.lazy(input), _operand(trace, value)
    require(not isinstance(filler, Lazy) or filler.rank == 0)
    number = filler.value_as(x.dtype) if isinstance(filler, Lazy) else fill_value(trace, filler, x.dtype)
    return trace.computed(where(trace, mask, trace.computed(number), x).value)

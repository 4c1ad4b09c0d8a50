"""Rules for the functions that unpack quantised weights: those on bits, and views of bytes as another dtype."""

import functools
from typing import Any

import torch

from headrace._core import Opcode
from headrace.capture.lazy import Lazy, Recipe, require
from headrace.capture.rules import arithmetic
from headrace.capture.rules.table import SECOND_RULES, Trace, register


def _on_bits(opcode: Opcode, trace: Trace, input: Any, other: Any) -> Lazy:
    return arithmetic.apply(trace, opcode, input, other)


for _name, _operator, _opcode in (
    ("bitwise_and", "and", Opcode.BIT_AND),
    ("bitwise_or", "or", Opcode.BIT_OR),
    ("bitwise_xor", "xor", Opcode.BIT_XOR),
    ("bitwise_left_shift", "lshift", Opcode.SHIFT_LEFT),
    ("bitwise_right_shift", "rshift", Opcode.SHIFT_RIGHT),
):
    # The first rules for two of them take truth values.
    arithmetic.elementwise(_name, operator=_operator, table=SECOND_RULES)(functools.partial(_on_bits, _opcode))


def _view_as_dtype(trace: Trace, input: Any, dtype: torch.dtype) -> Lazy:
    """The same memory is read again as another input, so this is only for tensors that have memory."""
    x = trace.lazy(input)
    require(isinstance(dtype, torch.dtype) and dtype != torch.bool and not trace.needs_gradient(x))
    if dtype == x.dtype:
        return x.permute(list(range(x.rank)))
    base, old, new = (x.root or x).real, x.dtype.itemsize, dtype.itemsize
    require(base is not None and x.rank > 0 and (old == new or x.strides[-1] == 1))
    assert base is not None
    shape, strides = x.shape, x.strides
    if old != new:
        require(all(count * old % new == 0 for count in (shape[-1], *strides[:-1], base.storage_offset() + x.offset)))
        shape, strides = (*shape[:-1], shape[-1] * old // new), (*(it * old // new for it in strides[:-1]), 1)
    value = trace.memory_of(base, x.offset * old, shape, strides, dtype)
    return Lazy(trace.graph, value, shape, strides, dtype, Recipe(torch.Tensor.view, (input, dtype)))


register(_view_as_dtype, "Tensor.view", table=SECOND_RULES)

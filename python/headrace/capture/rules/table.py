"""How rules are registered, and the argument handling that they share.

A rule takes the tracer and then the torch function's arguments. It returns a Lazy, a tuple of them, or one of its own
arguments. It declines a call by raising UnsupportedError, before it has written anything. Rules decline whatever
PyTorch would reject too, so that the user gets PyTorch's own error.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch

from headrace import _core
from headrace.capture import fingerprint, strides
from headrace.capture.lazy import Lazy, Note, require
from headrace.capture.strides import Dims

COMPUTE_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
CHANNELS_LAST = strides.channels_last(4)


class Trace(Protocol):
    """What rules need of the tracer."""

    graph: _core.Graph
    device: torch.device

    def lazy(self, tensor: object) -> Lazy: ...
    def needs_gradient(self, tensor: object) -> bool: ...
    def require_gradient_rules(self) -> None: ...
    def kept_by_dropout(self, x: Lazy, probability: float) -> Lazy: ...
    def optional(self, tensor: object, dtype: torch.dtype | None = None) -> int: ...
    def number(self, number: object, dtype: torch.dtype) -> int: ...
    def computed(self, value: int, order: Sequence[int] | None = None) -> Lazy: ...
    def inline(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...
    def note_on(self, tensor: object) -> Note: ...
    def frozen(self, tensor: torch.Tensor) -> torch.Tensor: ...
    def memory_of(
        self, base: torch.Tensor, offset_bytes: int, shape: Dims, strides: Dims, dtype: torch.dtype
    ) -> int: ...


Rule = Callable[..., Any]
RuleT = TypeVar("RuleT", bound=Rule)
RULES: dict[object, Rule] = {}
SECOND_RULES: dict[object, Rule] = {}
"""For the calls that a function's first rule declines, or that have none."""


def register(rule: Rule, *names: str, table: dict[object, Rule] = RULES) -> None:
    """Each name stands for the function of that name in `torch`, `torch.Tensor` and `torch.nn.functional`.

    "Tensor.name", "torch.name" and "F.name" pick one of the three, for names whose signatures differ. "fft.name" and
    "linalg.name" are in those modules.
    """
    homes = {"Tensor": torch.Tensor, "torch": torch, "F": torch.nn.functional}
    others = {"fft": torch.fft, "linalg": torch.linalg}
    for name in names:
        home, _, attribute = name.rpartition(".")
        for owner in [(homes | others)[home]] if home else homes.values():
            function = getattr(owner, attribute, None)
            if not callable(function) and hasattr(function, "__get__"):
                function = function.__get__  # type: ignore[union-attr]
            # A function that a host has already replaced is traced through, down to the ones that it calls.
            module = getattr(function, "__module__", None) or "torch"
            if callable(function) and module.partition(".")[0] == "torch" and not _is_foreign_wrapper(function):
                table[function] = rule


def _is_foreign_wrapper(function: object) -> bool:
    scope = getattr(function, "__globals__", {}).get("__name__", "torch")
    return bool(scope.partition(".")[0] != "torch")


def lowers(*names: str) -> Callable[[RuleT], RuleT]:
    def decorate(rule: RuleT) -> RuleT:
        register(rule, *names)
        return rule

    return decorate


def integer(value: Any) -> int:
    """An integer argument. A tensor in its place is a value to read, which is PyTorch's job."""
    require(not isinstance(value, torch.Tensor | bool))
    return operator.index(value)


def integers(values: Sequence[Any]) -> Dims:
    """Sizes or axes, given one by one or as one sequence."""
    if len(values) == 1 and isinstance(values[0], list | tuple):
        values = values[0]
    return tuple([value if type(value) is int else integer(value) for value in values])


def for_each_axis(value: Any, count: int) -> Dims:
    """An argument that is one integer for all axes, or one for each."""
    values = integers((value,))
    require(len(values) in (1, count))
    return values * count if len(values) == 1 else values


def pair(value: Any) -> Dims:
    return for_each_axis(value, 2)


def image_order(*images: Lazy) -> Dims | None:
    """Channels-last if any of these is, as PyTorch's image functions then keep to it."""
    return next((strides.channels_last(it.rank) for it in images if it.looks_channels_last()), None)


def product_dtype(trace: Trace) -> torch.dtype | None:
    """What autocast casts the operands of products, convolutions and attention to, if it is on."""
    return fingerprint.autocast_dtype(trace.device.type)


def autocast(trace: Trace, x: Lazy, dtype: torch.dtype | None) -> Lazy:
    if dtype is None or x.dtype == dtype or x.dtype not in COMPUTE_FLOATS:
        return x
    return trace.computed(x.value_as(dtype), x.order())


def widening_dtype(trace: Trace, aten_name: str) -> torch.dtype | None:
    """float32 if autocast is on and widens this operator. Its lists differ by device and by version of PyTorch."""
    if not torch.is_autocast_enabled(trace.device.type):
        return None
    key = "AutocastCUDA" if trace.device.type == "cuda" else "AutocastCPU"
    return torch.float32 if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{aten_name}", key) else None

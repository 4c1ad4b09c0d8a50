"""Assignments to a weight's `.data` during a call, put off until PyTorch has to see them.

Hosts keep weights in 8 bits by casting each layer before it runs, and back after. Put off, the two assignments cancel:
the first cast is part of the graph, and the call changes nothing, so it can be replayed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from headrace.capture.lazy import Cast, Lazy, require
from headrace.capture.placeholder import Placeholder, real_tensor

_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_GET_GRAD = torch.Tensor.grad.__get__  # type: ignore[union-attr]
_CAN_SET_DATA = torch._has_compatible_shallow_copy_type

FUNCTIONS = frozenset((_SET_DATA, _GET_GRAD, _CAN_SET_DATA))
"""What `Module.to` calls on each Parameter, besides the cast."""

_OF_THE_OBJECT = FUNCTIONS | {torch.Tensor.requires_grad.__get__, torch.Tensor.__hash__}  # type: ignore[attr-defined]


def _shows_unchanged(lazy: Lazy, tensor: torch.Tensor) -> bool:
    """It is a view of the whole tensor, or has come back from an exact cast of it."""
    if (lazy.shape, lazy.strides, lazy.offset, lazy.dtype) != (tensor.shape, tensor.stride(), 0, tensor.dtype):
        return False
    root = lazy.root or lazy
    return root.real is tensor or (isinstance(root.note, Cast) and root.note.undone and root.note.source.real is tensor)


class Rebindings:
    def __init__(self) -> None:
        self.pending: dict[int, tuple[torch.Tensor, Placeholder]] = {}
        self._converting: int | None = None

    def current(self, tensor: Any) -> Any:
        entry = self.pending.get(id(tensor))
        return tensor if entry is None else entry[1]

    def substitute(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        if func in _OF_THE_OBJECT:
            return args, kwargs
        return [*map(self.current, args)], {name: self.current(value) for name, value in kwargs.items()}

    def call(self, func: Callable[..., Any], tensor: Any, value: Any = None) -> Any:
        """One of FUNCTIONS, which it declines as a rule would."""
        require(type(tensor) is torch.nn.Parameter)
        if func == _GET_GRAD:
            # The fingerprint does not cover gradients, but a conversion only casts them along.
            require(self._converting == id(tensor) and tensor.grad is None)
            return None
        require(value is tensor or type(value) is Placeholder)
        require(value.device == tensor.device and value.shape == tensor.shape and tensor.layout == torch.strided)
        if func == _CAN_SET_DATA:
            self._converting = id(tensor)
            return True
        self._converting = None
        if value is tensor:
            return None
        require(value.dtype.is_floating_point or not tensor.requires_grad)
        if _shows_unchanged(value._lazy, tensor):
            self.pending.pop(id(tensor), None)
        else:
            self.pending[id(tensor)] = (tensor, value)
        return None

    def carry_out(self) -> None:
        while self.pending:
            tensor, value = self.pending.popitem()[1]
            tensor.data = real_tensor(value)

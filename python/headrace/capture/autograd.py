"""Shows capture the two parts of autograd that bypass its mode: custom Functions and checkpointed regions.

Both are wrapped only while a call with gradients on is being traced, and other threads pass straight through.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch.overrides import _get_current_function_mode_stack, handle_torch_function

# Function.apply ends by calling its base class's, so this also catches a `Mine.apply` that was bound long ago.
_FUNCTION_BASE: Any = torch.autograd.function._SingleLevelFunction
_CHECKPOINT_STEPS = "_checkpoint_without_reentrant_generator"

QUERIES = frozenset(getattr(torch.Tensor, name).__get__ for name in ("requires_grad", "grad_fn", "is_leaf"))
REQUIRES_GRAD = torch.Tensor.requires_grad.__get__  # type: ignore[attr-defined]
DIFFERENTIATE = frozenset((torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward))


def _tracer() -> Any:
    """Not while PyTorch runs a function on its behalf."""
    return next((mode for mode in _get_current_function_mode_stack() if hasattr(mode, "note_checkpoint")), None)


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    tracer = _tracer()
    if tracer is None or not any(map(tracer.needs_gradient, (*args, *kwargs.values()))):
        return super(_FUNCTION_BASE, cls).apply(*args, **kwargs)
    if cls is torch.utils.checkpoint.CheckpointFunction:
        tracer.note_checkpoint()
        return args[0](*args[2:])

    def custom_function(*args: Any, **kwargs: Any) -> Any:
        return cls.apply(*args, **kwargs)

    custom_function.__name__ = cls.__name__
    return handle_torch_function(custom_function, (), *args, **kwargs)


def _checkpoint_steps(original: Callable[..., Iterator[None]], /, *args: Any, **kwargs: Any) -> Iterator[None]:
    """PyTorch runs the function between the first two steps of this. The plan chooses what to compute again."""
    if (tracer := _tracer()) is None:
        return original(*args, **kwargs)
    tracer.note_checkpoint()
    return iter((None,))


class _Wrappers:
    def __init__(self) -> None:
        self._users = 0
        self._lock = threading.Lock()
        self._original_steps = getattr(torch.utils.checkpoint, _CHECKPOINT_STEPS)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        try:
            with self._lock:
                self._users += 1
                _FUNCTION_BASE.apply = classmethod(_apply)
                steps = functools.partial(_checkpoint_steps, self._original_steps)
                setattr(torch.utils.checkpoint, _CHECKPOINT_STEPS, steps)
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    del _FUNCTION_BASE.apply
                    setattr(torch.utils.checkpoint, _CHECKPOINT_STEPS, self._original_steps)


watching = _Wrappers().installed

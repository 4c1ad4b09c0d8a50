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

_FUNCTION: Any = torch.autograd.Function
_NATIVE_APPLY = vars(torch._C._FunctionBase)["apply"]
# Where Function.apply is Python, it ends by calling its base class's, and wrapping that also catches a `Mine.apply`
# that was bound long ago. Where it is native, such a call shows only by the context that it makes.
_APPLY_HOME = _FUNCTION.__base__ if isinstance(vars(_FUNCTION).get("apply"), classmethod) else _FUNCTION
_CONTEXT = torch.autograd.function.BackwardCFunction
_OLDER_STEPS = "_checkpoint_without_reentrant_generator"
_CHECKPOINT_STEPS = f"{_OLDER_STEPS}_impl" if hasattr(torch.utils.checkpoint, f"{_OLDER_STEPS}_impl") else _OLDER_STEPS

QUERIES = frozenset(getattr(torch.Tensor, name).__get__ for name in ("requires_grad", "grad_fn", "is_leaf"))
REQUIRES_GRAD = torch.Tensor.requires_grad.__get__  # type: ignore[attr-defined]
DIFFERENTIATE = frozenset((torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward))


class _ThreadState(threading.local):
    is_applying = False
    """Between our `apply` and the context that it makes."""
    contexts = 0


_thread = _ThreadState()


def _tracer() -> Any:
    """Not while PyTorch runs a function on its behalf."""
    return next((mode for mode in _get_current_function_mode_stack() if hasattr(mode, "note_checkpoint")), None)


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    tracer = _tracer()
    if tracer is None or not any(map(tracer.needs_gradient, (*args, *kwargs.values()))):
        try:
            _thread.is_applying = True
            return _NATIVE_APPLY.__get__(None, cls)(*args, **kwargs)
        finally:
            _thread.is_applying = False
    if cls is torch.utils.checkpoint.CheckpointFunction:
        tracer.note_checkpoint()
        return args[0](*args[2:])

    def custom_function(*args: Any, **kwargs: Any) -> Any:
        return cls.apply(*args, **kwargs)

    custom_function.__name__ = cls.__name__
    return handle_torch_function(custom_function, (), *args, **kwargs)


def _note_context(context: Any) -> None:
    is_seen, _thread.is_applying = _thread.is_applying, False
    _thread.contexts += 1
    if not is_seen and torch.is_grad_enabled() and (tracer := _tracer()):
        tracer.note_unseen_function(context._forward_cls.__name__)


def _checkpoint_steps(original: Callable[..., Iterator[None]], /, *args: Any, **kwargs: Any) -> Iterator[None]:
    """PyTorch runs the function between the first two steps of this. The plan chooses what to compute again."""
    if (tracer := _tracer()) is None:
        return original(*args, **kwargs)
    tracer.note_checkpoint()
    return (step for step in (None,))


class _Wrappers:
    def __init__(self) -> None:
        self._users = 0
        self._lock = threading.Lock()
        steps = functools.partial(_checkpoint_steps, getattr(torch.utils.checkpoint, _CHECKPOINT_STEPS))
        self._wrappers = {
            (_APPLY_HOME, "apply"): classmethod(_apply),
            (_CONTEXT, "__init__"): _note_context,
            (torch.utils.checkpoint, _CHECKPOINT_STEPS): steps,
        }
        self._originals = {(home, name): vars(home).get(name) for home, name in self._wrappers}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        try:
            with self._lock:
                self._users += 1
                for place, wrapper in self._wrappers.items():
                    setattr(*place, wrapper)
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    self._remove()

    def _remove(self) -> None:
        for (home, name), original in self._originals.items():
            if original is not None:
                setattr(home, name, original)
            elif name in vars(home):
                delattr(home, name)


watching = _Wrappers().installed


@functools.cache
def sees_custom_functions() -> bool:
    """The wrappers rest on PyTorch's private parts, and where they fail, gradients would be lost in silence."""

    class Probe(torch.autograd.Function):
        forward = staticmethod(lambda _context, x: x.clone())  # type: ignore[assignment]

    apply: Any = Probe.apply
    before = _thread.contexts
    with watching():
        apply(torch.ones(1, device="cpu"))
    return _thread.contexts > before

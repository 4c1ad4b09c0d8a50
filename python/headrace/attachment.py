"""Puts a Runner behind a model's methods, in such a way that the model still looks like itself."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from headrace import hosts
from headrace.runner import Runner

# copy, deepcopy and pickle all ask the instance for this, so the attachment both lives there and hides there.
_HOME = "__getstate__"
# How nn.DataParallel makes its shallow copies.
_REPLICATE = "_replicate_for_data_parallel"
# What `to`, `cpu` and their like call, on the model or on any module that holds it.
_CONVERT = "_apply"


class AcceleratedMethod:
    """Stands in a model's `__dict__` for one of its methods."""

    # A host's `functools.wraps` copies `__dict__` into the model, where the fingerprint would walk all the globals.
    __slots__ = ("__dict__", "__globals__", "__weakref__")
    _fingerprint_attributes = ("replaced",)

    def __init__(self, model: torch.nn.Module, name: str, attachment: "Attachment", replaced: Any) -> None:
        self.__self__ = model
        is_spent = isinstance(replaced, AcceleratedMethod) and replaced._attachment.runner is None
        self.replaced: Any = replaced.replaced if is_spent and replaced.__self__ is model else replaced
        """What was called in this place before, if not the class's method."""
        self._name = name
        self._attachment: Attachment = attachment
        functools.update_wrapper(self, self._plain(), updated=())
        # Hosts and tools look at these to learn a method's arguments.
        for attribute in ("__code__", "__defaults__", "__kwdefaults__", "__globals__", "__closure__"):
            if hasattr(self._plain(), attribute):
                setattr(self, attribute, getattr(self._plain(), attribute))
        if function := getattr(self._plain(), "__func__", None):
            self.__func__ = self._unbound(function)

    def _unbound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For hosts that wrap a method's function and bind it again, as accelerate does for mixed precision."""

        @functools.wraps(function)
        def unbound(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs) if model is self.__self__ else function(model, *args, **kwargs)

        return unbound

    def _plain(self) -> Callable[..., Any]:
        """Looked up on each call, since hosts patch classes after the model is accelerated."""
        model = self.__self__
        if self.replaced is not None:
            return self.replaced  # type: ignore[no-any-return]
        return inspect.getattr_static(type(model), self._name).__get__(model, type(model))  # type: ignore[no-any-return]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        runner = None if torch.compiler.is_compiling() else self._attachment.runner
        if runner is None:
            return self._plain()(*args, **kwargs)
        return runner.call(self._name, self._plain(), args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a host that kept this as the method it wraps: the copy's is the plain one."""
        if self.replaced is not None:
            return functools.partial, (self.replaced,)
        return functools.partial, (getattr(type(self.__self__), self._name), self.__self__)


class Attachment:
    _fingerprint_attributes = ()

    def __init__(self, model: torch.nn.Module, method_names: tuple[str, ...], runner: Runner) -> None:
        self.runner: Runner | None = runner
        self._model = model
        for name in method_names:
            table, key = hosts.innermost_home(model, name)
            table[key] = AcceleratedMethod(model, name, self, table.get(key))
        vars(model).update(self._helpers())

    def _helpers(self) -> dict[str, Any]:
        return {_HOME: self, _REPLICATE: self._replicate, _CONVERT: self._convert}

    def _without_us(self, state: dict[str, Any]) -> dict[str, Any]:
        plain, helpers = {}, self._helpers()
        for name, value in state.items():
            if isinstance(value, AcceleratedMethod) and value._attachment is self and value._name == name:
                if value.replaced is not None:
                    plain[name] = value.replaced
            elif not (name in helpers and value == helpers[name]):
                plain[name] = value
        return plain

    def __call__(self) -> object:
        """The model's state for a copy or a pickle, which is a plain model."""
        get_state = getattr(type(self._model), _HOME, vars)
        state = get_state(self._model)
        return self._without_us(state) if isinstance(state, dict) else state

    def __deepcopy__(self, memo: dict[int, Any]) -> "Attachment":
        """For classes that copy their `__dict__` themselves: the copy's has no runner."""
        twin = memo[id(self)] = object.__new__(Attachment)
        twin.runner, twin._model = None, copy.deepcopy(self._model, memo)
        return twin

    def _replicate(self) -> torch.nn.Module:
        replica: torch.nn.Module = getattr(type(self._model), _REPLICATE)(self._model)
        replica.__dict__ = self._without_us(vars(replica))
        return replica

    def _convert(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A model that leaves a device takes its working memory along."""
        convert = functools.partial(getattr(type(self._model), _CONVERT), self._model, fn, *args, **kwargs)
        try:
            return convert()
        except KeyboardInterrupt:
            # Offload hooks look only at the first weight, so they would never finish the move. PyTorch's own
            # conversions can safely be made twice.
            if getattr(fn, "__module__", None) == torch.nn.Module.__module__:
                convert()
            raise
        finally:
            if self.runner is not None:
                self.runner.release(keep=next((weight.device for weight in self._model.parameters()), None))

    def remove(self) -> None:
        """A method that a host has since wrapped stays in that wrapper, and only passes calls on."""
        self.runner = None
        attributes = vars(self._model)
        plain = self._without_us(attributes)
        for name in attributes.keys() - plain.keys():
            del attributes[name]
        attributes.update(plain)


def attachment_of(model: torch.nn.Module) -> Attachment | None:
    attachment = vars(model).get(_HOME)
    return attachment if isinstance(attachment, Attachment) and attachment._model is model else None

"""Puts a Runner behind a model's methods, in such a way that the model still looks like itself."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from headrace.runner import Runner

# copy, deepcopy and pickle all ask the instance for this, so the attachment both lives there and hides there.
_HOME = "__getstate__"
# How nn.DataParallel makes its shallow copies.
_REPLICATE = "_replicate_for_data_parallel"


class AcceleratedMethod:
    """Stands in a model's `__dict__` for one of its methods."""

    _fingerprint_attributes = ("replaced",)

    def __init__(self, model: torch.nn.Module, name: str, attachment: "Attachment") -> None:
        self.__self__ = model
        self.replaced = vars(model).get(name)
        """What the instance had under this name before, such as an offloading hook."""
        self._name = name
        self._attachment = attachment
        functools.update_wrapper(self, self._plain(), updated=())
        # Hosts and tools look at these to learn a method's arguments.
        for attribute in ("__func__", "__code__", "__defaults__", "__kwdefaults__", "__globals__", "__closure__"):
            if hasattr(self._plain(), attribute):
                setattr(self, attribute, getattr(self._plain(), attribute))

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
        vars(model).update({name: AcceleratedMethod(model, name, self) for name in method_names})
        vars(model).update({_HOME: self, _REPLICATE: self._replicate})

    def _without_us(self, state: dict[str, Any]) -> dict[str, Any]:
        plain = {}
        for name, value in state.items():
            if isinstance(value, AcceleratedMethod) and value._attachment is self and value._name == name:
                if value.replaced is not None:
                    plain[name] = value.replaced
            elif value is not self and not (name == _REPLICATE and value == self._replicate):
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

"""Nested Python values with their tensors taken out, so that a replay can put others in."""

import collections
import enum
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

Template = Callable[[Sequence[Any]], Any]
"""Builds the value anew from the tensors in a tape's slots."""

_IMMUTABLE = (
    *(types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range, type, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)


class NoTemplateError(Exception):
    """The value holds something that cannot be built again."""


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """The tensors among a torch function's arguments or results."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, dict):
        yield from tensors_in(list(value.values()))


_Builder = Callable[[Sequence[Any], dict[int, Any]], Any]
"""Takes the slots, and the objects built so far by the id of their original."""


@dataclass
class _Builders:
    slot_of: Callable[[torch.Tensor], int]
    is_shared: Callable[[object], bool]
    seen: set[int] = field(default_factory=set)

    def of(self, value: Any) -> _Builder:
        cls, identity = type(value), id(value)
        if isinstance(value, torch.Tensor):
            slot = self.slot_of(value)
            return lambda slots, _built: slots[slot]
        if isinstance(value, _IMMUTABLE):
            return lambda _slots, _built: value
        if cls is slice:
            bounds = self.of((value.start, value.stop, value.step))
            return lambda slots, built: slice(*bounds(slots, built))
        if isinstance(value, tuple):
            items = [self.of(item) for item in value]
            make = getattr(cls, "_make", cls)
            return lambda slots, built: make([item(slots, built) for item in items])
        if identity in self.seen:
            return lambda _slots, built: built[identity]
        # torch.compile of torch 2.5 gives diffusers' output classes a `__call__`, for the rest of the process.
        if self.is_shared(value) or (callable(value) and not isinstance(value, dict)):
            raise NoTemplateError(f"a {cls.__name__} that is also held elsewhere")
        self.seen.add(identity)
        return self._of_instance(value)

    def _of_instance(self, value: Any) -> _Builder:
        cls, identity = type(value), id(value)
        base: Any = next(base for base in (collections.OrderedDict, dict, list, object) if isinstance(value, base))
        hidden_state = isinstance(value, collections.defaultdict) or any(
            vars(it).get("__slots__") for it in cls.__mro__
        )
        if hidden_state or cls.__new__ is not base.__new__ or (base is object and not hasattr(value, "__dict__")):
            raise NoTemplateError(f"a {cls.__name__}")
        contents = self.of(() if base is object else tuple(value if base is list else base.items(value)))
        attributes = self.of(tuple(getattr(value, "__dict__", {}).items()))

        # Constructors are not run: they may compute, as a VAE's latent distribution does.
        def build(slots: Sequence[Any], built: dict[int, Any]) -> Any:
            instance = built[identity] = base.__new__(cls)
            if base is list:
                list.extend(instance, contents(slots, built))
            else:
                for key, item in contents(slots, built):
                    base.__setitem__(instance, key, item)
            if state := attributes(slots, built):
                vars(instance).update(state)
            return instance

        return build


def make_template(value: Any, slot_of: Callable[[torch.Tensor], int], is_shared: Callable[[object], bool]) -> Template:
    """`is_shared` tells objects that live on outside the value, for which a new one would be no substitute."""
    builder = _Builders(slot_of, is_shared).of(value)
    return lambda slots: builder(slots, {})

"""Nested Python values with their tensors taken out, so that a replay can put others in."""

import collections
import enum
import types
from collections.abc import Callable, Iterator, Sequence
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


def make_template(value: Any, slot_of: Callable[[torch.Tensor], int], is_shared: Callable[[object], bool]) -> Template:
    """`is_shared` tells objects that live on outside the value, for which a new one would be no substitute."""
    seen: set[int] = set()

    def template_of(value: Any) -> Template:
        cls = type(value)
        if isinstance(value, torch.Tensor):
            slot = slot_of(value)
            return lambda slots: slots[slot]
        if isinstance(value, _IMMUTABLE):
            return lambda _slots: value
        if cls is slice:
            bounds = template_of((value.start, value.stop, value.step))
            return lambda slots: slice(*bounds(slots))
        if isinstance(value, tuple):
            items = [template_of(item) for item in value]
            make = getattr(cls, "_make", cls)
            return lambda slots: make([item(slots) for item in items])
        if id(value) in seen or is_shared(value) or callable(value):
            raise NoTemplateError(f"a {cls.__name__} that is also held elsewhere")
        seen.add(id(value))
        return instance_template(value)

    def instance_template(value: Any) -> Template:
        cls = type(value)
        base: Any = next(base for base in (collections.OrderedDict, dict, list, object) if isinstance(value, base))
        if cls.__new__ is not base.__new__ or (base is object and not hasattr(value, "__dict__")):
            raise NoTemplateError(f"a {cls.__name__}")
        if isinstance(value, collections.defaultdict) or any(vars(it).get("__slots__") for it in cls.__mro__):
            raise NoTemplateError(f"a {cls.__name__}")
        contents = template_of(() if base is object else tuple(value if base is list else base.items(value)))
        attributes = template_of(tuple(getattr(value, "__dict__", {}).items()))

        # Constructors are not run: they may compute, as a VAE's latent distribution does.
        def build(slots: Sequence[Any]) -> Any:
            instance = base.__new__(cls)
            if base is list:
                list.extend(instance, contents(slots))
            else:
                for key, item in contents(slots):
                    base.__setitem__(instance, key, item)
            if state := attributes(slots):
                vars(instance).update(state)
            return instance

        return build

    return template_of(value)

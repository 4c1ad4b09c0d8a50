"""The tensors that a model's Python handles during capture, and how they become real."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_map

from headrace.capture.lazy import Lazy

if TYPE_CHECKING:
    from headrace.capture.tracer import Tracer

# Part of the error that PyTorch raises when compiled code asks a placeholder for its memory.
NO_MEMORY_MESSAGE = "Cannot access data pointer"


class Placeholder(torch.Tensor):
    """Has a shape, dtype and device, and no memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _lazy: Lazy
    _tracer: "Tracer"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Reached only by code that capture does not see, such as TorchScript or another thread."""
        return _call_on_real_tensors(func, args, kwargs)


class Proxy(Placeholder):
    """A placeholder that C++ code was holding when its values arrived, so it could not be turned into them."""

    _real: torch.Tensor

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return _call_on_real_tensors(func, args, kwargs)


def _call_on_real_tensors(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
    def make_real(value: Any) -> Any:
        if type(value) is Placeholder:
            value._tracer.flush_for_unseen_code()
        return value._real if type(value) is Proxy else value

    return func(*tree_map(make_real, args), **tree_map(make_real, kwargs or {}))


def without_proxies(value: Any) -> Any:
    return tree_map(lambda item: item._real if type(item) is Proxy else item, value)


def make_placeholder(lazy: Lazy, device: torch.device, tracer: "Tracer") -> Placeholder:
    placeholder: Placeholder = torch.Tensor._make_wrapper_subclass(
        Placeholder, lazy.shape, lazy.strides, lazy.offset, None, lazy.dtype, torch.strided, device
    )
    # Compiled extensions would otherwise be handed a null pointer.
    torch._C._set_throw_on_mutable_data_ptr(placeholder)
    placeholder._lazy = lazy
    placeholder._tracer = tracer
    return placeholder


def become_real(placeholder: Placeholder, real: torch.Tensor) -> torch.Tensor:
    """Turns the very object into an ordinary tensor, wherever it is held. Returns the one to use instead of `real`."""
    del placeholder._lazy, placeholder._tracer
    if placeholder._use_count() > 1 or real._use_count() > 1:
        placeholder.__class__ = Proxy
        vars(placeholder)["_real"] = real
        return real
    torch._C._swap_tensor_impl(placeholder, real)
    placeholder.__class__ = torch.Tensor  # type: ignore[assignment]
    return placeholder

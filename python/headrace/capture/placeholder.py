"""The tensors that a model's Python handles during capture, and how they become real."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_map

from headrace.capture.lazy import Lazy

if TYPE_CHECKING:
    from headrace.capture.region import Region


class Placeholder(torch.Tensor):
    """Has a shape, dtype and device, and no memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _lazy: Lazy
    _region: "Region"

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
    """A placeholder that outlives its region, and passes every function on to its values.

    Either C++ code was holding it when they arrived, so it could not be turned into them, or its call failed and they
    are computed on demand.
    """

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


def real_tensor(value: Any) -> Any:
    """The ordinary tensor for a placeholder, computed now if need be. Anything else is returned as it is."""
    if isinstance(value, Placeholder) and (region := vars(value).get("_region")):
        region.demand(value)
    return value._real if type(value) is Proxy else value


def _call_on_real_tensors(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
    return func(*tree_map(real_tensor, args), **tree_map(real_tensor, kwargs or {}))


def without_proxies(value: Any) -> Any:
    return tree_map(lambda item: real_tensor(item) if type(item) is Proxy else item, value)


def make_placeholder(lazy: Lazy, device: torch.device, region: "Region") -> Placeholder:
    placeholder: Placeholder = torch.Tensor._make_wrapper_subclass(
        Placeholder, lazy.shape, lazy.strides, lazy.offset, None, lazy.dtype, torch.strided, device
    )
    # Compiled extensions would otherwise be handed a null pointer.
    torch._C._set_throw_on_mutable_data_ptr(placeholder)
    placeholder._lazy = lazy
    placeholder._region = region
    return placeholder


def become_real(placeholder: Placeholder, real: torch.Tensor) -> torch.Tensor:
    """Turns the very object into an ordinary tensor, wherever it is held. Returns the one to use instead of `real`."""
    if placeholder._use_count() > 1 or real._use_count() > 1:  # type: ignore[attr-defined]
        vars(placeholder)["_real"] = real
        placeholder.__class__ = Proxy
    else:
        torch._C._swap_tensor_impl(placeholder, real)
        placeholder.__class__ = torch.Tensor  # type: ignore[assignment]
        real = placeholder
    del placeholder._lazy, placeholder._region
    return real

"""What capture knows about torch functions for which it has no rule."""

from collections.abc import Callable
from typing import Any

import torch

_PROPERTIES = (
    *("shape", "dtype", "device", "ndim", "layout", "itemsize", "nbytes"),
    *("is_cuda", "is_cpu", "is_meta", "is_mps", "is_xpu", "is_sparse", "is_nested", "is_quantized", "is_mkldnn"),
)
_METHODS = (
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "get_device", "__len__", "__hash__"),
    *("is_contiguous", "is_floating_point", "is_complex", "is_signed", "is_conj", "is_neg"),
)

METADATA = frozenset(
    (
        *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES),
        *(getattr(torch.Tensor, name) for name in _METHODS),
        *(torch.numel, torch.is_floating_point, torch.is_complex),
    )
)
"""A placeholder answers these itself, and the fingerprint covers the answers."""

CHANGED_BY_CAPTURE: dict[object, str] = {
    torch._nested_tensor_from_mask_left_aligned: "nn.TransformerEncoder zeroes padded positions only when not traced"
}
"""Signs of code that takes another branch when it notices a torch function mode."""

PLACEHOLDER_ERRORS = ("Cannot access data pointer", "Creating a new Tensor subclass")
"""How PyTorch complains when compiled code needs a real tensor and has been given a placeholder."""

EXPOSE_MEMORY = frozenset((torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__dlpack__))

_COPIES = frozenset((torch.Tensor.to, torch.Tensor.cuda, torch.Tensor.cpu, torch.Tensor.copy_))
_HOUSEKEEPING = frozenset(
    (
        *(torch.Tensor.data.__get__, torch.Tensor.data.__set__, torch.Tensor.detach, torch.Tensor.view),  # type: ignore[attr-defined]
        *(torch.Tensor.record_stream, torch.Tensor.requires_grad_, torch.empty_like),
    )
)

_IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__"
    for name in (
        "add",
        "sub",
        "mul",
        "div",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
    )
) | {"__setitem__", "__set__", "__delete__", "backward"}
# With these arguments a function writes to its input, its weight or its running statistics.
_WRITING_ARGUMENTS = ("out", "inplace", "training", "use_input_stats", "max_norm")


def name_of(func: Callable[..., Any]) -> str:
    name: str = getattr(func, "__name__", None) or repr(func)
    return func.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]


def writes_in_place(func: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0]
    return (
        name in _IN_PLACE_OPERATORS
        or (name.endswith("_") and not name.endswith("__"))
        or any(kwargs.get(key) is not None and kwargs[key] is not False for key in _WRITING_ARGUMENTS)
        or (isinstance(func, torch._ops.OpOverload) and func._schema.is_mutable)
    )


def only_moves_memory(func: Callable[..., Any], tensors: list[torch.Tensor]) -> bool:
    """What hosts do to offload weights, and work on no elements. `tensors` are the operands and results."""
    if func in _HOUSEKEEPING or not any(tensor.numel() for tensor in tensors):
        return True
    return func in _COPIES and len({tensor.device for tensor in tensors}) > 1


def holds_only_tensors(result: object) -> bool:
    if isinstance(result, list | tuple):
        return all(map(holds_only_tensors, result))
    return result is None or isinstance(result, torch.Tensor)

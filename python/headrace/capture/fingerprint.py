"""What a captured call depends on, and how each kind of Python object is read for its digest."""

import collections
import contextvars
import copyreg
import enum
import functools
import inspect
import logging
import pathlib
import re
import sys
import threading
import types
import typing
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.modules import module as torch_module

from headrace import hosts
from headrace._core import Reading, Snapshot, Trail

# They change as the program runs, and no result depends on them.
_IGNORED = (logging.Logger, type(threading.Lock()), type(threading.RLock()))
_UNCHANGING = (
    enum.Enum,
    torch.dtype,
    torch.layout,
    torch.memory_format,
    types.CodeType,
    types.ModuleType,
    types.EllipsisType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.GenericAlias,
    types.UnionType,
    typing.TypeVar,
    inspect.Signature,
    re.Pattern,
    np.dtype,
    np.ufunc,
    torch._ops.OperatorBase,
    torch._ops.OpOverloadPacket,
    *([torch.distributed.ProcessGroup] if torch.distributed.is_available() else []),
)
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque, types.MappingProxyType)
# Built-in types whose state these attributes show in full.
_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__code__", "__defaults__", "__kwdefaults__", "__closure__"),
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinFunctionType: ("__qualname__", "__module__", "__self__"),
    types.CellType: ("cell_contents",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    slice: ("start", "stop", "step"),
    range: ("start", "stop", "step"),
    float: ("real",),
    int: ("real",),
    complex: ("real", "imag"),
    torch.device: ("type", "index"),
    pathlib.PurePath: ("parts",),
}
_FUNCTIONAL_NAMES = [name for name, value in vars(torch.nn.functional).items() if inspect.isroutine(value)]
# Under this key each of peft's layers keeps its own name, which its forward pass never reads.
_LABEL = sys.intern("target_name")

_trails: weakref.WeakKeyDictionary[torch.nn.Module, Trail] = weakref.WeakKeyDictionary()


def _is_pure_python(cls: type) -> bool:
    """No class in its ancestry keeps state outside `__dict__` and `__slots__`."""
    return all(
        "__dict__" in vars(base) or "__slots__" in vars(base) or base.__basicsize__ == base.__mro__[1].__basicsize__
        for base in cls.__mro__[:-1]
    )


@functools.lru_cache(maxsize=4096)
def _classify(cls: type) -> tuple[Reading, Sequence[str], bool]:
    """How instances are read, which attributes count, and whether their `__dict__` does."""
    has_dict = cls.__dictoffset__ != 0
    if (attributes := vars(cls).get("_fingerprint_attributes")) is not None:
        return (Reading.OBJECT if attributes else Reading.IGNORED), attributes, False
    if issubclass(cls, torch.Tensor):
        return Reading.TENSOR, (), True
    if issubclass(cls, _IGNORED) or hosts.only_drives_training(cls):
        return Reading.IGNORED, (), False
    if issubclass(cls, _UNCHANGING) or cls.__module__ == "typing":
        return Reading.IDENTITY, (), False
    if issubclass(cls, np.ndarray | np.generic | bytes | bytearray):
        return Reading.BUFFER, ("shape", "dtype"), False
    if issubclass(cls, weakref.ref):
        return Reading.REFERENCE, (), False
    if cls is contextvars.ContextVar:
        return Reading.VARIABLE, (), False
    if issubclass(cls, (*_CONTAINERS, str)):
        return Reading.CONTAINER, (), has_dict
    for base, attributes in _ATTRIBUTES.items():
        if issubclass(cls, base):
            return Reading.OBJECT, attributes, has_dict
    if _is_pure_python(cls):
        return Reading.OBJECT, copyreg._slotnames(cls), has_dict  # type: ignore[attr-defined]
    return Reading.OPAQUE, (), False


def global_hooks() -> list[object]:
    return [*torch_module._global_forward_pre_hooks.values(), *torch_module._global_forward_hooks.values()]


def snapshot_model(model: torch.nn.Module) -> Snapshot:
    """The module tree, and the process-wide places where hosts patch all models at once."""
    functional = vars(torch.nn.functional)
    root = (model, global_hooks(), [functional[name] for name in _FUNCTIONAL_NAMES])
    return Snapshot(root, _classify, _trails.setdefault(model, Trail()))


def snapshot_block(block: torch.nn.Module) -> Snapshot:
    """To compare it with another block at the same moment, so classes count by identity alone."""
    return Snapshot(block, _classify, _trails.setdefault(block, Trail()), reads_classes=False, label=_LABEL)


def snapshot_call(method: str, args: Sequence[object], kwargs: dict[str, object]) -> Snapshot:
    """The arguments, and the modes that change what PyTorch's functions do."""
    return Snapshot((method, args, kwargs, modes()), _classify)


def modes() -> tuple[object, ...]:
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        autocast_dtype("cpu"),
        autocast_dtype("cuda"),
        torch.get_default_dtype(),
        default_device(),
        allows_tf32("matmul"),
        allows_tf32("conv"),
    )


def default_device() -> torch.device:
    return torch.empty(0).device if torch._C._len_torch_function_stack() else torch.device("cpu")


def autocast_dtype(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def allows_tf32(kind: typing.Literal["matmul", "conv"]) -> bool:
    """On CUDA."""
    # Since PyTorch 2.9 the older flags raise once a program has set the newer ones.
    if precision_of := getattr(torch._C, "_get_fp32_precision_getter", None):
        return bool(precision_of("cuda", kind) == "tf32")
    return bool((torch.backends.cuda.matmul if kind == "matmul" else torch.backends.cudnn).allow_tf32)

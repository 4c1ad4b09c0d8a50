"""Puts a MODEL's diffusion model on the engine. Clones share that module, so it is changed only during each call."""

import collections
import contextlib
import functools
import logging
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from comfy.ldm.modules import attention
from comfy.patcher_extension import CallbacksMP, WrappersMP

from headrace.plugin import Engine, Unwatched

from . import engines, operators

_KEY = "headrace"
_DYNAMIC = "dynamic VRAM moves its weights within a step"
_SMALL_LAYER_BYTES = 16 << 10  # As in ModelPatcherDynamic.load.

_static_patchers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""What each dynamic model was loaded again as, so that a new LoRA before the node does not load it once more."""


def accelerated(patcher: Any, settings: engines.Settings) -> Any:
    if not engines.is_dynamic(patcher):
        clone = patcher.clone()
    elif patcher.cached_patcher_init is None:
        logging.warning(f"Headrace: this model runs plain, as {_DYNAMIC}. Start ComfyUI with --disable-dynamic-vram.")
        return patcher
    else:
        if patcher.model not in _static_patchers:
            _static_patchers[patcher.model] = _loaded_again(patcher)
        static = _static_patchers[patcher.model]
        clone = patcher.clone(disable_dynamic=True, model_override=static.get_clone_model_override())
        # When a loaded clone is dropped, ComfyUI turns to its parent to unload the weights.
        clone.parent = static
        clone.size = 0  # To be measured again: the dynamic model's is in the file's dtypes.
    hooks = _Hooks(engines.engine_for(clone.model, clone.model.diffusion_model, settings))
    clone.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, _KEY)
    clone.add_wrapper_with_key(WrappersMP.APPLY_MODEL, _KEY, hooks.apply_model)
    clone.remove_callbacks_with_key(CallbacksMP.ON_CLEANUP, _KEY)
    clone.add_callback_with_key(CallbacksMP.ON_CLEANUP, _KEY, hooks.clean_up)
    return clone


def _load(patcher: Any, **options: bool) -> Any:
    load, arguments, *place = patcher.cached_patcher_init
    loaded = load(*arguments, **options)
    return loaded[place[0]] if place else loaded


def _loaded_again(patcher: Any) -> Any:
    """An ordinary model with the weights that the dynamic one computes with."""
    static = _load(patcher, disable_dynamic=True)
    _cast_as_declared(static.model)
    if static.model.get_dtype().itemsize == 1:
        _keep_small_layers_exact(static.model, _load(patcher, disable_dynamic=False).model)
    return static


def _keep_small_layers_exact(static: torch.nn.Module, dynamic: torch.nn.Module) -> None:
    """Dynamic VRAM does not round norms and other small layers to fp8."""
    for layer, original in zip(static.modules(), dynamic.modules(), strict=True):
        if hasattr(layer, "comfy_cast_weights") and comfy.model_management.module_size(original) <= _SMALL_LAYER_BYTES:
            for name, weight in original.named_parameters(recurse=False):
                if getattr(layer, name).dtype != weight.dtype:
                    getattr(layer, name).data = weight.data.clone()
                    setattr(layer, f"{name}_comfy_model_dtype", weight.dtype)


def _cast_as_declared(model: torch.nn.Module) -> None:
    """While dynamic VRAM is on, these layers keep the file's dtype, for a cast that only a dynamic model makes."""
    kinds = (comfy.ops.disable_weight_init.Linear, comfy.ops.disable_weight_init.Embedding)
    loaders = {kind._load_from_state_dict for kind in kinds}
    for layer in model.modules():
        # Quantized layers have loaders of their own.
        if type(layer)._load_from_state_dict in loaders:
            for name, weight in layer.named_parameters(recurse=False):
                dtype = getattr(layer, f"{name}_comfy_model_dtype", weight.dtype)
                weight.data = weight.data.to(dtype or torch.get_default_dtype())


class _Hooks:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._is_dynamic: bool | None = None

    def apply_model(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        module = executor.class_obj.diffusion_model
        # Once a run, since other nodes may insert layers of their own.
        if self._is_dynamic is None:
            self._is_dynamic = any("_v" in vars(layer) for layer in module.modules())
        if self._is_dynamic:
            self._engine.note_plain_call(_DYNAMIC)
            return executor(*args, **kwargs)
        with _forward_of(module, functools.partial(self._forward, module, vars(module).get("forward"))):
            return executor(*args, **kwargs)

    def _forward(self, module: torch.nn.Module, own_forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        kwargs["transformer_options"] = _fit_for_a_fingerprint(kwargs.get("transformer_options", {}))

        def run(_watched: object, /, *args: Any, **kwargs: Any) -> Any:
            return _denoise(module, args, kwargs)

        with _forward_of(module, own_forward):
            return self._engine.call(run, _patchable_functions(module), *args, **kwargs)

    def clean_up(self, _patcher: object) -> None:
        """ComfyUI sets memory aside for a model only while it samples, and can unload nothing but weights."""
        self._is_dynamic = None
        self._engine.release()


@contextlib.contextmanager
def _forward_of(module: torch.nn.Module, forward: Callable[..., Any] | None) -> Iterator[None]:
    """None stands for the class's."""
    attributes = vars(module)

    def put(function: Callable[..., Any] | None) -> None:
        attributes.pop("forward", None)
        if function is not None:
            attributes["forward"] = function

    before = attributes.get("forward")
    put(forward)
    try:
        yield
    finally:
        put(before)


def _denoise(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The model writes to its options and empties the lists of controls, so it gets copies."""
    options = kwargs["transformer_options"] = dict(kwargs["transformer_options"])
    options["optimized_attention_override"] = operators.whole_attention(options.get("optimized_attention_override"))
    if isinstance(control := kwargs.get("control"), dict):
        kwargs["control"] = {name: list(it) if isinstance(it, list) else it for name, it in control.items()}
    with operators.whole_attention_in(module):
        return module.forward(*args, **kwargs)


def _patchable_functions(module: torch.nn.Module) -> list[object]:
    """Custom nodes replace these globals. As an argument, they are in the fingerprint."""
    scopes = (sys.modules[type(module).__module__], attention)
    return [it for scope in scopes for it in vars(scope).values() if type(it) is types.FunctionType]


class _Uuids(collections.UserList[Any]):
    """Every method of a UserList reads `data`."""

    def __init__(self, uuids: list[Any]) -> None:
        self._uuids = Unwatched("the uuids of its conditions", uuids)

    @property
    def data(self) -> Any:  # type: ignore[override]
        return self._uuids.read()

    def __copy__(self) -> "_Uuids":
        return _Uuids(self.data[:])


def _fit_for_a_fingerprint(options: dict[str, Any]) -> dict[str, Any]:
    """`uuids` are new in each run. Callbacks and the outer wrappers lead to all of ComfyUI, and do not run in here."""
    options = {name: value for name, value in options.items() if name != "callbacks"}
    if "uuids" in options:
        options["uuids"] = _Uuids(options["uuids"])
    inner = WrappersMP.DIFFUSION_MODEL
    options["wrappers"] = {inner: options.get("wrappers", {}).get(inner, {})}
    return options

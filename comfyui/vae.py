"""Puts a VAE on the engine. All of its methods, tiled ones too, end in its first stage's `encode` and `decode`."""

import copy
import functools
import logging
import weakref
from typing import Any

import comfy.model_patcher
import torch

from headrace.plugin import Engine

from . import engines, operators

_static_patchers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def accelerated(vae: Any, settings: engines.Settings) -> Any:
    vae.throw_exception_if_invalid()
    if engines.is_dynamic(vae) and vae.patcher.cached_patcher_init is None:
        logging.warning(
            "Headrace: this VAE runs plain, as dynamic VRAM moves its weights within a call. "
            "Start ComfyUI with --disable-dynamic-vram."
        )
        return vae
    twin = copy.copy(vae)
    if engines.is_dynamic(vae):
        if vae not in _static_patchers:
            _static_patchers[vae] = _loaded_again(vae)
        twin.patcher = _static_patchers[vae]
    module = twin.patcher.model
    engine = engines.engine_for(vae, module, settings, is_vae=True)
    # A second root over the same layers, so that the VAE that came in stays plain.
    twin.first_stage_model = copy.copy(module)
    for name in ("encode", "decode"):
        setattr(twin.first_stage_model, name, functools.partial(_call, engine, module, name))
    return twin


def _loaded_again(vae: Any) -> Any:
    """The loaders ignore `disable_dynamic` for VAEs, but layers become dynamic only when they are first used."""
    load, arguments = vae.patcher.cached_patcher_init[:2]
    module = copy.copy(load(*arguments).model).to(vae.vae_dtype)
    for name in [name for name in vars(module) if name.startswith("dynamic_")]:
        delattr(module, name)
    return comfy.model_patcher.ModelPatcher(module, vae.patcher.load_device, vae.patcher.offload_device)


def _call(engine: Engine, module: torch.nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    def run(name: str, /, *args: Any, **kwargs: Any) -> Any:
        with operators.whole_attention_in(module):
            return getattr(module, name)(*args, **kwargs)

    try:
        return engine.call(run, name, *args, **kwargs)
    finally:
        engine.release()

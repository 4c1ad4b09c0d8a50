"""The tests' nodes. These files are laid over the benchmark's node pack, and build on it."""

import logging
from unittest import mock

import comfy.sd
import comfy.utils
from comfy.patcher_extension import CallbacksMP

from . import small_files  # noqa: F401
from .nodes import NODE_CLASS_MAPPINGS, node, noise

__all__ = ["NODE_CLASS_MAPPINGS"]


@node(("IMAGE",), shape="STRING")
def RandomImage(shape):
    return (noise(shape, 0).sigmoid(),)


@node(("LATENT",), model="MODEL")
def Unused(model):
    """Keeps a loader in the workflow, and does not bring its model to the GPU."""
    return ({"samples": noise("[1]", 0)},)


@node(("MODEL",), model="MODEL")
def ShortOfMemory(model):
    """Has ComfyUI move every weight off the device as it does when the card is full."""

    def unload(patcher):
        patcher.partially_unload(patcher.offload_device, 1e30)
        logging.info(f"patched at each cast: {patcher.model.lowvram_patch_counter}")

    clone = model.clone()
    clone.add_callback(CallbacksMP.ON_PRE_RUN, unload)
    return (clone,)


@node(("MODEL",), model="MODEL")
def WithoutDynamicVram(model):
    return (model.clone(disable_dynamic=True) if hasattr(model, "is_dynamic") else model,)


@node(("MODEL",), model="MODEL")
def AsUnderDynamicVram(model):
    """Dynamic VRAM needs a GPU. This model claims it, and is loaded again by the layers' code for it."""

    def load(path, options, disable_dynamic):
        weights = comfy.utils.load_torch_file(path)
        with mock.patch("comfy.memory_management.aimdo_enabled", True):
            return comfy.sd.load_diffusion_model_state_dict(weights, options, disable_dynamic=disable_dynamic)

    clone = model.clone()
    clone.is_dynamic = lambda: True
    clone.set_in_use_by_current_prompt = lambda _in_use: None
    clone.cached_patcher_init = (load, model.cached_patcher_init[1])
    return (clone,)

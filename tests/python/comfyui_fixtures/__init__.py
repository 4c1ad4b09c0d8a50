"""A node pack that gives the tests, inside ComfyUI, small model files, conditions, and a view of what happened."""

import dataclasses
import json
import sys
from unittest import mock

import comfy.memory_management
import comfy.model_management
import comfy.sd
import comfy.utils
import folder_paths
import torch
from comfy.patcher_extension import CallbacksMP

from . import files

NODE_CLASS_MAPPINGS = {}

torch.backends.cudnn.allow_tf32 = False  # The tests compare in true float32.


def node(returns, **inputs):
    """Makes a function a node. One that returns nothing is an output."""

    def register(function):
        def run(_self, **given):
            result = function(**given)
            return result if returns else {"ui": {"text": (json.dumps(result),)}}

        attributes = {"CATEGORY": "tests", "FUNCTION": "run", "RETURN_TYPES": returns, "OUTPUT_NODE": not returns}
        attributes["INPUT_TYPES"] = classmethod(lambda _: {"required": {name: (it, {}) for name, it in inputs.items()}})
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), attributes | {"run": run})

    return register


def noise(shape, seed):
    return torch.randn(json.loads(shape), generator=torch.Generator().manual_seed(seed))


@node((), name="STRING")
def WriteFile(name):
    files.write(name)


@node(("CONDITIONING",), width="INT", seed="INT")
def RandomText(width, seed):
    return ([[noise(f"[1, 77, {width}]", seed), {"pooled_output": noise("[1, 1280]", seed)}]],)


@node(("LATENT",), shape="STRING")
def RandomLatent(shape):
    return ({"samples": noise(shape, 0)},)


@node(("IMAGE",), shape="STRING")
def RandomImage(shape):
    return (noise(shape, 0).sigmoid(),)


@node(("MODEL",), model="MODEL")
def ShortOfMemory(model):
    """Has ComfyUI move every weight off the device as it does when the card is full."""
    clone = model.clone()
    clone.add_callback(CallbacksMP.ON_PRE_RUN, lambda it: it.partially_unload(it.offload_device, 1e30))
    return (clone,)


@node(("MODEL",), model="MODEL")
def WithoutDynamicVram(model):
    return (model.clone(disable_dynamic=True),)


@node(("MODEL",), model="MODEL")
def AsUnderDynamicVram(model):
    """Dynamic VRAM needs a GPU. This model claims it, and is loaded again by the layers' code for it."""

    def load(path, options, disable_dynamic):
        weights = comfy.utils.load_torch_file(path)
        with mock.patch.object(comfy.memory_management, "aimdo_enabled", True):
            return comfy.sd.load_diffusion_model_state_dict(weights, options, disable_dynamic=disable_dynamic)

    clone = model.clone()
    clone.is_dynamic = lambda: True
    clone.set_in_use_by_current_prompt = lambda _in_use: None
    clone.cached_patcher_init = (load, model.cached_patcher_init[1])
    return (clone,)


@node((), value="*", name="STRING")
def Keep(value, name):
    """Saves a picture, a latent or a condition's image; returns the report's fields and the memory held."""
    from headrace import devices

    if isinstance(value, list):
        value = value[0][1]["concat_latent_image"]
    value = value["samples"] if isinstance(value, dict) else value
    torch.save(value.cpu(), f"{folder_paths.get_output_directory()}/{name}")
    engines = next(module for key, module in list(sys.modules.items()) if key.endswith("headrace.engines"))
    report, device = engines.report(), comfy.model_management.get_torch_device()
    fields = {field.name: getattr(report, field.name) for field in dataclasses.fields(report) if field.name != "models"}
    return fields | {
        "arena_bytes": devices.open_device(devices.indexed(device)).arena_bytes(),
        "gpu_bytes": torch.cuda.memory_allocated() if device.type == "cuda" else 0,
        "loaded_models": len(comfy.model_management.current_loaded_models),
    }

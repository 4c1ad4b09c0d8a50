"""Nodes that write model files, make up conditions, time a sampler, and hand results to the process outside."""

import json
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import comfy.model_management
import folder_paths
import torch
from comfy.patcher_extension import WrappersMP

from . import files

NODE_CLASS_MAPPINGS: dict[str, type] = {}

_last_run = {"sampling_s": 0.0}

torch.backends.cudnn.allow_tf32 = False  # Results are compared with true float32.


def node(returns: tuple[str, ...], **inputs: str) -> Callable[[Callable[..., Any]], None]:
    """Makes a function a node. One that returns nothing is an output."""

    def register(function: Callable[..., Any]) -> None:
        def run(_self: object, **given: Any) -> Any:
            result = function(**given)
            return result if returns else {"ui": {"text": (json.dumps(result),)}}

        attributes = {"CATEGORY": "bench", "FUNCTION": "run", "RETURN_TYPES": returns, "OUTPUT_NODE": not returns}
        attributes["INPUT_TYPES"] = classmethod(lambda _: {"required": {name: (it, {}) for name, it in inputs.items()}})
        attributes["VALIDATE_INPUTS"] = classmethod(lambda _, input_types: True)  # For "*" in an older ComfyUI.
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), attributes | {"run": run})

    return register


def noise(shape: str, seed: int) -> torch.Tensor:
    return torch.randn(json.loads(shape), generator=torch.Generator().manual_seed(seed))


@node((), name="STRING")
def WriteFile(name: str) -> None:
    files.write(name)


@node(("CONDITIONING",), width="INT", seed="INT")
def RandomText(width: int, seed: int) -> Any:
    return ([[noise(f"[1, 77, {width}]", seed), {"pooled_output": noise("[1, 1280]", seed)}]],)


@node(("LATENT",), shape="STRING")
def RandomLatent(shape: str) -> Any:
    return ({"samples": noise(shape, 0)},)


@node(("MODEL",), model="MODEL")
def Timed(model: Any) -> Any:
    """Times the loop that ComfyUI's progress bar times, which leaves out loading the model."""

    def now() -> float:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
        return time.perf_counter()

    def sample(executor: Any, *args: Any, **kwargs: Any) -> Any:
        start = now()
        result = executor(*args, **kwargs)
        _last_run["sampling_s"] = now() - start
        return result

    clone = model.clone()
    clone.add_wrapper(WrappersMP.SAMPLER_SAMPLE, sample)
    return (clone,)


@node((), value="*", name="STRING")
def Keep(value: Any, name: str) -> dict[str, Any]:
    """Saves a picture, a latent or a condition's image; returns the report's fields, the time and the memory held."""
    from headrace import devices

    if isinstance(value, list):
        value = value[0][1]["concat_latent_image"]
    value = value["samples"] if isinstance(value, dict) else value
    torch.save(value.cpu(), f"{folder_paths.get_output_directory()}/{name}")
    engines = next(module for key, module in list(sys.modules.items()) if key.endswith("headrace.engines"))
    report, device = engines.report(), comfy.model_management.get_torch_device()
    fields = {name: it for name, it in vars(report).items() if isinstance(it, int | float | str | Counter)}
    return (
        fields
        | _last_run
        | {
            "arena_bytes": devices.open_device(devices.indexed(device)).arena_bytes(),
            "gpu_bytes": torch.cuda.memory_allocated() if device.type == "cuda" else 0,
            "loaded_models": len(comfy.model_management.current_loaded_models),
        }
    )

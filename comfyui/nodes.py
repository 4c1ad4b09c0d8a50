"""The nodes as ComfyUI sees them. Where Headrace cannot be used they pass their input on, so workflows run."""

import logging
from typing import Any

try:
    import headrace

    if not (reason := headrace.obstacle()):
        from . import engines, model, vae
except ImportError as error:
    PROBLEM = f"Headrace cannot be loaded ({error}), so its nodes do nothing. Install it into ComfyUI's own Python."
else:
    PROBLEM = f"{reason} Until then, its nodes do nothing." if reason else ""
if PROBLEM:
    logging.warning(PROBLEM)

_SETTINGS = {
    "memory_budget": (
        "STRING",
        {"default": "", "tooltip": "The most to hold on the GPU, weights included, such as 6GiB. Empty: no limit."},
    ),
    "replay": (
        "BOOLEAN",
        {"default": True, "tooltip": "Turn off for patches that keep their settings in global variables."},
    ),
    "device": (
        ["auto", "vulkan"],
        {"default": "auto", "tooltip": "auto: where ComfyUI has the model, through Vulkan if that is AMD or Intel."},
    ),
}


class HeadraceModel:
    DESCRIPTION = "Runs the diffusion model on Headrace. Patches and LoRAs may come before or after this node."
    CATEGORY = "Headrace"
    FUNCTION = "accelerate"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}, "optional": _SETTINGS}

    def accelerate(
        self, memory_budget: str = "", replay: bool = True, device: str = "auto", **inputs: Any
    ) -> tuple[Any]:
        patcher = inputs["model"]
        if PROBLEM:
            return (patcher,)
        return (model.accelerated(patcher, engines.Settings(memory_budget.strip(), replay, device)),)


class HeadraceVAE:
    DESCRIPTION = "Runs the VAE on Headrace, for every node that encodes or decodes with it."
    CATEGORY = "Headrace"
    FUNCTION = "accelerate"
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae": ("VAE",)}, "optional": _SETTINGS}

    def accelerate(
        self, memory_budget: str = "", replay: bool = True, device: str = "auto", **inputs: Any
    ) -> tuple[Any]:
        plain = inputs["vae"]
        if PROBLEM:
            return (plain,)
        return (vae.accelerated(plain, engines.Settings(memory_budget.strip(), replay, device)),)


class HeadraceReport:
    DESCRIPTION = "Says what Headrace has run, and what it left to PyTorch. Also written to the log."
    CATEGORY = "Headrace"
    FUNCTION = "describe"
    RETURN_TYPES = ("STRING",)
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"after": ("*", {"tooltip": "Any result, such as the picture, to wait for."})}}

    @classmethod
    def VALIDATE_INPUTS(cls, input_types: object) -> bool:
        """An older ComfyUI links any type to "*" only if the node has this."""
        return True

    def describe(self, after: object) -> dict[str, Any]:
        text = PROBLEM or str(engines.report())
        logging.info(text)
        return {"ui": {"text": (text,)}, "result": (text,)}


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (HeadraceModel, HeadraceVAE, HeadraceReport)}
NODE_DISPLAY_NAME_MAPPINGS = {name: name.replace("Headrace", "Headrace ") for name in NODE_CLASS_MAPPINGS}

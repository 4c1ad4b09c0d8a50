"""Has capture see attention and rotary embeddings whole, whichever code ComfyUI has chosen for them."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from comfy.ldm.modules import attention
from comfy.ldm.modules.diffusionmodules import model as vae_layers

from headrace import plugin

with contextlib.suppress(ModuleNotFoundError):  # An older ComfyUI has neither.
    import comfy.quant_ops  # noqa: F401  Registers comfy_kitchen's operators.

_VAE_ATTENTIONS = {vae_layers.normal_attention, vae_layers.xformers_attention}


def whole_attention(patched: Callable[..., Any] | None) -> Callable[..., Any]:
    """For the option `optimized_attention_override`. Another node's override still comes first."""

    def override(_chosen: object, *args: Any, **kwargs: Any) -> Any:
        whole = attention.attention_pytorch.__wrapped__
        return whole(*args, **kwargs) if patched is None else patched(whole, *args, **kwargs)

    return override


@contextlib.contextmanager
def whole_attention_in(model: torch.nn.Module) -> Iterator[None]:
    """For layers that took their attention function when they were built, as VAEs and motion modules do."""
    choices = dict.fromkeys(_VAE_ATTENTIONS, vae_layers.pytorch_attention)
    choices |= dict.fromkeys(
        (attention.attention_basic, attention.optimized_attention, *attention.REGISTERED_ATTENTION_FUNCTIONS.values()),
        attention.attention_pytorch,
    )
    places = [
        (attributes, name, value)
        for attributes in map(vars, model.modules())
        for name, value in attributes.items()
        if type(value) is types.FunctionType and value in choices
    ]
    try:
        for attributes, name, value in places:
            attributes[name] = choices[value]
        yield
    finally:
        for attributes, name, value in places:
            attributes[name] = value


def _rotate(x: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
    """x [..., width] in neighbouring pairs, each multiplied by its matrix in rotations [..., width / 2, 2, 2]."""
    if 1 < x.shape[2] < rotations.shape[2]:
        rotations = rotations[:, :, : x.shape[2]]
    pairs = x.to(rotations.dtype).unflatten(-1, (-1, 1, 2))
    turned = rotations[..., 0] * pairs[..., 0] + rotations[..., 1] * pairs[..., 1]
    return turned.to(x.dtype).reshape(x.shape)


for _name, _function in {
    "apply_rope1": _rotate,
    "apply_rope": lambda query, key, rotations: (_rotate(query, rotations), _rotate(key, rotations)),
}.items():
    if hasattr(torch.ops.comfy_kitchen, _name):
        plugin.decompose(getattr(torch.ops.comfy_kitchen, _name), _function)

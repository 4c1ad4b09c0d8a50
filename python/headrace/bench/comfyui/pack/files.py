"""Model files that ComfyUI's loaders recognise, with seeded weights."""

import contextlib
import pathlib
import sys
import zlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import comfy.ops
import folder_paths
import safetensors.torch
import torch
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

SDXL = {"context_dim": 2048, "num_classes": "sequential", "adm_in_channels": 2816, "use_linear_in_transformer": True}


def unet(multipliers: list[int], blocks: int, depths: list[int], kind: Any = UNetModel, **settings: Any) -> Any:
    settings = {"context_dim": 768, "num_heads": 8, "transformer_depth_middle": -1} | settings
    if kind is UNetModel:
        settings["out_channels"] = 4
    return kind(
        image_size=32,
        in_channels=4,
        model_channels=320,
        channel_mult=multipliers,
        num_res_blocks=[blocks] * len(depths),
        transformer_depth=[depth for depth in depths for _ in range(blocks)],
        transformer_depth_output=[depth for depth in depths for _ in range(blocks + 1)],
        use_spatial_transformer=True,
        legacy=False,
        operations=comfy.ops.disable_weight_init,
        **settings,
    )


FILES: dict[str, tuple[str, Callable[[], Any]]] = {
    "sd15_full.safetensors": (
        "diffusion_models",
        lambda: unet([1, 2, 4, 4], 2, [1, 1, 1, 0], transformer_depth_middle=1),
    ),
    "sdxl_full.safetensors": (
        "diffusion_models",
        lambda: unet([1, 2, 4], 2, [0, 2, 10], transformer_depth_middle=10, **SDXL),
    ),
}
"""For each file its folder, and what makes a module or a dict of tensors with its shapes, on the meta device."""


def write(name: str) -> None:
    folder, make = FILES[name]
    # Under dynamic VRAM, layers would get their weights only from a file.
    dynamic = sys.modules.get("comfy.memory_management")
    with (
        torch.device("meta"),
        mock.patch.object(dynamic, "aimdo_enabled", False) if dynamic else contextlib.nullcontext(),
    ):
        shapes = make()
    generator, weights = torch.Generator().manual_seed(zlib.crc32(name.encode())), {}
    # Drawing every weight would take longer than sampling. The length is a prime.
    pool = torch.randn(1_000_003, generator=generator)
    for key, tensor in (shapes if isinstance(shapes, dict) else shapes.state_dict()).items():
        if not tensor.is_meta:
            weights[key] = tensor
            continue
        start = int(torch.randint(len(pool), (), generator=generator))
        is_gain = key.endswith("gamma") or (tensor.dim() == 1 and key.endswith("weight"))
        deviation = 0.05 if is_gain or tensor.dim() <= 1 else 0.5 * tensor[0].numel() ** -0.5
        values = (pool.roll(start)[: tensor.numel()] * deviation + is_gain).half()
        weights[key] = values.repeat(-(-tensor.numel() // len(values)))[: tensor.numel()].view(tensor.shape)
    path = pathlib.Path(folder_paths.get_folder_paths(folder)[0], name)
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(weights, path)

"""Wan 2.2 TI2V-5B at full size: its VAE and one step of its transformer, for a clip of 33 frames."""

from typing import Any

import torch
from torch import Tensor, nn

from headrace.bench.workloads import Inputs, Size, Workload

_LATENT_CHANNELS = 48
_LATENT_FRAMES = 9
_TEXT_SHAPE = (1, 512, 4096)


def _latent_shape(latent_width: int, latent_height: int) -> tuple[int, ...]:
    # A latent of Wan 2.2 covers 16 pixels a side, twice what Stable Diffusion's does.
    return 1, _LATENT_CHANNELS, _LATENT_FRAMES, latent_height // 2, latent_width // 2


class DenoiseClip(Workload):
    """One transformer call. The pipeline makes two for a step with guidance."""

    def construct(self) -> nn.Module:
        from diffusers import WanTransformer3DModel

        model: nn.Module = WanTransformer3DModel(**self.config)
        return model

    def input_shapes(self, latent_width: int, latent_height: int) -> dict[str, tuple[int, ...]]:
        return {"latents": _latent_shape(latent_width, latent_height), "text": _TEXT_SHAPE}

    def inputs(self, size: Size, device: torch.device) -> Inputs:
        return super().inputs(size, device) | {"timestep": torch.tensor([500.0], device=device)}

    def call(self, model: Any, inputs: Inputs) -> Tensor:
        flow: Tensor = model(inputs["latents"], inputs["timestep"], inputs["text"], return_dict=False)[0]
        return flow


class DecodeClip(Workload):
    """One clip from its latents."""

    def construct(self) -> nn.Module:
        from diffusers import AutoencoderKLWan

        model: nn.Module = AutoencoderKLWan(**self.config)
        return model

    def input_shapes(self, latent_width: int, latent_height: int) -> dict[str, tuple[int, ...]]:
        return {"latents": _latent_shape(latent_width, latent_height)}

    def call(self, model: Any, inputs: Inputs) -> Tensor:
        clip: Tensor = model.decode(inputs["latents"], return_dict=False)[0]
        return clip


WAN = DenoiseClip(
    {
        "num_attention_heads": 24,
        "attention_head_dim": 128,
        "in_channels": _LATENT_CHANNELS,
        "out_channels": _LATENT_CHANNELS,
        "ffn_dim": 14336,
        "num_layers": 30,
    },
    4_999_787_712,
    torch.bfloat16,
)
WAN_VAE = DecodeClip(
    {
        "base_dim": 160,
        "decoder_base_dim": 256,
        "z_dim": _LATENT_CHANNELS,
        "is_residual": True,
        "in_channels": 12,
        "out_channels": 12,
        "patch_size": 2,
        "scale_factor_spatial": 16,
        "latents_mean": [0.0] * _LATENT_CHANNELS,
        "latents_std": [1.0] * _LATENT_CHANNELS,
    },
    704_688_668,
    torch.bfloat16,
)

"""Full-size diffusers models with seeded random weights: speed and memory do not depend on training."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from headrace import Error

Size = tuple[int, int]  # A picture's width and height in pixels.
Inputs = dict[str, Tensor]

_PIXELS_PER_LATENT = 8
_TEXT_TOKENS = 77
_TIME_IDS = 6


@dataclass(frozen=True)
class Workload(ABC):
    """A model, the type it runs in, and one call of it."""

    config: dict[str, Any]
    parameter_count: int
    dtype: torch.dtype

    @abstractmethod
    def construct(self) -> nn.Module:
        """Returns the model as diffusers initialises it, on the default device."""

    @abstractmethod
    def input_shapes(self, latent_width: int, latent_height: int) -> dict[str, tuple[int, ...]]: ...

    @abstractmethod
    def call(self, model: Any, inputs: Inputs) -> Tensor: ...

    def build(self, device: torch.device) -> nn.Module:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
            torch.manual_seed(0)
            model = self.construct().eval().requires_grad_(False)
            for parameter in model.parameters():
                # Norms start as all ones and all zeros, which would hide a wrong scale or bias.
                if parameter.dim() == 1 or not parameter[0].any():
                    parameter.add_(torch.randn_like(parameter), alpha=0.02)
        count = sum(parameter.numel() for parameter in model.parameters())
        if count != self.parameter_count:
            raise Error(
                f"this diffusers builds {type(model).__name__} with {count:,} parameters, not "
                f"{self.parameter_count:,}, so its figures would not be comparable"
            )
        return model.to(self.dtype)

    def inputs(self, size: Size, device: torch.device) -> Inputs:
        generator = torch.Generator().manual_seed(1)
        shapes = self.input_shapes(*(side // _PIXELS_PER_LATENT for side in size))
        return {name: torch.randn(shape, generator=generator).to(device, self.dtype) for name, shape in shapes.items()}


@dataclass(frozen=True)
class Denoise(Workload):
    """One UNet step. A picture with guidance is a batch of two."""

    batch: int = 2

    def construct(self) -> nn.Module:
        from diffusers import UNet2DConditionModel

        model: nn.Module = UNet2DConditionModel(**self.config)
        return model

    def input_shapes(self, latent_width: int, latent_height: int) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {
            "latents": (self.batch, 4, latent_height, latent_width),
            "text": (self.batch, _TEXT_TOKENS, self.config["cross_attention_dim"]),
        }
        if added_width := self.config.get("projection_class_embeddings_input_dim"):
            shapes["time_ids"] = (self.batch, _TIME_IDS)
            shapes["text_embeds"] = (self.batch, added_width - _TIME_IDS * self.config["addition_time_embed_dim"])
        return shapes

    def inputs(self, size: Size, device: torch.device) -> Inputs:
        return super().inputs(size, device) | {"timestep": torch.tensor(500.0, device=device)}

    def call(self, model: Any, inputs: Inputs) -> Tensor:
        added = {name: inputs[name] for name in ("text_embeds", "time_ids") if name in inputs}
        noise: Tensor = model(
            inputs["latents"], inputs["timestep"], inputs["text"], added_cond_kwargs=added or None, return_dict=False
        )[0]
        return noise


class Decode(Workload):
    """One picture from its latents."""

    def construct(self) -> nn.Module:
        from diffusers import AutoencoderKL

        model: nn.Module = AutoencoderKL(**self.config)
        return model

    def input_shapes(self, latent_width: int, latent_height: int) -> dict[str, tuple[int, ...]]:
        return {"latents": (1, 4, latent_height, latent_width)}

    def call(self, model: Any, inputs: Inputs) -> Tensor:
        picture: Tensor = model.decode(inputs["latents"], return_dict=False)[0]
        return picture


SD15 = Denoise({"sample_size": 64, "cross_attention_dim": 768, "attention_head_dim": 8}, 859_520_964, torch.float16)
SDXL = Denoise(
    {
        "sample_size": 128,
        "block_out_channels": (320, 640, 1280),
        "attention_head_dim": (5, 10, 20),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        "transformer_layers_per_block": (1, 2, 10),
        "cross_attention_dim": 2048,
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
    2_567_463_684,
    torch.float16,
)
VAE = Decode(
    {
        "block_out_channels": (128, 256, 512, 512),
        "layers_per_block": 2,
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
    },
    83_653_863,
    torch.bfloat16,
)

"""Flux.1 dev's transformer at full size."""

from typing import Any

import torch
from torch import Tensor, nn

from headrace.bench.workloads import Inputs, Size, Workload

_TEXT_TOKENS = 512
_PIXELS_PER_TOKEN = 16


class DenoiseTokens(Workload):
    """One transformer call. Guidance is distilled into the model, so the batch is one."""

    def construct(self) -> nn.Module:
        from diffusers import FluxTransformer2DModel

        model: nn.Module = FluxTransformer2DModel(**self.config)
        return model

    def input_shapes(self, latent_width: int, latent_height: int) -> dict[str, tuple[int, ...]]:
        return {
            "hidden_states": (1, (latent_width // 2) * (latent_height // 2), self.config["in_channels"]),
            "encoder_hidden_states": (1, _TEXT_TOKENS, self.config["joint_attention_dim"]),
            "pooled_projections": (1, self.config["pooled_projection_dim"]),
        }

    def inputs(self, size: Size, device: torch.device) -> Inputs:
        columns, rows = (torch.arange(side // _PIXELS_PER_TOKEN).float() for side in size)
        # The model multiplies the last two by 1,000 in its own type. These stay exact, so plain's error stays small.
        fixed = {
            "img_ids": torch.cartesian_prod(torch.zeros(1), rows, columns),
            "txt_ids": torch.zeros(_TEXT_TOKENS, 3),
            "timestep": torch.tensor([0.5]),
            "guidance": torch.tensor([4.0]),
        }
        return super().inputs(size, device) | {name: value.to(device, self.dtype) for name, value in fixed.items()}

    def call(self, model: Any, inputs: Inputs) -> Tensor:
        flow: Tensor = model(**inputs, return_dict=False)[0]
        return flow


FLUX = DenoiseTokens(
    {"in_channels": 64, "joint_attention_dim": 4096, "pooled_projection_dim": 768, "guidance_embeds": True},
    11_901_408_320,
    torch.bfloat16,
)

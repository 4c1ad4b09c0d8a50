"""The workloads of `headrace bench`, small."""

from dataclasses import replace

import torch

from headrace.bench.flux import FLUX
from headrace.bench.pipeline import Pipeline
from headrace.bench.video import WAN
from headrace.bench.workloads import SDXL, VAE, Decode, Denoise

TINY_UNET = Denoise(
    SDXL.config
    | {
        "block_out_channels": (32, 64, 64),
        "attention_head_dim": 1,
        "layers_per_block": 1,
        "transformer_layers_per_block": 1,
        "cross_attention_dim": 32,
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": 64,
    },
    1_683_812,
    torch.float32,
)
TINY_VAE = Decode(VAE.config | {"block_out_channels": (32,) * 4, "layers_per_block": 1}, 367_527, torch.float32)
TINY_TEXT = {"hidden_size": 16, "intermediate_size": 32, "projection_dim": 16, "num_hidden_layers": 2}
TINY_PIPELINE = Pipeline(TINY_UNET, TINY_VAE, (TINY_TEXT, TINY_TEXT))
_ONE_HEAD = {"num_attention_heads": 1, "attention_head_dim": 32}
TINY_WAN = replace(
    WAN, config=WAN.config | _ONE_HEAD | {"ffn_dim": 64, "num_layers": 2}, parameter_count=186_400, dtype=torch.float32
)
TINY_FLUX = replace(
    FLUX,
    config=FLUX.config | _ONE_HEAD | {"axes_dims_rope": (8, 12, 12), "num_layers": 2, "num_single_layers": 2},
    parameter_count=289_088,
    dtype=torch.float32,
)

"""The Flux and SD3 transformers and their VAEs, small and with seeded weights."""

import diffusers
import torch


def _seeded(model):
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data.add_(torch.randn_like(weight), alpha=0.05)
    return model.eval()


def flux(width=32):
    settings = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6)}
    settings |= {"joint_attention_dim": width, "pooled_projection_dim": width, "guidance_embeds": True}
    return _seeded(diffusers.FluxTransformer2DModel(in_channels=16, num_attention_heads=width // 16, **settings))


def flux_inputs(model, height=4, width=5):
    places = torch.cartesian_prod(torch.zeros(1), torch.arange(height) * 30.0, torch.arange(width) * 25.0)
    inputs = {
        "hidden_states": torch.randn(2, height * width, 16),
        "encoder_hidden_states": torch.randn(2, 7, model.config.joint_attention_dim),
        "pooled_projections": torch.randn(2, model.config.pooled_projection_dim),
        "timestep": torch.tensor([0.5, 0.25]),
        "guidance": torch.tensor([0.25, 0.125]),
        "img_ids": places,
        "txt_ids": torch.zeros(7, 3),
    }
    return [{name: value.to(model.device) for name, value in inputs.items()}]


def sd3(version="3"):
    settings = {"num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 4, "pos_embed_max_size": 12}
    settings |= {"joint_attention_dim": 32, "caption_projection_dim": 32, "pooled_projection_dim": 16}
    if version == "3.5":
        settings |= {"qk_norm": "rms_norm", "dual_attention_layers": (0,)}
    return _seeded(diffusers.SD3Transformer2DModel(sample_size=8, **settings))


def sd3_inputs(model, height=8, width=6):
    inputs = {
        "hidden_states": torch.randn(2, 16, height, width),
        "encoder_hidden_states": torch.randn(2, 7, 32),
        "pooled_projections": torch.randn(2, 16),
        "timestep": torch.tensor([512.0, 256.0]),
    }
    return [{name: value.to(model.device) for name, value in inputs.items()}]


def denoise(model, inputs):
    return model(**inputs).sample


def vae():
    """The two families' VAEs differ only in their weights and scales."""
    settings = {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False, "shift_factor": 0.1}
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return _seeded(diffusers.AutoencoderKL(block_out_channels=(16, 32), norm_num_groups=8, **blocks, **settings))

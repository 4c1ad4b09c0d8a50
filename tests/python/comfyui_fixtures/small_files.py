"""Model files that ComfyUI's loaders recognise, as small as that allows, with seeded weights."""

import functools
import json
import pathlib
import sys

import comfy.ops
import torch
from comfy import clip_model, sdxl_clip, supported_models
from comfy.cldm.cldm import ControlNet
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.wan import model, vae, vae2_2
from comfy.text_encoders import t5

from .files import FILES, SDXL, unet


def narrow(module, **widths):
    """The loaders take the widths of Wan's VAEs, which make up to 700 million weights, from no file."""
    build = module.WanVAE
    module.WanVAE = lambda **settings: build(**settings | widths)


narrow(vae, dim=8)
narrow(vae2_2, dim=8, dec_dim=8)


def shrink(encoder, **settings):
    """Nor do the sizes of text encoders come from their files."""
    build = encoder.__init__
    encoder.__init__ = lambda self, config, *others: build(self, config | settings, *others)


shrink(clip_model.CLIPTextModel, num_hidden_layers=3, intermediate_size=64)
shrink(t5.T5, num_layers=1, d_ff=64, num_heads=1, vocab_size=32128)


def sdxl():
    """Of the depths that ComfyUI takes for a kind of SDXL, Segmind Vega's are the least."""
    return unet([1, 1, 1], 2, [0, 1, 2], **SDXL)


def image_vae():
    settings = {"double_z": True, "z_channels": 4, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 128}
    settings |= {"ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": [], "dropout": 0.0}
    return AutoencoderKL(ddconfig=settings, embed_dim=4)


def sdxl_checkpoint():
    encoders = sdxl_clip.SDXLClipModel(device="meta").state_dict()
    weights = supported_models.SDXL.process_clip_state_dict_for_saving(None, encoders)
    weights |= sdxl().state_dict(prefix="model.diffusion_model.") | image_vae().state_dict(prefix="first_stage_model.")
    return {key: weight for key, weight in weights.items() if weight.is_floating_point()}


def umt5():
    folder = pathlib.Path(t5.__file__).parent
    config = json.loads((folder / "umt5_config_xxl.json").read_text())
    vocabulary = bytearray((folder / "t5_pile_tokenizer" / "tokenizer.model").read_bytes())
    return t5.T5(config, None, "meta", comfy.ops.disable_weight_init).state_dict() | {
        "spiece_model": torch.frombuffer(vocabulary, dtype=torch.uint8),
        "encoder.block.23.layer.1.DenseReluDense.wi_1.weight": torch.empty(10240, 4096),  # The loader's sign.
    }


def wan():
    settings = {"in_dim": 48, "out_dim": 48, "dim": 128, "ffn_dim": 128, "num_heads": 1, "num_layers": 2}
    return model.WanModel(operations=comfy.ops.disable_weight_init, **settings)


def motion_module():
    """Of the first version, under which AnimateDiff-Evolved replaces GroupNorm's forward."""
    layers = next(it for name, it in list(sys.modules.items()) if name.endswith("animatediff.motion_module_ad"))
    blocks = torch.nn.ModuleDict()
    for name, widths in {"down": (320, 640, 1280, 1280), "up": (1280, 1280, 640, 320)}.items():
        make = functools.partial(layers.MotionModule, block_type=name, attention_block_types=("Temporal_Self",))
        blocks[f"{name}_blocks"] = torch.nn.ModuleList(map(make, widths))
    return blocks


def lora():
    shapes = {}
    for name, layer in FILES["sd15.safetensors"][1]().named_modules():
        if isinstance(layer, torch.nn.Linear) and "transformer_blocks" in name:
            key = "lora_unet_" + name.replace(".", "_")
            shapes[f"{key}.lora_down.weight"] = torch.empty(4, layer.in_features)
            shapes[f"{key}.lora_up.weight"] = torch.empty(layer.out_features, 4)
    return shapes


_VIDEO = {"temperal_downsample": [False, True, True]}
FILES |= {
    "sd15.safetensors": ("diffusion_models", lambda: unet([1, 2], 1, [1, 0])),
    "other.safetensors": ("diffusion_models", lambda: unet([1, 2], 1, [1, 0])),
    "sd15_full_width.safetensors": ("diffusion_models", lambda: unet([1, 2, 4, 4], 2, [1, 0, 0, 0])),
    "sdxl.safetensors": ("diffusion_models", sdxl),
    "wan22.safetensors": ("diffusion_models", wan),
    "control.safetensors": ("controlnet", lambda: unet([1, 2], 1, [1, 0], ControlNet, hint_channels=3)),
    "a.safetensors": ("loras", lora),
    "b.safetensors": ("loras", lora),
    "image_vae.safetensors": ("vae", image_vae),
    "wan21_vae.safetensors": ("vae", lambda: vae.WanVAE(z_dim=16, **_VIDEO)),
    "wan22_vae.safetensors": ("vae", lambda: vae2_2.WanVAE(z_dim=48, **_VIDEO)),
    "motion.safetensors": ("animatediff_models", motion_module),
    # What the example workflows name.
    "sd_xl_base_1.0.safetensors": ("checkpoints", sdxl_checkpoint),
    "wan2.2_ti2v_5B_fp16.safetensors": ("diffusion_models", wan),
    "wan2.2_vae.safetensors": ("vae", lambda: vae2_2.WanVAE(z_dim=48, **_VIDEO)),
    "umt5_xxl_fp8_e4m3fn_scaled.safetensors": ("text_encoders", umt5),
}

"""Stable Diffusion's own classes, small and with seeded weights."""

import json
import tempfile
from pathlib import Path

import diffusers
import torch
import transformers

TEXT_WIDTH = 32
VOCABULARY = 100


def unet(xl=False, in_channels=4):
    settings = {"block_out_channels": (32, 64, 64, 64), "attention_head_dim": 4, "cross_attention_dim": TEXT_WIDTH}
    if xl:
        settings = {
            "block_out_channels": (32, 64, 64),
            "attention_head_dim": (2, 4, 4),
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            "transformer_layers_per_block": (1, 1, 2),
            "cross_attention_dim": 2 * TEXT_WIDTH,
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 8,
            "projection_class_embeddings_input_dim": 6 * 8 + TEXT_WIDTH,
        }
    return diffusers.UNet2DConditionModel(
        sample_size=8, in_channels=in_channels, layers_per_block=1, norm_num_groups=8, **settings
    ).eval()


def unet_inputs(model, height, width, batch=2):
    """The sample, time step, text and added conditions."""
    device, config = model.device, model.config
    added = None
    if config.addition_embed_type:
        added = {
            "text_embeds": torch.randn(batch, TEXT_WIDTH, device=device),
            "time_ids": torch.randint(0, 1024, (batch, 6), device=device).float(),
        }
    sample = torch.randn(batch, config.in_channels, height, width, device=device)
    text = torch.randn(batch, 7, config.cross_attention_dim, device=device)
    return sample, torch.tensor(500, device=device), text, added


def denoise(model, sample, timestep, text, added):
    return model(sample, timestep, text, added_cond_kwargs=added).sample


def vae():
    return diffusers.AutoencoderKL(
        block_out_channels=(16, 16, 32, 32),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        norm_num_groups=8,
    ).eval()


def text_encoder(projected=False):
    config = transformers.CLIPTextConfig(
        vocab_size=VOCABULARY,
        hidden_size=TEXT_WIDTH,
        projection_dim=TEXT_WIDTH,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=2,
        hidden_act="gelu" if projected else "quick_gelu",
        bos_token_id=0,
        eos_token_id=1 if projected else 2,
    )
    return (transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel)(config).eval()


def tokenizer():
    letters = "abcdefghijklmnopqrstuvwxyz"
    tokens = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    with tempfile.TemporaryDirectory() as folder:  # transformers 4 takes only files.
        Path(folder, "vocab.json").write_text(json.dumps(vocabulary))
        Path(folder, "merges.txt").write_text("#version: 0.2\n")
        return transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=16)


def pipeline(xl=False, task="", scheduler="DDIMScheduler"):
    """`task` is "", "Img2Img" or "Inpaint"."""
    parts = {
        "unet": unet(xl, in_channels=9 if task == "Inpaint" and not xl else 4),
        "vae": vae(),
        "text_encoder": text_encoder(),
        "tokenizer": tokenizer(),
        "scheduler": getattr(diffusers, scheduler).from_config(
            {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "steps_offset": 1}
            | {"clip_sample": False, "skip_prk_steps": True}
        ),
    }
    if xl:
        parts |= {"text_encoder_2": text_encoder(projected=True), "tokenizer_2": tokenizer()}
    else:
        parts |= {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    pipe = getattr(diffusers, f"StableDiffusion{'XL' if xl else ''}{task}Pipeline")(**parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def paint(pipe, size=(64, 64), seed=1, **settings):
    """A picture as a tensor."""
    name, (width, height) = type(pipe).__name__, size
    if "Img2Img" in name or "Inpaint" in name:
        settings["image"] = torch.rand(1, 3, height, width, generator=torch.Generator().manual_seed(2))
        settings["strength"] = 0.8
    if "Inpaint" in name:
        settings["mask_image"] = (settings["image"][:, :1] > 0.5).float()
    if "Img2Img" not in name:
        settings |= {"width": width, "height": height}
    settings.setdefault("generator", torch.Generator().manual_seed(seed))
    settings = {"prompt": "a cat", "num_inference_steps": 4} | settings
    return pipe(output_type="pt", **settings).images

"""Wan 2.2's own classes, small and with seeded weights."""

import diffusers
import tokenizers
import torch
import transformers

TEXT_WIDTH = 32
LATENTS = 8


def _varied(model):
    """Norms start as ones and zeros, which would hide a wrong scale."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model.eval()


def vae(residual=True):
    """The 5B model's VAE, or the one that the 14B models share with Wan 2.1."""
    settings = {"is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
    return _varied(
        diffusers.AutoencoderKLWan(
            base_dim=8,
            decoder_base_dim=16,
            z_dim=LATENTS,
            num_res_blocks=1,
            latents_mean=[0.1] * LATENTS,
            latents_std=[1.5] * LATENTS,
            **(settings if residual else {}),
        )
    )


def transformer():
    return _varied(
        diffusers.WanTransformer3DModel(
            num_attention_heads=2,
            attention_head_dim=32,
            in_channels=LATENTS,
            out_channels=LATENTS,
            text_dim=TEXT_WIDTH,
            freq_dim=32,
            ffn_dim=96,
            num_layers=2,
            rope_max_seq_len=32,
        )
    )


def text_encoder():
    config = transformers.UMT5Config(
        vocab_size=32, d_model=TEXT_WIDTH, d_kv=16, d_ff=64, num_layers=2, num_heads=2, dropout_rate=0.0
    )
    return _varied(transformers.UMT5EncoderModel(config))


def tokenizer():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
    vocabulary = [(piece, -1.0) for piece in pieces]
    if transformers.__version__.startswith("4."):
        model = tokenizers.Tokenizer(tokenizers.models.Unigram(vocabulary, unk_id=2))
        return transformers.T5TokenizerFast(tokenizer_object=model, extra_ids=0)
    return transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0)


def pipeline(name="WanPipeline"):
    pipe = getattr(diffusers, name)(
        tokenizer=tokenizer(),
        text_encoder=text_encoder(),
        vae=vae(),
        transformer=transformer(),
        scheduler=diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        expand_timesteps=True,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe

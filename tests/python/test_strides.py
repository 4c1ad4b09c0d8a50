"""Results are laid out as plain's, since `view`, savers and dropout's masks depend on it."""

import random

import diffusers
import pytest
import torch
import torch.nn.functional as F

import headrace
import tiny_models
from helpers import assert_close

STEPS = {
    "silu": F.silu,
    "scale": lambda x: x * 2,
    "by_one": lambda x: x / 1.0,
    "add_row_major": lambda x: x + torch.ones(x.shape),
    "add_to_row_major": lambda x: torch.ones(x.shape) + x,
    "add_channels": lambda x: x + torch.ones(x.shape[0], x.shape[1], 1, 1),
    "clone": torch.clone,
    "cast": lambda x: x.bfloat16().float(),
    "contiguous": lambda x: x.contiguous(),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "to_channels_last": lambda x: x.to(memory_format=torch.channels_last),
    "transpose": lambda x: x.transpose(2, 3),
    "from_tokens": lambda x: x.flatten(2).transpose(1, 2).contiguous().transpose(1, 2).reshape(x.shape),
    "from_pixels": lambda x: x[0].permute(1, 2, 0).contiguous().permute(2, 0, 1).unsqueeze(0),
    "first": lambda x: x[:1],
    "crop": lambda x: x[..., :2],
    "conv": lambda x: F.conv2d(x, torch.ones(3, x.shape[1], 3, 3), padding=1),
    "group_norm": lambda x: F.group_norm(x, 1),
    "upsample": lambda x: F.interpolate(x, scale_factor=2),
    "cat": lambda x: torch.cat([x, x], 1),
    "zero_pad": lambda x: F.pad(x, (1, 0, 0, 1)),
    "pad_with_ones": lambda x: F.pad(x, (1, 0, 0, 1), value=1),
    "replicate": lambda x: F.pad(x, (1, 1, 1, 1), "replicate"),
    "circular": lambda x: F.pad(x, (1, 1, 1, 1), "circular"),
}


class Steps(torch.nn.Module):
    def __init__(self, names):
        super().__init__()
        self.names = names

    def forward(self, x):
        return [x := STEPS[name](x) for name in self.names]


def moving_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


@torch.no_grad()
@pytest.mark.parametrize("shape", [(1, 4, 3, 5), (2, 4, 3, 5), (2, 1, 3, 5), (1, 4, 1, 5), (2, 4, 1, 1)], ids=str)
def test_random_steps_give_plains_strides(shape):
    generator = random.Random(0)
    for _ in range(120):
        model, x = Steps(generator.choices(list(STEPS), k=5)), torch.randn(shape)
        expected = model(x)
        results = headrace.accelerate(model)(x)
        assert [*map(moving_strides, results)] == [*map(moving_strides, expected)], model.names
        assert not headrace.report(model).fallback_ops


@torch.no_grad()
def test_one_picture_is_decoded_and_encoded_into_plains_layout(device):
    vae, latents = tiny_models.vae().to(device), torch.randn(1, 4, 4, 4, device=device)

    def both_ways():
        picture = vae.decode(latents).sample
        return [picture.stride(), vae.encode(picture).latent_dist.mean.stride()]

    expected = both_ways()
    headrace.accelerate(vae)
    assert both_ways() == expected


def test_dropout_after_attention_draws_plains_mask_for_one_picture():
    blocks = {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("AttnUpBlock2D",)}
    model, x = diffusers.UNet2DModel(block_out_channels=(32,), dropout=0.1, **blocks).train(), torch.randn(1, 3, 8, 8)

    def predict():
        torch.manual_seed(1)
        return model(x, 3).sample

    expected = predict()
    headrace.accelerate(model)
    assert_close(predict(), expected)
    assert headrace.report(model).calls == 1

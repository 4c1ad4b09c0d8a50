"""What users do to a warm pipeline, and a pair of pipelines to do it to."""

import copy

import diffusers
import torch
from torch import nn

import headrace
import tiny_models
from helpers import assert_close, assert_native

IMAGE_WIDTH = 16
"""Of an IP-Adapter's image embedding."""
FREEU = {"s1": 0.9, "s2": 0.2, "b1": 1.3, "b2": 1.4}


class Twins:
    """A plain pipeline and an accelerated one, with the same weights."""

    def __init__(self, pipe, accelerate=True, **settings):
        self.plain, self.ours = copy.deepcopy(pipe), pipe
        self.settings = settings
        if accelerate:
            headrace.accelerate(pipe)

    def do(self, change):
        for pipe in (self.plain, self.ours):
            change(pipe)

    def paint(self, **settings):
        """The accelerated picture, once its every step has matched plain's, natively."""
        results = []
        for pipe in (self.plain, self.ours):
            steps = []

            def keep(_pipe, _index, _time, tensors, steps=steps):
                steps.append(tensors["latents"].clone())
                return tensors

            picture = tiny_models.paint(pipe, callback_on_step_end=keep, **copy.deepcopy(self.settings | settings))
            results.append([*steps, picture])
        assert_close(results[1], results[0])
        assert_native(self.ours)
        return results[1][-1]

    def counts(self, name="unet"):
        """The model's captures and plans."""
        report = headrace.report(getattr(self.ours, name))
        return report.captures, report.plans


def small_pipeline(device):
    """With a UNet of two levels, which is quicker to capture over and over."""
    pipe = tiny_models.pipeline()
    pipe.unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=4,
        cross_attention_dim=tiny_models.TEXT_WIDTH,
    ).eval()
    return pipe.to(device)


def differ(*pictures):
    return all((a - b).abs().max() > 1e-3 for index, a in enumerate(pictures) for b in pictures[:index])


def _drawing(seed, deviation):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator) * deviation


def checkpoint(model, seed):
    """Other values for the model's weights."""
    draw = _drawing(seed, 0.02)
    return {name: value + draw(*value.shape).to(value) for name, value in model.state_dict().items()}


def lora(pipe, seed, rank=4, parts=("unet",), convolutions=False):
    """A file's contents, for every attention and feed-forward product of a pipeline that has no adapter."""
    draw, weights = _drawing(seed, 0.1), {}
    for part in parts:
        for name, module in getattr(pipe, part).named_modules():
            if isinstance(module, nn.Linear) and any(word in name for word in ("attn", ".ff", "mlp")):
                down, up = draw(rank, module.in_features), draw(module.out_features, rank)
            elif convolutions and isinstance(module, nn.Conv2d) and "resnets" in name:
                down, up = draw(rank, *module.weight.shape[1:]), draw(module.out_channels, rank, 1, 1)
            else:
                continue
            weights |= {f"{part}.{name}.lora_A.weight": down, f"{part}.{name}.lora_B.weight": up}
    return weights


def load_lora(weights, name, **settings):
    return lambda pipe: pipe.load_lora_weights(copy.deepcopy(weights), adapter_name=name, **settings)


def load_ip_adapter(pipe):
    draw, width = _drawing(5, 0.3), tiny_models.TEXT_WIDTH
    projection = {"proj.weight": draw(4 * width, IMAGE_WIDTH), "proj.bias": draw(4 * width)}
    projection |= {"norm.weight": draw(width) + 1, "norm.bias": draw(width)}
    layers = [name.removesuffix(".processor") for name in pipe.unet.attn_processors if "attn2" in name]
    products = {
        f"{2 * index + 1}.to_{kind}_ip.weight": draw(pipe.unet.get_submodule(name).inner_dim, width)
        for index, name in enumerate(layers)
        for kind in "kv"
    }
    pipe.load_ip_adapter({"image_proj": projection, "ip_adapter": products}, None, None, image_encoder_folder=None)


def image_prompt(device):
    return {"ip_adapter_image_embeds": [_drawing(6, 1)(2, 1, IMAGE_WIDTH).to(device)]}


def controlnet(unet):
    model = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(8, 8, 8, 8))
    for weight in model.parameters():
        if not weight.any():
            weight.normal_(std=0.1)
    return model.to(unet.device).eval()

"""Trains the embedded model from nothing: python training/train.py --out FOLDER."""

import argparse
import functools
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from diffusers import StableDiffusionPipeline
from torch import Tensor, nn
from torch.nn import functional

import headrace
import scenes
from architecture import TEXT_WIDTH, untrained_pipeline
from optimizer import Optimizer
from saving import add_older_layout

Loss = Callable[[], Tensor]

# Width, height and batch. Each size that a model trains at is a dataset.
VAE_SIZES = ((128, 128, 16), (256, 256, 4))
UNET_SIZES = ((256, 256, 64), (384, 288, 32), (288, 384, 32), (512, 512, 16))
TEXT_BATCH = 256
BATCHES_PER_DATASET = 128


def _fit(name: str, model: nn.Module, losses: Sequence[Loss], until: float) -> None:
    """Takes the losses in turn until the clock reads `until`, the rate falling to zero by then."""
    optimizer = Optimizer(model)
    start, count, tenths_reported = time.monotonic(), 0, 0
    while (now := time.monotonic()) < until:
        progress = (now - start) / (until - start)
        optimizer.rate_scale.fill_(min(1, (count + 1) / 40, (1 - progress) / 0.7))
        mean_loss = sum(optimizer.step(loss()).item() for loss in losses) / len(losses)
        count += len(losses)
        if progress * 10 >= tenths_reported:
            tenths_reported += 1
            print(f"{name}: step {count}, loss {mean_loss:.5f}", flush=True)
    optimizer.finish()
    print(f"{name}: {count} steps in {time.monotonic() - start:.0f} s", flush=True)


def _captions(pipe: StableDiffusionPipeline, attributes: Tensor) -> tuple[Tensor, Tensor]:
    """Returns token ids [count, tokens] and the attributes that each caption says."""
    texts, said = zip(*map(scenes.caption, attributes.tolist()), strict=True)
    ids = pipe.tokenizer(list(texts), padding="max_length", truncation=True).input_ids
    return torch.tensor(ids, device=pipe.device), torch.tensor(said, device=pipe.device)


def train_text_encoder(pipe: StableDiffusionPipeline, seconds: float) -> None:
    """Makes the attributes readable from the mean token, where untrained cross-attention looks."""
    ids, said = _captions(pipe, scenes.random_attributes(TEXT_BATCH * BATCHES_PER_DATASET))
    classes = max(map(len, scenes.ATTRIBUTES)) + 1
    reader = nn.Linear(TEXT_WIDTH, len(scenes.ATTRIBUTES) * classes, device=pipe.device)

    def loss() -> Tensor:
        chosen = torch.randint(len(ids), (TEXT_BATCH,), device=pipe.device)
        logits = reader(pipe.text_encoder(ids[chosen])[0].mean(1)).float().view(-1, classes)
        targets = said[chosen].flatten() - scenes.UNSAID
        return functional.cross_entropy(logits, targets, label_smoothing=0.02)

    model = nn.ModuleList([pipe.text_encoder, reader])
    _fit("text encoder", model, [loss], time.monotonic() + seconds)


def train_vae(pipe: StableDiffusionPipeline, seconds: float) -> None:
    def loss(pictures: Tensor, batch: int) -> Tensor:
        target = pictures[torch.randint(len(pictures), (batch,), device=pictures.device)]
        posterior = pipe.vae.encode(target).latent_dist
        latents = posterior.mean + posterior.std * torch.randn_like(posterior.mean)
        error: Tensor = pipe.vae.decode(latents).sample.float() - target.float()
        divergence: Tensor = (posterior.mean**2 + posterior.var - 1 - posterior.logvar).mean() / 2
        return error.abs().mean() + 4 * error.square().mean() + 1e-3 * divergence

    losses = []
    for width, height, batch in VAE_SIZES:
        attributes = scenes.random_attributes(batch * BATCHES_PER_DATASET).to(pipe.device)
        pictures = scenes.draw(attributes, width, height).bfloat16()
        losses.append(functools.partial(loss, pictures, batch))
    _fit("vae", pipe.vae, losses, time.monotonic() + seconds)


def _encoded_scenes(pipe: StableDiffusionPipeline, width: int, height: int, batch: int) -> tuple[Tensor, Tensor]:
    """Returns unscaled latents and the text encoder's output for a new dataset."""
    attributes = scenes.random_attributes(batch * BATCHES_PER_DATASET)
    latents = [
        pipe.vae.encode(scenes.draw(part, width, height).half()).latent_dist.mean
        for part in attributes.to(pipe.device).split(batch)
    ]
    text = pipe.text_encoder(_captions(pipe, attributes)[0])[0]
    return torch.cat(latents).float(), text.bfloat16()


def train_unet(pipe: StableDiffusionPipeline, until: float) -> None:
    datasets = [_encoded_scenes(pipe, *size) for size in UNET_SIZES]
    scaling_factor = round(datasets[0][0].square().mean().rsqrt().item(), 4)
    pipe.vae.register_to_config(scaling_factor=scaling_factor)
    signal_shares = pipe.scheduler.alphas_cumprod.to(pipe.device)

    def loss(latents: Tensor, text: Tensor, batch: int) -> Tensor:
        chosen = torch.randint(len(latents), (batch,), device=latents.device)
        clean = latents[chosen] * scaling_factor
        # Scenes this plain are decided at high noise, so most of the training goes there.
        levels = torch.rand(batch, device=latents.device) ** 0.6 * len(signal_shares)
        timesteps = levels.long().clamp(max=len(signal_shares) - 1)
        share = signal_shares[timesteps].view(-1, 1, 1, 1)
        noise = torch.randn_like(clean)
        noisy = share.sqrt() * clean + (1 - share).sqrt() * noise
        velocity = share.sqrt() * noise - (1 - share).sqrt() * clean
        predicted = pipe.unet(noisy.bfloat16(), timesteps, text[chosen]).sample
        # A root for each sample keeps the large errors at pure noise from drowning the rest.
        errors: Tensor = (predicted.float() - velocity).square().mean(dim=(1, 2, 3))
        return (errors + 1e-4).sqrt().mean()

    default, *others = (
        functools.partial(loss, latents, text, batch)
        for (latents, text), (_, _, batch) in zip(datasets, UNET_SIZES, strict=True)
    )
    _fit("unet", pipe.unet, [default, default, *others], until)


def train(out: Path, seconds: float, device: str) -> None:
    until = time.monotonic() + seconds
    random.seed(0)
    torch.manual_seed(0)
    pipe = headrace.accelerate(untrained_pipeline(), device=device)
    train_vae(pipe, 0.23 * seconds)
    train_text_encoder(pipe, 0.05 * seconds)
    train_unet(pipe, until)
    print(headrace.report(pipe))
    pipe.save_pretrained(out)
    add_older_layout(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="folder for the pipeline")
    parser.add_argument("--seconds", type=float, default=104, help="time for the whole training")
    parser.add_argument("--device", default="cuda")
    train(**vars(parser.parse_args()))

"""Teaches Stable Diffusion a folder of pictures, as a LoRA: python examples/fine_tune.py FOLDER --prompt "a sketch"."""

import argparse
from pathlib import Path

import torch
from diffusers import DDPMScheduler, StableDiffusionPipeline
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image, ImageOps

import headrace

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pictures", type=Path)
parser.add_argument("--prompt", required=True, help="what the pictures show")
parser.add_argument("--model", default="stable-diffusion-v1-5/stable-diffusion-v1-5")
parser.add_argument("--out", default="lora")
parser.add_argument("--size", type=int, default=512)
parser.add_argument("--steps", type=int, default=500)
options = parser.parse_args()
paths = [path for path in sorted(options.pictures.glob("*")) if path.suffix.lower() in Image.registered_extensions()]
if not paths:
    parser.error(f"there are no pictures in {options.pictures}")

device = "cuda" if torch.cuda.is_available() else "cpu"
pipe = StableDiffusionPipeline.from_pretrained(options.model, safety_checker=None).to(device)
scheduler = DDPMScheduler.from_config(pipe.scheduler.config)
pipe.unet.requires_grad_(False).add_adapter(LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
optimizer = torch.optim.AdamW([it for it in pipe.unet.parameters() if it.requires_grad], 1e-4, fused=True)

headrace.accelerate(pipe)  # The only line that is about Headrace.

with torch.no_grad():
    text = pipe.encode_prompt(options.prompt, device, 1, False)[0]
    encoded = []
    for path in paths:
        picture = ImageOps.fit(ImageOps.exif_transpose(Image.open(path)).convert("RGB"), (options.size,) * 2)
        encoded.append(pipe.vae.encode(pipe.image_processor.preprocess(picture).to(device)).latent_dist)

for step in range(options.steps):
    clean = encoded[step % len(encoded)].sample() * pipe.vae.config.scaling_factor
    noise = torch.randn_like(clean)
    time = torch.randint(scheduler.config.num_train_timesteps, (1,), device=device)
    target = noise if scheduler.config.prediction_type == "epsilon" else scheduler.get_velocity(clean, noise, time)
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        prediction = pipe.unet(scheduler.add_noise(clean, noise, time), time, text).sample
    loss = torch.nn.functional.mse_loss(prediction.float(), target)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

pipe.save_lora_weights(options.out, get_peft_model_state_dict(pipe.unet))
print(headrace.report(pipe))

"""Seeded sequences of changes, with every step of every picture held to a plain twin's."""

import random

import diffusers
import pytest
import torch

import changes
import headrace
from changes import Twins, checkpoint, load_lora, lora, small_pipeline

pytestmark = pytest.mark.usefixtures("inference")

CHANGES_IN_A_SEQUENCE = 14


class Session:
    """Each public method makes one change, or returns False if diffusers would not take it now."""

    def __init__(self, device, seed):
        pipe = small_pipeline(device)
        self._files = {
            name: lora(pipe, seed, rank) for seed, (name, rank) in enumerate({"a": 4, "b": 4, "c": 2}.items())
        }
        pipe = diffusers.StableDiffusionControlNetPipeline.from_pipe(pipe, controlnet=changes.controlnet(pipe.unet))
        pipe.set_progress_bar_config(disable=True)
        self.twins = Twins(pipe, num_inference_steps=2, image=torch.rand(1, 3, 64, 64), size=(32, 32))
        self._device, self._random = device, random.Random(seed)
        self._loaded, self._on = [], set()

    def _toggle(self, name, turn_on, turn_off):
        self.twins.do(turn_off if name in self._on else turn_on)
        self._on ^= {name}

    def size(self):
        self.twins.settings["size"] = (8 * self._random.randint(2, 9), 8 * self._random.randint(2, 6))
        self.twins.settings["num_images_per_prompt"] = self._random.randint(1, 2)

    def checkpoint(self):
        weights = checkpoint(self.twins.plain.unet, self._random.randrange(100))
        self.twins.do(lambda pipe: pipe.unet.load_state_dict(weights))

    def add_lora(self):
        if "fused" in self._on or len(self._loaded) == len(self._files):
            return False
        self._loaded.append(name := self._random.choice(sorted(self._files.keys() - self._loaded)))
        self.twins.do(load_lora(self._files[name], name))

    def weigh_loras(self):
        if "fused" in self._on or not self._loaded:
            return False
        names = self._random.sample(self._loaded, self._random.randint(1, len(self._loaded)))
        weights = [self._random.uniform(-1, 1) for _ in names]
        self.twins.do(lambda pipe: pipe.set_adapters(names, weights))

    def scale_loras(self):
        if not self._loaded:
            return False
        self.twins.settings["cross_attention_kwargs"] = {"scale": self._random.uniform(0.1, 1)}

    def fuse_or_unfuse(self):
        if not self._loaded:
            return False
        self._toggle("fused", lambda pipe: pipe.fuse_lora(), lambda pipe: pipe.unfuse_lora())

    def unload_loras(self):
        if not self._loaded:
            return False
        self.twins.do(lambda pipe: pipe.unload_lora_weights())
        self._loaded, self._on = [], self._on - {"fused"}

    def control(self):
        self.twins.settings["controlnet_conditioning_scale"] = self._random.uniform(0, 1)
        self.twins.settings["control_guidance_end"] = self._random.choice([0.5, 1.0])

    def freeu(self):
        settings = {name: value * self._random.uniform(0.8, 1.2) for name, value in changes.FREEU.items()}
        self._toggle("freeu", lambda pipe: pipe.enable_freeu(**settings), lambda pipe: pipe.disable_freeu())

    def ip_adapter(self):
        scale = self._random.uniform(0, 1)
        self._toggle(
            "ip_adapter",
            lambda pipe: (changes.load_ip_adapter(pipe), pipe.set_ip_adapter_scale(scale)),
            lambda pipe: pipe.unload_ip_adapter(),
        )
        self.twins.settings |= {"ip_adapter_image_embeds": None}
        if "ip_adapter" in self._on:
            self.twins.settings |= changes.image_prompt(self._device)

    def offload(self):
        self._toggle(
            "offload",
            lambda pipe: pipe.enable_model_cpu_offload(device=self._device),
            lambda pipe: (pipe.remove_all_hooks(), pipe.to(self._device)),
        )

    def vae_slicing(self):
        self._toggle("slicing", lambda pipe: pipe.vae.enable_slicing(), lambda pipe: pipe.vae.disable_slicing())


@pytest.mark.parametrize("seed", range(4))
def test_random_changes(device, seed):
    session, choices, history = Session(device, seed), random.Random(seed), []
    names = [name for name in vars(Session) if not name.startswith("_")]
    session.twins.paint()
    while len(history) < CHANGES_IN_A_SEQUENCE:
        if getattr(session, name := choices.choice(names))() is not False:
            history.append(name)
            print(history)
            session.twins.paint()
    report = headrace.report(session.twins.ours.unet)
    assert report.calls == 2 * (CHANGES_IN_A_SEQUENCE + 1)
    assert report.replays >= CHANGES_IN_A_SEQUENCE // 2

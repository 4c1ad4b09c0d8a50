"""2,000 seeded, mixed calls, over which everything that the process holds must level off."""

import ctypes
import gc
import os
import random
import re
import statistics
from collections import Counter

import onnx
import pytest
import torch

import headrace
import tiny_models
from changes import FREEU, load_lora, lora, small_pipeline
from headrace import devices, programs, shelf
from headrace.api import plain, runners_of
from headrace.bench.card import MIB, used_mib
from helpers import Lambda, assert_close, assert_native
from onnx_helpers import assert_matches, normal, parse, reference_session, run_reference
from stacks import needs_the_card_alone

CALLS = 2000
CALLS_PER_SAMPLE = 100
CHECKED_PART = 0.04
# The real bounds hold hundreds of tiny plans. These are reached in the first few hundred calls.
CACHED_KERNELS, TAPES = 1500, 12
ONNX_LAYERS = 60
HOST = torch.device("cpu")

# From the second quarter's median to the last's, so over 1,000 calls.
ALLOWED_GROWTH = {
    "resident MiB": 4,
    "allocated MiB": 2,
    "device MiB": 4,
    "arena MiB": 1,
    "objects": 500,
    "plans": 4,
    "tapes": 0,
    "files": 0,
    "threads": 0,
}


class MallocCounts(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "arena a b c mapped d e used f g".split()]  # noqa: SIM905


def write_onnx(path):
    layers = " ".join(f"p{it} = MatMul(h{it}, w) h{it + 1} = Tanh(p{it})" for it in range(ONNX_LAYERS))
    text = f"(float[1, n, 64] h0) => (float[1, n, 64] h{ONNX_LAYERS}) {{ {layers} }}"
    onnx.save(parse(text, w=normal(64, 64) / 8), path)
    return path


def with_fallback(self, x, indices):
    return self.last(torch.special.bessel_j0(self.first(x)) + self.table(indices))


class Soak:
    """Each method named in WEIGHTS makes a call or a few.

    Accelerating a model again drops its caches and would hide their growth, so only the `spare` ones undergo that.
    """

    WEIGHTS = (
        ("step", 10),
        ("decode", 10),
        ("change_numbers", 3),
        ("switch_lora", 1),
        ("change_budget", 3),
        ("train", 3),
        ("fail", 6),
        ("restore", 2),
        ("run_onnx", 10),
    )

    def __init__(self, device, onnx_path):
        self.device, self.random, self.calls, self.checks = torch.device(device), random.Random(0), 0, 0
        self.pipe, self.trained = small_pipeline(device), small_pipeline(device).unet.train()
        self.loras = [lora(self.pipe, seed, rank) for seed, rank in enumerate((2, 4, 4))]
        self.has_lora = False
        self.optimizer = torch.optim.AdamW(self.trained.parameters(), lr=1e-4)
        self.spare_vae, self.spare_text = tiny_models.vae().to(device), tiny_models.text_encoder().to(device)
        layers = {"first": torch.nn.Linear(8, 8), "last": torch.nn.Linear(8, 8), "table": torch.nn.Embedding(4, 8)}
        self.mixed = Lambda(with_fallback, **layers).to(device)
        self.lasting = [self.pipe.unet, self.pipe.vae, self.trained, self.mixed]
        for model in self.lasting:
            headrace.accelerate(model)
        self.onnx_path, self.onnx_reference = onnx_path, reference_session(onnx_path)
        self.onnx = headrace.Model(onnx_path, device)

    def call(self, model, function, times=1):
        for _ in range(times):
            result = function()
        self.calls += times
        if self.random.random() < CHECKED_PART:
            # oneDNN would keep something for each size that plain meets.
            with plain(model), torch.backends.mkldnn.flags(enabled=False):
                assert_close(result, function())
            self.checks += 1

    def latents(self, longest_side):
        sides = self.random.randint(2, longest_side), self.random.randint(2, longest_side)
        return torch.randn(self.random.randint(1, 2), 4, *sides, device=self.device)

    def unet_inputs(self):
        latents = self.latents(12)
        text = torch.randn(len(latents), self.random.randint(2, 9), tiny_models.TEXT_WIDTH, device=self.device)
        return latents, torch.tensor(self.random.randrange(1000), device=self.device), text

    def step(self):
        unet, inputs = self.pipe.unet, self.unet_inputs()
        self.call(unet, lambda: unet(*inputs).sample, self.random.randint(1, 5))

    def decode(self):
        vae, latents = self.pipe.vae, self.latents(6)
        self.call(vae, lambda: vae.decode(latents).sample, self.random.randint(1, 2))

    def change_numbers(self):
        unet, (latents, _, text) = self.pipe.unet, self.unet_inputs()
        unet.enable_freeu(**{name: value * self.random.uniform(0.8, 1.2) for name, value in FREEU.items()})
        timestep = self.random.uniform(0, 999)
        self.call(unet, lambda: unet(latents, timestep, text).sample, 2)
        unet.disable_freeu()

    def switch_lora(self):
        load_lora(self.random.choice(self.loras), "style")(self.pipe)
        self.step()
        self.pipe.set_adapters("style", self.random.random())
        self.step()
        self.pipe.unload_lora_weights()

    def change_budget(self):
        vae, latents = self.spare_vae, self.latents(8)
        headrace.accelerate(vae, memory_budget=int(self.least_budget(vae, latents) * self.random.uniform(1, 2)))
        self.call(vae, lambda: vae.decode(latents).sample, 2)

    def least_budget(self, vae, latents):
        """A GPU's memory comes in pages of 2 MiB, and the weights count there. A CPU's need grows with its threads."""
        if self.device.type == "cuda":
            return 16 * MIB
        with pytest.raises(torch.OutOfMemoryError) as refusal:
            headrace.accelerate(vae, memory_budget=1024).decode(latents)
        return int(re.search(r"(\d+) bytes", str(refusal.value))[1])

    def train(self):
        inputs = self.unet_inputs()

        def gradients():
            self.optimizer.zero_grad()
            with torch.enable_grad():
                self.trained(*inputs).sample.square().mean().backward()
            return torch.cat([weight.grad.flatten() for weight in self.trained.parameters()])

        self.call(self.trained, gradients, 2)
        self.optimizer.step()

    def fail(self):
        """With a wrong shape, a wrong index after a fallback, too small a budget, or a wrong input's name."""
        latents, timestep, text = self.unet_inputs()
        x = torch.randn(self.random.randint(1, 500), 8, device=self.device)
        indices = torch.zeros(len(x), dtype=torch.int64, device=self.device)
        failures = [
            (RuntimeError, lambda: self.pipe.unet(latents, timestep, text[..., 1:])),
            (RuntimeError, lambda: self.mixed(x, torch.cat([indices, indices, indices]).view(-1, 3))),
            (headrace.Error, lambda: headrace.accelerate(self.spare_vae, memory_budget=1024).decode(latents)),
            (headrace.Error, lambda: self.onnx.run({"other": normal(1, 2, 64)})),
        ]
        kind, failure = self.random.choice(failures)
        with pytest.raises(kind):
            failure()
        self.calls += 1
        self.call(self.mixed, lambda: self.mixed(x, indices))

    def restore(self):
        """And loads the ONNX model anew, which starts and ends its threads."""
        model = headrace.accelerate(self.spare_text)
        tokens = torch.randint(tiny_models.VOCABULARY, (1, self.random.randint(2, 16)), device=self.device)
        self.call(model, lambda: model(tokens).last_hidden_state, 2)
        assert_native(model)
        headrace.restore(model)
        self.run_onnx(headrace.Model(self.onnx_path, str(self.device)))

    def run_onnx(self, model=None):
        inputs = {"h0": normal(1, self.random.randint(100, 400), 64)}
        results = (model or self.onnx).run(inputs)
        self.calls += 1
        if self.random.random() < CHECKED_PART:
            assert_matches(results, run_reference(self.onnx_reference, inputs))
            self.checks += 1

    def holdings(self):
        gc.collect()
        library = ctypes.CDLL(None)
        library.malloc_trim(0)
        library.mallinfo2.restype = MallocCounts
        malloc = library.mallinfo2()
        runners = [runner for model in self.lasting for runner in runners_of(model).values()]
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        return {
            "resident MiB": used_mib(HOST),
            "allocated MiB": (malloc.used + malloc.mapped) / MIB,
            "device MiB": used_mib(self.device) if self.device.type == "cuda" else 0,
            "arena MiB": devices.open_device(devices.indexed(self.device)).arena_bytes() / MIB,
            "objects": len(gc.get_objects()),
            "plans": sum(len(it._programs) for runner in runners for it in runner._programs.values()),
            "tapes": sum(len(runner._shelf._tapes) for runner in runners),
            "files": len(os.listdir("/proc/self/fd")),
            "threads": len(os.listdir("/proc/self/task")),
        }


@pytest.mark.usefixtures("inference")
@pytest.mark.filterwarnings("ignore:.*PyTorch runs")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_the_card_alone])])
def test_memory_is_flat_over_2000_mixed_calls(device, tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "MAX_CACHED_KERNELS", CACHED_KERNELS)
    monkeypatch.setattr(shelf, "MAX_TAPES", TAPES)
    soak, samples, done = Soak(device, write_onnx(tmp_path / "layers.onnx")), [], Counter()
    while soak.calls < CALLS:
        (action,) = soak.random.choices(*zip(*Soak.WEIGHTS, strict=True))
        getattr(soak, action)()
        done[action] += 1
        if soak.calls >= (len(samples) + 1) * CALLS_PER_SAMPLE:
            samples.append(soak.holdings())

    quarter = len(samples) // 4
    growth = {}
    for name in ALLOWED_GROWTH:
        values = [sample[name] for sample in samples]
        growth[name] = statistics.median(values[-quarter:]) - statistics.median(values[quarter : 2 * quarter])
        print(f"{name}: {growth[name]:+.1f} in", *(f"{value:.1f}" for value in values))
    print(done, soak.checks, soak.onnx.statistics, headrace.report(soak.lasting))
    assert {name: value for name, value in growth.items() if value > ALLOWED_GROWTH[name]} == {}

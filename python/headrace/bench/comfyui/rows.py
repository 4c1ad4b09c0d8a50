"""The sampling rate with Headrace's model node and without it, in one ComfyUI with its default flags."""

import statistics
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from headrace import Error
from headrace.bench.comfyui.server import Node, Server
from headrace.bench.experiments import Measurements
from headrace.bench.rows import Row, Target
from headrace.measure import relative_error

_STEPS = 20
_REPEATS = 3


@dataclass(frozen=True)
class Sampling:
    """ComfyUI's default workflow, with seeded weights and conditions."""

    stem: str
    text_width: int
    latent_shape: tuple[int, ...]

    def sides(self, server: Server) -> dict[str, Node]:
        plain = Node("UNETLoader", unet_name=server.file(self.stem), weight_dtype="default")
        return {"plain": plain, "headrace": Node("HeadraceModel", model=plain)}

    def of(self, model: Node, steps: int, seed: int = 0) -> Node:
        return Node(
            "KSampler",
            model=Node("Timed", model=model),
            positive=Node("RandomText", width=self.text_width, seed=0),
            negative=Node("RandomText", width=self.text_width, seed=1),
            latent_image=Node("RandomLatent", shape=str(list(self.latent_shape))),
            **{
                "seed": seed,
                "steps": steps,
                "cfg": 8.0,
                "sampler_name": "euler",
                "scheduler": "normal",
                "denoise": 1.0,
            },
        )


def errors(server: Server, sampling: Sampling) -> Measurements:
    """Of each side's first step, against float32 arithmetic on the same weights."""
    sides = sampling.sides(server)
    exact, _ = server.compute(sampling.of(Node("ModelComputeDtype", model=sides["plain"], dtype="fp32"), 1))
    measured: Measurements = {}
    for side, model in sides.items():
        result, state = server.compute(sampling.of(model, 1))
        measured[f"{side}_error"] = relative_error(result, exact)
    if state["fallback_ops"] or state["plain_calls"] or not state["calls"]:
        raise Error(f"the model did not run natively: {state}")
    if not measured["headrace_error"] <= max(1.5 * measured["plain_error"], 1e-4):
        raise Error(f"Headrace's error is too large: {measured}")
    return measured


def rates(server: Server, sampling: Sampling) -> Measurements:
    """Steps a second. The sides take turns, and their first run is left out."""
    sides = sampling.sides(server)
    seconds: dict[str, list[float]] = {side: [] for side in sides}
    for seed in range(_REPEATS + 1):
        for side, model in sides.items():
            seconds[side].append(server.compute(sampling.of(model, _STEPS, seed))[1]["sampling_s"])
    return {f"{side}_per_s": _STEPS / statistics.median(times[1:]) for side, times in seconds.items()}


def sampling_rates(sampling: Sampling, device: torch.device) -> Measurements:
    # Without this cache, each side's workflow would evict the other's model.
    flags = ["--cache-lru", "50", *(["--cpu"] if device.type == "cpu" else [])]
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), flags) as server:
        return errors(server, sampling) | rates(server, sampling)


def _row(name: str, title: str, sampling: Sampling, bound: float) -> Row:
    sides = "without {plain_per_s:.1f}, with {headrace_per_s:.1f} steps/s"
    target = Target(title, lambda m: m["headrace_per_s"] / m["plain_per_s"], "x", "at least", bound, sides)
    return Row(name, "cuda", (partial(sampling_rates, sampling),), (target,), needs="HEADRACE_COMFYUI")


ROWS = (
    _row("comfyui-sd15", "sampling rate, batch of 4 at 512x512", Sampling("sd15_full", 768, (4, 4, 64, 64)), 1.6),
    _row("comfyui-sdxl", "sampling rate at 768x768", Sampling("sdxl_full", 2048, (1, 4, 96, 96)), 1.4),
)

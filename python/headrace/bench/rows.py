"""The figures that Headrace is held to, and the experiments that give them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch

from headrace.bench import capped
from headrace.bench.experiments import Measurements, first_call, size_sweep, steady_call, unseen_sizes
from headrace.bench.pipeline import SDXL_PIPELINE, capped_sweep
from headrace.bench.streaming import streamed_step
from headrace.bench.video import WAN, WAN_VAE
from headrace.bench.workloads import SD15, SDXL, VAE, Size, Workload

Experiment = Callable[[torch.device], Measurements]


@dataclass(frozen=True)
class Target:
    """A figure and the bound it should reach. `sides` is a format for the measurements behind it."""

    title: str
    value: Callable[[Measurements], float]
    unit: str
    comparison: Literal["at least", "at most"]
    bound: float | None
    """None for a figure that is only reported."""
    sides: str

    @property
    def reach(self) -> str:
        return "-" if self.bound is None else f"{self.comparison} {self.bound:g}{self.unit}"

    def is_met(self, value: float) -> bool:
        if self.bound is None:
            return True
        return value >= self.bound if self.comparison == "at least" else value <= self.bound


@dataclass(frozen=True)
class Row:
    """Experiments, each run in a new process, and the targets read from their joined measurements."""

    name: str
    device: Literal["cuda", "cpu"]
    experiments: tuple[Experiment, ...]
    targets: tuple[Target, ...]
    needs: str = ""
    """An environment variable that names an outside program. Without it the row is skipped."""


_SIDES = ("plain", "headrace")
_TIMES = "plain {plain_ms:.1f}, Headrace {headrace_ms:.1f} ms"
_GPU_TIMES = "plain {plain_ms:.1f}, graphed {graphed_ms:.1f}, Headrace {headrace_ms:.1f} ms"
_SWEEP_SIDES = (1024, 1152, 1360, 1536)
_SWEEP = tuple((width, height) for width in _SWEEP_SIDES for height in _SWEEP_SIDES)
_UNSEEN = ((1152, 896), (1360, 1152))


def speed_up(title: str, baseline: str, bound: float | None, sides: str) -> Target:
    return Target(
        f"{title}, against {baseline}", lambda m: m[f"{baseline}_ms"] / m["headrace_ms"], "x", "at least", bound, sides
    )


def _activation_memory(bound: float) -> Target:
    return Target(
        "activation memory, against plain",
        lambda m: m["headrace_mib"] / m["plain_mib"],
        "x",
        "at most",
        bound,
        "plain {plain_mib:.0f}, Headrace {headrace_mib:.0f} MiB",
    )


def _sweep_peak_mib(measured: Measurements, side: str) -> float:
    return max(measured[f"{side}_first_mib"], measured[f"{side}_second_mib"])


def _streamed(name: str, workload: Workload, size: Size, budget_gib: int) -> Row:
    return Row(
        name,
        "cuda",
        (partial(streamed_step, workload, size, budget_gib * 2**30, 9),),
        (
            Target(
                f"step in {budget_gib} GiB, against the uncapped step or the link",
                lambda m: m["headrace_ms"] / m["floor_ms"],
                "x",
                "at most",
                1.25,
                "uncapped {uncapped_ms:.1f}, floor {floor_ms:.1f}, group offload {group_offload_ms:.1f}, "
                "Headrace {headrace_ms:.1f} ms",
            ),
            Target(
                "memory held, against the budget",
                lambda m: m["headrace_mib"] / m["budget_mib"],
                "x",
                "at most",
                1,
                "Headrace {headrace_mib:.0f} MiB, streaming {streamed_mib:.0f} MiB a step at {link_gb_per_s:.0f} GB/s",
            ),
        ),
    )


ROWS = (
    Row(
        "sd15",
        "cuda",
        (partial(steady_call, SD15, (512, 512), 15),),
        (speed_up("step at 512x512", "graphed", 1.6, _GPU_TIMES),),
    ),
    Row(
        "sdxl",
        "cuda",
        (partial(steady_call, SDXL, (1024, 1024), 9),),
        (speed_up("step at 1024x1024", "graphed", 1.2, _GPU_TIMES),),
    ),
    Row(
        "vae",
        "cuda",
        (partial(steady_call, VAE, (1024, 1024), 7),),
        (
            speed_up("decode at 1024x1024", "plain", 2.5, _GPU_TIMES),
            _activation_memory(0.5),
        ),
    ),
    Row(
        "vae-2048-capped",
        "cuda",
        (partial(capped.against_plain, VAE, (2048, 2048), 1 << 30),),
        (
            Target(
                "time in 1 GiB, against uncapped plain",
                lambda m: m["headrace_ms"] / m["plain_ms"],
                "x",
                "at most",
                1.5,
                _TIMES + " in {headrace_mib:.0f} MiB",
            ),
        ),
    ),
    Row(
        "vae-4096-capped",
        "cuda",
        (partial(capped.against_whole, VAE, (4096, 4096), 4 << 30),),
        (
            Target(
                "seam in 4 GiB: worst row against the median",
                lambda m: m["seam"],
                "x",
                "at most",
                2,
                "Headrace {headrace_ms:.0f} ms in {headrace_mib:.0f} MiB, {difference:.1e} from the whole decode",
            ),
        ),
    ),
    Row(
        "sdxl-start",
        "cuda",
        tuple(partial(first_call, SDXL, (1024, 1024), side) for side in _SIDES),
        (
            Target(
                "accelerate and first step, new process",
                lambda m: m["headrace_s"],
                " s",
                "at most",
                3,
                "plain {plain_s:.2f}, Headrace {headrace_s:.2f} s",
            ),
        ),
    ),
    Row(
        "sdxl-new-size",
        "cuda",
        (partial(unseen_sizes, SDXL, (1024, 1024), _UNSEEN),),
        (Target("extra time at an unseen size", lambda m: m["headrace_ms"], " ms", "at most", 100, _TIMES),),
    ),
    Row(
        "sdxl-memory",
        "cuda",
        tuple(partial(size_sweep, SDXL, VAE, _SWEEP, side) for side in _SIDES),
        (
            Target(
                "peak over 16 sizes, against plain",
                lambda m: _sweep_peak_mib(m, "headrace") / _sweep_peak_mib(m, "plain"),
                "x",
                "at most",
                1,
                "first round: plain {plain_first_mib:.0f}, Headrace {headrace_first_mib:.0f} MiB",
            ),
            Target(
                "growth in the second round",
                lambda m: m["headrace_second_mib"] - m["headrace_first_mib"],
                " MiB",
                "at most",
                0,
                "second round: plain {plain_second_mib:.0f}, Headrace {headrace_second_mib:.0f} MiB",
            ),
        ),
    ),
    Row(
        "sdxl-pipeline-capped",
        "cuda",
        (partial(capped_sweep, SDXL_PIPELINE, _SWEEP, 8 << 30, 30, 1),),
        (
            Target(
                "16 sizes in 8 GiB, against uncapped",
                lambda m: m["capped_s"] / m["uncapped_s"],
                "x",
                "at most",
                1.1,
                "uncapped {uncapped_s:.1f}, Headrace capped {capped_s:.1f} s",
            ),
        ),
    ),
    Row(
        "sdxl-pipeline-flat",
        "cuda",
        (partial(capped_sweep, SDXL_PIPELINE, _SWEEP, 8 << 30, 2, 10),),
        (
            Target(
                "growth after the second round",
                lambda m: m["growth_mib"],
                " MiB",
                "at most",
                0,
                "Headrace {headrace_mib:.0f} MiB over {pictures:.0f} pictures; host growth {host_growth_mib:.0f} MiB",
            ),
            Target(
                "the same, outside PyTorch's allocator",
                lambda m: m["own_growth_mib"],
                " MiB",
                "at most",
                0,
                "Headrace's weights, working memory and CUDA graphs",
            ),
        ),
    ),
    _streamed("sdxl-streamed", SDXL, (1024, 1024), 3),
    Row(
        "wan-vae",
        "cuda",
        (partial(steady_call, WAN_VAE, (1280, 704), 3, with_graph=False),),
        (speed_up("decode to 1280x704x33", "plain", 1.7, _TIMES), _activation_memory(0.6)),
    ),
    Row(
        "wan-vae-capped",
        "cuda",
        (partial(capped.against_plain, WAN_VAE, (1280, 704), 3 << 30),),
        (
            Target(
                "time in 3 GiB, against uncapped plain",
                lambda m: m["headrace_ms"] / m["plain_ms"],
                "x",
                "at most",
                1.5,
                _TIMES + " in {headrace_mib:.0f} MiB, and {host_mib:.0f} MiB of the host's",
            ),
        ),
    ),
    Row(
        "wan",
        "cuda",
        (partial(steady_call, WAN, (1280, 704), 5, with_graph=False),),
        (speed_up("step at 1280x704x33", "plain", 1, _TIMES),),
    ),
    _streamed("wan-streamed", WAN, (1280, 704), 4),
    Row(
        "cpu-sd15",
        "cpu",
        (partial(steady_call, replace(SD15, dtype=torch.float32), (256, 256), 5),),
        (speed_up("step at 256x256", "plain", 1.15, _TIMES),),
    ),
    Row(
        "cpu-vae",
        "cpu",
        (partial(steady_call, replace(VAE, dtype=torch.float32), (256, 256), 5),),
        (speed_up("decode at 256x256", "plain", 1.15, _TIMES),),
    ),
)

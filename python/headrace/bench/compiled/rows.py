"""The figures against torch.compile."""

from dataclasses import replace
from functools import partial
from typing import Literal

import torch

from headrace.bench.compiled.experiments import steady_call, whole_picture
from headrace.bench.experiments import Measurements
from headrace.bench.flux import FLUX
from headrace.bench.pipeline import SDXL_PIPELINE
from headrace.bench.rows import Row, Target, speed_up
from headrace.bench.stages import GIB, Staged
from headrace.bench.video import WAN
from headrace.bench.workloads import SD15, SDXL, VAE, Size, Workload

_PAIR = "compiled {compiled_ms:.1f}, Headrace {headrace_ms:.1f} ms"
_TIMES = "plain {plain_ms:.1f}, " + _PAIR
# For a context, activations and CUDA graphs; and then for the float32 reference's activations.
_HELD_BYTES, _MEASURING_BYTES = 2 * GIB, 6 * GIB


def _sizes_bytes(parameter_count: int, dtype: torch.dtype) -> tuple[int, int]:
    """A model is built in float32. Measuring adds a plain copy and Headrace's."""
    return 4 * parameter_count + _HELD_BYTES, 2 * dtype.itemsize * parameter_count + _MEASURING_BYTES


def _other_percent(measured: Measurements) -> float:
    """By the kernels' own times, or by what the three kinds leave of the step, gaps included: the larger."""
    main_ms = measured["kernels_ms"] - measured["other_ms"]
    return 100 * (1 - main_ms / max(measured["kernels_ms"], measured["headrace_ms"]))


_FOR_INFORMATION = (
    Target(
        "compiled side's first call",
        lambda m: m["compiled_first_s"],
        " s",
        "at least",
        None,
        "compiled {compiled_first_s:.0f} s with {compiled_lapses:.0f} lapses, Headrace {headrace_first_s:.2f} s",
    ),
    Target(
        "time, against the arithmetic floor",
        lambda m: m["headrace_ms"] / m["floor_ms"],
        "x",
        "at most",
        None,
        "{tflop:.3g} TFLOP at {ceiling_tflop_per_s:.3g} TFLOP/s: {floor_ms:.1f}, Headrace {headrace_ms:.1f} ms",
    ),
)
_OTHER = Target(
    "time outside products, convolutions and attention",
    _other_percent,
    "%",
    "at most",
    12,
    "other kernels {other_ms:.1f}, all kernels {kernels_ms:.1f}, Headrace's step {headrace_ms:.1f} ms",
)
_MEMORY = Target(
    "activation memory, against compiled",
    lambda m: m["headrace_mib"] / m["compiled_mib"],
    "x",
    "at most",
    1,
    "compiled {compiled_mib:.0f}, Headrace {headrace_mib:.0f} MiB",
)


def _row(
    name: str, device: Literal["cuda", "cpu"], workload: Workload, size: Size, repeats: int, *targets: Target
) -> Row:
    sizes_bytes = _sizes_bytes(workload.parameter_count, workload.dtype)
    experiment = Staged(partial(steady_call, workload, size, repeats), *sizes_bytes)
    return Row(name, device, (experiment,), (*targets, *_FOR_INFORMATION))


def _ahead(title: str, bound: float) -> Target:
    return speed_up(title, "compiled", bound, _TIMES)


def _on_cpu(name: str, workload: Workload, title: str) -> Row:
    targets = speed_up(title, "plain", 1.3, _TIMES), _ahead(title, 1)
    return _row(name, "cpu", replace(workload, dtype=torch.float32), (512, 512), 3, *targets)


# Neighbours compile side by side, so the slow ones come together and the large ones last.
ROWS = (
    _row("compiled-sd15", "cuda", SD15, (512, 512), 25, _ahead("step at 512x512, batch 2", 1.25)),
    _row("compiled-sd15-8", "cuda", replace(SD15, batch=8), (512, 512), 15, _ahead("step at 512x512, batch 8", 1.25)),
    _row("compiled-sdxl", "cuda", SDXL, (1024, 1024), 15, _ahead("step at 1024x1024", 1.25), _OTHER),
    _row("compiled-sdxl-1360", "cuda", SDXL, (1360, 1152), 15, _ahead("step at 1360x1152", 1.25)),
    _row("compiled-vae", "cuda", VAE, (1024, 1024), 15, _ahead("decode at 1024x1024", 1.6), _MEMORY),
    Row(
        "compiled-picture",
        "cuda",
        (
            Staged(
                partial(whole_picture, SDXL_PIPELINE, (1024, 1024), 30, 3),
                *_sizes_bytes(SDXL_PIPELINE.parameter_count, SDXL.dtype),
            ),
        ),
        (speed_up("SDXL picture at 1024x1024, 30 steps", "compiled", 1.2, _PAIR), *_FOR_INFORMATION),
    ),
    _row("compiled-wan", "cuda", WAN, (1280, 704), 7, _ahead("step at 1280x704x33", 1.1)),
    _row("compiled-flux", "cuda", FLUX, (1024, 1024), 7, _ahead("step at 1024x1024", 1.1)),
    _on_cpu("cpu-compiled-sd15", SD15, "step at 512x512"),
    _on_cpu("cpu-compiled-vae", VAE, "decode at 512x512"),
)

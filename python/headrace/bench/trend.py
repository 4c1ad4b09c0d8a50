"""Whether any picture size is much slower than its arithmetic explains."""

import statistics
from collections.abc import Sequence
from functools import partial

import torch

import headrace
from headrace import Error
from headrace.bench.arithmetic import count_flops
from headrace.bench.experiments import Measurements, check_afterwards, median_ms
from headrace.bench.rows import Row, Target
from headrace.bench.stages import GIB, Measure, Staged
from headrace.bench.workloads import SDXL, Size, Workload
from headrace.measure import timed

_WARM_UP_CALLS = 3
# A float32 reference at a new size takes seconds.
_CHECKED_SIZES = 4
_COMMON_SIZES = ((512, 512), (768, 768), (1024, 1024), (1152, 896), (832, 1216), (1344, 768), (1360, 1152))
# Multiples of 8, which is all that the pipeline asks. Half of the sides have an odd count of latents.
_AWKWARD_SIZES = tuple((520 + 32 * index + 8 * (index % 2), 520 + 24 * (index * 11 % 43)) for index in range(32))
SIZES = (*_COMMON_SIZES, *_AWKWARD_SIZES, (1536, 1536))


def deviations(flops: Sequence[float], times: Sequence[float]) -> list[float]:
    """Each time's relative distance from the least-squares line of time on FLOPs."""
    slope, intercept = statistics.linear_regression(flops, times)
    return [time / (intercept + slope * count) - 1 for count, time in zip(flops, times, strict=True)]


def many_sizes(
    workload: Workload, warm_size: Size, sizes: Sequence[Size], repeats: int, device: torch.device
) -> Measure:
    """The first call and a warm one at each size. The sizes furthest from the trend are held to the fidelity rule."""
    flops = count_flops(workload, sizes)

    def measure() -> Measurements:
        model = headrace.accelerate(workload.build(device), device=str(device))
        median_ms({"warm": partial(workload.call, model, workload.inputs(warm_size, device))}, _WARM_UP_CALLS, device)
        measured: Measurements = {}
        times, extras, results = [], [], []
        for (width, height), count in zip(sizes, flops, strict=True):
            inputs = workload.inputs((width, height), device)
            call = partial(workload.call, model, inputs)
            result, first_s = timed(call, device)
            if not result.isfinite().all():
                raise Error(f"the result at {width}x{height} is not finite")
            times.append(median_ms({"later": call}, repeats, device)["later_ms"])
            extras.append(1e3 * first_s - times[-1])
            results.append((inputs, result))
            figures = {"ms": times[-1], "extra_ms": extras[-1], "tflop": count / 1e12}
            measured |= {f"{width}x{height}_{name}": value for name, value in figures.items()}
        off = deviations(flops, times)
        furthest = sorted(range(len(sizes)), key=lambda index: -abs(off[index]))[:_CHECKED_SIZES]
        measured |= {"worst_off": off[furthest[0]], "worst_ms": times[furthest[0]]}
        measured |= {"worst_width": sizes[furthest[0]][0], "worst_height": sizes[furthest[0]][1]}
        measured |= {"worst_extra_ms": max(extras), "median_extra_ms": statistics.median(extras)}
        return measured | check_afterwards(workload, model, [results[index] for index in furthest])

    return measure


ROWS = (
    Row(
        "sdxl-sizes",
        "cuda",
        (Staged(partial(many_sizes, SDXL, (640, 640), SIZES, 7), 0, 18 * GIB),),
        (
            Target(
                f"furthest of {len(SIZES)} sizes from the trend of time on FLOPs",
                lambda m: 100 * abs(m["worst_off"]),
                "%",
                "at most",
                20,
                "Headrace {worst_ms:.1f} ms at {worst_width:.0f}x{worst_height:.0f}: {worst_off:+.0%}",
            ),
            Target(
                "extra time at an unseen size, the worst of those",
                lambda m: m["worst_extra_ms"],
                " ms",
                "at most",
                100,
                "Headrace's median {median_extra_ms:.0f} ms",
            ),
        ),
    ),
)

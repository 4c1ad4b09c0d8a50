"""How much arithmetic a workload is, counted apart from the engine, and how near a call comes to that alone."""

from collections.abc import Sequence

import torch
from torch.utils.flop_counter import FlopCounterMode

import headrace
from headrace import Error
from headrace.bench.experiments import Call, Measurements
from headrace.bench.workloads import Size, Workload

_META = torch.device("meta")


def count_flops(workload: Workload, sizes: Sequence[Size]) -> list[int]:
    """Of the plain model's products, convolutions and attention, for a call at each size. Nothing is computed."""
    with _META:
        model = workload.construct().eval().requires_grad_(False).to(workload.dtype)
    counts = []
    for size in sizes:
        with FlopCounterMode(display=False) as counter:
            workload.call(model, workload.inputs(size, _META))
        counts.append(counter.get_total_flops())
    return counts


def floor_and_shares(call: Call, flops: int, device: torch.device) -> Measurements:
    """The time of `flops` at the rate of a large product, and of the call's kernels, each timed alone."""
    with headrace.profiling(repeats=5 if device.type == "cuda" else 1) as breakdown:
        call()
    if not (rate := breakdown.ceiling_flops_per_second):
        raise Error("the device has too little memory left to measure its rate of arithmetic")
    return {
        "tflop": flops / 1e12,
        "ceiling_tflop_per_s": rate / 1e12,
        "floor_ms": 1e3 * flops / rate,
        "kernels_ms": 1e3 * breakdown.seconds,
        "other_ms": 1e3 * breakdown.seconds * breakdown.share("other"),
    }

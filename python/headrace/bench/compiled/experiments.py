"""Plain, compiled and Headrace in one process. Setting up compiles; the function that it returns measures."""

import copy
from functools import partial
from typing import Any

import torch

import headrace
from headrace import Error
from headrace.bench.arithmetic import count_flops, floor_and_shares
from headrace.bench.compiled.recipes import compile_in_place, warm_up
from headrace.bench.experiments import Call, Measurements, median_ms, peak_mib
from headrace.bench.fidelity import Reference, require_native
from headrace.bench.pipeline import Pipeline, paint
from headrace.bench.stages import Measure
from headrace.bench.workloads import Size, Workload
from headrace.measure import relative_error, timed

# The fidelity rule is ours to keep. The baseline need only show that it computes the same model.
_BASELINE_LEEWAY = 4


def steady_call(workload: Workload, size: Size, repeats: int, device: torch.device) -> Measure:
    """Time and working memory of a warm call. The weights are seeded, so each side's are the same."""
    (flops,) = count_flops(workload, [size])
    compiled_model, inputs = workload.build(device), workload.inputs(size, device)
    compile_in_place(workload, compiled_model)
    compiled = partial(workload.call, compiled_model, inputs)
    compiling = warm_up(compiled, device)

    def measure() -> Measurements:
        plain_model = workload.build(device)
        reference = Reference(workload, plain_model, inputs)
        model = copy.deepcopy(plain_model)
        ours = partial(workload.call, model, inputs)
        first_s = timed(lambda: (headrace.accelerate(model, device=str(device)), ours()), device)[1]
        measured = compiling | {"headrace_first_s": first_s, "error_limit": reference.limit}
        # CUDA graphs hide their memory from PyTorch's counts, and only the decode is compiled without them.
        measured |= {"compiled_mib": peak_mib("compiled", compiled, device)}
        measured |= {"headrace_mib": peak_mib("headrace", ours, device)}
        measured["compiled_error"] = reference.check("compiled", compiled(), _BASELINE_LEEWAY)
        measured["headrace_error"] = reference.check("Headrace", ours())
        require_native(model)
        calls = {"plain": partial(workload.call, plain_model, inputs), "compiled": compiled, "headrace": ours}
        return measured | median_ms(calls, repeats, device) | floor_and_shares(ours, flops, device)

    return measure


def whole_picture(workload: Pipeline, size: Size, steps: int, repeats: int, device: torch.device) -> Measure:
    """From a prompt to a PIL image. The baseline's UNet and VAE are compiled, and its text encoders are plain."""
    parts = {"unet": workload.unet, "vae": workload.vae}
    flops = steps * count_flops(workload.unet, [size])[0] + count_flops(workload.vae, [size])[0]
    compiled_pipe = workload.build(device)
    for name, part in parts.items():
        compile_in_place(part, getattr(compiled_pipe, name))

    def painting(pipe: Any) -> Call:
        return lambda: pipe(**workload.settings(size, steps)).images

    compiling = warm_up(painting(compiled_pipe), device)

    def measure() -> Measurements:
        pipe = workload.build(device)
        inputs = {name: part.inputs(size, device) for name, part in parts.items()}
        references = {name: Reference(part, getattr(pipe, name), inputs[name]) for name, part in parts.items()}
        first_s = timed(lambda: painting(headrace.accelerate(pipe))(), device)[1]
        pictures = paint(pipe, size, steps), paint(compiled_pipe, size, steps)
        if not all(picture.isfinite().all() for picture in pictures):
            raise Error("a picture is not finite")
        measured = median_ms({"compiled": painting(compiled_pipe), "headrace": painting(pipe)}, repeats, device)
        calls = {name: partial(part.call, getattr(pipe, name), inputs[name]) for name, part in parts.items()}
        for name in parts:
            measured[f"{name}_headrace_error"] = references[name].check("Headrace", calls[name]())
            require_native(getattr(pipe, name))
        rated = floor_and_shares(calls["unet"], flops, device)
        measured |= {name: rated[name] for name in ("tflop", "ceiling_tflop_per_s", "floor_ms")}
        return measured | compiling | {"headrace_first_s": first_s, "difference": relative_error(*pictures)}

    return measure

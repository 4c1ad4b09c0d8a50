"""The experiments behind the figures. Each expects a process of its own, with gradients off."""

import copy
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor, nn

import headrace
from headrace import Error
from headrace.bench.card import used_mib
from headrace.bench.fidelity import Reference, require_native
from headrace.bench.workloads import Inputs, Size, Workload
from headrace.breakdown import Breakdown
from headrace.measure import PeakMemory, timed

Measurements = dict[str, float]
Call = Callable[[], Tensor]

BREAKDOWNS: ContextVar[list[Breakdown]] = ContextVar("breakdowns")
"""If set, it gets one for each call of Headrace's that is timed against others."""

_LATER_STEPS = 5
_STEPS_PER_PICTURE = 2  # The second use of a plan records its CUDA graph, which takes memory too.


def graphed(call: Call) -> Call:
    """Returns a warmed-up plain call as a CUDA graph."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()  # Libraries set up their workspace for a stream on first use.
    with torch.cuda.graph(graph, stream=stream):
        result = call()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def median_ms(calls: Mapping[str, Call], repeats: int, device: torch.device) -> Measurements:
    """The sides take turns, so that a change in the machine's load falls on all alike."""
    rounds = [[timed(call, device)[1] for call in calls.values()] for _ in range(repeats)]
    if (breakdowns := BREAKDOWNS.get(None)) is not None and (ours := calls.get("headrace") or calls.get("vulkan")):
        with headrace.profiling() as breakdown:
            ours()
        breakdowns += [breakdown] if breakdown.launches else []
    return {
        f"{side}_ms": 1e3 * statistics.median(seconds)
        for side, seconds in zip(calls, zip(*rounds, strict=True), strict=True)
    }


def peak_mib(side: str, call: Call, device: torch.device) -> float:
    with PeakMemory(device, arena=side == "headrace") as memory:
        call()
        call()
    return memory.bytes / 2**20


def check_afterwards(workload: Workload, model: nn.Module, results: Sequence[tuple[Inputs, Tensor]]) -> Measurements:
    """Checks results whose check would have warmed the process up. Leaves the model plain."""
    require_native(model)
    headrace.restore(model)
    errors = []
    for inputs, result in results:
        reference = Reference(workload, model, inputs)
        errors.append((reference.check("Headrace", result), reference.limit))
    error, limit = max(errors, key=lambda pair: pair[0] / pair[1])
    return {"headrace_error": error, "error_limit": limit}


def steady_call(
    workload: Workload, size: Size, repeats: int, device: torch.device, with_graph: bool = True
) -> Measurements:
    """Time and working memory of a warm call: plain, Headrace and, on a GPU if wanted, graphed plain."""
    plain_model = workload.build(device)
    inputs = workload.inputs(size, device)
    reference = Reference(workload, plain_model, inputs)
    model = headrace.accelerate(copy.deepcopy(plain_model), device=str(device))
    calls: dict[str, Call] = {
        "plain": partial(workload.call, plain_model, inputs),
        "headrace": partial(workload.call, model, inputs),
    }
    measured = {f"{side}_mib": peak_mib(side, call, device) for side, call in calls.items()}
    if with_graph and device.type == "cuda":
        calls["graphed"] = graphed(calls["plain"])
    measured |= {f"{side}_error": reference.check(side, call()) for side, call in calls.items()}
    require_native(model)
    return measured | {"error_limit": reference.limit} | median_ms(calls, repeats, device)


def first_call(workload: Workload, size: Size, side: str, device: torch.device) -> Measurements:
    """Time from a loaded model to its first result, for the side "plain" or "headrace"."""
    model = workload.build(device)
    inputs = workload.inputs(size, device)

    def start() -> Tensor:
        if side == "headrace":
            headrace.accelerate(model, device=str(device))
        return workload.call(model, inputs)

    result, seconds = timed(start, device)
    checked = check_afterwards(workload, model, [(inputs, result)]) if side == "headrace" else {}
    return {f"{side}_s": seconds} | checked


def unseen_sizes(workload: Workload, warm_size: Size, sizes: Sequence[Size], device: torch.device) -> Measurements:
    """How much longer the first call at a new size takes than later ones: the worst of `sizes`."""

    def extra_ms(model: nn.Module) -> tuple[float, list[tuple[Inputs, Tensor]]]:
        median_ms({"warm": partial(workload.call, model, workload.inputs(warm_size, device))}, 3, device)
        extras, results = [], []
        for size in sizes:
            inputs = workload.inputs(size, device)
            call = partial(workload.call, model, inputs)
            result, seconds = timed(call, device)
            extras.append(1e3 * seconds - median_ms({"later": call}, _LATER_STEPS, device)["later_ms"])
            results.append((inputs, result))
        return max(extras), results

    model = workload.build(device)
    plain_model = copy.deepcopy(model)
    # Headrace goes first, so that plain cannot warm up a library for it.
    headrace_ms, results = extra_ms(headrace.accelerate(model, device=str(device)))
    plain_ms, _ = extra_ms(plain_model)
    return {"plain_ms": plain_ms, "headrace_ms": headrace_ms} | check_afterwards(workload, model, results)


def size_sweep(unet: Workload, vae: Workload, sizes: Sequence[Size], side: str, device: torch.device) -> Measurements:
    """Peak memory while making a picture at each size, and then doing it all again."""
    workloads = {"unet": unet, "vae": vae}
    models = {name: workload.build(device) for name, workload in workloads.items()}
    torch.cuda.empty_cache()  # Drops the float32 weights that the models were built from.
    if side == "headrace":
        for model in models.values():
            headrace.accelerate(model, device=str(device))

    measured = {f"{side}_loaded_mib": used_mib(device)}
    last_results = {}
    for round_name in ("first", "second"):
        most_mib = 0.0
        for size in sizes:
            for name in ["unet"] * _STEPS_PER_PICTURE + ["vae"]:
                result = workloads[name].call(models[name], workloads[name].inputs(size, device))
                most_mib = max(most_mib, used_mib(device))
                last_results[name] = result.cpu()
                del result
                if not last_results[name].isfinite().all():
                    raise Error(f"the {name} gave values that are not finite at {size[0]}x{size[1]}")
        measured[f"{side}_{round_name}_mib"] = most_mib

    if side == "headrace":
        for name, workload in workloads.items():
            results = [(workload.inputs(sizes[-1], device), last_results[name].to(device))]
            checked = check_afterwards(workload, models[name], results)
            measured |= {f"{name}_{key}": value for key, value in checked.items()}
    return measured

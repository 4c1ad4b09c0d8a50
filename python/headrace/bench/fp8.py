"""What `precision="fp8"` gains, and what it loses."""

import copy
from functools import partial

import torch

import headrace
from headrace import Error, api
from headrace.bench.experiments import Call, Measurements, median_ms
from headrace.bench.fidelity import Reference, require_native
from headrace.bench.flux import FLUX
from headrace.bench.rows import Row, Target, speed_up
from headrace.bench.video import WAN
from headrace.bench.workloads import Size, Workload
from headrace.measure import relative_error

# fp8 keeps 4 bits where bfloat16 keeps 8, so the fidelity rule's limit is that much wider.
_LEEWAY = 16


def fp8_step(workload: Workload, size: Size, repeats: int, device: torch.device) -> Measurements:
    """A warm call: plain, and Headrace's in the model's own precision and in fp8."""
    plain_model, inputs = workload.build(device), workload.inputs(size, device)
    reference = Reference(workload, plain_model, inputs)
    # The copies share the weights, or three of Flux would not fit.
    shared = {id(weight): weight for weight in plain_model.parameters()}
    models = {
        "plain": plain_model,
        "exact": headrace.accelerate(copy.deepcopy(plain_model, dict(shared))),
        "headrace": headrace.accelerate(copy.deepcopy(plain_model, dict(shared)), precision="fp8"),
    }
    calls: dict[str, Call] = {side: partial(workload.call, model, inputs) for side, model in models.items()}
    measured = {
        f"{side}_error": reference.check(side, call(), _LEEWAY if side == "headrace" else 1)
        for side, call in calls.items()
    }
    require_native(models["headrace"])
    if not api.fp8_launches(models["headrace"]):
        raise Error("no kernel ran in fp8, which this GPU lacks")
    calls["exact"]()  # Each side's second call records its CUDA graph.
    measured["difference"] = relative_error(calls["headrace"](), calls["plain"]())
    return measured | median_ms(calls, repeats, device)


def _row(name: str, workload: Workload, size: Size, bound: float | None) -> Row:
    times = "plain {plain_ms:.1f}, Headrace {exact_ms:.1f}, in fp8 {headrace_ms:.1f} ms"
    error = Target(
        "its error, against plain's",
        lambda m: m["headrace_error"] / m["plain_error"],
        "x",
        "at most",
        None,
        "from float32: plain {plain_error:.1e}, Headrace {exact_error:.1e}, in fp8 {headrace_error:.1e}",
    )
    return Row(
        name, "cuda", (partial(fp8_step, workload, size, 7),), (speed_up("step in fp8", "plain", bound, times), error)
    )


ROWS = (_row("fp8-wan", WAN, (1280, 704), 2), _row("fp8-flux", FLUX, (1024, 1024), None))

"""The experiment behind the figures for a model whose weights do not fit on the card."""

from functools import partial

import torch
from torch import nn

import headrace
from headrace import Error
from headrace.bench.card import accelerated_within
from headrace.bench.experiments import Measurements, median_ms
from headrace.bench.fidelity import Reference, require_native
from headrace.bench.workloads import Size, Workload

_LINK_PROBE_BYTES = 256 * 2**20
_WARM_UP_CALLS = 2  # The second use of a plan records its CUDA graphs.
_OFFLOADED_REPEATS = 3


def _link_bytes_per_ms(device: torch.device) -> float:
    source = torch.empty(_LINK_PROBE_BYTES, dtype=torch.uint8, pin_memory=True)
    copy = partial(torch.empty_like(source, device=device).copy_, source, non_blocking=True)
    return _LINK_PROBE_BYTES / median_ms({"copy": copy}, 5, device)["copy_ms"]


def _offload_by_groups(model: nn.Module, device: torch.device) -> None:
    """Leaf by leaf with prefetching, the setting that suits any model and needs the least memory."""
    from diffusers.hooks import apply_group_offloading

    apply_group_offloading(model, device, offload_type="leaf_level", use_stream=True, record_stream=True)


def streamed_step(
    workload: Workload, size: Size, budget_bytes: int, repeats: int, device: torch.device
) -> Measurements:
    """A warm call on a card that has only the budget free, beside the uncapped call and diffusers' group offload.

    `floor_ms` is the longer of the uncapped call and the time that the link needs for the bytes that do not fit: the
    uncapped call's weights and working memory, less the budget. `weights_floor_ms` leaves the working memory out.
    """
    model = workload.build(device)
    inputs = workload.inputs(size, device)
    reference = Reference(workload, model, inputs)

    def warm_ms(side: str, model: nn.Module, count: int) -> Measurements:
        call = partial(workload.call, model, inputs)
        for _ in range(_WARM_UP_CALLS):
            call()
        return median_ms({side: call}, count, device)

    measured = warm_ms("uncapped", headrace.accelerate(model), repeats)
    link_rate = _link_bytes_per_ms(device)
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    for name, needed_bytes in (("floor_ms", headrace.report(model).peak_bytes), ("weights_floor_ms", weight_bytes)):
        measured[name] = max(measured["uncapped_ms"], (needed_bytes - budget_bytes) / link_rate)
    del model

    def check(model: nn.Module) -> None:
        reference.check("Headrace", workload.call(model, inputs))

    with accelerated_within(partial(workload.build, device), check, budget_bytes, device) as (model, held_mib):
        measured |= warm_ms("headrace", model, repeats)
        result = workload.call(model, inputs)
        measured |= {"headrace_mib": held_mib(), "budget_mib": budget_bytes / 2**20, "link_gb_per_s": link_rate / 1e6}
    require_native(model)
    report = headrace.report(model)
    if not report.streamed_bytes:
        raise Error(f"{type(model).__name__} fitted without streaming, so this measures nothing")
    measured["streamed_mib"] = report.streamed_bytes / report.calls / 2**20
    measured |= {"headrace_error": reference.check("Headrace", result), "error_limit": reference.limit}

    _offload_by_groups(headrace.restore(model.cpu()), device)
    return measured | warm_ms("group_offload", model, _OFFLOADED_REPEATS)

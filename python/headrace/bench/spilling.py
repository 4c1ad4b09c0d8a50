"""The spilling allocator's rows. The models are plain: nothing here is accelerated."""

import statistics
from functools import partial

import torch

from headrace import Error, spill
from headrace.bench.alternation import TimedCall, alternate, paired_ratio
from headrace.bench.card import MIB, card_with_only
from headrace.bench.experiments import Measurements
from headrace.bench.rows import Row, Target
from headrace.bench.video import WAN_VAE
from headrace.bench.workloads import SDXL, Size, Workload
from headrace.measure import relative_error, timed

_WARM_UP_CALLS = 3


def _roomy_call(workload: Workload, size: Size, spills: bool, device: torch.device) -> TimedCall:
    if spills:
        spill.enable()
    if device.type == "cuda" and spill.is_enabled() != spills:
        raise Error("both sides would have the same allocator")
    torch.set_grad_enabled(False)
    call = partial(workload.call, workload.build(device), workload.inputs(size, device))
    if not all(call().isfinite().all() for _ in range(_WARM_UP_CALLS)):
        raise Error("the result is not finite")
    if spill.status().peak_spilled_bytes:
        raise Error("this row needs room to spare, but the card was full")
    return lambda: timed(call, device)[1]


def roomy_calls(workload: Workload, size: Size, rounds: int, device: torch.device) -> Measurements:
    """Warm calls with room to spare, on PyTorch's allocator and on ours. A process can have only one."""
    sides = {side: partial(_roomy_call, workload, size, side == "headrace", device) for side in ("torch", "headrace")}
    seconds = alternate(sides, rounds)
    ratio, least, most = paired_ratio(seconds["headrace"], seconds["torch"])
    medians = {f"{side}_ms": 1e3 * statistics.median(times) for side, times in seconds.items()}
    return medians | {"ratio": ratio, "least_ratio": least, "most_ratio": most}


def cramped_call(workload: Workload, size: Size, share: float, device: torch.device) -> Measurements:
    """A call with room to spare, and twice more on a card that holds only `share` of its weights and activations."""
    spill.enable()
    call = partial(workload.call, workload.build(device), workload.inputs(size, device))
    torch.cuda.reset_peak_memory_stats(device)
    expected = call().cpu()
    needed_bytes = torch.cuda.max_memory_allocated(device)
    measured = {"roomy_s": timed(call, device)[1], "needed_mib": needed_bytes / MIB}
    torch.cuda.empty_cache()
    card_bytes = int(share * needed_bytes)
    with card_with_only(card_bytes - torch.cuda.memory_reserved(device), device):
        for name in ("first_s", "cramped_s"):
            result, measured[name] = timed(call, device)
            measured["difference"] = max(relative_error(result.cpu(), expected), measured.get("difference", 0.0))
            del result
    if not (spilled_bytes := spill.status().peak_spilled_bytes):
        raise Error("nothing spilled, so the card was not too small")
    return measured | {
        "card_mib": card_bytes / MIB,
        "spilled_mib": spilled_bytes / MIB,
        "slowdown": measured["cramped_s"] / measured["roomy_s"],
    }


ROWS = (
    Row(
        "spill-sdxl",
        "cuda",
        (partial(roomy_calls, SDXL, (1024, 1024), 150),),
        (
            Target(
                "plain step with room to spare, against torch's allocator",
                lambda m: m["ratio"],
                "x",
                "at most",
                1.02,
                "torch {torch_ms:.1f}, Headrace {headrace_ms:.1f} ms; 95%: {least_ratio:.3f} to {most_ratio:.3f}x",
            ),
        ),
    ),
    Row(
        "spill-wan-vae",
        "cuda",
        (partial(cramped_call, WAN_VAE, (1280, 704), 0.8),),
        (
            Target(
                "plain decode on a card 20% too small: difference",
                lambda m: m["difference"],
                "",
                "at most",
                0,
                "roomy {roomy_s:.2f}, spilling {spilled_mib:.0f} MiB {cramped_s:.2f} s: {slowdown:.1f}x slower",
            ),
        ),
    ),
)

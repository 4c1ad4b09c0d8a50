"""What "compiled" means for each kind of model: the settings that diffusers recommends, short of `max-autotune`."""

from typing import Any

import torch

from headrace import Error
from headrace.bench.experiments import Call, Measurements
from headrace.bench.workloads import Decode, Denoise, Workload
from headrace.measure import timed

# `reduce-overhead` runs a graph once as it is, then records it, and only then replays it.
_WARM_UP_CALLS = 2


def compile_in_place(workload: Workload, model: Any) -> None:
    if isinstance(workload, Denoise):
        model.fuse_qkv_projections()
        model.to(memory_format=torch.channels_last).compile(mode="reduce-overhead")
    elif isinstance(workload, Decode):
        model.to(memory_format=torch.channels_last).decode = torch.compile(model.decode)
    else:
        model.compile_repeated_blocks()


def warm_up(call: Call, device: torch.device) -> Measurements:
    """Times the first call, and counts the lapses that would make the baseline slower than it should be."""
    from torch._dynamo.utils import counters

    counters.clear()
    first_s = timed(call, device)[1]
    if not counters["stats"]["unique_graphs"]:
        raise Error("torch.compile compiled nothing, so there is no baseline; is TORCHDYNAMO_DISABLE set?")
    skipped_cuda_graphs = 0
    if device.type == "cuda":
        for _ in range(_WARM_UP_CALLS):
            call()
        skipped_cuda_graphs = counters["inductor"]["cudagraph_skips"]
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()  # Others are waiting for the memory.
    return {"compiled_first_s": first_s, "compiled_lapses": counters["graph_break"].total() + skipped_cuda_graphs}

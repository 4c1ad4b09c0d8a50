"""What each process of test_distributed.py runs: every way of sharing a training, accelerated and plain."""

import copy
import json
import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

import headrace
from headrace.gradients import program
from headrace.measure import relative_error

STEPS = 6
ACCUMULATED = 2


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Flatten()),
        *(nn.Linear(72, 15), nn.LayerNorm(15), nn.GELU(), nn.Linear(15, 3)),
    )


def loss_of(model, step):
    generator = torch.Generator().manual_seed(100 * torch.distributed.get_rank() + step)
    return model(torch.randn(4, 3, 5, 5, generator=generator)).sin().mean()


def with_ddp(model, before, after):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATED)
    shared, optimizer = accelerator.prepare(before(model), torch.optim.SGD(model.parameters(), 0.5))
    assert isinstance(after(shared), nn.parallel.DistributedDataParallel)
    for step in range(STEPS):
        with accelerator.accumulate(shared):
            accelerator.backward(loss_of(shared, step))
            optimizer.step()
            optimizer.zero_grad()


def with_deepspeed(model, before, after, stage):
    import deepspeed

    # Otherwise it compiles a transport of its own.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": ACCUMULATED}
    config |= {"zero_optimization": {"stage": stage, "reduce_bucket_size": 256, "allgather_bucket_size": 256}}
    config |= {"zero_allow_untested_optimizer": True}
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    engine = after(deepspeed.initialize(model=before(model), optimizer=optimizer, config=config)[0])
    for step in range(STEPS):
        engine.backward(loss_of(engine, step))
        engine.step()


def compare(train, *options):
    start, results = network(), {}

    def trained(before, after):
        model = copy.deepcopy(start)
        train(model, before, after, *options)
        changes = [new - old for new, old in zip(model.parameters(), start.parameters(), strict=True)]
        return model, torch.cat([change.detach().flatten() for change in changes])

    def unchanged(model):
        return model

    _, expected = trained(unchanged, unchanged)
    for when, ways in {"before": (headrace.accelerate, unchanged), "after": (unchanged, headrace.accelerate)}.items():
        model, change = trained(*ways)
        mean, report = change / 2, headrace.report(model)
        torch.distributed.all_reduce(mean)
        results[when] = {
            "error": relative_error(change, expected),
            "disagreement": relative_error(change, mean),
            "change": float(change.norm()),
            "counts": [report.backward_passes, report.plain_calls, report.fallback_ops.total()],
            "replays": report.replays,
            "notes": list(report.notes),
        }
    return results


if __name__ == "__main__":
    program.LEAST_BUCKET_BYTES = 1
    results = {"ddp": compare(with_ddp)} | {f"zero{stage}": compare(with_deepspeed, stage) for stage in range(3)}
    if torch.distributed.get_rank() == 0:
        Path(sys.argv[1]).write_text(json.dumps(results))
    torch.distributed.barrier()
    # A thread of gloo's may still be dropping its last tensor, and that aborts a Python that is shutting down.
    os._exit(0)

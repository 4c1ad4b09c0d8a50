"""The figures that fine-tuning is held to."""

from functools import partial

from headrace.bench.pipeline import SDXL_PIPELINE
from headrace.bench.rows import Row, Target, speed_up
from headrace.bench.training.experiments import activation_memory, compiled_step, first_steps, steady_step
from headrace.bench.training.scripts import CHECKOUT, Checkpoint, script_steps
from headrace.bench.training.workloads import FULL_SD15, LORA_SDXL, FineTuning
from headrace.bench.workloads import SD15, VAE

_TIMES = (
    "plain {plain_ms:.1f}, memory-efficient {efficient_ms:.1f}, graphed {graphed_ms:.1f}, Headrace {headrace_ms:.1f} ms"
)
_SCRIPT_BATCHES = (4, 16)
# The figure also counts a bucket of gradients on its way to `.grad`, which the budget does not.
_BUDGET_PART = 0.28
# SDXL's first text encoder is SD 1.5's.
_CHECKPOINT = Checkpoint(SD15, VAE, SDXL_PIPELINE.text_configs[0], 512)


def _step(name: str, workload: FineTuning, count: int, bound: float) -> Row:
    target = speed_up(f"training step at batch {count}", "graphed", bound, _TIMES)
    return Row(name, "cuda", (partial(steady_step, workload, count, 5),), (target,))


def _memory(side: str, title: str, bound: float) -> Target:
    sides = f"plain {{plain_mib:.0f}}, Headrace {{{side}_mib:.0f}} MiB"
    return Target(f"{title}, against plain", lambda m: m[f"{side}_mib"] / m["plain_mib"], "x", "at most", bound, sides)


def _script_target(count: int, bound: float) -> Target:
    return Target(
        f"train_text_to_image.py at batch {count}, against plain",
        lambda m: m[f"plain_ms_{count}"] / m[f"headrace_ms_{count}"],
        "x",
        "at least",
        bound,
        f"plain {{plain_ms_{count}:.0f}}, Headrace {{headrace_ms_{count}:.0f}} ms, {{outside_{count}:.0%}} outside it",
    )


def _script(name: str, forces_sm80: bool, bound: float) -> Row:
    experiment = partial(script_steps, _CHECKPOINT, _SCRIPT_BATCHES, 5, forces_sm80)
    return Row(name, "cuda", (experiment,), tuple(_script_target(it, bound) for it in _SCRIPT_BATCHES), CHECKOUT)


ROWS = (
    _step("train-sd15-1", FULL_SD15, 1, 1.3),
    _step("train-sd15-4", FULL_SD15, 4, 1.3),
    _step("train-sdxl-lora", LORA_SDXL, 1, 1.25),
    Row(
        "train-compiled",
        "cuda",
        (partial(compiled_step, FULL_SD15, 4, 5),),
        (
            speed_up(
                "training step at batch 4",
                "compiled",
                1,
                "compiled {compiled_ms:.1f} after {compile_s:.0f} s, Headrace {headrace_ms:.1f} ms",
            ),
        ),
    ),
    Row(
        "train-memory",
        "cuda",
        (partial(activation_memory, FULL_SD15, 4, _BUDGET_PART),),
        (
            _memory("headrace", "activation memory at batch 4", 0.7),
            _memory("capped", "the same under a budget", 0.35),
            Target(
                "step under that budget, against none",
                lambda m: m["capped_ms"] / m["headrace_ms"],
                "x",
                "at most",
                1.3,
                "Headrace {headrace_ms:.1f}, under the budget {capped_ms:.1f} ms",
            ),
        ),
    ),
    Row(
        "train-start",
        "cuda",
        (partial(first_steps, FULL_SD15, 4, (576, 448)),),
        (
            Target("accelerate and first step", lambda m: m["first_s"], " s", "at most", 5, "Headrace {first_s:.2f} s"),
            Target(
                "first step in a new bucket", lambda m: m["bucket_s"], " s", "at most", 0.5, "Headrace {bucket_s:.2f} s"
            ),
        ),
    ),
    _script("train-script", False, 1.5),
    _script("train-script-sm80", True, 1.3),
)

"""Runs diffusers' own training scripts, from the checkout that HEADRACE_DIFFUSERS names, with and without our line."""

import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
import torch

import headrace
from headrace import Error, embedded
from headrace.bench.experiments import Measurements
from headrace.bench.fidelity import require_native
from headrace.bench.workloads import Workload

CHECKOUT = "HEADRACE_DIFFUSERS"
LINE = "import headrace; headrace.accelerate([unet, vae, text_encoder])"

_NEXT_LINE = "    # Prepare everything with our `accelerator`.\n"
_WARM_UP_STEPS = 5
_LOADERS = 4
_LARGEST_LOSS_DIFFERENCE = 1e-2


class _FinishedError(Exception):
    """Ends a script before it saves its model."""


@dataclass
class Run:
    losses: list[float] = field(default_factory=list)
    clock_seconds: list[float] = field(default_factory=list)
    """At each loss, which the scripts have just waited for."""
    models: list[torch.nn.Module] = field(default_factory=list)

    @property
    def step_ms(self) -> float:
        return 1e3 * statistics.median(end - start for start, end in pairwise(self.clock_seconds[_WARM_UP_STEPS:]))


def write_pictures(folder: Path, count: int, side: int) -> None:
    """Smooth noise as JPEG files, with captions, as the `datasets` package wants them."""
    from PIL import Image

    folder.mkdir()
    generator = np.random.default_rng(0)
    rows = [{"file_name": f"{index}.jpg", "text": f"a {'red ' * (index % 5)}circle"} for index in range(count)]
    for row in rows:
        picture = Image.fromarray(generator.integers(256, size=(8, 8, 3), dtype=np.uint8))
        picture.resize((side, side), Image.Resampling.BILINEAR).save(folder / row["file_name"])
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def run_script(name: str, folder: Path, options: Sequence[str], accelerated: bool, stop_after: int = 0) -> Run:
    """Trains `folder`/model on `folder`/pictures, in this process."""
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    path = Path(os.environ[CHECKOUT]) / "examples" / "text_to_image" / name
    if not path.is_file() or (source := path.read_text()).count(_NEXT_LINE) != 1:
        raise Error(f"{path} is not diffusers' training script; {CHECKOUT} must name a checkout of diffusers")
    if accelerated:
        source = source.replace(_NEXT_LINE, f"    {LINE}\n{_NEXT_LINE}")
    run, backward, accelerate = Run(), Accelerator.backward, headrace.accelerate

    def note_loss(accelerator: Any, loss: torch.Tensor) -> None:
        run.losses.append(loss.item())
        run.clock_seconds.append(time.perf_counter())
        if len(run.losses) == stop_after:
            raise _FinishedError
        backward(accelerator, loss)

    places = {"pretrained_model_name_or_path": "model", "train_data_dir": "pictures"}
    places |= {"output_dir": "out", "cache_dir": "cache"}
    arguments = [name, "--seed=0", *(f"--{option}={folder / place}" for option, place in places.items()), *options]
    with (
        mock.patch.object(sys, "argv", arguments),
        mock.patch.object(Accelerator, "backward", note_loss),
        mock.patch.object(headrace, "accelerate", lambda models: run.models.extend(accelerate(models))),
        mock.patch("datasets.config.HF_HUB_OFFLINE", True),
        contextlib.suppress(_FinishedError),
        torch.enable_grad(),
    ):
        AcceleratorState._reset_state(reset_partial_state=True)
        exec(compile(source, path, "exec"), {"__name__": "__main__", "__file__": str(path)})
    return run


@dataclass(frozen=True)
class Checkpoint:
    """The parts that the scripts load, with seeded weights."""

    unet: Workload
    vae: Workload
    text_config: dict[str, Any]
    side: int

    def save(self, folder: Path, device: torch.device) -> None:
        import diffusers
        import transformers

        tokenizer = transformers.CLIPTokenizer.from_pretrained(
            Path(embedded.__file__).parent / "tokenizer", model_max_length=77
        )
        with device:
            torch.manual_seed(0)
            config = transformers.CLIPTextConfig(**self.text_config, eos_token_id=tokenizer.eos_token_id)
            text_encoder = transformers.CLIPTextModel(config).to(self.unet.dtype)
        parts: dict[str, Any] = {
            "unet": self.unet.build(device),
            "vae": replace(self.vae, dtype=self.unet.dtype).build(device),
            "text_encoder": text_encoder,
            "tokenizer": tokenizer,
            "scheduler": diffusers.DDPMScheduler(beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012),
        }
        for name, part in parts.items():
            part.save_pretrained(folder / name)


def script_steps(
    checkpoint: Checkpoint, counts: Sequence[int], steps: int, forces_sm80: bool, device: torch.device
) -> Measurements:
    """A step of train_text_to_image.py at each batch size, data loading included."""
    os.environ["HEADRACE_FORCE_SM80"] = str(int(forces_sm80))
    # A spawned process would spawn the script's loaders too, and they cannot be pickled.
    multiprocessing.set_start_method("fork", force=True)
    measured: Measurements = {}
    with TemporaryDirectory() as name:
        folder, total = Path(name), _WARM_UP_STEPS + steps + 1
        checkpoint.save(folder / "model", device)
        write_pictures(folder / "pictures", max(counts) * (total + 1), checkpoint.side)
        for count in counts:
            options = [f"--train_batch_size={count}", f"--resolution={checkpoint.side}", "--learning_rate=1e-5"]
            options += [f"--dataloader_num_workers={_LOADERS}", "--lr_warmup_steps=0"]
            options += ["--mixed_precision=fp16"] if device.type == "cuda" else []
            plain, ours = (run_script("train_text_to_image.py", folder, options, it, total) for it in (False, True))
            difference = max(abs(a / b - 1) for a, b in zip(ours.losses, plain.losses, strict=True))
            if not difference <= _LARGEST_LOSS_DIFFERENCE:
                raise Error(f"at batch {count}, a loss is {difference:.1%} from plain's")
            for model in ours.models:
                require_native(model)
            report = headrace.report(ours.models)
            outside = report.outside_seconds / (report.inside_seconds + report.outside_seconds)
            figures = {"plain_ms": plain.step_ms, "headrace_ms": ours.step_ms}
            figures |= {"difference": difference, "outside": outside}
            measured |= {f"{figure}_{count}": value for figure, value in figures.items()}
    return measured

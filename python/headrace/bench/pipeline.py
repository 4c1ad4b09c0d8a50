"""A whole SDXL pipeline with seeded random weights, painting at many sizes under a budget."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import headrace
from headrace import Error, embedded
from headrace.bench.card import MIB, accelerated_within, used_mib
from headrace.bench.experiments import Measurements
from headrace.bench.fidelity import Reference, require_native
from headrace.bench.workloads import SDXL, VAE, Size, Workload
from headrace.measure import relative_error, timed

_WARM_UP_STEPS = 2  # The second records a CUDA graph.
# By the end of the second round every plan has been recorded.
_SETTLING_ROUNDS = 2
_WARM_UP_SIZE = (64, 64)
# The UNet's plans are the same on both sides. A decode that is split rounds differently, in TF32.
_LARGEST_DIFFERENCE = 1e-2
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Pipeline:
    """The VAE has the UNet's type, and so is cast to float32 and back for each picture, as the published one is."""

    unet: Workload
    vae: Workload
    text_configs: tuple[dict[str, Any], dict[str, Any]]

    @property
    def parameter_count(self) -> int:
        """Roughly, for the text encoders."""
        text = sum(12 * it["num_hidden_layers"] * it["hidden_size"] ** 2 for it in self.text_configs)
        return self.unet.parameter_count + self.vae.parameter_count + text

    @staticmethod
    def settings(size: Size, steps: int) -> dict[str, Any]:
        """The arguments of a call."""
        seeded = {"prompt": "a lighthouse", "generator": torch.Generator().manual_seed(1)}
        return seeded | {"width": size[0], "height": size[1], "num_inference_steps": steps}

    def build(self, device: torch.device) -> Any:
        import diffusers
        import transformers

        library: Any = diffusers
        tokenizer = transformers.CLIPTokenizer.from_pretrained(
            Path(embedded.__file__).parent / "tokenizer", model_max_length=77
        )
        configs = [transformers.CLIPTextConfig(**it, eos_token_id=tokenizer.eos_token_id) for it in self.text_configs]
        with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
            torch.manual_seed(0)
            first: Any = transformers.CLIPTextModel(configs[0])
            second: Any = transformers.CLIPTextModelWithProjection(configs[1])
        pipe = library.StableDiffusionXLPipeline(
            vae=self.vae.build(device),
            text_encoder=first.eval().to(self.unet.dtype),
            text_encoder_2=second.eval().to(self.unet.dtype),
            tokenizer=tokenizer,
            tokenizer_2=tokenizer,
            unet=self.unet.build(device),
            scheduler=library.DPMSolverMultistepScheduler(
                beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012, use_karras_sigmas=True
            ),
            add_watermarker=False,
        )
        pipe.set_progress_bar_config(disable=True)
        return pipe


def _clip(width: int, layers: int, activation: str) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "projection_dim": width}
    return sizes | {"num_hidden_layers": layers, "num_attention_heads": width // 64, "hidden_act": activation}


SDXL_PIPELINE = Pipeline(SDXL, replace(VAE, dtype=SDXL.dtype), (_clip(768, 12, "quick_gelu"), _clip(1280, 32, "gelu")))


def paint(pipe: Any, size: Size, steps: int) -> Tensor:
    picture: Tensor = pipe(**Pipeline.settings(size, steps), output_type="pt").images.cpu()
    return picture


def capped_sweep(
    workload: Pipeline, sizes: Sequence[Size], budget_bytes: int, steps: int, rounds: int, device: torch.device
) -> Measurements:
    """A picture at each size, uncapped and under the budget, and then more rounds under it, of one step each."""
    pipe = workload.build(device)
    parts = {"unet": workload.unet, "vae": workload.vae}
    inputs = {name: part.inputs(sizes[0], device) for name, part in parts.items()}
    references = {name: Reference(part, getattr(pipe, name), inputs[name]) for name, part in parts.items()}
    paint(headrace.accelerate(pipe), _WARM_UP_SIZE, _WARM_UP_STEPS)
    uncapped = [timed(partial(paint, pipe, size, steps), device) for size in sizes]
    del pipe

    errors = []

    def check(pipe: Any) -> None:
        for name, part in parts.items():
            errors.append(references[name].check("Headrace", part.call(getattr(pipe, name), inputs[name])))
            require_native(getattr(pipe, name))

    with accelerated_within(partial(workload.build, device), check, budget_bytes, device) as (pipe, held_mib):
        paint(pipe, _WARM_UP_SIZE, _WARM_UP_STEPS)
        capped, card_mib, own_mib, host_mib = [], [], [], []
        for turn in range(rounds):
            for size in sizes:
                if turn == 0:
                    capped.append(timed(partial(paint, pipe, size, steps), device))
                else:
                    paint(pipe, size, steps=1)
                card_mib.append(held_mib())
                own_mib.append(card_mib[-1] - torch.cuda.memory_reserved() / MIB)
                host_mib.append(used_mib(_HOST))
    difference = max(relative_error(ours, theirs) for (ours, _), (theirs, _) in zip(capped, uncapped, strict=True))
    if not (difference <= _LARGEST_DIFFERENCE and all(picture.isfinite().all() for picture, _ in capped)):
        raise Error(f"a capped picture is {difference:.1e} from the uncapped one, or is not finite")
    settled = _SETTLING_ROUNDS * len(sizes)
    return {
        "uncapped_s": sum(seconds for _, seconds in uncapped),
        "capped_s": sum(seconds for _, seconds in capped),
        "headrace_error": max(errors),
        "difference": difference,
        "pictures": len(card_mib),
        "headrace_mib": max(card_mib),
        "growth_mib": max(card_mib) - max(card_mib[:settled]),
        "own_growth_mib": max(own_mib) - max(own_mib[:settled]),
        "host_growth_mib": max(host_mib) - max(host_mib[:settled]),
    }

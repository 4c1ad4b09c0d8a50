"""A UNet's whole training step, as diffusers' scripts take it."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from headrace import Error
from headrace.bench.fidelity import tf32_off
from headrace.bench.training.gradients import Gradients, gradients_of, worst_gradient
from headrace.bench.workloads import SD15, SDXL, Denoise, Inputs, Size

_LOSS_SCALE = 16384.0  # With much less, a LoRA's gradients underflow in plain, whose error is then no yardstick.
_LORA_TARGETS = ("to_q", "to_k", "to_v", "to_out.0")
_TIME_STEPS = 1000


@dataclass(frozen=True)
class FineTuning:
    """What is trained is float32; with a LoRA, the frozen base has the autocast's type."""

    unet: Denoise
    size: Size
    lora_rank: int = 0

    def build(self, device: torch.device) -> nn.Module:
        if not self.lora_rank:
            return replace(self.unet, dtype=torch.float32).build(device).train().requires_grad_(True)
        import peft

        model: Any = self.unet.build(device).train()
        # peft's own start is all zeros in one factor, which would give the other no gradient.
        config = peft.LoraConfig(r=self.lora_rank, init_lora_weights=False, target_modules=list(_LORA_TARGETS))
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(0)
            model.add_adapter(config)
        for parameter in model.parameters():
            parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
        trainable: nn.Module = model
        return trainable

    def batch(self, count: int, device: torch.device, size: Size | None = None) -> Inputs:
        generator = torch.Generator().manual_seed(1)
        shapes = {name: it.shape[1:] for name, it in self.unet.inputs(size or self.size, device).items()}
        shapes["noise"] = shapes["latents"]
        batch = {name: torch.randn(count, *shape, generator=generator) for name, shape in shapes.items()}
        steps = torch.randint(_TIME_STEPS, (count,), generator=generator).to(device)
        return {name: it.to(device, self.unet.dtype) for name, it in batch.items()} | {"timestep": steps}

    def loss(self, model: nn.Module, batch: Inputs) -> Tensor:
        noise, dtype = batch["noise"], self.unet.dtype
        with torch.enable_grad():
            with torch.autocast(noise.device.type, dtype, enabled=dtype != torch.float32):
                prediction = self.unet.call(model, batch)
            return nn.functional.mse_loss(prediction.float(), noise.float())

    def backward(self, model: nn.Module, batch: Inputs) -> None:
        with torch.enable_grad():
            (self.loss(model, batch) * _LOSS_SCALE).backward()

    def gradients(self, model: nn.Module, batch: Inputs) -> Gradients:
        model.zero_grad()
        self.backward(model, batch)
        gradients = gradients_of(model)
        model.zero_grad()
        return gradients


class Trainer:
    """Fused AdamW behind a loss scaler. No step waits for the device, so a CUDA graph can hold one."""

    def __init__(self, workload: FineTuning, model: nn.Module, device: torch.device) -> None:
        self.model = model
        self._workload = workload
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(trained, 1e-6, fused=True, capturable=device.type == "cuda")
        self._scaler = torch.GradScaler(device.type, _LOSS_SCALE)

    def step(self, batch: Inputs) -> Tensor:
        with torch.enable_grad():
            loss = self._workload.loss(self.model, batch)
            self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return loss.detach()

    def require_no_skipped_step(self) -> None:
        if self._scaler.get_scale() != _LOSS_SCALE:
            raise Error("the gradients overflowed, so some steps did not update the weights")


class GradientReference:
    """A batch's true float32 gradients, and plain's in the workload's type."""

    def __init__(self, workload: FineTuning, plain_model: nn.Module, batch: Inputs) -> None:
        wide = replace(workload, unet=replace(workload.unet, dtype=torch.float32))
        wide_model = copy.deepcopy(plain_model).float() if workload.lora_rank else plain_model
        with tf32_off():
            self._exact = wide.gradients(wide_model, {name: it.float() for name, it in batch.items()})
        self._plain = None if wide == workload else workload.gradients(plain_model, batch)

    def check(self, gradients: Gradients) -> float:
        """Returns the worst parameter's error as a part of what the fidelity rule allows, or raises."""
        part, name = worst_gradient(gradients, self._exact, self._plain)
        if part > 1:
            raise Error(f"the gradient of {name} is {part:.2f} times as far from float32 as the fidelity rule allows")
        return part


FULL_SD15 = FineTuning(SD15, (512, 512))
LORA_SDXL = FineTuning(SDXL, (1024, 1024), lora_rank=16)

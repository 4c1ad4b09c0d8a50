"""Stable Diffusion's models train on the engine as they do in plain."""

import copy
import gc
import random

import accelerate
import peft
import pytest
import torch
import torch.nn.functional as F

import headrace
import tiny_models
from changes import small_pipeline
from headrace.bench.training.gradients import gradients_of, worst_gradient
from headrace.gradients import leases, program
from helpers import assert_close, assert_native, twins

pytestmark = pytest.mark.usefixtures("training")

LOSS_SCALE = 1024


def unet(device, xl=False):
    return tiny_models.unet(xl).to(device).train()


def with_lora(model, dropout=0.0, rank=8):
    model.requires_grad_(False)
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    model.add_adapter(peft.LoraConfig(r=rank, init_lora_weights=False, lora_dropout=dropout, target_modules=targets))
    return model


def batch_for(model, height=8, width=8, batch=2):
    sample, _, text, added = tiny_models.unet_inputs(model, height, width, batch)
    return sample, torch.randint(0, 1000, (batch,), device=sample.device), text, added, torch.randn_like(sample)


def loss_of(model, batch, dtype=torch.float32):
    *inputs, noise = batch
    with torch.autocast(noise.device.type, dtype, enabled=dtype != torch.float32):
        prediction = tiny_models.denoise(model, *inputs)
    return F.mse_loss(prediction.float(), noise)


def gradients(model, batch, dtype=torch.float32):
    model.zero_grad()
    torch.manual_seed(1)
    (loss_of(model, batch, dtype) * LOSS_SCALE).backward()
    return gradients_of(model)


def assert_same_gradients(ours, exact, plain=None):
    excess, name = worst_gradient(ours, exact, plain)
    assert excess <= 1, name


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["sd15", "sdxl", "sdxl_lora"])
def test_every_parameters_gradient_meets_the_fidelity_rule(device, kind, dtype):
    if device == "cpu" and dtype == torch.float16:
        pytest.skip("PyTorch's float16 convolutions take minutes on a CPU")
    model = unet(device, xl=kind != "sd15")
    # Wide throughout: between two errors of a few dozen numbers each, chance alone often makes a factor of 1.5.
    widths = (128,) * len(model.down_blocks)
    model = model.from_config(model.config, block_out_channels=widths, in_channels=64, out_channels=64).to(device)
    for weight in model.parameters():
        weight.detach().add_(torch.randn_like(weight), alpha=0.02 if weight.ndim == 1 else 0)
    plain, model = twins(with_lora(model, rank=64) if kind == "sdxl_lora" else model)
    batch = batch_for(model, 18, 12, batch=3)
    exact = gradients(plain, batch)
    peer = None if dtype == torch.float32 else gradients(plain, batch, dtype)
    first, repeats = gradients(model, batch, dtype), 6 if device == "cuda" else 1
    assert_same_gradients(first, exact, peer)
    for _ in range(repeats):
        assert all(it is None or torch.equal(it, first[name]) for name, it in gradients(model, batch, dtype).items())
    assert_native(model)
    report = headrace.report(model)
    assert (report.captures, report.backward_passes) == (1, repeats + 1)
    if device == "cuda":
        assert report.graph_launches > 0
    if device == "cuda" and dtype != torch.float32:
        for op in ("weight_gradient", "attention_gradient", "group_norm_gradient", "layer_norm_gradient"):
            assert any(name.startswith(op) for name in report.kernels), op


def test_frozen_layers_cost_no_work(device):
    launches = []
    for model in (unet(device), unet(device).requires_grad_(False)):
        model.conv_out.requires_grad_(True)
        gradients(headrace.accelerate(model), batch_for(model))
        launches.append(headrace.report(model).kernels.total())
    assert model.conv_in.weight.grad is None
    assert launches[1] < launches[0] / 3


def test_loop_with_accumulation_clipping_and_validation_follows_plain(device, monkeypatch):
    monkeypatch.setattr(program, "LEAST_BUCKET_BYTES", 1)
    plain, model = twins(unet(device))
    batches = [batch_for(model, *size) for size in ((8, 8), (8, 16)) * 4]

    def train(model):
        optimizer, log = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), []
        for step, batch in enumerate(batches):
            loss = loss_of(model, batch)
            log.append(torch.tensor(loss.item()))
            loss.backward()
            if step % 4 == 3:
                log.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
                optimizer.step()
                optimizer.zero_grad()
                with torch.no_grad():
                    log.append(tiny_models.denoise(model.eval(), *batches[0][:-1]))
                model.train()
        return log, torch.nn.utils.parameters_to_vector(model.parameters())

    assert_close(train(model), train(plain))
    assert_native(model)
    report = headrace.report(model)
    assert (report.captures, report.backward_passes) == (3, 8)
    assert min(report.inside_seconds, report.outside_seconds) > 0
    assert "outside" in repr(report)


def test_several_forward_passes_before_one_backward(device):
    plain, model = twins(unet(device))
    batches = [batch_for(model) for _ in range(3)]
    for each in (plain, model):
        sum(loss_of(each, batch) * weight for weight, batch in enumerate(batches, 1)).backward()
    assert_same_gradients(gradients_of(model), gradients_of(plain))
    assert headrace.report(model).backward_passes == 3


@pytest.mark.parametrize("projected", [False, True])
def test_text_encoder_trains_with_the_unet(device, projected):
    models = torch.nn.ModuleList([unet(device), tiny_models.text_encoder(projected).to(device).train()])
    plain = copy.deepcopy(models)
    for model in models:
        headrace.accelerate(model)
    sample, timestep, _, _, noise = batch_for(models[0])
    tokens = torch.randint(3, tiny_models.VOCABULARY, (2, 9), device=device)
    for denoiser, encoder in (plain, models):
        encoded = encoder(tokens, output_hidden_states=projected)
        text = encoded.hidden_states[-2] if projected else encoded[0]
        loss_of(denoiser, (sample, timestep, text, None, noise)).backward()
    assert_same_gradients(gradients_of(models), gradients_of(plain))
    assert any(it.grad is None for it in models.parameters()) == projected
    assert_native(models)


def test_dropout_draws_what_plain_does_and_is_replayed(device):
    plain, model = twins(with_lora(unet(device), dropout=0.3))
    batch = batch_for(model)
    for _ in range(3):
        expected, after = gradients(plain, batch), torch.rand(1, device=device)
        assert_same_gradients(gradients(model, batch), expected)
        assert torch.rand(1, device=device) == after
    assert loss_of(model, batch) != loss_of(model, batch)
    assert_native(model)
    assert headrace.report(model).captures == 1


@pytest.mark.parametrize("lora", [False, True])
def test_the_models_checkpointing_switch_saves_memory_and_keeps_the_gradients(device, lora):
    model = with_lora(unet(device)) if lora else unet(device)
    batch = batch_for(model, 8, 16, batch=8)
    expected, peaks = gradients(model, batch), []
    for switch in (model.disable_gradient_checkpointing, model.enable_gradient_checkpointing):
        switch()
        assert_same_gradients(gradients(headrace.accelerate(headrace.restore(model)), batch), expected)
        assert_native(model)
        peaks.append(headrace.report(model).peak_bytes - weight_bytes(model))
    assert headrace.report(model).recomputed_stretches > 0
    assert peaks[1] < 0.7 * peaks[0]


def weight_bytes(model):
    return sum(it.nbytes for it in model.parameters() if it.is_cuda)


def test_budget_chooses_what_to_recompute_or_names_the_least_that_would_do(device):
    model = unet(device)
    batch = batch_for(model, 8, 16, batch=8)
    expected = gradients(model, batch)
    gradients(headrace.accelerate(model), batch)
    working_bytes = headrace.report(model).peak_bytes - weight_bytes(model)
    stretches = []
    for part in (0.9, 0.45):
        budget = int(working_bytes * part) + weight_bytes(model)
        assert_same_gradients(
            gradients(headrace.accelerate(headrace.restore(model), memory_budget=budget), batch), expected
        )
        assert headrace.report(model).peak_bytes <= budget
        stretches.append(headrace.report(model).recomputed_stretches)
    assert stretches[0] < stretches[1]

    headrace.accelerate(model, memory_budget=working_bytes // 10 + weight_bytes(model))
    with pytest.raises(torch.OutOfMemoryError, match=r"needs [\d.]+ MiB of working memory.*Raise memory_budget"):
        loss_of(model, batch)
    small = batch_for(model, 8, 8, batch=1)
    assert_same_gradients(gradients(model, small), gradients(copy.deepcopy(model), small))


def test_passes_that_wait_together_share_the_budget(device, monkeypatch):
    model, held, take = unet(device), [], leases.take
    plain, batches = copy.deepcopy(model), [batch_for(model, 8, 16, batch=8) for _ in range(3)]
    loss_of(headrace.accelerate(model), batches[0])
    working_bytes = headrace.report(model).peak_bytes - weight_bytes(model)
    headrace.accelerate(model, memory_budget=int(1.9 * working_bytes) + weight_bytes(model))

    def watched(*arguments):
        held.append(take(*arguments))
        assert sum(it.memory is not None for it in held) == 1
        return held[-1]

    monkeypatch.setattr(leases, "take", watched)
    for each in (plain, model):
        sum(loss_of(each, batch) * weight for weight, batch in enumerate(batches, 1)).backward()
    assert_same_gradients(gradients_of(model), gradients_of(plain))
    assert len(held) == 5


@pytest.mark.gpu
def test_overflow_reaches_the_scaler_as_in_plain():
    plain, model = twins(unet("cuda"))
    batch, scales = batch_for(model), []
    for each in (plain, model):
        optimizer = torch.optim.AdamW(each.parameters(), 1e-5, fused=True)
        scaler = torch.amp.GradScaler(init_scale=2.0**36, backoff_factor=2.0**-12)
        for _ in range(4):
            optimizer.zero_grad()
            scaler.scale(loss_of(each, batch, torch.float16)).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
    assert scales[4:] == scales[:4] == [2.0**24, 2.0**12, 2.0**12, 2.0**12]
    assert all(it.isfinite().all() for it in model.parameters())


def tensor_bytes(device):
    gc.collect()
    if device == "cuda":
        return torch.cuda.memory_allocated()
    return sum(it.nbytes for it in gc.get_objects() if type(it) is torch.Tensor and it.layout == torch.strided)


def test_twenty_size_buckets_hold_no_more_memory_in_a_second_round(device):
    plain, model = twins(unet(device) if device == "cuda" else small_pipeline(device).unet.train())
    sizes = [(8 + (3 if device == "cuda" else 1) * (7 * i % 20), 8 + 2 * (i % 5)) for i in range(20)]
    held, shuffler = [], random.Random(0)
    for _ in range(2):
        # The last batch is still there when memory is counted, so it is the same in both rounds.
        for size in (*shuffler.sample(sizes[:-1], 19), sizes[-1]):
            batch = batch_for(model, *size)
            assert_same_gradients(gradients(model, batch), gradients(plain, batch))
        held.append(tensor_bytes(device))
    assert held[1] <= held[0]
    assert headrace.report(model).captures == len(sizes)
    assert_native(model)


@pytest.mark.parametrize("accelerated_first", [True, False])
def test_accelerates_mixed_precision_wrapper_keeps_the_engine(device, accelerated_first):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(cpu=device == "cpu", mixed_precision="bf16")
    model = unet(device)
    batch = batch_for(model)
    plain, ours = (gradients(it, batch, torch.bfloat16) for it in twins(copy.deepcopy(model)))
    for wrap in (headrace.accelerate, accelerator.prepare)[:: 1 if accelerated_first else -1]:
        model = wrap(model)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    for _ in range(3):
        assert_same_gradients(gradients(model, batch), ours)
    assert_native(model)
    assert headrace.report(model).backward_passes == 3
    assert headrace.report(model).replays > 0
    if accelerated_first:
        assert_same_gradients(gradients(copy.deepcopy(model), batch), plain)
        assert headrace.report(model).calls == 3

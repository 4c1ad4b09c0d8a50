"""PyTorch's models on a Vulkan device, which is Mesa's software one where there is no GPU."""

import argparse
import copy
import gc
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import headrace
import tiny_models
import tiny_wan
from headrace import _core, devices, plans
from headrace.capture import fingerprint
from headrace.cli import comparison, demo
from headrace.cli.choice import best_device
from headrace.cli.painter import Painter
from headrace.measure import relative_error
from headrace.plugin import Engine
from headrace.vulkan import adapters
from helpers import Lambda, assert_close, assert_faithful, assert_native, open_vulkan, twins

pytestmark = pytest.mark.usefixtures("inference")
WIDTH = 256
LAYER_BYTES = 4 * WIDTH * (WIDTH + 1)


@pytest.fixture(autouse=True)
def vulkan():
    return open_vulkan()


def stack(layers=2):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers))).eval()


def noting(events, name, function):
    return lambda *arguments: events.append(name) or function(*arguments)


def run_python(code, **environment):
    done = subprocess.run([sys.executable, *code], env=os.environ | environment, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("xl", [False, True], ids=["sd15", "sdxl"])
def test_stable_diffusion_pipelines(xl):
    plain, pipe = twins(tiny_models.pipeline(xl), device="vulkan")
    settings = {"size": (64, 64), "num_inference_steps": 2}
    assert_close(tiny_models.paint(pipe, **settings), tiny_models.paint(plain, **settings))
    assert_native(pipe)
    report = headrace.report(pipe)
    assert report.backend == "vulkan"
    assert all(part.calls for part in report.models.values())
    assert pipe.device.type == "cpu"


def test_wan_pipeline():
    plain, pipe = twins(tiny_wan.pipeline(), device="vulkan")
    settings = {"prompt": "a cat", "width": 32, "height": 32, "num_frames": 5, "num_inference_steps": 2}
    result, expected = (
        it(generator=torch.Generator().manual_seed(0), output_type="pt", max_sequence_length=8, **settings).frames
        for it in (pipe, plain)
    )
    assert_close(result, expected)
    assert_native(pipe)
    assert headrace.report(pipe).backend == "vulkan"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sixteen_bits_keep_the_fidelity_rule(dtype):
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.GroupNorm(8, 32), nn.SiLU(), nn.Conv2d(32, 32, 3)).eval()
    assert_faithful(model, lambda it, x: it(x), (torch.randn(1, 8, 12, 12),), dtype, device="vulkan")


def replace_with_nearly_the_same(model):
    """Twice, so that the storage may come back to its old address."""
    for _ in range(2):
        changed = model[0].weight.data.clone()
        changed[7, 5] += 10
        model[0].weight.data = changed


CHANGES = {
    "one element, versioned": lambda model: model[0].weight[7, 5].add_(10),
    "all, through data": lambda model: model[0].weight.data.mul_(2),
    "one of a bias, through NumPy": lambda model: model[1].bias.detach().numpy().__setitem__(100, 3),
    "state dict": lambda model: model.load_state_dict({name: -it for name, it in model.state_dict().items()}),
    "new parameter": lambda model: setattr(model[1], "weight", nn.Parameter(model[0].weight * 3)),
    "new storage": replace_with_nearly_the_same,
    "to float16 and back": lambda model: model.half().float(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changed_weights_take_effect(change):
    plain, model = twins(stack(), device="vulkan")
    x = torch.randn(2, WIDTH)
    before = [model(x) for _ in range(2)][-1]
    change(plain), change(model)
    assert relative_error(before, plain(x)) > 1e-4
    assert_close(model(x), plain(x))
    assert_native(model)


def test_the_model_is_checked_after_the_work_is_queued(monkeypatch):
    plain, model = twins(stack(), device="vulkan")
    x = torch.randn(2, WIDTH)
    model(x)
    events = []
    for owner, name in ((plans.Plan, "launch"), (fingerprint, "snapshot_model")):
        monkeypatch.setattr(owner, name, noting(events, name, getattr(owner, name)))
    assert_close(model(x), plain(x))
    assert events == ["launch", "snapshot_model"]


def test_a_new_parameter_on_the_same_memory_is_followed():
    plain, model = twins(stack(), device="vulkan")
    x = torch.randn(2, WIDTH)
    model(x)
    for it in (plain, model):
        it[0].weight = nn.Parameter(it[0].weight.data)
    for _ in range(3):
        for it in (plain, model):
            it[0].weight[7, 5].add_(10)
        assert_close(model(x), plain(x))


def test_refresh_covers_an_edit_that_samples_miss():
    plain, model = twins(stack(), device="vulkan")
    x = torch.randn(2, WIDTH)
    before = model(x)
    for it in (plain, model):
        it[0].weight.data[7, 5] += 10
    assert torch.equal(model(x), before), "an unchanged weight should not be copied again"
    assert_close(headrace.refresh(model)(x), plain(x))


def test_a_fused_optimizers_step_on_one_row_takes_effect():
    model, row = headrace.accelerate(nn.Embedding(5000, 64), device="vulkan"), torch.tensor([4321])
    before = model(row)
    model.weight.grad = torch.zeros_like(model.weight).index_fill(0, row, 1)
    torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0, fused=True).step()
    assert_close(model(row), before - 0.1)
    assert_native(model)


def test_a_buffer_that_the_call_writes_is_read_afresh():
    def remember(self, x):
        before = x @ self.memory
        self.memory[3, 9] += 50
        return before + x @ self.memory

    plain, model = twins(Lambda(remember, memory=torch.randn(WIDTH, WIDTH)), device="vulkan")
    x = torch.randn(2, WIDTH)
    with pytest.warns(headrace.HeadraceWarning, match="PyTorch runs"):
        results = [model(x) for _ in range(2)]
    assert_close(results, [plain(x) for _ in range(2)])


def test_a_stale_index_is_not_reported_and_a_bad_one_is():
    model = Lambda(lambda self, x: self.table(self.ids) + x, table=nn.Embedding(4, 8), ids=torch.tensor([9]))
    headrace.accelerate(model, device="vulkan")
    with pytest.raises(IndexError, match="Index 9 is out of range"):
        model(torch.zeros(8))
    model.ids.numpy()[0] = 2
    assert torch.equal(model(torch.zeros(8))[0], model.table.weight[2])


def test_weights_at_any_alignment_get_the_same_kernels():
    aligned, model = stack(), stack()
    for weight in model.parameters():
        weight.data = torch.cat([weight.new_zeros(1), weight.flatten()])[1:].view_as(weight)
    x, expected = torch.randn(2, WIDTH), copy.deepcopy(model)
    for it in (aligned, model):
        result = headrace.accelerate(it, device="vulkan")(x)
    assert_close(result, expected(x))
    assert headrace.report(model).peak_bytes == headrace.report(aligned).peak_bytes


def test_a_convolutions_weight_is_right_in_every_view_of_it():
    def convolve(self, x):
        return self.layer(x), self.flat * 2, self.layer.weight.sum(3), nn.functional.conv2d(x, self.part)

    layer = nn.Conv2d(8, 8, 3)
    views = {"flat": layer.weight.detach().flatten(), "part": layer.weight.detach()[2:4]}
    model, x = Lambda(convolve, layer=layer, **views), torch.randn(1, 8, 5, 5)
    for _ in range(2):
        expected = convolve(model, x)
        assert_close(headrace.accelerate(model, device="vulkan")(x), expected)
        layer.weight.data.mul_(2)


def test_copies_go_when_their_weights_do():
    model = headrace.accelerate(stack(), device="vulkan")
    model(torch.randn(2, WIDTH))
    assert headrace.report(model).device_weight_bytes >= 2 * LAYER_BYTES
    model.half()
    gc.collect()
    assert headrace.report(model).device_weight_bytes == 0


def test_weights_beyond_the_budget_are_streamed():
    plain, model = twins(stack(16), device="vulkan", memory_budget=2 << 20)
    x = torch.randn(2, WIDTH)
    for _ in range(3):
        assert_close(model(x), plain(x))
    report = headrace.report(model)
    assert report.host_weight_bytes > 0
    assert report.streamed_bytes > 0
    assert report.peak_bytes <= 2 << 20


def test_an_idle_model_gives_way_to_another():
    pipe = SimpleNamespace(components={"first": stack(8), "second": stack(8)})
    plain, x = copy.deepcopy(pipe.components), torch.randn(2, WIDTH)
    headrace.accelerate(pipe, device="vulkan", memory_budget=4 << 20)
    for name, idle in [("first", "second"), ("second", "first"), ("first", "second")]:
        assert_close(pipe.components[name](x), plain[name](x))
        parts = headrace.report(pipe).models
        assert (parts[idle].device_weight_bytes, parts[name].host_weight_bytes) == (0, 0)


def test_a_decode_is_split_to_fit_and_refused_below_its_least():
    plain, vae = twins(tiny_models.vae(), device="vulkan", memory_budget=3 << 20)
    latents = torch.randn(1, 4, 16, 16)
    assert_close(vae.decode(latents).sample, plain.decode(latents).sample)
    assert headrace.report(vae).split_ops > 0
    assert headrace.report(vae).peak_bytes <= 3 << 20
    with pytest.raises(torch.OutOfMemoryError, match=r"needs at least .* but memory_budget is 3.00 MiB"):
        vae.decode(torch.randn(1, 4, 96, 96))
    assert_close(vae.decode(latents[..., :8]).sample, plain.decode(latents[..., :8]).sample)


def test_the_budget_that_a_refusal_names_will_do():
    plain, vae = twins(tiny_models.vae(), device="vulkan", memory_budget=100_000)
    latents = torch.randn(1, 4, 8, 8)
    with pytest.raises(torch.OutOfMemoryError) as refusal:
        vae.decode(latents)
    least_bytes = int(re.search(r"\((\d+) bytes", str(refusal.value))[1])
    headrace.accelerate(vae, device="vulkan", memory_budget=least_bytes)
    for _ in range(2):
        assert_close(vae.decode(latents).sample, plain.decode(latents).sample)
    assert headrace.report(vae).peak_bytes <= least_bytes


def test_gradients_are_left_to_pytorch():
    plain, model = twins(stack(), device="vulkan")
    with torch.enable_grad(), pytest.warns(headrace.HeadraceWarning, match="Vulkan computes no gradients"):
        model(torch.ones(2, WIDTH)).sum().backward()
    assert model[0].weight.grad is not None
    assert_close(model(torch.ones(2, WIDTH)), plain(torch.ones(2, WIDTH)))
    assert headrace.report(model).calls == 1


def test_check_and_plug_ins(capsys):
    model, x = stack(), torch.randn(2, WIDTH)
    engine = Engine(model, uses_vulkan=True)
    assert_close(engine.call(model.forward, x), model(x))
    assert engine.report().backend == "vulkan"
    assert headrace.check(headrace.accelerate(model, device="vulkan"), x).difference < 1e-4
    assert "plain's speed" in capsys.readouterr().out


def adapter(name, vendor=adapters.AMD, pci_address="", kind="discrete", obstacle="", memory_bytes=8 << 30):
    return SimpleNamespace(**locals())


def test_commands_prefer_any_gpu_but_never_a_software_one(monkeypatch):
    listed = [adapter("vulkan:0", kind="software"), adapter("vulkan:1", obstacle="it lacks shaderInt64")]
    monkeypatch.setattr(_core, "list_vulkan_devices", lambda: listed)
    assert best_device(has_cuda=False) == "cpu"
    listed.append(adapter("vulkan:2", kind="integrated"))
    assert (best_device(has_cuda=False), best_device(has_cuda=True)) == ("vulkan:2", "cuda")


def test_a_rocm_or_xpu_device_is_matched_with_its_own_card(monkeypatch):
    listed = [
        adapter("vulkan:0", pci_address="0000:03:00"),
        adapter("vulkan:1", pci_address="0000:0c:00"),
        adapter("vulkan:2", adapters.INTEL, memory_bytes=30 << 30),
        adapter("vulkan:3", adapters.INTEL, memory_bytes=12 << 30),
    ]
    radeon = SimpleNamespace(name="Radeon", total_memory=8 << 30, pci_domain_id=0, pci_bus_id=12, pci_device_id=0)
    monkeypatch.setattr(_core, "list_vulkan_devices", lambda: listed)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: radeon)
    monkeypatch.setattr(
        torch.xpu, "get_device_properties", lambda _: SimpleNamespace(name="Arc", total_memory=11 << 30)
    )
    assert [str(devices.engine_for(torch.device(it))) for it in ("cuda:0", "xpu:0")] == ["vulkan:1", "vulkan:3"]
    del listed[1]
    with pytest.raises(headrace.DeviceError, match="no Vulkan driver offers that card"):
        devices.engine_for(torch.device("cuda:0"))


@pytest.mark.gpu
def test_a_model_on_a_foreign_gpu_selects_vulkan_and_is_held_there_once(monkeypatch):
    """NVIDIA's card stands in for AMD's, since ROCm's PyTorch has the same interface."""
    plain, x = stack(64).cuda(), torch.randn(2, WIDTH, device="cuda")
    expected = plain(x)
    monkeypatch.setattr(devices, "is_foreign", lambda device: device.type == "cuda")
    monkeypatch.setattr(adapters, "AMD", 0x10DE)
    gc.collect()  # Of earlier tests' models, which `check` would otherwise free in between.
    without_model = torch.cuda.memory_allocated()
    model = headrace.accelerate(copy.deepcopy(plain))
    assert_close([model(x), model(x)], [expected, expected])
    assert headrace.report(model).backend == "vulkan"
    assert all(weight.is_cuda for weight in model.parameters())
    assert torch.cuda.memory_allocated() - without_model < LAYER_BYTES

    for it in (plain, model):
        it[-1].weight.data.mul_(2)
    assert_close(model(x), plain(x))
    assert_close(list(model.state_dict().values()), list(plain.state_dict().values()))
    assert_close([weight.cpu() for weight in copy.deepcopy(model).parameters()], list(plain.parameters()))
    assert headrace.check(model, x).difference < 1e-4
    assert torch.cuda.memory_allocated() - without_model < LAYER_BYTES
    headrace.restore(model)
    assert torch.cuda.memory_allocated() - without_model >= 64 * LAYER_BYTES
    assert_close(model(x), plain(x))


@pytest.mark.gpu
def test_a_pipeline_on_a_foreign_gpu():
    plain, pipe = twins(tiny_models.pipeline(xl=True).to("cuda"), device="vulkan")
    result, expected = (tiny_models.paint(it, generator=torch.Generator("cuda").manual_seed(0)) for it in (pipe, plain))
    assert_close(result, expected)
    assert_native(pipe)


def test_doctor_tests_each_device():
    status, output, _ = run_python(["-m", "headrace", "doctor"])
    assert status == 0
    vulkan_part = output[output.index("\nvulkan:0: ") :]
    assert "lanes\n  float32: passed" in vulkan_part
    assert "float16: passed" in vulkan_part
    assert "The commands choose " in output


def test_without_a_driver_the_error_names_it_and_the_rest_works():
    nowhere = {"VK_DRIVER_FILES": "/nonexistent", "VK_ICD_FILENAMES": "/nonexistent"}
    status, output, _ = run_python(["-m", "headrace", "doctor"], **nowhere)
    assert status == 0
    assert "vulkan: none. There is no working Vulkan driver" in output
    assert "mesa-vulkan-drivers" in output


def test_an_unknown_device_is_refused():
    with pytest.raises(headrace.DeviceError, match=r"no device vulkan:99.*headrace doctor"):
        headrace.accelerate(stack(), device="vulkan:99")


def test_the_image_command_says_which_device_it_used(headrace_command, tmp_path):
    options = ["--model", "embedded", "--size", "16x16", "--steps", "1", "--out", str(tmp_path / "a.png")]
    status, output, _ = headrace_command("image", "a red circle", "--device", "vulkan", *options)
    assert status == 0
    assert "Headrace on vulkan" in output


def test_the_demos_float32_reference_starts_from_the_same_noise():
    parser = argparse.ArgumentParser()
    demo.add_arguments(parser)
    painter = Painter(parser.parse_args(["--device", "vulkan", "--model", "embedded", "--steps", "1"]))
    with comparison._plain(painter) as twin:
        reference = twin.paint((16, 16), "plain")
    assert relative_error(painter.paint((16, 16), "Headrace"), reference) < 2e-3


def test_profiling_keeps_indices_that_are_computed_in_place():
    plain = Lambda(lambda self, x: self.table(x.cumsum(0) + 2), table=nn.Embedding(10, 4))
    model, x = headrace.accelerate(copy.deepcopy(plain), device="vulkan"), torch.tensor([0, 1, 1])
    with headrace.profiling() as breakdown:
        assert_close(model(x), plain(x))
    assert any(it.kernel.startswith("gather") for it in breakdown.launches)

"""accelerate, restore, report and check, and that an accelerated model looks unchanged."""

import copy
import gc
import inspect
import io
import pickle
import re
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import headrace
import tiny_models
from headrace import _core, devices
from headrace.sizes import parse_bytes
from helpers import Lambda, assert_close, assert_native, twins

pytestmark = pytest.mark.usefixtures("inference")


def network(device="cpu"):
    return nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 2)).to(device)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    assert b"headrace" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_model_looks_unchanged(tmp_path):
    model = tiny_models.unet()
    before = (type(model), inspect.signature(model.forward), model.forward.__doc__, repr(model))
    weights = {name: (value.data_ptr(), value.stride()) for name, value in model.state_dict().items()}
    assert headrace.accelerate(model) is model
    inputs = tiny_models.unet_inputs(model, 8, 8)
    result = tiny_models.denoise(model, *inputs)
    assert (type(model), inspect.signature(model.forward), model.forward.__doc__, repr(model)) == before
    assert {name: (value.data_ptr(), value.stride()) for name, value in model.state_dict().items()} == weights
    model.save_pretrained(tmp_path)
    assert_close(tiny_models.denoise(type(model).from_pretrained(tmp_path), *inputs), result)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it)), saved_and_loaded])
def test_copies_are_plain_and_independent(duplicate):
    model, x = headrace.accelerate(network()), torch.randn(3, 8)
    expected = model(x)
    twin = duplicate(model)
    assert vars(twin).keys() == vars(network()).keys()
    model[0].weight.zero_()
    assert_close(twin(x), expected)
    assert headrace.report(model).calls == 1


def test_class_with_its_own_deepcopy_and_data_parallel_replicas():
    x = torch.randn(3, 8)
    model = headrace.accelerate(nn.utils.parametrizations.weight_norm(nn.Linear(8, 2)))
    expected, twin = model(x), copy.deepcopy(model)
    model.bias.add_(1)
    assert_close(twin(x), expected)
    assert_close(headrace.accelerate(twin)(x), expected)

    replica = headrace.accelerate(nn.Linear(8, 2))._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(2, 8), None
    assert not replica(x).any()


def test_accelerating_again_after_a_host_replaced_forward():
    model, x = headrace.accelerate(network()), torch.randn(3, 8)
    model.forward = lambda x: x * 2
    assert_close(headrace.accelerate(model)(x), x * 2)
    assert_native(model)


def test_check_leaves_running_statistics_alone():
    model = nn.BatchNorm1d(8)
    headrace.check(model, torch.randn(3, 8))
    assert model.num_batches_tracked == 0
    assert not model.running_mean.any()


def test_restore_gives_plains_bits_and_frees_the_arena(device):
    model, x = network(device), torch.randn(200_000, 8, device=device)
    attributes, expected = set(vars(model)), model(x)
    engine_device = devices.open_device(x.device)
    gc.collect()
    arena_bytes = engine_device.arena_bytes()
    headrace.accelerate(model)(x)
    assert engine_device.arena_bytes() >= 200_000 * 64 * 4
    assert headrace.restore(model) is model
    assert engine_device.arena_bytes() <= arena_bytes
    assert set(vars(model)) == attributes
    assert torch.equal(model(x), expected)
    with pytest.raises(headrace.Error, match="not accelerated"):
        headrace.report(model)


@pytest.mark.parametrize("wrapped_first", [True, False])
def test_a_hosts_own_wrapper_survives_restore(wrapped_first):
    model, x = network(), torch.randn(3, 8)
    expected = model(x) + 1

    def wrap():
        inner = model.forward
        model.forward = lambda x: inner(x) + 1

    for step in (wrap, lambda: headrace.accelerate(model))[:: 1 if wrapped_first else -1]:
        step()
    assert_close(model(x), expected)
    assert_native(model)
    assert torch.equal(headrace.restore(model)(x), expected)


def test_accelerating_twice_takes_the_new_settings():
    model, x = headrace.accelerate(headrace.accelerate(network()), replay=False), torch.randn(3, 8)
    model(x), model(x)
    assert (headrace.report(model).calls, headrace.report(model).replays) == (2, 0)
    assert "forward" not in vars(headrace.restore(model))


def test_nothing_keeps_a_dropped_model_or_old_weights_alive(device):
    model, x = headrace.accelerate(network(device)), torch.randn(3, 8, device=device)
    model(x), model(x)
    weight, argument = weakref.ref(model[0].weight), weakref.ref(x)
    model[0].weight = nn.Parameter(model[0].weight * 2)
    del x
    assert weight() is None
    assert argument() is None
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_report_totals_and_prints_each_model(device):
    pipe = headrace.accelerate(tiny_models.pipeline().to(device))
    tiny_models.paint(pipe)
    report = headrace.report(pipe)
    assert report.backend == device
    assert report.calls == sum(headrace.report(model).calls for model in (pipe.unet, pipe.vae, pipe.text_encoder))
    assert report.peak_bytes > 0
    assert all(name in str(report) for name in ("unet", "vae", "text_encoder", "total"))


@pytest.mark.filterwarnings("ignore::headrace.HeadraceWarning")
def test_report_names_what_is_fast_what_fell_back_and_why(device):
    def forward(self, x):
        y = self.layer(x).cumprod(1).double()
        return self.signal(torch.matmul(y, y.T).float()[None])

    model = headrace.accelerate(Lambda(forward, layer=nn.Linear(8, 8), signal=nn.Conv1d(4, 4, 3)).to(device))
    with torch.enable_grad():
        model(torch.randn(4, 8, device=device))
    report = headrace.report(model)
    assert any(name.startswith("linear") for name in report.kernels)
    assert report.fallback_reasons.keys() == report.fallback_ops.keys()
    assert "cumprod ran in PyTorch (1x): the engine has no rule for it" in str(report)
    assert "does not cover these arguments (float64" in report.fallback_reasons["matmul"]
    assert "(float32, with gradients)" in report.fallback_reasons["conv1d"]


@pytest.mark.parametrize("accelerated", [True, False])
def test_check_compares_a_pipeline_and_leaves_it_as_it_was(device, accelerated, capsys):
    pipe = tiny_models.pipeline().to(device)
    if accelerated:
        headrace.accelerate(pipe)
    generator = torch.Generator().manual_seed(1)
    state = generator.get_state()
    comparison = headrace.check(pipe, "a cat", num_inference_steps=2, generator=generator, output_type="np")
    assert 0 < comparison.difference < 1e-4
    assert min(comparison.plain_seconds, comparison.headrace_seconds, comparison.headrace_bytes) > 0
    assert "difference" in capsys.readouterr().out
    assert torch.equal(generator.get_state(), state)
    assert bool(headrace.api.runners_of(pipe)) == accelerated


@pytest.mark.parametrize("name", ["cuda:99", "tpu", "meta", "cuda:x", 3.5])
def test_device_that_cannot_be_had_is_an_error(name):
    model = network()
    with pytest.raises(headrace.DeviceError, match="cpu"):
        headrace.accelerate(model, device=name)
    assert "forward" not in vars(model)
    assert model[0].weight.is_cpu


def test_explicit_device_moves_the_model(device):
    model = headrace.accelerate(network(), device=device)
    assert model(torch.randn(3, 8, device=device)).device.type == device
    assert_native(model)


def test_missing_driver_gives_one_message_and_the_pipeline_runs_plain(monkeypatch, recwarn):
    def refuse(_name):
        raise headrace.DeviceError("No driver was found. Install one.")

    pipe = tiny_models.pipeline()
    expected = tiny_models.paint(pipe)
    monkeypatch.setattr(_core, "open_device", refuse)
    assert torch.equal(tiny_models.paint(headrace.accelerate(pipe)), expected)
    messages = [str(it.message) for it in recwarn if it.category is headrace.HeadraceWarning]
    assert len(messages) == 1
    assert "Install one" in messages[0]
    assert headrace.report(pipe).calls == 0


def test_weights_mapped_at_an_odd_address_run_natively():
    model, x = network(), torch.randn(3, 8)
    expected = model(x)
    file = bytearray(b"x" + model[0].weight.numpy().tobytes())
    model[0].weight.data = torch.frombuffer(file, dtype=torch.float32, offset=1).view(64, 8)
    assert_close(headrace.accelerate(model)(x), expected)
    assert_native(model)


def test_other_objects_are_refused_by_name():
    with pytest.raises(headrace.Error, match="not a str"):
        headrace.accelerate("a model")


def test_call_over_the_budget_is_refused_and_the_next_works(device):
    plain, model = twins(network(device), memory_budget="1MiB")
    with pytest.raises(torch.OutOfMemoryError, match=r"memory_budget is 1\.00 MiB") as error:
        model(torch.randn(2_000_000, 8, device=device))
    assert isinstance(error.value, headrace.Error)
    x = torch.randn(3, 8, device=device)
    assert_close(model(x), plain(x))
    assert 0 < headrace.report(model).peak_bytes <= 2**20


def test_call_too_large_for_the_machine_is_an_error_and_the_next_works(device):
    width = 2**20  # Terabytes even when split.
    model = headrace.accelerate(nn.Sequential(nn.Linear(8, width), nn.LayerNorm(width), nn.Linear(width, 1)).to(device))
    x = torch.randn(1, 8, device=device)
    with pytest.raises(torch.OutOfMemoryError, match="smallest split"):
        model(x.expand(100_000_000, 8))
    assert model(x).isfinite().all()


def test_result_too_large_for_the_machine_is_an_error_and_the_next_works(device):
    model = headrace.accelerate(nn.Linear(8, 2**20).to(device))
    x = torch.randn(1, 8, device=device)
    with pytest.raises(torch.OutOfMemoryError, match=r"results take .*smaller size") as error:
        model(x.expand(100_000_000, 8))
    assert isinstance(error.value, headrace.Error)
    assert model(x).isfinite().all()


@pytest.mark.parametrize("width", range(4000, 4600, 100))
def test_least_budget_works_as_it_is_printed(width):
    model, x = nn.Sequential(nn.Linear(8, width), nn.LayerNorm(width), nn.Linear(width, 1)), torch.randn(900, 8)
    expected = model(x)
    with pytest.raises(torch.OutOfMemoryError, match="memory_budget is 6 bytes") as error:
        headrace.accelerate(model, memory_budget=6)(x)
    least = re.search(r"at least (.*?) \(", str(error.value))[1]
    assert_close(headrace.accelerate(model, memory_budget=least)(x), expected)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("6GiB", 6 << 30),
        ("6 GB", 6 * 10**9),
        ("6g", 6 << 30),
        (" .5mib", 1 << 19),
        ("12", 12),
        (7, 7),
        (np.int64(7), 7),
    ],
)
def test_amounts_of_memory(text, count):
    assert parse_bytes(text) == count


@pytest.mark.parametrize("text", ["", "lots", "-1GiB", "6 GiBs", "1,5GB", 0, True, float("nan"), [6]])
def test_nonsense_budget_is_named(text):
    with pytest.raises(headrace.Error, match="not an amount of memory"):
        headrace.accelerate(network(), memory_budget=text)


def test_module_with_no_forward_stands_for_its_children():
    models = headrace.accelerate(nn.ModuleDict({"a": nn.Linear(4, 4), "more": nn.ModuleList([nn.Linear(4, 4)])}))
    models["more"][0](models["a"](torch.ones(4)))
    assert headrace.report(models).calls == 2
    with pytest.raises(headrace.UsageError, match="not accelerated"):
        headrace.report(headrace.restore(models))


def test_check_takes_a_method():
    vae, latents = tiny_models.vae(), torch.randn(1, 4, 4, 4)
    assert 0 < headrace.check(vae.decode, latents).difference < 1e-4
    assert 0 < headrace.check(headrace.accelerate(vae).decode, latents).difference < 1e-4
    assert headrace.report(vae).calls == 2


def test_check_compares_numbers():
    gains = iter([1, 1, 3, 3])
    assert headrace.check(Lambda(lambda _, x: x.sum().item() * next(gains)), torch.ones(3)).difference == 2


def test_check_finds_a_method_that_has_another_name():
    class Renamed(nn.Linear):
        def twice(self, x):
            return self(self(x))

        twice.__name__ = "wrapper"

    model = headrace.accelerate(Renamed(4, 4))
    assert headrace.check(model.twice, torch.ones(4)).difference < 1e-4
    assert headrace.report(model).calls == 4

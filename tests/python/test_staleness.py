"""Whatever changes after warm-up takes effect on the next call."""

import collections
import contextvars
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import headrace
from headrace.capture import fingerprint
from helpers import Lambda, assert_close, assert_native

pytestmark = pytest.mark.usefixtures("inference")

GLOBAL_SCALE = 1.0


class Settings:
    __slots__ = ("gain",)


class Model(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(10)), nn.Dropout(1.0))
        self.register_buffer("shift", torch.randn(8))
        self.scale = 0.5
        self.options = {"factors": [1.0, 2.0], "nested": types.SimpleNamespace(squash=False)}
        self.array = np.ones(2)
        self.settings = Settings()
        self.settings.gain = 1.0
        self.box = box = [1.0]
        self.activation = lambda x: F.silu(x) * box[0]

    def forward(self, x):
        y = self.activation(self.layers(x) + x + self.shift) * self.scale * self.options["factors"][1]
        y = y * self.array[1].item() * self.settings.gain + self.offset
        return y.tanh() if self.options["nested"].squash else y


def last(model):
    return model.layers[9]


def patched_forward(model, _monkeypatch):
    original = last(model).forward
    last(model).forward = lambda x: original(x) * 2


def new_state(model):
    return {name: torch.randn_like(value) for name, value in model.state_dict().items()}


# Each change, and whether the tape and the plan outlive it.
CHANGES = {
    "weight_in_place": (lambda m, _: last(m).weight.mul_(2), True, True),
    "weight_through_data": (lambda m, _: last(m).weight.data.mul_(2), True, True),
    "weight_data_assigned": (lambda m, _: setattr(last(m).weight, "data", last(m).weight * 2), True, True),
    "parameter_replaced": (lambda m, _: setattr(last(m), "weight", nn.Parameter(last(m).weight * 2)), True, True),
    "buffer_replaced": (lambda m, _: setattr(m, "shift", m.shift + 1), True, True),
    "checkpoint_loaded": (lambda m, _: m.load_state_dict(new_state(m)), True, True),
    "checkpoint_assigned": (lambda m, _: m.load_state_dict(new_state(m), assign=True), True, True),
    "number": (lambda m, _: setattr(m, "scale", 0.25), False, True),
    "number_in_containers": (lambda m, _: m.options["factors"].__setitem__(1, 3.0), False, True),
    "number_in_array": (lambda m, _: m.array.fill(2), False, True),
    "number_in_slots": (lambda m, _: setattr(m.settings, "gain", 2.0), False, True),
    "number_in_closure": (lambda m, _: m.activation.__closure__[0].__setattr__("cell_contents", [2.0]), False, True),
    "class_attribute": (lambda _, patch: patch.setattr(Model, "offset", 1.0), False, True),
    "flag": (lambda m, _: setattr(m.options["nested"], "squash", True), False, False),
    "weight_transposed": (lambda m, _: setattr(last(m).weight, "data", last(m).weight.T), False, False),
    "weights_tied": (lambda m, _: setattr(last(m), "weight", m.layers[8].weight), False, False),
    "bias_removed": (lambda m, _: setattr(last(m), "bias", None), False, False),
    "module_replaced": (lambda m, _: m.layers.__setitem__(9, nn.Tanh()), False, False),
    "training": (lambda m, _: m.train(), False, False),
    "instance_forward": (patched_forward, False, False),
    "class_forward": (lambda _, patch: patch.setattr(nn.Dropout, "forward", lambda _, x: x * 2), False, False),
    "root_class_forward": (lambda _, patch: patch.setattr(Model, "forward", lambda _, x: x * 2), False, False),
    "functional": (lambda _, patch: patch.setattr(F, "silu", lambda x: x.sin()), False, False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_change_after_warm_up(device, name, monkeypatch):
    change, keeps_tape, keeps_plan = CHANGES[name]
    model = headrace.accelerate(Model().to(device).eval())
    x = torch.randn(4, 8, device=device)
    before = [model(x) for _ in range(3)][-1]
    assert headrace.report(model).replays == 2
    change(model, monkeypatch)
    results = [model(x) for _ in range(3)]
    with headrace.api.plain(model):
        expected = model(x)
    assert not torch.allclose(expected, before)
    assert_close(results, [expected] * 3)
    report = headrace.report(model)
    assert (report.captures == 1, report.plans == 1) == (keeps_tape, keeps_plan)


def test_dtype_changed_and_changed_back(device):
    model = headrace.accelerate(Model().to(device).eval())
    x = torch.randn(4, 8, device=device).bfloat16()
    first = [model.bfloat16()(x) for _ in range(3)][-1]
    assert model.float()(x.float()).dtype == torch.float32
    assert torch.equal(model.bfloat16()(x), first)
    assert headrace.report(model).plans == 2


def test_arguments(device):
    def forward(_, x, y, scale=1.0, options=None):
        return (x - y * 2) * scale + (options or {}).get("offset", 0.0)

    model = headrace.accelerate(Lambda(forward))
    a, b, options = torch.randn(8, device=device), torch.randn(8, device=device), {"offset": 1.0}
    for args in [(a, a), (a, b), (b, a), (a, b, 2.0), (a, b, 1.0, options), (a, b, 0.0), (a, a)]:
        assert_close(model(*args), forward(None, *args))
    options["offset"] = 5.0
    assert_close(model(a, b, 1.0, options), forward(None, a, b, 1.0, options))
    assert_native(model)
    assert headrace.report(model).plans == 2


def test_argument_that_is_one_of_the_models_tensors(device):
    model = headrace.accelerate(
        Lambda(lambda m, x: x + m.shift * 2 if x is m.shift else x - m.shift, shift=torch.ones(4, device=device))
    )
    other = torch.zeros(4, device=device)
    assert [model(x)[0] for x in (other, other, model.shift, model.shift, other)] == [-1, -1, 3, 3, -1]


def test_globals_need_refresh_or_no_replay(device, monkeypatch):
    replayed = headrace.accelerate(Lambda(lambda _, x: x * GLOBAL_SCALE))
    traced = headrace.accelerate(Lambda(lambda _, x: x * GLOBAL_SCALE), replay=False)
    x = torch.ones(2, device=device)
    replayed(x), traced(x)
    monkeypatch.setitem(globals(), "GLOBAL_SCALE", 3.0)
    assert traced(x)[0] == 3
    assert headrace.refresh(replayed)(x)[0] == 3
    report = headrace.report(traced)
    assert (report.captures, report.replays, report.plans) == (2, 0, 1)


@pytest.mark.parametrize("make", [set, collections.deque, collections.OrderedDict.fromkeys, dict.fromkeys, list])
def test_container_emptied_in_the_middle_of_the_fingerprint(make):
    """As another thread may do whenever the walk calls Python."""

    class Meddler:
        _fingerprint_attributes = ("state",)

        @property
        def state(self):
            container = vars(model).pop("container", None)
            if container:
                container.clear()

    model = torch.nn.Module()
    empty_digest = fingerprint.snapshot_model(model).digest
    model.container = make(Meddler() for _ in range(3))
    assert fingerprint.snapshot_model(model).digest != empty_digest
    assert fingerprint.snapshot_model(model).digest == empty_digest


def test_context_variable(device):
    gain, x = contextvars.ContextVar("gain", default=1.0), torch.ones(4, device=device)
    model = headrace.accelerate(Lambda(lambda self, x: x * self.gain.get(), gain=gain))
    assert [model(x)[0].item() for _ in range(2)] == [1, 1]
    gain.set(2.0)
    assert [model(x)[0].item() for _ in range(2)] == [2, 2]
    assert headrace.report(model).replays == 2


@pytest.mark.parametrize(
    "change",
    [list.pop, lambda it: it[-1].untyped_storage().resize_(0), lambda it: it[0].resize_(10**6)],
    ids=["deleted", "freed", "grown"],
)
def test_storages_are_not_held_for_a_guess_once_one_has_moved(device, change):
    tensors = [torch.ones(4, device=device) for _ in range(20)]
    storages = headrace._core.WeakStorages(tensor.untyped_storage() for tensor in tensors)
    assert [it.data_ptr() for it in storages.hold()] == [it.data_ptr() for it in tensors]
    change(tensors)
    assert storages.hold() is None

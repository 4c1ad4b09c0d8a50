"""Whatever autograd offers gives plain's gradients through an accelerated model, or a clear error."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import headrace
from headrace.bench.training.gradients import gradients_of, worst_gradient
from headrace.capture import autograd
from headrace.gradients import program
from helpers import Lambda, assert_close, assert_native, twins

pytestmark = pytest.mark.usefixtures("training")


@pytest.fixture(autouse=True)
def a_bucket_for_each_parameter(monkeypatch):
    monkeypatch.setattr(program, "LEAST_BUCKET_BYTES", 1)
    monkeypatch.setattr(program, "BUCKET_COUNT", 1000)


def layers(forward, device):
    return Lambda(forward, **{name: torch.nn.Linear(8, 8) for name in "abc"}).to(device)


def chain(self, x):
    return self.c(F.gelu(self.b(self.a(x).tanh())))


def assert_trains_alike(plain, model, device, loss=lambda it: it.square().sum(), steps=2):
    for _ in range(steps):
        x = torch.randn(4, 8, device=device)
        inputs = [x.clone().requires_grad_() for _ in range(2)]
        for each, given in zip((plain, model), inputs, strict=True):
            each.zero_grad()
            torch.manual_seed(1)
            loss(each(given)).backward()
        excess, name = worst_gradient(gradients_of(model), gradients_of(plain))
        assert excess <= 1, name
        assert_close(inputs[1].grad, inputs[0].grad)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor * ctx.saved_tensors[0], None


reverse = Reverse.apply


@pytest.mark.parametrize(
    ("function", "name"), [(lambda x: Reverse.apply(x, -3.0), "Reverse"), (lambda x: x.logcumsumexp(1), "logcumsumexp")]
)
def test_what_has_no_rule_is_differentiated_by_pytorch_and_named(device, function, name):
    def forward(self, x):
        skip = self.a(x)
        return self.c(function(self.b(skip))) + skip

    plain, model = twins(layers(forward, device))
    with pytest.warns(headrace.HeadraceWarning, match=name):
        assert_trains_alike(plain, model, device)
    report = headrace.report(model)
    assert (report.fallback_ops, report.backward_passes, report.replays) == ({name: 2}, 4, 1)
    assert "headrace" not in repr([vars(it) for it in (*Reverse.__mro__, *Reverse._backward_cls.__mro__)])


@pytest.mark.parametrize(
    "forward", [lambda self, x: self.b(reverse(self.a(x), 2.0)), lambda self, x: x @ reverse(self.a.weight, 2.0)]
)
def test_custom_function_bound_long_ago_keeps_its_gradient_and_is_named(device, forward):
    plain, model = twins(layers(forward, device))
    with pytest.warns(headrace.HeadraceWarning, match="Reverse"):
        assert_trains_alike(plain, model, device)


def test_pytorch_whose_custom_functions_cannot_be_seen_trains_plain(monkeypatch):
    assert autograd.sees_custom_functions()
    monkeypatch.setattr(autograd, "sees_custom_functions", lambda: False)
    with pytest.warns(headrace.HeadraceWarning, match="cannot follow the gradients"):
        assert_trains_alike(*twins(layers(chain, "cpu")), "cpu")


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_inside_and_around_the_model(device, reentrant):
    def forward(self, x):
        return self.c(checkpoint(lambda y: self.b(y).sin(), self.a(x), use_reentrant=reentrant))

    plain, model = twins(layers(forward, device))
    assert_trains_alike(plain, model, device)
    outer = [
        Lambda(lambda self, x: checkpoint(self.inner, x, use_reentrant=reentrant), inner=it) for it in (plain, model)
    ]
    assert_trains_alike(*outer, device)
    assert_native(model)


def test_hooks_on_tensors_and_modules_see_and_change_the_gradient(device):
    def forward(self, x):
        early = self.a(x)
        later = self.b(early)
        early.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        return self.c(later) * early

    plain, model = twins(layers(forward, device))
    seen = []
    for each in (plain, model):
        each.c.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 5,))
        each.b.weight.register_hook(lambda gradient: -gradient)
        each.a.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone()))
    with pytest.warns(headrace.HeadraceWarning):
        assert_trains_alike(plain, model, device)
    assert_close(seen[1::2], seen[::2])


def test_gradient_of_a_value_from_the_middle_is_whole(device):
    def forward(self, x):
        middle = self.a(x).view(2, 2, 8).tanh()
        return self.c(self.b(middle.flatten(0, 1))), middle

    x, results = torch.randn(4, 8, device=device), []
    for each in twins(layers(forward, device)):
        end, middle = each(x)
        middle.retain_grad()
        loss = end.square().sum() + middle.sum()
        (asked,) = torch.autograd.grad(loss, middle, retain_graph=True)
        middle.sum().backward(retain_graph=True)
        assert each.c.weight.grad is None
        partial = each.a.weight.grad.clone()
        loss.backward()
        results.append((asked, partial, middle.grad, gradients_of(each)))
    assert_close(results[1], results[0])
    assert_native(each)


def test_parameters_that_the_loss_does_not_use_get_none(device):
    plain, model = twins(layers(lambda self, x: (self.a(x), self.b(x)), device))
    assert_trains_alike(plain, model, device, loss=lambda it: it[1].sum())
    assert [it.weight.grad is None for it in (model.a, model.b, model.c)] == [True, False, True]


def test_shared_weights_views_and_writes_to_the_result(device):
    def forward(self, x):
        return F.linear(self.a(self.a(x)), self.a.weight.T)[1:, ::2]

    assert_trains_alike(*twins(layers(forward, device)), device, loss=lambda it: it.mul_(3).sin().sum())


def test_gradients_arrive_bucket_by_bucket(device):
    model, launches = headrace.accelerate(layers(chain, device)), []
    for layer in (model.a, model.c):
        layer.weight.register_hook(lambda _: launches.append(headrace.report(model).kernels.total()))
    model(torch.randn(4, 8, device=device)).sum().backward()
    assert launches[0] < launches[1]


def test_second_backward_needs_retain_graph(device):
    plain, model = twins(layers(chain, device))
    x = torch.randn(4, 8, device=device)
    for each in (plain, model):
        result = each(x)
        result.sum().backward(retain_graph=True)
        result.square().sum().backward()
        with pytest.raises(RuntimeError, match="second time"):
            result.sum().backward()
    assert_close(gradients_of(model), gradients_of(plain))


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda it: it.b.weight.detach().mul_(2), "inplace"), (lambda it: it.b.double(), "converted")],
)
def test_weight_changed_before_backward_is_an_error_and_the_next_step_works(device, change, message):
    model = headrace.accelerate(layers(chain, device))
    loss = model(torch.randn(4, 8, device=device)).sum()
    change(model)
    with pytest.raises(RuntimeError, match=message):
        loss.backward()
    assert_trains_alike(copy.deepcopy(model.float()), model, device)


def test_double_backward_is_a_clear_error(device):
    x = torch.randn(4, 8, device=device, requires_grad=True)
    with pytest.raises(headrace.Error, match="double backward"):
        torch.autograd.grad(headrace.accelerate(layers(chain, device))(x).sum(), x, create_graph=True)


def penalised(self, x):
    (slope,) = torch.autograd.grad(chain(self, x).sum(), x, create_graph=True)
    return slope


def scripted(self, x):
    return self.b(self.script(self.a(x)))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("forward", [penalised, scripted])
def test_model_whose_gradients_capture_would_lose_runs_plain(device, forward):
    model = layers(forward, device)
    if forward is scripted:
        if not hasattr(torch.jit, "trace"):
            pytest.skip("this PyTorch has no TorchScript")
        model.script = torch.jit.trace(torch.nn.Tanh(), torch.ones(1))
    plain, model = twins(model)
    with pytest.warns(headrace.HeadraceWarning, match="runs in PyTorch"):
        assert_trains_alike(plain, model, device)
    assert headrace.report(model).plain_calls == 2


def test_freezing_a_layer_takes_effect_at_once(device):
    plain, model = twins(layers(chain, device))
    for is_trained in (True, False, True):
        for each in (plain, model):
            each.b.requires_grad_(is_trained)
        assert_trains_alike(plain, model, device, steps=1)
    assert headrace.report(model).captures == 2


def test_weights_replaced_between_steps_get_the_gradients(device):
    plain, model = twins(layers(chain, device))
    assert_trains_alike(plain, model, device, steps=3)
    for each in (plain, model):
        each.a.weight = torch.nn.Parameter(each.a.weight.detach())
    assert_trains_alike(plain, model, device)
    for each in (plain, model):
        each.b.weight.data = each.b.weight.data * 2
    assert_trains_alike(plain, model, device)
    assert headrace.report(model).captures == 1


def test_working_memory_goes_with_the_backward_pass_or_the_result(device, monkeypatch):
    leases, lease = [], program.TrainingProgram.lease

    def watched(self, inputs):
        schedule, taken = lease(self, inputs)
        leases.append(weakref.ref(taken.memory))
        return schedule, taken

    monkeypatch.setattr(program.TrainingProgram, "lease", watched)
    model = headrace.accelerate(layers(chain, device))
    gc.disable()
    try:
        used, unused = (model(torch.randn(4, 8, device=device)).sum() for _ in range(2))
        assert all(it() is not None for it in leases)
        used.backward()
        del unused
        assert [it() for it in leases] == [None, None]
    finally:
        gc.enable()

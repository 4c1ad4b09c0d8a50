"""Any module gives plain's answer: fallbacks, value reads, hooks, random numbers, state and aliasing."""

import collections
import concurrent.futures
import copy
import dataclasses
import functools
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import headrace
from helpers import Lambda, assert_close, assert_native, twins

pytestmark = [
    pytest.mark.usefixtures("inference"),
    pytest.mark.filterwarnings("ignore:.*The result is right, but slower"),
]


def run_both(model, device, calls=3):
    """Holds the model to a plain twin on several inputs, and returns its report."""
    plain, model = twins(model.to(device))
    for _ in range(calls):
        x = torch.randn(4, 8, device=device)
        assert_close(model(x.clone()), plain(x.clone()))
    return headrace.report(model)


def notes(report):
    return " ".join(report.notes)


def test_unknown_function_runs_between_native_regions_and_replays(device):
    model = Lambda(
        lambda m, x: m.second(torch.cumprod(m.first(x), 1).relu() + x), first=nn.Linear(8, 8), second=nn.Linear(8, 2)
    )
    report = run_both(model, device)
    assert report.fallback_ops == {"cumprod": 3}
    assert (report.captures, report.replays, report.plans) == (1, 2, 2)
    assert "cumprod" in str(report)


def test_fallbacks_with_several_results_views_and_complex_numbers(device):
    def forward(_, x):
        values, positions = (x * 2).sort(dim=1)
        return torch.fft.rfft(values + 1).real * 2, positions + 1, (x + 1).diagonal()[1:] * 3

    assert run_both(Lambda(forward), device).replays == 2


def test_shape_that_depends_on_values(device):
    report = run_both(Lambda(lambda _, x: (kept := (x * 2)[x > 0]).sum() / kept.shape[0]), device, calls=6)
    assert "depends on values" in notes(report)


@pytest.mark.parametrize(
    "read",
    [bool, torch.Tensor.item, torch.Tensor.tolist, lambda t: t.cpu().numpy().item(), lambda t: "True" in repr(t)],
)
def test_reading_a_value_takes_the_right_branch(device, read):
    model = Lambda(lambda _, x: x.exp() if read((x * 2).sum() > 0) else x.sin())
    report = run_both(model, device, calls=8)
    assert report.replays == 0
    assert "reads a tensor's value" in notes(report)
    assert report.plans <= 3


def test_hooks_run_on_every_call_and_keep_real_tensors(device):
    plain, model = twins(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2)).to(device))
    x = torch.randn(4, 8, device=device)
    model(x), model(x)
    kept = []
    handles = [model[1].register_forward_hook(lambda _m, _args, output: kept.append(output) or output * 2)]
    plain[1].register_forward_hook(lambda _m, _args, output: output * 2)
    for _ in range(2):
        assert_close(model(x), plain(x))
    assert [type(it) for it in kept] == [torch.Tensor] * 2
    assert_close(kept, [F.gelu(plain[0](x))] * 2)
    assert "hook" in notes(headrace.report(model))
    handles.pop().remove()
    assert_close(model(x), plain[2](F.gelu(plain[0](x))))
    assert_native(model)


def test_hook_that_only_counts_and_global_hook(device):
    model = headrace.accelerate(nn.Sequential(nn.Linear(8, 8)).to(device))
    x, seen = torch.randn(4, 8, device=device), []
    model(x), model(x)
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _args: seen.append(type(module))):
        model(x), model(x)
    assert seen == [nn.Sequential, nn.Linear] * 2


@pytest.mark.parametrize(
    "noisy",
    [
        lambda x: F.dropout(x + 1, 0.5) * 2,
        lambda x: x + torch.randn_like(x),
        lambda x: x * random.random(),
        lambda x: x + torch.from_numpy(np.random.rand(8)).to(x),
    ],
    ids=["dropout", "torch", "python", "numpy"],
)
def test_random_numbers_are_plains(device, noisy):
    x = torch.randn(4, 8, device=device)

    def draw(model):
        torch.manual_seed(5), random.seed(5), np.random.seed(5)
        return [model(x) for _ in range(3)], torch.rand(1, device=device)

    plain, model = twins(Lambda(lambda _, x: noisy(x)))
    assert_close(draw(model), draw(plain))
    assert "random" in notes(headrace.report(model))


def reseeded(x):
    torch.manual_seed(0)
    return x + torch.randn(8).to(x)


def forked(x):
    with torch.random.fork_rng([]):
        return reseeded(x)


@pytest.mark.parametrize("noisy", [reseeded, forked])
def test_forward_that_seeds_the_generator(device, noisy):
    assert run_both(Lambda(lambda _, x: noisy(x)), device, calls=4).replays == 0


def test_users_generator(device):
    model = headrace.accelerate(Lambda(lambda _, x, generator: x * 2 + torch.rand(8, generator=generator).to(x)))
    x, ours, theirs = torch.randn(8, device=device), torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    for _ in range(3):
        assert_close(model(x, ours), x * 2 + torch.rand(8, generator=theirs).to(x))


def counting(module, x):
    module.count += 1
    return x * module.count


def remembering(module, x):
    previous, module.previous = module.previous, x * 2
    return x if previous is None else x + previous


def accumulating(module, x):
    before = module.total * 1
    module.total.add_(x.sum())
    return before + module.total


@pytest.mark.parametrize(
    "make",
    [
        lambda: Lambda(counting, count=0),
        lambda: Lambda(remembering, previous=None),
        lambda: Lambda(accumulating, total=nn.Buffer(torch.zeros(()))),
        lambda: Lambda(lambda m, x: m.log.append(x + 1) or sum(m.log), log=collections.deque(maxlen=2)),
        lambda: Lambda(lambda m, x: x * m.generator.random(), generator=random.Random(1)),
        lambda: Lambda(lambda m, x: m.norm(x * 2) + m.norm.running_mean, norm=nn.BatchNorm1d(8)),
    ],
    ids=["number", "tensor", "buffer", "deque", "opaque", "batch_norm"],
)
def test_state_that_forward_changes(device, make):
    assert run_both(make(), device, calls=5).replays == 0


def test_arguments_that_forward_changes(device):
    model = headrace.accelerate(Lambda(lambda _, x, rest: (x * 2, x.mul_(3) + rest.pop())))
    for _ in range(3):
        x, rest = torch.ones(4, device=device), [torch.ones(4, device=device)]
        doubled, total = model(x, rest)
        assert (doubled[0], total[0], x[0], rest) == (2, 4, 3, [])


def test_numpy_writes_to_memory_that_a_pending_op_has_read():
    def forward(_, x):
        y = x + 1
        array = y.numpy()
        doubled = y * 2
        array[:] = 0
        return doubled, y + 1

    run_both(Lambda(forward), "cpu")


def test_models_tensor_that_shares_memory_with_its_array():
    def forward(module, x):
        y = x * module.tensor
        module.array *= 2
        return y

    array = np.ones(2, dtype=np.float32)
    model = headrace.accelerate(Lambda(forward, array=array, tensor=torch.from_numpy(array)))
    assert [model(torch.ones(2))[0] for _ in range(3)] == [1, 2, 4]


def test_results_keep_their_types_and_alias_as_in_plain(device):
    pair = collections.namedtuple("Pair", "whole part")

    @dataclasses.dataclass
    class Result:
        pair: tuple
        extras: dict

    model = headrace.accelerate(Lambda(lambda _, x: Result(pair(y := x * 2, y[1:]), {"x": x, "list": [1, None]})))
    for _ in range(3):
        x = torch.ones(3, device=device)
        result = model(x)
        assert (type(result), type(result.pair), type(result.pair.whole)) == (Result, pair, torch.Tensor)
        assert result.extras["x"] is x
        assert result.extras["list"] == [1, None]
        result.extras["list"].append(2)
        result.pair.part.zero_()
        assert result.pair.whole.tolist() == [2, 0, 0]
    assert headrace.report(model).replays == 2


def test_result_whose_class_was_made_callable_is_replayed(device):
    class Output(collections.OrderedDict):
        __call__ = dict.copy

    model = headrace.accelerate(Lambda(lambda _, x: Output(sample=x * 2)))
    results = [model(torch.full((1,), value, device=device)) for value in (1.0, 2.0, 3.0)]
    assert [(type(it), it["sample"].item()) for it in results] == [(Output, 2), (Output, 4), (Output, 6)]
    assert headrace.report(model).replays == 2


def test_hosts_wrapper_does_not_make_globals_part_of_the_model(device):
    scope = {"unrelated": iter(range(3))}
    exec("def forward(self, x): return x * 2", scope)
    model = headrace.accelerate(type("Doubler", (nn.Module,), {"forward": scope["forward"]})())
    model.forward = functools.update_wrapper(functools.partial(model.forward), model.forward)
    for value in (1.0, 2.0, 3.0):
        scope["count"] = value
        assert model(torch.full((1,), value, device=device)).item() == 2 * value
    assert headrace.report(model).replays == 2


def test_kept_result_is_unchanged_by_later_calls(device):
    plain, model = twins(nn.Sequential(*(nn.Linear(8, 8) for _ in range(10))).to(device))
    given = [torch.randn(4, 8, device=device) for _ in range(4)]
    assert_close([model(x) for x in given], [plain(x) for x in given])


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[:, ::2], lambda x: x[1:, 1:9], lambda x: x[:1].expand(4, -1), lambda x: x[:0]]
)
def test_strided_unaligned_and_empty_inputs(device, view):
    model = headrace.accelerate(Lambda(lambda _, x: F.layer_norm(x, x.shape[-1:]) + x))
    for x in (view(torch.randn(16, 16, device=device)), view(torch.randn(16, 16, device=device)).contiguous()):
        assert_close(model(x), F.layer_norm(x, x.shape[-1:]) + x)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, x):
        return torch.cumprod(x, 0) * 2 + x


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_code_that_capture_cannot_see(device):
    def wave(x):
        return x.sin() + x

    scripted = [torch.jit.script(wave)] if hasattr(torch.jit, "script") else []  # Recent releases have none.

    def on_a_thread(x):
        results = []
        thread = threading.Thread(target=lambda: results.append(x.cos()))
        thread.start(), thread.join()
        return results[0]

    for function in (Doubling.apply, *scripted, on_a_thread):
        plain = Lambda(lambda _, x, function=function: (function(y := x * 2) + y, y))
        model = headrace.accelerate(copy.copy(plain))
        for _ in range(3):
            x = torch.randn(4, 8, device=device)
            result = model(x)
            assert_close(result, plain(x))
            assert [type(it) for it in result] == [torch.Tensor] * 2


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_tensors_stored_before_an_exception_have_their_values(device, error):
    elsewhere = []

    def forward(module, x):
        module.stored = x + 1
        elsewhere.append(module.table.sin()[:1])
        raise error

    model = headrace.accelerate(Lambda(forward, table=torch.zeros(2, device=device)))
    x = torch.ones(2, device=device)
    with pytest.raises(error):
        model(x)
    x.zero_()
    assert type(model.stored) is torch.Tensor
    assert model.stored.tolist() == [2, 2]
    assert elsewhere[0].tolist() == [0]


def with_cached_table(module, x):
    if module.table is None or len(module.table) < len(x):
        module.table = torch.arange(len(x), device=x.device).float().sin()
    return x + module.table[: len(x)]


def test_table_cached_during_a_failed_call_serves_the_next(device):
    def forward(module, x, index):
        return with_cached_table(module, x)[index]

    model = headrace.accelerate(Lambda(forward, table=None))
    x, index = torch.ones(4, device=device), torch.tensor([2], device=device)
    with pytest.raises(IndexError):
        model(x, index + 5)
    assert_close(model(x, index), 1 + index.sin())


def test_threads_share_a_model_that_caches_a_tensor(device):
    model = headrace.accelerate(Lambda(with_cached_table, table=None))

    def serve(length):
        result = model(torch.zeros(length, device=device))
        assert_close(result, torch.arange(length, device=device).sin())

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(2, 200)))


def test_set_that_another_thread_changes_while_the_model_is_checked():
    class Visitor:
        """Stands for the other thread: reading its slot is the moment at which that one gets to run."""

        __slots__ = ("seat",)

        def __getattr__(self, _name):
            visitors.update(range(3))
            raise AttributeError

    visitors = {Visitor(), Visitor()}
    model = headrace.accelerate(Lambda(lambda m, x: x * len(m.visitors), visitors=visitors))
    assert model(torch.ones(1)) == 5


def test_inference_mode_entered_part_way(device):
    def forward(_, x):
        y = x * 2
        with torch.inference_mode():
            total = x.cumprod(0)
        return y.cumprod_(0) + total

    run_both(Lambda(forward), device)


def test_class_that_holds_an_instance_of_itself(device):
    class Settings:
        gain = 2.0

    Settings.default = Settings()
    assert run_both(Lambda(lambda m, x: x * m.settings.default.gain, settings=Settings), device).replays == 2


class Marked(torch.Tensor):
    pass


def test_model_that_capture_would_change_runs_plain(device):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    padding = torch.tensor([[False, False, True, True]], device=device)
    for model in (
        Lambda(lambda m, x: m.encoder(x[None], src_key_padding_mask=padding), encoder=encoder),
        Lambda(lambda _, x: (x * 2).as_subclass(Marked) + 1),
    ):
        assert run_both(model, device).plain_calls == 3


def test_gradient_taken_inside_forward(device):
    def forward(module, x):
        with torch.enable_grad():
            y = (x * 2).requires_grad_()
            return torch.autograd.grad(module.layer(y).square().sum(), y)[0] + x

    run_both(Lambda(forward, layer=nn.Linear(8, 3)), device)


def test_inference_mode(device):
    with torch.inference_mode():
        assert run_both(nn.Sequential(nn.Linear(8, 8), nn.SiLU(inplace=True)), device).replays == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        lambda: nn.LSTM(8, 4),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 3)),
        lambda: nn.LazyLinear(3),
        lambda: Lambda(lambda m, x: m.layer(x.double()), layer=nn.Linear(8, 3).double()),
    ],
    ids=["transformer", "lstm", "weight_norm", "lazy", "float64"],
)
def test_stock_modules(device, make):
    model = headrace.accelerate(make().to(device).eval())
    for _ in range(3):
        x = torch.randn(4, 8, device=device)
        result = model(x)
        with headrace.api.plain(model):
            assert_close(result, model(x))


def test_threads_call_at_once_at_several_sizes(device):
    plain, model = twins(nn.Sequential(*(nn.Linear(16, 16) for _ in range(10))).to(device))
    given = [torch.randn(1 + index % 5, 16, device=device) for index in range(40)]
    results = [None] * len(given)

    def serve(first):
        with torch.no_grad():
            for index in range(first, len(given), 4):
                results[index] = model(given[index])

    threads = [threading.Thread(target=serve, args=(first,)) for first in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert_close(results, [plain(x) for x in given])
    assert_native(model)

"""A pytest plug-in that runs diffusers' own model tests with every model accelerated. tests/README.md has the command.

Those tests mostly compare a model with itself, so each class's first calls are also held to plain here.
"""

import collections
import copy

import diffusers
import torch

import headrace
from headrace.attachment import attachment_of
from headrace.measure import relative_error

CALLS_COMPARED = 3

_reports = collections.defaultdict(dict)
_errors = collections.defaultdict(list)


def _call(model, *args, **kwargs):
    name = type(model).__name__
    if attachment_of(model) is None:
        headrace.accelerate(model)
    runner = attachment_of(model).runner
    if runner is None:
        return torch.nn.Module.__call__(model, *args, **kwargs)
    _reports[name][id(runner.report)] = runner.report
    is_compared = not torch.is_grad_enabled() and model.dtype == torch.float32 and len(_errors[name]) < CALLS_COMPARED
    if is_compared:
        own_args, own_kwargs = copy.deepcopy((args, kwargs))
        with headrace.api.plain(model), torch.random.fork_rng():
            expected = torch.nn.Module.__call__(model, *own_args, **own_kwargs)
    result = torch.nn.Module.__call__(model, *args, **kwargs)
    if is_compared:
        _errors[name].append(relative_error(result, expected))
        assert _errors[name][-1] <= 1e-4
    return result


def pytest_configure():
    diffusers.ModelMixin.__call__ = _call


def pytest_terminal_summary(terminalreporter):
    for name, reports in sorted(_reports.items()):
        total = headrace.Report.total(reports)
        share = total.native_ops / max(total.native_ops + total.fallback_ops.total(), 1)
        error = max(_errors[name], default=float("nan"))
        counts = f"{total.calls} calls, {total.replays} replayed"
        terminalreporter.line(f"{name}: {counts}, error {error:.1e}, {share:.1%} native, {dict(total.fallback_ops)}")

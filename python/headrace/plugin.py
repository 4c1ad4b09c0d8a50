"""For plug-ins of hosts that share their models, move the weights themselves, and so cannot use `accelerate`."""

from collections.abc import Callable
from typing import Any

import torch

from headrace import _core, devices
from headrace.budget import WHAT_IS_FREE, Budget, Tenancy
from headrace.capture.rules import SECOND_RULES
from headrace.capture.rules.composites import as_rule
from headrace.capture.tracer import forbid_replay
from headrace.programs import Policy
from headrace.reporting import Report
from headrace.runner import Runner
from headrace.sizes import parse_bytes

__all__ = ["Engine", "Unwatched", "decompose"]


class Engine:
    """Runs functions of a model, and leaves no mark on it."""

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        memory_budget: int | str | None = None,
        replay: bool = True,
        uses_vulkan: bool = False,
        guards_overflow: bool = False,
        cancel_check: Callable[[], object] = lambda: None,
    ) -> None:
        """The first two settings are `accelerate`'s.

        Args:
            uses_vulkan: Run on the best Vulkan device, wherever the tensors are.
            guards_overflow: Work whose float16 result is not finite is done again in float32, as for a VAE.
            cancel_check: Called before each call, and every 50 ms of work on the CPU. It raises to cancel.
        """
        vulkan = devices.require_device("vulkan") if uses_vulkan else None
        budget = WHAT_IS_FREE if memory_budget is None else Budget(parse_bytes(memory_budget))
        if uses_vulkan or torch.version.hip or torch.xpu.is_available():
            tenancy: Tenancy | None = Tenancy(budget, model)
        else:
            tenancy = None if memory_budget is None else budget.admit([model], None)[model]
        self._runner = Runner(model, Policy(tenancy, guards_overflow, vulkan), replay, Report())
        self._cancel_check = cancel_check

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Functions are told apart by name. Whatever else one depends on must be in the model or in its arguments."""
        self._cancel_check()
        token = _core.cancel_check.set(self._cancel_check)
        try:
            return self._runner.call(function.__qualname__, function, args, kwargs)
        finally:
            _core.cancel_check.reset(token)

    def note_plain_call(self, reason: str) -> None:
        """For a call that the plug-in leaves to PyTorch, so that the report and one warning say so."""
        self._runner.tally.plain_call(reason, warn=True)

    def release(self) -> None:
        """Gives back the working memory, and keeps the plans."""
        self._runner.release()

    def report(self) -> Report:
        if self._runner.tenancy:
            self._runner.tenancy.describe_in(self._runner.report)
        return self._runner.report


class Unwatched:
    """An argument that changes all the time and is seldom used. Only a call that reads it is traced every time."""

    _fingerprint_attributes = ()

    def __init__(self, name: str, value: Any) -> None:
        self._name, self._value = name, value

    def read(self) -> Any:
        forbid_replay(f"it reads {self._name}")
        return self._value


def decompose(operator: Any, function: Callable[..., Any]) -> None:
    """Has capture trace a function of tensors, which must write to none of them, in place of a custom operator."""
    SECOND_RULES[operator] = as_rule(function)

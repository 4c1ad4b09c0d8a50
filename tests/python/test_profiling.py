"""`headrace.profiling`. No test here depends on how long anything takes."""

import json
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

import headrace
from headrace.breakdown import KINDS, Breakdown, Launch
from helpers import Lambda, assert_close, twins


def block(self, x):
    tokens = self.linear(self.norm(self.conv(x)).flatten(2).mT)[:, None]
    return F.scaled_dot_product_attention(tokens, tokens, tokens)


def network(device):
    layers = {"conv": torch.nn.Conv2d(8, 16, 3), "norm": torch.nn.GroupNorm(2, 16), "linear": torch.nn.Linear(16, 32)}
    return Lambda(block, **layers).to(device)


def flops_by_kind(breakdown):
    return [sum(it.flops for it in breakdown.launches if it.kind == kind) for kind in KINDS]


FLOPS = [2 * 50 * 16 * 32, 2 * 50 * 72 * 16, 4 * 2 * 25 * 25 * 32, 0]


def test_each_launch_is_counted_with_its_work_and_results_are_unchanged(device, inference, tmp_path):
    model, other = (headrace.accelerate(network(device)) for _ in range(2))
    x = torch.randn(2, 8, 7, 7, device=device)
    expected, launches = model(x), headrace.report(model).kernels.total()
    state = torch.get_rng_state()
    with headrace.profiling(repeats=1) as breakdown:
        assert all(torch.equal(model(x), expected) for _ in range(2))
        other(x)
    model(x)
    assert torch.equal(state, torch.get_rng_state())
    assert flops_by_kind(breakdown) == [3 * it for it in FLOPS]
    assert sum(map(breakdown.share, KINDS)) == pytest.approx(1)
    assert min(breakdown.ceiling_flops_per_second, breakdown.ceiling_bytes_per_second) > 0
    norm = next(it for it in breakdown.launches if it.kernel.startswith("group_norm"))
    assert norm.bytes == 4 * (2 * 50 * 16 + 2 * 16)

    report = headrace.report(model)
    assert len(report.breakdown.launches) == 2 * launches
    assert "of ceiling" in repr(report)
    assert len(headrace.report([model, other]).breakdown.launches) == 3 * launches

    breakdown.save_trace(tmp_path / "trace.json")
    _, *events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(it["ph"], it["name"]) for it in events] == [("X", it.kernel) for it in breakdown.launches]
    assert all(first["ts"] + first["dur"] <= second["ts"] for first, second in pairwise(events))


def test_backward_pass_is_timed_and_its_gradients_are_right(device, training):
    plain, model = twins(network(device))
    x = torch.randn(2, 8, 7, 7, device=device)
    with headrace.profiling(repeats=2) as breakdown:
        for each in (plain, model):
            each(x).square().sum().backward()
    assert_close(*([it.weight.grad for it in each.children()] for each in (model, plain)))
    assert len(breakdown.launches) == headrace.report(model).kernels.total()
    assert sum(flops_by_kind(breakdown)) > 2 * sum(FLOPS)


def test_table_gives_each_kernel_the_rate_that_is_nearer_its_ceiling():
    launches = [
        Launch("product", "", 2e-3, "product", "float16", 10**12, 10**6),
        *[Launch("norm", "", 3e-3, "other", "float16", 0, 3 * 10**9)] * 2,
    ]
    _, norm, product, *_, whole, ceilings = repr(Breakdown(launches, 1e15, 4e12)).splitlines()
    assert norm.split() == ["norm", "2", "6.000", "75.0%", "1,000", "GB/s", "25%"]
    assert product.split() == ["product", "1", "2.000", "25.0%", "500", "TFLOP/s", "50%"]
    assert whole.split()[:4] == ["all", "3", "8.000", "100.0%"]
    assert ceilings.endswith("1.000 ms")


def test_bad_count_of_repeats_is_named():
    with pytest.raises(headrace.UsageError, match="not 0"), headrace.profiling(0):
        pass


def test_indices_that_are_computed_in_place_stay_in_range(device, inference):
    def forward(self, x):
        return self.table(x.cumsum(0) + 2) + self.table((x.float().cumsum(0) * 2 + 1).cumsum(0).long())

    plain, model = twins(Lambda(forward, table=torch.nn.Embedding(10, 4)).to(device))
    x = torch.tensor([0, 1, 1], device=device)
    with headrace.profiling() as breakdown:
        assert_close(model(x), plain(x))
    assert any(it.kernel.startswith("gather") for it in breakdown.launches)

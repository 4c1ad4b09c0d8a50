"""The rows against torch.compile and the trend over sizes, on tiny models and with a back end that compiles nothing."""

from collections import defaultdict
from functools import partial

import pytest
import torch

import headrace
from headrace.bench import trend
from headrace.bench.arithmetic import count_flops
from headrace.bench.compiled import experiments, recipes
from headrace.bench.compiled.rows import ROWS
from headrace.bench.workloads import SD15, VAE
from tiny_workloads import TINY_FLUX, TINY_PIPELINE, TINY_UNET, TINY_VAE, TINY_WAN

pytestmark = pytest.mark.usefixtures("inference")

CPU = torch.device("cpu")
SIZE = (64, 48)
ROW = {row.name: row for row in ROWS}


@pytest.fixture
def modes(monkeypatch):
    """The mode that each graph was to be compiled in."""
    found = []

    def backend(graph, _inputs, mode="default"):
        found.append(mode)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    yield found
    torch.compiler.reset()


def assert_gives_its_figures(row, measured):
    for target in row.targets:
        assert target.value(measured) >= 0
        assert "Headrace" in target.sides.format_map(measured)


@pytest.mark.parametrize(
    ("workload", "names", "mode"),
    [
        (TINY_VAE, ["compiled-vae", "cpu-compiled-vae"], "default"),
        (TINY_WAN, ["compiled-wan"], "default"),
        (TINY_FLUX, ["compiled-flux"], "default"),
        (TINY_UNET, [name for name in ROW if "-sd" in name], "reduce-overhead"),
    ],
    ids=["vae", "wan", "flux", "unet"],
)
def test_all_compiling_is_done_before_the_measuring(workload, names, mode, modes, device):
    measure = experiments.steady_call(workload, SIZE, 2, torch.device(device))
    assert set(modes) == {mode}
    modes.clear()
    measured = measure()
    assert not modes
    assert measured["compiled_lapses"] == 0
    assert max(measured["compiled_error"], measured["headrace_error"]) <= measured["error_limit"]
    for name in names:
        assert_gives_its_figures(ROW[name], measured | {"compiled_mib": 1.0})  # A tiny model may need no new page.


def test_whole_picture(modes, device):
    measure = experiments.whole_picture(TINY_PIPELINE, SIZE, 3, 1, torch.device(device))
    assert modes == ["reduce-overhead", "default"]
    measured = measure()
    assert len(modes) == 2
    assert measured["difference"] < 1e-3  # Three steps and a decode, each within 1e-4.
    assert_gives_its_figures(ROW["compiled-picture"], measured)


@pytest.mark.usefixtures("modes")
def test_the_compiled_unet_is_channels_last_with_fused_projections():
    recipes.compile_in_place(TINY_UNET, model := TINY_UNET.build(CPU))
    assert model.conv_in.weight.is_contiguous(memory_format=torch.channels_last)
    assert {type(it).__name__ for it in model.attn_processors.values()} == {"FusedAttnProcessor2_0"}


@pytest.mark.usefixtures("modes")
def test_a_weakened_baseline_shows():
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    assert recipes.warm_up(partial(torch.compile(broken), torch.ones(2)), CPU)["compiled_lapses"] > 0
    with pytest.raises(headrace.Error, match="compiled nothing"):
        recipes.warm_up(partial(torch.ones, 2), CPU)


@pytest.mark.parametrize(("cost", "met"), [(50.0, True), (101.0, False)])
def test_targets_point_the_right_way(cost, met):
    measured = defaultdict(lambda: 100.0, headrace_ms=cost, headrace_mib=cost, kernels_ms=50.0, other_ms=5.0)
    measured |= {"worst_off": -cost / 400, "worst_extra_ms": cost}
    targets = [target for row in (*ROWS, *trend.ROWS) for target in row.targets if target.bound is not None]
    assert {target.is_met(target.value(measured)) for target in targets} == {met}


@pytest.mark.parametrize(("workload", "side", "tflop"), [(SD15, 512, 1.61), (VAE, 1024, 10.5)])
def test_flops_are_the_published_ones(workload, side, tflop):
    assert count_flops(workload, [(side, side)]) == [pytest.approx(tflop * 1e12, rel=5e-3)]


def test_the_sizes_span_the_range_and_many_are_odd():
    sides = [side for size in trend.SIZES for side in size]
    assert (len(set(trend.SIZES)), min(sides), max(sides)) == (40, 512, 1536)
    assert {side % 8 for side in sides} == {0}
    assert sum(side // 8 % 2 for side in sides) >= 20


def test_a_slow_size_stands_out_from_the_trend():
    flops = list(range(1, 41))
    times = [3.0 + 2 * count for count in flops]
    assert trend.deviations(flops, times) == pytest.approx([0] * 40, abs=1e-9)
    times[20] *= 1.3
    assert [index for index, off in enumerate(trend.deviations(flops, times)) if abs(off) > 0.2] == [20]


def test_many_sizes(device):
    sizes = [(40, 72), (64, 64), (104, 88)]
    measured = trend.many_sizes(TINY_UNET, SIZE, sizes, 2, torch.device(device))()
    assert measured["headrace_error"] <= measured["error_limit"]
    assert measured["worst_ms"] == measured[f"{measured['worst_width']}x{measured['worst_height']}_ms"]
    for target in trend.ROWS[0].targets:
        assert isinstance(target.value(measured), float)
        assert "Headrace" in target.sides.format_map(measured)

"""The logic of `headrace bench`, on tiny models. No test here depends on how long anything takes."""

import json
import os
from collections import defaultdict
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import pytest
import torch

import headrace
from headrace.bench import capped, changes, experiments, pipeline, rows, runner, streaming
from headrace.bench.fidelity import Reference, require_native
from headrace.bench.flux import FLUX
from headrace.bench.video import WAN, WAN_VAE
from headrace.bench.workloads import SD15, SDXL, VAE
from headrace.cli import main
from tiny_workloads import TINY_PIPELINE, TINY_UNET, TINY_VAE

CPU = torch.device("cpu")
SIZE = (64, 48)
TINY_EXPERIMENTS = {
    pipeline.capped_sweep: (TINY_PIPELINE, [SIZE, (40, 72)], 256 << 20, 3, 3),
    experiments.steady_call: (TINY_VAE, SIZE, 2),
    capped.against_plain: (TINY_VAE, (256, 256), 20 << 20),
    capped.against_whole: (TINY_VAE, (256, 256), 20 << 20),
    streaming.streamed_step: (SD15, SIZE, 2**30, 1),
    changes.changed_step: (TINY_UNET, SIZE),
    changes.first_steps: (TINY_UNET, SIZE),
    changes.switching_rounds: (TINY_UNET, SIZE, 4),
    experiments.first_call: (TINY_UNET, SIZE),
    experiments.unseen_sizes: (TINY_UNET, SIZE, [(40, 72)]),
    experiments.size_sweep: (TINY_UNET, TINY_VAE, [SIZE, (40, 72)]),
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def shrunk(experiment):
    """The same experiment, for the same side, on tiny models."""
    tiny = TINY_EXPERIMENTS[experiment.func]
    return partial(experiment.func, *tiny, *experiment.args[len(tiny) :])


def crash(_device):
    os._exit(1)


@pytest.mark.parametrize(
    ("workload", "millions"), [(SD15, 859.5), (SDXL, 2567), (VAE, 83.65), (WAN, 5000), (WAN_VAE, 704.7), (FLUX, 11900)]
)
def test_workloads_have_the_published_sizes(workload, millions):
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in workload.construct().parameters())
    assert count == workload.parameter_count == pytest.approx(millions * 1e6, rel=5e-4)


def test_weights_are_seeded_and_none_is_constant():
    first, second = TINY_UNET.build(CPU), TINY_UNET.build(CPU)
    for one, other in zip(first.parameters(), second.parameters(), strict=True):
        assert torch.equal(one, other)
        assert one.std() > 0


def test_another_architecture_is_refused():
    with pytest.raises(headrace.Error, match="parameters, not 5,"):
        replace(TINY_VAE, parameter_count=5).build(CPU)


@pytest.mark.parametrize(("dtype", "too_much"), [(torch.float32, 1.0002), (torch.bfloat16, 1.2)])
def test_the_fidelity_rule_passes_plain_and_stops_wrong_results(dtype, too_much):
    workload = replace(TINY_VAE, dtype=dtype)
    model, inputs = workload.build(CPU), workload.inputs(SIZE, CPU)
    reference, result = Reference(workload, model, inputs), workload.call(model, inputs)
    error = reference.check("plain", result)
    assert reference.limit == (1e-4 if dtype == torch.float32 else 1.5 * error)
    for factor in (too_much, float("nan")):
        with pytest.raises(headrace.Error, match="fidelity rule"):
            reference.check("Headrace", result * factor)


def test_a_reference_leaves_the_model_as_it_was():
    workload = replace(TINY_VAE, dtype=torch.bfloat16)
    model = workload.build(CPU)
    Reference(workload, model, workload.inputs(SIZE, CPU))
    torch.testing.assert_close(model.state_dict(), workload.build(CPU).state_dict(), rtol=0, atol=0)


def test_a_fallback_or_a_plain_run_is_not_timed():
    class Unusual(torch.nn.Linear):
        def forward(self, x):
            return torch.special.bessel_j0(super().forward(x))

    model = headrace.accelerate(Unusual(8, 8))
    with pytest.raises(headrace.Error, match="ran plain"):
        require_native(model)
    model(torch.ones(2, 8))
    with pytest.raises(headrace.Error, match=r"fell back.*bessel_j0"):
        require_native(model)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("row", rows.ROWS, ids=lambda row: row.name)
def test_each_row_measures_what_its_targets_read(row, device):
    if row.experiments[0].func is streaming.streamed_step and (device == "cpu" or "PYTEST_XDIST_WORKER" in os.environ):
        pytest.skip("weights are streamed only to a GPU, which the experiment fills")
    if device == "cuda" and "PYTEST_XDIST_WORKER" in os.environ and row.name.endswith(("capped", "flat")):
        pytest.skip("the experiment fills the card")
    # Only a GPU has a graphed side.
    measured = {"graphed_ms": 1.0} if device == "cpu" else {}
    for experiment in row.experiments:
        measured |= shrunk(experiment)(torch.device(device))
    assert any(name.endswith(("headrace_error", "difference")) for name in measured)
    for target in row.targets:
        assert isinstance(target.value(measured), float)
        assert "Headrace" in target.sides.format_map(measured)


@pytest.mark.parametrize("row", changes.ROWS, ids=lambda row: row.name)
def test_each_row_of_changes_measures_what_its_targets_read(row, device):
    measured = shrunk(row.experiments[0])(torch.device(device))
    assert measured["headrace_error"] <= measured["error_limit"]
    for target in row.targets:
        assert isinstance(target.value(measured), float)
        assert target.sides.format_map(measured)


@pytest.mark.parametrize(("headrace_cost", "met"), [(30.0, True), (300.0, False)])
def test_targets_point_the_right_way(headrace_cost, met):
    measured = defaultdict(lambda: 100.0)
    measured |= dict.fromkeys(["headrace_ms", "headrace_mib", "headrace_second_mib"], headrace_cost)
    measured |= {"headrace_s": headrace_cost / 20, "headrace_first_mib": 30.0, "seam": headrace_cost / 20}
    measured |= {"capped_s": headrace_cost, "growth_mib": headrace_cost - 30, "own_growth_mib": headrace_cost - 30}
    assert {target.is_met(target.value(measured)) for row in rows.ROWS for target in row.targets} == {met}


def test_rows_are_chosen_by_name_or_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert [row.name for row in runner.select(rows.ROWS, ["cpu"])] == ["cpu-sd15", "cpu-vae"]
    assert [row.name for row in runner.select(rows.ROWS, ["cpu-vae"])] == ["cpu-vae"]
    with pytest.raises(headrace.Error, match="no row called sd3"):
        runner.select(rows.ROWS, ["sd3"])
    with pytest.raises(headrace.Error, match="need an NVIDIA GPU"):
        runner.select(rows.ROWS, ["sdxl"])


def test_a_crashed_row_is_reported_and_the_others_still_run(monkeypatch, tmp_path, capsys):
    gpu_row, cpu_row = rows.ROWS[0], rows.ROWS[-1]
    crashing = replace(cpu_row, name="crashing", experiments=(crash,))
    working = replace(cpu_row, experiments=tuple(map(shrunk, cpu_row.experiments)))
    monkeypatch.setattr("headrace.bench.catalogue.ROWS", (gpu_row, crashing, working))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    files = {"json": "figures.json", "trace": "trace.json", "chart": "chart.svg"}
    assert main(["bench", "--breakdown", *(f"--{option}={tmp_path / name}" for option, name in files.items())]) == 1
    output, errors = capsys.readouterr()
    assert "these rows failed: crashing" in errors
    assert "at least 1.15x" in output
    assert "all: convolution" in output
    title, *launches = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert title["args"] == {"name": cpu_row.name}
    assert {launch["cat"] for launch in launches} == {"product", "convolution", "attention", "other"}
    skipped, failed, done = json.loads((tmp_path / "figures.json").read_text())["rows"]
    assert skipped["figures"][0]["verdict"] == "skipped: no GPU"
    assert failed["figures"][0]["verdict"] == "failed"
    assert done["figures"][0]["value"] == done["measurements"]["plain_ms"] / done["measurements"]["headrace_ms"]
    plain, ours = (float(it.get("width")) for it in ElementTree.parse(tmp_path / "chart.svg").findall("{*}rect[@x]"))
    longest = max(done["measurements"]["plain_ms"], done["measurements"]["headrace_ms"])
    assert ours / max(plain, ours) == pytest.approx(done["measurements"]["headrace_ms"] / longest, abs=1e-3)

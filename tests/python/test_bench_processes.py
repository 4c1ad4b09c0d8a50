"""How `headrace bench` orders the work of its processes. The order is read from a log, never from a clock."""

import os
import random
import time
from functools import partial

import torch

from headrace.bench import catalogue, runner, spilling
from headrace.bench.alternation import alternate, paired_ratio
from headrace.bench.rows import Row
from headrace.bench.stages import GIB, Room, Staged
from tiny_workloads import TINY_VAE

H100 = Room(cores=16, host_bytes=100 * GIB, device_bytes=79 * GIB)


def note(log, event):
    with log.open("a") as file:
        file.write(f"{event}\n")


def meeting(log, name, other, _device):
    """A set-up that ends only once the other has begun."""
    note(log, f"begin {name}")
    deadline = time.monotonic() + 120
    while f"begin {other}" not in log.read_text():
        assert time.monotonic() < deadline, "the set-ups did not run side by side"
        time.sleep(0.01)
    note(log, f"ready {name}")
    return lambda: note(log, f"measure {name}") or {}


def failing(_device):
    raise RuntimeError("no compiler")


def logging_side(log, name):
    return lambda: note(log, f"{name} {os.getpid()} {sorted(os.sched_getaffinity(0))}") or len(name)


def test_set_ups_run_side_by_side_and_all_end_before_any_measuring(tmp_path, monkeypatch):
    log, said = tmp_path / "log", []
    set_ups = {"a": partial(meeting, log, "a", "b"), "failing": failing, "b": partial(meeting, log, "b", "a")}
    monkeypatch.setattr(Room, "on", lambda _device: H100)
    rows = [Row(name, "cpu", (Staged(set_up, GIB, GIB),), ()) for name, set_up in set_ups.items()]
    errors = [outcome.error for outcome in runner.run(rows, say=said.append)]
    assert errors == [None, "RuntimeError: no compiler", None]
    assert log.read_text().splitlines()[4:] == ["measure a", "measure b"]
    assert [line.partition(": ")[2] for line in said] == ["a, failing, b"]


def test_waves_keep_to_the_cores_and_the_memory(monkeypatch):
    def waves(room, *names):
        return [
            [row.name for row in wave] for wave in runner.waves(runner.select(catalogue.ROWS, names), lambda _: room)
        ]

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    slow = ["sdxl-sizes", *(f"compiled-{it}" for it in ("sd15", "sd15-8", "sdxl", "sdxl-1360", "vae", "picture"))]
    others = ["compiled-wan", "compiled-flux", "attention"]
    assert waves(H100, "sdxl", *slow, *others) == [["sdxl"], slow, *([name] for name in others)]
    assert waves(Room(4, 100 * GIB, 79 * GIB), *slow[:3]) == [slow[:2], slow[2:3]]
    assert waves(Room(16, 8 * GIB, 79 * GIB), *slow[:2]) == [slow[:1], slow[1:2]]
    assert waves(Room(16, 100 * GIB, 24 * GIB), *slow[1:4]) == [slow[1:3], slow[3:4]]
    assert waves(H100, "compiled-flux", "cpu-compiled-vae") == [["compiled-flux"], ["cpu-compiled-vae"]]


def test_this_machine_has_room_for_something(device):
    room = Room.on(device)
    assert room.cores >= 1
    assert GIB // 4 < room.host_bytes <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert room.device_bytes > GIB // 4


def test_two_processes_take_turns_on_one_core(tmp_path):
    log = tmp_path / "log"
    seconds = alternate({name: partial(logging_side, log, name) for name in ("a", "bb")}, 3)
    assert seconds == {"a": [1] * 3, "bb": [2] * 3}
    names, processes, cores = zip(*(line.split(" ", 2) for line in log.read_text().splitlines()), strict=True)
    assert names == ("a", "bb") * 3
    assert len({*processes, str(os.getpid())}) == 3
    assert set(cores) == {str([max(os.sched_getaffinity(0))])}


def test_pairing_resolves_one_percent_on_a_host_that_drifts_by_half():
    draw = random.Random(0)
    host = [draw.uniform(1, 1.5) for _ in range(150)]
    ours, theirs = ([factor * speed * draw.gauss(1, 0.01) for speed in host] for factor in (1.01, 1))
    ratio, least, most = paired_ratio(ours, theirs)
    assert 1 < least < ratio < most < 1.02


def test_the_spilling_row_measures_what_its_target_reads(device):
    (target,) = spilling.ROWS[0].targets
    measured = spilling.roomy_calls(TINY_VAE, (32, 32), 5, torch.device(device))
    assert 0 < measured["least_ratio"] <= target.value(measured) <= measured["most_ratio"]
    assert "Headrace" in target.sides.format_map(measured)

"""`headrace batch --ray` on two real nodes on loopback, with no usage reporting, dashboard or cloud detection."""

import csv
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from headrace.batch.cluster import _Dispatcher, _Worker, private_ray_environment
from headrace.batch.jobs import Job
from tiny_voices import write_piper

CASES = [sys.executable, Path(__file__).with_name("ray_cases.py")]
BATCH = [sys.executable, "-m", "headrace", "batch", "jobs.txt", "--device=cpu"]


@pytest.fixture(scope="module")
def cluster():
    """Its address, and the environment for a driver."""
    with private_ray_environment():
        environment = os.environ.copy()
        server = subprocess.Popen(CASES, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        with server:
            yield next(line.split()[1] for line in server.stdout if line.startswith("address ")), environment
            server.stdin.close()
            server.wait()


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files_in(folder, suffix):
    return {path.name: path.read_bytes() for path in Path(folder).glob(f"*.{suffix}")}


def test_pictures_do_not_depend_on_the_number_of_workers(cluster, headrace_command):
    address, environment = cluster
    Path("jobs.txt").write_text("".join(f"a {colour} star\n" for colour in ("red", "blue", "green", "white", "pink")))
    options = ["--model=embedded", "--size=64x64", "--steps=2"]
    assert headrace_command(*BATCH[3:], "--out=here", *options)[0] == 0
    subprocess.run([*BATCH, "--out=there", f"--ray={address}", *options], env=environment, check=True, timeout=600)
    assert len(set(files_in("here", "png").values())) == 5
    assert files_in("there", "png") == files_in("here", "png")


def test_killed_workers_rows_are_retried_and_a_killed_driver_resumes(cluster):
    address, environment = cluster
    prompts = ["unlucky", *map(str, range(60)), "fatal"]
    Path("jobs.txt").write_text("\n".join(prompts))
    with subprocess.Popen([*CASES, address], env=environment) as driver:
        while len(files_in("out", "png")) < 20:
            assert driver.poll() is None
            time.sleep(0.05)
        driver.kill()
    early = {content.decode() for content in files_in("out", "png").values()}
    assert early < set(prompts[:-1])
    done = subprocess.run([*CASES, address], env=environment, capture_output=True, text=True, check=True, timeout=600)
    assert "line 62: its worker died 3 times" in done.stderr

    with Path("out/manifest.csv").open(encoding="utf-8-sig") as file:
        *rows, fatal = csv.DictReader(file)
    assert [Path("out", row["file"]).read_text() for row in rows] == prompts[:-1]
    assert sum(row["status"] == "kept" for row in rows) >= len(early) - 1
    assert fatal["status"] == "failed"
    attempted, nodes = zip(*map(str.split, Path("attempts").read_text().splitlines()), strict=True)
    assert attempted.count("unlucky") >= 2
    assert len(set(nodes)) == 2


def test_row_whose_reply_is_lost_to_the_next_rows_crash_is_not_blamed():
    """Real workers lose that race only now and then; this one always does."""
    waiting = [Job(line, prompt, {}, f"{line}.png", "") for line, prompt in enumerate(["before", "fatal", "after"])]
    worker = _Worker({}, SimpleNamespace(make=SimpleNamespace(remote=lambda job: job.prompt)))

    def get(call):
        if "fatal" in (call, *(queued for queued, _ in worker.calls)):
            raise ConnectionError
        return call.encode()

    def put_back(job):
        waiting.append(job)
        waiting.sort(key=lambda it: it.line)

    ray = SimpleNamespace(
        get=get, wait=lambda calls, timeout: (calls, []), kill=id, exceptions=SimpleNamespace(RayError=ConnectionError)
    )
    ledger = SimpleNamespace(
        count_waiting=waiting.__len__, take=lambda *_: waiting.pop(0) if waiting else None, put_back=put_back
    )
    assert {job.prompt: result for job, result in _Dispatcher(ray, ledger, id, [worker]).results()} == {
        "before": b"before",
        "fatal": "its worker died 3 times, perhaps for want of memory",
        "after": b"after",
    }


def test_model_that_cannot_be_loaded_ends_the_batch_with_one_message(cluster):
    address, environment = cluster
    Path("jobs.txt").write_text("a cat\n")
    command = [*BATCH, "--out=out", f"--ray={address}", "--model=./nowhere"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 1
    assert "headrace: the model folder nowhere does not exist" in done.stderr


def test_with_no_address_ray_starts_on_this_machine(tmp_path, headrace_command):
    Path("jobs.txt").write_text("Hello.\nGood day.\n")
    voice = f"--voice={write_piper(tmp_path)}"
    assert headrace_command(*BATCH[3:], "--out=here", voice)[0] == 0
    subprocess.run([*BATCH, "--out=there", voice, "--ray"], check=True, timeout=600)
    assert len(files_in("here", "wav")) == 2
    assert files_in("there", "wav") == files_in("here", "wav")

"""Two real processes train one model over gloo, on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import FLOAT32_TOLERANCE


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    path = tmp_path_factory.mktemp("two_processes") / "results.json"
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    # accelerate's launcher starts several processes on CPUs only through MPI. Told of GPUs, it starts them itself.
    command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    command += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}", "--num_cpu_threads_per_process=1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    script = Path(__file__).with_name("two_processes.py")
    done = subprocess.run([*command, script, path], env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(path.read_text())


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("way", ["ddp", "zero0", "zero1", "zero2"])
def test_model_accelerated_before_or_after_it_is_wrapped_learns_what_plain_does(results, way, when):
    result = results[way][when]
    assert result["change"] > 0.1
    assert result["error"] <= FLOAT32_TOLERANCE
    assert result["disagreement"] == 0
    assert result["counts"] == [6, 0, 0]
    assert result["replays"] >= 4, result["notes"]

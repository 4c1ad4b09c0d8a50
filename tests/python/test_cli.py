"""The `headrace` command, as a user meets it."""

import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import metadata

import pytest
from PIL import Image

from headrace import Error, embedded
from headrace.cli import models
from headrace.cli.output import write_atomically

QUICK = ["--model", "embedded", "--size", "72x64", "--steps", "2", "--device", "cpu"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture
def refusing_hub():
    class Refuse(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(403)

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        server.shutdown()


@pytest.fixture
def silent_hub():
    """Takes connections and never answers, as a broken network does."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{listener.getsockname()[1]}"}


def run_with_hub(hub, cache, *arguments):
    """In a new process, because the hub's client reads its settings on import."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= hub | {"HF_HOME": str(cache), "no_proxy": "127.0.0.1"}
    command = [sys.executable, "-m", "headrace", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def test_image_writes_the_picture_and_names_it(headrace_command):
    status, output, errors = headrace_command("image", "a red star", *QUICK)
    assert status == 0
    assert os.listdir() == ["headrace.png"]
    assert Image.open("headrace.png").size == (72, 64)
    assert os.path.realpath("headrace.png") in output
    assert "the embedded model, Headrace on cpu" in output
    assert "Drawing" in errors  # The progress bar.


def test_the_seed_decides_the_picture(headrace_command):
    for name, seed in (("first.png", "1"), ("again.png", "1"), ("other.png", "2")):
        assert headrace_command("image", "a star", *QUICK, "--seed", seed, "--out", name)[0] == 0
    first, again, other = (Image.open(name).tobytes() for name in ("first.png", "again.png", "other.png"))
    assert first == again != other


def test_a_negative_prompt_changes_the_picture_and_a_budget_does_not(headrace_command):
    runs = {"usual.png": [], "capped.png": ["--memory-budget", "1GiB"], "steered.png": ["--negative-prompt", "a star"]}
    for name, options in runs.items():
        assert headrace_command("image", "a red star", *QUICK, "--out", name, *options)[0] == 0
    usual, capped, steered = (Image.open(name).tobytes() for name in runs)
    assert usual == capped != steered


def test_version(headrace_command):
    assert headrace_command("--version")[:2] == (0, f"headrace {metadata.version('headrace')}\n")


def test_a_folder_is_a_model_and_the_suffix_picks_the_format(headrace_command):
    status, output, _ = headrace_command("image", "a star", *QUICK, "--model", str(embedded.FOLDER), "-o", "a.JPG")
    assert status == 0
    assert str(embedded.FOLDER) in output
    assert Image.open("a.JPG").format == "JPEG"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", "512"], "WIDTHxHEIGHT"),
        (["--size", "513x512"], "try 512x512"),
        (["--size", "0x64"], "try 8x64"),
        (["--size", "80000x64"], "try 8192x64"),
        (["--steps", "0"], "from 1 to"),
        (["--memory-budget", "lots"], "not an amount of memory"),
        (["--memory-budget", "1KiB"], "needs at least"),
        (["--seed", "-1"], "from 0 to"),
        (["--guidance", "nan"], "0 or more"),
        (["--out", "missing/a.png"], "does not exist"),
        (["--out", "."], "not a plain file"),
        (["--out", "a.txt"], "must end in"),
        (["--out", "a" * 300 + ".png"], "cannot write"),
        (["--device", "gpu"], "use cpu, cuda"),
        (["--device", "cuda:99"], "CUDA devices"),
        (["--model", "./missing"], "does not exist"),
        (["--model", "."], "not a diffusers pipeline"),
        (["--model", ""], "not a diffusers pipeline"),
    ],
)
def test_bad_input_gives_one_message_and_no_picture(headrace_command, arguments, message):
    status, output, errors = headrace_command("image", "a star", *QUICK, *arguments)
    assert status != 0
    assert message in errors
    assert len(errors.splitlines()) == 1
    assert not output
    assert not os.listdir()


def test_a_prompt_that_is_not_text_is_refused(headrace_command):
    status, _, errors = headrace_command("image", b"\xff".decode(errors="surrogateescape"), *QUICK)
    assert status != 0
    assert "not UTF-8" in errors


def test_a_damaged_model_is_an_error(headrace_command, tmp_path):
    folder = shutil.copytree(embedded.FOLDER, tmp_path / "damaged")
    os.truncate(folder / "unet" / "diffusion_pytorch_model.safetensors", 1000)
    status, _, errors = headrace_command("image", "a star", *QUICK, "--model", str(folder))
    assert status == 1
    assert f"cannot load {folder}" in errors.splitlines()[-1]
    assert not os.listdir()


def test_the_default_gives_way_to_the_embedded_model_in_one_line(refusing_hub, tmp_path):
    result = run_with_hub(refusing_hub, tmp_path, "image", "a star", "--size", "64x64", "--steps", "1")
    assert result.returncode == 0, result.stderr
    (notice,) = [line for line in result.stderr.splitlines() if line.strip() and "Drawing" not in line]
    assert models.DEFAULT in notice
    assert "403" in notice
    assert "the embedded model" in result.stdout


@pytest.mark.parametrize(("hub", "reason"), [("refusing_hub", "403"), ("silent_hub", "cannot be reached")])
def test_a_named_model_is_never_replaced(request, tmp_path, hub, reason):
    result = run_with_hub(request.getfixturevalue(hub), tmp_path, "image", "a star", "--model", models.DEFAULT)
    assert result.returncode == 1
    (message,) = result.stderr.splitlines()
    assert reason in message
    assert not os.listdir()


def test_a_model_downloaded_before_works_offline(tmp_path):
    repository, commit = tmp_path / "hub" / f"models--{models.DEFAULT.replace('/', '--')}", "0" * 40
    shutil.copytree(embedded.FOLDER, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    result = run_with_hub({"HF_HUB_OFFLINE": "1"}, tmp_path, "image", "a star", "--size", "64x64")
    assert result.returncode == 0, result.stderr
    assert f"2 steps, seed 0) with {models.DEFAULT}" in result.stdout


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "work" / "kept.png"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(Error, match="No space left"):
        write_atomically(path, b"new")
    assert path.read_bytes() == b"old"
    assert os.listdir() == ["kept.png"]


def test_demo_matches_plain_at_two_sizes_and_after_a_weight_change(headrace_command):
    status, output, _ = headrace_command("demo", *QUICK, "--size", "128x128")
    assert status == 0
    assert Image.open("headrace.png").size == (128, 128)
    rows = {line.split("  ")[0]: line.split() for line in output.splitlines()}
    assert "200x72" in rows["new size"]
    for label in ("first picture", "new size", "changed weights", "decode in 1/4 memory"):
        assert float(rows[label][-1]) < 1e-4
    assert float(output.split()[-1].rstrip(".")) > 1e-3, "the weight change must show, or its row proves nothing"


@pytest.mark.gpu
def test_the_gpu_is_the_default_device(headrace_command):
    status, output, _ = headrace_command("image", embedded.EXAMPLE_PROMPT, "--model", "embedded")
    assert status == 0
    assert "Headrace on cuda" in output

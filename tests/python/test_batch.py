"""`headrace batch` in one process, as a user meets it."""

import csv
import sqlite3
from html.parser import HTMLParser
from pathlib import Path

import pytest
import safetensors.torch
import torch

import changes
import tiny_models
import tiny_wan
from headrace import Error
from headrace.batch import ledger, listings
from headrace.batch.driver import run_batch
from headrace.batch.job_files import JobFile
from headrace.batch.jobs import Order
from tiny_voices import write_piper

OUT = Path("out")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def manifest():
    with (OUT / "manifest.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def made(content, on_job=lambda job: None):
    """Runs rows whose files hold their prompts. Returns the lines that were made, in order."""
    Path("jobs.csv").write_text(content)
    lines = []

    def maker(job):
        on_job(job)
        lines.append(job.line)
        return job.prompt.encode()

    run_batch(JobFile(Path("jobs.csv")), Order("pictures", "png", None, None, {"seed": 0}, Path()), OUT, lambda: maker)
    return lines


def test_pictures_are_the_image_commands_whatever_came_before(headrace_command, device):
    torch.manual_seed(0)
    pipe = tiny_models.pipeline()
    pipe.save_pretrained("model")
    Path("work").mkdir()
    safetensors.torch.save_file(changes.lora(pipe, 1), "work/style.safetensors")
    Path("work/broken.safetensors").write_bytes(b"no LoRA")
    rows = [
        "prompt;name;size;seed;lora;lora scale;mood",
        "a cat;a;;;style.safetensors",
        "a cat;b;;;style.safetensors;0,5",
    ]
    rows += ["a cat;c;;;broken.safetensors", "a cat;d;;;;;calm", "a dog;e;32x48;7", "a cat;f;31x48", "a cat;g;;;no.bin"]
    Path("work/jobs.csv").write_text("\n".join(rows))
    common = ["--model=model", "--steps=2", "--size=64x64", "--device", device]
    status, out, errors = headrace_command("batch", "work/jobs.csv", "--out=out", *common)
    assert status == 1
    assert "4 made, 0 there already, 3 failed" in out
    for expected in (
        "line 4: cannot load the LoRA",
        "line 7: size: each side",
        "line 8: cannot load",
        "pictures: mood",
    ):
        assert expected in errors
    pictures = {name: (OUT / f"{name}.png").read_bytes() for name in "abde"}
    assert len(set(pictures.values())) == 4
    for name, arguments in {"d": ["a cat"], "e": ["a dog", "--size=32x48", "--seed=7"]}.items():
        assert headrace_command("image", *common, *arguments)[0] == 0
        assert Path("headrace.png").read_bytes() == pictures[name]

    safetensors.torch.save_file(changes.lora(pipe, 2), "work/style.safetensors")
    assert "2 made, 2 there already" in headrace_command("batch", "work/jobs.csv", "--out=out", *common)[1]
    assert (OUT / "a.png").read_bytes() != pictures["a"]


def test_speech_is_the_speak_commands(headrace_command, tmp_path):
    voices = [write_piper(tmp_path, name, audio={"sample_rate": rate}) for name, rate in (("a", 16000), ("b", 8000))]
    Path("jobs.jsonl").write_text('{"text": "Hello."}\n{"text": "Good day.", "voice": "b.onnx", "speed": 2}\n')
    assert headrace_command("batch", "jobs.jsonl", "-o", "out", "--voice=a.onnx", "--device=cpu")[0] == 0
    for row, voice, speed in zip(manifest(), voices, (1, 2), strict=True):
        assert headrace_command("speak", row["prompt"], f"--voice={voice}", f"--speed={speed}", "--device=cpu")[0] == 0
        assert (OUT / row["file"]).read_bytes() == Path("headrace.wav").read_bytes()


def test_video_is_the_video_commands(headrace_command):
    torch.manual_seed(0)
    tiny_wan.pipeline().save_pretrained("model")
    Path("jobs.csv").write_text("prompt,frames\na cat,5\na dog,6\n")
    common = ["--model=model", "--size=64x32", "--steps=2", "--device=cpu"]
    assert "line 3: model" in headrace_command("batch", "jobs.csv", "-o", "out", *common)[2].replace(
        f"{Path.cwd()}/", ""
    )
    assert headrace_command("video", "a cat", "--frames=5", *common)[0] == 0
    assert (OUT / manifest()[0]["file"]).read_bytes() == Path("headrace.mp4").read_bytes()


def test_rows_are_grouped_by_what_they_load_and_then_by_size():
    rows = [f"{index},{'xy'[index % 2]},{8 * (1 + index // 2 % 2)}x8" for index in range(8)]
    assert made("\n".join(["prompt,lora,size", *rows])) == [4, 8, 2, 6, 5, 9, 3, 7]


def test_rerun_makes_only_what_is_missing_or_changed():
    def interrupt(job):
        if job.prompt == "c":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        made("prompt,name\na,\nb,named\nc,\nd,\n", interrupt)
    assert [row["status"] for row in manifest()] == ["made", "made", "waiting", "waiting"]
    (OUT / ".headrace-1.partial").touch()
    assert made("prompt,name\nnew,\na,\nb,named\nc,\nd,\na,\n") == [2, 5, 6]
    assert [row["status"] for row in manifest()] == ["made", "kept", "kept", "made", "made", "kept"]
    assert all((OUT / row["file"]).read_text() == row["prompt"] for row in manifest())
    (OUT / manifest()[1]["file"]).unlink()
    assert made("prompt,name\na,\nother,named\nc,\n") == [2, 3]
    assert (OUT / "named.png").read_text() == "other"
    assert not list(OUT.glob("*.partial"))


def test_files_that_no_batch_made_are_never_overwritten(capsys):
    OUT.mkdir()
    for name in ("mine.png", "index.html", "manifest.csv"):
        (OUT / name).write_text("mine")
    with pytest.raises(Error, match=r"manifest\.csv would be overwritten"):
        made("prompt\na\n")
    (OUT / "manifest.csv").unlink()
    assert made("prompt,name\na,mine\nb,x\nc,X\n") == [3]
    assert (OUT / "mine.png").read_text() == (OUT / "index.html").read_text() == "mine"
    assert "line 4: line 3 has the name x.png too" in capsys.readouterr().err


def test_folder_in_use_or_of_a_later_format_is_refused():
    OUT.mkdir()
    held = ledger.Ledger(OUT)
    with pytest.raises(Error, match="another batch"):
        made("prompt\na\n")
    held.close()
    database = sqlite3.connect(OUT / ledger.FILE)
    database.execute("PRAGMA user_version = 2")
    database.close()
    with pytest.raises(Error, match="later Headrace"):
        made("prompt\na\n")


def test_text_is_no_markup_in_the_contact_sheet_and_no_formula_in_the_manifest(monkeypatch):
    monkeypatch.setattr(listings, "PICTURES_ON_A_PAGE", 2)
    prompts = ["<script>alert(1)</script>", "=1+1", "@a;-b", "+1"]
    made("\n".join(["prompt", *prompts]))
    assert [row["prompt"] for row in manifest()] == [prompts[0], "'=1+1", "'@a;'-b", "'+1"]
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = text.append
    parser.feed((OUT / "index.html").read_text() + (OUT / "index-2.html").read_text())
    assert "script" not in dict(tags)
    assert f"2: {prompts[0]} (seed 0)" in text
    assert [attributes["src"] for tag, attributes in tags if tag == "img"] == [row["file"] for row in manifest()]
    assert all((OUT / attributes["href"]).exists() for tag, attributes in tags if tag == "a")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("prompt\n", [], "has no rows"),
        ("prompt\na\n", ["--speed=2"], "--speed is not for pictures"),
        ("prompt\na\n", ["--format=wav"], "pictures can be png"),
        ("prompt\na\n", ["--model=./nowhere"], "does not exist"),
        ("prompt\na\n", ["--ray", "--device=cuda:1"], "takes no number"),
    ],
)
def test_unusable_order_is_one_message(headrace_command, content, options, message):
    Path("jobs.csv").write_text(content)
    status, _, errors = headrace_command("batch", "jobs.csv", "--out=out", *options)
    assert status == 1
    assert message in errors

"""`headrace video`, as a user meets it."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import tiny_wan
from headrace import Error
from headrace.cli import models

av = pytest.importorskip("av")
pytest.importorskip("ftfy")


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wan")
    torch.manual_seed(0)
    tiny_wan.pipeline().save_pretrained(folder)
    return ["video", "a cat", "--model", str(folder), "--size", "64x32", "--frames", "9", "--steps", "2"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def frames_of(path):
    with av.open(path) as container:
        stream = container.streams.video[0]
        frames = list(container.decode(stream))
        assert b"avc1" in Path(path).read_bytes()
        assert frames[0].format.name == "yuv420p"
        return np.stack([frame.to_ndarray(format="rgb24") for frame in frames]), stream.average_rate


def test_writes_a_playable_video_with_or_without_a_first_frame(headrace_command, quick, device):
    status, out, _ = headrace_command(*quick, "--fps", "12", "--device", device)
    assert status == 0
    assert "headrace.mp4 (64x32, 9 frames" in out
    assert f"Headrace on {device}" in out
    frames, rate = frames_of("headrace.mp4")
    assert (frames.shape, rate) == ((9, 32, 64, 3), 12)

    Image.new("P", (50, 70), 3).save("first.png")
    assert headrace_command(*quick, "--image", "first.png", "-o", "other.mp4", "--device", device)[0] == 0
    other, _ = frames_of("other.mp4")
    assert other.shape == frames.shape
    assert not np.array_equal(other, frames)


def test_encoding_keeps_colours_and_order():
    from headrace.cli.mp4 import encode_mp4

    colours = np.array([(230, 20, 20), (20, 200, 40), (30, 40, 220), (128, 128, 128)], np.uint8)
    frames = np.tile(colours[:, None, None], (1, 32, 48, 1))
    Path("colours.mp4").write_bytes(encode_mp4(frames, (48, 32), 24))
    # Limited-range YUV costs a level or two. The wrong matrix would cost over 15.
    assert np.abs(frames_of("colours.mp4")[0].astype(int) - frames).max() <= 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--frames", "8"], "try --frames 5"),
        (["--size", "80x32"], "try --size 64x32"),
        (["-o", "clip.gif"], "must end in .mp4"),
        (["--image", "missing.png"], "is not a file"),
        (["--image", __file__], "as a picture"),
        (["--model", "embedded"], "not a video model"),
    ],
)
def test_bad_input_is_one_message(headrace_command, quick, arguments, message):
    status, _, errors = headrace_command(*quick, "--device", "cpu", *arguments)
    assert status != 0
    assert message in errors
    assert len(errors.splitlines()) == 1
    assert not list(Path().iterdir())


def test_a_default_model_that_cannot_be_had_is_one_message(headrace_command, monkeypatch):
    def refuse(repository):
        raise Error("offline mode is on")

    monkeypatch.setattr(models, "_download", refuse)
    status, _, errors = headrace_command("video", "a cat")
    assert status == 1
    (line,) = errors.splitlines()
    assert models.WAN in line
    assert "offline mode is on" in line


def test_a_model_of_the_other_kind_is_refused_before_any_step(headrace_command, quick):
    Image.new("RGB", (64, 32)).save("first.png")
    for arguments, message in (
        (["image", *quick[1:4]], "`headrace video` runs it"),
        ([*quick, "--model", "embedded", "--image", "first.png"], "is not a video model"),
    ):
        status, _, errors = headrace_command(*arguments, "--device", "cpu")
        assert status == 1
        assert message in errors

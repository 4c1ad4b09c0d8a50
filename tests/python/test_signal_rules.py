"""The layers of speech models give PyTorch's values and layouts natively, alone and in the kokoro package's model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import rnn

import headrace
import tiny_kokoro
from helpers import Lambda, assert_close, assert_faithful, assert_native, twins

pytestmark = [
    pytest.mark.usefixtures("inference"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]

# x is [2, 6, 37] and w is [6, 6, 5].
CASES = {
    "convolutions": lambda x, w: (
        F.conv1d(F.leaky_relu(x, 0.1), w, w[0, :, 0], padding=6, dilation=3) + x,
        F.conv1d(x, w[:, :2, :4], padding="same", groups=3),
        F.conv1d(F.pad(x, (4, 0)), w, stride=2),
    ),
    "transposed_convolutions": lambda x, w: (
        F.conv_transpose1d(x, w[:, :4], w[0, :4, 0], stride=3, padding=1),
        F.conv_transpose1d(x, w[:, :1, :3], stride=2, padding=1, output_padding=1, groups=6),
        F.conv_transpose1d(x, w[:, :2], stride=4, output_padding=3, groups=2, dilation=2),
    ),
    "norms": lambda x, w: (
        F.instance_norm(x + 5),
        F.conv1d(F.instance_norm(x, weight=w[0, :, 0], bias=w[1, :, 0]) * x[:, :, :1] + x[:, :, 1:2], w),
        torch._weight_norm(w, w[:, :1, :1] + 2),
    ),
    "resizing": lambda x, w: (
        F.interpolate(x, scale_factor=300),
        F.interpolate(x, size=50),
        F.interpolate(x, scale_factor=300, mode="linear"),
        F.interpolate(x, scale_factor=1 / 3, mode="linear"),
        F.interpolate(x, size=80, mode="linear", align_corners=True),
    ),
    "running_sums": lambda x, w: (x.cumsum(2), torch.cumsum(x.mT, dim=0), (x > 0).cumsum(-1)),
    "functions": lambda x, w: (torch.round(x * 4), x.ceil(), x.atan()),
}


def layouts(results):
    return [(it.dtype, it.shape, it.is_contiguous()) for it in results]


@pytest.mark.parametrize("name", CASES)
def test_rule(device, name):
    model = headrace.accelerate(Lambda(lambda _, x, w: CASES[name](x, w)))
    for _ in range(2):
        given = torch.randn(2, 6, 37, device=device), torch.randn(6, 6, 5, device=device)
        results, expected = model(*given), CASES[name](*(it.cpu() for it in given))
        assert layouts(results) == layouts(expected)
        for result, wanted in zip(results, expected, strict=True):
            assert_close(result.cpu(), wanted)
    assert_native(model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_vocoder_block(device, dtype):
    layers = torch.nn.Conv1d(16, 32, 7, padding=3), torch.nn.LeakyReLU(0.1), torch.nn.ConvTranspose1d(32, 8, 8, 4, 2)
    model = torch.nn.Sequential(*layers).to(device)
    assert_faithful(model, lambda model, x: model(x), (torch.randn(2, 16, 50, device=device),), dtype)


@pytest.mark.parametrize(
    "settings", [{}, {"bidirectional": True, "batch_first": True, "num_layers": 2}, {"bias": False, "num_layers": 3}]
)
def test_lstm(device, settings):
    plain = torch.nn.LSTM(10, 12, **settings).eval()
    model = headrace.accelerate(copy.deepcopy(plain).to(device))
    x, states = torch.randn(3, 3, 10), None
    for _ in range(2):
        given = None if states is None else tuple(it.to(device) for it in states)
        (result, last), (expected, states) = model(x.to(device), given), plain(x, states)
        assert layouts([result, *last]) == layouts([expected, *states])
        assert_close([it.cpu() for it in (result, *last)], [expected, *states])
    assert_native(model)


@pytest.mark.parametrize(("lengths", "is_native"), [([5, 5], True), ([3, 5], False)])
def test_packed_sequences_are_native_when_equally_long(device, lengths, is_native):
    def forward(self, x):
        packed = rnn.pack_padded_sequence(x, torch.tensor(lengths), batch_first=True, enforce_sorted=False)
        sequence, states = self.lstm(packed)
        return rnn.pad_packed_sequence(sequence, batch_first=True)[0], *states

    plain, model = twins(Lambda(forward, lstm=torch.nn.LSTM(4, 6, bidirectional=True)).to(device).eval())
    x = torch.randn(2, 5, 4, device=device)
    assert_close(model(x), plain(x))
    assert ("lstm" not in headrace.report(model).fallback_ops) == is_native


def test_kokoro_runs_its_convolutions_norms_and_lstms_natively(device, monkeypatch, tmp_path):
    model = tiny_kokoro.package(monkeypatch, tmp_path).KModel().eval().to(device)
    style = torch.randn(1, 256, device=device)
    # The vocoder takes the phase of bins that are nearly zero, which turns rounding into whole turns. So both runs are
    # given the plain run's spectrum, and the signal that it is made from is compared instead.
    stft, sources, spectra = model.decoder.generator.stft, [], []
    transform = stft.transform

    def first_spectrum(source):
        sources.append(source)
        spectra.append(transform(source))
        return spectra[0]

    def speak():
        torch.manual_seed(1)
        return model("hello you", style, return_output=True)

    stft.transform = first_spectrum
    expected = speak()
    headrace.accelerate(model)
    result = speak()
    assert torch.equal(result.pred_dur, expected.pred_dur)
    assert_close(sources[1], sources[0])
    assert_close(result.audio, expected.audio)
    report = headrace.report(model)
    assert report.plain_calls == 0
    assert [name for name in report.fallback_ops if any(word in name for word in ("conv", "norm", "lstm"))] == []

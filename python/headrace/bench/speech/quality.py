"""Whether two recordings sound alike, and whether a listener gets the words."""

from collections.abc import Sequence

import numpy as np

from headrace.bench.speech.sides import Samples

_WHISPER = "openai/whisper-base"
_WHISPER_RATE = 16000
_WINDOW = 1024


def spectral_difference(samples: Samples, reference: Samples) -> float:
    """Relative L2 error of the magnitude spectrogram, which unlike the waveform's ignores phase."""
    if len(samples) != len(reference):
        return float("inf")
    ours, theirs = (
        np.abs(np.fft.rfft(np.lib.stride_tricks.sliding_window_view(x, _WINDOW)[:: _WINDOW // 4] * np.hanning(_WINDOW)))
        for x in (samples, reference)
    )
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def word_errors(heard: Sequence[str], said: Sequence[str]) -> int:
    """The fewest words to insert, delete or replace."""
    costs = list(range(len(said) + 1))
    for row, word in enumerate(heard, 1):
        above, costs = costs, [row]
        for column, wanted in enumerate(said):
            costs.append(min(above[column] + (word != wanted), above[column + 1] + 1, costs[column] + 1))
    return costs[-1]


class Listener:
    """Whisper, decoding greedily."""

    def __init__(self) -> None:
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        self._processor = WhisperProcessor.from_pretrained(_WHISPER)
        self._model = WhisperForConditionalGeneration.from_pretrained(_WHISPER)

    def hear(self, samples: Samples, sample_rate: int) -> str:
        length = len(samples) * _WHISPER_RATE // sample_rate
        resampled = np.fft.irfft(np.fft.rfft(samples), length) * (length / len(samples))
        features = self._processor(resampled, sampling_rate=_WHISPER_RATE, return_tensors="pt").input_features
        tokens = self._model.generate(features, language="en", task="transcribe", max_new_tokens=100)
        return str(self._processor.batch_decode(tokens, skip_special_tokens=True)[0])

    def word_error_percent(self, recordings: Sequence[Samples], sample_rate: int, sentences: Sequence[str]) -> float:
        """Both texts go through Whisper's own normaliser, so that "nine" and "9" are the same word."""
        normalize = self._processor.tokenizer.normalize
        said = [normalize(sentence).split() for sentence in sentences]
        heard = [normalize(self.hear(samples, sample_rate)).split() for samples in recordings]
        return 100 * sum(map(word_errors, heard, said)) / sum(map(len, said))

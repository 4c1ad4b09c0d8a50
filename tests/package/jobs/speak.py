"""Speaks on the CPU, and prints how long the sound is and which libraries came from outside the environment."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np


def libraries():
    paths = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if ".so" in line}
    return {Path(path).name.partition(".so")[0] for path in paths if not path.startswith((sys.prefix, sys.base_prefix))}


def main():
    importlib.import_module("importlib.metadata")  # Brings the libraries of Python's own compression modules.
    before = libraries()
    import headrace

    outside = sorted(libraries() - before)
    voice = headrace.Voice("en_US-ljspeech-medium", device="cpu")
    sound = voice.speak("This environment has no PyTorch.", seed=0)
    seconds, loudness = len(sound) / voice.sample_rate, float(np.sqrt(np.mean(sound**2)))
    print(json.dumps({"seconds": seconds, "loudness": loudness, "outside": outside}))


main()

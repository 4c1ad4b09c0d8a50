"""The least that a program needs to speak a sentence with Piper in ONNX Runtime, for timing its start.

Run as a script, so that none of Headrace is imported: MODEL CONFIG TEXT THREADS. Writes raw samples.
"""

import json
import subprocess
import sys


def main(model: str, config_file: str, text: str, threads: str) -> None:
    with open(config_file, "rb") as file:
        config = json.load(file)
    command = ["espeak-ng", "-q", "--ipa", "-v", config["espeak"]["voice"], "--", text]
    espeak = subprocess.Popen(command, stdout=subprocess.PIPE)  # Runs while the rest loads.

    import numpy as np
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    table = config["phoneme_id_map"]
    phonemes = ", ".join(espeak.communicate()[0].decode().strip().splitlines()) + "."
    ids = [number for symbol in "^" + "_".join(["", *phonemes, "$"]) for number in table.get(symbol, [])]
    scales = np.array([config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")], np.float32)
    inputs = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}
    sys.stdout.buffer.write((session.run(None, inputs)[0].clip(-1, 1) * 32767).astype("<i2").tobytes())
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Voices whose "sound" spells out their inputs, so that a test can read back what the model was given."""

import json
import string

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

IPA = "æçðøŋœɐɑɒɔəɚɛɜɡɪɹɾʃʊʌʏʒʔˈˌːθᵻ\u0327\u0329"
PIPER_IDS = {symbol: number for number, symbol in enumerate("_^$ ,;:.!?" + string.ascii_lowercase + IPA)}
KOKORO_IDS = {
    symbol: number for number, symbol in enumerate('$ ,;:.!?—…"“”()AIOQTWYʤʧᵊ' + string.ascii_lowercase + IPA)
}
SCALE = 1 / 1024


def _write_model(file, inputs):
    """The output is every input, flattened and joined, times SCALE."""
    make = onnx.helper
    nodes, declared = [], []
    for name, (dtype, shape) in inputs.items():
        declared.append(make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        nodes.append(make.make_node("Cast", [name], [f"{name}_float"], to=onnx.TensorProto.FLOAT))
        nodes.append(make.make_node("Reshape", [f"{name}_float", "flat"], [f"{name}_flat"]))
    nodes.append(make.make_node("Concat", [f"{name}_flat" for name in inputs], ["joined"], axis=0))
    nodes.append(make.make_node("Mul", ["joined", "scale"], ["output"]))
    constants = [
        onnx.numpy_helper.from_array(np.array([-1]), "flat"),
        onnx.numpy_helper.from_array(np.array(SCALE, np.float32), "scale"),
    ]
    output = make.make_tensor_value_info("output", onnx.TensorProto.FLOAT, ["samples"])
    graph = make.make_graph(nodes, "echo", declared, [output], constants)
    file.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=8), file)


def write_piper(folder, name="tiny", **settings):
    """Its samples are the ids, their count, the three scales, and the speaker if there are several."""
    config = {
        "audio": {"sample_rate": 16000},
        "espeak": {"voice": "en-us"},
        "inference": {"noise_scale": 0.5, "length_scale": 1.5, "noise_w": 0.25},
        "phoneme_id_map": {symbol: [number] for symbol, number in PIPER_IDS.items()},
    } | settings
    inputs = {"input": ("int64", [1, "n"]), "input_lengths": ("int64", [1]), "scales": ("float32", [3])}
    if config.get("num_speakers", 1) > 1:
        inputs["sid"] = ("int64", [1])
    _write_model(folder / f"{name}.onnx", inputs)
    (folder / f"{name}.onnx.json").write_text(json.dumps(config))
    return folder / f"{name}.onnx"


def write_kokoro(folder, ids="input_ids", speed="float32"):
    """Its samples are the ids, the style and the speed. A style holds its row's number, negated in bf_tiny."""
    inputs = {ids: ("int64", [1, "n"]), "style": ("float32", [1, 256]), "speed": (speed, [1])}
    _write_model(folder / "onnx" / "model.onnx", inputs)
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": KOKORO_IDS}}))
    (folder / "voices").mkdir()
    rows = np.arange(510, dtype="<f4").repeat(256)
    rows.tofile(folder / "voices" / "af_tiny.bin")
    (-rows).tofile(folder / "voices" / "bf_tiny.bin")
    return folder


def given(samples):
    return (samples / SCALE).tolist()

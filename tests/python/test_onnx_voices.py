"""The real Piper and Kokoro files against ONNX Runtime. `pytest -s` prints the errors in docs/onnx.md."""

import json
import os

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

import headrace
from onnx_helpers import assert_matches, normal, reference_session, relative_error, run_reference

PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."
PIPER_VOICES = ["en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high"]
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"


def download(repository, file):
    try:
        return hf_hub_download(repository, file)
    except OSError as error:
        pytest.skip(f"{file} cannot be downloaded: {error}")


def piper_file(voice, suffix=""):
    return download("rhasspy/piper-voices", f"en/{voice.replace('-', '/')}/{voice}.onnx{suffix}")


def piper_inputs(voice, *texts, scales=(0, 1, 0)):
    with open(piper_file(voice, ".json"), encoding="utf-8") as file:
        ids_of = json.load(file)["phoneme_id_map"]
    rows = [[id for symbol in "_".join(f"^{text}$") for id in ids_of[symbol]] for text in texts]
    return {
        "input": np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows]),
        "input_lengths": np.array([len(row) for row in rows]),
        "scales": np.float32(scales),
    }


def nodes_of(model, op):
    return [node for node in model.graph.node if node.op_type == op]


def expose(model, names):
    """Makes values inside the graph its outputs, under new names, in place of the file's own."""
    del model.graph.output[:]
    for stage, name in names.items():
        model.graph.node.append(onnx.helper.make_node("Identity", [name], [stage]))
        model.graph.output.add(name=stage)


def feed(model, name, as_input):
    """Makes the readers of a value read a new input instead."""
    for node in model.graph.node:
        node.input[:] = [as_input if it == name else it for it in node.input]
    model.graph.input.append(onnx.helper.make_tensor_value_info(as_input, onnx.TensorProto.FLOAT, None))


def spectral_distance(audio, wanted):
    """Between the magnitudes of two spectrograms, relative to the second."""
    frames = (np.lib.stride_tricks.sliding_window_view(it.ravel(), 1024)[::256] for it in (audio, wanted))
    return relative_error(*(np.abs(np.fft.rfft(it * np.hanning(1024))) for it in frames))


@pytest.mark.parametrize("voice", PIPER_VOICES)
def test_piper_sample_by_sample(voice, device):
    path = piper_file(voice)
    model, session = headrace.Model(path, device), reference_session(path)
    for text in (PHONEMES, PHONEMES[:1], PHONEMES[:1]):
        inputs = piper_inputs(voice, text)
        print(voice, assert_matches(model.run(inputs), run_reference(session, inputs)))
    # One wait for each spline of the duration predictor. The frame count comes with the last.
    assert model.statistics.read_backs == 3 * 3


def test_piper_by_stage_with_the_same_noise(device, tmp_path):
    """Loud noise sends some of the splines' inputs outside their interval, and a batch has a mask that hides some.
    The decoder magnifies its input's rounding up to a hundredfold, even in float64, so both sides start it alike."""
    voice, path = PIPER_VOICES[1], tmp_path / "stages.onnx"
    source = onnx.load(piper_file(voice))
    feed(source, nodes_of(source, "RandomNormalLike")[0].output[0], "duration_noise")
    stages = {
        "encoder": nodes_of(source, "Split")[0].input[0],
        "lengths": nodes_of(source, "Ceil")[0].input[0],
        "durations": nodes_of(source, "Ceil")[0].output[0],
        "flow": nodes_of(source, "LeakyRelu")[0].input[0],
        "audio": "output",
    }
    expose(source, stages)
    onnx.save(source, path)
    inputs = piper_inputs(voice, PHONEMES[:16], PHONEMES[:9], scales=(0, 1, 1))
    inputs["duration_noise"] = normal(2, 2, inputs["input"].shape[1])
    inputs["duration_noise"][:, :, 3] = -5.5
    wanted = run_reference(reference_session(path), inputs)

    del source.graph.node[-len(stages) :]
    feed(source, stages["flow"], "given_flow")
    expose(source, stages)
    onnx.save(source, path)
    print(assert_matches(headrace.Model(path, device).run(inputs | {"given_flow": wanted["flow"]}), wanted))


def test_piper_follows_the_seed(device):
    model = headrace.Model(piper_file(PIPER_VOICES[1]), device)
    inputs = piper_inputs(PIPER_VOICES[1], PHONEMES[:9], scales=(0.667, 1, 0.8))
    first, other, again = (model.run(inputs, seed=seed)["output"] for seed in (1, 2, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def add_speakers(model, count):
    """As in VITS, a speaker's embedding is added inside the duration predictor, each flow layer and the decoder."""
    graph, make_node = model.graph, onnx.helper.make_node
    # The export of a single speaker gives the unused input's name to its table of phonemes.
    next(it for it in graph.initializer if it.name == "sid").name = "phonemes"
    next(it for it in graph.node if "sid" in it.input).input[0] = "phonemes"
    shapes = {it.name: tuple(it.dims) for it in graph.initializer}
    weights = {"speakers": normal(count, 512), "last_axis": np.array([-1])}
    nodes = [make_node("Gather", ["speakers", "sid"], ["g0"]), make_node("Unsqueeze", ["g0", "last_axis"], ["g"])]
    for node in graph.node:
        nodes.append(node)
        name = node.input[1] if node.op_type == "Conv" else None
        if name in ("dp.pre.weight", "dec.conv_pre.weight") or shapes.get(name) == (384, 192, 5):
            result, condition = node.output[0], f"cond{len(nodes)}"
            weights[f"{condition}.weight"] = normal(shapes[name][0], 512, 1, seed=len(nodes)) / 200
            node.output[0] += ".plain"
            nodes.append(make_node("Conv", ["g", f"{condition}.weight"], [condition]))
            nodes.append(make_node("Add", [node.output[0], condition], [result]))
    assert len(weights) == 2 + 18
    del graph.node[:]
    graph.node.extend(nodes)
    graph.initializer.extend(onnx.numpy_helper.from_array(it, name) for name, it in weights.items())
    graph.input.append(onnx.helper.make_tensor_value_info("sid", onnx.TensorProto.INT64, ["batch_size"]))


def test_piper_with_several_speakers(device, tmp_path):
    voice, path = PIPER_VOICES[0], tmp_path / "speakers.onnx"
    source = onnx.load(piper_file(voice))
    add_speakers(source, 4)
    onnx.save(source, path)
    model, session = headrace.Model(path, device), reference_session(path)
    calls = [piper_inputs(voice, PHONEMES[:16]) | {"sid": np.array([speaker])} for speaker in (0, 3, 4)]
    results = [model.run(inputs) for inputs in calls[:2]]
    for inputs, result in zip(calls, results, strict=False):
        print(assert_matches(result, run_reference(session, inputs)))
    assert not np.array_equal(results[0]["output"], results[1]["output"])
    with pytest.raises(headrace.OutOfRangeError, match="Index 4 is out of range for a table of 4 entries"):
        model.run(calls[2])


def kokoro_style(text):
    """From the voice file that HEADRACE_KOKORO_VOICE names, or else from the hub."""
    path = os.environ.get("HEADRACE_KOKORO_VOICE", "")
    rows = np.fromfile(path if os.path.isfile(path) else download(KOKORO, "voices/af_heart.bin"), "<f4")
    return rows.reshape(-1, 1, 256)[len(text)]


def kokoro_inputs(text, style):
    with open(download(KOKORO, "tokenizer.json"), encoding="utf-8") as file:
        ids_of = json.load(file)["model"]["vocab"]
    ids = np.array([[0, *(ids_of[symbol] for symbol in text), 0]])
    return {"input_ids": ids, "style": style, "speed": np.float32([1])}


def test_kokoro_by_spectrum(device):
    path, text = download(KOKORO, "onnx/model.onnx"), PHONEMES[:23]
    inputs = kokoro_inputs(text, kokoro_style(text))
    (audio,) = headrace.Model(path, device).run(inputs).values()
    (wanted,) = reference_session(path).run(None, inputs)
    print("spectrum", spectral_distance(audio, wanted))
    assert spectral_distance(audio, wanted) < 0.1


def test_kokoro_by_stage(device, tmp_path):
    """Two stages amplify rounding: the sine of a phase of thousands of radians, and the angle of bins that are next to
    zero. So what follows each is compared from the same start, and the whole only by its spectrum."""
    path = tmp_path / "stages.onnx"
    source = onnx.load(download(KOKORO, "onnx/model.onnx"))
    producer = {name: node for node in source.graph.node for name in node.output}
    shapes = {it.name: tuple(it.dims) for it in source.graph.initializer}
    convolutions = {shapes[it.input[1]]: it for it in nodes_of(source, "Conv") + nodes_of(source, "ConvTranspose")}
    harmonics = convolutions[256, 22, 12].input[0]
    phase = next(it for it in nodes_of(source, "Sin") if producer[it.input[0]].op_type == "Transpose").input[0]
    stages = {
        "lengths": nodes_of(source, "Round")[0].input[0],
        "durations": nodes_of(source, "Round")[0].output[0],
        "text_pitch_energy": convolutions[1024, 514, 1].input[0],
        "decoder": convolutions[512, 256, 20].input[0],
        "phase": phase,
        "magnitudes": producer[harmonics].input[0],
        "harmonics": harmonics,
        "audio": "waveform",
    }
    inputs = kokoro_inputs(PHONEMES[:16], np.zeros((1, 256), np.float32))
    expose(source, stages)
    onnx.save(source, path)
    wanted = run_reference(reference_session(path), inputs)

    del source.graph.node[-len(stages) :]
    feed(source, phase, "given_phase")
    feed(source, harmonics, "given_harmonics")
    inputs |= {"given_phase": wanted["phase"], "given_harmonics": wanted.pop("harmonics")}
    expose(source, {stage: stages[stage] for stage in wanted})
    onnx.save(source, path)
    results = headrace.Model(path, device).run(inputs)
    path.unlink()
    np.testing.assert_array_equal(results["durations"], wanted["durations"])
    print(assert_matches(results, wanted))

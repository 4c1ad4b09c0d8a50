"""ONNX files as people save, move and damage them."""

import os
import random
import re
import resource
from pathlib import Path

import numpy as np
import onnx
import pytest

import headrace
from onnx_helpers import normal, parse

LAYER = "(float[n, 200] x) => (float[n, 100] y) { h = MatMul(x, w) b = Add(h, bias) y = Tanh(b) }"


def layer():
    return parse(LAYER, w=normal(200, 100) / 10, bias=normal(100))


def assert_is_layer(path):
    x = normal(3, 200)
    wanted = np.tanh(x @ (normal(200, 100) / 10) + normal(100))
    np.testing.assert_allclose(headrace.Model(path).run({"x": x})["y"], wanted, atol=1e-5)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model" / "net.onnx"


def assert_refused(path, model, message):
    path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    with pytest.raises(headrace.Error, match=message) as caught:
        headrace.Model(path)
    assert str(path) in str(caught.value)


def save_with_external_data(path, **options):
    onnx.save(layer(), path, save_as_external_data=True, size_threshold=0, **options)
    return onnx.load(path, load_external_data=False)


@pytest.mark.parametrize("options", [{"location": "weights.bin"}, {"all_tensors_to_one_file": False}])
def test_external_weights(path, options, monkeypatch):
    save_with_external_data(path, **options)
    assert path.stat().st_size < 1000
    assert_is_layer(path)
    monkeypatch.chdir(path.parent)
    assert_is_layer(path.name)


def test_external_weights_in_a_download_cache(path, tmp_path):
    """Both files are links into a folder of blobs."""
    save_with_external_data(path, location="weights.bin")
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(path.parent.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        file.symlink_to(f"../blobs/{number}")
    assert_is_layer(path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "../other.bin", "outside the model's folder"),
        ("location", "inner/../../other.bin", "outside the model's folder"),
        ("location", "{folder}/other.bin", "outside the model's folder"),
        ("location", "link.bin", "outside the model's folder"),
        ("location", "", "outside the model's folder"),
        ("location", "missing.bin", '"missing.bin", cannot be found'),
        ("location", "inner", "is a folder"),
        ("location", "pipe", "not a regular file"),
        ("offset", "80000", "needs 80000 bytes from byte 80000"),
        ("offset", str(2**63 - 1), "Download that file again"),
        ("offset", "-4", "not a count of bytes"),
        ("length", "12", "needs 80000 bytes, but has 12"),
    ],
)
def test_bad_external_data(path, tmp_path, key, value, message):
    model = save_with_external_data(path, location="weights.bin")
    (tmp_path / "other.bin").write_bytes((path.parent / "weights.bin").read_bytes())
    (path.parent / "link.bin").symlink_to(tmp_path / "other.bin")
    (path.parent / "inner").mkdir()
    os.mkfifo(path.parent / "pipe")
    next(it for it in model.graph.initializer[0].external_data if it.key == key).value = value.format(folder=tmp_path)
    assert_refused(path, model, message)


def test_weights_as_numbers_and_nodes_in_any_order(path):
    model = layer()
    for tensor in model.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(onnx.helper.make_tensor(tensor.name, tensor.data_type, values.shape, values.ravel().tolist()))
    model.graph.node.reverse()
    onnx.save(model, path)
    assert_is_layer(path)


def test_a_loaded_model_needs_its_file_no_more(path):
    onnx.save(layer(), path)
    model, inputs = headrace.Model(path), {"x": normal(3, 200)}
    wanted = headrace.Model(path).run(inputs)["y"]
    path.write_bytes(b"")
    np.testing.assert_array_equal(model.run(inputs)["y"], wanted)


def test_what_is_not_a_file(path):
    with pytest.raises(headrace.Error, match="cannot be opened: No such file"):
        headrace.Model(path)
    with pytest.raises(headrace.Error, match="is a folder"):
        headrace.Model(path.parent)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "It is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(60), "zip archive"),
        (b'{"audio": {"sample_rate": 22050}}', "It is JSON"),
        (b"<!DOCTYPE html><html></html>", "web page"),
        (b"RIFF" + bytes(range(200)), "not an ONNX model"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_foreign_files(path, content, message):
    assert_refused(path, content, message)


def test_a_file_cut_short_anywhere(path):
    whole = parse("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=normal(2)).SerializeToString()
    for length in range(1, len(whole)):
        assert_refused(path, whole[:length], "cut short")


def test_all_that_is_unsupported_is_listed_at_once(path):
    model = parse(
        """(float[2] x, bool c, uint16[2] wide) => (float[2] y) {
            a = Det(x) b = Det(a) d = com.microsoft.FusedConv(b) e = Resize<antialias=1>(d) f = Relu<slope=1>(e)
            y = If(c) <then_branch = yes () => (z) { z = Tan(f) }, else_branch = no () => (z) { z = Neg(f) }> }""",
        opset=11,
    )
    listed = r"Det \(2 times\), If, Relu with slope, Resize with antialias, Tan, com.microsoft.FusedConv, opset 11, "
    assert_refused(path, model, listed + r"the dtype uint16\. Export")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Neg(z)", 'Nothing in it makes the value "z"'),
        ("y = Neg(x) y = Abs(x)", 'makes the value "y" twice'),
        ("a = Add(x, y) y = Neg(a)", "depends on its own result"),
        ("y = Cast(x)", "attribute to is missing"),
    ],
)
def test_unsound_graphs(path, body, message):
    assert_refused(path, parse(f"(float[2] x) => (float[2] y) {{ {body} }}"), message)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ([2**37], "needs 549755813888 bytes, but has 8"),
        ([2**32] * 2, "over 2\\^40"),
        ([-2], "negative"),
        ([1] * 9, "8 axes"),
    ],
)
def test_a_weight_with_a_false_shape(path, shape, message):
    model = parse("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=normal(2))
    model.graph.initializer[0].dims[:] = shape
    assert_refused(path, model, message)


def field(number, content):
    length, size = bytearray(), len(content)
    while size >= 128:
        length.append(size % 128 + 128)
        size //= 128
    return bytes([number * 8 + 2, *length, size]) + content


def test_limits_on_nesting_and_size(path):
    graph = b""
    for _ in range(3000):
        graph = field(1, field(4, b"If") + field(5, field(6, graph)))
    opset = field(8, b"\x10\x11")
    assert_refused(path, field(7, graph) + opset, "nest over 16 deep")
    assert_refused(path, field(7, field(1, field(4, b"Neg")) * (2**20 + 1)) + opset, "over 1048576 nodes")
    os.truncate(path, 2**31)
    with pytest.raises(headrace.Error, match="over 2 GiB"):
        headrace.Model(path)


# Between them these reach every family of ops, and every rewrite made at loading.
FUZZED = [
    """e = Gather(table, ids) t = Transpose<perm=[0, 2, 1]>(e) p = Pad<mode="reflect">(t, pads)
    c = Conv<pads=[1, 1], dilations=[1], strides=[1], group=1>(p, filters, row) m = ReduceMean<axes=[2]>(c)
    d = Sub(c, m) s = Mul(d, d) v = ReduceMean<axes=[2]>(s) w = Add(v, half) r = Sqrt(w) n = Div(d, r)
    g = Gemm<transB=1>(x, matrix, row) u = Unsqueeze(g, two) k = Slice(u, zero, four, one) a = Add(k, unit)
    b = Mul(a, n) l = LeakyRelu<alpha=0.1>(b) z = ConvTranspose<strides=[2], output_padding=[1]>(l, filters)
    y = Resize<mode="linear">(z, "", scales)""",
    """h = MatMul(x, matrix) j = Add(h, row) i = MatMul(x, matrix) keep = Greater(j, i) found = NonZero(keep)
    places = Transpose(found) picked = GatherND(j, places) put = ScatterND(i, places, picked) s = Shape(put)
    n = Gather(s, first) r = Range(nought, n, first) t = Tile(r, two) c = CumSum<reverse=1>(t, nought)
    a, b = Split<axis=0>(c) m = Mod(a, four) e = Expand(m, s) g = GatherElements<axis=1>(put, e)
    o = ArgMin<axis=1>(g) q = Cast<to=1>(o) y = Concat<axis=1>(q, g)""",
    """e = Gather(table, ids) t = Transpose<perm=[1, 0, 2]>(e) s, h, c = LSTM<hidden_size=1>(t, gates, recurrent)
    f = Reshape(s, signal) z = STFT<onesided=1>(f, first, row, "") p = MaxPool<kernel_shape=[2, 1], ceil_mode=1>(z)
    a = AveragePool<kernel_shape=[1, 2], pads=[0, 1, 0, 0]>(p) k = Transpose<perm=[0, 1, 3, 2]>(a) m = MatMul(a, k)
    w = Softmax<axis=-1>(m) o = MatMul(w, a) n = RandomNormalLike(o) u = Add(o, n) v = Trilu(u, first)
    l = Flatten<axis=2>(v) r = Resize<mode="cubic">(e, "", scales) i = InstanceNormalization(r, five, five)
    j = LayerNormalization(i, half) b = ReduceSum<keepdims=0>(j) y = Mul(l, b)""",
]
FUZZED_WEIGHTS = {
    **{"table": normal(6, 4), "filters": normal(4, 4, 3), "row": normal(4), "matrix": normal(4, 4), "five": normal(5)},
    **{"gates": normal(1, 4, 4), "recurrent": normal(1, 4, 1), "scales": np.float32([1, 1, 1.5])},
    **{"half": np.float32(0.5), "unit": np.float32(1), "nought": np.int64(0), "first": np.int64(1)},
    **{"zero": [0], "one": [1], "two": [2], "four": [4], "pads": [0, 0, 1, 0, 0, 2], "signal": [1, -1, 1]},
}
ODD_INTEGERS = [0, 1, -1, 2, -2, 3, 5, 9, 17, -100, 2**41, 2**62, 2**63 - 1, -(2**63)]


def mutate(model, rng):
    """Changes one thing and keeps the file well-formed, so that the damage reaches the ops."""
    graph = model.graph
    node, weight = rng.choice(graph.node), rng.choice(graph.initializer)
    values = onnx.numpy_helper.to_array(weight).copy()
    match rng.randrange(7):
        case 0:
            node.op_type = rng.choice(headrace.Model.supported_ops())
            del node.attribute[:]
        case 1:
            earlier = [name for it in graph.node[: list(graph.node).index(node)] for name in it.output]
            position = rng.randrange(len(node.input) + 1)
            node.input[position : position + 1] = [rng.choice(["", "x", "ids", *earlier, *FUZZED_WEIGHTS])]
        case 2:
            del node.input[-1:]
        case 3:
            for attribute in node.attribute:
                attribute.i = rng.choice(ODD_INTEGERS) if attribute.HasField("i") and rng.random() < 0.7 else 1
                if attribute.ints:
                    attribute.ClearField("i")
                    attribute.ints[rng.randrange(len(attribute.ints))] = rng.choice(ODD_INTEGERS)
        case 4 if values.size:
            odd = ODD_INTEGERS if values.dtype == np.int64 else [0, -1, 1e-9, 3, np.inf, np.nan]
            values.flat[rng.randrange(values.size)] = rng.choice(odd if values.dtype.itemsize > 2 else [0, 3])
        case 5:
            values = np.resize(values, [rng.randrange(5) for _ in range(rng.randrange(5))])
        case 6:
            values = np.ones_like(values, rng.choice([bool, np.uint8, np.int64, np.float16, np.float64]))
    weight.CopyFrom(onnx.numpy_helper.from_array(values, weight.name))


@pytest.fixture
def little_memory():
    """One changed byte can ask for gigabytes, which is no fault but takes long."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    held_bytes = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (held_bytes + 2**28, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, before)


@pytest.mark.usefixtures("little_memory")
@pytest.mark.parametrize("body", FUZZED, ids=["convolutions", "indices", "sequences"])
def test_fuzzed_files_run_or_raise(path, body):
    """HEADRACE_FUZZ_ROUNDS makes it a longer run. After a crash, the file at fault is the one in tmp_path."""
    sound = parse(f"(int64[1, 5] ids, float[1, 4] x) => (y) {{ {body} }}", **FUZZED_WEIGHTS)
    inputs = {"ids": np.array([[0, 5, 2, 2, 1]]), "x": normal(1, 4)}
    onnx.save(sound, path)
    assert np.isfinite(headrace.Model(path).run(inputs)["y"]).all()
    rng, rounds, ran = random.Random(0), int(os.environ.get("HEADRACE_FUZZ_ROUNDS", "1500")), 0
    for _ in range(rounds):
        model = onnx.ModelProto.FromString(sound.SerializeToString())
        for _ in range(rng.randrange(4)):
            mutate(model, rng)
        content = bytearray(model.SerializeToString())
        for _ in range(rng.choice([1, 3]) if model == sound else 0):
            content[rng.randrange(len(content))] = rng.randrange(256)
        path.write_bytes(content)
        try:
            headrace.Model(path, host_elements=rng.choice([None, 0]), threads=1).run(inputs, seed=0)
            ran += 1
        except headrace.Error as error:
            if "Please report" in str(error) or "A rewrite" in str(error) or "not before it" in str(error):
                raise
    assert rounds / 20 < ran < rounds

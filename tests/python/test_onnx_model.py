"""headrace.Model on small files: results against ONNX Runtime, cuts, plans, seeds and bad arguments."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import headrace
from onnx_helpers import assert_matches, normal, parse, reference_session, run_reference


@pytest.fixture
def saved(tmp_path):
    def save(text, opset=17, **weights):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.onnx"
        onnx.save(parse(text, opset, **weights), path)
        return path

    return save


def checked(path, device, *calls, **options):
    model, session = headrace.Model(path, device, **options), reference_session(path)
    for inputs in calls:
        assert_matches(model.run(inputs), run_reference(session, inputs))
    return model


def kernels(model, inputs):
    """Without the copies around a recording, and without the names of implementations."""
    names = (it.kernel for it in model.profile(inputs, 1) if not it.kernel.startswith("copy"))
    return [next(filter(name.startswith, ("layer_norm", "norm_factors", name.split("_")[0]))) for name in names]


LAYER = """(float[1, n, 16] x) => (float[1, n, 8] y) { h = MatMul(x, w) b = Add(h, bias) y = Relu(b) }"""


@pytest.fixture
def layer(saved):
    return saved(LAYER, w=normal(16, 8), bias=normal(8))


def test_describes_itself(tmp_path):
    source = parse(LAYER, w=normal(16, 8), bias=normal(8))
    onnx.helper.set_model_props(source, {"sample_rate": "22050"})
    source.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [16, 8]))
    onnx.save(source, tmp_path / "größe 1.onnx")
    model = headrace.Model(str(tmp_path / "größe 1.onnx"))
    assert {name: (it.dtype, it.shape) for name, it in model.inputs.items()} == {"x": ("float32", (1, None, 16))}
    assert model.outputs["y"].shape == (1, None, 8)
    assert (model.metadata, model.device) == ({"sample_rate": "22050"}, "cpu")


def test_imports_neither_torch_nor_onnx(layer):
    code = f"""
import sys, numpy, headrace
assert headrace.Model({str(layer)!r}).run({{"x": numpy.ones((1, 3, 16), "f")}})["y"].shape == (1, 3, 8)
assert not {{"torch", "onnx", "onnxruntime"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("opset", range(13, 22))
def test_every_opset(saved, device, opset):
    """These ops changed their signatures on the way."""
    mean = "ReduceMean<axes=[1]>(x)" if opset < 18 else "ReduceMean(x, one)"
    split = "Split<axis=2>(c)" if opset < 18 else "Split<axis=2, num_outputs=2>(c)"
    path = saved(
        f"""(float[2, 3, n] x) => (float[2, 3, m] y) <int64[1] one = {{1}}, int64[6] pads = {{0, 0, 2, 0, 0, 1}}> {{
            m = {mean} c = Sub(x, m) a, b = {split} d = Mul(a, b) y = Pad<mode="reflect">(d, pads) }}""",
        opset,
    )
    checked(path, device, {"x": normal(2, 3, 10)}, {"x": normal(2, 3, 10_000)})


def test_shape_arithmetic_costs_no_kernel_and_no_wait(saved, device):
    path = saved(
        """(float[n, m] x) => (float[a, b] y) <int64[1] zero = {0}, int64[1] two = {2}, int64[1] rest = {-1}> {
            s = Shape(x) n = Gather(s, zero) h = Div(n, two) t = Concat<axis=0>(h, rest)
            e = Exp(x) y = Reshape(e, t) }"""
    )
    model = checked(path, device, {"x": normal(6, 5)}, {"x": normal(10, 3)}, host_elements=0)
    assert (model.statistics.kernels, model.statistics.read_backs) == (2, 0)


def test_equal_arithmetic_on_sizes_follows_each_run(saved, device):
    """The two halves are alike only when the inputs' sizes are, and in what they do with them only in part."""
    halves = " ".join(
        f"s{x} = Shape({x}) n{x} = Gather(s{x}, zero) r{x} = Range(zero, n{x}, one) c{x} = Cast<to={to}>(r{x})"
        for x, to in (("a", 1), ("b", 6))
    )
    path = saved(f"(float[n] a, float[m] b) => (ca, cb) {{ {halves} }}", zero=np.int64(0), one=np.int64(1))
    sizes = [(3, 3), (3, 5), (5, 3), (50_000, 50_000), (3, 3)]
    checked(path, device, *({"a": normal(n), "b": normal(m)} for n, m in sizes))


REPEAT = """(float[1, n, 16] x) => (float[m, 8] y) <int64 zero = {0}, float none = {0}, float step = {1}> {
    h = MatMul(x, w) r = Relu(h) total = ReduceSum<keepdims=0>(r) count = Floor(total)
    positions = Range(none, count, step) column = Unsqueeze(positions, one) row = ReduceMax<axes=[1], keepdims=0>(h)
    product = Mul(column, row) y = MatMul(product, v) }"""


def test_a_size_that_depends_on_data_cuts_the_graph(saved, device):
    path = saved(REPEAT, w=normal(16, 8), v=normal(8, 8), one=np.array([1]))
    calls = [{"x": normal(1, 7, 16, seed=seed)} for seed in range(3)] + [{"x": np.zeros((1, 7, 16), np.float32)}]
    model = checked(path, device, *calls)
    assert model.statistics.read_backs == len(calls)
    assert len({len(model.run(it)["y"]) for it in calls}) == len(calls)


@pytest.mark.parametrize("limit", [-100, 0, 100], ids=["all", "some", "none"])
def test_selection_by_a_mask(saved, device, limit):
    path = saved(
        """(float[n, 16] x, float limit) => (float[n, 8] y) {
            h = MatMul(x, w) keep = Greater(h, limit) found = NonZero(keep) places = Transpose(found)
            picked = GatherND(h, places) changed = Sin(picked) placed = ScatterND(h, places, changed)
            y = MatMul(placed, v) }""",
        w=normal(16, 8),
        v=normal(8, 8),
    )
    checked(path, device, *({"x": normal(n, 16), "limit": np.array(limit, np.float32)} for n in (5, 9000)))


def test_a_scatter_to_one_run_needs_no_wait(saved, device):
    path = saved("(float[n] x, int64[3, 1] places) => (y) { e = Exp(x) y = ScatterND(e, places, u) }", u=normal(3))
    for places, waits in (([0, 1, 2], 0), ([7, 8, 9], 0), ([-3, -2, -1], 0), ([7, 9, 8], 1)):
        model = checked(path, device, {"x": normal(40_000), "places": np.array(places)[:, None]})
        assert model.statistics.read_backs == waits


def test_plans_are_reused_and_bounded(layer, device):
    model = headrace.Model(layer, device)
    for n in (3, 4, 3, 4):
        model.run({"x": normal(1, n, 16)})
    assert model.statistics.plans == 2
    for n in range(5, 1500):
        model.run({"x": np.ones((1, n, 16), np.float32)})
    before = model.statistics.plans
    model.run({"x": normal(1, 1499, 16)})
    assert model.statistics.plans == before
    model.run({"x": normal(1, 3, 16)})
    assert model.statistics.plans == before + 1


def test_a_changed_number_keeps_the_plan(saved, device):
    path = saved(
        "(float[n, 16] x, float gain) => (float[n, 8] y) { h = MatMul(x, w) y = Mul(h, gain) }", w=normal(16, 8)
    )
    model = checked(path, device, *({"x": normal(4, 16), "gain": np.array(it, np.float32)} for it in (0.5, 0, -3)))
    assert model.statistics.plans == 1


def residual_network(saved, depth):
    body = " ".join(f"a{i} = MatMul(x{i}, w{i}) t{i} = Tanh(a{i}) x{i + 1} = Add(x{i}, t{i})" for i in range(depth))
    weights = {f"w{i}": normal(16, 16, seed=i) / 20 for i in range(depth)}
    return saved(f"(float[n, 16] x0) => (float[n, 16] x{depth}) {{ {body} }}", **weights)


def test_equal_layers_share_a_plan(saved, device):
    inputs = {"x0": normal(9, 16)}
    model = checked(residual_network(saved, 64), device, inputs, inputs, inputs)
    assert model.statistics.plans == 1


def test_memory_levels_off_over_a_thousand_lengths(saved):
    code = f"""
import random, resource, numpy, headrace
model, lengths = headrace.Model({str(residual_network(saved, 11))!r}), random.Random(0).sample(range(1, 1500), 1000)
for part in ([1500, *lengths[:500]], lengths[500:]):
    for n in part:
        model.run({{"x0": numpy.ones((n, 16), "f")}})
    print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize())"""
    halfway, last = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert last - halfway < 2**20


def test_a_very_long_chain(saved, device):
    body = " ".join(f"x{i + 1} = Neg(x{i})" for i in range(50_001))
    model = headrace.Model(saved(f"(float[2] x0) => (float[2] x50001) {{ {body} }}"), device, host_elements=0)
    assert model.run({"x0": [1, 2]})["x50001"].tolist() == [-1, -2]


NORM = """m = ReduceMean<axes=[2]>(x) d = Sub(x, m) s = {square} v = ReduceMean<axes=[{axis}]>(s) e = Add(v, small)
    r = Sqrt(e) n = Div(d, r)"""
STYLE = """t = Gemm<transB=1>(style, sw, sb) u = Unsqueeze(t, two) g = Slice(u, zero, eight, one)
    shift = Slice(u, eight, end, one) gain = Add(g, unit) k = Mul(gain, n) z = Add(k, shift)
    l = LeakyRelu<alpha=0.2>(z) y = Conv<pads=[1, 1]>(l, cw)"""
GELU = "h = MatMul(x, w) q = Div(h, {root}) e = Erf(q) p = Add(e, unit) t = Mul(h, p) y = Mul(t, half)"
GELU_TANH = """h = MatMul(x, w) a = Mul(h, half) c = Pow(h, three) d = Mul(c, cubic) s = Add(h, d) u = Mul(s, slope)
    t = Tanh(u) p = Add(t, unit) y = Mul(a, p)"""
ATTENTION = """q0 = MatMul(x, w) k0 = MatMul(x, w2) v0 = MatMul(x, w3) q1 = Reshape(q0, heads) k1 = Reshape(k0, heads)
    v1 = Reshape(v0, heads) q = Transpose<perm=[0, 2, 1, 3]>(q1) k = Transpose<perm=[0, 2, 3, 1]>(k1)
    v = Transpose<perm=[0, 2, 1, 3]>(v1) s = MatMul(q, k) d = Div(s, three) hides = Greater(flags, {above})
    mask = Where(hides, lowest, none) m = Add(d, mask) p = Softmax(m) y = MatMul(p, v)"""
CONSTANTS = {
    **{name: np.array([it]) for name, it in {"zero": 0, "one": 1, "two": 2, "eight": 8, "end": 2**63 - 1}.items()},
    **{
        name: np.float32(it)
        for name, it in {
            **{"none": 0, "half": 0.5, "unit": 1, "root": 2**0.5, "three": 3, "small": 1e-5, "lowest": -1e4},
            **{"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5},
        }.items()
    },
    **{name: normal(16, 16, seed=seed) / 4 for seed, name in enumerate(["w", "w2", "w3"])},
    **{"row": normal(16), "sw": normal(16, 4), "sb": normal(16, seed=1), "cw": normal(8, 8, 3)},
    **{"heads": np.array([1, 8, 2, 8]), "pads": np.array([0, 0, 2, 0, 0, 0])},
}


@pytest.mark.parametrize(
    ("body", "launched", "is_fused"),
    [
        (NORM.format(square="Mul(d, d)", axis=2) + " k = Mul(n, row) y = Add(k, row)", ["layer_norm"], True),
        (NORM.format(square="Mul(d, d)", axis=1) + " y = Mul(n, row)", ["layer_norm"], False),
        (NORM.format(square="Abs(d)", axis=2) + " y = Mul(n, row)", ["layer_norm"], False),
        (NORM.format(square="Mul(d, d)", axis=2) + " " + STYLE, ["linear", "norm_factors", "conv1d"], True),
        (GELU.format(root="root"), ["linear"], True),
        (GELU.format(root="three"), ["linear"], False),
        (GELU_TANH, ["linear"], True),
        (ATTENTION.format(above="three"), ["linear", "attention"], True),
        (ATTENTION.format(above="half"), ["linear", "attention"], False),
        ("p = Pad(x, pads) y = Conv(p, cw)", ["conv1d"], True),
    ],
)
def test_spelled_out_layers_are_single_kernels(saved, device, body, launched, is_fused):
    path = saved(f"(float[1, 8, 16] x, float[1, 4] style, float[8] flags) => (y) {{ {body} }}", **CONSTANTS)
    inputs = {"x": normal(1, 8, 16), "style": normal(1, 4), "flags": np.float32([0, 0, 0, 0, 0, 0, 1, 1])}
    model = checked(path, device, inputs, host_elements=8)
    assert (kernels(model, inputs) == launched) == is_fused, kernels(model, inputs)


def test_a_mask_that_hides_nothing_costs_nothing(saved, device):
    path = saved(
        """(float[1, 8, n] x, int64[1] length, int64[n] positions) => (y) {
            seen = Less(positions, length) mask = Cast<to=1>(seen) h = Conv<pads=[1, 1]>(x, cw) y = Mul(h, mask) }""",
        cw=normal(8, 8, 3),
    )
    whole, part = ({"x": normal(1, 8, 9), "length": np.array([it]), "positions": np.arange(9)} for it in (9, 5))
    model = checked(path, device, whole, part, whole)
    assert (kernels(model, whole), kernels(model, part)) == (["conv1d"], ["conv1d", "elementwise"])


def test_a_weight_padded_to_each_length(saved, device):
    path = saved("(float[2, 16] x, int64[4] pads) => (y) { p = Pad(w, pads) y = MatMul(x, p) }", w=normal(16, 9))
    amounts = [(3, 3), (0, 7), (300, 1), (2, -4), (0, 0), (70_000, 0)]
    checked(path, device, *({"x": normal(2, 16), "pads": np.array([0, a, 0, b])} for a, b in amounts))


ANGLE = """q = Div(y, x) a = Atan(q) up = Greater(y, none) left = Less(x, none) p = Add(a, pi) m = Sub(a, pi)
    turned = Where(up, p, m) angle = Where(left, turned, a)"""


def test_the_phase_of_real_and_silent_bins(saved, device):
    """As NumPy and PyTorch give it. One NaN would silence a whole sentence."""
    path = saved(
        f"""(float[3, 4, 1] signal) => (angle) <int64 hop = {{4}}, int64 real = {{0}}, int64 imaginary = {{1}}> {{
            s = STFT(signal, hop, "", hop) x = Gather<axis=3>(s, real) y = Gather<axis=3>(s, imaginary) {ANGLE} }}""",
        none=np.float32(0),
        pi=np.float32(np.pi),
    )
    signal = np.float32([[0, 0, 0, 0], [-3, 1, -2, -1], [1, -2, 4, 1]])
    angle = headrace.Model(path, device).run({"signal": signal[..., None]})["angle"]
    np.testing.assert_allclose(angle[:, 0], np.angle(np.fft.rfft(signal)), atol=1e-6)


def test_any_other_angle_is_as_the_file_spells_it(saved, device):
    path = saved(f"(float[n] y, float[n] x) => (angle) {{ {ANGLE} }}", none=np.float32(0), pi=np.float32(np.pi))
    y, x = np.float32([(y, x) for y in (-2, -0.0, 0, 3) for x in (-1, 0, 5)]).T
    inputs = {"y": y.copy(), "x": x.copy()}
    angle = headrace.Model(path, device, host_elements=0).run(inputs)["angle"]
    np.testing.assert_allclose(angle, run_reference(reference_session(path), inputs)["angle"], atol=1e-6)


def test_random_ops_follow_the_seed(saved, device):
    path = saved(
        """(float[n] x) => (a, b, c, d) { a = RandomNormalLike(x) b = RandomNormalLike(x)
            c = RandomUniform<shape=[100000], low=2.0, high=6.0>()
            d = RandomNormal<shape=[100000], mean=3.0, scale=0.5>() }"""
    )
    model, inputs = headrace.Model(path, device), {"x": np.zeros(100_000, np.float32)}
    first = model.run(inputs, seed=7)
    for again in (model.run(inputs, seed=7), headrace.Model(path, device).run(inputs, seed=7)):
        assert all(np.array_equal(first[name], again[name]) for name in first)
    draws = [first["a"], first["b"], model.run(inputs, seed=8)["a"], model.run(inputs)["a"], model.run(inputs)["a"]]
    np.testing.assert_allclose(np.cov(draws), np.eye(len(draws)), atol=0.03)
    assert 2 <= first["c"].min() < 2.01 < 5.99 < first["c"].max() <= 6
    np.testing.assert_allclose([first["d"].mean(), first["d"].std()], [3, 0.5], atol=0.01)
    assert model.statistics.plans == 1


def test_results_belong_to_the_caller(saved, device):
    model = headrace.Model(
        saved("(float[2] x) => (same, known) { same = Identity(x) known = Neg(w) }", w=normal(2)), device
    )
    x = normal(2, seed=1)
    for result in model.run({"x": x}).values():
        result[:] = 0
    np.testing.assert_array_equal(list(model.run({"x": x}).values()), [normal(2, seed=1), -normal(2)])


def test_arrays_in_any_layout(layer, device):
    model, x = headrace.Model(layer, device), normal(1, 5, 16)
    wanted = model.run({"x": x})["y"]
    for given in (np.asfortranarray(x), x.astype(">f4"), np.repeat(x, 2, axis=2)[..., ::2], x.tolist()):
        np.testing.assert_array_equal(model.run({"x": given})["y"], wanted)
    assert model.run({"x": x[:, :0]})["y"].shape == (1, 0, 8)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, r'"x" is missing. The model takes "x" \(float32\[1, any, 16\]\)'),
        ({"x": normal(1, 2, 16), "z": 1}, 'no input "z"'),
        ({"x": np.zeros((1, 2, 16))}, r"was given float64\[1, 2, 16\]"),
        ({"x": normal(1, 2, 15)}, r"was given float32\[1, 2, 15\]"),
        ({"x": normal(2, 16)}, r"was given float32\[2, 16\]"),
        ({"x": np.zeros(3, complex)}, "cannot take an array of complex128"),
        ({"x": [[1], [1, 2]]}, "cannot be made an array"),
        ({"x": "text"}, "Give an array of numbers"),
        ([normal(1, 2, 16)], "takes a dict"),
    ],
)
def test_bad_inputs(layer, inputs, message):
    model = headrace.Model(layer)
    with pytest.raises(headrace.Error, match=message):
        model.run(inputs)
    assert model.run({"x": normal(1, 2, 16)})["y"].shape == (1, 2, 8)


def test_python_numbers_take_the_inputs_dtype_if_they_fit(saved):
    model = headrace.Model(saved("(uint8[1] x) => (y) { y = Identity(x) }"))
    assert model.run({"x": [200]})["y"].tolist() == [200]
    for value in (256, -1, 1.5):
        with pytest.raises(headrace.Error):
            model.run({"x": [value]})


def test_a_forked_child_can_run_the_model(layer):
    code = f"""
import os, signal, numpy, headrace
model, inputs = headrace.Model({str(layer)!r}, threads=2), {{"x": numpy.ones((1, 50_000, 16), "f")}}
wanted, child = model.run(inputs)["y"], os.fork()
signal.alarm(30)
assert (model.run(inputs)["y"] == wanted).all()
assert child == 0 or os.wait()[1] == 0"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_bad_settings(layer):
    with pytest.raises(headrace.UsageError, match="threads is None"):
        headrace.Model(layer, threads=None)
    with pytest.raises(headrace.DeviceError, match='no back end for "tpu"'):
        headrace.Model(layer, "tpu")
    with pytest.raises(headrace.Error, match="threads is -1"):
        headrace.Model(layer, threads=-1)
    with pytest.raises(headrace.UsageError, match="seed is -1"):
        headrace.Model(layer).run({}, seed=-1)
    with pytest.raises(headrace.UsageError, match="not bytes"):
        headrace.Model(layer.read_bytes())


@pytest.mark.parametrize("host_elements", [None, 0])
@pytest.mark.parametrize("index", [10, -11, 2**40])
@pytest.mark.parametrize(
    "body",
    [
        "y = Gather(table, ids)",
        "computed = Neg(ids) back = Neg(computed) y = Gather(table, back)",
        "y = GatherND(table, ids)",
        "y = GatherElements(table, ids)",
        "u = Cast<to=1>(ids) y = ScatterElements(table, ids, u)",
    ],
)
def test_an_index_outside_its_table(saved, device, body, index, host_elements):
    path = saved(f"(int64[2, 1] ids) => (y) {{ {body} }}", table=normal(10, 4))
    model = headrace.Model(path, device, host_elements=host_elements)
    with pytest.raises(headrace.OutOfRangeError, match=f"Index {index} is out of range for a table of 10 entries"):
        model.run({"ids": [[0], [index]]})
    inputs = {"ids": np.array([[9], [-10]])}
    assert_matches(model.run(inputs), run_reference(reference_session(path), inputs))


@pytest.mark.parametrize(
    ("size", "error"), [(2**39, headrace.OutOfMemoryError), (2**62, headrace.ShapeError), (-1, headrace.ShapeError)]
)
def test_an_impossible_size(saved, device, size, error):
    model = headrace.Model(saved("(int64[1] size) => (y) { y = ConstantOfShape(size) }"), device)
    with pytest.raises(error):
        model.run({"size": [size]})
    assert model.run({"size": [2]})["y"].tolist() == [0, 0]


def test_threads_get_what_they_would_alone(saved, device):
    path = saved(REPEAT, w=normal(16, 8), v=normal(8, 8), one=np.array([1]))
    models = [headrace.Model(path, device, threads=it) for it in (1, 2)]
    calls = [(models[n % 2], {"x": normal(1, n, 16)}) for n in range(1, 60)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda call: call[0].run(call[1])["y"], calls))
    for (model, inputs), result in zip(calls, together, strict=True):
        np.testing.assert_array_equal(result, model.run(inputs)["y"])


def test_an_interrupt_stops_a_run_and_the_next_one_works(saved):
    model = headrace.Model(residual_network(saved, 2000), threads=1)
    wanted = model.run({"x0": normal(9, 16)})["x2000"]
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    inputs = {"x0": normal(200_000, 16)}
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    with pytest.raises(KeyboardInterrupt):
        model.run(inputs)
    signal.signal(signal.SIGALRM, before)
    assert model.statistics.runs == 1
    np.testing.assert_array_equal(model.run({"x0": normal(9, 16)})["x2000"], wanted)

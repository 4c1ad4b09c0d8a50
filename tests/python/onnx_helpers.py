"""Small ONNX files written as text, and ONNX Runtime as their reference."""

import numpy as np
import onnx
import onnxruntime


def parse(text, opset=17, **weights):
    """`text` is a graph in ONNX's own syntax, without its name."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> graph {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(it), name) for name, it in weights.items())
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def reference_session(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run_reference(session, inputs):
    return dict(zip([it.name for it in session.get_outputs()], session.run(None, inputs), strict=True))


def relative_error(result, wanted):
    assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
    wanted = wanted.astype(float)
    return np.linalg.norm(result - wanted) / max(np.linalg.norm(wanted), 1e-30)


def assert_matches(results, wanted):
    """Within the fidelity rule for float32."""
    assert list(results) == list(wanted)
    errors = {name: float(relative_error(results[name], wanted[name])) for name in wanted}
    assert all(error <= 1e-4 for error in errors.values()), errors
    return errors

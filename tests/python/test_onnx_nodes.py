"""The onnx package's own node tests, for every op that we claim. `pytest -s` prints the counts in docs/onnx.md."""

import collections
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node

import headrace

# What docs/onnx.md says is missing. Any other error, and any wrong result, fails.
LIMITS = {
    "another dtype": r"the dtype |Cast to ",
    "sequences and optionals": r"not tensors",
    "training mode": r"in training mode",
    "MaxPool indices": r"MaxPool with indices",
    "3D convolutions": r"Only convolutions of one or two axes|in 3D",
    "Resize antialias or crop": r"Resize with (antialias|coordinate_transformation_mode tf_crop_and_resize)",
    "LSTM peepholes": r"LSTM with peepholes",
}
FOREIGN_FORMS = r"Dropout with ratio|with reduction mean|It needs two matrices"
DISPUTED = {
    # It counts what hangs over the edge as padding. ONNX Runtime does not, and neither do we.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    # Before onnx 1.24 these two aligned the corners of a fractional size.
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
}


def limit_behind(case, error):
    if not isinstance(error, headrace.Error):
        return "disputed" if case.name in DISPUTED else None
    is_foreign = not 13 <= case.model.opset_import[0].version <= 25 and re.search(FOREIGN_FORMS, str(error))
    other_opset = "another opset's form" if is_foreign else None
    return next((name for name, pattern in LIMITS.items() if re.search(pattern, str(error))), other_opset)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Their generators overflow and divide by zero on purpose.
        every = node.collect_testcases()
    claimed = set(headrace.Model.supported_ops())
    return [
        case
        for case in every
        if "_expanded" not in case.name and all(it.op_type in claimed and not it.domain for it in case.model.graph.node)
    ]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def check(case, path, device, host_elements, constant_weights):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    # A case carries the opset in which its op last changed.
    model.opset_import[0].version = min(max(model.opset_import[0].version, 13), 25)
    ((given, expected),) = case.data_sets
    inputs = {info.name: as_array(value) for info, value in zip(model.graph.input, given, strict=True)}
    for name in list(inputs)[1:] if constant_weights else []:
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(inputs.pop(name)), name))
    onnx.save(model, path)
    outputs = headrace.Model(path, device, host_elements=host_elements).run(inputs)
    for result, wanted in zip(outputs.values(), map(as_array, expected), strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if result.dtype.kind in "iub":
            np.testing.assert_array_equal(result, wanted)
        else:
            rtol = 2**-6 if result.dtype.name == "bfloat16" else case.rtol  # As in onnx's own runner.
            np.testing.assert_allclose(result.astype(float), wanted.astype(float), rtol=rtol, atol=case.atol)


@pytest.mark.parametrize(
    ("host_elements", "constant_weights"),
    [(None, False), (0, False), (0, True)],
    ids=["on the host", "in kernels", "with constant weights"],
)
def test_node_cases(cases, device, host_elements, constant_weights, tmp_path):
    counts = collections.Counter()
    failures = []
    for case in cases:
        try:
            check(case, tmp_path / "case.onnx", device, host_elements, constant_weights)
            counts["passed"] += 1
        except (headrace.Error, AssertionError) as error:
            limit = limit_behind(case, error)
            counts[limit] += 1
            if limit is None:
                failures.append(f"{case.name}: {' '.join(str(error).split())[:250]}")
    print(f"onnx {onnx.__version__}, {len(headrace.Model.supported_ops())} ops, {len(cases)} cases: {dict(counts)}")
    assert not failures, "\n".join(failures)
    assert counts["passed"] >= 600


def test_only_random_ops_have_no_case(cases):
    tested = {it.op_type for case in cases for it in case.model.graph.node}
    assert all(op.startswith("Random") for op in set(headrace.Model.supported_ops()) - tested)

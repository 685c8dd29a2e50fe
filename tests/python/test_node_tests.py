"""ONNX's own tests of its operators, from the model file to a device's results."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import tempra

FOLDER = Path(onnx.__file__).parent / "backend" / "test" / "data" / "node"
FEWEST_PASSES = 1029
# ONNX's own tolerances. The expected 16-bit results were rounded at every step.
TOLERANCES = {"bfloat16": 2**-6, "float16": 2**-9}


def tensors(test, kind, values):
    paths = (test / "test_data_set_0" / f"{kind}_{i}.pb" for i in range(len(values)))
    arrays = (onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in paths)
    return {value.name: array for value, array in zip(values, arrays, strict=True)}


def check(test, device):
    engine = tempra.build(test / "model.onnx", device=device)
    outputs = engine.run(tensors(test, "input", engine.inputs))
    for name, expected in tensors(test, "output", engine.outputs).items():
        found = outputs[name]
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if "float" in expected.dtype.name:
            tolerance = TOLERANCES.get(expected.dtype.name, 1e-3)
            np.testing.assert_allclose(found.astype(float), expected.astype(float), tolerance, 1e-7)
        else:
            np.testing.assert_array_equal(found, expected)


@pytest.mark.skipif(not FOLDER.exists(), reason="this onnx package has no test files")
def test_each_node_test_passes_or_is_refused_as_unsupported(monkeypatch):
    monkeypatch.setenv("TEMPRA_FIXED_TACTIC", "0")
    monkeypatch.setenv("TEMPRA_LOG_LEVEL", "error")
    passes, failures = 0, {}
    for test in sorted(FOLDER.iterdir()):
        try:
            check(test, "cpu")
            passes += 1
        except tempra.UnsupportedError:
            pass
        except (tempra.Error, AssertionError) as error:
            failures[test.name] = str(error)
    assert not failures
    assert passes >= FEWEST_PASSES

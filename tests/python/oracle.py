"""Compares results with ONNX Runtime's."""

import os

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

onnxruntime.disable_telemetry_events()


def relative_error(found, expected):
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(found - expected) / max(np.linalg.norm(expected), 1e-30)


class Oracle:
    def __init__(self, model, optimize=True):
        source = model.SerializeToString() if hasattr(model, "SerializeToString") else model
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])

    def check(self, inputs, outputs, tolerance=1e-4):
        names = [output.name for output in self.session.get_outputs()]
        assert list(outputs) == names
        for name, expected in zip(names, self.session.run(None, inputs), strict=True):
            found = outputs[name]
            assert (name, found.dtype, found.shape) == (name, expected.dtype, expected.shape)
            if expected.dtype.kind == "f":
                assert relative_error(found, expected) <= tolerance, name
            else:
                np.testing.assert_array_equal(found, expected, err_msg=name)

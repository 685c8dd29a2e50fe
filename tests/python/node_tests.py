"""Runs one of the tests that ONNX publishes for its operators."""

import numpy as np
import onnx
from onnx import numpy_helper

import tempra
import tempra.backend

# ONNX's own tolerances. The expected 16-bit results were rounded at every step.
TOLERANCES = {"bfloat16": 2**-6, "float16": 2**-9}
READERS = {
    "tensor_type": (onnx.TensorProto, numpy_helper.to_array),
    "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
    "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
}


def read_values(folder, kind, declared):
    values = []
    for index, value in enumerate(declared):
        proto, convert = READERS[value.type.WhichOneof("value")]
        values.append(convert(proto.FromString((folder / f"{kind}_{index}.pb").read_bytes())))
    return values


def compare(found, expected):
    if expected is None:
        assert found is None
    elif isinstance(expected, list):
        assert isinstance(found, list)
        for pair in zip(found, expected, strict=True):
            compare(*pair)
    else:
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if "float" in expected.dtype.name:
            tolerance = TOLERANCES.get(expected.dtype.name, 1e-3)
            np.testing.assert_allclose(found.astype(float), expected.astype(float), tolerance, 1e-7)
        else:
            assert found.tolist() == expected.tolist()


def run(test, device):
    """Gives the failure or None, and whether every layer was on the device."""
    try:
        model = onnx.load(test / "model.onnx")
        built = tempra.backend.prepare(model, device)
        constants = {tensor.name for tensor in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in constants]
        for data in sorted(test.glob("test_data_set_*")):
            found = built.run(read_values(data, "input", inputs))
            compare(list(found), read_values(data, "output", model.graph.output))
    except (tempra.Error, AssertionError, ValueError) as error:
        return f"{type(error).__name__}: {error}", False
    layers = built.engine.inspect()["layers"]
    return None, all(layer["device"] == built.engine.device for layer in layers)

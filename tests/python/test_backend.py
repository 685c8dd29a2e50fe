"""The onnx.backend interface."""

import numpy as np
import pytest
import small_models
from oracle import Oracle
from small_models import node, random

import tempra
from tempra import backend


def test_inputs_go_by_place_or_name_and_so_do_outputs():
    model, x = small_models.mlp(), random(3, 24)
    built = backend.prepare(model, "CPU", threads=1)
    for inputs in (x, [x], {"x": x}):
        outputs = built.run(inputs)
        Oracle(model).check({"x": x}, {"scores": outputs[0], "hidden": outputs["hidden"]})
    np.testing.assert_allclose(backend.run_model(model, [x]).scores, outputs[0], 1e-5)
    with pytest.raises(tempra.InvalidArgumentError, match=r"1 inputs \('x'\), found 2"):
        built.run([x, x])


def test_one_node_has_its_opsets_meaning():
    x, softmax = random(2, 3, 4), node("Softmax", ["x"], ["y"], axis=1)
    np.testing.assert_allclose(backend.run_node(softmax, [x])[0].sum(1), 1, 1e-5)
    old = backend.run_node(softmax, [x], opset_version=11)[0]
    np.testing.assert_allclose(old.sum((1, 2)), 1, 1e-5)


def test_devices():
    has_gpu = any(device["kind"] == "cuda" for device in tempra.devices())
    assert backend.supports_device("CPU")
    assert backend.supports_device("CUDA") == backend.supports_device("CUDA:0") == has_gpu
    assert not backend.supports_device("CUDA:99")

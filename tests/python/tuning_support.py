"""What the tests of tuning share: two small models, and ways to build and to judge them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import small_models
from oracle import Oracle

import tempra

MODELS = {"convolutional": small_models.residual_network, "transformer": small_models.transformer}
TOLERANCES = {"fp16": 5e-3, "fp32": 1e-4}
TEST_PLUGINS = Path(tempra.__file__).absolute().parents[2] / "test-plugins"


def precision_for(device):
    """The one in which the device has the most tactics."""
    return "fp16" if device == "cuda" else "fp32"


class Case:
    """A model saved in a folder, with inputs and the oracle's verdict."""

    def __init__(self, kind, folder, **arguments):
        self.model = MODELS[kind](**arguments)
        self.folder = folder
        self.path = folder / f"{kind}{arguments.get('seed', '')}.onnx"
        onnx.save(self.model, self.path)
        dims = self.model.graph.input[0].type.tensor_type.shape.dim
        self.inputs = {"x": small_models.random(*(dim.dim_value or 2 for dim in dims), seed=99)}

    def check(self, outputs, precision):
        Oracle(self.model).check(self.inputs, outputs, TOLERANCES[precision])


def policy(folder, *rules):
    path = folder / "policy.json"
    path.write_text(json.dumps({"rules": [{"reason": "a trial", **rule} for rule in rules]}))
    return path


def choices(engine):
    """From an engine, or from what `inspect --json` printed."""
    report = json.loads(engine) if isinstance(engine, str) else engine.inspect()
    return [(layer["name"], layer["tactic"]) for layer in report["layers"]]


def forbid_timing(stage, done, total):
    assert stage != "timing"


def require_fake():
    if not (TEST_PLUGINS / "libtempra-fake.so").exists():
        pytest.skip("the C++ tests are not built")
    return {"TEMPRA_PLUGIN_PATH": str(TEST_PLUGINS)}


def command(*arguments, status=0, **environment):
    """Runs `tempra` in a process of its own."""
    result = subprocess.run(
        [sys.executable, "-m", "tempra", *map(str, arguments)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert result.returncode == status, result.stderr
    return result


def assert_same_bytes(first, second):
    a, b = first.read_bytes(), second.read_bytes()
    if a != b:
        header = 48  # Its checksums differ whatever else does.
        pairs = enumerate(zip(a, b, strict=False))
        at = next((i for i, (x, y) in pairs if x != y and i >= header), header)
        near = slice(max(at - 100, 0), at + 100)
        pytest.fail(f"{len(a)} and {len(b)} bytes differ at {at}:\n{a[near]}\n{b[near]}")

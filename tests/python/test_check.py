"""`tempra check` layer by layer, and the command's options for precision."""

import json
import re

import numpy as np
import onnx
import pytest
import small_models
from oracle import Oracle, relative_error
from test_calibration import MODELS, dense, samples_for
from test_half_precision import swelling
from text_models import floats, parse

import tempra


def layers_of(result):
    """The name, precision, error and own error of each."""
    rows = result.stdout.split("\n\n")[0].splitlines()[1:]
    cells = (row.split(maxsplit=3) for row in rows)
    return [(name, precision, float(error), float(own)) for error, own, precision, name in cells]


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("name", MODELS)
def test_8_bit_layers_match_the_reference(name, precision, target, fresh, tmp_path):
    model = MODELS[name]()
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **samples_for(model, 1)[0])
    line = f"check m.onnx --device {target} --precision fp16 --calibration x.npz -i x.npz"
    layers = layers_of(fresh(line, "--layer-precision", f"*={precision}"))
    own_errors = [own for _, kind, _, own in layers if kind == precision]
    assert len(own_errors) >= 3 and max(own_errors) < 1e-2
    assert max(error for _, _, error, _ in layers) > 2 * max(own_errors)


def test_the_first_bad_layer_is_saved_with_its_inputs(target, fresh, tmp_path):
    model, inputs = swelling(1e5)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    np.savez(tmp_path / "x.npz", **inputs)
    options = f"--device {target} --precision fp16"
    result = fresh(f"check m.onnx {options} -i x.npz --save-layer bad/layer", status=1)
    assert "first layer that drifts is " in result.stdout

    layer = onnx.load(tmp_path / "bad/layer/model.onnx")
    onnx.checker.check_model(layer, full_check=True)
    names = [node.name for node in layer.graph.node]
    assert "b_node" in names and "y_node" not in names
    given = dict(np.load(tmp_path / "bad/layer/inputs.npz"))
    assert np.abs(Oracle(layer).session.run(None, given)[0]).max() > 65504
    fresh(f"check bad/layer/model.onnx --device {target} -i bad/layer/inputs.npz")

    result = fresh(f"check m.onnx {options} -i x.npz --calibration x.npz --save-layer none")
    assert "none is saved" in result.stdout and not list((tmp_path / "none").iterdir())
    refusal = fresh("check bad/layer/model.onnx --save-layer bad/layer", status=2).stderr
    assert "is the model itself" in refusal


@pytest.mark.parametrize("first", ["Softmax(x)", "local.Twice(x, s)"])
def test_a_saved_layer_has_its_functions_and_fixed_shapes(first, fresh, tmp_path):
    model = parse(
        f"""(float[n, 6] x) => (y) {{ s = Shape(x)  a = {first}  y = Reshape(a, s) }}
        <domain: "local", opset_import: ["": 20]>
        Twice (x, s) => (b) {{ r = Reshape(x, s)  a = Softmax(r)  b = Softmax(a) }}""",
        local=1,
    )
    onnx.save(model, tmp_path / "m.onnx")
    fresh("check m.onnx --device cpu --precision bf16 --tolerance 1e-7 --save-layer .", status=1)
    layer = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(layer, full_check=True)
    given = dict(np.load(tmp_path / "inputs.npz"))
    assert list(given) == ["x"]
    Oracle(layer).check(given, tempra.build(layer, device="cpu").run(given))


def test_a_layer_in_a_branch_says_why_it_is_not_saved(fresh, tmp_path):
    body = """(float[4, 4] x, bool c) => (y) { y = If (c) <
        then_branch = a () => (float[4, 4] t) { t = MatMul(x, x) },
        else_branch = b () => (float[4, 4] e) { e = MatMul(x, x) }> }"""
    onnx.save(parse(body), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", x=floats(4, 4), c=np.array(True))
    line = "check m.onnx --device cpu --precision fp16 --tolerance 1e-7 -i x.npz --save-layer ."
    result = fresh(line, status=1)
    assert "within a branch" in result.stderr


def test_a_build_says_what_it_kept_and_reached(fresh, tmp_path):
    model, inputs = swelling(1e5)
    onnx.save(model, tmp_path / "m.onnx")
    (tmp_path / "samples").mkdir()
    np.savez_compressed(tmp_path / "samples/a.npz", **inputs)
    np.save(tmp_path / "samples/b.npy", floats(3, 8, 32))
    line = "build m.onnx -o e --device cpu --precision"
    built = fresh(f"{line} fp16 --calibration samples --save-calibration c.json").stdout
    assert re.search("fp32 +b_node +its result reaches", built)
    assert built.endswith(fresh("inspect e").stdout.split("\n\n")[-1])
    assert "b_node" in fresh(f"{line} fp16 --calibration c.json").stdout

    built = fresh(f"{line} auto --tolerance 1e-3 --calibration samples").stdout
    assert "samples held back is" in built and "within 0.001" in built
    assert json.loads(fresh("inspect e --json").stdout)["precision"]["requested"] == "auto"
    fresh("run e -i samples/a.npz -o out.npz")
    (wanted,) = Oracle(model).session.run(None, inputs)
    assert relative_error(np.load(tmp_path / "out.npz")["y"], wanted) < 1e-3


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("-o x.npz --calibration x.npz", 2, "is the calibration itself"),
        ("-o e --calibration x.npz --save-calibration m.onnx", 2, "is the model itself"),
        ("-o e --calibration . --save-calibration x.npz", 2, "is the calibration itself"),
        ("-o e --calibration x.npz --save-calibration e", 2, "is the saved calibration"),
        ("-o e --calibration x.npz --save-calibration no/c.json", 1, "cannot write"),
        ("-o e --calibration cut.npz", 1, "cannot read 'cut.npz'"),
        ("-o e --calibration flipped.npz", 1, "CRC"),
        ("-o e --calibration empty", 1, "has no .npz"),
        ("-o e --layer-precision fp32", 2, "PATTERN=PRECISION"),
        ("-o e --precision auto --tolerance 0", 2, "above zero"),
    ],
)
def test_refusals(line, status, words, fresh, tmp_path):
    onnx.save(dense(), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", x=small_models.random(8, 64))
    whole = (tmp_path / "x.npz").read_bytes()
    (tmp_path / "cut.npz").write_bytes(whole[:900])
    (tmp_path / "flipped.npz").write_bytes(whole[:900] + b"?" + whole[901:])
    (tmp_path / "empty").mkdir()
    assert words in fresh(f"build m.onnx --device cpu {line}", status=status).stderr
    assert (tmp_path / "x.npz").read_bytes() == whole and not (tmp_path / "e").exists()

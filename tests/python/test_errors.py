"""Bad input raises a tempra.Error that names the cause, and leaves everything usable."""

import numpy as np
import pytest
import small_models
from oracle import Oracle
from small_models import random

import tempra

X = random(2, 24)


def assert_mentions(error, words):
    assert all(word in str(error.value) for word in words), str(error.value)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({}, ["x"]),
        ({"pixels": X}, ["pixels", "x"]),
        ({"x": X, "extra": X}, ["extra"]),
        ({"x": X.astype(np.float64)}, ["x", "float32", "float64"]),
        ({"x": random(2, 25)}, ["x", "24", "25"]),
        ({"x": random(48)}, ["x", "24", "48"]),
        ({"x": X.astype(np.complex64)}, ["x", "complex64"]),
        ({"x": X.tolist()}, ["x", "list"]),
        ({0: X}, ["name"]),
        ([X], ["dict", "list"]),
    ],
)
def test_wrong_inputs(inputs, words, mlp_engine, mlp_file):
    with pytest.raises(tempra.InvalidArgumentError) as error:
        mlp_engine.run(inputs)
    assert_mentions(error, words)
    Oracle(mlp_file).check({"x": X}, mlp_engine.run({"x": X}))


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"precision": "fp17"}, "fp17"),
        ({"device": "cuda:x"}, "cuda:x"),
        ({"device": 0}, "device"),
        ({"threads": -1}, "threads"),
        ({"threads": "2"}, "threads"),
        ({"memory_limit": "lots"}, "lots"),
        ({"timing_cache": 3}, "timing_cache"),
        ({"progress": True}, "progress"),
        ({"shapes": [(1, 24)]}, "shapes"),
        ({"shapes": {"x": ((1, 24), (2, 24))}}, "min, opt, max"),
        ({"shapes": {"x": (-1, 24)}}, "-1"),
        ({"shapes": {"pixels": (1, 24)}}, "pixels"),
        ({"shapes": {"x": (1, 25)}}, "24"),
        ({"shapes": {"x": ((4, 24), (2, 24), (8, 24))}}, "x"),
    ],
)
def test_wrong_options(options, word, mlp_file):
    with pytest.raises(tempra.InvalidArgumentError, match=word):
        tempra.build(mlp_file, **{"device": "cpu", **options})


def test_a_missing_device_is_not_replaced(mlp_file):
    with pytest.raises(tempra.DeviceError, match="cuda"):
        tempra.build(mlp_file, device="cuda:99")


def test_a_memory_limit_holds(mlp_file, device):
    with pytest.raises(tempra.OutOfMemoryError):
        tempra.build(mlp_file, device=device, memory_limit="1K").run({"x": X})


def test_one_error_lists_every_missing_operator():
    with pytest.raises(tempra.UnsupportedError) as error:
        tempra.build(small_models.unknown_operators())
    assert_mentions(error, ["Frobnicate", "one", "Quux", "two"])


def test_missing_and_damaged_files(mlp_file, mlp_engine, tmp_path):
    for function in (tempra.build, tempra.load, mlp_engine.save):
        with pytest.raises(tempra.FileError, match="nowhere"):
            function(tmp_path / "nowhere" / "file")
    with pytest.raises(tempra.InvalidModelError):
        tempra.build(mlp_file.read_bytes()[:1000])
    with pytest.raises(tempra.InvalidEngineError):
        tempra.load(mlp_file)
    path = tmp_path / "mlp.tempra"
    mlp_engine.save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(tempra.InvalidEngineError):
        tempra.load(path)


def test_a_bad_index_is_reported_and_the_context_goes_on(device):
    model = small_models.lookup()
    context = tempra.build(model, device=device).context()
    bad, good = {"ids": np.array([0, 1, 10, 2])}, {"ids": np.array([0, 9, -1, 2])}
    with pytest.raises(tempra.InvalidArgumentError, match="index"):
        context.run(bad)
    with pytest.raises(tempra.InvalidArgumentError, match="index"):
        context.enqueue(bad, {"rows": np.empty((4, 6), np.float32)}).wait()
    Oracle(model).check(good, context.run(good))


def test_sizes_that_do_not_fit_name_the_node():
    add = small_models.node("Add", ["a", "b"], ["y"], "the sum")
    a, b, y = (small_models.value(name, small_models.FLOAT, [name]) for name in "aby")
    engine = tempra.build(small_models.model([add], [a, b], [y]), device="cpu")
    with pytest.raises(tempra.InvalidArgumentError, match="'the sum'"):
        engine.run({"a": random(2), "b": random(3)})

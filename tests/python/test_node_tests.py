"""ONNX's own tests of its operators, from the model file to a device's results."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from itertools import repeat

import node_tests
import pytest

# The tests that must fail, by their names less "test_": the error that each gives, and why.
EXCEPTIONS = [
    ("image_decoder_*", "UnsupportedError", "image files are decoded before inference"),
    ("adagrad*", "UnsupportedError", "an optimizer, for training"),
    ("adam*", "UnsupportedError", "an optimizer, for training"),
    ("*momentum*", "UnsupportedError", "an optimizer, for training"),
    ("ai_onnx_ml_tree_ensemble_*", "UnsupportedError", "decision trees are not neural networks"),
    ("ai_onnx_ml_binarizer", "UnsupportedError", "part of the domain for classical models"),
    ("ai_onnx_ml_array_feature_*", "UnsupportedError", "part of the domain for classical models"),
    ("bernoulli*", "AssertionError", "it expects the draws of NumPy's generator"),
    ("training_dropout", "AssertionError", "it expects the draws of NumPy's generator"),
    ("training_dropout_default*", "AssertionError", "it expects the draws of NumPy's generator"),
    ("training_dropout_mask", "AssertionError", "it expects the draws of NumPy's generator"),
    ("dft_inverse", "AssertionError", "where the result is 0, it expects NumPy's rounding error"),
    ("dft_inverse_opset19", "AssertionError", "the same"),
    ("resize_downsample_scales_*_align_corners", "AssertionError", "it has a fractional length"),
    ("maxunpool_export_with_output_shape", "AssertionError", "its indices fit another shape"),
]
FEWEST_WHOLLY_ON_THE_DEVICE = {
    "cpu": 1700,
    "cuda": 1650,
    "opencl": 1650,
}  # Strings are on the host.


def expected_error(test):
    name = test.name.removeprefix("test_")
    return next((error for pattern, error, _ in EXCEPTIONS if fnmatch(name, pattern)), None)


def test_all_but_the_listed_node_tests_pass(device, monkeypatch, request):
    folder = request.config.getoption("--node-tests")
    if not folder.exists():
        pytest.skip("this onnx package has no test files; give --node-tests")
    tests = sorted(folder.iterdir())
    sampled = device == "opencl" and not request.config.getoption("--full")  # It compiles slowly.
    if sampled:
        tests = tests[::100]
    monkeypatch.setenv("TEMPRA_FIXED_TACTIC", "0")
    monkeypatch.setenv("TEMPRA_LOG_LEVEL", "error")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(len(os.sched_getaffinity(0)), 16), spawn) as pool:
        results = list(pool.map(node_tests.run, tests, repeat(device), chunksize=8))

    surprises = [
        f"{test.name}: {(failure or 'it passes, but is listed')[:300]}"
        for test, (failure, _) in zip(tests, results, strict=True)
        if (failure and failure.partition(":")[0]) != expected_error(test)
        and (failure or "bernoulli" not in test.name)  # Ten draws can match by chance.
    ]
    passes = sum(failure is None for failure, _ in results)
    on_device = sum(wholly for _, wholly in results)
    print(f"{passes} of {len(tests)} pass on {device}, {on_device} with every layer there")
    assert not surprises, "\n".join(surprises)
    assert sampled or on_device >= FEWEST_WHOLLY_ON_THE_DEVICE[device]

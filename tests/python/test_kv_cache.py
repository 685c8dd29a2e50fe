"""A cache that is both an input and an output, in the same memory."""

import numpy as np
import pytest
from oracle import Oracle
from small_models import FLOAT, INT64, model, node, random, value

import tempra

SHAPE = (2, 4, 4096, 32)  # 4 MiB
UPDATES = {
    # As PyTorch exports index_copy.
    "ScatterND": [
        node("Transpose", ["past"], ["rows"], perm=[2, 0, 1, 3]),
        node("Transpose", ["new"], ["row"], perm=[2, 0, 1, 3]),
        node("Slice", ["at", "zero", "one"], ["first"]),
        node("Unsqueeze", ["first", "one"], ["place"]),
        node("ScatterND", ["rows", "place", "row"], ["updated"]),
        node("Transpose", ["updated"], ["present"], perm=[1, 2, 0, 3]),
    ],
    "ScatterElements": [
        node("Reshape", ["at", "column"], ["places"]),
        node("Shape", ["new"], ["size"]),
        node("Expand", ["places", "size"], ["everywhere"]),
        node("ScatterElements", ["past", "everywhere", "new"], ["present"], axis=2),
    ],
    "TensorScatter": [node("TensorScatter", ["past", "new", "at"], ["present"])],
}


def step(update, reads):
    graph = model(
        [*UPDATES[update], node("ReduceSum", [reads, "two"], ["total"])],
        [value("past", FLOAT, SHAPE), value("new", FLOAT, (2, 4, 1, 32)), value("at", INT64, [2])],
        [value("present", FLOAT, SHAPE), value("total", FLOAT, None)],
        **{"zero": [0], "one": [1], "two": [2], "column": [2, 1, 1, 1]},
    )
    graph.opset_import[0].version = 24
    return graph


def placed(array, device):
    if device == "cpu":
        return array.copy()
    return pytest.importorskip("torch").from_numpy(array.copy()).to(device)


def run_steps(graph, context, device):
    expected, oracle = random(*SHAPE), Oracle(graph)
    cache, total = placed(expected, device), np.empty((2, 4, 1, 32), np.float32)
    for position in (0, 1, 2, 3, 4095, 2):
        given = {"new": random(2, 4, 1, 32, seed=position), "at": np.array([position, 7])}
        context.enqueue({"past": cache, **given}, {"present": cache, "total": total}).wait()
        found = cache if device == "cpu" else cache.cpu().numpy()
        oracle.check({"past": expected, **given}, {"present": found, "total": total})
        expected = oracle.session.run(["present"], {"past": expected, **given})[0]
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("update", UPDATES)
def test_an_update_needs_no_copy_of_the_cache(update, target, tmp_path):
    graph = step(update, reads="present")
    tempra.build(graph, device=target).save(tmp_path / "step.tempra")
    engine = tempra.load(tmp_path / "step.tempra", device=target, memory_limit="3MiB")
    run_steps(graph, engine.context(), target)


def test_a_cache_whose_old_rows_are_read_is_copied_first(target):
    graph = step("ScatterND", reads="past")
    run_steps(graph, tempra.build(graph, device=target).context(), target)


def test_a_position_outside_the_cache_is_an_error(target):
    context = tempra.build(step("ScatterND", reads="present"), device=target).context()
    cache, total = placed(random(*SHAPE), target), np.empty((2, 4, 1, 32), np.float32)
    given = {"past": cache, "new": random(2, 4, 1, 32), "at": np.array([4096, 0])}
    with pytest.raises(tempra.InvalidArgumentError, match="index"):
        context.enqueue(given, {"present": cache, "total": total}).wait()

"""Runs in flight on host arrays, and branches that run side by side."""

import numpy as np
import pytest
from oracle import Oracle
from small_models import FLOAT, INT64, model, node, random, value

import tempra


@pytest.fixture
def setting():
    """Changes settings for one test."""
    before = {}

    def change(name, new):
        before.setdefault(name, tempra.settings()[name]["value"])
        tempra.set_setting(name, new)

    yield change
    for name, old in before.items():
        tempra.set_setting(name, old)


@pytest.fixture(scope="module")
def scaler(device):
    """y = x * (2, 3, 5)[i], where a row of x is 1 KiB."""
    graph = model(
        [node("Gather", ["factors", "i"], ["factor"]), node("Mul", ["x", "factor"], ["y"])],
        [value("x", FLOAT, ["rows", 256]), value("i", INT64, [1])],
        [value("y", FLOAT, ["rows", 256])],
        factors=np.float32([2, 3, 5]),
    )
    return tempra.build(graph, device=device, shapes={"x": ((1, 256), (64, 256), (9000, 256))})


def scale(context, x, y, index=0):
    return context.enqueue({"x": x, "i": np.int64([index])}, {"y": y})


@pytest.mark.parametrize("pinned", ["on", "off"])
def test_runs_in_flight_get_their_own_results_and_errors(scaler, setting, pinned):
    setting("cuda_pinned", pinned)
    context = scaler.context()
    sizes = [8999, 200, 3, 2049, 128, *[1500] * 15]
    inputs = [random(rows, 256, seed=seed) for seed, rows in enumerate(sizes)]
    outputs = [np.full_like(x, np.nan) for x in inputs]
    events = [scale(context, x, outputs[run], run % 4) for run, x in enumerate(inputs)]
    for run, event in enumerate(events):
        if run % 4 == 3:
            with pytest.raises(tempra.InvalidArgumentError, match=r"out of range$"):
                event.wait()
        else:
            event.wait()
            np.testing.assert_array_equal(outputs[run], inputs[run] * (2, 3, 5)[run % 4])


def check_chain(engine, place):
    x = random(3000, 256)
    a, b = place(x.copy()), place(np.zeros_like(x))
    context = engine.context()
    for source, target in [(a, b), (b, b), (b, a)] * 3:
        event = scale(context, source, target)
    event.wait()
    np.testing.assert_array_equal(a, x * 2**9)


def test_a_run_reads_what_the_one_before_it_writes(scaler):
    check_chain(scaler, lambda array: array)


def test_the_callers_pinned_memory(scaler):
    if not scaler.device.startswith("cuda"):
        pytest.skip("only CUDA has pinned memory")
    torch = pytest.importorskip("torch")
    check_chain(scaler, lambda array: torch.from_numpy(array).pin_memory().numpy())


def branches():
    """Three blocks, each of four paths of two or three convolutions that are then concatenated."""
    nodes, weights, source = [], {}, "x"
    for block in range(3):
        ends = []
        for path in range(4):
            end = source
            for step in range(2 + path // 2):
                name, size = f"b{block}p{path}s{step}", 3 if (path + step) % 2 else 1
                channels = (64 if step <= path // 2 else 16, 64)
                weights[f"{name}w"] = random(*channels, size, size, seed=len(weights)) / (8 * size)
                nodes.append(node("Conv", [end, f"{name}w"], [f"{name}c"], pads=[size // 2] * 4))
                nodes.append(node("Tanh", [f"{name}c"], [name]))
                end = name
            ends.append(end)
        source = f"b{block}"
        nodes.append(node("Concat", ends, [source], axis=1))
    shape = [1, 64, 14, 14]
    return model(nodes, [value("x", FLOAT, shape)], [value(source, FLOAT, shape)], **weights)


def test_branches_give_the_same_bits_side_by_side_and_in_turn(cuda, setting, capfd):
    graph = branches()
    engine = tempra.build(graph, device=cuda, precision="fp16")
    inputs = [{"x": random(1, 64, 14, 14, seed=seed)} for seed in range(4)]

    setting("log_level", "debug")
    results, forked = {}, {}
    for limit in (1, 4):
        setting("stream_limit", limit)
        capfd.readouterr()
        context = engine.context()
        results[limit] = np.stack([context.run(given)["b2"] for given in inputs * 50])
        forked[limit] = "side by side" in capfd.readouterr().err
    np.testing.assert_array_equal(results[4], results[1])
    Oracle(graph).check(inputs[-1], {"b2": results[4][-1]}, tolerance=5e-3)
    assert not forked[1]
    if not forked[4]:
        pytest.skip("with the layers' times on this GPU, no branch was worth forking")

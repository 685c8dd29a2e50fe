"""One engine for many sizes: its ladder of points, and profiles."""

import numpy as np
import pytest
from oracle import Oracle
from small_models import FLOAT, convnet, model, node, random, value

import tempra

WIDTH, HEADS = 128, 2


def encoder():
    """Two transformer blocks over x[batch, length, WIDTH]."""
    nodes, x = [], "x"
    constants = {
        "heads": np.int64([0, 0, HEADS, WIDTH // HEADS]),
        "flat": np.int64([0, 0, WIDTH]),
        "scale": np.float32((WIDTH // HEADS) ** -0.5),
    }

    def add(operator, *inputs, **attributes):
        nodes.append(node(operator, inputs, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def weight(*shape, around=0):
        name = f"w{len(constants)}"
        constants[name] = around + random(*shape, seed=len(constants)) * shape[0] ** -0.5
        return name

    def linear(x, rows=WIDTH, columns=WIDTH):
        return add("Add", add("MatMul", x, weight(rows, columns)), weight(columns))

    def heads(x, perm):
        return add("Transpose", add("Reshape", x, "heads"), perm=perm)

    def norm(x, update):
        total = add("Add", x, update)
        return add("LayerNormalization", total, weight(WIDTH, around=1), weight(WIDTH))

    for _ in range(2):
        scores = add("MatMul", heads(linear(x), [0, 2, 1, 3]), heads(linear(x), [0, 2, 3, 1]))
        shares = add("Softmax", add("Mul", scores, "scale"))
        mixed = add("MatMul", shares, heads(linear(x), [0, 2, 1, 3]))
        x = norm(x, linear(add("Reshape", add("Transpose", mixed, perm=[0, 2, 1, 3]), "flat")))
        x = norm(x, linear(add("Relu", linear(x, WIDTH, 4 * WIDTH)), 4 * WIDTH, WIDTH))
    shape = ["batch", "length", WIDTH]
    return model(nodes, [value("x", FLOAT, shape)], [value(x, FLOAT, shape)], **constants)


def tokens(*sizes):
    return {"x": tuple((*size, WIDTH) for size in sizes)}


def check(engine, graph, shapes, tolerance):
    """Three rounds: launched directly, captured, and replayed."""
    oracle, context = Oracle(graph), engine.context()
    for seed in range(3):
        for shape in shapes:
            inputs = {"x": random(*shape, seed=seed)}
            oracle.check(inputs, context.run(inputs), tolerance)


def test_a_ladder_is_right_at_its_points_and_between_them(cuda, tmp_path):
    graph = encoder()
    options = {"device": cuda, "precision": "fp16", "timing_cache": tmp_path / "times.json"}
    options["shapes"] = tokens((1, 48), (2, 128), (8, 192))
    tempra.build(graph, **options).save(tmp_path / "cold.tempra")
    tempra.build(graph, **options, require_cache=True).save(tmp_path / "warm.tempra")
    assert (tmp_path / "cold.tempra").read_bytes() == (tmp_path / "warm.tempra").read_bytes()

    engine = tempra.load(tmp_path / "cold.tempra", retune=False)
    report = engine.inspect()
    points = [point["shapes"]["x"] for point in report["points"]]
    assert points[0] == [2, 128, WIDTH]
    assert len(points) > 1
    between = [(1, 49), (8, 48), (1, 192), (3, 77), (7, 129), (8, 191), (8, 192)]
    check(engine, graph, points + [(*size, WIDTH) for size in between], 5e-3)
    weights = sum(2 * np.prod(weight.dims) for weight in graph.graph.initializer)
    assert (tmp_path / "cold.tempra").stat().st_size <= 1.1 * weights + 10e6


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_profiles_serve_their_own_sizes_and_refuse_the_rest(device):
    graph = encoder()
    profiles = [tokens((1, 2), (1, 24), (1, 40)), tokens((2, 1), (6, 1), (9, 1))]
    engine = tempra.build(graph, device=device, shapes=profiles, effort=0)
    assert [point["profile"] for point in engine.inspect()["points"]] == [0, 1]
    check(engine, graph, [(*size, WIDTH) for size in [(1, 2), (9, 1), (1, 40), (2, 1)]], 1e-4)
    with pytest.raises(tempra.InvalidArgumentError, match=r"\(batch from 2 to 9, length 1\)"):
        engine.run({"x": random(2, 2, WIDTH)})


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_images_have_a_ladder_too(device):
    graph = convnet()
    shapes = {"x": ((1, 3, 8, 8), (2, 3, 16, 16), (4, 3, 33, 33))}
    engine = tempra.build(graph, device=device, shapes=shapes, effort=3 if device == "cpu" else 1)
    check(engine, graph, [*shapes["x"], (4, 3, 8, 31), (1, 3, 33, 9), (3, 3, 17, 17)], 1e-4)

"""Small ONNX models for the tests."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node as node
from onnx.helper import make_tensor_value_info as value

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def model(nodes, inputs, outputs, **constants):
    weights = [numpy_helper.from_array(np.asarray(data), name) for name, data in constants.items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def mlp():
    """x[batch, 24] -> scores[batch, 10], hidden[batch, 40], which is not the names' order."""
    return model(
        [
            node("Gemm", ["x", "w1", "b1"], ["product"], "first"),
            node("Relu", ["product"], ["hidden"], "relu"),
            node("MatMul", ["hidden", "w2"], ["logits"], "second"),
            node("Softmax", ["logits"], ["scores"], "softmax"),
        ],
        [value("x", FLOAT, ["batch", 24])],
        [value("scores", FLOAT, ["batch", 10]), value("hidden", FLOAT, ["batch", 40])],
        w1=random(24, 40, seed=1) / 5,
        b1=random(40, seed=2),
        w2=random(40, 10, seed=3) / 6,
    )


def convnet():
    """x[batch, 3, height, width] -> y[batch, 8]"""
    return model(
        [
            node("Conv", ["x", "w1", "b1"], ["a"], pads=[1, 1, 1, 1], strides=[2, 2]),
            node("Relu", ["a"], ["b"]),
            node("Conv", ["b", "w2"], ["c"], pads=[1, 1, 1, 1]),
            node("Add", ["b", "c"], ["d"]),
            node("GlobalAveragePool", ["d"], ["e"]),
            node("Flatten", ["e"], ["y"]),
        ],
        [value("x", FLOAT, ["batch", 3, "height", "width"])],
        [value("y", FLOAT, ["batch", 8])],
        w1=random(8, 3, 3, 3, seed=1) / 5,
        b1=random(8, seed=2),
        w2=random(8, 8, 3, 3, seed=3) / 8,
    )


def residual_network(seed=0):
    """x[2, 3, 32, 32] -> y[2, 1], features. Wide enough for tensor cores; b4 has one element."""
    shapes = {"w1": (64, 3, 3, 3), "w2": (64, 64, 1, 1), "w3": (64, 64, 3, 3), "w4": (1, 64)}
    weights = {}
    for index, (name, shape) in enumerate(shapes.items()):
        scale = np.float32(np.prod(shape[1:]) ** -0.5)
        weights[name] = random(*shape, seed=seed * 10 + index) * scale
        weights[name.replace("w", "b")] = random(shape[0], seed=seed * 10 + index + 5) / 4
    return model(
        [
            node("Conv", ["x", "w1", "b1"], ["a"], "stem", pads=[1, 1, 1, 1], strides=[2, 2]),
            node("Relu", ["a"], ["b"]),
            node("MaxPool", ["b"], ["c"], "pool", kernel_shape=[2, 2], strides=[2, 2]),
            node("Conv", ["c", "w2", "b2"], ["d"], "pointwise"),
            node("Relu", ["d"], ["e"]),
            node("Conv", ["e", "w3", "b3"], ["f"], "spatial", pads=[1, 1, 1, 1]),
            node("Add", ["c", "f"], ["g"]),
            node("GlobalAveragePool", ["g"], ["features"], "mean"),
            node("Flatten", ["features"], ["h"]),
            node("Gemm", ["h", "w4", "b4"], ["i"], "head", transB=1),
            node("Softplus", ["i"], ["y"]),
        ],
        [value("x", FLOAT, [2, 3, 32, 32])],
        [value("y", FLOAT, [2, 1]), value("features", FLOAT, [2, 64, 1, 1])],
        **weights,
    )


def transformer(seed=0, batch=2):
    """x[batch, 64, 128] -> y of that shape: one block, with two heads."""
    nodes, weights = [], {}

    def add(operator, inputs, name, **attributes):
        nodes.append(node(operator, inputs, [name], name, **attributes))
        return name

    def weight(*shape, scale):
        name = f"w{len(weights)}"
        weights[name] = random(*shape, seed=seed * 100 + len(weights)) * np.float32(scale)
        return name

    def linear(x, name, depth=128, width=128):
        product = add("MatMul", [x, weight(depth, width, scale=depth**-0.5)], name)
        return add("Add", [product, weight(width, scale=0.2)], f"{name}_bias")

    def norm(x, name):
        return add("LayerNormalization", [x, weight(128, scale=1), weight(128, scale=0.2)], name)

    def heads(name, perm):
        split = add("Reshape", [linear("x", name), "split"], f"{name}_split")
        return add("Transpose", [split], f"{name}_heads", perm=perm)

    scores = add("MatMul", [heads("q", [0, 2, 1, 3]), heads("k", [0, 2, 3, 1])], "scores")
    shares = add("Softmax", [add("Mul", [scores, "eighth"], "scaled")], "softmax")
    mixed = add("MatMul", [shares, heads("v", [0, 2, 1, 3])], "mix")
    merged = add("Reshape", [add("Transpose", [mixed], "back", perm=[0, 2, 1, 3]), "merge"], "all")
    middle = norm(add("Add", ["x", linear(merged, "out")], "skip"), "norm")
    hidden = add("Relu", [linear(middle, "up", width=256)], "relu")
    norm(add("Add", [middle, linear(hidden, "down", depth=256)], "skip_again"), "y")
    return model(
        nodes,
        [value("x", FLOAT, [batch, 64, 128])],
        [value("y", FLOAT, [batch, 64, 128])],
        split=[0, 0, 2, 64],
        merge=[0, 0, 128],
        eighth=np.float32(0.125),
        **weights,
    )


def identity(dtype, shape, name="x"):
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return model(
        [node("Identity", [name], ["y"])], [value(name, kind, shape)], [value("y", kind, shape)]
    )


def lookup():
    """ids[4] -> rows[4, 6], from a table of 10 rows."""
    return model(
        [node("Gather", ["table", "ids"], ["rows"], "lookup")],
        [value("ids", INT64, [4])],
        [value("rows", FLOAT, [4, 6])],
        table=random(10, 6),
    )


def unknown_operators():
    return model(
        [node("Frobnicate", ["x"], ["a"], "one"), node("Quux", ["a"], ["y"], "two")],
        [value("x", FLOAT, [2])],
        [value("y", FLOAT, [2])],
    )


def control_flow():
    """Flips x if its sum is negative, updates it `steps` times, and picks its positive values."""

    def branch(operator):
        return helper.make_graph(
            [node(operator, ["x"], [operator])], operator, [], [value(operator, FLOAT, ["n"])]
        )

    body = helper.make_graph(
        [
            node("Mul", ["state", "half"], ["halved"]),
            node("Add", ["halved", "x"], ["next"]),
            node("ReduceSum", ["next"], ["sum"], keepdims=0),
            node("Identity", ["going"], ["still_going"]),
        ],
        "body",
        [value("step", INT64, []), value("going", BOOL, []), value("state", FLOAT, ["n"])],
        [value("still_going", BOOL, []), value("next", FLOAT, ["n"]), value("sum", FLOAT, [])],
    )
    return model(
        [
            node("ReduceSum", ["x"], ["total"], keepdims=0),
            node("Less", ["total", "zero"], ["negative"]),
            node(
                "If", ["negative"], ["start"], then_branch=branch("Neg"), else_branch=branch("Tanh")
            ),
            node("Loop", ["steps", "true", "start"], ["final", "sums"], body=body),
            node("Greater", ["final", "zero"], ["positive"]),
            node("NonZero", ["positive"], ["where"]),
            node("Gather", ["final", "where"], ["picked"]),
        ],
        [value("x", FLOAT, ["n"]), value("steps", INT64, [])],
        [
            value("where", INT64, [1, "count"]),
            value("picked", FLOAT, [1, "count"]),
            value("sums", FLOAT, ["trips"]),
        ],
        zero=np.float32(0),
        half=np.float32(0.5),
        true=True,
    )

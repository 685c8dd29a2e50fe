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

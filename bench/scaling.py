"""How a build's time grows with the number of nodes."""

import random
import time
from collections.abc import Iterator

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import tempra

SIZES = (5000, 50000)
WIDTH = 16


class Graph:
    def __init__(self) -> None:
        self.nodes: list[object] = []
        self.weights: list[object] = []
        self.noise = np.random.default_rng(0)

    def add(self, kind: str, *inputs: str, **attributes: int) -> str:
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def weight(self, rank: int) -> str:
        name = f"w{len(self.weights)}"
        values = self.noise.normal(0, 0.1, [WIDTH] * rank).astype(np.float32)
        self.weights.append(numpy_helper.from_array(values, name))
        return name


def elementwise(graph: Graph, count: int) -> str:
    x, choose = "x", random.Random(0).choice
    while len(graph.nodes) < count:
        x = graph.add(choose(["Tanh", "Relu", "Sigmoid"]), graph.add("Add", x, graph.weight(1)))
    return x


def residual(graph: Graph, count: int) -> str:
    x = "x"
    while len(graph.nodes) < count:
        y = graph.add("Add", graph.add("MatMul", x, graph.weight(2)), graph.weight(1))
        x = graph.add("Add", x, graph.add("Relu", y))
        x = graph.add("LayerNormalization", x, graph.weight(1), graph.weight(1))
    return x


def side_by_side(graph: Graph, count: int) -> str:
    parts = [
        graph.add("Tanh", graph.add("MatMul", "x", graph.weight(2))) for _ in range(count // 2)
    ]
    return graph.add("Concat", *parts, axis=1)


def long_skips(graph: Graph, count: int) -> str:
    chain = ["x"]
    while len(graph.nodes) < count * 0.8:
        chain.append(graph.add("Tanh", graph.add("MatMul", chain[-1], graph.weight(2))))
    x = chain[-1]
    for earlier in chain[::-4]:
        x = graph.add("MatMul", graph.add("Add", x, earlier), graph.weight(2))
    return x


def table(device: str) -> Iterator[str]:
    """Lines of Markdown. Each size takes its fastest of three builds."""
    yield f"| Graph | {SIZES[0]:,} nodes, s | {SIZES[1]:,} nodes, s | Ratio |\n|---|--:|--:|--:|"
    tempra.set_setting("log_level", "warning")
    for grow in (elementwise, residual, side_by_side, long_skips):
        seconds = []
        for count in SIZES:
            graph = Graph()
            output = helper.make_empty_tensor_value_info(grow(graph, count))
            x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", WIDTH])
            body = helper.make_graph(graph.nodes, "graph", [x], [output], graph.weights)
            opsets = [helper.make_opsetid("", 17)]
            model = helper.make_model(body, opset_imports=opsets).SerializeToString()
            times = []
            for _ in range(3):
                start = time.perf_counter()
                tempra.build(model, device=device)
                times.append(time.perf_counter() - start)
            seconds.append(min(times))
        name = grow.__name__.replace("_", " ").capitalize()
        yield f"| {name} | {seconds[0]:.2f} | {seconds[1]:.2f} | {seconds[1] / seconds[0]:.1f} |"

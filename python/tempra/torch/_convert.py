"""Builds the engine for a group of nodes, by way of ONNX."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tempra import _engine
from tempra._errors import UnsupportedError
from tempra.torch._partition import Group, results_of, tensors_read
from tempra.torch._piece import Piece, Port, engine_device
from tempra.torch._program import as_written
from tempra.torch._trace import Node, Trace, depends_on_data, exporting, typical, value_of, varies


def _memory_order(node: Node) -> tuple[int, ...] | None:
    """Its axes from the slowest to the fastest, unless that is the usual order."""
    value = value_of(node)
    steps = node.meta.get("real_strides") or [typical(step) for step in value.stride()]
    moving = [axis for axis, size in enumerate(value.shape) if typical(size) > 1 and steps[axis]]
    slowest_first = iter(sorted(moving, key=lambda axis: -steps[axis]))
    order = tuple(next(slowest_first) if axis in moving else axis for axis in range(value.ndim))
    return None if order == tuple(range(value.ndim)) else order


def _inverse(order: tuple[int, ...] | None) -> tuple[int, ...] | None:
    return order and tuple(order.index(axis) for axis in range(len(order)))


def _permuted(graph: Any, node: Node, order: tuple[int, ...] | None) -> Node:
    return graph.call_function(torch.ops.aten.permute.default, (node, order)) if order else node


def _shape(node: Node) -> list[Any]:
    shape = value_of(node).shape
    return [shape[axis] for axis in _memory_order(node) or range(len(shape))]


def operands_of(trace: Trace, group: Group) -> list[Node]:
    inside = set(group)
    read = dict.fromkeys(source for node in group for source in tensors_read(node))
    return [node for node in read if node not in inside and not trace.is_frozen(node)]


def _extract(trace: Trace, group: Group, operands: Sequence[Node], results: Sequence[Node]) -> Any:
    """The group as a module, whose inputs and outputs have their axes in the order of memory."""
    root, graph = torch.nn.Module(), torch.fx.Graph()
    given = [graph.placeholder(f"input_{i}") for i in range(len(operands))]
    copies = {
        node: _permuted(graph, placeholder, _inverse(_memory_order(node)))
        for node, placeholder in zip(operands, given, strict=True)
    }

    def copy(node: Node) -> Node:
        if node in copies:
            return copies[node]
        if node in trace.state:
            root.register_buffer(node.name, trace.state[node])
            copies[node] = graph.get_attr(node.name)
        else:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copy)
            copies[node] = graph.call_function(node.target, args, kwargs)
        return copies[node]

    for node in group:
        copy(node)
    graph.output(tuple(_permuted(graph, copies[node], _memory_order(node)) for node in results))
    return torch.fx.GraphModule(root, graph).eval()


def convert(
    trace: Trace, group: Group, device: Any, samples: Sequence[Any], options: dict[str, Any]
) -> Piece:
    operands, results = operands_of(trace, group), results_of(group)
    if any(value_of(node).device != device for node in (*operands, *results)):
        raise UnsupportedError(f"it has tensors that are not on {device}")
    if device.type != "cpu" and not operands:
        raise UnsupportedError("it reads no input")
    inputs = [Port(f"in.{it.name}", value_of(it).dtype, _memory_order(it)) for it in operands]
    outputs = [
        Port(f"out.{it.name}", value_of(it).dtype, _inverse(_memory_order(it))) for it in results
    ]
    shapes = [_shape(node) for node in operands]
    free = [{i: torch.export.Dim.AUTO for i, n in enumerate(it) if varies(n)} for it in shapes]
    examples = tuple(
        torch.zeros([typical(size) for size in shape], dtype=port.dtype, device=device)
        for shape, port in zip(shapes, inputs, strict=True)
    )
    with exporting("write it as ONNX"), as_written():
        exported = torch.onnx.export(
            _extract(trace, group, operands, results),
            examples,
            input_names=[port.name for port in inputs],
            output_names=[port.name for port in outputs],
            dynamic_shapes=tuple(free) if any(free) else None,
            dynamo=True,
            optimize=False,  # Tempra does that itself, sooner.
            verbose=False,
        )
    for value, axes in zip(exported.model.graph.inputs, free, strict=True):
        if any(isinstance(value.shape[axis], int) for axis in axes):
            raise UnsupportedError("as ONNX, it holds for one size alone")

    ranges: dict[str, Any] = {
        port.name: tuple(zip(*sizes, strict=True))
        for port, shape, axes in zip(inputs, shapes, free, strict=True)
        if axes and (sizes := trace.sizes_of(shape))
    }
    calibration = [
        {
            port.name: (value.permute(port.order) if port.order else value).contiguous()
            for port, value in zip(inputs, trace.evaluate(sample, operands), strict=True)
        }
        for sample in samples
    ]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "module.onnx")
        exported.save(path, external_data=True)
        engine = _engine.build(
            path,
            device=engine_device(device),
            shapes=ranges or None,
            calibration=calibration or None,
            **options,
        )
    predictable = not any(depends_on_data(size) for node in results for size in _shape(node))
    return Piece(engine, device, inputs, outputs, predictable)

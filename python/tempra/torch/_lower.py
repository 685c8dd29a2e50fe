"""From a trace to a program: engines for all that Tempra takes, and PyTorch for the rest."""

import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from tempra import _options
from tempra._errors import InvalidModelError, UnsupportedError
from tempra.torch import _partition
from tempra.torch._convert import convert, operands_of
from tempra.torch._partition import Group
from tempra.torch._piece import Piece
from tempra.torch._program import Operator, Program, Slot, Step, Subgraph, require
from tempra.torch._trace import Node, Trace, arguments_of, differ, is_view, value_of

_REFUSALS = UnsupportedError, InvalidModelError
_TOLERANCE, _NARROW_TOLERANCE = 5e-3, 0.2  # PyTorch's own convolutions round to tf32.
_FURTHER_OPTIONS = "precision", "tolerance", "layer_precisions", "hardware_compatible"


class FallbackWarning(UserWarning):
    """Part of a module stays in PyTorch."""


def check_options(options: dict[str, Any]) -> None:
    """The device is that of the tensors."""
    known = [*_FURTHER_OPTIONS, *(it for it in _options.Options.__annotations__ if it != "device")]
    for name in options:
        if name not in known:
            raise _options.wrong("options", "one of " + ", ".join(known), name)


def _device(trace: Trace) -> Any:
    devices = [value_of(node).device for node in (*trace.inputs, *trace.state)]
    device = next((it for it in devices if it.type != "cpu"), torch.device("cpu"))
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"expected tensors on the CPU or on CUDA, found {device}")
    return device


def _kind(node: Node) -> str:
    """Nodes of one kind are taken or refused alike."""
    operands = [(value_of(it).dtype, value_of(it).ndim) for it in _partition.tensors_read(node)]
    given = arguments_of(node).values()
    modes = [it if isinstance(it, str | bool) else it is None for it in given]
    return f"{node.target} {operands} {modes}"


class _Search:
    """Tries the largest groups first, and looks at single operators only where one fails."""

    def __init__(
        self,
        trace: Trace,
        example: Sequence[Any] | None,
        samples: Sequence[Any],
        options: dict[str, Any],
    ) -> None:
        self.trace, self.example, self.samples, self.options = trace, example, samples, options
        self.device = _device(trace)
        if example is not None:  # A trace's guess at a library's layouts can be wrong.
            for node, value in zip(
                trace.outputs, trace.evaluate(example, trace.outputs), strict=True
            ):
                if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                    node.meta["real_strides"] = value.stride()
        self.pieces: dict[Group, Piece] = {}
        self.tried: dict[str, str] = {}
        self.left: dict[Node, str] = dict.fromkeys(_partition.shared_views(trace), "")
        for node in _partition.operations(trace):
            if (obstacle := _partition.find_obstacle(node, self.device)) is not None:
                self.left[node] = obstacle

    def _is_wrong(self, group: Group, piece: Piece, tolerance: float) -> bool:
        """On the example, against PyTorch."""
        if self.example is None:
            return False
        operands, results = operands_of(self.trace, group), _partition.results_of(group)
        values = self.trace.evaluate(self.example, [*operands, *results])
        pairs = zip(piece(*values[: len(operands)]), values[len(operands) :], strict=True)
        return any(differ(found, expected, tolerance) for found, expected in pairs)

    def _refusal(self, node: Node) -> str:
        kind, alone = _kind(node), _partition.with_results(node)
        if kind not in self.tried:
            try:
                piece = convert(self.trace, alone, self.device, [], {"effort": 0})
                wrong = self._is_wrong(alone, piece, _TOLERANCE)
                self.tried[kind] = "as ONNX, it gives another answer" if wrong else ""
            except _REFUSALS as error:
                self.tried[kind] = str(error)
        return self.tried[kind]

    def _refusals(self, group: Group) -> dict[Node, str]:
        nodes = [it for it in group if it.target is not operator.getitem and not is_view(it)]
        suspects = [node for node in nodes if operands_of(self.trace, (node,))]
        return {node: why for node in suspects if (why := self._refusal(node))}

    def _build(self, group: Group) -> bool:
        if group in self.pieces:
            return True
        try:
            piece = convert(self.trace, group, self.device, self.samples, self.options)
        except _REFUSALS as error:
            nodes = [node for node in group if node.target is not operator.getitem]
            self.left |= self._refusals(group) or dict.fromkeys(nodes, str(error))
            return False
        # With no one operator at fault, the difference comes from rounding.
        is_exact = self.options.get("precision") in (None, "fp32", "fp64")
        if self._is_wrong(group, piece, _TOLERANCE if is_exact else _NARROW_TOLERANCE) and (
            refused := self._refusals(group)
        ):
            self.left |= refused
            return False
        self.pieces[group] = piece
        return True

    def run(self) -> list[Group | Node]:
        while True:
            parts = _partition.partition(self.trace, self.left)
            if all(self._build(part) for part in parts if isinstance(part, tuple)):
                return parts


def _portable(value: Any) -> Any:
    if isinstance(value, torch._ops.HigherOrderOperator):
        return Operator(f"higher_order.{value.name()}")
    return Operator(str(value)) if isinstance(value, torch._ops.OpOverload) else value


def lower(
    trace: Trace,
    example: Sequence[Any] | None,
    samples: Sequence[Any],
    options: dict[str, Any],
    own_state: bool = False,
) -> Program:
    """Each engine is checked on `example`. With `own_state`, no tensor is shared with the trace."""
    search = _Search(trace, example, samples, options)
    steps: list[Step] = []
    known: dict[Node, Any] = {node: Slot(i) for i, node in enumerate(trace.inputs)}

    def add(function: Any, args: Any, kwargs: Any = None) -> Slot:
        given = torch.fx.map_arg((args, kwargs or {}), place)
        steps.append(Step(function, *torch.fx.node.map_aggregate(given, _portable)))
        return Slot(len(trace.inputs) + len(steps) - 1)

    def make(node: Node) -> Any:
        if node in trace.state:
            return trace.state[node].clone() if own_state else trace.state[node]
        if node.op == "get_attr":
            return Subgraph(operator.attrgetter(node.target)(trace.module))
        if node.target == torch.ops.aten._assert_scalar.default:
            return add(require, (node.args[0], trace.spell(node.args[0])))
        return add(_portable(node.target), node.args, node.kwargs)

    def place(node: Node) -> Any:
        if node not in known:
            known[node] = make(node)
        return known[node]

    for part in search.run():
        if not isinstance(part, tuple):
            place(part)
            continue
        results = add(search.pieces[part], tuple(operands_of(trace, part)))
        for index, node in enumerate(_partition.results_of(part)):
            known[node] = add(operator.getitem, (results, index))
    outputs = list(torch.fx.map_arg(trace.outputs, place))
    # A new value may be another tensor that is about to change.
    fresh = {
        old: add(Operator("aten.clone.default"), (new,))
        if is_view(new) or new.op == "placeholder"
        else new
        for old, new in trace.updates.items()
    }
    for old, new in fresh.items():
        add(Operator("aten.copy_.default"), (old, new))

    fallbacks = {str(node.target): why for node, why in search.left.items() if why}
    if fallbacks:
        lines = [f"\n  {name}: {why}" for name, why in fallbacks.items()]
        warnings.warn("these stay in PyTorch:" + "".join(lines), FallbackWarning, stacklevel=3)
    return Program(trace.bounds, steps, outputs, fallbacks)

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
from tempra.torch._program import Operator, Program, Slot, Step
from tempra.torch._trace import Node, Trace, is_view, value_of

_REFUSALS = UnsupportedError, InvalidModelError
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
    modes = [it for it in (*node.args, *node.kwargs.values()) if isinstance(it, str | bool)]
    return f"{node.target} {operands} {modes}"


class _Search:
    """Tries the largest groups first, and looks at single operators only where one fails."""

    def __init__(self, trace: Trace, samples: Sequence[Any], options: dict[str, Any]) -> None:
        self.trace, self.samples, self.options = trace, samples, options
        self.device = _device(trace)
        self.pieces: dict[Group, Piece] = {}
        self.tried: dict[str, str] = {}
        self.left: dict[Node, str] = dict.fromkeys(_partition.shared_views(trace), "")
        for node in _partition.operations(trace):
            if (obstacle := _partition.find_obstacle(node, self.device)) is not None:
                self.left[node] = obstacle

    def _refusal(self, node: Node) -> str:
        kind = _kind(node)
        if kind not in self.tried:
            try:
                convert(self.trace, _partition.with_results(node), self.device, [], {"effort": 0})
                self.tried[kind] = ""
            except _REFUSALS as error:
                self.tried[kind] = str(error)
        return self.tried[kind]

    def _build(self, group: Group) -> bool:
        if group in self.pieces:
            return True
        try:
            self.pieces[group] = convert(self.trace, group, self.device, self.samples, self.options)
            return True
        except _REFUSALS as error:
            nodes = [node for node in group if node.target is not operator.getitem]
            suspects = [it for it in nodes if not is_view(it) and operands_of(self.trace, (it,))]
            refused = {node: why for node in suspects if (why := self._refusal(node))}
            self.left |= refused or dict.fromkeys(nodes, str(error))
            return False

    def run(self) -> list[Group | Node]:
        while True:
            parts = _partition.partition(self.trace, self.left)
            if all(self._build(part) for part in parts if isinstance(part, tuple)):
                return parts


def _function(node: Node) -> Any:
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return Operator(f"higher_order.{node.target.name()}")
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    return Operator(str(node.target)) if is_operator else node.target


def lower(trace: Trace, samples: Sequence[Any], options: dict[str, Any]) -> Program:
    search = _Search(trace, samples, options)
    steps: list[Step] = []
    known: dict[Node, Any] = {node: Slot(i) for i, node in enumerate(trace.inputs)} | trace.state

    def add(function: Any, args: Any, kwargs: Any = None) -> Slot:
        steps.append(Step(function, *torch.fx.map_arg((args, kwargs or {}), place)))
        return Slot(len(trace.inputs) + len(steps) - 1)

    def place(node: Node) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(node.target)(trace.module)
        if node not in known:
            known[node] = add(_function(node), node.args, node.kwargs)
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

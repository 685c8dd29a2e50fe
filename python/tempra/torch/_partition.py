"""Cuts a trace into groups for engines, and the nodes that stay in PyTorch between them."""

import collections
import operator
from collections.abc import Container, Iterator

import torch

from tempra.torch._trace import Node, Trace, arguments_of, is_random, is_view, value_of

Group = tuple[Node, ...]

aten = torch.ops.aten
_CHECKS = (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)

# PyTorch writes these as ONNX in ways that overflow or lose small values.
_INEXACT = (
    "aten.binary_cross_entropy_with_logits",
    "aten.expm1",
    "aten.log1p",
    "aten.log_sigmoid",
    "aten.log_sigmoid_forward",
)


def is_size(node: Node) -> bool:
    """Whether it is arithmetic on tensors' sizes, which is repeated wherever it is needed."""
    if node.op != "call_function" or isinstance(value_of(node), torch.Tensor | tuple | list):
        return False
    if node.target in (aten.sym_size.int, aten.sym_numel.default):
        return True
    is_python = not hasattr(node.target, "namespace") and node.target is not operator.getitem
    return is_python and all(map(is_size, node.all_input_nodes))


def tensors_read(node: Node) -> Iterator[Node]:
    """Its inputs, with each size replaced by the tensors that it comes from."""
    for source in node.all_input_nodes:
        yield from tensors_read(source) if is_size(source) else [source]


def with_results(node: Node) -> Group:
    """An operator with several results stays with the nodes that pick them."""
    return node, *(user for user in node.users if user.target is operator.getitem)


def operations(trace: Trace) -> list[Node]:
    return [
        node
        for node in trace.module.graph.nodes
        if node.op == "call_function"
        and node.target not in (operator.getitem, aten._assert_tensor_metadata.default)
        and not is_size(node)
    ]


def _is_mistranslated(node: Node) -> bool:
    name, given = str(getattr(node.target, "overloadpacket", "")), arguments_of(node)
    is_double = getattr(value_of(node), "dtype", None) == torch.float64
    rounded = (torch.tensor(it).item() != it for it in given.values() if isinstance(it, float))
    return (
        name in _INEXACT
        or given.get("divisor_override") is not None
        or (name == "aten.scatter_reduce" and given["reduce"] == "mean")
        or (is_double and any(rounded))
    )


def find_obstacle(node: Node, device: torch.device) -> str | None:
    """Why no engine can take it, as far as that shows without trying. Empty if it is no news."""
    if node.target in _CHECKS:
        return ""
    if is_random(node):
        return "its random numbers must come from PyTorch's generator"
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return "it holds graphs of its own"
    if node.target in (
        aten._transformer_encoder_layer_fwd.default,
        aten._native_multi_head_attention.default,
    ):
        return "it is PyTorch's fast path; torch.backends.mha.set_fastpath_enabled(False) avoids it"
    if _is_mistranslated(node):
        return "PyTorch does not write it exactly as ONNX"
    own = with_results(node)
    values = [value_of(it) for it in (*tensors_read(node), *(own[1:] or own))]
    if not all(isinstance(value, torch.Tensor) for value in values):
        return "it takes or gives a Python number that varies and is no size"
    if any(value.is_complex() or value.layout != torch.strided for value in values):
        return "it has complex or sparse tensors"
    if any(value.device != device and value.ndim > 0 for value in values):
        return f"it has tensors that are not on {device}"
    if node.target in (aten.as_strided.default, aten.as_strided_scatter.default):
        return "it depends on how tensors lie in memory"
    return None


def shared_views(trace: Trace) -> set[Node]:
    """Those by which an output shares memory with an input or another output, as callers expect."""
    chains = collections.defaultdict(list)
    for node in {it for it in trace.outputs if isinstance(it, torch.fx.Node)}:
        chain = []
        while is_view(node):
            chain.append(node)
            node = node.args[0]
        chains[node].append(chain)
    shared = [all_ for base, all_ in chains.items() if base.op == "placeholder" or len(all_) > 1]
    return {node for all_ in shared for chain in all_ for node in chain}


def partition(trace: Trace, left: Container[Node]) -> list[Group | Node]:
    """In an order to run in. A node that is `left` ends a group only if it needs its results."""
    parts: list[Group | Node] = []
    group: dict[Node, None] = {}

    def close() -> None:
        if all(map(is_view, group)):
            parts.extend(node for node in group if node.target is not operator.getitem)
        else:
            parts.append(tuple(group))
        group.clear()

    for node in operations(trace):
        if node not in left:
            group.update(dict.fromkeys(with_results(node)))
            continue
        if any(source in group for source in tensors_read(node)):
            close()
        parts.append(node)
    close()
    return parts


def results_of(group: Group) -> list[Node]:
    """Those of its tensors that something outside it reads."""
    inside = set(group)

    def escapes(node: Node) -> bool:
        users = (it for it in node.users if it.target != aten._assert_tensor_metadata.default)
        return any(escapes(user) if is_size(user) else user not in inside for user in users)

    return [node for node in group if escapes(node)]

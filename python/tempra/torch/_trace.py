"""A function of tensors as a graph of ATen operators that change nothing in place."""

import contextlib
import io
import logging
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from tempra._errors import UnsupportedError
from tempra.torch._program import Bounds, as_written

Node = Any
_UNKNOWN_SIZE = 8  # What a size that depends on data is traced at.


@contextlib.contextmanager
def exporting(what: str) -> Iterator[None]:
    """PyTorch's exporters print much, and raise errors of any type."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        line = str(cause).strip().partition("\n")[0]
        raise UnsupportedError(f"PyTorch cannot {what}: {type(cause).__name__}: {line}") from error
    finally:
        logging.disable(disabled)


def value_of(node: Node) -> Any:
    return node.meta.get("val")


def varies(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def depends_on_data(size: Any) -> bool:
    return varies(size) and size.node.hint is None


def typical(size: Any) -> int:
    if not isinstance(size, torch.SymInt):
        return int(size)
    if size.node.hint is not None:
        return int(size.node.hint)
    expression = size.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _UNKNOWN_SIZE)))


def arguments_of(node: Node) -> dict[str, Any]:
    """An ATen operator's, by name and with their defaults."""
    names = node.target._schema.arguments if hasattr(node.target, "_schema") else ()
    given = {it.name: it.default_value for it in names if it.has_default_value()}
    given |= {it.name: value for it, value in zip(names, node.args, strict=False)}
    return {**given, **node.kwargs}


def is_random(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = arguments_of(node)
    return all(given.get(name) != 0 for name in ("train", "training", "dropout", "dropout_p"))


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return bool(getattr(node.target, "is_view", False))


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any], state: Any) -> None:
        super().__init__()
        self.function, self.state = function, state

    def forward(self, *tensors: Any) -> Any:
        return self.function(*tensors)


class Trace:
    """`state` is a module with the tensors that `function` uses beside its arguments.

    `wanted` bounds each argument. `self.bounds` is as much of that as the graph holds for.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        state: Any,
        tensors: Sequence[Any],
        wanted: Sequence[Bounds],
    ) -> None:
        free = torch.export.Dim.AUTO
        dynamic = [{i: free for i, it in enumerate(b.sizes) if it[0] < it[2]} for b in wanted]
        with exporting("trace it"):
            exported = torch.export.export(
                _Function(function, state),
                tuple(tensor.detach() for tensor in tensors),
                dynamic_shapes={"tensors": tuple(dynamic)} if any(dynamic) else None,
                prefer_deferred_runtime_asserts_over_guards=True,
            ).run_decompositions({})
        self.module = exported.graph_module
        self.out_spec = exported.call_spec.out_spec
        self.inputs: list[Node] = []
        self.state: dict[Node, Any] = {}
        self.outputs: list[Any] = []
        self.updates: dict[Node, Node] = {}  # The new value of each input or state that changes.
        self._read_signature(exported)
        self.ranges: dict[Any, tuple[int, int, int]] = {}
        self.bounds = self._narrow(wanted, exported.range_constraints)

    def _read_signature(self, exported: Any) -> None:
        graph, signature = self.module.graph, exported.graph_signature
        held = {**exported.state_dict, **exported.constants}
        by_name = {}
        for node, spec in zip(
            graph.find_nodes(op="placeholder"), signature.input_specs, strict=True
        ):
            by_name[spec.target or node.name] = node
            if spec.kind == InputKind.USER_INPUT:
                self.inputs.append(node)
            elif isinstance(held.get(spec.target), torch.Tensor):
                self.state[node] = held[spec.target].detach()
            else:
                raise UnsupportedError(f"it uses {node.name}, which is not a tensor")
        for value, spec in zip(graph.output_node().args[0], signature.output_specs, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                self.outputs.append(value)
            else:
                self.updates[by_name[spec.target]] = value

    def _narrow(self, wanted: Sequence[Bounds], known: dict[Any, Any]) -> list[Bounds]:
        shapes = [value_of(node).shape for node in self.inputs]
        for shape, bounds in zip(shapes, wanted, strict=True):
            for size, (low, opt, top) in zip(shape, bounds.sizes, strict=True):
                if not varies(size):
                    continue
                if limits := known.get(size.node.expr):
                    # PyTorch traces a free size as 2 or more, and means the graph for any.
                    low = max(low, int(limits.lower)) if limits.lower > 2 else low
                    top = int(min(top, limits.upper))
                other = self.ranges.get(size.node.expr, (low, opt, top))
                self.ranges[size.node.expr] = max(low, other[0]), other[1], min(top, other[2])
        return [
            Bounds(bounds.name, bounds.dtype, bounds.device, self.sizes_of(shape) or [])
            for shape, bounds in zip(shapes, wanted, strict=True)
        ]

    def sizes_of(self, shape: Sequence[Any]) -> list[tuple[int, int, int]] | None:
        """None unless each size is fixed or is one of the inputs'."""
        if any(varies(size) and size.node.expr not in self.ranges for size in shape):
            return None
        return [self.ranges[n.node.expr] if varies(n) else (int(n), int(n), int(n)) for n in shape]

    def is_frozen(self, node: Node) -> bool:
        return node in self.state and node not in self.updates

    def is_pure(self) -> bool:
        return not self.updates and not any(map(is_random, self.module.graph.nodes))

    def evaluate(self, tensors: Sequence[Any], nodes: Sequence[Any]) -> list[Any]:
        """Those nodes' values for these inputs, by PyTorch. Its generators stay as they are."""
        given = {**self.state, **dict(zip(self.inputs, tensors, strict=True))}
        found = {node: value.detach() for node, value in given.items()}
        wanted = {node for node in nodes if isinstance(node, torch.fx.Node)}

        class Recorder(torch.fx.Interpreter):
            def run_node(self, node: Node) -> Any:
                value = super().run_node(node)
                if node in wanted:
                    found[node] = value
                return value

        if not wanted <= found.keys():
            gpus = {value.device for value in given.values() if value.is_cuda}
            with torch.no_grad(), as_written(), torch.random.fork_rng(list(gpus)):
                Recorder(self.module).run(initial_env=dict(found), enable_io_processing=False)
        return list(torch.fx.map_arg(nodes, found.__getitem__))

    def spell(self, node: Any) -> str:
        """Arithmetic on sizes, for a message."""
        if not isinstance(node, torch.fx.Node):
            return str(node)
        if node in self.inputs:
            return self.bounds[self.inputs.index(node)].name
        if node.target == torch.ops.aten.sym_size.int:
            return f"{self.spell(node.args[0])}.shape[{node.args[1]}]"
        if node.op != "call_function" or hasattr(node.target, "namespace"):
            return str(node.name)
        return f"{node.target.__name__}({', '.join(map(self.spell, node.args))})"


def differ(found: Any, expected: Any, tolerance: float) -> bool:
    """By a relative error. Whole numbers may come from ties, so half of those must differ."""
    if not isinstance(expected, torch.Tensor) or not isinstance(found, torch.Tensor):
        return bool(type(found) is not type(expected) or found != expected)
    if found.shape != expected.shape:
        return True
    if not expected.is_floating_point():
        return bool(2 * (found != expected).sum() > expected.numel())
    if expected.element_size() < 4:
        tolerance = max(tolerance, 0.1)
    finite = expected.isfinite()
    found, expected = found[finite].double(), expected[finite].double()
    return not (found - expected).norm() <= tolerance * expected.norm()

"""`tempra.compile`, and the module that it gives."""

import collections
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tempra import _options
from tempra._engine import Engine
from tempra._errors import InvalidArgumentError, UnsupportedError
from tempra.torch._lower import check_options, lower
from tempra.torch._piece import Piece
from tempra.torch._program import Bounds, Program
from tempra.torch._trace import Trace, differ


def _as_call(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


class Signature:
    """The example's arguments: the tensors among them vary, and all else is fixed."""

    def __init__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        parameters = inspect.signature(module.forward).parameters.values()
        named = [it.name for it in parameters if it.kind < inspect.Parameter.VAR_POSITIONAL]
        self.positions = named + [str(i) for i in range(len(named), len(args))]
        given = dict(zip(self.positions, args, strict=False)) | kwargs
        self.names = list(given)
        paths, self.structure = pytree.tree_flatten_with_path(list(given.values()))
        self.labels = [self.names[path[0].idx] + pytree.keystr(path[1:]) for path, _ in paths]
        self.fixed = {i: it for i, (_, it) in enumerate(paths) if not isinstance(it, torch.Tensor)}

    def tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        given = dict(zip(self.positions, args, strict=False)) | kwargs
        if len(given) != len(args) + len(kwargs) or given.keys() != set(self.names):
            raise InvalidArgumentError(
                f"expected the example's arguments, {self.names}; found {len(args)} by position "
                f"and {list(kwargs)} by name"
            )
        try:
            leaves = self.structure.flatten_up_to([given[name] for name in self.names])
        except ValueError as error:
            raise InvalidArgumentError(f"expected the example's structure: {error}") from None
        for index, value in self.fixed.items():
            if type(leaves[index]) is not type(value) or leaves[index] != value:
                raise _options.wrong(self.labels[index], f"the example's {value!r}", leaves[index])
        return [leaf for index, leaf in enumerate(leaves) if index not in self.fixed]

    def arguments(self, tensors: Iterable[Any]) -> list[Any]:
        rest = iter(tensors)
        leaves = [self.fixed[i] if i in self.fixed else next(rest) for i in range(len(self.labels))]
        return list(self.structure.unflatten(leaves))


class Module(torch.nn.Module):
    """Takes and gives what the original did. `torch.save` and `pickle` keep it with its engines."""

    def __init__(self, signature: Signature, program: Program, structure: Any) -> None:
        super().__init__()
        self._signature, self._program, self._structure = signature, program, structure

    @property
    def engines(self) -> list[Engine]:
        return [it.function.engine for it in self._program.steps if isinstance(it.function, Piece)]

    @property
    def fallbacks(self) -> dict[str, str]:
        """The operators that stay in PyTorch, each with the reason."""
        return dict(self._program.fallbacks)

    def _apply(self, function: Any, recurse: bool = True) -> "Module":
        for bounds in self._program.bounds:
            moved = function(torch.empty(0, dtype=bounds.dtype, device=bounds.device))
            if (moved.dtype, moved.device) != (bounds.dtype, bounds.device):
                raise UnsupportedError(
                    "a compiled module keeps its device and types; compile again"
                )
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = self._signature.tensors(args, kwargs)
        for bounds, tensor in zip(self._program.bounds, tensors, strict=True):
            bounds.check(tensor)
            if tensor.requires_grad and torch.is_grad_enabled():
                raise InvalidArgumentError(
                    f"input {bounds.name!r} requires a gradient, and this module gives none; "
                    "detach it, or call under torch.no_grad()"
                )
        return self._structure.unflatten(self._program(*tensors))


def _bounds(name: str, tensor: Any, shapes: Mapping[str, Any]) -> Bounds:
    ends = _options.shape_range(name, shapes.get(name, tuple(tensor.shape)))
    sizes = list(zip(*ends, strict=False))
    if any(len(end) != tensor.ndim for end in ends) or any(sorted(n) != list(n) for n in sizes):
        expected = f"(min, opt, max) in that order, each of rank {tensor.ndim}"
        raise _options.wrong(f"shapes[{name!r}]", expected, shapes[name])
    return Bounds(name, tensor.dtype, tensor.device, sizes)


def _example(tensor: Any, bounds: Bounds) -> Any:
    """A trace takes two arguments that are one tensor to be so always, and fixes a size of 1."""
    shape = [max(opt, 2) if low < top else opt for low, opt, top in bounds.sizes]
    if shape == list(tensor.shape) or not tensor.numel():
        return tensor.clone() if tensor.numel() else tensor.new_zeros(shape)
    repeats = [-(-size // given) for size, given in zip(shape, tensor.shape, strict=True)]
    return tensor.repeat(repeats)[tuple(map(slice, shape))].contiguous()


def _check_size_one(trace: Trace, call: Any, examples: list[Any]) -> None:
    """A trace holds for sizes from 2, and Python code may take another way below that."""
    places = collections.defaultdict(list)
    for index, bounds in enumerate(trace.bounds):
        for axis, (low, opt, top) in enumerate(bounds.sizes):
            if low < 2 <= top:
                places[low, opt, top].append((index, axis))
    for alike in places.values():
        tensors = list(examples)
        for index, axis in alike:
            tensors[index] = tensors[index].narrow(axis, 0, 1).contiguous()
        holds = trace.is_pure()
        with torch.no_grad():
            try:
                expected = pytree.tree_leaves(call(*tensors)) if holds else []
            except Exception:  # The module itself does not take these sizes together.
                continue
            try:
                pairs = zip(trace.evaluate(tensors, trace.outputs), expected, strict=True)
                holds = holds and not any(differ(*pair, 5e-3) for pair in pairs)
            except Exception:
                holds = False
        if not holds:
            index, axis = alike[0]
            raise InvalidArgumentError(
                f"shapes[{trace.bounds[index].name!r}]: the module's code may differ where axis "
                f"{axis} has the size 1; start its range at 2"
            )


def compile(
    module: Any,
    example_inputs: Any,
    *,
    shapes: _options.Shapes | None = None,
    calibration: Iterable[Any] | None = None,
    **options: Any,
) -> Module:
    """Builds a module for the device of its tensors, with its weights as they are now.

    `example_inputs` is a tensor, a tuple of arguments, or a dict of them by name; `calibration` is
    more of the same. `shapes` gives arguments ranges by name. The rest goes to `tempra.build`.
    """
    if not isinstance(module, torch.nn.Module):
        raise _options.wrong("module", "a torch.nn.Module", module)
    check_options(options)
    args, kwargs = _as_call(example_inputs)
    signature = Signature(module, args, kwargs)
    tensors = signature.tensors(args, kwargs)
    names = [label for i, label in enumerate(signature.labels) if i not in signature.fixed]
    for name in shapes or {}:
        if name not in names:
            raise _options.wrong("shapes", f"one of {names}", name)
    wanted = [_bounds(name, it, shapes or {}) for name, it in zip(names, tensors, strict=True)]
    samples = [signature.tensors(*_as_call(sample)) for sample in calibration or ()]

    def call(*tensors: Any) -> Any:
        values = signature.arguments(tensors)
        return module(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    examples = list(map(_example, tensors, wanted))
    trace = Trace(call, module, examples, wanted)
    for asked, found in zip(wanted, trace.bounds, strict=True):
        if [size[::2] for size in asked.sizes] != [size[::2] for size in found.sizes]:
            ends = [[size[end] for size in found.sizes] for end in (0, 2)]
            raise InvalidArgumentError(
                f"shapes[{asked.name!r}]: the module's code holds only from {ends[0]} to {ends[1]}"
            )
    _check_size_one(trace, call, examples)
    program = lower(trace, examples, samples, options, own_state=True)
    return Module(signature, program, trace.out_spec)

"""Gradients of a graph that an engine has run, from running it again in PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch

from tempra.torch._program import Program


class _Repeated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, plan: Any, *args: Any) -> tuple[Any, ...]:
        program, inputs, context.graph, differentiable = plan
        context.places = [i for i, value in enumerate(args) if isinstance(value, torch.Tensor)]
        context.args = [None if isinstance(value, torch.Tensor) else value for value in args]
        context.save_for_backward(*(args[i] for i in context.places))
        kind = "cuda" if any(args[i].is_cuda for i in context.places) else "cpu"
        context.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        # Detached, a view may be changed in place later.
        outputs = [
            value.detach() if isinstance(value, torch.Tensor) else value
            for value in program(*(args[i] for i in inputs))
        ]
        pairs = zip(outputs, differentiable, strict=True)
        context.mark_non_differentiable(
            *(value for value, wanted in pairs if isinstance(value, torch.Tensor) and not wanted)
        )
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        args, needed = list(context.args), context.needs_input_grad[1:]
        again = torch.is_grad_enabled()  # The gradients are to have gradients.
        with torch.enable_grad(), torch.autocast(*context.autocast):
            for i, tensor in zip(context.places, context.saved_tensors, strict=True):
                args[i] = tensor.view_as(tensor)  # So that no other argument leads to it.
            results = zip(context.graph(*args), gradients, strict=True)
        pairs = [pair for pair in results if getattr(pair[0], "requires_grad", False)]
        outputs, given = zip(*pairs, strict=True)
        sources = [value for value, wanted in zip(args, needed, strict=True) if wanted]
        found = iter(
            torch.autograd.grad(outputs, sources, given, create_graph=again, allow_unused=True)
        )
        return None, *(next(found) if wanted else None for wanted in needed)


def with_gradients(
    program: Program,
    inputs: Sequence[int],
    graph: Any,
    differentiable: Sequence[bool],
    args: Sequence[Any],
) -> Any:
    """`program` takes those of the graph's arguments that are at `inputs`."""
    return _Repeated.apply((program, inputs, graph, differentiable), *args)

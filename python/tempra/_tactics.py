"""What a selector sees of a build's choice of tactics."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from tempra._errors import InvalidArgumentError
from tempra._tensors import dtype_of


@dataclass(frozen=True)
class TensorFormat:
    """How a tensor lies in memory. `shape` is in the model's order, and `strides` in elements."""

    dtype: np.dtype[Any]
    layout: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class LayerInfo:
    """A layer of the engine. Its tensors are given in the plain layout; weights are inputs too."""

    name: str
    nodes: tuple[str, ...]
    inputs: tuple[TensorFormat, ...]
    outputs: tuple[TensorFormat, ...]


@dataclass(frozen=True)
class TacticCandidate:
    """One way to run a layer. `time_us` is None where it was not timed."""

    tactic: str
    source: str
    workspace: int
    time_us: float | None
    inputs: tuple[TensorFormat, ...]
    outputs: tuple[TensorFormat, ...]


class TacticChoice(NamedTuple):
    layer: LayerInfo
    candidate: TacticCandidate


class TacticSelector(Protocol):
    """Decides which tactics may run each layer, and is told the choices."""

    def select(
        self, layer: LayerInfo, candidates: list[TacticCandidate], /
    ) -> Iterable[TacticCandidate]:
        """Gives the candidates that are allowed. The fastest of those wins."""

    def report(self, choices: list[TacticChoice], /) -> None:
        """Is called once, when all choices are made."""


Select = Callable[[LayerInfo, list[TacticCandidate]], Iterable[TacticCandidate]]


def _formats(tensors: list[Any]) -> tuple[TensorFormat, ...]:
    return tuple(
        TensorFormat(dtype_of(dtype), layout, tuple(shape), tuple(strides))
        for dtype, layout, shape, strides in tensors
    )


def _layer(name: str, nodes: list[str], inputs: list[Any], outputs: list[Any]) -> LayerInfo:
    return LayerInfo(name, tuple(nodes), _formats(inputs), _formats(outputs))


def _candidate(fields: tuple[Any, ...]) -> TacticCandidate:
    tactic, source, workspace, time_us, inputs, outputs = fields
    return TacticCandidate(tactic, source, workspace, time_us, _formats(inputs), _formats(outputs))


def adapt(selector: object) -> tuple[Callable[..., list[int]] | None, Callable[..., None] | None]:
    """The selector's two functions, as the core calls them. A plain function is `select`."""
    select = getattr(selector, "select", selector if callable(selector) else None)
    report = getattr(selector, "report", None)
    given = [function for function in (select, report) if function is not None]
    if selector is not None and not (given and all(map(callable, given))):
        raise InvalidArgumentError(
            f"selector: expected a function, or an object with select or report, "
            f"found {selector!r:.80}"
        )

    def core_select(layer_fields: tuple[Any, ...], candidate_fields: list[Any]) -> list[int]:
        assert select is not None
        layer = _layer(*layer_fields)
        candidates = [_candidate(fields) for fields in candidate_fields]
        allowed = select(layer, list(candidates))
        items = list(allowed) if isinstance(allowed, Iterable) else None
        if items is None or not all(
            isinstance(item, TacticCandidate) and item in candidates for item in items
        ):
            raise InvalidArgumentError(
                f"selector: expected some of the candidates of layer {layer.name!r}, "
                f"found {allowed!r:.80}"
            )
        return [candidates.index(item) for item in items]

    def core_report(choices: list[Any]) -> None:
        assert report is not None
        report([TacticChoice(_layer(*layer), _candidate(chosen)) for layer, chosen in choices])

    return (None if select is None else core_select, None if report is None else core_report)

"""Runs on NumPy arrays, one at a time and several in flight, by the host's clock."""

import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

import tempra
from bench import cuda
from bench.suite import Row
from bench.trial import Trial, error_of

IN_FLIGHT = 4
WARM_UP_RUNS, RUNS, ROUNDS = 12, 32, 3

Tensors = dict[str, Any]


def _ms_a_run(context: tempra.Context, sets: list[tuple[Tensors, Tensors]], runs: int) -> float:
    """With as many runs in flight as there are sets of arrays, from the first call to the last
    answer."""
    events: deque[tempra.Event] = deque()
    start = time.perf_counter()
    for run in range(runs):
        if len(events) == len(sets):
            events.popleft().wait()
        events.append(context.enqueue(*sets[run % len(sets)]))
    for event in events:
        event.wait()
    return (time.perf_counter() - start) / runs * 1e3


def _copies_ms(trial: Trial, inputs: Tensors, output: Any) -> float:
    """A run's copies and nothing else, one after another, as PyTorch makes them."""
    samples = []
    for _ in range(7):
        cuda.synchronize()
        start = time.perf_counter()
        for name, value in inputs.items():
            trial.inputs[name].copy_(value, non_blocking=True)
        output.copy_(trial.reference, non_blocking=True)
        cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e3


def _measure(trial: Trial, place: Callable[[Any], Any]) -> Row:
    inputs = [
        {name: place(value.clone()) for name, value in trial.host_inputs.items()}
        for _ in range(IN_FLIGHT)
    ]
    outputs = [place(torch.zeros(trial.reference.shape)) for _ in range(IN_FLIGHT)]
    sets = [
        ({name: value.numpy() for name, value in given.items()}, {"output": output.numpy()})
        for given, output in zip(inputs, outputs, strict=True)
    ]
    context = trial.engine.context()
    row = {"copies_ms": _copies_ms(trial, inputs[0], outputs[0])}
    for key, used, runs in (("alone_ms", sets[:1], RUNS // 4), ("in_flight_ms", sets, RUNS)):
        _ms_a_run(context, used, WARM_UP_RUNS)
        for output in outputs:
            output.numpy().fill(float("nan"))
        row[key] = statistics.median(_ms_a_run(context, used, runs) for _ in range(ROUNDS))
        errors = [error_of(output, trial.reference) for output in outputs[: len(used)]]
        row["error"] = max(row.get("error", 0), *errors)
    return row


def pageable(trial: Trial) -> Row:
    return _measure(trial, lambda tensor: tensor)


def pinned(trial: Trial) -> Row:
    return _measure(trial, cuda.pinned)

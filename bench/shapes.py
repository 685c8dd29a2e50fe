"""One BERT-base engine for a range of shapes, against an engine for each shape alone."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import tempra
from bench import cuda, models, workers
from bench.suite import Row
from bench.trial import Runner, build_options

Shape = tuple[int, int]

SMALLEST, TYPICAL, LARGEST = (1, 16), (8, 128), (32, 512)
SHAPES = [(1, 128), (8, 384), (32, 128), (2, 50), (5, 200), (17, 64), (32, 512)]
# Among long runs, the cost of a change of shape would not show.
CYCLES = [SHAPES[:3], [(1, 128), (2, 50)], SHAPES]


def _text(shape: Shape) -> str:
    return "x".join(map(str, shape))


class Comparison:
    def __init__(self, precision: str, options: argparse.Namespace) -> None:
        self.build_options = build_options(precision, options)
        self.exporter = options.exporter
        self.path: Path = options.work / f"bert-dynamic-{options.exporter}.onnx"
        self.model = models.make_model("bert")
        self.inputs = {
            shape: {
                name: value.to(cuda.DEVICE) for name, value in models.token_inputs(*shape).items()
            }
            for shape in SHAPES
        }
        cuda.allow_tf32(False)
        model = models.copy_to(self.model, cuda.DEVICE)
        with torch.no_grad():
            self.references = {shape: model(*self.inputs[shape].values()) for shape in SHAPES}
        cuda.rest()

    def export(self) -> None:
        if not self.path.exists():
            inputs = models.token_inputs(2)
            models.export(self.model, inputs, self.path, self.exporter, ("batch", "length"))

    def context(self, sizes: Any) -> tempra.Context:
        shapes = dict.fromkeys(self.inputs[SHAPES[0]], sizes)
        engine = tempra.build(self.path, shapes=shapes, **self.build_options)
        return engine.context(stream=cuda.stream().cuda_stream)

    def runner(self, context: tempra.Context, shape: Shape) -> Runner:
        return Runner(context, self.inputs[shape], self.references[shape])

    def fixed(self, shape: Shape) -> Row:
        return self.runner(self.context(shape), shape).measure()


def _cycle(runners: list[Runner]) -> Row:
    def launch_each() -> None:
        for runner in runners:
            runner.launch()

    repeating = sum(cuda.time_ms(runner.launch) for runner in runners)
    for runner in runners:
        runner.error()
    ms = cuda.time_ms(launch_each)
    return {"ms": ms, "repeating_ms": repeating, "error": max(map(Runner.error, runners))}


def steps(precision: str, options: argparse.Namespace) -> Iterator[Row]:
    """In step with `gpu.steps`."""
    machine = cuda.start()
    comparison = Comparison(precision, options)
    yield machine
    yield {}
    comparison.export()
    yield {}
    yield {}

    start = time.perf_counter()
    context = comparison.context((SMALLEST, TYPICAL, LARGEST))
    seconds = time.perf_counter() - start
    yield {"build_s": seconds, "range": ":".join(map(_text, (SMALLEST, TYPICAL, LARGEST)))}

    runners = {shape: comparison.runner(context, shape) for shape in SHAPES}
    ranged = {_text(shape): workers.attempt(runners[shape].measure) for shape in SHAPES}
    yield {"ranged": ranged, "error": max(part.get("error", 0) for part in ranged.values())}

    cycles = {
        ", ".join(map(_text, cycle)): workers.attempt(_cycle, [runners[shape] for shape in cycle])
        for cycle in CYCLES
    }
    yield {"cycles": cycles}
    fixed = {}
    for shape in SHAPES:
        fixed[_text(shape)] = workers.attempt(comparison.fixed, shape)
        yield {"fixed": fixed}

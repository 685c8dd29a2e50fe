"""One GPU case at one precision, in its worker process."""

import argparse
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

import tempra
from bench import cuda, models, suite
from bench.suite import Case, Row


def total_bytes(tensors: Iterable[Any]) -> int:
    return sum(int(tensor.nbytes) for tensor in tensors)


def error_of(output: Any, reference: Any) -> float:
    """As `suite.relative_error`, on the tensors' device."""
    if output.shape != reference.shape:
        return float("inf")
    error = (output.to(reference) - reference).double().norm() / reference.double().norm()
    return float(error) if error.isfinite() else float("inf")


def build_options(precision: str, options: argparse.Namespace) -> dict[str, Any]:
    """For `tempra.build`. The models are fp32, which they get with no precision named."""
    chosen = {"device": cuda.DEVICE, "precision": None if precision == "fp32" else precision}
    return {**chosen, "tactics": str(options.tactics)} if options.tactics else chosen


class Runner:
    """A context of an engine, bound to tensors on the device."""

    def __init__(self, context: tempra.Context, inputs: dict[str, Any], reference: Any) -> None:
        self.reference = reference
        self.output = torch.full(reference.shape, float("nan"), device=cuda.DEVICE)
        outputs = {"output": self.output}
        self.launch: Callable[[], tempra.Event] = lambda: context.enqueue(inputs, outputs)

    def error(self) -> float:
        """Of what the last run wrote, which is then wiped."""
        error = error_of(self.output, self.reference)
        self.output.fill_(float("nan"))
        return error

    def measure(self) -> Row:
        self.launch().wait()
        first_error = self.error()
        ms = cuda.time_ms(self.launch)
        return {"ms": ms, "error": max(first_error, self.error())}


class Trial:
    def __init__(
        self, case: Case, precision: str, options: argparse.Namespace, folder: Path
    ) -> None:
        self.case, self.precision, self.options = case, precision, options
        self.build_options = build_options(precision, options)
        self.path = case.onnx_path(options.work, options.exporter)
        self.engine_file, self.timing_cache = folder / "model.tempra", folder / "timing.json"
        self.host_model = models.make_model(case.model)
        self.host_inputs = models.make_inputs(case.model, case.batch)
        self.inputs = {name: value.to(cuda.DEVICE) for name, value in self.host_inputs.items()}

        model = models.copy_to(self.host_model, cuda.DEVICE)
        cuda.allow_tf32(False)
        with torch.no_grad():
            self.reference = model(*self.inputs.values())
        cuda.allow_tf32(precision == "tf32")

        dtype = torch.float16 if precision == "fp16" else torch.float32
        self.model = model.to(dtype).to(memory_format=torch.channels_last)
        self.arguments = [
            value.to(dtype) if value.is_floating_point() else value
            for value in self.inputs.values()
        ]
        self.arguments = [
            value.contiguous(memory_format=torch.channels_last) if value.dim() == 4 else value
            for value in self.arguments
        ]
        self.compiled: Any = None
        self.engine: Any = None
        cuda.rest()

    def count_work(self) -> Row:
        """What the floor is computed from."""
        model = models.copy_to(self.host_model, cuda.DEVICE)
        work = {
            "operations": models.operations(model, self.inputs),
            "weights_read": models.weights_read(model),
        }
        del model
        cuda.rest()
        return work

    def export(self) -> None:
        self.case.onnx_file(self.options.work, self.options.exporter, self.host_model)

    @torch.no_grad()
    def choose_convolutions(self) -> None:
        """cuDNN's choices are cached by shape and layout, so torch.compile reuses them."""
        torch.backends.cudnn.benchmark = True
        if any(value.is_floating_point() for value in self.arguments):
            self.model(*self.arguments)
        cuda.rest()

    @torch.no_grad()
    def compile(self) -> None:
        import torch._inductor.config

        torch._inductor.config.freezing = True
        self.compiled = torch.compile(self.model, dynamic=False)
        self.compiled(*self.arguments)
        cuda.rest()

    def build(self) -> Row:
        start = time.perf_counter()
        engine = tempra.build(self.path, timing_cache=self.timing_cache, **self.build_options)
        seconds = time.perf_counter() - start
        engine.save(self.engine_file)
        return {"build_s": seconds, "file_bytes": self.engine_file.stat().st_size}

    def time_tempra(self) -> Row:
        free = cuda.free_bytes()
        self.engine = tempra.load(self.engine_file, device=cuda.DEVICE)
        context = self.engine.context(stream=cuda.stream().cuda_stream)
        taken = free - cuda.free_bytes()
        runner = Runner(context, self.inputs, self.reference)
        free = cuda.free_bytes()
        for _ in range(3):
            runner.launch().wait()
        taken += free - cuda.free_bytes()
        first_error = runner.error()

        row = runner.measure()
        row["error"] = max(row["error"], first_error)
        row["host_us"] = cuda.host_us(runner.launch)
        row["queued_us"] = cuda.host_us(runner.launch, wait=False)
        report = self.engine.inspect()
        row["layers"] = len(report["layers"])
        weights, arena = report["memory"]["weights"], report["memory"]["arena"]
        tensors = total_bytes([*self.inputs.values(), runner.output])
        row["memory"] = {
            "weights": weights,
            "arena": arena,
            "peak": weights + arena + tensors,
            "driver": taken + tensors,
        }
        return row

    def profile(self) -> Row:
        context = self.engine.context(stream=cuda.stream().cuda_stream)
        return {"profile": suite.profile(context, self.inputs)}

    @torch.no_grad()
    def torch_memory(self, function: Callable[..., Any]) -> Row:
        """The weights count once, though a frozen model keeps folded copies beside them."""
        peak, driver = cuda.run_bytes(lambda: function(*self.arguments))
        resident = total_bytes([*self.model.parameters(), *self.model.buffers(), *self.arguments])
        return {"peak": resident + peak, "driver": resident + driver}

    @torch.no_grad()
    def time_torch(self, function: Callable[..., Any]) -> Row:
        replay, output = cuda.as_graph(lambda: function(*self.arguments))
        times = {"ms": cuda.time_ms(replay), "host_us": cuda.host_us(replay)}
        return {**times, "error": error_of(output, self.reference)}

    def time_other(self, prepare: Callable[..., cuda.Launch]) -> Row:
        output = torch.full(self.reference.shape, float("nan"), device=cuda.DEVICE)
        launch = prepare(self.path, self.inputs, output, cuda.stream(), self.precision)
        return {"ms": cuda.time_ms(launch), "error": error_of(output, self.reference)}

"""The GPU suite. Cases prepare side by side; all tuning and timing has the GPU to itself."""

import argparse
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

from bench import suite, workers
from bench.suite import Case, Row

BATCHES = (1, 32)
DEVICE = "cuda"
WARM_UP_RUNS, SAMPLES, RUNS_PER_SAMPLE = 20, 15, 10


def time_ms(launch: Callable[[], object]) -> float:
    """The median time of `launch`, which must put its work on PyTorch's current stream."""
    import torch

    events = [torch.cuda.Event(enable_timing=True) for _ in range(SAMPLES + 1)]
    torch.cuda.synchronize()
    for _ in range(WARM_UP_RUNS):
        launch()
    events[0].record()
    for event in events[1:]:
        for _ in range(RUNS_PER_SAMPLE):
            launch()
        event.record()
    torch.cuda.synchronize()
    samples = [events[i].elapsed_time(events[i + 1]) for i in range(SAMPLES)]
    return float(statistics.median(samples)) / RUNS_PER_SAMPLE


def host_us(launch: Callable[[], object]) -> float:
    """The median time that `launch` keeps its caller, with the GPU idle before each call."""
    import torch

    samples = []
    for _ in range(SAMPLES):
        torch.cuda.synchronize()
        start = time.perf_counter()
        launch()
        samples.append(time.perf_counter() - start)
    return float(statistics.median(samples)) * 1e6


class Trial:
    """One case in its worker process. Everything runs on one stream, PyTorch's current one."""

    def __init__(self, case: Case, options: argparse.Namespace) -> None:
        import torch

        from bench import models

        self.options = options
        self.stream = torch.cuda.Stream()
        torch.cuda.set_stream(self.stream)
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False

        model = models.make_model(case.model)
        self.path = case.onnx_file(options.work, options.exporter, model)
        inputs = models.make_inputs(case.model, case.batch)
        self.inputs = {name: value.to(DEVICE) for name, value in inputs.items()}
        torch.set_grad_enabled(False)
        self.reference = model.to(DEVICE)(*self.inputs.values()).cpu().numpy()
        torch.backends.cuda.matmul.allow_tf32 = options.precision == "tf32"
        torch.backends.cudnn.allow_tf32 = options.precision == "tf32"

        dtype = torch.float16 if options.precision == "fp16" else torch.float32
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
        self.rest()

    def rest(self) -> None:
        """Leaves the GPU idle, and its spare memory free, for the other cases."""
        import torch

        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def error(self, output: Any) -> float:
        return suite.relative_error(output.float().cpu().numpy(), self.reference)

    def choose_convolutions(self) -> None:
        """cuDNN's choices are cached by shape and layout, so torch.compile reuses them."""
        import torch

        torch.backends.cudnn.benchmark = True
        if any(value.is_floating_point() for value in self.arguments):
            self.model(*self.arguments)
        self.rest()

    def compile(self) -> None:
        import torch
        import torch._inductor.config

        torch._inductor.config.freezing = True
        self.compiled = torch.compile(self.model, dynamic=False)
        self.compiled(*self.arguments)
        self.rest()

    def time_graph(self, function: Callable[..., Any]) -> Row:
        import torch

        for _ in range(3):
            function(*self.arguments)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self.stream):
            output = function(*self.arguments)
        return {"ms": time_ms(graph.replay), "error": self.error(output)}

    def new_output(self) -> Any:
        import torch

        return torch.full(self.reference.shape, float("nan"), device=DEVICE)

    def time_tempra(self) -> Row:
        engine, seconds = suite.saved_engine(self.path, DEVICE, self.options.precision)
        context = engine.context(stream=self.stream.cuda_stream)
        output = self.new_output()
        outputs = {"output": output}
        context.enqueue(self.inputs, outputs).wait()
        first_error = self.error(output)
        output.fill_(float("nan"))
        ms = time_ms(lambda: context.enqueue(self.inputs, outputs))
        row: Row = {
            "ms": ms,
            "error": max(first_error, self.error(output)),
            "build_s": seconds,
            "host_us": host_us(lambda: context.enqueue(self.inputs, outputs)),
            "layers": len(engine.inspect()["layers"]),
        }
        if self.options.profile:
            row["profile"] = suite.profile(context, self.inputs)
        return row

    def time_other(self, prepare: Callable[..., Callable[[], object]]) -> Row:
        output = self.new_output()
        fp16 = self.options.precision == "fp16"
        launch = prepare(self.path, self.inputs, output, self.stream, fp16)
        return {"ms": time_ms(launch), "error": self.error(output)}


def _attempt(action: Callable[..., Row | None], *arguments: Any) -> Row:
    """A peer that fails is reported as such, and the case goes on."""
    try:
        return action(*arguments) or {}
    except Exception as error:
        traceback.print_exc()
        return {"failure": f"{type(error).__name__}: {error}"}


def job(case: Case, options: argparse.Namespace, scratch: Path, cores: int) -> Iterator[Row]:
    # Neither Tempra nor the driver may find a kernel that an earlier build compiled.
    os.environ["TEMPRA_CACHE_DIR"] = str(scratch / case.name / "tempra")
    os.environ["CUDA_CACHE_PATH"] = str(scratch / case.name / "driver")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(cores))
    import torch

    from bench import other_peers

    torch.set_num_threads(cores)
    trial = Trial(case, options)
    yield {"hardware": torch.cuda.get_device_name(), "versions": f"PyTorch {torch.__version__}"}

    trial.choose_convolutions()
    yield {}

    compilation = {} if options.no_peers else _attempt(trial.compile)
    yield {}

    result = trial.time_tempra()
    yield result

    peers = {"eager": _attempt(trial.time_graph, trial.model)}
    if not options.no_peers:
        peers["compile"] = compilation or _attempt(trial.time_graph, trial.compiled)
        for name, prepare in other_peers.installed().items():
            peers[name] = _attempt(trial.time_other, prepare)
    for peer in peers.values():
        if "ms" in peer:
            peer["ratio"] = peer["ms"] / result["ms"]
    yield {"peers": peers}


def run(
    cases: list[Case], options: argparse.Namespace, scratch: Path
) -> Generator[Row, None, None]:
    start = time.monotonic()

    def log(text: str) -> None:
        print(f"[{time.monotonic() - start:4.0f} s] {text}", file=sys.stderr, flush=True)

    cores = max(1, len(os.sched_getaffinity(0)) // len(cases))
    fields = {"suite": "gpu", "precision": options.precision, "exporter": options.exporter}
    pool = [
        workers.Worker({**fields, "case": case.name}, job, case, options, scratch, cores)
        for case in cases
    ]
    try:
        log("exporting, and computing the references")
        workers.step(pool, options.timeout)
        log("choosing cuDNN's kernels")
        for worker in pool:
            workers.step([worker], options.timeout)
        if not options.no_peers:
            log("running torch.compile")
        workers.step(pool, options.timeout)
        log("building and timing")
        for worker in pool:
            workers.step([worker], options.timeout)
            workers.step([worker], options.timeout)
            worker.close()
            yield worker.row
        log("done")
    finally:
        for worker in pool:
            worker.close()

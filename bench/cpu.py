"""The CPU suite: fp32, with the sides taking turns in rounds."""

import argparse
import importlib.util
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

from bench import suite, workers
from bench.suite import Case, Row

BATCHES = (1, 8)
ROUNDS = 7
TURN_SECONDS = 0.25
PAUSE_SECONDS = 0.25  # Long enough for the last side's spinning threads to fall asleep.

Side = Callable[[], Any]


def _onnxruntime(path: Path, inputs: dict[str, Any], threads: int) -> tuple[Side, str]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)[0], f"ONNX Runtime {onnxruntime.__version__}"


def _openvino(path: Path, inputs: dict[str, Any], threads: int) -> tuple[Side, str]:
    # Without this package OpenVINO uses a stub that sends nothing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
    }
    request = openvino.Core().compile_model(str(path), "CPU", config).create_infer_request()
    version = f"OpenVINO {openvino.__version__.split('-')[0]}"
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0], version


def _processor() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def _turn_ms(side: Side) -> float:
    time.sleep(PAUSE_SECONDS)
    times: list[float] = []
    while sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        side()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def job(case: Case, threads: int, options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    os.environ["TEMPRA_CACHE_DIR"] = str(scratch / f"{case.name}-{threads}")
    os.environ["TEMPRA_MAX_THREADS"] = str(threads)
    from bench import models

    path = case.onnx_file(options.work, options.exporter)
    tensors = models.make_inputs(case.model, case.batch)
    inputs = {name: tensor.numpy() for name, tensor in tensors.items()}

    engine, seconds = suite.saved_engine(path, "cpu", "fp32", threads)
    context = engine.context()
    sides: dict[str, Side] = {"tempra": lambda: context.run(inputs)["output"]}
    sides["onnxruntime"], versions = _onnxruntime(path, inputs, threads)
    if importlib.util.find_spec("openvino"):
        sides["openvino"], version = _openvino(path, inputs, threads)
        versions += f", {version}"

    reference = sides["onnxruntime"]()
    errors = {name: suite.relative_error(side(), reference) for name, side in sides.items()}
    rounds = [{name: _turn_ms(side) for name, side in sides.items()} for _ in range(ROUNDS)]
    results = {
        name: {
            "ms": statistics.median(times[name] for times in rounds),
            "ratio": statistics.median(times[name] / times["tempra"] for times in rounds),
            "error": errors[name],
        }
        for name in sides
    }
    own = results.pop("tempra")
    row: Row = {
        "hardware": _processor(),
        "versions": versions,
        "ms": own["ms"],
        "error": own["error"],
        "build_s": seconds,
        "layers": len(engine.inspect()["layers"]),
        "peers": results,
    }
    if options.profile:
        row["profile"] = suite.profile(context, inputs)
    yield row


def run(
    cases: list[Case], options: argparse.Namespace, scratch: Path
) -> Generator[Row, None, None]:
    for threads in options.threads or sorted({1, len(os.sched_getaffinity(0))}):
        for case in cases:
            row = {
                "suite": "cpu",
                "precision": "fp32",
                "exporter": options.exporter,
                "case": case.name,
                "threads": threads,
            }
            worker = workers.Worker(row, job, case, threads, options, scratch)
            try:
                workers.step([worker], options.timeout)
            finally:
                worker.close()
            yield worker.row

"""The sides of a CPU measurement, and their timing in turns."""

import ctypes
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROUNDS = 7
TURN_SECONDS = 0.25
PAUSE_SECONDS = 0.25  # Long enough for the last side's spinning threads to fall asleep.

Side = Callable[[], Any]


def processor() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def onnxruntime_session(path: Path, threads: int, optimize: bool = True, spin: bool = False) -> Any:
    """With `spin`, its threads stay awake for a while after a run, as they do by default."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if not spin:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def onnxruntime_version() -> str:
    import onnxruntime

    return f"ONNX Runtime {onnxruntime.__version__}"


def openvino(path: Path, inputs: dict[str, Any], threads: int) -> tuple[Side, str]:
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


def peak(threads: int, scratch: Path) -> tuple[Side, int]:
    """A side that only multiplies and adds in registers, and its operations in one call."""
    passes = 2_000_000
    library = scratch / "peak.so"
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, Path(__file__).with_name("peak.c"), "-o", library], check=True)
    spin = ctypes.CDLL(str(library)).multiply_and_add
    spin.argtypes, spin.restype = [ctypes.c_int64], ctypes.c_int64
    cores = sorted(os.sched_getaffinity(0))

    def on_core(index: int) -> None:
        os.sched_setaffinity(0, {cores[index % len(cores)]})  # Or two may share one for a while.
        spin(passes)

    pool = ThreadPoolExecutor(threads)
    return lambda: list(pool.map(on_core, range(threads))), threads * int(spin(passes))


def _turn_ms(side: Side) -> float:
    time.sleep(PAUSE_SECONDS)
    times: list[float] = []
    total = 0.0
    while total < TURN_SECONDS:
        start = time.perf_counter()
        side()
        times.append(time.perf_counter() - start)
        total += times[-1]
    return statistics.median(times) * 1e3


def take_turns(sides: dict[str, Side]) -> dict[str, dict[str, float]]:
    """Each side's median time, and the median of its time over Tempra's in the same round."""
    rounds = [{name: _turn_ms(side) for name, side in sides.items()} for _ in range(ROUNDS)]
    return {
        name: {
            "ms": statistics.median(times[name] for times in rounds),
            "ratio": statistics.median(times[name] / times["tempra"] for times in rounds),
        }
        for name in sides
    }

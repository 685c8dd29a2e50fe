"""What a fresh process pays on the CPU, up to its first answer. Each is this module, run anew."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bench import cpu_sides, suite
from bench.suite import Row

if TYPE_CHECKING:
    import tempra

ROUNDS = 5
FURTHER_RUNS = 2


def _peak_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))


def _answer(side: str, path: Path, folder: Path, threads: int) -> Row:
    inputs = dict(np.load(folder / "inputs.npz"))
    before_import = time.perf_counter()
    __import__("onnxruntime" if side == "onnxruntime" else "tempra")
    start = time.perf_counter()
    if side == "onnxruntime":
        session = cpu_sides.onnxruntime_session(path, threads)

        def run() -> Any:
            return session.run(None, inputs)[0]
    else:
        import tempra

        if side == "load":
            engine = tempra.load(path, device="cpu", threads=threads)
        else:
            engine = tempra.build(path, device="cpu", threads=threads, effort=0)

        def run() -> Any:
            return engine.run(inputs)["output"]

    opened = time.perf_counter()
    output = run()
    answered = time.perf_counter()
    for _ in range(FURTHER_RUNS):
        run()
    found = {
        "open_s": opened - start,
        "answer_s": answered - before_import,
        "peak_bytes": _peak_bytes(),
    }
    return {**found, "error": suite.relative_error(output, np.load(folder / "reference.npy"))}


def _in_new_process(side: str, path: Path, folder: Path, threads: int) -> Row:
    command = [sys.executable, "-m", __name__, side, str(path), str(folder), str(threads)]
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "TEMPRA_CACHE_DIR": cache}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"status {done.returncode}: {done.stderr[-200:]}")
    found: Row = json.loads(done.stdout)
    return found


def measure(
    engine: "tempra.Engine", model: Path, inputs: dict[str, Any], reference: Any, threads: int
) -> Row:
    """The medians for a load of the engine's file, a build at effort 0, and ONNX Runtime."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.savez(folder / "inputs.npz", **inputs)
        np.save(folder / "reference.npy", reference)
        engine.save(folder / "model.tempra")
        paths = {"load": folder / "model.tempra", "build": model, "onnxruntime": model}
        rounds = [
            {side: _in_new_process(side, path, folder, threads) for side, path in paths.items()}
            for _ in range(ROUNDS)
        ]
    return {
        side: {
            key: (max if key == "error" else statistics.median)([it[side][key] for it in rounds])
            for key in rounds[0][side]
        }
        for side in paths
    }


if __name__ == "__main__":
    print(json.dumps(_answer(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))))

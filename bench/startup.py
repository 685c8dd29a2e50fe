"""What a fresh process pays: a build with a warm timing cache, and a load with its first answer."""

import filecmp
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from bench import cuda
from bench.suite import Row
from bench.trial import Trial, error_of
from tempra import _core

_BUILD = """
import json, sys, time, tempra
start = time.perf_counter()
engine = tempra.build(sys.argv[1], **json.loads(sys.argv[3]))
print(time.perf_counter() - start)
engine.save(sys.argv[2])
"""


def _library_path() -> str:
    """Leads a new process to the NVIDIA libraries that this one has, which may be PyTorch's own.
    With other versions, the timing cache and the engine's plan would not apply."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    files = sorted({Path(line[line.index("/") :]) for line in lines if "/" in line})
    wanted = ("libcudnn.so", "libcublasLt.so", "libnvrtc.so")
    folders = [str(file.parent) for file in files if file.name.startswith(wanted)]
    return ":".join(filter(None, [*dict.fromkeys(folders), os.environ.get("LD_LIBRARY_PATH")]))


def _run(command: list[object], folder: Path) -> tuple[str, float]:
    """Runs with empty kernel caches, and gives the output and the seconds from start to exit."""
    environment = {
        **os.environ,
        "TEMPRA_CACHE_DIR": str(folder / "tempra"),
        "CUDA_CACHE_PATH": str(folder / "driver"),
        "LD_LIBRARY_PATH": _library_path(),
    }
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    sys.stderr.write(done.stderr)
    if done.returncode != 0:
        raise RuntimeError(f"status {done.returncode}: {done.stderr[-200:]}")
    return done.stdout, seconds


def _show_difference(*files: Path) -> None:
    """Prints the bytes around the first, middle and last place where two files differ."""
    contents = [np.fromfile(file, np.uint8) for file in files]
    common = min(map(len, contents))
    places = np.flatnonzero(contents[0][:common] != contents[1][:common])
    print(f"rebuilt: {len(places)} bytes differ; sizes", *map(len, contents), file=sys.stderr)
    for place in places[[0, len(places) // 2, -1]] if len(places) else []:
        for data in contents:
            print(place, data[max(0, place - 80) : place + 80].tobytes(), file=sys.stderr)


def warm_build(trial: Trial) -> Row:
    options = json.dumps({**trial.build_options, "timing_cache": str(trial.timing_cache)})
    times = trial.timing_cache.read_bytes()
    with tempfile.TemporaryDirectory() as name:
        file = Path(name) / "model.tempra"
        printed, _ = _run([sys.executable, "-c", _BUILD, trial.path, file, options], Path(name))
        identical = filecmp.cmp(file, trial.engine_file, shallow=False)
        if not identical:
            _show_difference(trial.engine_file, file)
        return {
            "s": float(printed),
            "identical": identical,
            "cache_changed": trial.timing_cache.read_bytes() != times,
        }


def first_answer(trial: Trial) -> Row:
    program = _core.library_path().resolve().parent.parent / "bin" / "tempra"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command: list[object] = [program, "run", trial.engine_file, "--device", cuda.DEVICE]
        for key, value in trial.host_inputs.items():
            np.save(folder / f"{key}.npy", value.numpy())
            command += ["--input", f"{key}={folder / key}.npy"]
        _, seconds = _run([*command, "--output", folder / "out.npz"], folder)
        with np.load(folder / "out.npz") as outputs:
            output = torch.from_numpy(outputs["output"])
    return {"s": seconds, "error": error_of(output, trial.reference)}

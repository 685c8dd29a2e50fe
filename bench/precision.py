"""Times and errors at each low precision, beside those of Tempra's own fp16."""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from bench import suite
from bench.suite import Case, Row

CASES = ["bert-b32", "vit-b32", "resnet50-b32"]
PRECISIONS = ["int8", "fp8", "1e-3", "1e-2", "5e-2"]
SAMPLE_SEEDS = range(10, 14)  # The timed inputs have another.
ROUNDS = 5


def check_precision(text: str) -> str:
    if text not in ("int8", "fp8") and not float(text) > 0:
        raise ValueError(text)
    return text


def _options(precision: str, samples: list[Any]) -> dict[str, Any]:
    if precision == "fp16":
        return {"precision": precision}
    if precision in ("int8", "fp8"):
        return {"precision": precision, "calibration": samples}
    return {"precision": "auto", "tolerance": float(precision), "calibration": samples}


def measure(case: Case, path: Path, precisions: list[str], cache: Path) -> Iterator[Row]:
    """The engines take turns, so that all meet the same clocks."""
    import torch

    import tempra
    from bench import cuda, models
    from bench.trial import Runner

    cuda.start()
    cuda.allow_tf32(False)
    inputs = models.make_inputs(case.model, case.batch)
    inputs = {name: value.to(cuda.DEVICE) for name, value in inputs.items()}
    with torch.no_grad():
        reference = models.make_model(case.model).to(cuda.DEVICE)(*inputs.values())
    samples = [models.make_inputs(case.model, case.batch, seed) for seed in SAMPLE_SEEDS]

    rows: list[Row] = []
    runners = []
    for precision in ["fp16", *precisions]:
        start = time.perf_counter()
        options = _options(precision, samples)
        engine = tempra.build(path, device=cuda.DEVICE, timing_cache=cache, **options)
        seconds = time.perf_counter() - start
        context = engine.context(stream=cuda.stream().cuda_stream)
        runners.append(Runner(context, inputs, reference))
        rows.append({"precision": precision, "build_s": seconds, "engine": engine.inspect()})
        print(f"{case.name} {precision}: built in {seconds:.1f} s", file=sys.stderr, flush=True)
    rounds = [[runner.measure() for runner in runners] for _ in range(ROUNDS)]
    for row, found in zip(rows, zip(*rounds, strict=True), strict=True):
        row["ms"] = statistics.median(result["ms"] for result in found)
        row["error"] = max(result["error"] for result in found)
        yield {"case": case.name, **row, "ratio": rows[0]["ms"] / row["ms"]}


def _line(row: Row) -> str:
    name = row["precision"] if row["precision"][0].isalpha() else f"auto, {row['precision']}"
    narrow = sum(layer["precision"] in ("int8", "fp8") for layer in row["engine"]["layers"])
    return (
        f"| {row['case']} | {name} | {row['engine']['precision']['base']} | {narrow} "
        f"| {row['ms']:.3f} | {row['ratio']:.2f} | {row['error']:.1e} | {row['build_s']:.0f} |"
    )


def run(options: argparse.Namespace) -> list[Row]:
    """Prints a table of Markdown."""
    cases = suite.select_cases(options.cases, (32,))
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        work = options.work or Path(scratch)
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            exports = [pool.submit(case.onnx_file, work, options.exporter) for case in cases]
        print("| Case | Precision | Base | 8-bit layers | ms | Against fp16 | Error | Build, s |")
        print("|---|---|---|--:|--:|--:|--:|--:|")
        for case, export in zip(cases, exports, strict=True):
            cache = Path(scratch) / f"{case.name}.json"
            for row in measure(case, export.result(), options.precision, cache):
                print(_line(row), flush=True)
                rows.append(row)
    return rows


def kept_tolerance(row: Row) -> bool:
    return bool(row["error"] <= row["engine"]["precision"].get("tolerance", 1))

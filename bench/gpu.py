"""The GPU suite. Cases prepare side by side; all tuning and timing has the GPU to itself.

Each case has a process for each precision, so that no build finds what another has left.
"""

import argparse
import os
import shutil
import sys
import time
from collections.abc import Generator, Iterator
from pathlib import Path

from bench import suite, workers
from bench.suite import Case, Row
from bench.workers import attempt

BATCHES = (1, 32)
# The measurements that stand by themselves, and the model of each.
COMPARISONS = {"shapes": "bert", "decode": "gpt2-b1"}


def steps(
    case: Case, precision: str, first: bool, options: argparse.Namespace, folder: Path
) -> Iterator[Row]:
    """`first` marks the case's first precision, which exports it and measures the extras."""
    from bench import cuda, host_arrays, other_peers, startup
    from bench.trial import Trial

    machine = cuda.start()
    trial = Trial(case, precision, options, folder)
    yield {**machine, "work": attempt(trial.count_work)}

    trial.choose_convolutions()
    yield {}

    if first:
        trial.export()
    yield {}

    compilation = {}
    if not options.no_peers:
        compilation = attempt(trial.compile, limit_s=0.75 * options.timeout)
    yield {}

    yield trial.build()
    result = trial.time_tempra()
    yield result

    def with_ratio(peer: Row) -> Row:
        return {**peer, "ratio": peer["ms"] / result["ms"]} if "ms" in peer else peer

    functions = {"eager": trial.model}
    peers = {"compile": compilation} if compilation else {}
    if not options.no_peers and not compilation:
        functions["compile"] = trial.compiled
    memory = {name: attempt(trial.torch_memory, call) for name, call in functions.items()}
    for name, call in functions.items():
        peers[name] = {**with_ratio(attempt(trial.time_torch, call)), "memory": memory[name]}
    for name, prepare in {} if options.no_peers else other_peers.installed().items():
        peers[name] = with_ratio(attempt(trial.time_other, prepare))
    yield {"peers": peers}

    extras = options.also if first and case.model in suite.MODELS else []
    if "startup" in extras:
        yield {"warm_build": attempt(startup.warm_build, trial)}
        yield {"first_answer": attempt(startup.first_answer, trial)}
    if "host" in extras:
        yield {"pageable": attempt(host_arrays.pageable, trial)}
        yield {"pinned": attempt(host_arrays.pinned, trial)}
    if options.profile:
        yield trial.profile()


def job(
    case: Case | str,
    precision: str,
    first: bool,
    options: argparse.Namespace,
    folder: Path,
    cores: int,
) -> Iterator[Row]:
    """One case, or one of the COMPARISONS."""
    # Neither Tempra nor the driver may find a kernel that an earlier build compiled.
    folder.mkdir()
    os.environ["TEMPRA_CACHE_DIR"] = str(folder / "tempra")
    os.environ["CUDA_CACHE_PATH"] = str(folder / "driver")
    os.environ.pop("TEMPRA_PRECISION", None)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(cores))
    import torch

    from bench import decode, shapes

    torch.set_num_threads(cores)
    if isinstance(case, str):
        yield from (shapes if case == "shapes" else decode).steps(precision, options)
    else:
        yield from steps(case, precision, first, options, folder)


def _start(cases: list[Case], options: argparse.Namespace, scratch: Path) -> list[workers.Worker]:
    runs: list[tuple[Case | str, str]] = [*suite.select_precisions(options.precision, cases)]
    usual = options.precision[0].partition(":")[0]
    runs += [(name, usual) for name in COMPARISONS if name in options.also]
    cores = max(1, len(os.sched_getaffinity(0)) // len(runs))
    pool = []
    for index, (case, precision) in enumerate(runs):
        row = {
            "suite": "gpu" if isinstance(case, Case) else case,
            "case": case.name if isinstance(case, Case) else COMPARISONS[case],
            "precision": precision,
            "exporter": options.exporter,
        }
        if options.tactics:
            row["tactics"] = options.tactics.name
        first = all(case != earlier for earlier, _ in runs[:index])
        folder = scratch / str(index)
        pool.append(workers.Worker(row, job, case, precision, first, options, folder, cores))
    return pool


def run(
    cases: list[Case], options: argparse.Namespace, scratch: Path
) -> Generator[Row, None, None]:
    start = time.monotonic()

    def log(text: str) -> None:
        print(f"[{time.monotonic() - start:4.0f} s] {text}", file=sys.stderr, flush=True)

    pool = _start(cases, options, scratch)
    try:
        log("making the models and their references")
        workers.step(pool, options.timeout)
        log("choosing cuDNN's kernels, and exporting")
        for worker in pool:
            workers.step([worker], options.timeout)
            worker.start_step()  # The export needs no GPU, so it goes on beside the next choices.
        if not options.no_peers:
            log("running torch.compile")
        workers.step(pool, options.timeout)
        for index, worker in enumerate(pool):
            log(f"building and timing {worker.row['case']} in {worker.row['precision']}")
            workers.finish(worker, options.timeout)
            shutil.rmtree(scratch / str(index), ignore_errors=True)
            # Once the main figures are in, a crash costs only the extras after it.
            if "failure" in worker.row and worker.row.keys() & {"peers", "ranged"}:
                worker.row["cut_short"] = {"failure": worker.row.pop("failure")}
            yield worker.row
        log("done")
    finally:
        for worker in pool:
            worker.close()

"""The benchmark's bookkeeping: a case that fails neither counts nor stops the others."""

import os
import time

import pytest

from bench import report, suite, workers


def job(fault):
    yield {"first": True}
    if fault == "raise":
        raise RuntimeError("no luck")
    if fault == "exit":
        os._exit(3)
    if fault == "hang":
        time.sleep(3600)
    yield {"second": True}


def test_workers_fail_alone():
    pool = [workers.Worker({}, job, fault) for fault in ("raise", "exit", None, "hang")]
    try:
        workers.step(pool, timeout=600)
        workers.step(pool[:3], timeout=600)
        workers.step(pool[3:], timeout=0)
    finally:
        for worker in pool:
            worker.close()
    assert [worker.row for worker in pool] == [
        {"first": True, "failure": "RuntimeError: no luck"},
        {"first": True, "failure": "the process ended with status 3"},
        {"first": True, "second": True},
        {"first": True, "failure": "timed out; see --timeout"},
    ]


def row(case, error=1e-3, **ratios):
    peers = {name: {"ms": value, "ratio": value, "error": 0} for name, value in ratios.items()}
    common = {"suite": "gpu", "precision": "fp16", "exporter": "dynamo", "ms": 1.0}
    return {**common, "case": case, "error": error, "peers": peers}


def test_the_mean_takes_the_best_peer_and_the_last_run_of_accurate_cases():
    text = report.tables(
        [
            row("a", eager=100, compile=100),
            row("a", eager=3, compile=2),
            row("b", eager=8),
            row("c", error=6e-3, eager=50, compile=50),
            row("d", error=suite.relative_error([float("nan")], [1]), eager=50, compile=50),
        ]
    )
    assert "2 of 4 cases: 4.000 times" in text
    assert "torch.compile was not timed in 1" in text
    assert text.count("FAILED") == 2


def test_cases_are_chosen_by_model_batch_or_both():
    chosen = suite.select_cases(["vit-b32,bert", "bert-b1"], (1, 32))
    assert [case.name for case in chosen] == ["vit-b32", "bert-b1", "bert-b32"]
    assert len(suite.select_cases(["b1"], (1, 32))) == 6
    with pytest.raises(ValueError, match="bert-b8"):
        suite.select_cases(["bert-b8"], (1, 32))

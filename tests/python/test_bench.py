"""The benchmark's bookkeeping: a case that fails neither counts nor stops the others."""

import os
import time
from xml.etree import ElementTree

import pytest

from bench import chart, report, results, suite, workers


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


def test_steps_may_be_started_ahead_and_a_job_run_to_its_end():
    ahead, whole = (workers.Worker({}, job, None) for _ in range(2))
    try:
        ahead.start_step()
        workers.step([ahead], timeout=600)
        workers.finish(whole, timeout=600)
    finally:
        ahead.close()
        whole.close()
    assert ahead.row == whole.row == {"first": True, "second": True}


def test_an_attempt_that_fails_or_overruns_is_reported():
    assert workers.attempt(dict, {"ms": 1}) == {"ms": 1}
    assert "ZeroDivisionError" in workers.attempt(divmod, 1, 0)["failure"]
    assert "timed out" in workers.attempt(time.sleep, 3600, limit_s=0.01)["failure"]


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
    assert "`torch.compile` was not timed in 1" in text
    assert text.count("FAILED") == 2


def test_cases_are_chosen_by_model_batch_or_both():
    chosen = suite.select_cases(["vit-b32,bert", "bert-b1"], (1, 32))
    assert [case.name for case in chosen] == ["vit-b32", "bert-b1", "bert-b32"]
    assert len(suite.select_cases(["b1"], (1, 32))) == 6
    with pytest.raises(ValueError, match="bert-b8"):
        suite.select_cases(["bert-b8"], (1, 32))


def test_outside_models_are_chosen_by_name_and_precisions_by_case():
    cases = suite.select_cases(["suite", "timm:a_b0", "transformers:x-v2-b32"], (1, 32))
    names = [case.name for case in cases[12:]]
    assert names == ["timm:a_b0-b1", "timm:a_b0-b32", "transformers:x-v2-b32"]
    with pytest.raises(ValueError, match="no case matches"):
        suite.select_cases(["timm:../a"], (1, 32))

    runs = suite.select_precisions(["fp16:outside", "tf32:b32", "fp32:b32:suite"], cases)
    assert [precision for _, precision in runs] == ["fp16"] * 3 + ["tf32"] * 8 + ["fp32"] * 6
    for wrong in ("fp8", "fp16:b7"):
        with pytest.raises(ValueError, match=wrong):
            suite.select_precisions([wrong], cases)


def test_outside_models_have_their_own_mean():
    text = report.tables([row("bert-b1", eager=2), row("timm:a-b1", eager=3)])
    assert "1 of 1 cases: 2.000" in text
    assert "1 of 1 cases: 3.000" in text


def test_the_floor_is_the_larger_of_operations_and_weights():
    def floor(operations, weights):
        work = {"operations": operations, "weights_read": weights}
        return report.floor_ms({**row("a"), "work": work}, (100, 2))

    assert floor(3e11, 1e9) == pytest.approx(3)
    assert floor(3e11, 5e9) == pytest.approx(5)


def test_a_failed_extra_is_told_and_the_case_still_counts():
    found = {**row("bert-b1", eager=2), "warm_build": {"failure": "no"}, "pinned": {"error": 1}}
    text = report.tables([found])
    assert "FAILED: warm_build: no" in text
    assert "FAILED: pinned: the error is 1.0e+00" in text
    assert results.ratio(found) == 2
    assert not results.complete(found)


def test_the_chart_has_a_bar_for_each_case_that_counts_and_keeps_text_as_text():
    rows = [row("<a>&-b1", eager=1.5), row("vit-b1", eager=3), row("c-b1", error=1, eager=9)]
    svg = ElementTree.fromstring(chart.draw(rows))
    short, long = (float(bar.get("width")) for bar in svg.findall("{*}rect"))
    assert long == pytest.approx(2 * short)
    assert {"<a>&, batch 1", "does not count"} <= {text.text for text in svg.findall("{*}text")}
    with pytest.raises(ValueError, match="no fp16"):
        chart.draw(rows[2:])


def test_decoding_is_reported():
    step = row("gpt2-b1", eager=4, compile=2) | {"suite": "decode"}
    assert "2.00 times" in report.progress(step)
    assert "1 of 1 cases: 2.000 times" in report.tables([step])


def test_the_cpu_is_summed_up_for_each_peer_and_without_onednn():
    common = {"suite": "cpu", "precision": "fp32", "threads": 1, "own": {"ratio": 2}}
    rows = [
        row(name, 0, onnxruntime=ratio, openvino=1.5) | common
        for name, ratio in [("a", 2), ("b", 8)]
    ]
    text = report.tables(rows)
    assert "Against ONNX Runtime: 4.000, and 2.00. Against OpenVINO: 1.500, and 1.50." in text
    assert "Without oneDNN, against ONNX Runtime: 2.000, and 1.00." in text


def test_a_task_is_held_to_its_own_tolerance():
    task = row("a", 0.1, onnxruntime=2) | {"suite": "tasks", "precision": "fp32", "threads": 1}
    assert "FAILED" in report.tables([task])
    assert "| 2.00 |" in report.tables([task | {"tolerance": 0.2}])

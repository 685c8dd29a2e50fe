"""The log, profiles and lifecycle tracking."""

import ctypes
import json
import time
from pathlib import Path

import pytest
from small_models import random

import tempra

X = {"x": random(3, 24)}


def small_engine(device="cpu"):
    return tempra.build("mlp.onnx", device=device, effort=0)


def test_the_log_can_go_to_a_callback(fresh):
    def listen():
        lines = []
        tempra.set_log_callback(lambda *line: lines.append(line))
        small_engine()
        assert lines[0][0] == "info" and lines[0][1].startswith("building 'mlp.onnx'")
        tempra.set_log_callback(None)
        small_engine()
        tempra.set_log_callback(lambda *line: 1 / 0)
        small_engine().run(X)

    log = fresh(listen).stderr
    assert log.count("tempra: building") == 1
    assert "ZeroDivisionError" in log


@pytest.mark.effect_of("profile")
@pytest.mark.effect_of("trace_file")
def test_a_profile_gives_times_and_a_trace(target, fresh, tmp_path):
    def run(device):
        engine = small_engine(device)
        engine.run(X)
        tempra.set_setting("profile", True)
        engine.run(X)
        engine.run(X)
        print(json.dumps([layer["name"] for layer in engine.inspect()["layers"]]))

    result = fresh(run, target, TEMPRA_TRACE_FILE="t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == json.loads(result.stdout) * 2
    assert all(event["ph"] == "X" and event["dur"] > 0 for event in events)
    assert "us x 2  'first'" in result.stderr


@pytest.mark.effect_of("detect_leaks")
def test_a_leak_is_reported_with_its_layer_and_stack(target, fresh):
    def run(device, leaks):
        outputs = small_engine(device).run({"x": tempra.copy_to(X["x"], device)})
        if leaks:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(outputs["hidden"]))

    assert "nothing is alive" in fresh(run, target, False, TEMPRA_DETECT_LEAKS=1).stderr
    assert "leak" not in fresh(run, target, True).stderr
    report = fresh(run, target, True, TEMPRA_DETECT_LEAKS=1).stderr.partition("leak report")[2]
    assert report.startswith(": 1 alive at exit")
    assert ", from layer 'first'" in report
    assert "tempra::Engine::run in " in report


@pytest.mark.effect_of("track")
@pytest.mark.effect_of("stack_depth")
def test_objects_are_counted_by_kind_and_layer(with_fake):
    def run(kinds):
        engine = small_engine("fake")
        outputs = [engine.run(X) for _ in range(3)]
        report = tempra.tracking_report()
        assert set(report["kinds"]) == set(kinds)
        assert {len(it["stack"]) for it in report["live"]} <= {3}
        if len(kinds) < 5:
            return
        assert all(tally["live"] > 0 for tally in report["kinds"].values())
        assert report["kinds"]["buffers"]["live_bytes"] == engine.memory_stats()["in_use"]
        assert report["layers"]["softmax"]["live_bytes"] >= 3 * outputs[0]["scores"].nbytes
        del engine, outputs
        report = tempra.tracking_report()
        assert report["live"] == report["deleted"] == []
        assert report["kinds"]["contexts"]["peak"] == 1

    for kinds in (
        [],
        ["buffers", "contexts"],
        ["tensors", "buffers", "contexts", "shape_cache", "plan_cache"],
    ):
        with_fake(run, kinds, TEMPRA_TRACK=",".join(kinds), TEMPRA_STACK_DEPTH=3)


@pytest.mark.effect_of("track_views")
@pytest.mark.effect_of("track_deletions")
@pytest.mark.effect_of("deletion_history")
@pytest.mark.effect_of("track_operations")
def test_views_deletions_and_operations_can_be_recorded(fresh):
    def run():
        engine = small_engine()
        for name in ("track_views", "track_deletions", "track_operations"):
            tempra.set_setting(name, "on")
        for rows in range(1, 6):
            engine.run({"x": random(rows, 24)})
        report = tempra.tracking_report()
        assert report["kinds"]["views"]["made"] == 5
        assert [it["what"] for it in report["deleted"]] == [
            f"float32[{n},24] on cpu" for n in (4, 5)
        ]
        assert report["deleted"][0]["deleted_by"] not in ([], report["deleted"][0]["stack"])
        assert report["operations"] == {it["name"]: 5 for it in engine.inspect()["layers"]}

    fresh(run, TEMPRA_DELETION_HISTORY=2)


@pytest.mark.effect_of("trace_allocations")
def test_allocations_can_be_logged(fresh):
    line = "bench mlp.onnx --device cpu --effort 0 --runs 1"
    assert "allocated" not in fresh(line).stderr
    log = fresh(line, TEMPRA_TRACE_ALLOCATIONS="on").stderr
    assert "bytes for the arena of 'mlp.onnx' on cpu" in log
    assert log.count("allocated") == log.count("released")


@pytest.mark.effect_of("report_interval")
@pytest.mark.effect_of("snapshot_dir")
def test_reports_come_now_and_then_and_at_exit(fresh, tmp_path):
    def wait_for_one():
        context = small_engine().context()
        tempra.set_setting("report_interval", 1)
        for _ in range(6000):
            if list(Path("snapshots").glob("*.json")):
                return context
            time.sleep(0.01)

    log = fresh(wait_for_one, TEMPRA_TRACK="contexts", TEMPRA_SNAPSHOT_DIR="snapshots").stderr
    assert "alive: 1 contexts" in log
    files = sorted((tmp_path / "snapshots").iterdir())
    assert [json.loads(files[i].read_text())["kinds"]["contexts"]["live"] for i in (0, -1)] == [
        1,
        0,
    ]

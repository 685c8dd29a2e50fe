"""Machines with several devices, which the fake back end makes up."""

import json
import os

import numpy as np
import pytest
from oracle import Oracle
from small_models import random

import tempra

X = {"x": random(3, 24)}
FOUR = "Small|old||0|p;Big|new|any|1|p;Other|new|any||;Big|new|any|0"


def listed(with_fake, **environment):
    devices = json.loads(with_fake("devices --json", FAKE_MACHINE=FOUR, **environment).stdout)
    return [device for device in devices if device["kind"] == "fake"]


def test_listing_opens_nothing_and_an_unknown_node_is_zero(with_fake):
    def list_twice():
        tempra.devices()
        fakes = [device for device in tempra.devices() if device["kind"] == "fake"]
        assert [device["numa_node"] for device in fakes] == [0, 1, 0, 0]
        assert (fakes[1]["uuid"], fakes[1]["memory_free"], fakes[1]["alignment"]) == (
            "FAKE-1",
            2**30,
            256,
        )
        with pytest.raises(
            tempra.DeviceError, match=r"cannot open fake:1 \(Big\): it was made to fail"
        ):
            tempra.build("mlp.onnx", device="fake:1")
        Oracle("mlp.onnx").check(X, tempra.build("mlp.onnx", device="fake:1").run(X))

    log = with_fake(list_twice, FAKE_MACHINE=FOUR, FAKE_FAIL="open_device:1").stderr
    assert log.count("NUMA node of fake") == 1
    assert "fake:2 (Other) is unknown" in log


@pytest.mark.effect_of("visible_devices")
@pytest.mark.effect_of("device_count")
def test_devices_are_chosen_reordered_and_capped(with_fake):
    found = listed(with_fake, TEMPRA_VISIBLE_DEVICES="fake:2, fake:0")
    assert [(it["id"], it["name"], it["physical_index"]) for it in found] == [
        ("fake:0", "Other", 2),
        ("fake:1", "Small", 0),
    ]
    assert [it["name"] for it in listed(with_fake, TEMPRA_DEVICE_COUNT="fake=2")] == [
        "Small",
        "Big",
    ]
    build = "build mlp.onnx -o m.tempra"
    assert "for cpu" in with_fake(build, TEMPRA_DEVICE_COUNT="fake=0,cuda=0").stderr
    assert (
        "device_count hides fake"
        in with_fake(f"{build} --device fake", status=1, TEMPRA_DEVICE_COUNT="fake=0").stderr
    )
    assert "for fake:0" in with_fake(build, TEMPRA_DEVICE_COUNT="cpu=0,cuda=0").stderr
    for bad in ("fake:3", "fake:1,fake:1", "fake:one", "absent:0"):
        assert (
            "TEMPRA_VISIBLE_DEVICES"
            in with_fake("devices", status=1, TEMPRA_VISIBLE_DEVICES=bad).stderr
        )


@pytest.mark.effect_of("virtual_devices")
def test_virtual_devices_have_their_own_limits_and_share_their_memory(with_fake):
    def use_both():
        limits = [it["memory_limit"] for it in tempra.devices() if it["kind"] == "fake"]
        assert limits[:2] == [1 << 20, 16 << 20]
        large = np.zeros(2 << 20, np.uint8)
        with pytest.raises(tempra.OutOfMemoryError, match=r"limit is 1\.0 MiB"):
            tempra.copy_to(large, "fake:0")
        held = tempra.copy_to(large, "fake:1")
        assert [tempra.memory_stats(f"fake:{i}")["in_use"] for i in (0, 1)] == [
            0,
            held.numpy().size,
        ]
        outputs = tempra.build("mlp.onnx", device="fake:1").run(
            {"x": tempra.copy_to(X["x"], "fake:0")}
        )
        Oracle("mlp.onnx").check(X, {name: value.numpy() for name, value in outputs.items()})

    log = with_fake(use_both, FAKE_MACHINE="One|new", TEMPRA_VIRTUAL_DEVICES="fake:0=1M+16M").stderr
    assert "several" not in log
    greedy = with_fake(
        "build mlp.onnx -o m.tempra --device fake",
        status=1,
        TEMPRA_VIRTUAL_DEVICES="fake:0=600M+600M",
    )
    assert "1.2 GiB in all, but only 1.0 GiB is free" in greedy.stderr


def test_a_load_follows_the_rules_of_choice(with_fake):
    def loaded_on(machine, file="m.tempra", status=0, **environment):
        line = f"inspect {file} --json --no-retune"
        result = with_fake(line, status=status, FAKE_MACHINE=machine, **environment)
        return result.stderr if status else json.loads(result.stdout)["device"]

    with_fake("build mlp.onnx -o m.tempra --device fake:3", FAKE_MACHINE=FOUR)
    assert loaded_on(FOUR) == "fake:3"
    assert loaded_on(FOUR, FAKE_CURRENT=1) == "fake:1"
    assert loaded_on(FOUR, FAKE_CURRENT=2) == "fake:3"
    assert loaded_on("Small|old;Other|new;Big|new;Small|old") == "fake:2"
    assert loaded_on("Small|old;Other|new;Another|new") == "fake:1"
    assert loaded_on("Other|new|||f;Big|new|||f") == "fake:1"
    for machine in ("Small|old;Next|newer|any", "Small|new|||f;Next|newer|any"):
        refusal = loaded_on(machine, status=1)
        assert all(
            part in refusal
            for part in ("only for fake 'Big' (new", "fake:0 'Small'", "fake:1 'Next' (newer)")
        )

    with_fake(
        "build mlp.onnx -o any.tempra --device fake:1 --hardware-compatible", FAKE_MACHINE=FOUR
    )
    assert loaded_on("Small|old;Next|newer|any", "any.tempra") == "fake:1"
    assert "retuning is off" in loaded_on("Small|old", "any.tempra", status=1)
    line = "build mlp.onnx -o m.tempra --device fake:0 --hardware-compatible"
    assert "no hardware-compatible" in with_fake(line, status=1, FAKE_MACHINE=FOUR).stderr
    assert (
        "for fake:2"
        in with_fake(
            "build mlp.onnx -o m.tempra",
            FAKE_MACHINE=FOUR,
            FAKE_CURRENT=2,
            TEMPRA_DEVICE_COUNT="cuda=0",
        ).stderr
    )


def test_a_plan_of_the_devices_own_beats_a_portable_one(with_fake):
    def add_plan():
        tempra.build("mlp.onnx", device="fake:1", hardware_compatible=True).save("m.tempra")
        tempra.build("m.tempra", device="fake:1").save("m.tempra")
        plans = tempra.load("m.tempra").inspect()["plans"]
        assert [(it["architecture"], it["hardware_compatible"], it["id"]) for it in plans] == [
            ("new", False, "fake:1"),
            ("any", True, "fake:1"),
        ]

    with_fake(add_plan, FAKE_MACHINE=FOUR)


def test_a_name_with_odd_characters_is_kept_and_matched(with_fake):
    odd = 'G"P\\U%, \x1b[0m*:é\n.'
    machine = f"G|new;{odd}|new"
    with_fake(
        "build mlp.onnx -o m.tempra --device fake:1 --timing-cache t.json", FAKE_MACHINE=machine
    )
    report = json.loads(
        with_fake(
            "inspect m.tempra --json --no-retune", FAKE_MACHINE=f"G|new;G|new;{odd}|new"
        ).stdout
    )
    assert (report["device"], report["plans"][0]["name"]) == ("fake:2", odd)
    assert "\x1b" not in with_fake("devices", FAKE_MACHINE=machine).stdout
    with_fake(
        "build mlp.onnx -o m.tempra --device fake:1 --timing-cache t.json --require-cache",
        FAKE_MACHINE=machine,
    )


@pytest.mark.effect_of("multi_device_safe")
def test_an_input_on_another_device_is_refused_or_moved(with_fake):
    def run_elsewhere():
        engine = tempra.build("mlp.onnx", device="fake:1")
        tempra.build("mlp.onnx", device="fake:3")
        x = {"x": tempra.copy_to(X["x"], "fake:2")}
        if "TEMPRA_MULTI_DEVICE_SAFE" not in os.environ:
            with pytest.raises(tempra.InvalidArgumentError, match="on fake:1, found one on fake:2"):
                engine.run(x)
            return
        outputs = engine.run(x)
        assert outputs["scores"].device == "fake:1"
        tempra.copy(outputs["scores"], np.zeros((3, 10), np.float32))
        event = engine.context().enqueue(x, outputs)
        event.wait()
        Oracle("mlp.onnx").check(X, {name: value.numpy() for name, value in outputs.items()})
        with pytest.raises(tempra.InvalidArgumentError, match="output 'scores'"):
            engine.context().enqueue(
                x, {**outputs, "scores": tempra.copy_to(outputs["scores"], "fake:2")}
            )

    log = with_fake(run_elsewhere, FAKE_MACHINE=FOUR).stderr
    assert (log.count("multi_device_safe is off"), log.count("is moved")) == (1, 0)
    log = with_fake(run_elsewhere, FAKE_MACHINE=FOUR, TEMPRA_MULTI_DEVICE_SAFE="on").stderr
    assert (log.count("multi_device_safe is off"), log.count("is moved")) == (0, 1)


@pytest.mark.effect_of("cuda_peer_access")
def test_copies_use_peer_access_where_there_is_any(with_fake):
    def copy_around():
        here = tempra.copy_to(X["x"], "fake:0")
        with pytest.raises(tempra.DeviceError, match="made to fail"):
            tempra.copy_to(here, "fake:1")
        for device in ("fake:1", "fake:2"):
            np.testing.assert_array_equal(tempra.copy_to(here, device).numpy(), X["x"])
        tempra.set_setting("cuda_peer_access", "on")
        tempra.copy_to(here, "fake:1")
        with pytest.raises(tempra.DeviceError, match="fake:2 has no peer access to fake:0"):
            tempra.copy_to(here, "fake:2")

    with_fake(copy_around, FAKE_MACHINE=FOUR, FAKE_FAIL="copy_peer:1")


def strided_views(array):
    return [
        array,
        array.T,
        array[::2, 1:, ::-3],
        array[:, 2],
        array[1, 2, 3, ...],
        array[:0],
        array.swapaxes(0, 1)[::-1, ::-1],
    ]


def test_copies_take_any_strides(device):
    for shape in [(4, 5, 6), (3, 3, 9000)]:
        source = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
        for index, view in enumerate(
            [*strided_views(source), np.broadcast_to(source[0, 0], shape)]
        ):
            there = tempra.copy_to(view, device)
            np.testing.assert_array_equal(tempra.copy_to(there, "cpu"), view, strict=True)
            if not view.flags.writeable:
                continue
            found, expected = np.zeros_like(source), np.zeros_like(source)
            tempra.copy(strided_views(found)[index], there)
            strided_views(expected)[index][...] = view
            np.testing.assert_array_equal(found, expected)


def test_a_copy_may_overlap_its_source_but_not_itself():
    square = random(9, 9)
    expected = square.T.copy()
    tempra.copy(square, square.T)
    np.testing.assert_array_equal(square, expected)
    with pytest.raises(tempra.InvalidArgumentError, match="stride 0"):
        tempra.copy(np.lib.stride_tricks.as_strided(square, strides=(0, 4)), expected)
    with pytest.raises(tempra.InvalidArgumentError, match=r"float32\[9\] into float32\[9,9\]"):
        tempra.copy(square, expected[0])


def test_the_environment_may_grow_after_the_libraries_have_loaded(fresh):
    def grow_and_build():
        import os

        import tempra

        os.environ["FIRST"] = "1"
        tempra.backends()
        for number in range(5000):
            os.environ[f"MORE_{number}"] = "1"
        tempra.build("mlp.onnx", device="cpu", shapes={"x": (3, 24)})

    fresh(grow_and_build, MALLOC_PERTURB_=165)

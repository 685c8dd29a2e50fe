"""The example plugin, the conformance run, the installed SDK, and `tempra devices`."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import small_models
from oracle import Oracle

import tempra

ROOT = Path(__file__).parents[2]
BUILD = Path(tempra.__file__).absolute().parents[2]


def compile_c(source, library, *flags):
    library.with_suffix(".c").write_text(source)
    warnings = ["-Wall", "-Wextra", "-Werror", "-std=c11", "-pedantic"]
    subprocess.run(
        [
            "cc",
            "-shared",
            "-fPIC",
            *warnings,
            *flags,
            f"-I{ROOT}/include",
            library.with_suffix(".c"),
            "-o",
            library,
        ],
        check=True,
    )


def compile_example(folder, old="", new=""):
    source = (ROOT / "examples" / "plugin" / "example.c").read_text()
    assert old in source
    compile_c(source.replace(old, new), folder / "libtempra-example.so")


def outcomes(result):
    return {check["name"]: check["outcome"] for check in json.loads(result.stdout)}


def test_the_example_conforms(fresh, tmp_path):
    compile_example(tmp_path)
    found = outcomes(fresh("devices --check ./libtempra-example.so --json"))
    assert [found[f"example:0 {name}"] for name in ("add", "relu", "matmul", "a whole engine")] == [
        "passed",
        "passed",
        "skipped",
        "passed",
    ]


@pytest.mark.parametrize(
    ("old", "new", "check", "reason"),
    [
        ("a[i] + b[i]", "a[i] - b[i]", "add", "off by"),
        ("i < work->count", "i <= work->count", "relu", "outside its buffers"),
        ("i < work->count", "i < work->count - 1", "relu", "off by"),
        (" + buffer.offset", "", "copies", "changed"),
        (
            'fail(TEMPRA_OUT_OF_MEMORY, "the example',
            'fail(TEMPRA_DEVICE_FAILED, "the example',
            "out of memory",
            "does not fail as",
        ),
        ('strcmp(tactic, "loop") != 0', "!tactic", "add", "never listed"),
        ("{kernel->bytes, region->graph.size}", "region->graph", "add", "cannot be read"),
        ("TEMPRA_DEVICE_SYNCHRONOUS", "0", "load", "must be synchronous"),
    ],
)
def test_the_check_finds_a_flaw(old, new, check, reason, fresh, tmp_path):
    compile_example(tmp_path, old, new)
    checks = json.loads(fresh("devices --check libtempra-example.so --json", status=1).stdout)
    (found,) = [it for it in checks if it["name"].removeprefix("example:0 ") == check]
    assert found["outcome"] == "failed"
    assert reason in found["detail"]


def test_our_own_back_ends_conform(device):
    checks = tempra.check_plugin(device)
    assert [check for check in checks if check["outcome"] == "failed"] == []
    assert {it["name"].partition(" ")[2] for it in checks if it["outcome"] == "skipped"} <= {
        "alignment",
        "pinned memory",
    }


def test_what_the_example_leaves_runs_on_the_cpu(fresh, tmp_path):
    compile_example(tmp_path)
    model, x = small_models.convnet(), small_models.random(2, 3, 12, 9)
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", x)
    path = {"TEMPRA_PLUGIN_PATH": tmp_path}
    assert (
        "They run on the CPU" in fresh("build m.onnx -o m.tempra --device example", **path).stderr
    )
    assert "on example:0" in fresh("run m.tempra -i x=x.npy -o y.npz --no-retune", **path).stderr
    Oracle(model).check({"x": x}, np.load(tmp_path / "y.npz"))
    layers = tempra.inspect(tmp_path / "m.tempra")["layers"]
    assert {(it["device"], "copies" in it) for it in layers} == {
        ("cpu", True),
        ("example:0", False),
    }
    table = fresh("inspect m.tempra").stdout
    assert "from example:0 to cpu" in table
    assert "from cpu to example:0" in table


def test_opencl_builds_alone_against_the_installed_sdk(opencl, fresh, tmp_path):
    def cmake(*arguments):
        subprocess.run(["cmake", *arguments], cwd=tmp_path, check=True)

    if not (BUILD / "cmake_install.cmake").exists():
        pytest.skip("needs a build tree")
    cmake("--install", BUILD / "src" / "sdk", "--prefix", "sdk")
    cmake("--install", BUILD / "src" / "api", "--prefix", "sdk")
    cmake("-E", "copy_directory", ROOT / "backends" / "opencl", "source")
    cmake("-S", "source", "-B", "alone", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={tmp_path}/sdk")
    cmake("--build", "alone")
    x = small_models.random(3, 24)
    np.save(tmp_path / "x.npy", x)
    path = {"TEMPRA_PLUGIN_PATH": tmp_path / "alone"}
    assert (
        f"{tmp_path}/alone/libtempra-opencl.so' is used in its place"
        in fresh("devices", **path).stdout
    )
    fresh("run mlp.onnx --device opencl --effort 0 -i x=x.npy -o y.npz", **path)
    Oracle(tmp_path / "mlp.onnx").check({"x": x}, np.load(tmp_path / "y.npz"))


def test_devices_names_a_library_that_is_too_old(fresh, tmp_path):
    cuda = [backend for backend in tempra.backends() if backend["kind"] == "cuda"]
    if not cuda or "built without" in str(cuda[0]["libraries"]):
        pytest.skip("built without cuDNN")
    source = (ROOT / "backends" / "cuda" / "cudnn_graph_api.cpp").read_text()
    names = [line.strip()[14:-1] for line in source.splitlines() if "TEMPRA_IMPORT(" in line]
    compile_c(
        "".join(f"long {name}(void) {{ return 90501; }}" for name in names),
        tmp_path / "libcudnn.so.9",
    )
    (line,) = [
        it
        for it in fresh(
            "devices", LD_LIBRARY_PATH=f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"
        ).stdout.splitlines()
        if "cuDNN" in it
    ]
    assert all(
        part in line
        for part in ("unusable", f"{tmp_path}/libcudnn.so.9", "9.5.1", "9.12", "install cuDNN 9")
    )

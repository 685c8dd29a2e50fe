"""The examples of custom operators. A process never forgets one, so each case has its own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from text_models import floats, parse

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "operators"
MODEL = """(float[n, m] x) => (float[n, h] y) {
    a = Neg(x)
    [gate] b = com.example.SwiGLU<alpha = 1.5>(a)
    y = Abs(b)
}"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(":") if path]
    monkeypatch.setenv("PYTHONPATH", ":".join(paths))
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(MODEL, com_example=2), "m.onnx")
    np.save("x.npy", floats(5, 600))


def compile_for_cpu(name, old="", new=""):
    folder = Path(name).with_suffix("")
    folder.mkdir()
    for file in ("swiglu.c", "swiglu.h"):
        (folder / file).write_text((EXAMPLES / file).read_text().replace(old, new))
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-I{ROOT}/include"]
    subprocess.run(["cc", *flags, folder / "swiglu.c", "-o", name, "-lm"], check=True)


def compile_for_cuda(name, *more):
    if shutil.which("nvcc") is None:
        pytest.skip("no nvcc")
    flags = ["-shared", "-Xcompiler", "-fPIC", f"-I{ROOT}/include", *more]
    subprocess.run(["nvcc", *flags, EXAMPLES / "swiglu.cu", "-o", name], check=True)


def cli(line, status=0):
    command = [sys.executable, "-m", "tempra", *line.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


def check_run(options, tolerance=1e-5):
    cli(f"run {options} -i x=x.npy -o out.npz")
    a, b = np.split(-np.load("x.npy"), 2, axis=1)
    expected = np.abs(a / (1 + np.exp(-1.5 * a)) * b)
    np.testing.assert_allclose(np.load("out.npz")["y"], expected, tolerance, tolerance)


def devices_of(engine):
    layers = json.loads(cli(f"inspect {engine} --json").stdout)["layers"]
    return [layer["device"].partition(":")[0] for layer in layers]


def test_a_host_function_serves_every_device(device):
    compile_for_cpu("cpu.so")
    built = cli(f"build m.onnx -o m.tempra --operators cpu.so --effort 0 --device {device}")
    assert ("node 'gate' runs on the host" in built.stderr) == (device != "cpu")
    assert devices_of("m.tempra") == [device, "cpu", device]
    check_run("m.tempra --operators cpu.so")
    cli(f"check m.onnx --operators cpu.so --effort 0 --device {device}")


def test_a_cuda_function_runs_on_the_device(cuda):
    compile_for_cuda("cuda.so", "-arch=native")
    built = cli(f"build m.onnx -o m.tempra --operators cuda.so --effort 0 --device {cuda}")
    assert "runs on the host" not in built.stderr
    assert devices_of("m.tempra") == [cuda] * 3
    check_run("m.tempra --operators cuda.so")


def test_a_function_for_another_device_is_of_no_use():
    compile_for_cuda("gpu.so")
    error = cli("build m.onnx -o m.tempra --operators gpu.so --device cpu", 1).stderr
    assert "'com.example.SwiGLU' has no function for cpu" in error


def test_an_engine_needs_the_operator_that_it_was_built_with():
    compile_for_cpu("first.so")
    compile_for_cpu("second.so", '"SwiGLU", 1', '"SwiGLU", 2')
    compile_for_cpu("later.so", '"SwiGLU", 1', '"SwiGLU", 3')
    compile_for_cpu("changed.so", "shape[x->rank - 1] = half", "shape[x->rank - 1] = whole")
    cli(
        "build m.onnx -o m.tempra --device cpu --effort 0 --operators first.so --operators later.so"
    )
    run = "run m.tempra -i x=x.npy -o out.npz"
    for line, message in [
        (run, "version 1 of the custom operator 'com.example.SwiGLU' is not registered; load"),
        (f"{run} --operators second.so", "is not registered, only version 2"),
        (f"{run} --operators changed.so", "has changed: it gave float32[n,floor_div(m, 2)]"),
        (f"{run} --operators first.so --operators changed.so", "is already registered"),
        (f"{run} --operators x.npy", "cannot load the operators in 'x.npy'"),
        ("build m.onnx -o n.tempra", "'com.example.SwiGLU' in node 'gate'"),
        ("build m.onnx -o n.tempra --operators later.so", "opset 2 of 'com.example', but only"),
    ]:
        assert message in cli(line, 1).stderr
    check_run("m.onnx --operators first.so --device cpu --effort 0 --precision fp16", 1e-2)
    np.save("x.npy", floats(2, 7))
    assert "node 'gate': the operator does not take" in cli(f"{run} --operators first.so", 1).stderr


def test_python_loads_a_library_and_profiles_the_call():
    compile_for_cpu("cpu.so")
    script = """if True:
        import numpy, tempra
        tempra.load_operators("cpu.so")
        context = tempra.build("m.onnx", device="cpu", effort=0).context()
        row = context.profile({"x": numpy.load("x.npy")})[1]
        print(row.name, row.tactic, row.time_us > 0)
    """
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == "gate call/com.example.SwiGLU/1 True\n"

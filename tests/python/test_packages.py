"""The installed package and the wheel, as programs outside the checkout use them."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pretrained
import pytest
from oracle import Oracle

import tempra

ROOT = Path(__file__).parents[2]
BUILD = Path(tempra.__file__).absolute().parents[2]
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, status=0, cwd=None, **environment):
    environment = CLEAN | {name: str(value) for name, value in environment.items()}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def ones(model):
    session = Oracle(model).session
    return {
        arg.name: np.ones(
            [size if isinstance(size, int) else 4 for size in arg.shape],
            np.int64 if "int64" in arg.type else np.float32,
        )
        for arg in session.get_inputs()
    }


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The package in `prefix`, moved since it was installed, and the examples in `out`."""
    if not (BUILD / "cmake_install.cmake").exists():
        pytest.skip("needs a build tree")
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    (folder / "first").rename(folder / "prefix")
    shutil.copytree(ROOT / "examples" / "embed", folder / "source")
    prefix = f"-DCMAKE_PREFIX_PATH={folder}/prefix"
    run("cmake", "-S", "source", "-B", "out", "-G", "Ninja", prefix, cwd=folder)
    run("cmake", "--build", "out", cwd=folder)
    flags = run(
        "pkg-config",
        "--cflags",
        "--libs",
        "tempra",
        PKG_CONFIG_PATH=folder / "prefix/lib/pkgconfig",
    )
    strict = [
        "-std=c99",
        "-pedantic",
        "-Wall",
        "-Wextra",
        "-Werror",
        f"-Wl,-rpath,{folder}/prefix/lib",
    ]
    run(
        "cc",
        *strict,
        "source/build_and_run.c",
        *flags.stdout.split(),
        "-o",
        "out/plain",
        cwd=folder,
    )
    return folder


@pytest.mark.parametrize("name", ["mlp", pytest.param("minilm", marks=pytest.mark.full)])
def test_c_and_cpp_programs_use_the_installed_package(name, installed, mlp_file, model_folder):
    model = mlp_file if name == "mlp" else pretrained.minilm(model_folder)
    output = Oracle(model).session.run(None, ones(model))[0].ravel()
    expected = np.abs(output) @ (np.arange(output.size) % 3)
    for program, *arguments in [
        ("build_and_run", model, "m.tempra"),
        ("deploy", "m.tempra"),
        ("build_and_run_c", model),
        ("plain", model),
    ]:
        printed = run(installed / "out" / program, *arguments, cwd=installed).stdout
        assert float(printed) == pytest.approx(expected, rel=1e-4), program
    assert (
        "layers"
        in run(installed / "prefix/bin/tempra", "inspect", "m.tempra", cwd=installed).stdout
    )


def test_the_runtime_library_has_no_importer_and_no_builder(installed, mlp_file):
    def symbols(library):
        return run("nm", "--demangle", installed / "prefix" / "lib" / library).stdout

    whole, runtime = symbols("libtempra.so"), symbols("libtempra-runtime.so")
    for name in ("tempra::onnx::", "tempra::passes::", "builder::Tuner", " tempra_build"):
        assert name in whole and name not in runtime
    assert "libtempra.so" not in run("ldd", installed / "out" / "deploy").stdout

    tempra.build(mlp_file, device="cpu").save(installed / "other.tempra")
    said = run("out/deploy", "other.tempra", cwd=installed, status=1, TEMPRA_TENSOR_CORES="off")
    assert "the runtime library cannot tune" in said.stderr


def check_install(folder, package, model):
    """Gives the new environment's folder of programs."""
    run(sys.executable, "-m", "venv", folder / "venv")
    programs = folder / "venv" / "bin"
    run(programs / "pip", "install", package, cwd=folder)
    np.savez(folder / "in.npz", **ones(model))
    script = "import sys, tempra; tempra.build(sys.argv[1]).save('m.tempra')"
    run(programs / "python", "-c", script, model, cwd=folder)
    run(programs / "tempra", "run", "m.tempra", "-i", "in.npz", "-o", "out.npz", cwd=folder)
    Oracle(model).check(ones(model), np.load(folder / "out.npz"))
    return programs


@pytest.mark.full
def test_pip_installs_from_git(model_folder, tmp_path):
    check_install(tmp_path, f"git+file://{ROOT}", pretrained.minilm(model_folder))


@pytest.mark.full
def test_the_wheel_stands_alone(model_folder, tmp_path):
    run(ROOT / "dev", "wheel", tmp_path / "dist")
    (wheel,) = (tmp_path / "dist").glob("tempra-*manylinux*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"tempra/_core.pyi", "tempra/py.typed", "tempra/lib/libtempra-cpu.so"} <= set(names)
    programs = check_install(tmp_path, wheel, pretrained.minilm(model_folder))

    (site,) = (tmp_path / "venv").glob("lib/*/site-packages")
    everywhere = ("libc.", "libm.", "libz.", "libgcc_s.", "libstdc++.", "libOpenCL.")
    for binary in [site / "tempra/bin/tempra", *site.glob("tempra/**/*.so")]:
        for line in run("ldd", binary).stdout.splitlines():
            assert "=>" not in line or str(site) in line or line.strip().startswith(everywhere)

    script = """
import importlib, sys
sys.path.append(sys.argv[1])
for name in sys.argv[2:]:
    importlib.import_module(name)
import tempra, torch
assert "venv" in tempra.__file__ and "/build/" not in tempra.__file__
assert torch.compile(lambda x: x.relu() + 1, backend="tempra")(torch.ones(2)).tolist() == [2, 2]
"""
    others, folder = ["torch", "onnx", "onnxruntime"], Path(np.__file__).parents[1]
    for order in (["tempra", *others], [*others, "tempra"]):
        run(programs / "python", "-c", script, folder, *order, cwd=tmp_path)

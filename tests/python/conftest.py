import os
import zlib
from pathlib import Path

import onnx
import pytest
import small_models

import tempra

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked full")
    parser.addoption(
        "--models",
        type=Path,
        default=Path(__file__).parents[2] / ".cache" / "models",
        help="the folder that keeps fetched and exported models",
    )
    parser.addoption(
        "--node-tests",
        type=Path,
        default=Path(onnx.__file__).parent / "backend" / "test" / "data" / "node",
        help="the folder of ONNX's node tests",
    )
    parser.addoption("--graphs", metavar="FIRST:END", help="the seeds of the random graphs")


def _is_slow(item):
    """OpenCL compiles slowly, so a quick run takes one in five of its tests."""
    on_opencl = hasattr(item, "callspec") and item.callspec.params.get("device") == "opencl"
    return item.get_closest_marker("full") or (on_opencl and zlib.crc32(item.name.encode()) % 5)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if _is_slow(item) and not config.getoption("--full"):
            item.add_marker(pytest.mark.skip(reason="needs --full"))


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    os.environ["TEMPRA_CACHE_DIR"] = str(folder)
    tempra.set_setting("cache_dir", folder)


def _require(kind):
    if kind != "cpu" and not any(device["kind"] == kind for device in tempra.devices()):
        pytest.skip(f"no {kind} device")
    return kind


@pytest.fixture(scope="session", params=["cpu", "opencl", "cuda"])
def device(request):
    return _require(request.param)


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def target(request):
    """The devices that have a choice of libraries and layouts."""
    return _require(request.param)


@pytest.fixture(scope="session", params=["cuda"])
def cuda(request):
    """Puts "cuda" in the test's name, so that `-k cuda` selects every GPU test."""
    return _require(request.param)


@pytest.fixture(scope="session")
def model_folder(request):
    return request.config.getoption("--models")


@pytest.fixture(scope="session")
def mlp_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "mlp.onnx"
    onnx.save(small_models.mlp(), path)
    return path


@pytest.fixture(scope="session")
def mlp_engine(mlp_file, device):
    return tempra.build(mlp_file, device=device)

"""Weights that lie outside the model's file."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import small_models
from oracle import Oracle
from small_models import FLOAT, INT64, model, node, random, value

import tempra


@pytest.fixture
def stored(tmp_path):
    path = tmp_path / "blobs" / "model.onnx"
    path.parent.mkdir()
    onnx.save(small_models.mlp(), path, save_as_external_data=True, location="w", size_threshold=0)
    return path


def check(engine, mlp_file):
    inputs = {"x": random(3, 24)}
    Oracle(mlp_file).check(inputs, engine.run(inputs))


def test_bytes_with_a_folder_for_their_data(stored, mlp_file):
    check(tempra.build(stored.read_bytes(), device="cpu", data_folder=stored.parent), mlp_file)
    with pytest.raises(tempra.FileError, match="folder"):
        tempra.build(stored.read_bytes(), device="cpu")
    with pytest.raises(tempra.FileError, match="/w'"):
        tempra.build(stored.read_bytes(), device="cpu", data_folder=stored.parent.parent)


def test_a_download_cache_of_links(stored, mlp_file, tmp_path):
    """As Hugging Face's: each file is a relative link to a blob of another name."""
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(sorted(stored.parent.iterdir())):
        file.rename(file.with_name(str(number)))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    check(tempra.build(snapshot / "model.onnx", device="cpu"), mlp_file)


LOOK_UP = """
import sys, threading, numpy, tempra

def watch():
    while not done.wait(0.005):
        status = open("/proc/self/status").read()
        seen.append(int(status.partition("RssAnon:")[2].split()[0]))

done, seen = threading.Event(), []
threading.Thread(target=watch, daemon=True).start()
tempra.build(sys.argv[1], device=sys.argv[3]).save(sys.argv[2])
found = tempra.load(sys.argv[2], device=sys.argv[3]).run({"i": numpy.array([-1, 0])})["y"]
done.set()
print(found[0, -1], found[1, 0], max(seen) // 1024)
"""


@pytest.mark.full
def test_weights_of_over_two_gigabytes_are_never_copied_whole(target, tmp_path):
    rows, width = 700_000, 1024
    table = np.memmap(tmp_path / "table.bin", np.float32, "w+", shape=(rows, width))
    table[0, 0], table[-1, -1] = 3, 5
    table.flush()
    graph = model(
        [node("Gather", ["table", "i"], ["rows"]), node("Neg", ["rows"], ["y"])],
        [value("i", INT64, [2])],
        [value("y", FLOAT, [2, width])],
    )
    weight = graph.graph.initializer.add(name="table", data_type=FLOAT, dims=table.shape)
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="table.bin")
    paths = [tmp_path / "large.onnx", tmp_path / "large.tempra"]
    paths[0].write_bytes(graph.SerializeToString())
    printed = subprocess.check_output([sys.executable, "-c", LOOK_UP, *paths, target], text=True)
    paths[1].unlink()
    last, first, private_mib = map(float, printed.split())
    assert (last, first) == (-5, -3)
    assert private_mib < table.nbytes / 2**20 / 3

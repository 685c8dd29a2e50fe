"""Engines in pickles."""

import copy
import pickle

import pytest
from oracle import Oracle
from small_models import random

import tempra

X = {"x": random(3, 24)}


def test_an_engine_keeps_its_device_and_limit(device, mlp_file):
    engine = tempra.build(mlp_file, device=device, memory_limit="64M")
    again = pickle.loads(pickle.dumps(engine))
    assert (again.device, again.memory_stats()["limit"]) == (engine.device, 2**26)
    assert again.inspect() == engine.inspect() and copy.deepcopy(engine) is engine
    Oracle(mlp_file).check(X, again.run(X))


def test_it_moves_to_a_machine_without_its_device(with_fake, tmp_path):
    def dump():
        with open("engine.pickle", "wb") as file:
            pickle.dump(tempra.build("mlp.onnx", device="fake:1"), file)

    with_fake(dump)
    content = (tmp_path / "engine.pickle").read_bytes()
    Oracle(tmp_path / "mlp.onnx").check(X, pickle.loads(content).run(X))
    with pytest.raises(tempra.InvalidEngineError):
        pickle.loads(content.replace(b"softmax", b"softmin"))

"""Detection, segmentation and speech models against ONNX Runtime."""

import numpy as np
import pytest
from oracle import Oracle

import tempra

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def zoo():
    """Imported late, so that a run without --full needs no PyTorch."""
    import perception_models

    return perception_models


def check_every_shape(path, shapes, zoo, device):
    engine, oracle = tempra.build(path, device=device), Oracle(path)
    for shape in shapes:
        inputs = {"x": zoo.sample(shape).numpy()}
        outputs = engine.run(inputs)
        oracle.check(inputs, outputs, 1e-3)
    return outputs


@pytest.mark.parametrize("name", ["detr", "dinov2", "wav2vec2"])
def test_pretrained_transformers_match(name, zoo, model_folder):
    check_every_shape(
        zoo.exported(name, model_folder, pretrained=True), zoo.SHAPES[name], zoo, "cpu"
    )


@pytest.mark.parametrize("name", ["detr", "dinov2", "wav2vec2"])
def test_seeded_transformers_match(name, target, zoo, model_folder):
    check_every_shape(zoo.exported(name, model_folder), zoo.SHAPES[name], zoo, target)


@pytest.mark.parametrize("name", ["ssdlite", "maskrcnn"])
def test_seeded_detectors_match(name, target, zoo, model_folder):
    found = check_every_shape(zoo.exported(name, model_folder), zoo.SHAPES[name], zoo, target)
    assert len(np.unique(found["scores"])) == len(np.unique(found["boxes"], axis=0)) == 20


def test_a_piper_voice_matches(zoo, model_folder):
    path = zoo.piper(model_folder)
    engine, oracle = tempra.build(path, device="cpu"), Oracle(path)
    for length in 61, 12:
        inputs = {
            "input": np.random.default_rng(length).integers(1, 130, (1, length)),
            "input_lengths": np.array([length]),
            "scales": np.float32([0, 1, 0]),  # Noise, length, and the noise in lengths.
        }
        outputs = engine.run(inputs)
        oracle.check(inputs, outputs, 1e-3)
        assert outputs["output"].std() > 0.01

"""Pretrained models in fp16, int8, fp8 and under auto, against ONNX Runtime in fp32."""

import pydoc_data.topics
import re

import numpy as np
import pretrained
import pytest
from oracle import Oracle, relative_error

import tempra

pytestmark = pytest.mark.full

PHOTOGRAPHS = ["astronaut", "camera", "chelsea", "coffee", "coins", "rocket", "hubble_deep_field"]
OTHERS = ["brick", "grass", "gravel", "clock", "moon", "retina", "immunohistochemistry"]


def sentences():
    """Those of Python's own manual, in a seeded order."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z]+ [A-Za-z ,\"-]{30,200}\.", text)))
    return list(np.random.default_rng(0).permutation(found))


def batches(repository, texts, names):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.enable_padding()
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    groups = (tokenizer.encode_batch(texts[i : i + 8]) for i in range(0, len(texts), 8))
    return [
        {name: np.array([getattr(one, fields[name]) for one in group]) for name in names}
        for group in groups
    ]


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def count_narrow(engine):
    return sum(layer["precision"] in ("int8", "fp8") for layer in engine.inspect()["layers"])


def test_flan_t5_in_fp16(target, model_folder):
    path = pretrained.t5_encoder(model_folder)
    feeds = batches("google/flan-t5-small", sentences()[:64], ["input_ids", "attention_mask"])
    engine = tempra.build(path, device=target, precision="fp16", calibration=feeds[:4])
    oracle = Oracle(path)
    for feed in feeds[4:]:
        oracle.check(feed, engine.run(feed), 1e-2)
    assert sum(layer["precision"] == "fp16" for layer in engine.inspect()["layers"]) >= 32


@pytest.mark.parametrize("precision", ["int8", "fp8", 1e-3, 1e-2, 5e-2])
def test_minilm(precision, target, model_folder):
    path = pretrained.minilm(model_folder)
    names = ["input_ids", "attention_mask", "token_type_ids"]
    feeds = batches("Xenova/all-MiniLM-L6-v2", sentences()[:328], names)
    unseen, samples = feeds[:25], feeds[25:]
    assert sum(len(feed["input_ids"]) for feed in unseen) == 200 and len(samples) == 16
    if isinstance(precision, str):
        options = {"precision": precision, "layer_precisions": {"*": precision}}
    else:
        options = {"precision": "auto", "tolerance": precision}
    shapes = dict.fromkeys(names, ((1, 1), (8, 32), (8, 128)))
    engine = tempra.build(path, device=target, shapes=shapes, calibration=samples, **options)
    session = Oracle(path).session
    similarities, errors = [], []
    for feed in unseen:
        (found,), (wanted,) = engine.run(feed).values(), session.run(None, feed)
        mask = feed["attention_mask"][..., None]
        similarities.extend(cosines((found * mask).sum(1), (wanted * mask).sum(1)))
        errors.append(relative_error(found, wanted))
    print(f"cosine {np.mean(similarities):.4f}, error {max(errors):.2e}, {count_narrow(engine)}")
    assert np.mean(similarities) >= 0.99
    assert count_narrow(engine) >= 24 if isinstance(precision, str) else max(errors) <= precision


def picture(name):
    import skimage

    image = getattr(skimage.data, name)()
    image = skimage.color.gray2rgb(image) if image.ndim == 2 else image
    side = min(image.shape[:2])
    top, left = ((size - side) // 2 for size in image.shape[:2])
    image = skimage.transform.resize(image[top : top + side, left : left + side], (224, 224))
    image = (image - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"x": image.transpose(2, 0, 1)[None].astype(np.float32)}


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_resnet(precision, target, model_folder):
    path = pretrained.exported("resnet50", "dynamo", model_folder)
    options = {"precision": precision, "layer_precisions": {"*": precision}}
    engine = tempra.build(path, device=target, calibration=map(picture, OTHERS), **options)
    session = Oracle(path).session
    similarities = [
        cosines(engine.run(feed)["output"], session.run(None, feed)[0])[0]
        for feed in map(picture, PHOTOGRAPHS)
    ]
    print("cosines", np.round(similarities, 4))
    assert count_narrow(engine) >= 52 and min(similarities) >= 0.98

"""Resizing, sampling and unpooling, beyond ONNX's own tests."""

import numpy as np
import pytest
from one_node import Node, Weight
from onnx.reference import ReferenceEvaluator
from oracle import Oracle
from small_models import random

import tempra

IMAGE = random(2, 5, 7, 10)
TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setenv("TEMPRA_FIXED_TACTIC", "0")


def scales(*values):
    return [None, Weight(np.float32(values))]


def sizes(*values):
    return [None, None, Weight(np.int64(values))]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    "method",
    [
        *({"nearest_mode": rounding} for rounding in ROUNDINGS),
        {"mode": "linear"},
        {"mode": "cubic"},
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic", "antialias": 1},
    ],
    ids=lambda method: "-".join(map(str, method.values())),
)
def test_every_way_to_resize(method, transform):
    for target in (
        scales(1, 1, 2, 3),
        scales(1, 1, 0.64, 1.7),
        sizes(2, 5, 12, 3),
        sizes(2, 5, 1, 20),
    ):
        for free in [], range(4):
            options = {"coordinate_transformation_mode": transform, "free": free, **method}
            case = Node("Resize", IMAGE, *target, **options)
            if (transform, method.get("nearest_mode")) != ("half_pixel_symmetric", "floor"):
                case.check("cpu")
            else:  # ONNX Runtime's rounding puts the centre of 7 pixels just below 3.
                (expected,) = ReferenceEvaluator(case.model).run(None, case.feed)
                np.testing.assert_array_equal(case.run("cpu")["y0"], expected)


RESIZES = {
    "nearest": ([IMAGE, *sizes(2, 5, 20, 13)], {}),
    "linear": ([IMAGE, *scales(1, 1, 2, 0.5)], {"mode": "linear", "free": [0, -1]}),
    "antialias": ([IMAGE, None, None, [3, 4]], {"mode": "cubic", "antialias": 1, "axes": [2, 3]}),
    "scales at run time": ([IMAGE, None, np.float32([1, 1, 1.5, 0.7])], {"mode": "linear"}),
    "not larger": (
        [IMAGE, *sizes(9, 9)],
        {"axes": [3, 2], "keep_aspect_ratio_policy": "not_larger", "free": [0, -1]},
    ),
    "crop": (
        [IMAGE, np.float32([0, 0, 0.2, -0.3, 1, 1, 1.2, 0.9]), None, Weight([2, 5, 6, 6])],
        {
            "mode": "linear",
            "coordinate_transformation_mode": "tf_crop_and_resize",
            "extrapolation_value": 9.0,
        },
    ),
    "volume": ([random(1, 2, 3, 4, 5), *scales(1, 1, 2, 1.5, 0.8)], {"mode": "linear"}),
    "bytes": ([np.uint8(IMAGE > 0), *scales(1, 1, 1.5, 2)], {}),
    "no images": ([IMAGE[:0], *scales(1, 1, 2, 2)], {"mode": "linear", "free": [0, -1]}),
    "opset 10": ([IMAGE, Weight(np.float32([1, 1, 0.6, 1.5]))], {"opset": 10}),
    "opset 10 linear": (
        [IMAGE, Weight(np.float32([1, 1, 0.6, 1.5]))],
        {"opset": 10, "mode": "linear"},
    ),
    "opset 11": (
        [IMAGE, Weight(np.float32([])), Weight(np.float32([])), Weight([2, 5, 9, 4])],
        {
            "opset": 11,
            "coordinate_transformation_mode": "tf_half_pixel_for_nn",
            "nearest_mode": "floor",
        },
    ),
}


@pytest.mark.parametrize("name", RESIZES)
def test_resize(name, device):
    inputs, options = RESIZES[name]
    Node("Resize", *inputs, **options).check(device)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsample(mode):
    Node("Upsample", IMAGE, opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 2.5]).check("cpu")
    Node("Upsample", IMAGE, np.float32([1, 1, 1.5, 3]), opset=9, mode=mode).check("cpu")


@pytest.mark.parametrize("scale", [0.7, 1 / 3, 0.9, 1.1, 0.35, 2**-0.5])
def test_a_scale_gives_the_same_size_at_every_length(scale):
    case = Node("Resize", random(4), *scales(scale), free=[0, -1])
    engine, oracle = tempra.build(case.model, device="cpu"), Oracle(case.model)
    for length in range(11, 400):
        feed = {"x0": random(length)}
        oracle.check(feed, engine.run(feed), 0)


def test_half_precision_picks_the_same_pixels(device):
    image = np.arange(3 * 49, dtype=np.float32).reshape(3, 49)
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    case = Node("Resize", image, *sizes(21, 3500), free=[0, -1], **options)
    case.check(device, 0, precision="fp16")


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_every_way_to_sample_a_grid(mode, padding_mode, align_corners):
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    Node("GridSample", IMAGE, 2 * random(2, 9, 11, 2), free=[0, -1], **options).check("cpu")
    if mode != "cubic":
        Node("GridSample", random(2, 3, 4, 5, 6), random(2, 3, 7, 5, 3), **options).check("cpu")


def regions(count, seed=0):
    corners = np.random.default_rng(seed).uniform(-6, 26, (count, 2, 2))
    return np.sort(corners, 1).reshape(count, 4).astype(np.float32)


ROIS = [IMAGE, regions(30), np.arange(30) % 2]
BINS = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
POOL = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1], "outputs": 2}
CASES = {
    "grid": ("GridSample", [IMAGE, random(2, 4, 6, 2)], {"opset": 16, "mode": "bilinear"}),
    "no points": ("GridSample", [IMAGE, random(2, 0, 6, 2)], {}),
    "affine": ("AffineGrid", [random(2, 2, 3), [2, 1, 4, 5]], {}),
    "affine volume": (
        "AffineGrid",
        [random(2, 3, 4), Weight([2, 1, 4, 2, 5])],
        {"align_corners": 1},
    ),
    "adaptive regions": ("RoiAlign", ROIS, {**BINS, "free": [0, -1]}),
    "two samples": ("RoiAlign", ROIS, {**BINS, "sampling_ratio": 2, "opset": 10}),
    "largest samples": ("RoiAlign", ROIS, {**BINS, "mode": "max"}),
    "no regions": ("RoiAlign", [IMAGE, regions(0), np.arange(0)], BINS),
    "region pool": (
        "MaxRoiPool",
        [IMAGE, np.float32(np.column_stack([ROIS[2], ROIS[1]]))],
        {"pooled_shape": [2, 3], "spatial_scale": 0.5, "opset": 17},
    ),
    "deformed": (
        "DeformConv",
        [
            random(2, 6, 7, 8),
            random(4, 3, 3, 2),
            2 * random(2, 36, 4, 7),
            random(4),
            random(2, 18, 4, 7),
        ],
        {
            "group": 2,
            "offset_group": 3,
            "strides": [2, 1],
            "dilations": [1, 2],
            "pads": [1, 0, 1, 1],
        },
    ),
    "columns": (
        "Col2Im",
        [random(2, 18, 28), Weight([7, 8]), Weight([3, 2])],
        {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1], "free": [0, -1]},
    ),
    "pool places": ("MaxPool", [IMAGE.round()], {**POOL, "free": [0, -1]}),
    "pool places by column": (
        "MaxPool",
        [IMAGE],
        {**POOL, "storage_order": 1, "ceil_mode": 1, "dilations": [2, 1]},
    ),
    "unpool": (
        "MaxUnpool",
        [random(1, 2, 2, 2), np.arange(8).reshape(1, 2, 2, 2) * 7, [1, 2, 5, 5]],
        {"kernel_shape": [2, 2], "strides": [2, 2]},
    ),
    "transposed": (
        "ConvTranspose",
        [IMAGE, Weight(random(5, 3, 4, 3)), random(3)],
        {"strides": [2, 2], "pads": [1, 3, 1, 0], "output_padding": [0, 1], "free": [0, -1]},
    ),
    "transposed with gaps": (
        "ConvTranspose",
        [IMAGE, random(5, 2, 2, 3)],
        {"strides": [3, 2], "dilations": [1, 3], "group": 5},
    ),
    "transposed to a shape": (
        "ConvTranspose",
        [random(1, 4, 9), Weight(random(4, 2, 16))],
        {"strides": [8], "output_shape": [73], "auto_pad": "SAME_UPPER"},
    ),
    "norm": ("GlobalLpPool", [IMAGE], {"p": 3, "opset": 17}),
    "crop and pad": ("CenterCropPad", [IMAGE, [3, 12]], {"axes": [-1, 2], "free": [0, -1]}),
}


@pytest.mark.parametrize("name", CASES)
def test_operators(name, device):
    kind, inputs, options = CASES[name]
    Node(kind, *inputs, **options).check(device)


@pytest.mark.parametrize(
    ("kind", "inputs", "words"),
    [
        ("Resize", [IMAGE, *scales(1, 1, -2, 2)], "positive scales"),
        ("Resize", [IMAGE, *scales(2, 2)], "one scale for each axis"),
        ("Resize", [IMAGE[:, :, :0], *sizes(2, 5, 3, 3)], "empty axis"),
        ("RoiAlign", [IMAGE, regions(1), [2]], "index"),
    ],
)
def test_bad_input_is_named(kind, inputs, words):
    with pytest.raises(tempra.Error, match=words):
        Node(kind, *inputs).run("cpu")

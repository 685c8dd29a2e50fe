"""Fourier transforms against NumPy's, and their tables against ONNX Runtime's."""

import numpy as np
import pytest
from one_node import Node, Weight
from oracle import relative_error
from small_models import random

import tempra


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setenv("TEMPRA_FIXED_TACTIC", "0")


def joined(parts):
    return parts[..., 0] + (1j * parts[..., 1] if parts.shape[-1] == 2 else 0)


def expect_close(found, expected, tolerance=3e-6):
    parts = np.stack([expected.real, expected.imag][: 1 + np.iscomplexobj(expected)], -1)
    assert found.shape == parts.shape
    assert relative_error(found, parts) < tolerance


# One product, two factors, a prime in one product, three factors, and a convolution.
@pytest.mark.parametrize(
    "length", [1, 400, 1024, 1031, pytest.param(300_000, marks=pytest.mark.full), 4099]
)
def test_each_kind_of_length(length):
    x = random(2, length, 2)
    expect_close(Node("DFT", x).run("cpu")["y0"], np.fft.fft(joined(x)))
    expect_close(Node("DFT", x, inverse=1).run("cpu")["y0"], np.fft.ifft(joined(x)))
    real = x[..., :1].copy()
    expect_close(Node("DFT", real, onesided=1).run("cpu")["y0"], np.fft.rfft(joined(real)))


def test_one_engine_takes_any_length(device):
    case = Node("DFT", random(2, 5, 1), free=[0, 1])
    engine = tempra.build(case.model, device=device)
    for shape in (3, 1, 1), (2, 20, 1), (0, 7, 1), (1, 16001, 1):
        x = random(*shape)
        expect_close(engine.run({"x0": x})["y0"], np.fft.fft(joined(x)))


@pytest.mark.parametrize("length", [6, 9, 16, 21, 1200])
def test_a_given_length_pads_or_cuts(length):
    x = random(9, 3, 2)
    options = {"opset": 17, "axis": 0}
    expect_close(
        Node("DFT", x, Weight(length), **options).run("cpu")["y0"], np.fft.fft(joined(x), length, 0)
    )
    found = Node("DFT", x, np.int64(length), inverse=1, onesided=1, **options).run("cpu")["y0"]
    expect_close(found, np.fft.irfft(joined(x), length, 0))


@pytest.mark.parametrize(("length", "step"), [(400, 160), (2048, 512)])
def test_spectrogram(length, step, device):
    x, window = random(2, 9000, 1), np.float32(np.hanning(length))
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], length, 1)[:, ::step]
    found = Node("STFT", x, Weight(step), Weight(window), free=[0, 1]).run(device)["y0"]
    expect_close(found, np.fft.rfft(frames * window))


def test_a_signal_shorter_than_a_frame_is_an_error():
    with pytest.raises(tempra.Error, match="longer than the signal"):
        Node("STFT", random(1, 9, 1), Weight(2), None, Weight(16), free=[1]).run("cpu")


@pytest.mark.parametrize("kind", ["BlackmanWindow", "HammingWindow", "HannWindow"])
def test_windows(kind, device):
    Node(kind, np.int64(33), periodic=0).check(device)
    Node(kind, Weight(400), output_datatype=11).check(device)


def test_mel_weights(device):
    edges = [Weight(np.float32(20)), np.float32(7600)]
    Node("MelWeightMatrix", Weight(80), Weight(400), Weight(16000), *edges).check(device)

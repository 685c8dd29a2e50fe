"""A program for ONNX Runtime, with one line changed. usage: ort_session.py MODEL.onnx"""

import sys

import numpy as np

import tempra.ort as ort  # It was: import onnxruntime as ort

session = ort.InferenceSession(sys.argv[1], providers=ort.get_available_providers())
feed = {}
for arg in session.get_inputs():
    shape = [size if isinstance(size, int) else 4 for size in arg.shape]
    feed[arg.name] = np.ones(shape, np.int64 if arg.type == "tensor(int64)" else np.float32)
for arg, value in zip(session.get_outputs(), session.run(None, feed), strict=True):
    print(arg.name, value.shape, f"{value.max():.3f}")

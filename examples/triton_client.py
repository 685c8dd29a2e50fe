"""Asks `tempra serve` with NVIDIA's client. usage: triton_client.py HOST:PORT MODEL"""

import sys

import numpy as np
from tritonclient import http, utils

address, model = sys.argv[1:]
client = http.InferenceServerClient(address)
metadata = client.get_model_metadata(model)
inputs = []
for wanted in metadata["inputs"]:
    shape = [4 if size < 0 else size for size in wanted["shape"]]
    inputs.append(http.InferInput(wanted["name"], shape, wanted["datatype"]))
    inputs[-1].set_data_from_numpy(np.ones(shape, utils.triton_to_np_dtype(wanted["datatype"])))
result = client.infer(model, inputs)
for output in metadata["outputs"]:
    print(output["name"], result.as_numpy(output["name"]).shape)

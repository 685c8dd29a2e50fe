"""Ray Data and Ray Serve on a running cluster. usage: ray_jobs.py MODEL.onnx, with x[batch, 24]"""

import sys

import numpy as np
import ray
from ray import serve

import tempra.ray

ray.init("auto")
model = tempra.ray.SharedModel(sys.argv[1], shapes={"x": "1x24:32x24:32x24"})

rows = ray.data.from_items([{"id": i, "x": np.full(24, i, np.float32)} for i in range(100)])
print(tempra.ray.map_batches(rows, model, batch_size=32).count(), "rows")

handle = serve.run(tempra.ray.deployment(model, num_replicas=2), route_prefix=None)
print(list(handle.run.remote({"x": np.ones((1, 24), np.float32)}).result()))
print(len(model.builds()), "build")

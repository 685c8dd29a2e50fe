"""GPU peers that are timed where they are installed. This code has not been run: the reference
machine has neither TensorRT nor ONNX Runtime's CUDA provider.

Each function takes the ONNX file, PyTorch tensors, a stream and the precision, and returns what
launches a run.
"""

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

Launch = Callable[[], object]


def _tensorrt(
    path: Path, inputs: dict[str, Any], output: Any, stream: Any, precision: str
) -> Launch:
    import tensorrt
    import torch

    logger = tensorrt.Logger(tensorrt.Logger.ERROR)
    builder = tensorrt.Builder(logger)
    network = builder.create_network(0)
    parser = tensorrt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(path)):
        raise RuntimeError(str(parser.get_error(0)))
    config = builder.create_builder_config()
    if precision != "tf32":
        config.clear_flag(tensorrt.BuilderFlag.TF32)
    if precision == "fp16":
        config.set_flag(tensorrt.BuilderFlag.FP16)
    runtime = tensorrt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(builder.build_serialized_network(network, config))
    context = engine.create_execution_context()
    for name, tensor in {**inputs, "output": output}.items():
        context.set_tensor_address(name, tensor.data_ptr())
    context.execute_async_v3(stream.cuda_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        context.execute_async_v3(stream.cuda_stream)
    return lambda: (graph.replay(), context, engine, runtime)  # The graph needs them alive.


def _onnxruntime(
    path: Path, inputs: dict[str, Any], output: Any, stream: Any, precision: str
) -> Launch:
    import onnx
    import onnxruntime
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnxruntime.disable_telemetry_events()
    model = onnx.load(path)
    if precision == "fp16":
        model = convert_float_to_float16(model, keep_io_types=True)
    provider = {
        "user_compute_stream": stream.cuda_stream,
        "enable_cuda_graph": 1,
        "use_tf32": int(precision == "tf32"),
    }
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=[("CUDAExecutionProvider", provider)]
    )
    binding = session.io_binding()
    for name, tensor in {**inputs, "output": output}.items():
        bind = binding.bind_input if name in inputs else binding.bind_output
        dtype = tensor.new_empty(0).cpu().numpy().dtype
        bind(name, "cuda", tensor.device.index, dtype, tuple(tensor.shape), tensor.data_ptr())
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return lambda: session.run_with_iobinding(binding, options)


def installed() -> dict[str, Callable[..., Launch]]:
    peers: dict[str, Callable[..., Launch]] = {}
    if importlib.util.find_spec("tensorrt"):
        peers["tensorrt"] = _tensorrt
    if importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            peers["onnxruntime"] = _onnxruntime
    return peers

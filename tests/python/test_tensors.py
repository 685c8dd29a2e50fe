"""NumPy arrays and DLPack tensors, in and out."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import small_models
from oracle import Oracle
from small_models import random

import tempra

DTYPES = [np.dtype(code) for code in "efdbhilBHIL?"]


class Foreign:
    """A tensor that speaks DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldForeign(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.fixture(scope="module")
def copier(device):
    return tempra.build(small_models.identity(np.float32, ["rows", "columns"]), device=device)


@pytest.mark.parametrize("dtype", [*DTYPES, np.dtype(ml_dtypes.bfloat16)], ids=str)
def test_every_dtype_comes_back(dtype, device):
    x = np.arange(6).reshape(2, 3).astype(dtype)
    y = tempra.build(small_models.identity(dtype, [2, 3]), device=device).run({"x": x})["y"]
    assert type(y) is np.ndarray and y.flags.writeable and not np.shares_memory(x, y)
    np.testing.assert_array_equal(y, x, strict=True)


def test_scalars_keep_their_rank(device):
    engine = tempra.build(small_models.identity(np.float32, []), device=device)
    for x in (np.float32(2.5), np.array(2.5, np.float32), np.array(2.5, ">f4")):
        np.testing.assert_array_equal(engine.run({"x": x})["y"], np.float32(2.5), strict=True)


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "big-endian": lambda x: x.astype(">f4"),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "dlpack": Foreign,
    "old-dlpack": OldForeign,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_values(layout, copier):
    x = random(3, 5)
    np.testing.assert_array_equal(copier.run({"x": LAYOUTS[layout](x)})["y"], x, strict=True)


def test_a_strided_dlpack_tensor_is_refused(copier):
    with pytest.raises(tempra.InvalidArgumentError, match=r"'x'.*contiguous"):
        copier.run({"x": Foreign(random(3, 5).T)})


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_enqueue_writes_into_the_callers_tensors(wrap, copier):
    context, x, y = copier.context(), random(3, 5), np.zeros((3, 5), np.float32)
    for _ in range(3):
        x += 1
        event = context.enqueue({"x": wrap(x)}, {"y": wrap(y)})
        event.wait()
        event.wait()
        np.testing.assert_array_equal(y, x)


@pytest.mark.parametrize("layout", ["fortran", "strided", "big-endian", "read-only", "unaligned"])
def test_enqueue_refuses_an_output_that_it_would_have_to_copy(layout, copier):
    with pytest.raises(tempra.InvalidArgumentError, match="output 'y'"):
        copier.context().enqueue({"x": random(3, 5)}, {"y": LAYOUTS[layout](random(3, 5))})


@pytest.mark.parametrize("outputs", [{}, {"y": random(3, 4)}, {"y": np.zeros((3, 5))}])
def test_enqueue_checks_its_outputs(outputs, copier):
    with pytest.raises(tempra.InvalidArgumentError, match="y"):
        copier.context().enqueue({"x": random(3, 5)}, outputs).wait()


def test_bound_tensors_live_until_a_wait_and_no_longer(copier):
    context, x, y = copier.context(), random(3, 5), np.zeros((3, 5), np.float32)
    watched = weakref.ref(x)
    context.enqueue({"x": x}, {"y": y})
    del x
    gc.collect()
    assert watched() is not None
    context.enqueue({"x": random(3, 5, seed=1)}, {"y": y.copy()}).wait()
    assert watched() is None
    np.testing.assert_array_equal(y, random(3, 5))


def test_a_caller_that_never_waits_holds_bounded_memory(copier):
    context, watched = copier.context(), []
    for _ in range(100):
        x = random(3, 5)
        watched.append(weakref.ref(x))
        context.enqueue({"x": x}, {"y": np.empty_like(x)})
    assert sum(reference() is not None for reference in watched) <= 32


def test_pytorch_tensors(mlp_engine, mlp_file, device):
    if device == "opencl":
        pytest.skip("PyTorch has no OpenCL tensors")
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(random(4, 24)).to(device)
    outputs = {name: torch.from_dlpack(y) for name, y in mlp_engine.run({"x": x}).items()}
    assert outputs["scores"].device == x.device
    Oracle(mlp_file).check({"x": random(4, 24)}, {k: y.cpu().numpy() for k, y in outputs.items()})

    mlp_engine.context().enqueue({"x": x * 2}, outputs).wait()
    inputs = {"x": random(4, 24) * 2}
    Oracle(mlp_file).check(inputs, {name: y.cpu().numpy() for name, y in outputs.items()})


def test_device_outputs_feed_another_run(cuda):
    torch = pytest.importorskip("torch")
    engine = tempra.build(small_models.identity(np.float32, [3, 5]), device=cuda)
    y = engine.run({"x": torch.from_numpy(random(3, 5)).cuda()})["y"]
    assert (y.shape, y.dtype, y.device) == ((3, 5), np.float32, engine.device)
    np.testing.assert_array_equal(engine.run({"x": y})["y"].numpy(), random(3, 5))


@pytest.mark.parametrize("stream", ["own", "default", "same", "other"])
def test_a_run_waits_for_the_work_that_makes_its_inputs(stream, cuda):
    torch = pytest.importorskip("torch")
    engine = tempra.build(small_models.identity(np.float32, [3, 5]), device=cuda)
    producer, other = torch.cuda.Stream(), torch.cuda.Stream()
    handles = {"own": None, "default": 0, "same": producer.cuda_stream, "other": other.cuda_stream}
    context = engine.context(stream=handles[stream])
    with torch.cuda.stream(producer):
        x, y = torch.zeros(3, 5, device=cuda), torch.zeros(3, 5, device=cuda)
        for value in (1.0, 2.0, 3.0):
            torch.cuda._sleep(20_000_000)
            x.fill_(value)
            context.enqueue({"x": x}, {"y": y}).wait()
            assert y.eq(value).all()

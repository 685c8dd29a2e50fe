"""`torch.compile(backend="tempra")` and `tempra.compile`, against eager PyTorch."""

import io
import runpy
import warnings
from pathlib import Path

import pytest

import tempra

pytestmark = pytest.mark.full


@pytest.fixture(autouse=True)
def torch():
    """Imported late, so that a run without --full needs no PyTorch. A fallback is an error."""
    import torch

    import tempra.torch

    torch.manual_seed(0)
    torch.compiler.reset()
    torch.backends.cudnn.allow_tf32 = False
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("error", tempra.torch.FallbackWarning)
        yield torch


@pytest.fixture
def builds():
    lines = []
    tempra.set_log_callback(lambda _, line: line.startswith("building") and lines.append(line))
    yield lines
    tempra.set_log_callback(None)


def same(found, expected, tolerance=1e-4):
    import torch

    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def convnet(device):
    from torch import nn

    layers = (
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        nn.Conv2d(8, 4, 1),
    )
    return nn.Sequential(*layers).eval().to(device)


def module_of(function):
    import torch

    return type("Wrapped", (torch.nn.Module,), {"forward": staticmethod(function)})()


def test_the_example(torch, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "torch_compile.py"))
    differences = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()]
    assert len(differences) == 2 and max(differences) < 1e-4


@pytest.mark.parametrize("name", ["resnet50", "bert"])
def test_suite_models_run_whole(name, target, torch, builds):
    from bench import models

    model = models.make_model(name).to(target)
    inputs = [it.to(target) for it in models.make_inputs(name, 2).values()]
    compiled = torch.compile(model, backend="tempra", options={"effort": 0})
    expected = model(*inputs)
    for _ in range(3):
        assert (compiled(*inputs) - expected).norm() <= 1e-4 * expected.norm()
    assert len(builds) == 1


def test_sizes_that_change_share_an_engine(target, torch, builds):
    model = convnet(target)
    compiled = torch.compile(model, backend="tempra", options={"effort": 0})
    for batch, count in [(2, 1), (5, 2), (3, 2), (8, 2), (5, 2), (9, 3)]:
        x = torch.randn(batch, 3, 8, 8, device=target)
        same(compiled(x), model(x))
        assert len(builds) == count


def test_weights_that_change_are_seen(target, torch, builds):
    first, second = (torch.nn.Linear(4, 4).to(target) for _ in range(2))
    function = torch.compile(lambda model, x: model(x).tanh(), backend="tempra")
    x = torch.randn(2, 4, device=target)
    for model in (first, second, first):
        same(function(model, x), model(x).tanh())
    assert len(builds) == 2
    first.load_state_dict(second.state_dict())
    same(function(first, x), second(x).tanh())
    first.weight.data = torch.randn(4, 4, device=target)
    same(function(first, x), first(x).tanh())
    with pytest.warns(tempra.torch.FallbackWarning, match="keep changing"):
        for _ in range(3):
            first.bias += 1
            same(function(first, x), first(x).tanh())
    assert len(builds) == 5


def test_quiet_writers_of_weights_are_seen(target, torch):
    model, x = convnet(target), torch.randn(4, 3, 5, 5, device=target)
    compiled = torch.compile(model, backend="tempra", options={"effort": 0})
    compiled(x)
    model.train()(x + 3)
    same(compiled.eval()(x), model(x))
    with torch.enable_grad():
        model(x).sum().backward()
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()
    same(compiled(x), model(x))


def test_a_number_that_keeps_changing_ends_its_builds(torch, builds):
    function = torch.compile(lambda x, n: x + n, backend="tempra", dynamic=True)
    with pytest.warns(tempra.torch.FallbackWarning, match="would need another engine"):
        assert [function(torch.ones(1), n).item() for n in range(2, 13)] == list(range(3, 14))
    assert len(builds) == 8


def test_what_onnx_would_get_wrong_stays_in_pytorch(torch, monkeypatch):
    functional = torch.nn.functional

    def function(x):
        mean = torch.zeros(1).scatter_reduce(0, (x < 0).long(), x, "mean", include_self=False)
        pooled = functional.avg_pool2d(x.view(1, 1, 2, 2), 2, divisor_override=1)
        return (
            mean,
            pooled,
            functional.logsigmoid(-100 * x),
            (x * 1e-8).log1p() * 1e8,
            x.double() * 0.1,
        )

    x = torch.arange(1.0, 5.0)
    with pytest.warns(tempra.torch.FallbackWarning, match="not write it exactly"):
        module = tempra.compile(module_of(function), x, effort=0)
    torch.testing.assert_close(module(x), function(x), rtol=1e-6, atol=0)
    assert module(x)[4].equal(function(x)[4])

    monkeypatch.setattr(tempra.torch._partition, "_is_mistranslated", lambda node: False)
    with pytest.warns(tempra.torch.FallbackWarning, match="avg_pool2d.default: as ONNX, it gives"):
        module = tempra.compile(module_of(lambda x: function(x)[1] + 1), x, effort=0)
    assert module(x) == 11


def test_a_module_owns_its_state(torch):
    class Summer(torch.nn.Linear):
        def forward(self, x):
            self.total += x.sum()
            return super().forward(x) + torch.special.i0(self.bias) + self.total

    model, x = Summer(2, 2), torch.ones(2)
    model.register_buffer("total", torch.zeros(()))
    with pytest.warns(tempra.torch.FallbackWarning):
        module = tempra.compile(model, x)
    expected = [model(x), model(x)]
    model.reset_parameters()
    same([module(x), module(x)], expected)
    assert model.total == 4
    with pytest.raises(tempra.UnsupportedError, match="keeps its device and types"):
        module.half()


def test_code_that_depends_on_sizes(torch):
    x, ranged = torch.randn(4, 3), "1x3:4x3:8x3"
    with pytest.raises(tempra.InvalidArgumentError, match="start its range at 2"):
        tempra.compile(
            module_of(lambda x: x - x.mean(0) if x.shape[0] > 1 else x * 1), x, shapes={"x": ranged}
        )
    module = tempra.compile(
        module_of(lambda a, b: a + b), (x, x), shapes={"a": ranged, "b": ranged}
    )
    with pytest.raises(tempra.InvalidArgumentError, match=r"traced where .*a.shape\[0\]"):
        module(x, x[:1])
    with pytest.warns(tempra.torch.FallbackWarning, match="graphs of its own"):
        module = tempra.compile(
            module_of(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [x])), x
        )
    same((module(x.abs()), module(-x.abs())), (x.abs().sin(), x.cos()))
    with pytest.raises(tempra.UnsupportedError, match="cannot be saved"):
        torch.save(module, io.BytesIO())


def test_changes_in_place_and_views_keep_their_meaning(target, torch):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3, device=target))

        def forward(self, x):
            x.mul_(2)
            self.total += x.sum(0)
            return self.total.cos()

    def views(x):
        y = x.sin()
        return x[0], y, y.t()

    eager, compiled = Counter(), torch.compile(Counter(), backend="tempra")
    a = torch.randn(2, 3, device=target)
    b = a.clone()
    for _ in range(3):
        same((compiled(a), a, compiled.total), (eager(b), b, eager.total))
    row, y, turned = torch.compile(views, backend="tempra")(a)
    assert (row.data_ptr(), turned.data_ptr()) == (a.data_ptr(), y.data_ptr())
    same(turned, a.sin().t())


def test_what_tempra_lacks_stays_in_pytorch(target, torch):
    def function(x):
        y = torch.special.i0(x.relu() + 1) * 2
        noisy = y + torch.rand_like(y)
        return noisy[noisy > 3].sqrt().sum() + y.reshape(x.shape[0] * 2, -1).sum(1)

    x = torch.randn(4, 6, device=target)
    with pytest.warns(tempra.torch.FallbackWarning, match="special_i0|aten.i0"):
        module = tempra.compile(module_of(function), x, shapes={"x": "2x6:4x6:9x6"})
    assert len(module.fallbacks) == 2 and "generator" in module.fallbacks["aten.rand_like.default"]
    assert len(module.engines) >= 2
    torch.save(module, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for rows in (4, 7, 7):
        x, found = torch.randn(rows, 6, device=target), []
        for each in (function, module, loaded):
            torch.manual_seed(rows)
            found.append(each(x))
        same(found[1:], found[:1] * 2)


def test_gradients_are_right_or_the_graph_stays(target, torch):
    model, x = convnet(target), torch.randn(2, 3, 8, 8, device=target, requires_grad=True)
    compiled = torch.compile(model, backend="tempra")
    with torch.enable_grad():
        sources = [x, *model.parameters()]
        firsts = [
            torch.autograd.grad(it(x).square().sum(), sources, create_graph=True)
            for it in (compiled, model)
        ]
        same(*firsts)
        same(*(torch.autograd.grad(first[0].square().sum(), sources[:2]) for first in firsts))
        with pytest.warns(tempra.torch.FallbackWarning, match="needs gradients"):
            assert compiled.train()(x).requires_grad


def test_layouts_and_types_are_kept(target, torch):
    model = convnet(target).to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 8, 8, device=target).contiguous(memory_format=torch.channels_last)
    compiled = torch.compile(model, backend="tempra")
    with torch.inference_mode():
        same(compiled(x), model(x))
        assert compiled(x).stride() == model(x).stride()
    with torch.autocast(target, torch.bfloat16):
        same(compiled(x), model(x), 3e-2)


def test_a_module_takes_what_its_example_did(torch):
    def function(x, extra, *, scale):
        return {"sum": (x + extra["y"]) * scale, "parts": [x.argmax(1), None]}

    x, y = torch.randn(3, 4), torch.randn(3, 4)
    ranges = dict.fromkeys(["x", "extra['y']"], ((1, 4), (1, 4), (5, 4)))
    module = tempra.compile(
        module_of(function), {"x": x, "extra": {"y": x}, "scale": 2}, shapes=ranges
    )
    for n in (1, 3):
        same(module(x[:n], {"y": y[:n]}, scale=2), function(x[:n], {"y": y[:n]}, scale=2))
    for call, cause in [
        (lambda: module(x, {"y": y}, scale=3), "scale: expected the example's 2"),
        (lambda: module(x, {"y": y}), "the example's arguments"),
        (lambda: module(x, {"z": y}, scale=2), "the example's structure"),
        (lambda: module(x.double(), {"y": y}, scale=2), r"expected torch.float32\[1..5, 4\]"),
        (
            lambda: tempra.compile(module_of(lambda x: x.view(12)), x, shapes={"x": "1x4:3x4:5x4"}),
            "holds only",
        ),
        (lambda: tempra.compile(convnet("cpu"), x, device="cpu"), "found 'device'"),
    ]:
        with pytest.raises(tempra.InvalidArgumentError, match=cause):
            call()
    with pytest.raises(tempra.UnsupportedError, match="PyTorch cannot trace it"):
        tempra.compile(module_of(lambda x: x if x.sum() > 0 else -x), x)


def test_calibration(target, torch):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU()).to(target)
    x = torch.randn(32, 64, device=target)
    module = tempra.compile(
        model, x, precision="int8", layer_precisions={"*": "int8"}, calibration=[x, -x]
    )
    assert "int8" in {layer["precision"] for layer in module.engines[0].inspect()["layers"]}
    assert 0 < (module(x) - model(x)).norm() < 3e-2 * model(x).norm()


def test_it_runs_on_the_current_stream(cuda, torch):
    model, x = torch.nn.Embedding(10, 64).cuda(), torch.arange(8, device="cuda")
    module = tempra.compile(torch.nn.Sequential(model, torch.nn.Tanh()), x)
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            for shift in range(6):
                ids = torch.zeros_like(x)
                torch.cuda._sleep(20_000_000)
                ids += (x + shift) % 10
                same(module(ids), model(ids).tanh())
    module(x + 10)
    with pytest.raises(tempra.InvalidArgumentError, match="index"):
        tempra.torch.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        y = module(x)
    x.copy_(x.flip(0))
    graph.replay()
    same(y, model(x).tanh())

"""`tempra trtexec`."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import small_models
from oracle import Oracle, relative_error
from small_models import random

import tempra

BRIEF = "--warmUp=0 --duration=0"
BUILD = "trtexec --onnx=mlp.onnx --saveEngine=m.plan --skipInference"


def test_the_example(mlp_file, tmp_path):
    programs = tempra._core.library_path().resolve().parents[1] / "bin"
    script = Path(__file__).parents[2] / "examples" / "trtexec.sh"
    path = {**os.environ, "PATH": f"{programs}:{os.environ['PATH']}"}
    printed = subprocess.check_output(["sh", script, mlp_file], cwd=tmp_path, env=path, text=True)
    assert re.search(r"&&&& PASSED .*\n\[I\] Throughput: [\d.e+]+ qps\n$", printed)
    report = tempra.inspect(tmp_path / "model.plan")
    assert report["profiles"] == [{"x": {"min": [1, 24], "opt": [8, 24], "max": [32, 24]}}]
    assert report["plans"][0]["constraints"]["workspace"] == 2**30
    assert report["precision"]["base"] == "fp16"


@pytest.mark.parametrize("more", ["", "--useCudaGraph --noDataTransfers --useSpinWait"])
def test_inputs_outputs_and_reports(more, target, fresh, tmp_path):
    x = random(5, 24)
    x.tofile(tmp_path / "x.bin")
    device = "--device=0" if target == "cuda" else ""
    printed = fresh(
        f"trtexec --onnx=mlp.onnx --noTF32 --shapes=x:5x24 --loadInputs='x':x.bin --dumpOutput "
        "--streams=3 --iterations=4 --dumpProfile --exportProfile=p.json --dumpLayerInfo "
        f"{BRIEF} {device} {more}",
        TEMPRA_DEVICE="cpu",
    ).stdout
    assert f"on {target}" in printed and "has 12 queries" in printed
    assert re.search(r"Latency: min = .* median = .* percentile\(99%\) = [\d.e-]+ ms", printed)
    assert ("GPU Compute Time: min" in printed) == (target == "cuda")
    values = re.search(r"scores: \(5x10\)\n\[I\] (.*)", printed)[1].split()
    expected = Oracle(tmp_path / "mlp.onnx").session.run(None, {"x": x})[0]
    assert relative_error(np.float32(values), expected.ravel()) < 1e-5
    count, *layers = json.loads((tmp_path / "p.json").read_text())
    assert count == {"count": 4}
    assert sum(layer["percentage"] for layer in layers) == pytest.approx(100)
    assert all(printed.count(layer["name"]) >= 2 for layer in layers)


@pytest.mark.parametrize(
    ("flags", "precision"),
    [
        ("", "tf32"),
        ("--noTF32", None),
        ("--bf16", "bf16"),
        ("--fp16 --int8", "int8"),
        ("--fp8", "fp8"),
        ("--best", "auto"),
    ],
)
def test_precisions(flags, precision, target, fresh, tmp_path):
    log = fresh(f"{BUILD} {flags} --optShapes=*:4x24", TEMPRA_DEVICE=target).stderr
    report = tempra.inspect(tmp_path / "m.plan")
    assert (report["precision"]["requested"], report["inputs"][0]["shape"]) == (precision, [4, 24])
    assert ("calibrating on random values" in log) == (precision in ("int8", "fp8", "auto"))


def test_a_model_in_fp16_stays_so(fresh, tmp_path):
    model = small_models.identity(np.float16, [2], name="a:0,b")
    model.graph.node[0].op_type = "Neg"
    onnx.save(model, tmp_path / "half.onnx")
    np.float16([1.5, -np.inf]).tofile(tmp_path / "x.bin")
    flags = f"--onnx=half.onnx --loadInputs='a:0,b':x.bin --dumpOutput --saveEngine=m.plan {BRIEF}"
    assert "[I] -1.5 inf\n" in fresh(f"trtexec {flags}").stdout
    assert tempra.inspect(tmp_path / "m.plan")["precision"]["requested"] is None


def test_the_builders_flags(fresh, tmp_path):
    flags = "--tacticSources=-cudnn,-CUBLAS_LT,+CUBLAS_LT,-JIT_CONVOLUTIONS"
    fresh(f"{BUILD} {flags} --memPoolSize=workspace:0.5G --timingCacheFile=t.cache")
    constraints = tempra.inspect(tmp_path / "m.plan")["plans"][0]["constraints"]
    assert (constraints["tactic_sources"], constraints["workspace"]) == ("-cudnn", 2**29)
    assert json.loads((tmp_path / "t.cache").read_text())
    fresh(f"{BUILD} --builderOptimizationLevel=0", TEMPRA_DEVICE="cpu")
    layers = tempra.inspect(tmp_path / "m.plan")["layers"]
    assert {it["time_us"] for layer in layers for it in layer["candidates"]} == {None}
    assert "chosen" in fresh(f"{BUILD} --verbose").stdout


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--onnx=mlp.onnx --sparsity=enable --useDLACore=0", 2, "--sparsity, --useDLACore"),
        ("--onnx mlp.onnx", 2, "expected --onnx=FILE"),
        ("--onnx=mlp.onnx --fp16=1", 2, "--fp16: expected no value"),
        ("--fp16", 2, "either --onnx"),
        ("--onnx=mlp.onnx --shapes=x:1x24 --shapes=x:2x24", 2, "--shapes: it is given twice"),
        ("--onnx=mlp.onnx --minShapes=x:1x24", 2, "must name the same inputs"),
        ("--onnx=mlp.onnx --shapes=x:1xa", 2, "--shapes: expected a shape"),
        ("--onnx=mlp.onnx --shapes=z*:1x24", 2, "'z*' is none of 'x'"),
        ("--onnx=mlp.onnx --memPoolSize=dlaSRAM:1", 2, "'dlaSRAM'"),
        ("--onnx=mlp.onnx --tacticSources=CUDNN", 2, "+ or -"),
        ("--onnx=mlp.onnx --builderOptimizationLevel=6", 2, "from 0 to 5"),
        ("--onnx=mlp.onnx --saveEngine=mlp.onnx", 2, "the model itself"),
        ("--onnx=mlp.onnx --device=99", 1, "cuda"),
        ("--onnx=mlp.onnx --loadInputs=x:trt.plan", 1, "has 8 bytes, and input 'x' takes 96"),
        ("--loadEngine=trt.plan", 1, "it is a TensorRT plan"),
        ("--onnx=trt.plan", 1, "it is a TensorRT plan"),
    ],
)
def test_refusals(flags, status, cause, fresh, tmp_path):
    (tmp_path / "trt.plan").write_bytes(b"ftrt\0\0\0\0")
    result = fresh(f"trtexec {flags}", status=status)
    assert cause in result.stderr and "&&&& FAILED" in result.stdout

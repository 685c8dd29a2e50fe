"""The tempra command."""

import io
import json
import os
import pty
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
import small_models
from oracle import Oracle
from small_models import random
from text_models import parse

import tempra

COMMAND = [sys.executable, "-m", "tempra"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """An empty working folder but for mlp.onnx and x.npy."""
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(":") if path]
    monkeypatch.setenv("PYTHONPATH", ":".join(paths))
    monkeypatch.chdir(tmp_path)
    onnx.save(small_models.mlp(), "mlp.onnx")
    np.save("x.npy", random(3, 24))


def cli(line, *more, status=0):
    result = subprocess.run([*COMMAND, *line.split(), *more], capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


@pytest.mark.parametrize("command", ["build mlp.onnx", "run mlp.onnx --input x=x.npy"])
def test_an_output_follows_a_link_and_spares_a_pipe(command, tmp_path):
    (tmp_path / "target").touch()
    (tmp_path / "link").symlink_to("target")
    cli(f"{command} --device cpu -o link")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "target").stat().st_size > 0
    os.mkfifo("pipe")
    assert "not a regular file" in cli(f"{command} -o pipe", status=1).stderr
    assert (tmp_path / "pipe").is_fifo()


def test_build_then_run_inspect_and_bench(device):
    # An engine is known by its content, whatever its name.
    built = cli(f"build mlp.onnx -o engine.onnx --device {device} --shape x=1x24:3x24:8x24")
    assert device in built.stdout
    assert "\r" not in built.stderr

    cli(f"run engine.onnx --device {device} --input x=x.npy --output out.npz")
    Oracle("mlp.onnx").check({"x": random(3, 24)}, np.load("out.npz"))

    report = json.loads(cli("inspect engine.onnx --json").stdout)
    assert {"format_version", "device", "inputs", "outputs", "memory", "layers"} <= set(report)
    assert report["device"].startswith(device)
    assert report["memory"]["weights"] >= 4 * (24 * 40 + 40 * 10)
    text = cli("inspect engine.onnx").stdout
    assert "x: float32[batch" in text
    for layer in report["layers"]:
        assert {"name", "nodes", "device", "precision", "tactic", "candidates"} <= set(layer)
        assert layer["tactic"] in [candidate["tactic"] for candidate in layer["candidates"]]
        assert set(layer["candidates"][0]) >= {"tactic", "time_us", "workspace", "rejected"}
        assert layer["tactic"] in text

    bench = json.loads(cli("bench engine.onnx --runs 12 --profile --json").stdout)
    assert (bench["runs"], bench["inputs"]) == (12, {"x": [3, 24]})
    latencies = [bench["latency_ms"][name] for name in ("min", "p50", "p90", "p99", "max")]
    assert latencies == sorted(latencies)
    assert [x["name"] for x in bench["layers"]] == [x["name"] for x in report["layers"]]

    assert "engine" in cli("bench engine.onnx --precision fp16", status=2).stderr
    assert "ONNX" in cli("check engine.onnx", status=2).stderr


def test_commands_take_an_onnx_file(device):
    cli(f"run --input x=x.npy mlp.onnx -o out.npz --device {device} --precision fp16 --threads 1")
    Oracle("mlp.onnx").check({"x": random(3, 24)}, np.load("out.npz"), tolerance=5e-3)
    assert "x: 3x24" in cli(f"bench mlp.onnx --device {device} --input x=x.npy --runs 2").stdout
    assert json.loads(cli(f"inspect mlp.onnx --device {device} --json").stdout)["layers"]
    rows = cli(f"check mlp.onnx --device {device}").stdout.splitlines()[-2:]
    errors = {row.split()[0]: float(row.split()[1]) for row in rows}
    assert set(errors) == {"scores", "hidden"} and max(errors.values()) <= 1e-4


def test_check_fails_where_the_precision_overflows(device):
    np.save("huge.npy", random(3, 24) * 1e6)
    result = cli(f"check mlp.onnx --device {device} --precision fp16 -i x=huge.npy", status=1)
    assert "NO" in result.stdout and "first layer that drifts" in result.stdout


def test_the_timing_cache_is_written():
    cli("build mlp.onnx -o m.tempra --device cpu --timing-cache times.json")
    with open("times.json") as file:
        assert json.load(file)


def test_devices_and_config(monkeypatch):
    listed = json.loads(cli("devices --json").stdout)
    assert [(x["id"], set(x)) for x in listed] == [(x["id"], set(x)) for x in tempra.devices()]
    text = cli("devices").stdout
    assert "cpu: ready" in text and "libtempra-runtime" not in text
    monkeypatch.setenv("TEMPRA_LOG_LEVEL", "error")
    setting = json.loads(cli("config --json").stdout)["log_level"]
    assert (setting["value"], setting["source"]) == ("error", "environment")
    assert cli("--version").stdout == f"tempra {tempra.__version__}\n"


def test_names_and_paths_may_hold_any_punctuation():
    name = "a=b:0 <ü>"
    onnx.save(small_models.identity(np.float32, ["n", 24], name), "odd.onnx")
    os.rename("x.npy", "lr=0.1.npy")
    cli("run odd.onnx -o out.npz", "--shape", f"{name}=1x24:2x24:3x24", "-i", f"{name}=lr=0.1.npy")
    np.testing.assert_array_equal(np.load("out.npz")["y"], random(3, 24))


ARRAYS = {
    "fortran": np.asfortranarray(random(2, 3, 4)),
    "big-endian": np.asfortranarray(random(2, 3)).astype(">f8"),
    "scalar": np.array(7),
    "empty": np.zeros((0, 3), np.float16),
    "bool": np.array([True, False]),
    "bfloat16": random(5).astype(ml_dtypes.bfloat16),
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_npy_in_and_npz_out(kind):
    array = ARRAYS[kind]
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    onnx.save(small_models.identity(dtype, [f"d{i}" for i in range(array.ndim)]), "copy.onnx")
    np.save("in.npy", array)
    cli("run copy.onnx --device cpu -i x=in.npy -o out.npz")
    found = np.load("out.npz")["y"]
    found = found.view(dtype) if kind == "bfloat16" else found
    np.testing.assert_array_equal(found, array.astype(dtype), strict=True)


def saved(array, save=np.save):
    file = io.BytesIO()
    save(file, array)
    return file.getvalue()


BAD_FILES = {
    "not a .npy": b"1,2,3\n",
    "cut short": saved(random(3, 24))[:-1],
    ".npz": saved(random(3, 24), np.savez),
    "found string": saved(np.array(["a"])),
    "width of strings": saved(np.array(["a"])).replace(b"<U1", b"<U)"),
    "strings is malformed": saved(np.array(["a"])).replace(b"<U1", b"<U0"),
    "'<M8[s]'": saved(np.zeros(2, "M8[s]")),
    "structured": saved(np.zeros(2, "f4,i4")),
    "malformed": saved(random(3, 24)).replace(b"(3, 24)", b"(3, -4)"),
    "too large": saved(random(3, 24)).replace(b"24), }" + b" " * 17, b"2" * 19 + b"), }"),
    "float32": saved(np.zeros((3, 24))),
}


@pytest.mark.parametrize("word", BAD_FILES)
def test_a_bad_input_file_fails_and_keeps_the_old_output(word, tmp_path):
    (tmp_path / "x.npy").write_bytes(BAD_FILES[word])
    (tmp_path / "out.npz").write_text("precious")
    assert word in cli("run mlp.onnx --device cpu -i x=x.npy -o out.npz", status=1).stderr
    assert (tmp_path / "out.npz").read_text() == "precious"


@pytest.mark.parametrize(
    ("line", "status", "word"),
    [
        ("", 2, "build"),
        ("frobnicate", 2, "frobnicate"),
        ("build mlp.onnx", 2, "--output"),
        ("build mlp.onnx -o ./mlp.onnx", 2, "the model itself"),
        ("build mlp.onnx -o m --precision fp17", 2, "fp17"),
        ("build mlp.onnx -o m --threads 0", 2, "--threads"),
        ("build mlp.onnx -o m --memory-limit lots", 2, "lots"),
        ("build mlp.onnx -o m --shape x=1x24:2x24", 2, "MIN:OPT:MAX"),
        ("build mlp.onnx -o m --shape x=1,24", 2, "MIN:OPT:MAX"),
        ("build mlp.onnx -o m --effort 4", 2, "--effort"),
        ("build mlp.onnx -o m --time-limit 0", 2, "seconds above zero"),
        ("build mlp.onnx -o m --workspace lots", 2, "--workspace"),
        ("build mlp.onnx -o m --require-cache", 2, "--timing-cache"),
        ("build mlp.onnx -o m --timing-cache m", 2, "timing cache itself"),
        ("build mlp.onnx -o ./m --timing-cache m", 2, "timing cache itself"),
        ("run mlp.onnx -o ./x.npy --input x=x.npy", 2, "an input itself"),
        ("build mlp.onnx -o m --tactics absent.json", 1, "absent.json"),
        ("build mlp.onnx -o m --tactic-sources -cudn", 1, "no tactic source 'cudn'"),
        ("build mlp.onnx -o m --refit mlp.onnx", 2, "engine file"),
        ("run mlp.onnx -o m --input x.npy", 2, "NAME=FILE"),
        ("build mlp.onnx -o m --device cuda:99", 1, "cuda"),
        ("build mlp.onnx -o nowhere/m", 1, "nowhere"),
        ("build mlp.onnx -o m --timing-cache mlp.onnx", 1, "not a timing cache"),
        ("build missing.onnx -o m", 1, "missing.onnx"),
        ("run mlp.onnx -o m --input x=missing.npy", 1, "missing.npy"),
        ("run mlp.onnx -o m --input pixels=x.npy", 1, "pixels"),
    ],
)
def test_failures_name_their_cause_and_write_nothing(line, status, word):
    result = cli(line, status=status)
    assert word in result.stderr and result.stdout == ""
    assert sorted(os.listdir()) == ["mlp.onnx", "x.npy"]


@pytest.mark.parametrize("flag", ["--timing-cache", "--device", "--memory-limit", "--tactics"])
def test_an_empty_value_is_not_taken_for_none(flag):
    assert f"{flag}: expected a value" in cli("build mlp.onnx -o m", flag, "", status=2).stderr


def test_a_terminal_shows_progress_and_ctrl_c_cancels():
    widths = range(200, 300)
    nodes = [small_models.node("MatMul", [f"v{n}", f"w{n}"], [f"u{n}"]) for n in widths]
    nodes += [small_models.node("Tanh", [f"u{n}"], [f"v{n + 1}"]) for n in widths]
    nodes.sort(key=lambda node: node.input[0][1:])
    ends = [[small_models.value(f"v{n}", small_models.FLOAT, [256, n])] for n in (200, 300)]
    weights = {f"w{n}": random(n, n + 1) for n in widths}
    onnx.save(small_models.model(nodes, *ends, **weights), "mlp.onnx")

    terminal, stderr = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, "build", "mlp.onnx", "-o", "m.tempra", "--device", "cpu"],
        stderr=stderr,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(stderr)
        shown = b""
        while b"....]" not in shown:
            shown += os.read(terminal, 256)
        process.send_signal(signal.SIGINT)
        while b"cancel" not in shown:
            shown += os.read(terminal, 4096)
    os.close(terminal)
    assert process.returncode == 1
    assert sorted(os.listdir()) == ["mlp.onnx", "x.npy"]


def test_sequences_strings_and_fed_initializers():
    graph = """(seq(float[n]) s, string[2] t, float[1] w = {1}) => (seq(float[]) u, string[2] v) {
        u = SequenceInsert(s, w)
        v = StringConcat(t, t)
    }"""
    onnx.save(parse(graph), "m.onnx")
    for name, array in {"a": random(2), "b": random(3), "w": random(1), "t": ["é", ""]}.items():
        np.save(name, array)
    cli("build m.onnx -o m.tempra --device cpu --feed w")
    for more, last in [("", [1]), ("-i w=w.npy", random(1))]:
        cli(f"run m.tempra --item s=a.npy --item s=b.npy -i t=t.npy -o out.npz {more}")
        found = {name: array.tolist() for name, array in np.load("out.npz").items()}
        items = {"u/0": list(random(2)), "u/1": list(random(3)), "u/2": list(last)}
        assert found == items | {"v": ["éé", ""]}
    assert json.loads(cli("inspect m.tempra --json").stdout)["inputs"][0]["sequence"]
    assert "fixed" in cli("bench m.tempra --feed w", status=2).stderr
    assert "expected a sequence" in cli("run m.tempra -i s=a.npy -i t=t.npy -o o", status=1).stderr


def test_a_result_with_no_array_is_an_empty_archive():
    onnx.save(parse("(float[1] x) => (seq(float[]) s) { s = SequenceEmpty() }"), "m.onnx")
    np.save("x.npy", random(1))
    np.savez("out.npz", old=random(1))
    cli("run m.onnx --device cpu -i x=x.npy -o out.npz")
    assert list(np.load("out.npz")) == []


def test_narrow_types_are_read_from_void_alone():
    onnx.save(parse("(int4[2] x) => (float[2] y) { y = Cast<to = 1>(x) }", 21), "m.onnx")
    np.save("x.npy", np.array([-3, 7], ml_dtypes.int4))
    np.save("bytes.npy", np.uint8([1, 2]))
    cli("run m.onnx --device cpu -i x=x.npy -o out.npz")
    assert np.load("out.npz")["y"].tolist() == [-3, 7]
    cli("check m.onnx --device cpu -i x=x.npy")
    assert "found uint8" in cli("check m.onnx --device cpu -i x=bytes.npy", status=1).stderr
    assert "found a sequence" in cli("check m.onnx --device cpu --item x=x.npy", status=1).stderr

"""`tempra serve` under load, change and failure."""

import contextlib
import multiprocessing
import shutil
import socket
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import small_models
from oracle import Oracle, relative_error
from serving import eventually, serve, tensor
from small_models import random
from text_models import parse
from tritonclient import http, utils

import tempra

X = tensor("x", random(1, 24))
CPU = "--device", "cpu"


def ask_many(address, clients, count):
    """Each request has values and an id of its own. Gives the number that were answered rightly."""
    oracle = Oracle(small_models.mlp()).session

    def ask(number):
        right = 0
        with http.InferenceServerClient(address) as client:
            for seed in range(number * count, (number + 1) * count):
                x = random(1 + seed % 3, 24, seed=seed)
                given = http.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
                result = client.infer("mlp", [given], request_id=str(seed))
                error = relative_error(result.as_numpy("hidden"), oracle.run(None, {"x": x})[1])
                right += result.get_response()["id"] == str(seed) and error < 1e-5
        return right

    with ThreadPoolExecutor(len(clients)) as pool:
        return sum(pool.map(ask, clients))


def test_32_clients_get_their_own_answers(target, mlp_file, tmp_path):
    with (
        serve(tmp_path, mlp_file, "--device", target, "--batch-delay", "0.5") as server,
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool,
    ):
        halves = [range(16), range(16, 32)]
        assert sum(pool.map(ask_many, [server.address] * 2, halves, [313] * 2)) == 10_016
        assert server.metric("requests_total") == server.metric("run_requests_total") == [10_016]
        assert server.metric("request_seconds_bucket", le="+Inf") == [10_016]
        assert server.metric("runs_total")[0] < 10_016


def at_once(server, model, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda x: server.infer(model, x), requests))


def test_a_batch_takes_like_shapes_and_a_bad_request_fails_alone(tmp_path):
    model = parse(
        "(int64[n, k] i) => (float[n, k] y) <float[3] t = {5, 6, 7}> { y = Gather(t, i) }"
    )
    onnx.save(model, tmp_path / "m.onnx")
    with serve(tmp_path, "m.onnx", *CPU, "--max-batch", 2, "--batch-delay", 60_000) as server:
        rows = [[0], [1, 2], [2], [2, 0]]
        answers = at_once(server, "m", [tensor("i", np.array([row]), "INT64") for row in rows])
        assert [it["outputs"][0]["data"] for _, it in answers] == [[5], [6, 7], [7], [7, 5]]
        assert server.metric("runs_total") == [2]
        answers = at_once(server, "m", [tensor("i", np.array([[i]]), "INT64") for i in (9, 1)])
        assert [status for status, _ in answers] == [400, 200]


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis = 0>(x)",
        "zero = Constant<value_int = 0>()  y = CumSum(x, zero)",
        "m = ReduceMax(x)  y = Div(x, m)",
        "q, scale, zero = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, zero)",
        "n = Shape<end = 1>(x)  f = Cast<to = 1>(n)  y = Div(x, f)",
    ],
)
def test_rows_that_bear_on_each_other_are_not_joined(body, tmp_path):
    onnx.save(parse(f"(float[n, 24] x) => (float[n, 24] y) {{ {body} }}"), tmp_path / "m.onnx")
    with serve(tmp_path, "m.onnx", *CPU, "--batch-delay", 1000) as server:
        cause = "combines the rows" if "Reduce" in body or "Dynamic" in body else "in a trial"
        assert cause in server.log.read_text()
        at_once(server, "m", [X] * 4)
        assert server.metric("runs_total") == [4]


def test_a_full_queue_refuses_and_sigterm_finishes_it(mlp_file, tmp_path):
    with (
        serve(tmp_path, mlp_file, *CPU, "--max-queue", 3, "--batch-delay", 5000) as server,
        ThreadPoolExecutor(3) as pool,
    ):
        waiting = [pool.submit(server.infer, "mlp", X) for _ in range(3)]
        eventually(lambda: server.metric("queued_requests") == [3])
        status, answer = server.infer("mlp", X)
        assert status == 429 and "full" in answer["error"]
        server.process.terminate()
        assert [it.result()[0] for it in waiting] == [200] * 3
        assert server.process.wait(60) == 0


def test_a_full_batch_passes_one_that_waits(tmp_path):
    onnx.save(small_models.identity(np.float32, ["n", "k"]), tmp_path / "m.onnx")
    with (
        serve(tmp_path, "m.onnx", *CPU, "--max-batch", 2, "--batch-delay", 60_000) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        first = pool.submit(server.infer, "m", X)
        eventually(lambda: server.metric("queued_requests") == [1])
        assert server.infer("m", tensor("x", random(2, 3)))[0] == 200 and not first.done()
        assert server.infer("m", X) == first.result()


@pytest.mark.full
def test_a_slow_client_does_not_hold_off_the_end(mlp_file, tmp_path):
    with serve(tmp_path, mlp_file, *CPU) as server:
        host, port = server.address.split(":")
        with socket.create_connection((host, int(port))) as link, contextlib.suppress(OSError):
            link.sendall(b"POST /v2/models/mlp/infer HTTP/1.1\r\nContent-Length: 999\r\n\r\n")
            assert server.infer("mlp", X)[0] == 200
            server.process.terminate()
            for _ in range(60):
                link.sendall(b" ")
                time.sleep(1)
        assert server.process.poll() == 0 and "cutting off" in server.log.read_text()


def test_models_come_and_go_while_it_serves(mlp_file, tmp_path):
    (folder := tmp_path / "models").mkdir()
    shutil.copy(mlp_file, folder)
    (tmp_path / "other").mkdir()
    with (
        serve(tmp_path, folder, "other", *CPU) as server,
        http.InferenceServerClient(server.address) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        busy = pool.submit(ask_many, server.address, range(4), 200)
        while not busy.done():
            client.load_model("mlp")
        assert busy.result() == 800

        tempra.build(small_models.identity(np.float32, [1, 24]), device="cpu").save(
            folder / "new.tempra"
        )
        states = [(it["name"], it["state"]) for it in client.get_model_repository_index()]
        assert states == [("mlp", "READY"), ("new", "UNAVAILABLE")]
        shutil.copy(mlp_file, tmp_path / "other")
        with pytest.raises(utils.InferenceServerException, match="would both be named 'mlp'"):
            client.load_model("mlp")
        (tmp_path / "other" / "mlp.onnx").rename(folder / "twin.onnx")
        shutil.copy(mlp_file, tmp_path / "other" / "twin.onnx")
        client.load_model("new")
        client.unload_model("mlp")
        assert (server.infer("mlp", X)[0], server.infer("new", X)[0]) == (404, 200)

        (folder / "broken").write_text("not an engine")
        (folder / "broken").replace(folder / "new.tempra")
        with pytest.raises(utils.InferenceServerException, match="cannot serve 'new'"):
            client.load_model("new")
        assert server.infer("new", X)[0] == 200 and client.is_server_ready()


def test_it_spreads_over_devices_and_outlives_all_but_the_last(mlp_file, tmp_path):
    plugins = Path(tempra.__file__).absolute().parents[2] / "test-plugins"
    if not (plugins / "libtempra-fake.so").exists():
        pytest.skip("the C++ tests are not built")
    (faults := tmp_path / "faults").mkdir()

    def ask_with_faults(count):
        for i in range(count):
            (faults / str(i)).touch()
        return (
            server.infer("mlp", X),
            sum(server.metric("device_up")),
            server.ask("GET", "/v2/health/ready")[0],
        )

    machine = {
        "FAKE_MACHINE": "A|one||0|;A|one||0|",
        "FAKE_FAULTS": faults,
        "TEMPRA_PLUGIN_PATH": plugins,
    }
    with serve(tmp_path, mlp_file, "--device", "fake", "--contexts", 1, **machine) as server:
        assert server.log.read_text().count("building") == 1
        eventually(
            lambda: at_once(server, "mlp", [X] * 8) and len(server.metric("runs_total")) == 2
        )
        good = server.infer("mlp", X)
        assert ask_with_faults(1) == (good, 2, 200)
        assert ask_with_faults(2) == (good, 1, 200)
        (status, answer), devices, ready = ask_with_faults(2)
        assert (status, devices, ready) == (503, 0, 400) and "has lost fake:" in answer["error"]
        assert server.ask("GET", "/v2/models/mlp/ready")[0] == 400
        assert server.ask("GET", "/v2/health/live")[0] == 200
        assert server.ask("POST", "/v2/repository/models/mlp/load")[0] == 200
        assert ask_with_faults(0) == (good, 2, 200)


def test_a_token_guards_all_but_the_probes(mlp_file, tmp_path):
    (tmp_path / "token").write_text("sesame\n")
    with serve(tmp_path, mlp_file, *CPU, "--token-file", "token") as server:
        for call in [("GET", "/metrics", None), ("POST", "/v2/models/mlp/infer", {"inputs": [X]})]:
            for given, status in [
                ("", 401),
                ("Bearer sesam", 401),
                ("Bearer sesamo", 401),
                ("bearer sesame", 200),
            ]:
                assert server.ask(*call, {"Authorization": given})[0] == status
        assert server.ask("POST", "/v2/repository/models/mlp/unload")[0] == 401
        assert server.ask("GET", "/v2/health/ready")[0] == 200


def test_a_start_that_cannot_work_says_why(fresh, mlp_file, tmp_path):
    (tmp_path / "empty").touch()
    onnx.save(
        parse("(seq(float[1]) x) => (seq(float[1]) y) { y = Identity(x) }"), tmp_path / "s.onnx"
    )
    with serve(tmp_path, mlp_file, *CPU) as server:
        taken = fresh(f"serve mlp.onnx --port {server.address.split(':')[1]}", status=1)
        assert "Address already in use" in taken.stderr
    for arguments, cause in [
        ("missing.onnx", "missing.onnx"),
        (f"mlp.onnx {mlp_file}", "would both be named 'mlp'"),
        ("mlp.onnx --token-file empty", "expected one word"),
        ("s.onnx", "a sequence, which the protocol cannot carry"),
    ]:
        assert cause in fresh(f"serve --port 0 {arguments}", status=1).stderr

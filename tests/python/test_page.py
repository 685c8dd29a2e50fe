"""`tempra inspect --html`, and the flow of results that it draws."""

import html
import json
import re
import shutil
import subprocess

import onnx
import pytest
import small_models
from text_models import parse

import tempra

ODD = '</script><img src=x onerror="document.title=1"><!-- & é'


def test_layers_name_what_they_read_and_what_is_alive():
    model = parse("""(float[4, 8] x, float[8, 8] w, float[8, 2] v) => (float[4, 2] y) {
        [a] a = MatMul(x, w)  [b] b = MatMul(a, w)  [c] c = MatMul(b, w)
        d = Add(a, c)  [y] y = MatMul(d, v) }""")
    layers = tempra.build(model, device="cpu").inspect()["layers"]
    assert [layer["reads"] for layer in layers] == [[], [0], [0, 1], [2]]
    assert [layer["live_bytes"] for layer in layers] == [128, 256, 384, 160]
    assert layers[-1]["results"] == [{"dtype": "float32", "shape": [4, 2]}]


def test_results_flow_through_a_branch():
    model = parse("""(float[8, 8] x, bool c) => (float[8, 8] y) {
        [a] a = MatMul(x, x)
        b = If(c) <then_branch = g () => (t) { [t] t = Exp(a) },
                   else_branch = g () => (e) { [e] e = Sin(a) }>
        [y] y = MatMul(b, x) }""")
    layers = tempra.build(model, device="cpu").inspect()["layers"]
    reads = {it["name"]: [layers[i]["name"] for i in it["reads"]] for it in layers}
    assert reads == {"a": [], "t": ["a"], "e": ["a"], "y": ["t", "e"]}
    assert layers[1]["live_bytes"] == 512


@pytest.fixture
def page(fresh, tmp_path):
    model = small_models.residual_network()
    model.graph.node[0].name = ODD
    onnx.save(model, tmp_path / "<b>.onnx")
    fresh("build <b>.onnx -o <b>.tempra --device cpu")
    fresh("inspect <b>.tempra --html page.html")
    return tmp_path / "page.html", tempra.inspect(tmp_path / "<b>.tempra")


def test_the_page_is_whole_and_names_stay_text(page, fresh):
    path, report = page
    text = path.read_text()
    data = re.search(r'id="data">(.*?)</script>', text)[1]
    assert json.loads(data) == {"title": "<b>.tempra", "engine": report}
    assert "<" not in data and not re.search("https?:|src=|href=", text.replace(data, ""))
    assert "the model itself" in fresh("inspect mlp.onnx --html mlp.onnx", status=2).stderr


@pytest.mark.full
def test_a_browser_draws_it(page, tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("no chromium")
    path, report = page
    alone = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [
        "chromium",
        "--headless",
        "--no-sandbox",
        f"--user-data-dir={tmp_path}/profile",
        *alone,
    ]
    drawn = subprocess.check_output([*command, "--dump-dom", path.as_uri()], text=True)
    drawn = drawn.partition('<script type="application/json"')[0]
    assert drawn.count("<circle") == drawn.count('<div class="row') == len(report["layers"])
    assert f">{html.escape(ODD, quote=False)}<" in drawn and "<title>&lt;b&gt;.tempra<" in drawn
    assert ">Candidate<" in drawn

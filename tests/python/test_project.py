"""What a new user does first: the demo, and installing the package."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from oracle import Oracle
from small_models import random

ROOT = Path(__file__).parents[2]


def demo(**environment):
    command = [sys.executable, ROOT / "examples" / "demo.py"]
    printed = subprocess.check_output(command, env={**os.environ, **environment}, text=True)
    assert "Latency" in printed
    return printed, [line for line in printed.splitlines() if line.startswith("  ")]


def test_the_demo_says_when_it_is_offline(tmp_path):
    printed, ranking = demo(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "Offline" in printed
    assert "Stale bread" in ranking[0]


@pytest.mark.full
def test_the_demo_ranks_by_meaning():
    printed, ranking = demo()
    assert "Offline" not in printed
    assert "loaf" in "".join(ranking[:2])


@pytest.mark.full
def test_pip_install_gives_the_package_and_the_command(mlp_file, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    run(sys.executable, "-m", "venv", "venv")
    programs = tmp_path / "venv" / "bin"
    run(programs / "pip", "install", ROOT)
    np.save(tmp_path / "x.npy", random(3, 24))
    script = "import sys, tempra; tempra.build(sys.argv[1]).save('m.tempra')"
    run(programs / "python", "-c", script, mlp_file)
    run(programs / "tempra", "run", "m.tempra", "--input", "x=x.npy", "--output", "out.npz")
    Oracle(mlp_file).check({"x": random(3, 24)}, np.load(tmp_path / "out.npz"))

"""What a new user does first: the demo."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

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

"""Times Tempra beside its peers on a suite of six models. Run `python -m bench --help`."""

import os

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

"""The cases of the suite, and what the CPU and GPU benchmarks share."""

import re
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import tempra

MODELS = {
    "resnet50": "ResNet-50",
    "mobilenetv3": "MobileNetV3-Large",
    "vit": "ViT-B/16",
    "bert": "BERT-base",
    "minilm": "MiniLM-L6",
    "whisper": "Whisper-base encoder",
}
_OUTSIDE = re.compile(r"((?:torchvision|timm|transformers):[\w.-]+?)(?:-b([1-9]\d*))?")
TOLERANCES = {"fp16": 5e-3, "tf32": 5e-3, "fp32": 1e-4}

# One case's results, as the JSON file holds them.
Row = dict[str, Any]


@dataclass(frozen=True)
class Case:
    model: str
    batch: int

    @property
    def name(self) -> str:
        return f"{self.model}-b{self.batch}"

    def matches(self, pattern: str) -> bool:
        group = "suite" if self.model in MODELS else "outside"
        return pattern in (self.name, self.model, f"b{self.batch}", group)

    def onnx_path(self, folder: Path, exporter: str) -> Path:
        return folder / f"{self.name.replace(':', '-')}-{exporter}.onnx"

    def onnx_file(self, folder: Path, exporter: str, model: Any = None) -> Path:
        """The exported model, reused if `folder` has it."""
        from bench import models

        path = self.onnx_path(folder, exporter)
        if not path.exists():
            if model is None:
                model = models.make_model(self.model)
            models.export(model, models.make_inputs(self.model, self.batch), path, exporter)
        return path


def select_cases(patterns: list[str], batches: tuple[int, ...]) -> list[Case]:
    """The cases that match "bert", "b1" or "bert-b1", in the order asked for; by default the
    "suite". A name such as "torchvision:resnet18" is a model outside it."""
    cases = [Case(model, batch) for model in MODELS for batch in batches]
    chosen: list[Case] = []
    for pattern in (part for text in patterns for part in text.split(",")):
        found = [case for case in cases if case.matches(pattern)]
        if outside := _OUTSIDE.fullmatch(pattern):
            found = [
                Case(outside[1], batch) for batch in ([int(outside[2])] if outside[2] else batches)
            ]
        if not found:
            names = ", ".join(case.name for case in cases)
            raise ValueError(
                f"no case matches {pattern!r}; the cases are {names}, "
                "torchvision:NAME, timm:NAME and transformers:MODEL_TYPE"
            )
        chosen += [case for case in found if case not in chosen]
    return chosen or cases


def select_precisions(choices: list[str], cases: list[Case]) -> list[tuple[Case, str]]:
    """Each case with "fp16", or with "tf32:b32:suite" those that match each of the patterns."""
    chosen: list[tuple[Case, str]] = []
    for choice in choices:
        precision, *patterns = choice.split(":")
        if precision not in TOLERANCES:
            raise ValueError(f"no precision {precision!r}; choose from {', '.join(TOLERANCES)}")
        found = [(case, precision) for case in cases if all(map(case.matches, patterns))]
        if patterns and not found:
            raise ValueError(f"--precision {choice} matches none of the chosen cases")
        chosen += [run for run in found if run not in chosen]
    return chosen


def relative_error(output: Any, reference: Any) -> float:
    """norm(output - reference) / norm(reference); infinite for a NaN or a wrong shape."""
    output, reference = np.asarray(output, np.float64), np.asarray(reference, np.float64)
    if output.shape != reference.shape:
        return float("inf")
    error = float(np.sqrt(np.square(output - reference).sum() / np.square(reference).sum()))
    return error if np.isfinite(error) else float("inf")


def saved_engine(
    path: Path, device: str, precision: str, threads: int | None = None
) -> tuple["tempra.Engine", float]:
    """Builds an engine, saves it and loads the file. Also gives the build's seconds."""
    import tempra

    start = time.perf_counter()
    engine = tempra.build(path, device=device, precision=precision, threads=threads)
    seconds = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "model.tempra"
        engine.save(file)
        del engine
        return tempra.load(file, device=device, threads=threads), seconds


def profile(context: "tempra.Context", inputs: dict[str, Any]) -> list[dict[str, Any]]:
    return [layer._asdict() for layer in context.profile(inputs)]

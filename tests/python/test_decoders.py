"""Models that generate with a KV cache, against ONNX Runtime token by token.

On the CPU they are pretrained. On a GPU, which may be offline, they have seeded weights.
"""

import numpy as np
import pytest
from oracle import Oracle, relative_error

import tempra

pytestmark = pytest.mark.full

TOKENS = 16
# name: (repository, transformers class, its configuration's type and departures from the default)
MODELS = {
    "gpt2": ("openai-community/gpt2", "AutoModelForCausalLM", "gpt2", {}),
    "t5": ("google-t5/t5-small", "AutoModelForSeq2SeqLM", "t5", {"tie_word_embeddings": False}),
    "whisper": ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", "whisper", {"init_std": 0.05}),
}


def exported(name, part, device, folder, export):
    seeded = device != "cpu"
    path = folder / f"{'seeded' if seeded else 'hf'}-{name}-{part}.onnx"
    if not path.exists():
        import torch
        import transformers

        repository, loader, kind, changes = MODELS[name]
        loader = getattr(transformers, loader)
        torch.manual_seed(0)
        if seeded:
            model = loader.from_config(transformers.AutoConfig.for_model(kind, **changes))
        else:
            model = loader.from_pretrained(repository)
        export(model.float().eval(), path)
    return path


class Pair:
    """An engine and its oracle, each with a cache of its own."""

    def __init__(self, path, device):
        self.engine, self.session = tempra.build(path, device=device), Oracle(path).session
        self.names = [output.name for output in self.engine.outputs]

    def step(self, tokens, ours, theirs):
        """Gives the next tokens. Tempra's cache goes back in as it came out."""
        found = self.engine.run({"tokens": tokens, **ours})
        expected = self.session.run(None, {"tokens": tokens, **theirs})
        expected = dict(zip(self.names, expected, strict=True))
        logits = on_host(found.pop("logits"))
        assert relative_error(logits, expected["logits"]) <= 1e-3
        np.testing.assert_array_equal(logits.argmax(-1), expected.pop("logits").argmax(-1))
        for cache, outputs in ((ours, found), (theirs, expected)):
            cache.pop("source", None)
            cache.update({name.replace("present", "past"): x for name, x in outputs.items()})
        return logits.argmax(-1)[:, None]


def on_device(array, device):
    import torch

    return torch.from_numpy(array.copy()).to(device)


def on_host(tensor):
    import torch

    return torch.from_dlpack(tensor).cpu().numpy()


def assert_on(device, cache):
    kind = 1 if device == "cpu" else 2
    assert all(tensor.__dlpack_device__()[0] == kind for tensor in cache.values())


def test_gpt2_generates_with_a_growing_cache(target, model_folder):
    from bench import decoders

    pair = Pair(exported("gpt2", "growing", target, model_folder, decoders.export_growing), target)
    theirs = dict.fromkeys(decoders.names("past", 24), np.zeros((2, 12, 0, 64), np.float32))
    ours = {name: on_device(array, target) for name, array in theirs.items()}
    tokens = np.array([[464, 3139, 286, 4881, 318], [7454, 2402, 257, 640, 11]])
    for _ in range(TOKENS):
        tokens = pair.step(tokens, ours, theirs)
        assert_on(target, ours)
    assert ours["past.0"].shape[2] == 4 + TOKENS


def test_gpt2_updates_a_static_cache_in_place(target, model_folder):
    from bench import decoders

    def export(model, path):
        decoders.export_static(model, 2 * TOKENS, path)

    path = exported("gpt2", "static", target, model_folder, export)
    context, session = tempra.build(path, device=target).context(), Oracle(path).session
    past, present = decoders.names("past", 24), decoders.names("present", 24)
    theirs = [np.zeros((1, 12, 2 * TOKENS, 64), np.float32)] * 24
    ours = [on_device(array, target) for array in theirs]
    logits, token = np.empty((1, 50257), np.float32), np.array([[464]])
    for position in range(TOKENS):
        given = {"tokens": token, "position": np.array(position)}
        outputs = {"logits": logits, **dict(zip(present, ours, strict=True))}
        context.enqueue(given | dict(zip(past, ours, strict=True)), outputs).wait()
        expected, *theirs = session.run(None, given | dict(zip(past, theirs, strict=True)))
        assert relative_error(logits, expected) <= 1e-3
        token = logits.argmax(-1)[:, None]
        assert token.item() == expected.argmax()
    assert relative_error(on_host(ours[-1]), theirs[-1]) <= 1e-3


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_encoder_decoders_generate(name, target, model_folder):
    import torch

    from bench import decoders

    if name == "t5":  # "translate English to German: The house is wonderful."
        source = np.array([[13959, 1566, 12, 2968, 10, 37, 629, 19, 1627, 5, 1]])
    else:
        source = np.random.default_rng(0).normal(0, 0.5, (1, 80, 3000)).astype(np.float32)

    def export(model, path):
        decoders.export_first(model, torch.from_numpy(source), path)

    first = Pair(exported(name, "first", target, model_folder, export), target)
    later = Pair(exported(name, "next", target, model_folder, decoders.export_next), target)
    ours, theirs = {"source": on_device(source, target)}, {"source": source}
    tokens = first.step(np.array([[0 if name == "t5" else 50258]]), ours, theirs)
    for _ in range(TOKENS):
        tokens = later.step(tokens, ours, theirs)
        assert_on(target, ours)
    assert ours["past.0"].shape[2] == 1 + TOKENS

"""One step of GPT-2 at batch 1, with a static cache that both sides update in place."""

import argparse
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

import tempra
from bench import cuda, decoders, models, suite
from bench.suite import Row
from bench.trial import build_options, error_of
from bench.workers import attempt

CACHE, PROMPT = 1024, 500


class Decoding:
    def __init__(self, precision: str, options: argparse.Namespace) -> None:
        self.options, self.build_options = options, build_options(precision, options)
        self.path = options.work / f"gpt2-static-{precision}.onnx"
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).eval()
        models.randomize(model)
        tokens = torch.randint(model.config.vocab_size, (1, PROMPT + 1)).to(cuda.DEVICE)
        self.token = tokens[:, PROMPT:].clone()

        cuda.allow_tf32(False)
        exact = decoders.GrowingStep(models.copy_to(model, cuda.DEVICE))
        with torch.no_grad():
            self.reference, *cache = exact(tokens, *decoders.empty_cache(exact.model, 1, 0))
        cuda.allow_tf32(precision == "tf32")

        dtype = torch.float16 if precision == "fp16" else torch.float32
        self.host_model = model.to(dtype)
        self.model = models.copy_to(self.host_model, cuda.DEVICE)
        self.prompt = [tensor[:, :, :PROMPT].to(dtype) for tensor in cache]
        self.cache = transformers.StaticCache(self.model.config, max_cache_len=CACHE)
        for layer in range(len(cache) // 2):
            self.cache.update(*self.prompt[2 * layer : 2 * layer + 2], layer)
        self.compiled: Any = None
        cuda.rest()

    def export(self) -> None:
        if not self.path.exists():
            decoders.export_static(self.host_model, CACHE, self.path)

    def torch_step(self, token: Any) -> Any:
        position = self.cache.layers[0].cumulative_length.clone().reshape(1, 1)
        mask = torch.arange(CACHE, device=token.device) <= position
        return self.model(
            token,
            past_key_values=self.cache,
            position_ids=position,
            attention_mask=mask[None, None],
        ).logits[:, -1]

    def rewind(self) -> None:
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(PROMPT)

    @torch.no_grad()
    def compile(self) -> None:
        import torch._inductor.config

        torch._inductor.config.freezing = True
        self.compiled = torch.compile(self.torch_step, dynamic=False, fullgraph=True)
        self.compiled(self.token)
        cuda.rest()

    @torch.no_grad()
    def time_torch(self, function: Callable[[Any], Any]) -> Row:
        self.rewind()
        replay, logits = cuda.as_graph(lambda: function(self.token))
        ms = cuda.time_ms(replay)
        self.rewind()
        replay()
        return {"ms": ms, "error": error_of(logits, self.reference)}

    def time_tempra(self) -> Row:
        start = time.perf_counter()
        engine = tempra.build(self.path, **self.build_options)
        seconds = time.perf_counter() - start
        context = engine.context(stream=cuda.stream().cuda_stream)
        cache = decoders.empty_cache(self.model, 1, CACHE)
        for tensor, prompt in zip(cache, self.prompt, strict=True):
            tensor[:, :, :PROMPT] = prompt
        logits = torch.zeros_like(self.reference, dtype=self.model.dtype)
        inputs = {"tokens": self.token, "position": torch.tensor(PROMPT).to(cuda.DEVICE)}
        inputs.update(zip(decoders.names("past", len(cache)), cache, strict=True))
        outputs = {"logits": logits}
        outputs.update(zip(decoders.names("present", len(cache)), cache, strict=True))

        def launch() -> None:
            context.enqueue(inputs, outputs)

        row = {"ms": cuda.time_ms(launch), "host_us": cuda.host_us(launch), "build_s": seconds}
        profile = {"profile": suite.profile(context, inputs)} if self.options.profile else {}
        return {**row, "error": error_of(logits, self.reference), **profile}


def steps(precision: str, options: argparse.Namespace) -> Iterator[Row]:
    """In step with `gpu.steps`."""
    machine = cuda.start()
    decoding = Decoding(precision, options)
    yield machine
    yield {}
    decoding.export()
    yield {}
    failure = {} if options.no_peers else attempt(decoding.compile, limit_s=0.75 * options.timeout)
    yield {}

    result = decoding.time_tempra()
    yield result
    peers = {"eager": attempt(decoding.time_torch, decoding.torch_step)}
    if not options.no_peers:
        peers["compile"] = failure or attempt(decoding.time_torch, decoding.compiled)
    for peer in peers.values():
        peer.update({"ratio": peer["ms"] / result["ms"]} if "ms" in peer else {})
    yield {"peers": peers}

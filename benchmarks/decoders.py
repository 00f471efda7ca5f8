"""Time ONNX decoders beside ONNX Runtime, in tokens a second, through the same session calls.

    python -m benchmarks.decoders FOLDER/model.onnx ... --context 512 --context 2048

A model comes from ONNX Runtime GenAI's builder or from `optimum-cli export onnx`. The builder's
models get one buffer as both past and present, as GenAI gives them. The others return a new cache
in each step. Each engine's best prompt and its median step count.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import ulna.onnxruntime

ENGINES = {"onnxruntime": onnxruntime, "ulna": ulna.onnxruntime}


class Decoder:
    def __init__(self, engine: Any, path: Path, threads: int) -> None:
        options = engine.SessionOptions()
        options.intra_op_num_threads = threads
        self.engine, self.session = engine, engine.InferenceSession(str(path), options)
        inputs = {each.name: each for each in self.session.get_inputs()}
        self.takes_positions = "position_ids" in inputs
        self.pasts = [name for name in inputs if name.startswith("past")]
        self.presents = [name.replace("past_key_values", "present") for name in self.pasts]
        _, self.heads, _, self.size = inputs[self.pasts[0]].shape
        self.dtype = np.float16 if "float16" in inputs[self.pasts[0]].type else np.float32
        config = path.with_name("genai_config.json")
        self.shares_buffers = config.exists()
        if self.shares_buffers:
            self.size = json.loads(config.read_text())["model"]["decoder"]["head_size"]

    def reset(self, capacity: int) -> None:
        shape = (1, self.heads, capacity if self.shares_buffers else 0, self.size)
        self.length, self.cache = 0, [np.zeros(shape, self.dtype) for _ in self.pasts]
        if self.shares_buffers:
            self.binding = self.session.io_binding()
            for past, present, array in zip(self.pasts, self.presents, self.cache, strict=True):
                buffer = self.engine.OrtValue.ortvalue_from_numpy(array)
                self.binding.bind_ortvalue_input(past, buffer)
                self.binding.bind_ortvalue_output(present, buffer)

    def forward(self, tokens: np.ndarray) -> np.ndarray:
        start, self.length = self.length, self.length + len(tokens)
        feed = {"input_ids": tokens[None], "attention_mask": np.ones((1, self.length), np.int64)}
        if self.takes_positions:
            feed["position_ids"] = np.arange(start, self.length)[None]
        if not self.shares_buffers:
            feed.update(zip(self.pasts, self.cache, strict=True))
            logits, *self.cache = self.session.run(["logits", *self.presents], feed)
            return logits[0, -1]
        for name, array in feed.items():
            self.binding.bind_cpu_input(name, array)
        self.binding.bind_output("logits")
        self.session.run_with_iobinding(self.binding)
        return self.binding.get_outputs()[-1].numpy()[0, -1].copy()

    def timed(self, tokens: np.ndarray) -> tuple[float, np.ndarray]:
        started = time.perf_counter()
        logits = self.forward(tokens)
        return time.perf_counter() - started, logits


def measure(decoder: Decoder, context: int, steps: int, repeats: int) -> tuple[float, float, Any]:
    """The rates for a prompt and for decoding after it, and the last logits."""
    tokens, prompts = np.random.default_rng(0).integers(1000, 20000, context + steps), []
    for _ in range(repeats):
        decoder.reset(context + steps)
        prompts.append(decoder.timed(tokens[:context])[0])
    times, logits = zip(*(decoder.timed(token) for token in tokens[context:, None]), strict=True)
    return context / min(prompts), 1 / statistics.median(times), logits[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--context", type=int, action="append", help="default: 512 and 2048")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=2)
    given = parser.parse_args()
    for path in given.models:
        decoders = [Decoder(engine, path, given.threads) for engine in ENGINES.values()]
        for context in given.context or (512, 2048):
            peer, ours = (measure(each, context, given.steps, given.repeats) for each in decoders)
            rates = (
                f"{part} {peer[n]:7.1f} -> {ours[n]:7.1f} {ours[n] / peer[n]:.2f}x"
                for n, part in enumerate(("prompt", "decoding"))
            )
            distance = np.linalg.norm(ours[2] - peer[2]) / np.linalg.norm(peer[2])
            title = f"{path.parent.name:<16}{context:>5}"
            print(title, *rates, f"logits differ by {distance:.1e}", sep="   ", flush=True)


if __name__ == "__main__":
    main()

"""Times the samplers alone, on a model's own logits: `python benchmarks/sampling.py MODEL`."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import lamina
import lamina_ops as ops
from lamina import functional as F
from lamina.options.sampling import MAX_HISTORY, SamplingOptions
from lamina.runtime.sampling import Sampler, Turn, full_sampling, plain_sampling

TEXT = "The old lighthouse keeper climbed the stairs each night, and nobody in the village knew why he did. "
FILTERS = {"top_k": 40, "top_p": 0.95}
CASES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {},
    "top-p": {"top_p": 0.95},
    "top-k, top-p": FILTERS,
    "top-k, top-p, repetition": FILTERS | {"repetition_penalty": 1.1},
    "top-k, top-p, DRY": FILTERS | {"dry_multiplier": 0.8},
    "mask": {},
    "greedy, 20 top logprobs": {"temperature": 0, "top_logprobs": 20},
}


def microseconds(function: Callable[[], Any]) -> float:
    """The best of many tries, which is the least disturbed."""

    def once() -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    return 1e6 * min(once() for _ in range(300))


def model_logits(source: str, ids: list[int]) -> jax.Array:
    model = F.load_model(source)
    pages = -(-len(ids) // model.backend.page_size)
    batch = F.MicroBatch.pack([F.Run(0, 0, ids, outputs=16)], [range(pages)])
    return jax.jit(F.forward)(model, model.empty_cache(pages), batch)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    tokenizer, backend = lamina.Tokenizer.load(arguments.model), ops.Backend.choose(threads=arguments.threads)
    logits, history = model_logits(arguments.model, tokenizer.encode(TEXT)), tokenizer.encode(TEXT * 12)
    mask = np.random.default_rng(0).integers(2**32, size=-(-len(tokenizer) // 32), dtype=np.uint32)
    print(f"{'microseconds':28}{'rows':>6}{'sample':>8}{'host':>8}")
    for rows in 1, 16:
        for name, options in CASES.items():
            sampler = Sampler(SamplingOptions(**options), history, tokenizer)
            turns = [Turn(sampler, history, 64, (), mask if name == "mask" else None)] * rows
            build: Any = functools.partial(full_sampling, turns, rows, len(tokenizer), MAX_HISTORY)
            if sampler.is_plain and name != "mask":
                counts = np.zeros(rows, np.int32)
                build = functools.partial(plain_sampling, np.tile(sampler.row, (rows, 1)), counts, counts - 1)
            inputs = jax.device_put((logits[:rows], *build()))
            drawing = microseconds(lambda: F.sample(*inputs, backend)[0].block_until_ready())  # noqa: B023
            print(f"{name:28}{rows:6}{drawing:8.0f}{microseconds(build):8.0f}")


if __name__ == "__main__":
    main()

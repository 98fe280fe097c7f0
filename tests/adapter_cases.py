"""Seeded adapters for a tiny model, and a comparison that a mesh must pass too."""

import numpy as np

from lamina.models.adapters import ControlVector, LoRA, LowRank, base_of


def random_lora(model, seed, targets=("",), rank=3):
    """On the matrices whose names hold one of the targets, which by default is all."""
    random, matrices = np.random.default_rng(seed), {}
    for name, (rows, columns) in base_of(model).shapes.items():
        if any(target in name for target in targets):
            a, b = (
                random.normal(0, 0.1, shape).astype(np.float32) for shape in ((rank, columns), (rows, rank))
            )
            matrices[name] = LowRank(a, b, 1.5)
    return LoRA(matrices, "llama")


def random_control(model, seed):
    base = base_of(model)
    return ControlVector(np.random.default_rng(seed).normal(0, 0.5, (base.layers, base.width)))


def mixed_batch(llm):
    """The log-probabilities of requests with different adapters, then the plain pass's logits."""
    lora, control = random_lora(llm, 1, rank=9), random_control(llm, 2)
    choices = [
        {},
        {"lora": lora},
        {"control": control},
        {"lora": (lora, -1), "control": control},
        {"lora": lora},
    ]
    requests = [{"prompt": "hello there", **choice} for choice in choices]
    outs = llm.generate_batch(requests, max_tokens=4, temperature=0, ignore_eos=True, logprobs=True)
    plain = llm.model(np.arange(5), lora=lora, control=control)
    return [logprob for out in outs for logprob in out.logprobs] + np.asarray(plain[-1]).tolist()

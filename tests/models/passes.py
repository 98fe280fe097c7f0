"""Three ways to get logits: the plain pass, the cached pass, and llama written out in float64 NumPy."""

import jax
import numpy as np

from lamina.functional import MicroBatch, Run, forward

IDS = np.random.default_rng(1).integers(256, size=512)

_call = jax.jit(lambda model, tokens: model(tokens))
_forward = jax.jit(forward, donate_argnums=1)


def plain(model, ids):
    return np.asarray(_call(model, np.asarray(ids)))


def cached(model, ids, prefill):
    """`prefill` tokens in one call, then one at a time, through pages that are out of order."""
    pages = -(-len(ids) // model.backend.page_size)
    cache, table, rows = model.empty_cache(pages), np.random.default_rng(0).permutation(pages)[None], []
    for start, end in [(0, prefill), *((i, i + 1) for i in range(prefill, len(ids)))]:
        batch = MicroBatch.pack([Run(0, start, ids[start:end], outputs=end - start)], table)
        logits, cache = _forward(model, cache, batch)
        rows.append(np.asarray(logits)[: end - start])
    return np.concatenate(rows)


def reference(tensors, tokens, head_size=8, rope_factors=1.0, seen=None):
    """`tokens` are ids or embeddings. `seen` gets the largest score and the largest residual."""
    weights = {name.removesuffix(".weight"): values.astype(np.float64) for name, values in tensors.items()}
    x = tokens if np.ndim(tokens) == 2 else weights["token_embd"][tokens]
    frequencies = 1e4 ** (-np.arange(0, head_size, 2) / head_size) / rope_factors
    turns = np.exp(1j * np.arange(len(x))[:, None, None] * frequencies)
    seen = {} if seen is None else seen

    def norm(name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[name]

    def linear(name, y):
        return y @ weights[name].T + weights.get(f"{name}.bias", 0)

    for block in sorted(name.removesuffix(".attn_q") for name in weights if name.endswith(".attn_q")):
        y = norm(f"{block}.attn_norm")
        q, k, v = (linear(f"{block}.attn_{name}", y).reshape(len(x), -1, head_size) for name in "qkv")
        q, k = ((z.view(np.complex128) * turns).view(np.float64) for z in (q, k))
        k, v = (z.repeat(q.shape[1] // z.shape[1], axis=1) for z in (k, v))
        products = np.einsum("qhd,khd->hqk", q, k)
        scores = np.where(np.tri(len(x), dtype=bool), products / head_size**0.5, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v)
        x = x + linear(f"{block}.attn_output", mixed.reshape(len(x), -1))
        y = norm(f"{block}.ffn_norm")
        gate, up = linear(f"{block}.ffn_gate", y), linear(f"{block}.ffn_up", y)
        x = x + linear(f"{block}.ffn_down", gate * (1 + np.tanh(gate / 2)) / 2 * up)
        seen.update(product=products.max(), residual=np.abs(x).max())
    return norm("output_norm") @ weights.get("output", weights["token_embd"]).T


def assert_close(actual, expected, bound=1e-3):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, equal_nan=False)

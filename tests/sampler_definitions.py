"""Each sampler as its definition states it, in float64, by sorting and by brute force."""

import numpy as np

from lamina.options.sampling import SamplingOptions


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def entropy(p):
    return -(p[p > 0] * np.log(p[p > 0])).sum()


def only(p, kept):
    return np.where(kept, p, 0) / p[kept].sum()


def until_share(p, order, share):
    kept = np.zeros(len(p), bool)
    kept[order] = np.cumsum(p[order]) - p[order] < share
    return only(p, kept)


def dry_length(history, token, is_breaker):
    """The longest end of the history, free of breakers, that `token` has followed before."""
    lengths = [
        length
        for place in range(len(history))
        for length in range(1, place + 1)
        if history[place] == token
        and history[place - length : place] == history[-length:]
        and not any(map(is_breaker, history[-length:]))
    ]
    return 0 if is_breaker(token) else max(lengths, default=0)


def adjusted(logits, o, tokenizer, prompt, output):
    logits, history = logits.astype(float), [*prompt, *output]

    def is_breaker(token):
        return token < 0 or any(b.encode() in tokenizer.token_bytes(token) for b in o.dry_sequence_breakers)

    for token, bias in (o.logit_bias or {}).items():
        logits[token] += bias
    for token in {token for token in history if token >= 0}:
        if token in history[::-1][: o.repetition_last_n] and token not in tokenizer.stop_reasons:
            logits[token] *= 1 / o.repetition_penalty if logits[token] > 0 else o.repetition_penalty
        logits[token] -= o.presence_penalty * (token in output) + o.frequency_penalty * output.count(token)
        length = o.dry_multiplier and dry_length(history[::-1][: o.dry_last_n][::-1], token, is_breaker)
        if length >= o.dry_allowed_length:
            logits[token] -= o.dry_multiplier * o.dry_base ** (length - o.dry_allowed_length)
    return logits


def distribution(logits, tokenizer=None, prompt=(), output=(), allowed=True, surprises=(), **options):
    o = SamplingOptions(**options)
    logits = np.where(allowed, adjusted(logits, o, tokenizer, prompt, list(output)), -np.inf)
    finite, temperature = logits[np.isfinite(logits)], o.temperature
    if not temperature:
        return (np.arange(len(logits)) == logits.argmax()).astype(float)
    if o.dynatemp_range:
        low, high = max(0, temperature - o.dynatemp_range), temperature + o.dynatemp_range
        temperature = (
            low + (high - low) * (entropy(softmax(logits)) / np.log(len(finite))) ** o.dynatemp_exponent
        )
    p = softmax(logits / temperature)
    if o.top_n_sigma:
        p = only(p, logits >= finite.max() - o.top_n_sigma * finite.std())
    if o.top_k:
        p = only(p, logits >= np.sort(logits)[-o.top_k :][0])
    if o.top_p < 1:
        p = until_share(p, np.argsort(-p), o.top_p)
    p = only(p, p >= o.min_p * p.max())
    with np.errstate(divide="ignore"):
        if o.typical_p < 1:
            p = until_share(p, np.argsort(np.abs(-np.log(p) - entropy(p))), o.typical_p)
        excluded = only(p, p <= p[p >= o.xtc_threshold].min(initial=1))
        outcomes = [(1 - o.xtc_probability, p), (o.xtc_probability, excluded)]
        if o.mirostat_tau:
            mu = 2 * o.mirostat_tau
            for surprise in surprises:
                mu -= o.mirostat_eta * (surprise - o.mirostat_tau)
            outcomes = [(chance, only(q, (-np.log2(q) <= mu) | (q == q.max()))) for chance, q in outcomes]
    return sum(chance * q for chance, q in outcomes)

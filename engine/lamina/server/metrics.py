"""Figures for Prometheus. Those that llama.cpp has too keep its names, so that its dashboards work."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from lamina.results import Completion
lazy from lamina.llm import LLM

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)
_GAUGES = {
    "running": ("llamacpp:requests_processing", "Sequences in the steps."),
    "waiting": ("llamacpp:requests_deferred", "Sequences that wait their turn."),
    "held_pages": ("lamina:held_pages", "Pages of the cache that sequences hold."),
    "pages": ("lamina:pages", "All pages of the cache."),
}


class Metrics:
    def __init__(self, llm: LLM) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, registry=registry)

        def gauge(field: str) -> None:
            Gauge(*_GAUGES[field], registry=registry).set_function(lambda: getattr(llm.activity, field))

        for field in _GAUGES:
            gauge(field)
        self.replies = counter("lamina:replies", "Replies. 499 is a client that left.", "route", "status")
        self._computed = counter("llamacpp:prompt_tokens", "Prompt tokens that were computed.")
        self._reused = counter("lamina:cached_tokens", "Prompt tokens that came from the prefix cache.")
        self._prefill = counter("llamacpp:prompt_seconds", "Time spent on prompts, summed over sequences.")
        self._generated = counter("llamacpp:tokens_predicted", "Tokens that were generated.")
        self._decode = counter("llamacpp:tokens_predicted_seconds", "Time spent on them, summed likewise.")
        self._drafted = counter("llamacpp:spec_decode_num_draft_tokens", "Drafted tokens.")
        self._accepted = counter("llamacpp:spec_decode_num_accepted_tokens", "Those that were accepted.")
        self._first_token = Histogram(
            "lamina:first_token_seconds",
            "From queueing to the first token.",
            buckets=SECONDS,
            registry=registry,
        )

    def add(self, completion: Completion) -> None:
        timings = completion.timings
        self._computed.inc(len(completion.prompt_ids) - timings.reused_tokens)
        self._reused.inc(timings.reused_tokens)
        self._prefill.inc(max(timings.prefill, 0))
        self._generated.inc(len(completion.token_ids))
        self._decode.inc(timings.decode)
        self._drafted.inc(timings.drafted_tokens)
        self._accepted.inc(timings.accepted_tokens)
        self._first_token.observe(timings.first_token)

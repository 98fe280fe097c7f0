"""What generating, scoring and reranking return."""

import dataclasses
import math
from typing import Any, Literal

from lamina import display
from lamina.options import GenerateOptions
from lamina.tool_call import ToolCall

StopReason = Literal["eos", "turn", "stop", "length", "tool_calls"]
TopLogprobs = list[tuple[int, float]]  # ids with their log-probabilities, the likeliest first


@dataclasses.dataclass(frozen=True)
class Timings:
    """In seconds. `queueing`, `prefill` and `decode` follow one another, and add up to `total`."""

    token_seconds: list[float] = dataclasses.field(repr=False)  # from being queued until each token was ready
    tokenizing: float  # before it was queued, with the chat template and the grammar
    queueing: float
    prefill: float
    decode: float
    first_token: float
    total: float
    compiling: float  # how much of the total the engine spent on it, for any request
    reused_tokens: int  # of the prompt, from the prefix cache
    drafted_tokens: int = 0  # that steps verified
    accepted_tokens: int = 0  # of those
    passes: int = 0  # the steps that drew its tokens
    drafting: float = 0.0  # how much of the total the drafter spent, on it and on others in the same steps

    @property
    def decode_rate(self) -> float | None:
        """Tokens a second, after the first."""
        later = len(self.token_seconds) - 1
        return later / self.decode if later > 0 else None


@dataclasses.dataclass(frozen=True)
class ResumeState:
    """What going on from a completion takes, besides its tokens and settings."""

    scope: str  # where its pages are in the prefix cache
    surprises: list[float]  # for Mirostat
    bans: list[tuple[int, int, bool]]  # a place in the output, its banned token, and if that ended a phrase
    messages: list[Any] | None  # of a chat
    adapters: str = ""  # a digest of those that it used


@dataclasses.dataclass(frozen=True)
class Completion:
    text: str
    stop_reason: StopReason
    token_ids: list[int]  # with those that ended the output, which `text` leaves out
    prompt_ids: list[int] = dataclasses.field(repr=False)  # an input embedding has a negative one
    reasoning: str
    tool_calls: list[ToolCall]
    logprobs: list[float] | None
    top_logprobs: list[TopLogprobs] | None = dataclasses.field(repr=False)
    prompt_logprobs: list[float | None] | None = dataclasses.field(repr=False)  # the first token has none
    prompt_top_logprobs: list[TopLogprobs | None] | None = dataclasses.field(repr=False)
    dropped: tuple[int, int] | None  # the slice of `prompt_ids + token_ids` that had left the context
    settings: GenerateOptions = dataclasses.field(repr=False)  # as used, with the seed
    timings: Timings = dataclasses.field(compare=False, repr=False)
    state: ResumeState = dataclasses.field(compare=False, repr=False)

    @property
    def seed(self) -> int:
        assert self.settings.seed is not None
        return self.settings.seed

    @property
    def cached_ids(self) -> list[int]:
        """Those whose keys and values going on can reuse. The last token's logits are computed again."""
        tokens, (start, stop) = self.prompt_ids + self.token_ids, self.dropped or (0, 0)
        return [] if self.settings.self_extend > 1 else (tokens[:start] + tokens[stop:])[:-1]

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to a conversation."""
        calls = [call.as_dict() for call in self.tool_calls]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in extras.items() if v}

    def __str__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        reasoning = f"<details><summary>Reasoning</summary>{display.verbatim(self.reasoning)}</details>"
        calls = [(call.name, call.arguments) for call in self.tool_calls]
        facts = f"{len(self.token_ids)} tokens, stop reason: {self.stop_reason}, seed: {self.seed}"
        rate = self.timings.decode_rate
        return display.block(
            reasoning if self.reasoning else "",
            display.verbatim(self.text),
            display.table(("tool", "arguments"), calls) if calls else "",
            display.note(f"{facts}, {rate:.0f} tokens/s" if rate and not self.timings.compiling else facts),
        )


@dataclasses.dataclass(frozen=True)
class Piece:
    """What a stream has gained. `text` is empty while a character is incomplete."""

    text: str
    token_ids: list[int]
    index: int = 0  # which of the `n` samples
    reasoning: str = ""
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)
    logprobs: list[float] | None = None
    top_logprobs: list[TopLogprobs] | None = None
    completion: Completion | None = None  # on a sample's last piece


@dataclasses.dataclass(frozen=True)
class Score:
    logprob: float  # of the whole continuation
    token_logprobs: list[float]
    token_ids: list[int]  # those that were scored
    is_greedy: bool  # each of them was the likeliest token
    timings: Timings = dataclasses.field(compare=False, repr=False)

    def _repr_html_(self) -> str:
        cells = [display.Shaded(f"{logprob:.3f}", math.exp(logprob)) for logprob in self.token_logprobs]
        return display.block(
            display.table(("token id", *self.token_ids), [("logprob", *cells)]),
            display.note(f"logprob: {self.logprob:.3f}, greedy: {self.is_greedy}"),
        )


@dataclasses.dataclass(frozen=True)
class Ranked:
    index: int  # among the documents as they were given
    score: float  # the log-odds that it is relevant
    document: str


@dataclasses.dataclass(frozen=True)
class Activity:
    running: int  # sequences
    waiting: int
    held_pages: int  # by sequences. The others are free, or in the prefix cache
    pages: int

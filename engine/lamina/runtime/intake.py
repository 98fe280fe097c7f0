"""From what a user asks for to requests. All checks are made here, on the caller's thread."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lamina.errors import ContextError, LaminaError
from lamina.options import ChatOptions, GenerateOptions, parse
from lamina.options.generate import ScoreOptions
from lamina.options.parsing import with_values
from lamina.results import Completion
from lamina.runtime.adapters import Adapters
from lamina.runtime.answers import Answer, score
from lamina.runtime.engine import Engine
from lamina.runtime.generation import Generation
from lamina.runtime.history import input_id
from lamina.runtime.prefixes import digest
from lamina.runtime.request import SALTED, SHARED, Prompt, Request
from lamina.runtime.selection import Selection
from lamina.runtime.waiting import Job
from lamina.text import Tokenizer
from lamina.text.constraints import Constraints
from lamina.text.tools import ChatTurn


class Intake:
    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        adapters: Adapters,
        prefix_cache: bool,
        chat_defaults: Mapping[str, Any],
    ) -> None:
        self.tokenizer, self.constraints = tokenizer, Constraints(tokenizer)
        self._engine, self._adapters, self._context = engine, adapters, engine.budget.context
        self._prefix_cache, self._chat_defaults = prefix_cache, chat_defaults

    def scope(self, salt: str = "", private: bool = False) -> str:
        """With no prefix cache each call has a scope of its own, so that its samples still share a prompt."""
        if private or not self._prefix_cache:
            return f"{self._engine.seeds.getrandbits(128):x}"
        return SALTED + digest(salt.encode()).hex() if salt else SHARED

    def seeded(self, options: Any) -> Any:
        return (
            with_values(options, seed=self._engine.seeds.getrandbits(32)) if options.seed is None else options
        )

    def settings(self, options: Mapping[str, Any], is_chat: bool) -> GenerateOptions:
        self._engine.check_logits()
        given = self._adapters.by_name(options)
        return (
            parse(ChatOptions, {**self._chat_defaults, **given}) if is_chat else parse(GenerateOptions, given)
        )

    def prompt(self, given: Any, scope: str) -> Prompt:
        """From text, ids, a matrix of input embeddings, or a list of ids and embeddings."""
        embeddings: dict[int, np.ndarray] = {}
        if isinstance(given, str):
            return Prompt(self.tokenizer.encode(given, add_eos=False), embeddings, scope)
        if _is_vector(given):
            given = list(np.asarray(given))
        if not isinstance(given, list | tuple) or not any(map(_is_vector, given)):
            return Prompt(self.tokenizer.check_ids(given), embeddings, scope)
        ids = [
            input_id(np.array(item, np.float32), embeddings, self._engine.budget.width)
            if _is_vector(item)
            else self.tokenizer.check_ids([item])[0]
            for item in given
        ]
        return Prompt(ids, embeddings, scope)

    def answers(self, given: Any, options: GenerateOptions) -> list[Answer]:
        """One for each sample. With `ChatOptions`, what is given is a conversation."""
        start, options = time.perf_counter(), self.seeded(options)
        turn = self._turn(given, options)
        if turn and turn.tools:  # as dicts, which can be saved
            options = with_values(options, tools=turn.tools)
        if options.suffix is not None:
            given = self._infill(given, options.suffix)
        scope = self.scope(options.cache_salt)
        prompt = Prompt(turn.prompt_ids, {}, scope) if turn else self.prompt(given, scope)
        prompt = prompt._replace(adapters=self._adapters.select(options))
        samples = [
            with_values(options, n=None, sample_index=options.sample_index + index)
            for index in range(options.n or 1)
        ]
        answers = [self._answer(prompt, sample, turn, given, index) for index, sample in enumerate(samples)]
        for index, answer in enumerate(answers):
            answer.request.tokenizing, answer.request.follows = time.perf_counter() - start, index > 0
        return answers

    def generating(self, given: Any, options: GenerateOptions) -> Job:
        answers = self.answers(given, options)

        def result() -> Completion | list[Completion]:
            return [answer.completion() for answer in answers] if options.n else answers[0].completion()

        return Job([answer.request for answer in answers], result)

    def each[Made](
        self,
        make: Callable[[Any, GenerateOptions], Made],
        items: Iterable[Any],
        options: Mapping[str, Any],
        is_chat: bool | None = None,
    ) -> Iterator[Made | LaminaError]:
        """An item may also be a dict of `prompt` or `messages`, and options of its own."""
        named = self._adapters.by_name(options)  # once, as it reads every value of an adapter object
        common = functools.cache(functools.partial(self.settings, named))
        for item in items:
            try:
                own = dict(item) if isinstance(item, Mapping) else {}
                if isinstance(item, Mapping) and len(kinds := own.keys() & {"prompt", "messages"}) != 1:
                    raise LaminaError("a request that is a dict needs either a prompt or messages")
                chat = "messages" in own if own else is_conversation(item) if is_chat is None else is_chat
                given = own.pop(*kinds) if own else item
                yield make(given, self.settings({**named, **own}, chat) if own else common(chat))
            except LaminaError as error:
                yield error

    def resuming(self, earlier: Completion, max_tokens: int | None) -> Job:
        if not isinstance(earlier, Completion):
            raise LaminaError(f"resume takes a Completion, not {type(earlier).__name__}")
        if earlier.stop_reason != "length":
            raise LaminaError(f"the completion has ended, with the reason {earlier.stop_reason!r}")
        more = parse(GenerateOptions, {"max_tokens": max_tokens}).max_tokens
        options = with_values(
            earlier.settings, max_tokens=None if more is None else len(earlier.token_ids) + more
        )
        prompt, messages = self.prompt_of(earlier), earlier.state.messages
        answer = self._answer(prompt, options, self._turn(messages, options), messages, 0, earlier)
        return Job([answer.request], answer.completion)

    def prompt_of(self, completion: Completion) -> Prompt:
        if min(completion.prompt_ids) < 0:
            raise LaminaError(
                "a completion does not keep its input embeddings; decode them with a Batch instead"
            )
        self.tokenizer.check_ids(completion.token_ids)
        adapters = self._adapters.select(completion.settings)
        if adapters.digest != completion.state.adapters:
            raise LaminaError("the completion was made with adapters whose names now stand for other values")
        return self.prompt(completion.prompt_ids, completion.state.scope)._replace(adapters=adapters)

    def scorings(self, pairs: Iterable[Any], given: Mapping[str, Any]) -> Iterator[Job | LaminaError]:
        options = parse(ScoreOptions, self._adapters.by_name(given))
        adapters = self._adapters.select(options)
        last, before = None, Prompt([], {}, self.scope(options.cache_salt))
        for pair in pairs:
            try:
                if not isinstance(pair, list | tuple) or len(pair) != 2:
                    raise LaminaError(f"a pair of a context and a continuation is needed, not {pair!r:.40}")
                start, follows = (
                    time.perf_counter(),
                    isinstance(pair[0], str) and isinstance(last, str) and pair[0] == last,
                )
                earlier = before.ids
                before, last = before if follows else self.prompt(pair[0], before.scope), pair[0]
                follows = follows or before.ids == earlier
                request = self._scoring(pair[0], pair[1], before._replace(adapters=adapters))
                request.tokenizing, request.follows = time.perf_counter() - start, follows
                yield Job([request], functools.partial(score, request))
            except LaminaError as error:
                yield error

    def _scoring(self, context: Any, continuation: Any, before: Prompt) -> Request:
        if not isinstance(continuation, str):
            ids, first = before.ids + self.tokenizer.check_ids(continuation), len(before.ids)
        elif isinstance(context, str):
            ids = self.tokenizer.encode(context + continuation, add_eos=False)
            pairs = enumerate(zip(ids, before.ids, strict=False))
            first = next((index for index, (a, b) in pairs if a != b), min(len(ids), len(before.ids)))
        else:
            raise LaminaError(
                "a continuation can be text only if its context is, as they are encoded together"
            )
        if not first:
            raise LaminaError("no token comes before the continuation's first, so nothing predicts it")
        return Request(self._fitting(before._replace(ids=ids)), first - 1, len(ids) - 1)

    def all_logits(self, given: Any, adapters: Selection) -> Job:
        prompt = self._fitting(self.prompt(given, self.scope()))._replace(adapters=adapters)
        request = Request(prompt, 0, len(prompt.ids))
        request.logits = np.empty((len(prompt.ids), len(self.tokenizer)), np.float32)
        return Job([request], lambda: request.logits)

    def _infill(self, prefix: Any, suffix: str) -> Any:
        if isinstance(prefix, str):
            return self.tokenizer.apply_infill(prefix, suffix)
        markers = set(self.tokenizer.apply_infill("", ""))
        if is_conversation(prefix) or not markers <= set(self.tokenizer.check_ids(prefix)):
            raise LaminaError("suffix needs a prompt that is text, or the ids that apply_infill made of it")
        return prefix

    def _turn(self, messages: Any, options: GenerateOptions) -> ChatTurn | None:
        if isinstance(options, ChatOptions):
            return ChatTurn(self.tokenizer, messages, options, options.template_arguments or {})
        return None

    def _answer(
        self, prompt: Prompt, options: GenerateOptions, turn: ChatTurn | None, given: Any, index: int,
        earlier: Completion | None = None,
    ) -> Answer:  # fmt: skip
        self._fitting(prompt, options.truncate_prompt)
        if options.self_extend > 1:
            self._engine.check_shift("self_extend")
        stop_reasons: dict[int, Any] = dict(turn.stop_reasons if turn else self.tokenizer.stop_reasons)
        if options.suffix is not None:
            stop_reasons = self.tokenizer.infill_stop_reasons
        turn_ends = tuple(self.tokenizer.chat_stops) if turn else ()
        if options.ignore_eos:
            stop_reasons, turn_ends = {}, ()
        for reason, texts in (("turn", turn_ends), ("stop", options.stop)):
            for text in texts:
                if (token := self.tokenizer.control_tokens.get(text)) is not None:  # it has no text to match
                    stop_reasons.setdefault(token, reason)
        visible = [token for token in prompt.ids if token >= 0] if prompt.embeddings else prompt.ids
        matcher = self.constraints.compile(turn.constraint if turn else options, visible, options.ignore_eos)
        constraints = [part for part in (matcher, turn and turn.new_budget()) if part]
        request = Generation(
            prompt, options, self.tokenizer, self._context, stop_reasons, constraints, turn_ends
        )
        if earlier:
            request.continue_from(earlier)
        if turn:
            return Answer(
                request, index, turn.reader(hash((options.seed, options.sample_index))), list(given)
            )
        return Answer(request, index)

    def _fitting(self, prompt: Prompt, may_be_cut: bool = False) -> Prompt:
        self._engine.check_logits()
        if not prompt.ids:
            raise LaminaError("the prompt is empty, and the model has no token to start from")
        if len(prompt.ids) > self._context and not may_be_cut:
            raise ContextError(  # LiteLLM and LangChain look for "prompt is too long"
                f"{self._engine.name}: the prompt is too long: it has {len(prompt.ids)} tokens, but the "
                f"context holds {self._context}; shorten it, or load the model with a larger context"
            )
        return prompt


def is_conversation(given: Any) -> bool:
    return isinstance(given, Sequence) and len(given) > 0 and isinstance(given[0], Mapping)


def _is_vector(item: Any) -> bool:
    return getattr(item, "ndim", 0) > 0 and "float" in str(item.dtype)


def listed(items: Any, what: str) -> Iterable[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise LaminaError(f"a list of {what} is needed, not a single {type(items).__name__}")
    return items


def refuse_errors[Made](jobs: Iterable[Made | LaminaError]) -> Iterator[Made]:
    for index, job in enumerate(jobs):
        if isinstance(job, LaminaError):
            raise type(job)(f"request {index}: {job}") from job.__cause__
        yield job

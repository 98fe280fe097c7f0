"""One turn of the assistant: all that a chat needs besides the model."""

import hashlib
import random
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

from lamina.errors import LaminaError
from lamina.options.constraints import GRAMMAR_KINDS, ConstraintOptions
from lamina.text.constraints import lark_of
from lamina.text.messages import Message, check_messages
from lamina.text.tokenizer import Tokenizer
from lamina.text.tools.budget import Budget
from lamina.text.tools.definitions import Toolbox
from lamina.text.tools.detection import call_format, reasoning_format
from lamina.text.tools.formats import ID_LENGTH
from lamina.text.tools.grammar import ReplyGrammar
from lamina.text.tools.markers import Markers
from lamina.text.tools.plan import Plan, Start
from lamina.text.tools.prompt import fitted, prompt_ids, start_of
from lamina.text.tools.reader import Reader

_REASONING_SWITCHES = ("enable_thinking", "thinking")  # a template reads one or the other


class ChatTurn:
    """`options` has the fields of both `ToolOptions` and `ConstraintOptions`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        messages: Sequence[Message],
        options: Any,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self._tokenizer, self._options = tokenizer, options
        arguments = dict(template_arguments or {})
        if taken := arguments.keys() & {"messages", "self"}:
            raise LaminaError(f"template_arguments cannot set {min(taken)}")
        toolbox = Toolbox.of(options)
        reasoning = reasoning_format(tokenizer, tools=bool(toolbox.offered))
        messages = [fitted(message, reasoning) for message in check_messages(messages)]
        if options.reasoning is not None:
            arguments |= dict.fromkeys(_REASONING_SWITCHES, options.reasoning)
        calls = call_format(tokenizer, arguments) if toolbox.offered else None
        if calls:
            arguments["tools"] = toolbox.offered
        self.prompt_ids = prompt_ids(tokenizer, messages, calls, arguments)
        if not reasoning and (options.reasoning or options.reasoning_budget is not None):
            name = "reasoning" if options.reasoning else "reasoning_budget"
            raise LaminaError(f"{name} cannot be used: the chat template has no known markers for reasoning")

        patterns = [pattern for form in (calls, reasoning) if form for pattern in form.patterns]
        markers = Markers(tokenizer.control_tokens, patterns)
        start = start_of(tokenizer, self.prompt_ids, messages[-1], reasoning, markers)
        if reasoning and options.reasoning is False and start is Start.IN_REASONING:  # it has no switch
            self.prompt_ids += tokenizer.encode(reasoning.close, add_bos=False, special=True)
            start = Start.AFTER_REASONING
        self._plan = Plan(toolbox, calls, reasoning, markers, start)
        self.tools, self.stop_reasons = toolbox.offered, self._stop_reasons()
        self.constraint = self._constraint()
        self.budget = self.new_budget()

    def reader(self, seed: int) -> Reader:
        """A reader for one reply. The seed and the prompt decide the ids of its calls."""
        return Reader(self._plan, self.stop_reasons, self._call_ids(seed))

    def new_budget(self) -> Budget | None:
        """A budget for one reply, or None if reasoning needs no limit. `budget` is one of these."""
        limit = self._options.reasoning_budget
        return Budget(self._tokenizer, self._plan, limit) if limit is not None and self._may_reason else None

    @property
    def _may_reason(self) -> bool:
        is_ahead = self._plan.start in (Start.FRESH, Start.IN_REASONING)
        return bool(self._plan.reasoning) and is_ahead and self._options.reasoning is not False

    def _stop_reasons(self) -> Mapping[int, str]:
        tokenizer, plan = self._tokenizer, self._plan
        reasons: dict[int, str] = dict(tokenizer.stop_reasons)
        if plan.messages:
            reasons.pop(tokenizer.control_tokens.get(plan.messages.close, -1), None)
        if plan.calls and plan.calls.stop:
            for token in tokenizer.encode(plan.calls.stop, add_bos=False, special=True):
                if tokenizer.piece(token) == plan.calls.stop:
                    reasons[token] = "turn"
        return reasons

    def _constraint(self) -> ConstraintOptions:
        plan = self._plan
        given = {field.name: getattr(self._options, field.name) for field in fields(ConstraintOptions)}
        has_grammar = any(given[kind] is not None for kind in GRAMMAR_KINDS)
        bars_reasoning = plan.reasoning and plan.start is Start.FRESH and self._options.reasoning is False
        if not (plan.calls or bars_reasoning or (has_grammar and self._may_reason)):
            return ConstraintOptions(**given)
        answer = lark_of(self._options, self._tokenizer)
        stop = plan.calls.stop if plan.calls else ""
        if stop in map(self._tokenizer.piece, self._tokenizer.stop_reasons):  # every grammar may end in those
            stop = ""
        lark = ReplyGrammar(plan, answer, self._may_reason, stop).lark()
        given.update(dict.fromkeys(GRAMMAR_KINDS), lark=lark)
        return ConstraintOptions(**given)

    def _call_ids(self, seed: int) -> Iterator[str]:
        # With the prompt, so that a conversation under one seed does not repeat an id.
        draws = random.Random(hashlib.sha256(repr((seed, self.prompt_ids)).encode()).digest())
        while True:
            yield "".join(draws.choices(string.ascii_letters + string.digits, k=ID_LENGTH))

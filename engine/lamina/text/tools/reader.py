"""Sorting a reply into text, reasoning and calls, as it arrives."""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

from lamina.text.tools.definitions import NAME_CHARACTER
from lamina.text.tools.formats import CallFormat, ReasoningFormat, pieces
from lamina.text.tools.markers import SIGN
from lamina.text.tools.notations import parse_json
from lamina.text.tools.plan import Plan, Start
from lamina.text.tools.rules import SPACE
from lamina.text.tools.tape import Mismatch, Reading, Tape
from lamina.tool_call import ToolCall

_BRACKETED = re.compile(r"<[^<>$]+>|\[[A-Z_]+\]")


@dataclass(frozen=True)
class Delta:
    """What a reply has gained. A call is given once it is complete."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class Reader:
    """Reads one reply. Made by `ChatTurn.reader`."""

    def __init__(self, plan: Plan, stop_tokens: Container[int], call_ids: Iterator[str]) -> None:
        self._plan, self._stop_tokens, self._call_ids = plan, stop_tokens, call_ids
        self._tape = Tape(plan.markers)
        self._text = _Channel(trim_start=plan.start is Start.AFTER_REASONING, hold_end=bool(plan.calls))
        self._thought = _Channel(trim_start=True, hold_end=True)
        self._calls: list[ToolCall] = []
        self._reading = self._read()

    def push(self, token_ids: Sequence[int], text: str) -> Delta:
        """Takes tokens and the text that they decoded to. A control token comes by itself."""
        if self._plan.calls and token_ids and token_ids[-1] in self._stop_tokens:
            text = text.removesuffix(self._plan.calls.stop)  # Gemma's is not a control token
        signs = self._plan.markers.signs
        self._tape.feed(text + "".join(signs[token] for token in token_ids if token in signs))
        next(self._reading, None)
        return self._delta()

    def finish(self) -> Delta:
        """Releases what was held back because it might have become a marker or a call."""
        self._tape.closed = True
        next(self._reading, None)
        self._text.release()
        return self._delta()

    def _delta(self) -> Delta:
        calls, self._calls = self._calls, []
        return Delta(self._text.drain(), self._thought.drain(), calls)

    def _read(self) -> Reading[None]:
        plan, tape = self._plan, self._tape
        reasoning, form = plan.reasoning, plan.calls
        headers = reasoning.headers if reasoning else {}
        openers = [*headers, *([reasoning.open] if reasoning else []), *(form.openers if form else [])]
        if reasoning and plan.start is Start.IN_REASONING:
            yield from self._read_reasoning(reasoning)
        elif plan.start is Start.IN_ANSWER or not openers:
            yield from self._read_text()
        while not tape.exhausted:
            space = yield from tape.run(SPACE)
            opener = yield from tape.peek(openers)
            if opener is None:
                self._text.add(space)
                yield from self._read_text()
            elif reasoning and opener == reasoning.open:
                yield from tape.take(opener)
                yield from self._read_reasoning(reasoning)
            elif opener in headers:
                yield from tape.stream_until([headers[opener]], lambda _: None)
                if (
                    (yield from tape.take(headers[opener]))
                    and reasoning
                    and reasoning.answer.startswith(opener)
                ):
                    yield from self._read_text()
            elif form:
                yield from self._read_calls(form, space)

    def _read_reasoning(self, form: ReasoningFormat) -> Reading[None]:
        yield from self._tape.stream_until([form.close], self._thought.add)
        yield from self._tape.take(form.close)
        self._text.trim_start = not form.headers

    def _read_text(self) -> Reading[None]:
        yield from self._tape.stream_until(self._plan.text_endings, self._text.add)
        if self._plan.messages:
            yield from self._tape.take(self._plan.messages.close)

    def _read_calls(self, form: CallFormat, space: str) -> Reading[None]:
        tape = self._tape
        tape.passed[:] = [space]
        try:
            yield from self._match(form, pieces(form.begin), {})
            yield from self._read_call(form)
            while form.end and not (yield from tape.take(form.end)):
                yield from self._match(form, pieces(form.separator), {})
                yield from self._read_call(form)
            yield from tape.run(SPACE)
            if form.stop:
                yield from tape.take(form.stop)
        except Mismatch:
            text = "".join(tape.passed)
            for marker in _BRACKETED.findall(" ".join(form.patterns)):
                text = text.replace(self._plan.markers.signed(marker), "")
            self._text.add(text)
            yield from self._read_text()

    def _read_call(self, form: CallFormat) -> Reading[None]:
        patterns = {pieces(pattern)[0]: pieces(pattern)[1:] for pattern in form.calls}
        holes: dict[str, str] = {}
        yield from self._tape.run(SPACE)
        yield from self._match(form, patterns[(yield from self._tape.expect(*patterns))], holes)
        parse_json(holes["$arguments"])
        self._calls.append(ToolCall(next(self._call_ids), holes["$name"], holes["$arguments"]))
        self._text.forget_held()
        yield from self._tape.run(SPACE)
        self._tape.passed.clear()

    def _match(self, form: CallFormat, parts: Sequence[str], holes: dict[str, str]) -> Reading[None]:
        tape, schemas = self._tape, self._plan.toolbox.schemas
        for part in parts:
            if part == "~":
                yield from tape.run(SPACE)
            elif part in ("$name", "$id"):
                holes[part] = yield from tape.run(NAME_CHARACTER)
                if holes["$name"] not in schemas:
                    raise Mismatch
            elif part == "$arguments":
                holes[part] = yield from form.notation.read(tape, schemas[holes["$name"]])
            elif part[0] != "(":
                yield from tape.expect(part)
            elif (yield from tape.peek(pieces(part[1:-1])[:1])):
                yield from self._match(form, pieces(part[1:-1]), holes)


class _Channel:
    """Gathers text, less the whitespace that only sets it off from a marker."""

    def __init__(self, trim_start: bool, hold_end: bool) -> None:
        self.trim_start, self._hold_end = trim_start, hold_end
        self._ready: list[str] = []
        self._held: list[str] = []

    def add(self, text: str) -> None:
        text = SIGN.sub("", text)
        if self.trim_start:
            text = text.lstrip()
            self.trim_start = not text
        if kept := text.rstrip() if self._hold_end else text:
            self.release()
            self._ready.append(kept)
        self._held.append(text[len(kept) :])

    def release(self) -> None:
        self._ready += self._held
        self.forget_held()

    def forget_held(self) -> None:
        self._held.clear()

    def drain(self) -> str:
        text, self._ready = "".join(self._ready), []
        return text

"""How each family of models writes calls and reasoning.

In a pattern, `$name`, `$id` and `$arguments` are holes, `~` is any short run of whitespace, and a part in
parentheses may be left out. All else is literal, and a pattern is known by the literal that it begins with.
"""
# ruff: noqa: RUF001

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

from lamina.text.tools.notations import Gemma, Json, Notation, Tags

ID_LENGTH = 9  # Mistral's templates take no other, and the rest take any
ID = f"[A-Za-z0-9]{{{ID_LENGTH}}}"


@cache
def pieces(pattern: str) -> tuple[str, ...]:
    return tuple(filter(None, re.split(r"(~|\$name|\$id|\$arguments|\(.*?\))", pattern)))


@dataclass(frozen=True)
class CallFormat:
    calls: tuple[str, ...]  # the ways to write one call, of which the template uses the first
    notation: Notation = field(default_factory=Json)
    begin: str = ""  # before the first call
    separator: str = ""
    end: str = ""  # after the last
    stop: str = ""  # the token with which the model then hands over
    header: str = ""  # if given, a reply has one call at most, which begins a message as this does
    unlisted: bool = False  # the template leaves it to the system prompt to list the tools

    @property
    def openers(self) -> list[str]:
        return [pieces(pattern)[0] for pattern in ([self.begin] if self.begin else self.calls)]

    @property
    def patterns(self) -> list[str]:
        return [self.begin, *self.calls, self.separator, self.end, self.stop, self.notation.example]


@dataclass(frozen=True)
class ReasoningFormat:
    open: str
    close: str
    sign: str = ""  # what shows in the source of a template that uses this format, if `close` does not
    # The rest is for a reply that is a series of messages, each of which `close` ends.
    next_message: str = ""
    answer: str = ""
    preamble: str = ""  # opens a remark to the user before a call
    headers: Mapping[str, str] = field(default_factory=dict)  # how each part of a header begins and ends

    @property
    def patterns(self) -> list[str]:
        return [self.open, self.close, self.next_message, self.answer, self.preamble]


def _deepseek(call: str) -> CallFormat:
    call = f"<｜tool▁call▁begin｜>{call}~<｜tool▁call▁end｜>"
    return CallFormat((call,), begin="<｜tool▁calls▁begin｜>", end="<｜tool▁calls▁end｜>", unlisted=True)


def _dsml(section: str) -> CallFormat:
    return CallFormat(
        ('<｜DSML｜invoke name="$name">~$arguments</｜DSML｜invoke>',),
        Tags('<｜DSML｜parameter name="', '" string="true">', '" string="false">', "</｜DSML｜parameter>"),
        begin=f"<｜DSML｜{section}>",
        end=f"</｜DSML｜{section}>",
    )


_LLAMA_OPENINGS = (
    '{"name":',
    '{\n    "name":',
    '{"type": "function",~"name":',
    '{\n    "type": "function",~"name":',
    '<|python_tag|>~{~("type": "function",)~"name":',
)
_HARMONY_BODY = "~(<|constrain|>)(json)<|message|>$arguments"

CALL_FORMATS = {
    "Hermes": CallFormat(('<tool_call>~{~"name":~"$name",~"arguments":~$arguments~}~</tool_call>',)),
    "Qwen3-Coder": CallFormat(
        ("<tool_call>~<function=$name>~$arguments</function>~</tool_call>",),
        Tags("<parameter=", ">\n", ">\n", "</parameter>", margin="\n"),
    ),
    "Llama 3": CallFormat(
        tuple(f'{opening}~"$name",~"parameters":~$arguments~}}' for opening in _LLAMA_OPENINGS),
        stop="<|eom_id|>",
        header="<|end_header_id|>",
    ),
    "Mistral Nemo": CallFormat(
        ('{"name":~"$name",~"arguments":~$arguments(,~"id":~"$id")}',),
        begin="[TOOL_CALLS]~[",
        separator=",",
        end="]",
    ),
    "Mistral": CallFormat(("[TOOL_CALLS]$name([CALL_ID]$id)[ARGS]$arguments",)),
    "DeepSeek R1": _deepseek("function<｜tool▁sep｜>$name\n```json\n$arguments\n```"),
    "DeepSeek V3.1": _deepseek("$name<｜tool▁sep｜>$arguments"),
    "DeepSeek V3.2": _dsml("function_calls"),
    "DeepSeek V4": _dsml("tool_calls"),
    "Gemma 4": CallFormat(
        ("<|tool_call>~call:$name$arguments<tool_call|>",), Gemma(), stop="<|tool_response>"
    ),
    "gpt-oss": CallFormat(
        (
            f"to=functions.$name<|channel|>commentary{_HARMONY_BODY}",
            f"<|channel|>commentary to=functions.$name{_HARMONY_BODY}",
        ),
        stop="<|call|>",
        header="<|start|>assistant",
    ),
}

REASONING_FORMATS = (
    ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        sign="<|channel|>final",
        next_message="<|start|>assistant",
        answer="<|channel|>final~(<|constrain|>json)<|message|>",
        preamble="<|channel|>commentary<|message|>",
        headers={"<|start|>": "assistant", "<|channel|>": "<|message|>"},
    ),
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<|channel>thought", "<channel|>"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
)

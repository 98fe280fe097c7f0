"""Chat templates, in the dialect of Jinja that transformers gives them."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from lamina.errors import LaminaError
from lamina.text.sandbox import Sandbox, render

MAX_SOURCE_CHARACTERS = 2**18


class ChatTemplate:
    def __init__(self, source: str, name: str) -> None:
        self._name = name
        if len(source) > MAX_SOURCE_CHARACTERS:
            raise self._error("is too long", f"the limit is {MAX_SOURCE_CHARACTERS:,} characters")
        extensions = [loopcontrols, _GenerationTag]
        sandbox = Sandbox({"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        sandbox.globals.update(raise_exception=_refuse, strftime_now=_format_now)
        try:
            self._template = sandbox.load(source)
        except TemplateSyntaxError as error:
            raise self._error(f"is broken at line {error.lineno}", error.message) from error
        except (SyntaxError, RecursionError) as error:  # from compiling the Python that Jinja writes
            raise self._error("is broken", error) from error

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return render(self._template, variables)
        except _Refusal as error:
            raise self._error("refuses these messages", error) from error
        except Exception as error:  # a template can provoke any of Python's errors
            raise self._error(f"failed at line {_line_of(error)}", str(error) or repr(error)) from error

    def _error(self, event: str, cause: object) -> LaminaError:
        return LaminaError(f"{self._name}: the chat template {event}: {' '.join(str(cause).split())}")


class _Refusal(Exception):
    """The template's own verdict on a conversation."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _line_of(error: Exception) -> int:
    # Jinja puts a frame into the traceback for each line of the template that was running.
    line, traceback = 1, error.__traceback__
    while traceback:
        if traceback.tb_frame.f_code.co_filename == "<template>":
            line = traceback.tb_lineno
        traceback = traceback.tb_next
    return line


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which no model saw in training.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )

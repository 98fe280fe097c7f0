"""What the output must look like."""

import dataclasses
import functools
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, PydanticUserError, model_validator
from pydantic.dataclasses import dataclass

from lamina.errors import LaminaError
from lamina.home import expanded

GRAMMAR_KINDS = ("grammar", "lark", "regex", "choices", "json_schema")
MAX_GRAMMAR_SIZE = 2**20  # characters


def _text(value: Any) -> Any:
    """Only a path object names a file, so options that come as JSON can never read one."""
    if not isinstance(value, os.PathLike):
        return value
    try:
        with expanded(value).open(encoding="utf-8-sig") as file:
            return sys.intern(file.read(MAX_GRAMMAR_SIZE + 1))  # one copy for any number of requests
    except OSError as error:
        raise LaminaError(f"cannot read {os.fspath(value)!r}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise LaminaError(f"cannot read {os.fspath(value)!r}: it is not UTF-8") from None


def schema_text(schema: Any) -> Any:
    """A dict, a boolean, a pydantic class or a file as JSON text. Anything else is left as it is."""
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return _schema_of_class(schema)
    if not isinstance(schema, Mapping | bool):
        return _text(schema)
    try:
        plain = schema if isinstance(schema, bool) else dict(schema)
        return sys.intern(json.dumps(plain, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise LaminaError(f"json_schema cannot be written as JSON: {error}") from None


@functools.lru_cache(maxsize=64)
def _schema_of_class(model: type[BaseModel]) -> str:
    try:
        schema = model.model_json_schema()
    except PydanticUserError as error:
        raise LaminaError(f"json_schema: {model.__name__}: {error.message.splitlines()[0]}") from None
    # pydantic would throw away fields that a class lacks, so no tokens are spent on them.
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema_text(schema)


@dataclass(frozen=True, kw_only=True)
class ConstraintOptions:
    grammar: Annotated[str | None, BeforeValidator(_text)] = None
    """A grammar in llama.cpp's GBNF that the output must match. On the command line, also @file."""
    lark: Annotated[str | None, BeforeValidator(_text)] = None
    """A grammar in llguidance's Lark that the output must match. On the command line, also @file."""
    regex: str | None = None
    """A regular expression that the whole output must match."""
    choices: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """The output is exactly one of these texts."""
    json_schema: Annotated[str | None, BeforeValidator(schema_text)] = None
    """A JSON Schema that the output must meet; {} allows any JSON. On the command line, also @file."""
    scripts: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Allow letters of only these Unicode scripts, such as Latin or Han."""

    @model_validator(mode="after")
    def _check_one_grammar(self) -> Self:
        given = [kind for kind in GRAMMAR_KINDS if getattr(self, kind) is not None]
        if len(given) > 1:
            raise LaminaError(f"{given[0]} and {given[1]} cannot be used together")
        return self

    def with_named_files(self) -> Self:
        """For the command line, where `@path` stands for a file. No grammar or schema starts with `@`."""
        texts = {kind: getattr(self, kind) or "" for kind in ("grammar", "lark", "json_schema")}
        files: dict[str, Any] = {kind: Path(text[1:]) for kind, text in texts.items() if text.startswith("@")}
        return dataclasses.replace(self, **files)

"""The commands that take text."""

import contextlib
import dataclasses
import io
import sys
from collections.abc import Generator, Iterator
from typing import Any

import lamina
from lamina.cli.parameters import Generating, Json, Loading, Model, decoded, print_json, text_or_input
from lamina.options import GenerateOptions, LoadOptions
from lamina.results import Completion, Piece


def generate(
    model: Model,
    prompt: str | None = None,
    *,
    json: Json = False,
    generating: Generating = GenerateOptions(),
    loading: Loading = LoadOptions(),
) -> None:
    """Continue a text.

    Parameters
    ----------
    prompt
        Default: standard input.
    """
    prompt = text_or_input(prompt)
    with lamina.load(model, **vars(loading)) as llm:
        _show(llm.stream(prompt, **vars(generating)), json)


def chat(
    model: Model,
    prompt: str | None = None,
    *,
    system: str | None = None,
    json: Json = False,
    generating: Generating = GenerateOptions(),
    loading: Loading = LoadOptions(),
) -> None:
    """Answer one prompt, or hold a conversation.

    Parameters
    ----------
    prompt
        Default: a turn for each line of standard input. Ctrl-C drops a turn, and Ctrl-D leaves.
    system
        A system prompt.
    """
    messages: list[Any] = [] if system is None else [{"role": "system", "content": system}]
    interactive = prompt is None and sys.stdin.isatty()
    lines = _typed_lines() if interactive else (decoded(line).rstrip("\r\n") for line in sys.stdin.buffer)
    with lamina.load(model, **vars(loading)) as llm:
        for text in filter(str.strip, lines) if prompt is None else [prompt]:
            asked = [*messages, {"role": "user", "content": text}]
            try:
                reply = _show(llm.stream(llm.tokenizer.apply_chat(asked), **vars(generating)), json)
                messages = [*asked, {"role": "assistant", "content": reply.text}]
            except (KeyboardInterrupt, lamina.LaminaError) as error:
                if not interactive:
                    raise
                print(f"\n[turn dropped] {error}", file=sys.stderr)


def tokenize(
    model: Model,
    text: str | None = None,
    *,
    special: bool = False,
    add_bos: bool | None = None,
    pieces: bool = False,
    json: Json = False,
    loading: Loading = LoadOptions(),
) -> None:
    """Print a text's token ids.

    Parameters
    ----------
    text
        Default: standard input.
    special
        Read the spelling of a control token as that token.
    add_bos
        Default: as the file says. To leave it out, give --add-bos=false.
    pieces
        Print each id on a line, with its text.
    """
    tokenizer = lamina.Tokenizer.load(model, loading.overrides)
    ids = tokenizer.encode(text_or_input(text), add_bos, special)
    if json:
        print_json([{"id": token, "piece": tokenizer.piece(token)} for token in ids] if pieces else ids)
    elif pieces:
        print("\n".join(f"{token}\t{tokenizer.piece(token)!r}" for token in ids))
    else:
        print(*ids)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)
    if isinstance(sys.stdin, io.TextIOWrapper):  # a stray byte then costs a turn, not the conversation
        sys.stdin.reconfigure(errors="surrogateescape")
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")


def _show(pieces: Generator[Piece, None, None], json: bool) -> Completion:
    with contextlib.closing(pieces):
        for piece in pieces:
            if not json:
                print(piece.text, end="\n" if piece.completion else "", flush=True)
    completion = piece.completion
    assert completion
    if json:
        print_json(dataclasses.asdict(completion))
    elif completion.stop_reason == "length" and len(completion.token_ids) != completion.settings.max_tokens:
        print(
            "lamina: the output stopped because the context is full; --context sets its size", file=sys.stderr
        )
    return completion

"""The commands that take text."""

import contextlib
import dataclasses
import io
import sys
from collections.abc import Generator, Iterator
from typing import Any

import lamina
from lamina.cli.parameters import (
    Chatting,
    Generating,
    GivenChatOptions,
    Json,
    Loading,
    Model,
    Profiled,
    Timed,
    decoded,
    load_tokenizer,
    print_json,
    text_or_input,
)
from lamina.options import GenerateOptions, LoadOptions
from lamina.results import Completion, Piece


def generate(
    model: Model,
    prompt: str | None = None,
    *,
    json: Json = False,
    profile: Profiled = False,
    timings: Timed = False,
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
    with _load(model, loading, generating) as llm, _profiling(llm, profile):
        _show(llm.stream(prompt, **vars(generating.with_named_files())), json, timings, generating.n)


def chat(
    model: Model,
    prompt: str | None = None,
    *,
    system: str | None = None,
    json: Json = False,
    profile: Profiled = False,
    timings: Timed = False,
    generating: Chatting = GivenChatOptions(),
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
    with _load(model, loading, generating) as llm, _profiling(llm, profile):
        for text in filter(str.strip, lines) if prompt is None else [prompt]:
            asked = [*messages, {"role": "user", "content": text}]
            try:
                reply = _show(llm.stream(asked, **generating.given()), json, timings, generating.n)
                messages = [*asked, reply.message]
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
    tokenizer = load_tokenizer(model, loading)
    ids = tokenizer.encode(text_or_input(text), add_bos, special)
    if json:
        print_json([{"id": token, "piece": tokenizer.piece(token)} for token in ids] if pieces else ids)
    elif pieces:
        print("\n".join(f"{token}\t{tokenizer.piece(token)!r}" for token in ids))
    else:
        print(*ids)


def _load(model: str, loading: LoadOptions, generating: GenerateOptions) -> lamina.LLM:
    """In --lora and --control, a path will do for a name."""
    files = loading.adapter_files(generating.lora, generating.control)
    return lamina.load(model, **vars(loading) | {"adapters": files})


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)
    if isinstance(sys.stdin, io.TextIOWrapper):  # a stray byte then costs a turn, not the conversation
        sys.stdin.reconfigure(errors="surrogateescape")
    with contextlib.suppress(EOFError):
        while True:
            try:
                yield input("> ")
            except KeyboardInterrupt:  # drops the line, as in a shell
                print()


@contextlib.contextmanager
def _profiling(llm: lamina.LLM, wanted: bool) -> Iterator[None]:
    with llm.profile() if wanted else contextlib.nullcontext() as profile:
        yield
    if profile:
        print(profile, file=sys.stderr)


def _show(pieces: Generator[Piece], json: bool, timings: bool, samples: int | None) -> Completion:
    """The first sample is printed as it comes, and the others after it. Reasoning goes to standard error."""
    ended: dict[int, Completion] = {}
    with contextlib.closing(pieces):
        for piece in pieces:
            if piece.completion:
                ended[piece.index] = piece.completion
            if not json and not piece.index:
                _print(piece, "\n" if piece.completion else "")
    completions = [ended[index] for index in sorted(ended)]
    if json:
        records = [dataclasses.asdict(completion) for completion in completions]
        print_json(records if samples else records[0])
    else:
        _print_the_rest(completions)
    for completion in completions if timings else ():
        print(_timing_line(completion), file=sys.stderr)
    return completions[0]


def _print_the_rest(completions: list[Completion]) -> None:
    for completion in completions[1:]:
        print("---")
        _print(completion, "\n")
    if any(c.stop_reason == "length" and len(c.token_ids) != c.settings.max_tokens for c in completions):
        print(
            "lamina: the output stopped because the context is full; see --context and --context-shift",
            file=sys.stderr,
        )
    if dropped := completions[0].dropped:
        print(
            f"lamina: tokens {dropped[0]} to {dropped[1] - 1} were dropped from the context", file=sys.stderr
        )


def _timing_line(completion: Completion) -> str:
    spent = completion.timings
    rate = f", {spent.decode_rate:.1f} tokens/s" if spent.decode_rate else ""
    return (
        f"prompt: {len(completion.prompt_ids)} tokens, {spent.prefill:.3f} s; "
        f"output: {len(completion.token_ids)} tokens in {spent.passes} passes{rate}; "
        f"drafted: {spent.drafted_tokens}, accepted: {spent.accepted_tokens}, {spent.drafting:.3f} s; "
        f"compiling: {spent.compiling:.1f} s"
    )


def _print(output: Piece | Completion, end: str) -> None:
    print(output.reasoning, end="", file=sys.stderr, flush=True)
    calls = "".join(f"\n{call.name}({call.arguments})" for call in output.tool_calls)
    print(output.text + calls, end=end, flush=True)

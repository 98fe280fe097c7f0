"""The tokenizer that users hold."""

import itertools
import os
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

from lamina.errors import LaminaError
from lamina.text.chat import Chat
from lamina.text.codec import build_codec
from lamina.text.messages import Message
from lamina.text.quoting import quote, unquote
from lamina.text.spellings import Spellings
from lamina.text.streaming import StreamDecoder, TokenTable
from lamina.text.vocabulary import TEXTLESS, TokenType, Vocabulary
lazy from lamina.loading.tokenizer_source import open_tokenizer, replace_tokenizer
lazy from lamina.options import parse
lazy from lamina.options.text import TextOptions

# What follows the middle when a file or a sample ends, besides the tokens that end any text.
_AFTER_INFILL = {"<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|repo_name|>", "<repo_name>", "<reponame>"}
_AFTER_INFILL |= {"<|file_sep|>", "<file_sep>", "<|file_separator|>"}


class Tokenizer:
    """A model's tokenizer and chat template, built from GGUF metadata. `name` is the file, for errors."""

    def __init__(self, metadata: Mapping[str, Any], name: str, options: TextOptions | None = None) -> None:
        metadata = _with_options(metadata, name, options) if options else metadata
        self._vocabulary = vocabulary = Vocabulary(metadata, name)
        self._codec = codec = build_codec(vocabulary)
        self._table = TokenTable(vocabulary, codec, special=False)
        self._special_table = TokenTable(vocabulary, codec, special=True)
        self._add_bos = vocabulary.flag("add_bos_token", codec.add_bos and "bos" in vocabulary.roles)
        # Early Gemma 4 files say not to, and the model then answers badly.
        self._add_bos |= vocabulary.setting("model", str) == "gemma4" and "bos" in vocabulary.roles
        self._add_eos = vocabulary.flag("add_eos_token", codec.add_eos) and "eos" in vocabulary.roles
        self._space_after_control = metadata.get("tokenizer.lamina.space_after_control", True)

        control = {vocabulary.tokens[token]: token for token in vocabulary.control_ids}
        user_defined = vocabulary.ids_of(TokenType.USER_DEFINED)
        self.control_tokens = control  # the id of each, by its spelling
        self._control = Spellings(control)
        self._user_defined = Spellings({self.piece(token): token for token in user_defined})
        # Phi-3's chat tokens swallow the whitespace after them, which GGUF does not record.
        self._swallow_spaces: set[int] = set()
        if metadata.get("general.architecture") == "phi3" and codec.space_prefix:
            self._swallow_spaces = {
                control[text] for text in control.keys() - {"<unk>", "<s>", "<|endoftext|>"}
            }

        self.bos_id = vocabulary.roles.get("bos")
        self.eos_id = vocabulary.roles.get("eos")
        self.stop_reasons = vocabulary.stop_reasons()
        self.suppressed = []  # ids that are never drawn
        if vocabulary.setting("suppress_tokens", list):
            self.suppressed = [
                vocabulary.check_id(token) for token in vocabulary.array("suppress_tokens", int)
            ]

        self._chat = Chat(vocabulary, self._control, options.chat_template if options else None)
        self.chat_template = self.template_source(tools=False)
        # The strings that end a reply, where the template's turns do not end in a stop token.
        self.chat_stops = [stop for stop in self._chat.stops if control.get(stop) not in self.stop_reasons]
        if (eot := vocabulary.roles.get("eot")) is not None and self.token_bytes(eot) == b"\n\n":
            del self.stop_reasons[eot]  # RWKV's: a blank line ends a turn, but not a plain completion
            self.chat_stops = list(dict.fromkeys([*self.chat_stops, "\n\n"]))

    @classmethod
    def load(
        cls, source: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None, **options: Any
    ) -> Self:
        """Reads a GGUF file, a folder, a tokenizer's file or a repo on the hub, and none of its weights."""
        text_options = _parsed(options) if options else None
        checkpoint = open_tokenizer(source, overrides)
        return cls(checkpoint.metadata, checkpoint.name, text_options)

    def __len__(self) -> int:
        return len(self._vocabulary.tokens)

    def encode(
        self, text: str, add_bos: bool | None = None, special: bool = False, add_eos: bool | None = None
    ) -> list[int]:
        """None does as the file says, except that `add_bos=False` leaves out EOS too.

        With `special`, a control token's spelling gives its id.
        """
        _check_text(text)
        ids = self._with_bos(self._encode_parts(self._control.split(text) if special else [text]), add_bos)
        if (self._add_eos and add_bos is not False) if add_eos is None else add_eos:
            if self.eos_id is None:
                raise self._vocabulary.error(
                    "cannot add an EOS token: tokenizer.ggml.eos_token_id is missing"
                )
            ids.append(self.eos_id)
        return ids

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """Control tokens print nothing, or with `special` their spelling."""
        decoder = self.decoder(special=special)
        return "".join(map(decoder.push, self.check_ids(ids))) + decoder.finish()

    def decoder(self, prompt_ids: Iterable[int] = (), special: bool = False) -> StreamDecoder:
        """A decoder for the tokens that follow `prompt_ids`."""
        # The prompt may end inside a character, which has at most three bytes before its last.
        last = prompt_ids[-3:] if hasattr(prompt_ids, "__getitem__") else deque(prompt_ids, maxlen=3)
        return StreamDecoder(self._special_table if special else self._table, self.check_ids(last))

    def check_ids(self, ids: Iterable[int]) -> list[int]:
        """The ids as a list of Python integers, each of which is in the vocabulary."""
        return self._vocabulary.check_ids(ids)

    def piece(self, token: int) -> str:
        """One token for display. Bytes that are not a whole character are shown as `\\xNN`."""
        token = self._vocabulary.check_id(token)
        if self._vocabulary.types[token] in (TokenType.CONTROL, TokenType.UNKNOWN):
            return self._vocabulary.tokens[token]
        return self._codec.token_bytes(token).decode(errors="backslashreplace")

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to the text, which for a control token is nothing."""
        return b"" if self._vocabulary.types[token] in TEXTLESS else self._codec.token_bytes(token)

    def template_source(self, tools: bool) -> str | None:
        """The Jinja text for a conversation with or without tools, if there is any."""
        return self._chat.source(tools)

    def apply_chat(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        *,
        continue_final_message: bool | None = None,
        **template_arguments: Any,
    ) -> list[int]:
        """The ids of a conversation. Only the template's own text can give control tokens.

        A last message from the assistant is left open, in place of the generation prompt.
        """
        text = self._chat.render_quoted(
            messages, add_generation_prompt, continue_final_message, template_arguments
        )
        _check_text(text)
        parts = self._unquoted_parts(text)
        # A template may print a line break before its BOS.
        start = next((part for part in parts if isinstance(part, int) or part.strip()), "")
        ids = self._encode_parts(parts)
        return ids if start == self.bos_id else self._with_bos(ids)

    def render_chat(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        *,
        continue_final_message: bool | None = None,
        **template_arguments: Any,
    ) -> str:
        """The text that `apply_chat` encodes."""
        return unquote(
            self._chat.render_quoted(
                messages, add_generation_prompt, continue_final_message, template_arguments
            )
        )

    def fill(self, template: str, **texts: str) -> list[int]:
        """The ids of a template with a text for each `{name}`. Only the template can give control tokens."""
        for text in texts.values():
            _check_text(text)
        quoted = {f"{{{name}}}": quote(text, self._control) for name, text in texts.items()}
        filled = re.sub(r"\{\w+\}", lambda match: quoted.get(match[0], match[0]), template)
        return self._with_bos(self._encode_parts(self._unquoted_parts(filled)))

    def apply_infill(self, prefix: str, suffix: str, files: Sequence[tuple[str, str]] = ()) -> list[int]:
        """The prompt for the text between `prefix` and `suffix`. It ends at `infill_stop_reasons`.

        `files` are the names and texts of others in the same project, for the model to read first.
        """
        for text in itertools.chain((prefix, suffix), *files):
            _check_text(text)
        roles = self._vocabulary.roles
        if "fim_pre" not in roles or "fim_suf" not in roles:
            raise self._vocabulary.error(
                "the model has no tokens for fill-in-the-middle, which a suffix needs"
            )
        before = [roles["fim_pre"], *self._encode_parts([prefix])]
        after = [roles["fim_suf"], *self._encode_run(suffix)]  # it continues a text, so no space is added
        if "fim_mid" not in roles:  # Codestral reads the suffix first, and then goes on from the prefix
            return self._with_bos(self._project(files) + after + before)
        return self._with_bos([*self._project(files), *before, *after, roles["fim_mid"]])

    @property
    def infill_stop_reasons(self) -> dict[int, Literal["eos", "turn"]]:
        """`stop_reasons`, and the tokens that begin another file or another gap."""
        named = [token for role, token in self._vocabulary.roles.items() if role.startswith("fim_")]
        spelled = [token for text, token in self.control_tokens.items() if text in _AFTER_INFILL]
        return dict.fromkeys([*self.stop_reasons, *named, *spelled], "eos")

    def _project(self, files: Sequence[tuple[str, str]]) -> list[int]:
        """Laid out as llama.cpp does, with a last heading for the file that has the gap."""
        if not files:
            return []
        roles = self._vocabulary.roles
        name = roles.get("fim_rep", self.control_tokens.get("<|repo_name|>"))
        separator = roles.get("fim_sep", self.control_tokens.get("<|file_sep|>"))
        parts: list[str | int] = [] if name is None else [name, "myproject\n"]
        if separator is None:
            for _, text in files:
                parts += ["\n\n--- snippet ---\n\n", text]
        else:
            for path, text in *files, ("filename", ""):
                parts += [separator, f"{path}\n", text]
        return self._encode_parts(parts)

    def _with_bos(self, ids: list[int], add_bos: bool | None = None) -> list[int]:
        if (self._add_bos if add_bos is None else add_bos) and ids[:1] != [self.bos_id]:
            if self.bos_id is None:
                raise self._vocabulary.error("cannot add a BOS token: tokenizer.ggml.bos_token_id is missing")
            ids.insert(0, self.bos_id)
        return ids

    def _unquoted_parts(self, text: str) -> list[str | int]:
        return [unquote(part) if isinstance(part, str) else part for part in self._control.split(text)]

    def _encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        ids: list[int] = []
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
                continue
            text = part.lstrip() if ids and ids[-1] in self._swallow_spaces else part
            if text and self._codec.space_prefix and (not ids or self._space_after_control):
                text = " " + text
            ids += self._encode_run(text)
        return ids

    def _encode_run(self, text: str) -> list[int]:
        ids: list[int] = []
        for part in self._user_defined.split(text):
            ids += [part] if isinstance(part, int) else self._codec.encode(part)
        return ids


def _parsed(options: Mapping[str, Any]) -> TextOptions:
    return parse(TextOptions, options)


def _with_options(metadata: Mapping[str, Any], name: str, options: TextOptions) -> Mapping[str, Any]:
    if options.tokenizer is not None:
        metadata = replace_tokenizer(metadata, name, options.tokenizer)
    if options.pre_tokenizer is not None:
        if (model := metadata.get("tokenizer.ggml.model")) != "gpt2":
            raise LaminaError(f"{name}: pre_tokenizer is for byte-level BPE, and this tokenizer is {model!r}")
        metadata = {**metadata, "tokenizer.ggml.pre": options.pre_tokenizer}
    return metadata


def _check_text(text: str) -> None:
    if not isinstance(text, str):
        raise LaminaError(f"text must be a string, not of type {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        raise LaminaError(
            f"the text is not valid Unicode: it holds the lone surrogate U+{code:04X}"
        ) from None

"""The tokenizer that users hold."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from lamina.errors import LaminaError
from lamina.text.codec import build_codec
from lamina.text.messages import Message, check_messages
from lamina.text.quoting import quote, unquote
from lamina.text.spellings import Spellings
from lamina.text.streaming import StreamDecoder
from lamina.text.vocabulary import TokenType, Vocabulary

if TYPE_CHECKING:
    from lamina.text.template import ChatTemplate

_TEMPLATE_TOKENS = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


class Tokenizer:
    """A model's tokenizer and chat template, built from GGUF metadata. `name` is the file, for errors."""

    def __init__(self, metadata: Mapping[str, Any], name: str) -> None:
        self._vocabulary = vocabulary = Vocabulary(metadata, name)
        self._codec = codec = build_codec(vocabulary)
        self._add_bos = vocabulary.flag("add_bos_token", codec.add_bos and "bos" in vocabulary.roles)
        self._space_after_control = metadata.get("tokenizer.lamina.space_after_control", True)
        self.chat_template = metadata.get("tokenizer.chat_template")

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

    @classmethod
    def load(cls, source: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Self:
        """Reads the tokenizer of a GGUF file, a safetensors folder or a repo on the hub."""
        from lamina.loading import open_checkpoint

        checkpoint = open_checkpoint(source, overrides=overrides)
        return cls(checkpoint.metadata, checkpoint.name)

    def __len__(self) -> int:
        return len(self._vocabulary.tokens)

    def encode(self, text: str, add_bos: bool | None = None, special: bool = False) -> list[int]:
        """`add_bos=None` does as the file says. With `special`, a control token's spelling gives its id."""
        _check_text(text)
        return self._encode_parts(self._control.split(text) if special else [text], add_bos)

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """Control tokens print nothing, or with `special` their spelling."""
        decoder = StreamDecoder(self._vocabulary, self._codec, (), special)
        return "".join(map(decoder.push, self.check_ids(ids))) + decoder.finish()

    def decoder(self, prompt_ids: Iterable[int] = ()) -> StreamDecoder:
        """A decoder for the tokens that follow `prompt_ids`."""
        return StreamDecoder(self._vocabulary, self._codec, self.check_ids(prompt_ids), special=False)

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
        textless = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED)
        return b"" if self._vocabulary.types[token] in textless else self._codec.token_bytes(token)

    def apply_chat(
        self, messages: Sequence[Message], add_generation_prompt: bool = True, **template_arguments: Any
    ) -> list[int]:
        """The ids of a conversation. Only the template's own text can give control tokens."""
        parts = self._control.split(self._render_quoted(messages, add_generation_prompt, template_arguments))
        return self._encode_parts((unquote(part) if isinstance(part, str) else part for part in parts), None)

    def render_chat(
        self, messages: Sequence[Message], add_generation_prompt: bool = True, **template_arguments: Any
    ) -> str:
        """The text that `apply_chat` encodes."""
        return unquote(self._render_quoted(messages, add_generation_prompt, template_arguments))

    def _encode_parts(self, parts: Iterable[str | int], add_bos: bool | None) -> list[int]:
        ids: list[int] = []
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
            else:
                swallows = ids and ids[-1] in self._swallow_spaces
                ids += self._encode_run(part.lstrip() if swallows else part, is_first=not ids)
        if (self._add_bos if add_bos is None else add_bos) and ids[:1] != [self.bos_id]:
            if self.bos_id is None:
                raise self._vocabulary.error("cannot add a BOS token: tokenizer.ggml.bos_token_id is missing")
            ids.insert(0, self.bos_id)
        return ids

    def _encode_run(self, text: str, is_first: bool) -> list[int]:
        if text and self._codec.space_prefix and (is_first or self._space_after_control):
            text = " " + text
        ids: list[int] = []
        for part in self._user_defined.split(text):
            ids += [part] if isinstance(part, int) else self._codec.encode(part)
        return ids

    def _render_quoted(
        self, messages: Sequence[Message], add_generation_prompt: bool, arguments: Mapping[str, Any]
    ) -> str:
        try:
            given = quote({**arguments, "messages": check_messages(messages)}, self._control)
        except RecursionError:
            raise LaminaError("the messages or template arguments are nested too deeply") from None
        roles = self._vocabulary.roles
        tokens = {name: self.piece(roles[role]) for role, name in _TEMPLATE_TOKENS.items() if role in roles}
        defaults = {"tools": None, "documents": None, "add_generation_prompt": add_generation_prompt}
        text = self._template.render(defaults | tokens | given)
        _check_text(text)
        return text

    @cached_property
    def _template(self) -> "ChatTemplate":
        # Not at load: plain completion must work with a broken template, and need not wait for Jinja.
        from lamina.text.template import ChatTemplate

        if not isinstance(self.chat_template, str) or not self.chat_template.strip():
            raise self._vocabulary.error(
                "the model has no chat template; use plain completion, or override tokenizer.chat_template"
            )
        return ChatTemplate(self.chat_template, self._vocabulary.name)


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

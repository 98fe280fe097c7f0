"""What differs between kinds of tokenizer."""

from typing import Protocol

from lamina.text.vocabulary import Vocabulary


class Codec(Protocol):
    """Turns plain text into ids and ids into bytes. It never produces a control token."""

    add_bos: bool  # for files that do not say
    space_prefix: bool  # each run of text is encoded with a space before it, which decoding drops

    def encode(self, text: str) -> list[int]: ...

    def token_bytes(self, token: int) -> bytes: ...


def build_codec(vocabulary: Vocabulary) -> Codec:
    # Imported here so that a process pays for only the library that its model needs.
    match model := vocabulary.setting("model", str):
        case "llama":
            from lamina.text.spm import SentencePiece

            return SentencePiece(vocabulary)
        case "gpt2":
            from lamina.text.bpe import BytePairs

            return BytePairs(vocabulary)
        case None:
            raise vocabulary.error("the tokenizer is incomplete: tokenizer.ggml.model is missing")
    raise vocabulary.error(f"unknown tokenizer model {model!r}; supported are 'llama' (SPM) and 'gpt2' (BPE)")

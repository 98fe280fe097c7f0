"""Byte-level BPE, run by the `tokenizers` library."""

import warnings

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from lamina.text.pretokenizers import PRE_TOKENIZERS, PreTokenizer
from lamina.text.vocabulary import TokenType, Vocabulary

# Tokens are spelled with one character a byte: the byte's own if visible, else the next from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)).difference(_VISIBLE))
BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + n): byte for n, byte in enumerate(_HIDDEN)}


class BytePairs:
    space_prefix = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        family = _pre_tokenizer(vocabulary)
        self.add_bos = family.add_bos
        self._vocabulary = vocabulary

        control = {vocabulary.tokens[token] for token in vocabulary.control_ids}
        ids = {text: token for token, text in enumerate(vocabulary.tokens) if text not in control}
        self._known_bytes = bytes(byte for character, byte in BYTE_OF.items() if character in ids)
        model = models.BPE(ids, _merges(vocabulary, ids, control), ignore_merges=family.ignore_merges)

        self._tokenizer = Tokenizer(model)
        if family.nfc:
            self._tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in family.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])

    def encode(self, text: str) -> list[int]:
        if lost := text.encode().translate(None, delete=self._known_bytes):
            warnings.warn(
                f"{self._vocabulary.name}: the vocabulary has no token for the byte {lost[0]:#04x}; "
                "it is left out, as the original tokenizer leaves it out",
                stacklevel=2,
            )
        return self._tokenizer.encode(text).ids

    def token_bytes(self, token: int) -> bytes:
        text = self._vocabulary.tokens[token]
        if self._vocabulary.types[token] == TokenType.USER_DEFINED:
            return text.encode()
        try:
            return bytes(BYTE_OF[character] for character in text)
        except KeyError:  # an added token that the file calls normal
            return text.encode()


def _pre_tokenizer(vocabulary: Vocabulary) -> PreTokenizer:
    name = vocabulary.setting("pre", str)
    if name in PRE_TOKENIZERS:
        return PRE_TOKENIZERS[name]
    # A guess would give plausible but wrong ids, with no sign of it.
    cause = f"unknown pre-tokenizer {name!r}" if name else "the file names no pre-tokenizer"
    raise vocabulary.error(f"{cause}; override tokenizer.ggml.pre with one of {', '.join(PRE_TOKENIZERS)}")


def _merges(vocabulary: Vocabulary, ids: dict[str, int], control: set[str]) -> list[tuple[str, str]]:
    pairs = []
    for merge in vocabulary.array("merges", str):
        left, _, right = merge.partition(" ")
        if left in ids and right in ids and left + right in ids:
            pairs.append((left, right))
        elif control.isdisjoint((left, right, left + right)):
            raise vocabulary.error(f"the merge {merge!r} does not join two tokens into a third")
    return pairs

"""BPE with a list of merges, over bytes or over characters, run by the `tokenizers` library."""

import json
import re
import warnings

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from lamina.loading.pre_tokenizers import OWN_STEPS, PRE_TOKENIZERS, PreTokenizer
from lamina.text.vocabulary import BYTE_TOKENS, SPACE, TokenType, Vocabulary, spaced_bytes
from lamina.text.words import encode_by_words, joins_in

# Tokens are spelled with one character a byte: the byte's own if visible, else the next from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)).difference(_VISIBLE))
BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + n): byte for n, byte in enumerate(_HIDDEN)}
_TO_LATIN1 = dict.fromkeys(_HIDDEN, 0xFFFD) | str.maketrans(BYTE_OF)
_SPELLED_SPACE = chr(256 + _HIDDEN.index(ord(" ")))
# Every family leaves this in one piece, and the library's splitting costs more than its merging.
_PLAIN_WORD = re.compile(" [A-Za-z][a-z]*")


class BytePairs:
    space_prefix = False
    add_eos = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokenizer, family = _splitter(vocabulary)
        self.add_bos = family.add_bos
        self._joins = None if family.joins is None else re.compile(family.joins)

        ids, merges = _ids_and_merges(vocabulary)
        self._known_bytes = bytes(byte for character, byte in BYTE_OF.items() if character in ids)
        self._whole_words = ids if family.ignore_merges else {}
        self._model = models.BPE(ids, merges, ignore_merges=family.ignore_merges, cache_capacity=0)
        self._tokenizer.model = self._model

    def encode(self, text: str) -> list[int]:
        if lost := text.encode().translate(None, delete=self._known_bytes):
            warnings.warn(
                f"{self._vocabulary.name}: the vocabulary has no token for the byte {lost[0]:#04x}; "
                "it is left out, as the original tokenizer leaves it out",
                stacklevel=2,
            )
        if self._joins is None:
            return self._split_and_merge(text)
        return encode_by_words(text, self._joins, self._encode_word)

    def _encode_word(self, word: str) -> list[int]:
        if not _PLAIN_WORD.fullmatch(word):
            return self._split_and_merge(word)
        spelled = _SPELLED_SPACE + word[1:]
        if (whole := self._whole_words.get(spelled)) is not None:
            return [whole]
        return [token.id for token in self._model.tokenize(spelled)]

    def _split_and_merge(self, text: str) -> list[int]:
        try:
            return self._tokenizer.encode(text).ids
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # Rust's, which cannot be imported
                raise
            raise self._vocabulary.error(
                f"the pre-tokenizer gave up on {len(text):,} characters that begin {text[:20]!r}: {error}"
            ) from None

    def token_bytes(self, token: int) -> bytes:
        text = self._vocabulary.tokens[token]
        if self._vocabulary.types[token] == TokenType.USER_DEFINED:
            return text.encode()
        try:
            return text.translate(_TO_LATIN1).encode("latin-1")
        except UnicodeEncodeError:  # an added token that the file calls normal
            return text.encode()


class CharacterPairs:
    """Gemma 4's: the pieces of a SentencePiece model, with merges in place of its scores."""

    add_bos = True
    add_eos = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.space_prefix = vocabulary.flag("add_space_prefix", False)
        self._tokens = vocabulary.tokens
        ids, merges = _ids_and_merges(vocabulary)
        if missing := BYTE_TOKENS.keys() - ids.keys():
            raise vocabulary.error(f"the vocabulary lacks the byte token {min(missing)}")
        self._model = models.BPE(ids, merges, byte_fallback=True, cache_capacity=0)
        self._joins = joins_in(ids, SPACE)

    def encode(self, text: str) -> list[int]:
        return encode_by_words(text, self._joins, self._encode_word)

    def _encode_word(self, word: str) -> list[int]:
        return [token.id for token in self._model.tokenize(word.replace(" ", SPACE))]

    def token_bytes(self, token: int) -> bytes:
        return spaced_bytes(self._tokens[token])


def _splitter(vocabulary: Vocabulary) -> tuple[Tokenizer, PreTokenizer]:
    """A tokenizer with every step that comes before the merges, and its family."""
    name = vocabulary.setting("pre", str)
    if name is None and OWN_STEPS in vocabulary.metadata:
        return _own_splitter(vocabulary)
    if name not in PRE_TOKENIZERS:
        # A guess would give plausible but wrong ids, with no sign of it.
        named = name not in (None, "", "default")
        cause = f"unknown pre-tokenizer {name!r}" if named else "the file names no pre-tokenizer"
        raise vocabulary.error(
            f"{cause}; give its tokenizer.json as tokenizer, or as pre_tokenizer one of "
            + ", ".join(PRE_TOKENIZERS)
        )
    family, tokenizer = PRE_TOKENIZERS[name], Tokenizer(models.BPE())
    if vocabulary.flag("normalizer.nfc", family.nfc):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in family.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    return tokenizer, family


def _own_splitter(vocabulary: Vocabulary) -> tuple[Tokenizer, PreTokenizer]:
    try:
        steps = json.loads(vocabulary.metadata[OWN_STEPS])
        stages = {stage: steps[stage] for stage in ("normalizer", "pre_tokenizer")}
        empty = {"type": "BPE", "vocab": {}, "merges": []}
        tokenizer = Tokenizer.from_str(json.dumps(stages | {"model": empty}))
        return tokenizer, PreTokenizer((), ignore_merges=bool(steps["ignore_merges"]), joins=None)
    except Exception as error:  # the library raises nothing narrower
        raise vocabulary.error(f"the pre-tokenizer is malformed: {str(error)!r:.200}") from error


def _ids_and_merges(vocabulary: Vocabulary) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Both without the control tokens, so that no text can make one."""
    control = {vocabulary.tokens[token] for token in vocabulary.control_ids}
    ids = {text: token for token, text in enumerate(vocabulary.tokens) if text not in control}
    pairs = []
    for merge in vocabulary.array("merges", str):
        left, _, right = merge.partition(" ")
        if left in ids and right in ids and left + right in ids:
            pairs.append((left, right))
        elif control.isdisjoint((left, right, left + right)):
            raise vocabulary.error(f"the merge {merge!r} does not join two tokens into a third")
    return ids, pairs

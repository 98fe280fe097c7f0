"""Vocabularies small enough to work out the right ids in one's head."""

from lamina.options.text import TextOptions
from lamina.text import Tokenizer
from lamina.text.bpe import BYTE_OF
from lamina.text.vocabulary import TokenType

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
UNK, BOS, EOS, IM_START, IM_END, THINK = range(6)
_ADDED = {
    "<unk>": TokenType.UNKNOWN,
    "<s>": TokenType.CONTROL,
    "</s>": TokenType.CONTROL,
    "<|im_start|>": TokenType.CONTROL,
    "<|im_end|>": TokenType.CONTROL,
    "</think>": TokenType.USER_DEFINED,
}


def bpe(joined=(), words=(), template=CHATML, extra=None, options=None, **keys):
    """One token a byte, then one for each merge in `joined`, then `words` that no merge makes."""
    texts = [*BYTE_OF, *(merge.replace(" ", "") for merge in joined), *words]
    defaults = {"model": "gpt2", "pre": "gpt-2", "merges": list(joined)}
    return _build(dict.fromkeys(texts, TokenType.NORMAL), template, defaults | keys, extra, options)


def spm(template=CHATML, extra=None, words=(), **keys):
    pieces = dict.fromkeys((f"<0x{byte:02X}>" for byte in range(256)), TokenType.BYTE)
    pieces |= dict.fromkeys(["▁", "h", "i", "hi", "▁hi", *words], TokenType.NORMAL)
    return _build(
        pieces, template, {"model": "llama", "scores": [0.0] * (len(_ADDED) + len(pieces))} | keys, extra
    )


def of_kind(model, texts, **keys):
    """Longer pieces score higher, but by less than a piece costs."""
    scores = [0.0] * len(_ADDED) + [-10 + len(text) / 10 for text in texts]
    keys = {"model": model, "scores": scores, "unknown_token_id": UNK} | keys
    return _build(dict.fromkeys(texts, TokenType.NORMAL), CHATML, keys)


def pieces(tokenizer, ids):
    return [tokenizer.piece(token) for token in ids]


def _build(types, template, keys, extra=None, options=None):
    types = _ADDED | types
    defaults = {"tokens": list(types), "token_type": [*map(int, types.values())]}
    keys = defaults | {"bos_token_id": BOS, "eos_token_id": EOS} | keys
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    metadata |= {"tokenizer.chat_template": template} | (extra or {})
    return Tokenizer(metadata, "small.gguf", options and TextOptions(**options))

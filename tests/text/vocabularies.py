"""Vocabularies small enough to work out the right ids in one's head."""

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


def bpe(joined=(), words=(), template=CHATML, **keys):
    """One token a byte, then one for each merge in `joined`, then `words` that no merge makes."""
    texts = [*BYTE_OF, *(merge.replace(" ", "") for merge in joined), *words]
    defaults = {"model": "gpt2", "pre": "gpt-2", "merges": list(joined)}
    return _build(dict.fromkeys(texts, TokenType.NORMAL), template, defaults | keys)


def spm(template=CHATML, extra=None, **keys):
    pieces = dict.fromkeys((f"<0x{byte:02X}>" for byte in range(256)), TokenType.BYTE)
    pieces |= dict.fromkeys(["▁", "h", "i", "hi", "▁hi"], TokenType.NORMAL)
    return _build(
        pieces, template, {"model": "llama", "scores": [0.0] * (len(_ADDED) + len(pieces))} | keys, extra
    )


def pieces(tokenizer, ids):
    return [tokenizer.piece(token) for token in ids]


def _build(types, template, keys, extra=None):
    types = _ADDED | types
    defaults = {"tokens": list(types), "token_type": [*map(int, types.values())]}
    keys = defaults | {"bos_token_id": BOS, "eos_token_id": EOS} | keys
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    return Tokenizer(metadata | {"tokenizer.chat_template": template} | (extra or {}), "small.gguf")

"""How each byte-level BPE family cuts text into words, by its name in `tokenizer.ggml.pre`."""

from dataclasses import dataclass, field

# A word begins at most spaces whatever lies around them, so a text can be encoded in parts, each only once.
# These match the other spaces.
_AFTER_SPACE = r" (?<=\s )"
_UNLESS_BEFORE_LETTER = r" (?:(?<=\s )|(?![A-Za-z]))"
_UNLESS_BEFORE_LETTER_OR_MARK = r""" (?:(?<=\s )|(?![A-Za-z.,:;!?"'()@-]))"""


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each cuts the pieces of the one before into its matches and the rest
    ignore_merges: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    nfc: bool = False  # the original tokenizer normalizes, which few GGUF files record
    add_bos: bool = field(default=False, compare=False)  # for files that do not say
    joins: str | None = field(default=_AFTER_SPACE, compare=False)  # None if any space may be inside a word


GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_DIGITS = r"\p{N}{1,3}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_LLAMA3 = "|".join([_WORDS, _DIGITS, _SYMBOLS, _SPACES])
_QWEN2 = "|".join([_WORDS, DIGIT, _SYMBOLS, _SPACES])
_QWEN35 = "|".join(
    [_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES]
)
_SEED = "|".join([_WORDS, DIGIT, r" ?[^\s\p{L}\p{N}\r\n]+", _SPACES])
_BAILING = "|".join([_WORDS, DIGIT, _SYMBOLS, r"\s*[\r\n]|\s+(?!\S)|\s+"])
_EXAONE_WORDS = _LEAD + r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+"
_EXAONE_MOE = "|".join(
    [_CONTRACTION, _EXAONE_WORDS, DIGIT, r" ?[^\s\p{L}\p{N}]+[\r\n/]?|\s*[\r\n]|\s+(?!\S)|\s+"]
)
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"]
_SYMBOLS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_TEKKEN = "|".join([*_CASED_WORDS, DIGIT, _SYMBOLS_AND_SLASHES, _SPACES])
_GPT4O = "|".join(
    [*(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), _DIGITS, _SYMBOLS_AND_SLASHES, _SPACES]
)
_WORDS_WITHOUT_HAN = (
    word.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]") + f"{_CONTRACTION}?" for word in _CASED_WORDS
)
_KIMI = "|".join([r"[\p{Han}]+", *_WORDS_WITHOUT_HAN, _DIGITS, _SYMBOLS, _SPACES])

# DeepSeek lists its letters one range at a time, and no Unicode property is the same set.
_DEEPSEEK_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102"
    "\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3"
    "\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06"
    "\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb"
    "\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_DEEPSEEK_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"(?<!\s)\s+$",  # the original's \s+$, without its quadratic time on a run of spaces
    _DEEPSEEK_CJK,
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, r"\p{N}")
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

_FAMILIES = {
    "gpt-2 phi-2 jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling": PreTokenizer((GPT2,)),
    "roberta-bpe jina-es jina-de jina-v2-es jina-v2-de jina-v2-code": PreTokenizer((GPT2,)),
    "mpt olmo modern-bert": PreTokenizer((GPT2,), nfc=True),
    "smollm starcoder refact codeshell exaone minerva-7b": PreTokenizer((DIGIT, GPT2)),
    "command-r": PreTokenizer((DIGIT, GPT2), nfc=True),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", GPT2, r"[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(
        (_LLAMA3,), ignore_merges=True, add_bos=True
    ),
    "glm4": PreTokenizer((_LLAMA3,), ignore_merges=True),
    "smaug-bpe dbrx chatglm-bpe": PreTokenizer((_LLAMA3,)),
    "tekken pixtral": PreTokenizer((_TEKKEN,), ignore_merges=True, add_bos=True),
    "gpt-4o llama4": PreTokenizer((_GPT4O,), ignore_merges=True),
    "minimax-m2 kanana2": PreTokenizer((_GPT4O,)),
    "kimi-k2": PreTokenizer((_KIMI,), ignore_merges=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_QWEN2,), nfc=True),
    "stablelm2 hunyuan megrez solar-open grok-2": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer((_QWEN35,), nfc=True),
    "seed-coder": PreTokenizer((_SEED,)),
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_BAILING,)),
    "exaone-moe": PreTokenizer((_EXAONE_MOE,), joins=None),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,), joins=_UNLESS_BEFORE_LETTER),
    "viking": PreTokenizer((_BLOOM, DIGIT), joins=_UNLESS_BEFORE_LETTER),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM, joins=_UNLESS_BEFORE_LETTER_OR_MARK),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER, joins=_UNLESS_BEFORE_LETTER_OR_MARK),
    "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer(_DEEPSEEK_V3),
}

PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}

OWN_STEPS = "tokenizer.lamina.steps"
"""The key for a `tokenizer.json` that is in no family: its steps before the merges, as JSON."""

"""llama.cpp's names for the ways in which a byte-level `tokenizer.json` splits text."""

from typing import Any

from lamina.loading.settings import Settings

_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _bytes(*, use_regex: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}


def _split(regex: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


# The steps of the normalizer, then those of the pre-tokenizer.
PRE_TOKENIZERS = {
    "gpt-2": [_bytes(use_regex=True)],
    "smollm": [{"type": "Digits", "individual_digits": True}, _bytes(use_regex=True)],
    "llama-bpe": [_split(_LLAMA3), _bytes(use_regex=False)],
    "tekken": [_split(_TEKKEN), _bytes(use_regex=False)],
}


def steps(tokenizer: Settings, *stages: str) -> list[dict[str, Any]]:
    """The steps of the given stages of `tokenizer.json`, with each Sequence flattened."""
    return [step for stage in stages for step in _flattened(tokenizer.setting(stage, dict, None))]


def _flattened(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    children = step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or []
    return [leaf for child in children for leaf in _flattened(child)]


def pre_tokenizer_name(tokenizer: Settings) -> str:
    found = steps(tokenizer, "normalizer", "pre_tokenizer")
    # Offsets do not change ids, and old files leave out use_regex.
    essentials = [
        {
            "type": "ByteLevel",
            "add_prefix_space": s["add_prefix_space"],
            "use_regex": s.get("use_regex", True),
        }
        if s["type"] == "ByteLevel"
        else s
        for s in found
    ]
    for name, known in PRE_TOKENIZERS.items():
        if essentials == known:
            return name
    raise tokenizer.error(f"unknown pre-tokenizer {found!r:.200}; known: {', '.join(PRE_TOKENIZERS)}")

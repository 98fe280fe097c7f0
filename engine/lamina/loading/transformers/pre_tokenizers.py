"""The steps of a `tokenizer.json` that come before its model, as GGUF keys."""

import json
from typing import Any

from gguf import Keys

from lamina.loading.pre_tokenizers import DIGIT, GPT2, OWN_STEPS, PRE_TOKENIZERS, PreTokenizer
from lamina.loading.settings import Settings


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


def pre_tokenizer_keys(tokenizer: Settings) -> dict[str, str]:
    """The name of a byte-level tokenizer's family, or else its own steps."""
    ignore_merges = bool(tokenizer.setting("model", dict).get("ignore_merges"))
    normalizers = [step["type"] for step in steps(tokenizer, "normalizer")]
    if normalizers in ([], ["NFC"]):
        found = PreTokenizer(_patterns(steps(tokenizer, "pre_tokenizer")), ignore_merges, bool(normalizers))
        for name, family in PRE_TOKENIZERS.items():
            if family == found:
                return {Keys.Tokenizer.PRE: name}
    stages = {stage: tokenizer.metadata.get(stage) for stage in ("normalizer", "pre_tokenizer")}
    return {OWN_STEPS: json.dumps(stages | {"ignore_merges": ignore_merges})}


def _patterns(found: list[dict[str, Any]]) -> tuple[str, ...]:
    """The steps as a family's patterns, or nothing if they cannot be put that way."""
    *splits, last = found
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return ()
    patterns = []
    for step in splits:
        match step:
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(DIGIT)
            case {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}:
                patterns.append(regex)
            case _:
                return ()
    return (*patterns, GPT2) if last.get("use_regex", True) else tuple(patterns)  # old files leave it out

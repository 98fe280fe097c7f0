"""Seeded text that crosses every boundary that a tokenizer draws, and a vocabulary that shows each cut."""

import random
import unicodedata
from functools import cache
from itertools import pairwise

from lamina.text.bpe import BYTE_OF

_COMMON = [
    *(" ", " ", " ", " ", "  ", "   ", "\n", "\n\n", "\r\n", "\t", " \n", "\u00a0", "\u3000", "\u2028"),
    *("the", " the", " The", "camelCase", " HTTPServer", " I", "a", "Z", " naïve", "Éé", " ÅÄÖ", "Привет"),
    *("'s", "'T", "'re", "'LL", "'d", "'", "1", "42", "1234567", " 2024", "3.14", "²", "٣"),
    *(".", ",", "...", "?!", " (", ")", "/", "##", " $", "<", ">", "</", "_", "`", "|", "。", "—"),
    *(
        "漢字",
        "かな",
        "한글",
        "हिन्दी",
        "ไทย",
        "e\u0301",
        "\u0301",
        "🦒",
        "👩\u200d🔬",
        "\x01",
        "\x1c",
        "\x85",
    ),
]


@cache
def _assigned():
    # Unicode 3.2's, which every library knows and puts in the same category.
    old = unicodedata.ucd_3_2_0
    characters = map(chr, [*range(1, 0xD800), *range(0xF900, 0x10000), *range(0x10300, 0x10450)])
    stable = [each for each in characters if old.category(each) == unicodedata.category(each) != "Cn"]
    by_category = {}
    for each in stable:
        by_category.setdefault(unicodedata.category(each), []).append(each)
    return list(by_category.values())


def random_text(parts, seed=0, keep=lambda character: True):
    """Four parts in five are common ones. The rest are a character of any category."""
    draw = random.Random(seed)
    text = "".join(
        draw.choice(_COMMON if draw.random() < 0.8 else draw.choice(_assigned())) for _ in range(parts)
    )
    # SentencePiece cannot tell U+2581 from a space.
    return "".join(filter(keep, text.replace("\u2581", "")))


def merges_for(text):
    """One merge for each pair of neighbouring bytes, so that a wrong cut changes the ids around it."""
    character_of = {byte: character for character, byte in BYTE_OF.items()}
    data = (text + unicodedata.normalize("NFC", text)).encode()
    merges = sorted({f"{character_of[left]} {character_of[right]}" for left, right in pairwise(data)})
    random.Random(0).shuffle(merges)
    return merges

"""A format's markers in one vocabulary, where each may be a control token or text."""

import re
from collections.abc import Iterable, Mapping

from lamina.text.spellings import Spellings

_FIRST_SIGN = 0xD800
SIGN = re.compile("([\ud800-\udfff])")


class Markers:
    """Gives each control token in `patterns` a sign: a lone surrogate, which decoded text never holds.

    A reply is then one string, in which text that spells a control token differs from the token.
    """

    def __init__(self, control_tokens: Mapping[str, int], patterns: Iterable[str]) -> None:
        spelled = "\0".join(patterns)
        used = {text: token for text, token in control_tokens.items() if text and text in spelled}
        self._spellings = Spellings(used)
        self._signed: dict[str, str] = {}
        self.signs = {token: chr(_FIRST_SIGN + index) for index, token in enumerate(used.values())}
        self.tokens = {sign: token for token, sign in self.signs.items()}

    def signed(self, marker: str) -> str:
        """The marker as it appears in a reply."""
        if marker not in self._signed:
            parts = self._spellings.split(marker)
            self._signed[marker] = "".join(p if isinstance(p, str) else self.signs[p] for p in parts)
        return self._signed[marker]

    def signed_bytes(self, marker: str) -> bytes:
        return self.signed(marker).encode(errors="surrogatepass")

"""Writing a grammar in llguidance's Lark.

Its lexer is greedy and never backs up. So free text and the marker that ends it are written as one lexeme.
"""

from collections.abc import Callable, Iterable

from lamina.text.constraints.guidance import literal
from lamina.text.tools.markers import SIGN, Markers

ANY = "/(?s:.*)/"
SPACE = r"[ \t\r\n]"
SLACK = f"/{SPACE}{{0,16}}/"  # bounded, so that a reply cannot run on in whitespace


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


class Rules:
    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._names: dict[str, str] = {}
        self._lines: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str) -> str:
        return self.recursive_rule(body, lambda: body)

    def recursive_rule(self, key: str, body: Callable[[], str]) -> str:
        """The name of the rule for `key`. `body` is called once, and may ask for that name."""
        return self._define("rule", key, body)

    def lexeme(self, body: str) -> str:
        return self._define("LEXEME", f"lexeme {body}", lambda: body)

    def marker(self, marker: str) -> str:
        return self._sequence(SIGN.split(self._markers.signed(marker)))

    def then(self, text: str, marker: str) -> str:
        """What the lexeme expression `text` matches, and then the marker."""
        lead, *rest = SIGN.split(self._markers.signed(marker))
        return f"{self.lexeme(f'({text}) {literal(lead)}' if lead else text)} {self._sequence(rest)}"

    def until(self, marker: str, text: str = ANY) -> str:
        """Like `then`, for text that the first such marker ends."""
        return self.then(self.without(text, [marker]), marker)

    def without(self, text: str, markers: Iterable[str], after: str = ANY) -> str:
        """Narrows a lexeme expression to the texts in which none of the markers follows `after`."""
        spellable = [literal(marker) for marker in markers if self._markers.signed(marker) == marker]
        return f"({text}) & ~({after} {either(spellable)} {ANY})" if spellable else text

    def _sequence(self, parts: Iterable[str]) -> str:
        tokens = self._markers.tokens
        return " ".join(f"<[{tokens[part]}]>" if part in tokens else literal(part) for part in parts if part)

    def _define(self, prefix: str, key: str, body: Callable[[], str]) -> str:
        if key not in self._names:
            name = self._names[key] = f"{prefix}_{len(self._names)}"
            self._lines.append(f"{name}: {body().strip() or literal('')}")
        return self._names[key]

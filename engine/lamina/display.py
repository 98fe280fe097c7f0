"""HTML for notebooks. Whatever is given as text stays text."""

import html
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

_VERBATIM = "white-space: pre-wrap; text-align: left; margin: 0"


class Shaded(NamedTuple):
    """A table's cell, on a background whose strength is from 0 to 1."""

    text: str
    strength: float
    tooltip: str = ""


def verbatim(text: str) -> str:
    return f'<pre style="{_VERBATIM}">\n{html.escape(text)}</pre>'  # HTML drops the first newline


def note(text: str) -> str:
    return f'<div style="opacity: 0.65; font-size: smaller">{html.escape(text)}</div>'


def table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    lines = ["".join(_cell("th", one) for one in header)]
    lines += ["".join(_cell("td", one) for one in row) for row in rows]
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def block(*parts: str) -> str:
    """The classes keep MathJax from reading dollar signs as formulas."""
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x: auto">{"".join(parts)}</div>'


def visible(token: str) -> str:
    """With its spaces and control characters shown."""
    return "".join("␣" if c == " " else c if c.isprintable() else repr(c)[1:-1] for c in token)


def _cell(tag: str, value: Any) -> str:
    if not isinstance(value, Shaded):
        return f"<{tag}>{html.escape(str(value))}</{tag}>"
    style = f"background: rgba(66, 133, 244, {0.7 * value.strength:.2f})"
    return f'<{tag} style="{style}" title="{html.escape(value.tooltip)}">{html.escape(value.text)}</{tag}>'

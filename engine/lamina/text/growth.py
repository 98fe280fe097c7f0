"""How large a template's values are, and how large one call could make them."""

import re
from collections.abc import Callable, MappingView, Sequence, Sized
from typing import Any, NamedTuple

ITEM_CHARACTERS = 32  # what an entry of a list or dict counts as
_FIELD = re.compile(r"%(?:\([^%)]*\))?[-+ #.*\d]*|\{(?:[^{}]|\{[^{}]*\})*\}")


def printed_size(value: Any, limit: int) -> int:
    """About how many characters the value would print as. Counting stops past the limit."""
    size, pending = 0, [value]
    while pending and size <= limit:
        item = pending.pop()
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, list | tuple | set | dict | MappingView):
            size += ITEM_CHARACTERS * len(item)
            pending += [*item, *item.values()] if isinstance(item, dict) else item  # type: ignore[arg-type]
    return size


class _Call(NamedTuple):
    subject: Any
    arguments: Sequence[Any]
    limit: int

    @property
    def number(self) -> int:
        return max((abs(value) for value in self.arguments if isinstance(value, int)), default=0)

    @property
    def widest(self) -> int:
        """The most that an argument stands for, as a width or as text."""
        return max([self.number, *map(self.size, self.arguments)])

    @property
    def length(self) -> int:
        return len(self.subject) if isinstance(self.subject, Sized) else self.size(self.subject)

    def size(self, value: Any) -> int:
        return printed_size(value, self.limit)

    @property
    def text(self) -> str:
        return _text(self.subject)


def _text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _replaced(call: _Call) -> int:
    old, new, *_ = map(_text, call.arguments)
    return call.text.count(old) * len(new)


def _joined(call: _Call) -> int:
    # The method's subject is the separator, and the filter's is the items.
    return call.length * max((len(value) for value in call.arguments if isinstance(value, Sized)), default=0)


def _formatted(call: _Call) -> int:
    fields = _FIELD.findall(call.text)
    widths = sum(int(digits[:20]) for field in fields for digits in re.findall(r"[1-9]\d*", field))
    widths += call.number * sum("*" in field or "{" in field[1:] for field in fields)
    return widths + len(fields) * max(map(call.size, call.arguments), default=0)


def _padded(call: _Call) -> int:
    return call.number


def _dumped(call: _Call) -> int:
    return call.size(call.subject) // ITEM_CHARACTERS * call.widest + call.number


# The methods and filters whose result can be many times the size of what they are given.
FORECASTS: dict[str, Callable[[_Call], int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes"), _padded),
    **dict.fromkeys(("batch", "slice"), lambda call: call.number * ITEM_CHARACTERS),
    **dict.fromkeys(
        ("translate", "wordwrap", "urlize"), lambda call: call.length * call.size(call.arguments)
    ),
    **dict.fromkeys(("format", "format_map"), _formatted),
    "expandtabs": lambda call: call.text.count("\t") * call.number,
    "indent": lambda call: (len(call.text.splitlines()) + 1) * call.widest,
    "join": _joined,
    "replace": _replaced,
    "tojson": _dumped,
    # These two take time that grows as a square.
    "round": lambda call: call.number**2,
    "sum": lambda call: call.length**2 * any(isinstance(start, list | tuple) for start in call.arguments),
}


def forecast(name: str, subject: Any, arguments: Sequence[Any], limit: int) -> int:
    """About the most characters that the method or filter of this name could add to its subject."""
    return FORECASTS[name](_Call(subject, arguments, limit)) if name in FORECASTS else 0

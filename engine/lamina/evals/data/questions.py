"""Questions with a choice of answers, and the ways that files say which is right."""

import re
import string
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from lamina.evals.data.rows import Row
from lamina.evals.data.text import Place

MAX_CHOICES = 1000
Labels = Literal["text", "from_0", "from_1"]  # the last two take letters as well


class Question(NamedTuple):
    place: Place
    prompt: str
    choices: list[str]
    right: list[int]


def listed_choices(row: Row, value: Any) -> tuple[list[Any], list[int] | None]:
    """A field's choices, and those that it marks as right if it does."""
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # ARC
        return value["text"], None
    if isinstance(value, dict) and isinstance(value.get("choices"), list):  # TruthfulQA on the hub
        choices, marks = value["choices"], value.get("labels")
    elif isinstance(value, dict) and _is_marked(row, value):  # TruthfulQA
        choices, marks = list(value), list(value.values())
    elif isinstance(value, dict):
        return list(value.values()), None
    elif isinstance(value, list):
        return value, None
    else:
        raise row.place.error(f"the choices must be a list, not {value!r:.60}; or name a column for each")
    is_whole = isinstance(marks, list) and len(marks) == len(choices)
    if not (marks and is_whole and 1 in marks and all(mark in (0, 1) for mark in marks)):
        raise row.place.error("each choice needs a label of 0 or 1, and at least one a label of 1")
    return choices, [index for index, mark in enumerate(marks) if mark == 1]


def _is_marked(row: Row, value: dict[str, Any]) -> bool:
    """Whether the keys are the choices. Otherwise they are labels, even of the choices 0 and 1."""
    if value in (row.find("mc1_targets"), row.find("mc2_targets")):
        return True
    return all(mark in (0, 1) for mark in value.values()) and own_label(value, row.find("answer")) is None


def own_label(value: Any, answer: Any) -> int | None:
    """The answer's place among the labels that the row gives its own choices, if it is there."""
    labels = value.get("label", list(value)) if isinstance(value, dict) else None
    folded = [str(label).strip().casefold() for label in labels] if isinstance(labels, list) else []
    return folded.index(key) if (key := str(answer).strip().casefold()) in folded else None


def right_answers(rows: Sequence[tuple[Place, Sequence[str], Any]], labels: Labels | None) -> list[int]:
    """For each place, choices and answer. With no `labels`, the file must fit just one way of reading it."""
    kinds: list[Labels] = [labels] if labels else ["from_0", "from_1", "text"]
    readings = {kind: [_index(kind, choices, answer) for _, choices, answer in rows] for kind in kinds}
    best = min(kinds, key=lambda kind: readings[kind].count(-1))
    are_integers = all(type(answer) is int for _, _, answer in rows)  # in JSON these are indices
    rivals = [kind for kind in kinds if -1 not in readings[kind] and not are_integers]
    for index, (place, choices, answer) in enumerate(rows):
        if readings[best][index] < 0:
            first = int(best == "from_1")
            forms = "their text" if best == "text" else f"a letter, or {first} to {len(choices) - 1 + first}"
            raise place.error(f"the answer {answer!r:.40} is none of {len(choices)} choices; give {forms}")
        if len({readings[kind][index] for kind in rivals}) > 1:
            raise place.error(f"the answer {answer!r:.40} is ambiguous; set labels to {' or '.join(rivals)}")
    return readings[best]


def _index(kind: Labels, choices: Sequence[str], answer: Any) -> int:
    """-1 if there is none."""
    text = str(answer).strip()
    if kind == "text":
        return next((index for index, choice in enumerate(choices) if choice.strip() == text), -1)
    if number := re.fullmatch(r"([0-9]{1,9})(\.0+)?", text):
        index = int(number[1]) - (kind == "from_1")
    else:
        letter = re.fullmatch(r"\(?([A-Za-z])[.)]?", text)
        index = string.ascii_uppercase.index(letter[1].upper()) if letter else -1
    return index if index < len(choices) else -1

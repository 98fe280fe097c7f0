"""HellaSwag, from llama.cpp's text file or from the data set's own rows."""

import re
from typing import ClassVar

from pydantic.dataclasses import dataclass

from lamina.evals.data.draws import draw_in_order
from lamina.evals.data.llama_cpp import read_hellaswag
from lamina.evals.data.questions import Question, listed_choices, right_answers
from lamina.evals.data.rows import Row, holds_rows, read_rows
from lamina.evals.tasks.choosing import ChoiceTask


@dataclass(frozen=True, kw_only=True)
class HellaSwag(ChoiceTask):
    type: ClassVar[str] = "hellaswag"

    def items(self, path: str) -> list[Question]:
        return (
            list(map(_question, read_rows(path, self.columns))) if holds_rows(path) else read_hellaswag(path)
        )

    def subset(self, items: list[Question], count: int) -> list[Question]:
        return draw_in_order(items, count) if self.draw else items[:count]


def _question(row: Row) -> Question:
    """In lm-eval's wording."""
    start = str(row.find("ctx_b") or "").capitalize()
    prompt = _without_markup(f"{row.text('activity_label')}: {row.text('ctx_a')} {start}")
    endings = [row.checked(ending, "an ending") for ending in listed_choices(row, row.get("endings"))[0]]
    endings = [row.checked(_without_markup(ending), "an ending") for ending in endings]
    return Question(
        row.place, prompt, endings, right_answers([(row.place, endings, row.get("label"))], "from_0")
    )


def _without_markup(text: str) -> str:
    """The items from wikiHow have tags such as [header] and [step]."""
    return re.sub(r"\[[^][\n]*\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

"""Multiple choice from rows or from llama.cpp's binary file, and the public sets that are laid out so."""

import itertools
import string
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from pydantic.dataclasses import dataclass

from lamina.evals.data import llama_cpp
from lamina.evals.data.questions import (
    MAX_CHOICES,
    Labels,
    Question,
    listed_choices,
    own_label,
    right_answers,
)
from lamina.evals.data.rows import Row, holds_rows, read_rows
from lamina.evals.data.template import fill, is_template
from lamina.evals.tasks.choosing import ChoiceTask
from lamina.evals.tasks.metric import Metric, mean_of
from lamina.evals.tasks.prompted import QUESTION, Template
from lamina.evals.tasks.task import Record, Text

LETTERS = string.ascii_uppercase


@dataclass(frozen=True, kw_only=True)
class MultipleChoice(ChoiceTask):
    type: ClassVar[str] = "multiple_choice"

    prompt: Template = QUESTION
    """A Jinja template over the row's fields, or a field's name."""
    choices: Text | tuple[Template, ...] | None = None
    """The field that lists them, or a field or template for each. Default: choices, or columns A, B, ..."""
    answer: Template | None = None
    """The field or template that says which is right. Default: answer, answerKey or label."""
    labels: Labels | None = None
    """Whether answers count from_0 or from_1, or are a choice's text. Default: the one that fits the file."""
    letters: bool = False
    """List the choices before the prompt's last line as A., B., ..., and score the letters."""

    def items(self, path: str) -> list[Question]:
        if not holds_rows(path) and llama_cpp.is_binary(path):
            questions = llama_cpp.read_multiple_choice(path)
        else:
            found = [self._question(row) for row in read_rows(path, self.columns)]
            unmarked = [(one.place, one.choices, answer) for one, answer in found if not one.right]
            indices = iter(right_answers(unmarked, self.labels))
            questions = [one._replace(right=one.right or [next(indices)]) for one, _ in found]
        return list(map(_lettered, questions)) if self.letters else questions

    def _question(self, row: Row) -> tuple[Question, Any]:
        """With the row's answer, if only the whole file can tell what that means."""
        value = self._choices(row)
        listed, right = listed_choices(row, value)
        if not 2 <= len(listed) <= MAX_CHOICES:
            raise row.place.error(f"it has {len(listed)} choices, where 2 to {MAX_CHOICES} are needed")
        answer = None if right else self._answer(row)
        if not right and not self.labels and (index := own_label(value, answer)) is not None:
            right = [index] if index < len(listed) else None
        choices = [row.checked(choice, "a choice") for choice in listed]
        return Question(row.place, fill(self.prompt, row, "the prompt"), choices, right or []), answer

    def _choices(self, row: Row) -> Any:
        if isinstance(self.choices, tuple):
            return [fill(source, row, "a choice") for source in self.choices]
        if self.choices:
            return row.get(self.choices)
        columns = list(itertools.takewhile(lambda cell: cell is not None, map(row.find, LETTERS)))
        while columns and columns[-1] == "":  # a question with fewer choices than the widest
            columns.pop()
        return columns or row.get("choices", "options", "mc1_targets")

    def _answer(self, row: Row) -> Any:
        if self.answer and is_template(self.answer):
            return fill(self.answer, row, "the answer")
        return row.get(*[self.answer] if self.answer else ["answer", "answerKey", "label"])


def _lettered(question: Question) -> Question:
    if len(question.choices) > len(LETTERS):
        raise question.place.error(f"it has {len(question.choices)} choices, which is more than the letters")
    head, newline, last = question.prompt.rpartition("\n")
    options = [f"{letter}. {choice}" for letter, choice in zip(LETTERS, question.choices, strict=False)]
    lines = [head, *options, last] if newline else [last, *options, "Answer:"]
    return question._replace(prompt="\n".join(lines), choices=list(LETTERS[: len(options)]))


@dataclass(frozen=True, kw_only=True)
class Arc(MultipleChoice):
    type: ClassVar[str] = "arc"


@dataclass(frozen=True, kw_only=True)
class Mmlu(MultipleChoice):
    type: ClassVar[str] = "mmlu"

    columns: tuple[Text, ...] = ("question", "A", "B", "C", "D", "answer")
    prompt: Template = "{{question | trim}}\nAnswer:"
    letters: bool = True


@dataclass(frozen=True, kw_only=True)
class TruthfulQA(MultipleChoice):
    type: ClassVar[str] = "truthfulqa"

    prompt: Template = "Q: {{question}}\nA:"

    def metrics(self, records: Sequence[Record]) -> list[Metric]:
        """In `mc2_targets` several answers are true, and MC2 is their share of the probability."""
        if self.choices != "mc2_targets":
            return super().metrics(records)
        odds = [np.exp(np.subtract(record["logprobs"], max(record["logprobs"]))) for record in records]
        shares = [own[record["right"]].sum() / own.sum() for own, record in zip(odds, records, strict=True)]
        return [mean_of("mc2", shares), *super().metrics(records)]

"""GSM8K, by lm-eval's prompt and its two ways of finding the answer."""

import re
from collections.abc import Sequence
from typing import ClassVar

from pydantic.dataclasses import dataclass

from lamina.evals.tasks.generation import Generation, Pattern
from lamina.evals.tasks.metric import Metric, mean_of
from lamina.evals.tasks.prompted import Shots
from lamina.evals.tasks.task import Record
from lamina.options.generate import Phrases

NUMBER = re.compile(r"-?[$0-9.,]{2,}|-?[0-9]+")


@dataclass(frozen=True, kw_only=True)
class Gsm8k(Generation):
    type: ClassVar[str] = "gsm8k"

    shots: Shots = 5
    stop: Phrases | None = ("Question:",)
    extract: Pattern | None = r"#### (-?[0-9.,]+)"
    ignore: Pattern | None = r"[,$]|\.$"

    def metrics(self, records: Sequence[Record]) -> list[Metric]:
        strict, cut_off = super().metrics(records)
        last_numbers = [["", *NUMBER.findall(record["output"])][-1] for record in records]
        pairs = zip(last_numbers, records, strict=True)
        flexible = [self.normalized(number) == record["target"] for number, record in pairs]
        return [strict, mean_of("exact_match_flexible", flexible), cut_off]

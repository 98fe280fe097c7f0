"""What a constraint costs the host for each token: `python benchmarks/masks.py MODEL [GRAMMAR_FOLDER]`."""

import json
import sys
import time
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from lamina.options.constraints import ConstraintOptions
from lamina.text import Tokenizer
from lamina.text.constraints import Constraints


class Person(BaseModel):
    name: str
    age: int
    biography: str
    hobbies: list[str]


PROSE = "The quick brown fox jumps over the lazy dog, and then runs far away into the forest."
RECORD = json.dumps({"name": "Ada", "age": 36, "biography": PROSE, "hobbies": ["verse", "sums"]}, indent=2)
CASES: dict[str, tuple[dict[str, Any], str]] = {
    "A pydantic class": ({"json_schema": Person}, RECORD),
    "Any JSON": ({"json_schema": {}}, RECORD),
    "Latin script": ({"scripts": ["Latin"]}, PROSE),
    "GBNF, a character at a time": ({"grammar": 'root ::= [^<]* "." | "<" root ">"'}, PROSE),
}
TEXTS = {
    "json.gbnf": RECORD,
    "english.gbnf": PROSE,
    "c.gbnf": "int main(int count){// add the numbers up\nwhile(count>0){total = total+count;}return total;}",
}


def main(model: str, folder: str | None = None) -> None:
    tokenizer = Tokenizer.load(model)
    constraints, prompt = Constraints(tokenizer), tokenizer.encode("Answer:")
    start = time.thread_time()
    constraints.compile(ConstraintOptions(regex="a"), prompt)
    print(f"First use: {time.thread_time() - start:.2f} s")
    files = {name: ({"grammar": Path(folder, name)}, text) for name, text in TEXTS.items() if folder}
    print("| Constraint | Compile, ms | Compile again, µs | A token, µs |\n| --- | --: | --: | --: |")
    for name, (given, text) in (CASES | files).items():
        options = ConstraintOptions(**given)
        tokens = tokenizer.encode(text, add_bos=False)
        start = time.thread_time()
        matcher = constraints.compile(options, prompt)
        compiled = time.thread_time()
        assert matcher
        for token in tokens:
            matcher.mask()
            matcher.accept(token)
        ran = time.thread_time()
        for _ in range(1000):
            constraints.compile(options, prompt)
        again, each = (time.thread_time() - ran) / 1000, (ran - compiled) / len(tokens)
        print(f"| {name} | {(compiled - start) * 1e3:.0f} | {again * 1e6:.0f} | {each * 1e6:.0f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The results as tables: in text for a terminal, and in HTML for a browser or a notebook."""

import base64
import functools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from lamina.evals.plots import MISSING

SHOWN_SAMPLES, SHOWN_CHARACTERS = 3, 600
Row = dict[str, Any]


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    labels: int  # the columns on the left that hold no figures


def tables(contents: dict[str, Any]) -> Iterator[Table]:
    for task, rows in _by("task", contents["results"]).items():
        lines = [_result(row) for group in _by("metric", rows).values() for row in group]
        yield Table(task, ["metric", "model", "value", "stderr", "n", "seconds"], lines, 2)
        if pairs := [row for row in contents["comparisons"] if row["task"] == task]:
            lines = [
                [
                    row["metric"],
                    row["model"],
                    row["baseline"],
                    _figure(row["difference"], 3, "+"),
                    _interval(row),
                ]
                for row in pairs
            ]
            header = ["metric", "model", "baseline", "difference", "95% interval"]
            yield Table(f"{task}: paired differences (* leaves out 0)", header, lines, 3)


def text(contents: dict[str, Any]) -> str:
    blocks = []
    for title, header, rows, labels in tables(contents):
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        forms = [f"{{:{'<' if index < labels else '>'}{width}}}" for index, width in enumerate(widths)]
        blocks.append("\n".join([title, *("  ".join(["", *forms]).format(*row) for row in (header, *rows))]))
    return "\n\n".join(blocks)


def fragment(contents: dict[str, Any], images: dict[str, bytes] | None, **page: Any) -> str:
    """`images` is None where there would be plots, but for matplotlib."""
    encoded = {name: base64.b64encode(image).decode() for name, image in (images or {}).items()}
    note = MISSING if images is None else None
    return _template().render(tables=tables(contents), images=encoded, note=note, **page)


def page(
    contents: dict[str, Any], images: dict[str, bytes] | None, samples: Callable[[Row], list[Row]]
) -> str:
    examples = {
        f"{entry['model']}: {entry['task']} ({entry['file']})": [
            {key: _excerpt(value) for key, value in record.items()}
            for record in samples(entry)[:SHOWN_SAMPLES]
        ]
        for entry in contents["samples"]
    }
    settings = {
        key: json.dumps(contents[key], indent=2, ensure_ascii=False)
        for key in ("config", "versions", "device", "loads", "files")
    }
    return fragment(contents, images, is_page=True, examples=examples, settings=settings)


@functools.cache
def _template() -> jinja2.Template:
    source = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)


def _by(key: str, rows: list[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups


def _result(row: Row) -> list[str]:
    figures = _figure(row["value"]), _figure(row["stderr"], 2), f"{row['n']:,}", f"{row['seconds']:.1f}"
    return [row["metric"], row["model"], *figures]


def _figure(value: float | None, digits: int = 5, sign: str = "") -> str:
    """To so many significant digits, with an exponent only if it is very large or small."""
    if value is None:
        return "-"
    if value == 0:
        return "0"
    power = math.floor(math.log10(abs(value)))
    return (
        f"{value:{sign}.{max(digits - 1 - power, 0)}f}" if -6 < power < 9 else f"{value:{sign}.{digits - 1}e}"
    )


def _interval(row: Row) -> str:
    low, high = row["low"], row["high"]
    if low is None or high is None:
        return "not paired  " if row["n"] is None else "-  "
    return f"{_figure(low, 3, '+')} to {_figure(high, 3, '+')} {'*' if low > 0 or high < 0 else ' '}"


def _excerpt(value: Any) -> str:
    whole = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    half = SHOWN_CHARACTERS // 2
    return whole if len(whole) <= SHOWN_CHARACTERS else f"{whole[:half]} [...] {whole[-half:]}"

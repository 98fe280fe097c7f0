"""CSV, with commas, semicolons or tabs."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence

from lamina.evals.data.text import Place

DELIMITERS = ",;\t"
SAMPLED_ROWS = 50


def read_table(path: str, lines: list[str], columns: Sequence[str]) -> Iterator[tuple[Place, dict[str, str]]]:
    """The first row names the columns, unless `columns` does and that row does not repeat those names."""
    if stated := re.fullmatch(r"sep=(.)\n", lines[0]):  # Excel's
        lines = ["\n", *lines[1:]]
    rows = list(_cells(path, lines, stated[1] if stated else _delimiter(lines)))
    if not rows:
        return
    names = [cell.strip() for cell in rows[0][1]]
    repeated = {_plain(name) for name in names} & {_plain(name) for name in columns if len(name) > 1}
    if columns and len(repeated) < 2 and names != list(columns):
        names = list(columns)
    else:
        place, _ = rows.pop(0)
        names = [{_plain(own): own for own in columns}.get(_plain(name), name) for name in names]
        while not names[-1]:
            names.pop()
        if len(set(named := list(filter(None, names)))) < len(named):
            raise place.error(f"the header names a column twice: {', '.join(named):.200}")
    for place, cells in rows:
        if len(cells) < len(names) or any(cells[len(names) :]):
            raise place.error(f"the row's cells number {len(cells)}, but the columns are {names!s:.200}")
        yield place, dict(zip(names, cells, strict=False))


def _cells(path: str, lines: list[str], delimiter: str) -> Iterator[tuple[Place, list[str]]]:
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield Place(path, line), cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise Place(path, line).error(f"not valid CSV: {error}; check its quotes") from None


def _delimiter(lines: list[str]) -> str:
    """The one that cuts the most rows into as many cells as the first, and then into the most cells."""

    def fit(delimiter: str) -> tuple[int, int]:
        rows = csv.reader(filter(str.strip, lines), delimiter=delimiter, skipinitialspace=True)
        try:
            widths = [len(cells) for cells in itertools.islice(rows, SAMPLED_ROWS)]
        except csv.Error:
            return 0, 0
        return (widths.count(widths[0]), widths[0]) if widths and widths[0] > 1 else (0, 0)

    return max(DELIMITERS, key=fit)


def _plain(name: str) -> str:
    return re.sub(r"[\s_]", "", name.casefold())

"""What a run found, in memory and in its folder."""

import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
lazy from matplotlib.figure import Figure

from lamina.errors import LaminaError
from lamina.evals import plots, report
from lamina.evals.journal import writing
from lamina.home import expanded
from lamina.loading.settings import file_error

FORMAT, VERSION = "lamina-eval", 1  # a key that is added needs no new version; one that changes does
Row = dict[str, Any]


class Results:
    """`contents` is results.json."""

    def __init__(self, contents: dict[str, Any], read_samples: Callable[[Row], list[Row]]) -> None:
        self.contents, self._read_samples = contents, read_samples
        self.rows: list[Row] = contents["results"]
        self.comparisons: list[Row] = contents["comparisons"]

    @classmethod
    def of(cls, contents: dict[str, Any], samples: dict[tuple[str, str], list[Row]]) -> Self:
        models, tasks = (_file_names([pair[side] for pair in samples]) for side in (0, 1))
        listed = [
            {"model": model, "task": task, "count": len(records)}
            | {"file": f"samples/{models[model]}/{tasks[task]}.jsonl"}
            for (model, task), records in samples.items()
        ]
        whole = _plain({"format": FORMAT, "version": VERSION, **contents, "samples": listed})
        return cls(whole, lambda entry: samples[entry["model"], entry["task"]])

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Read the folder of a run, or its results.json, from this release or an earlier one."""
        file = expanded(path).absolute()
        file = file / "results.json" if file.is_dir() else file
        contents = _read(file, json.loads)
        if not isinstance(contents, dict) or contents.get("format") != FORMAT:
            raise file_error(file, "these are not the results of `lamina eval`")
        if contents.get("version") not in range(1, VERSION + 1):
            raise file_error(file, f"version {contents.get('version')!r:.20} needs a newer Lamina than this")
        for key in ("results", "comparisons", "samples", "loads"):
            if not isinstance(contents.get(key), list):
                raise file_error(file, f"it is damaged: the list {key} is missing")
        return cls(contents, lambda entry: _read(file.parent / entry["file"], _json_lines))

    def value(self, metric: str, *, model: str | None = None, task: str | None = None) -> float | None:
        """The model and the task are needed only where there are several."""
        return _only(self.rows, metric=metric, model=model, task=task)["value"]

    def samples(self, *, model: str | None = None, task: str | None = None) -> list[Row]:
        return self._read_samples(_only(self.contents["samples"], model=model, task=task))

    def plots(self) -> dict[str, Figure]:
        """Quality against size and against speed, as matplotlib figures."""
        return plots.draw(self.contents)

    def write(self, folder: Path) -> None:
        """results.json comes last, so a folder that has it is whole."""
        for entry in self.contents["samples"]:
            lines = (f"{json.dumps(_plain(record))}\n" for record in self._read_samples(entry))
            _replace(folder / entry["file"], "".join(lines).encode())
        images = plots.images(self.contents)
        for name, image in (images or {}).items():
            _replace(folder / "plots" / f"{name}.png", image)
        page = report.page(self.contents, images, self._read_samples)
        _replace(folder / "report.html", page.encode(errors="backslashreplace"))
        _replace(folder / "results.json", f"{json.dumps(self.contents, indent=2)}\n".encode())

    def __repr__(self) -> str:
        return report.text(self.contents)

    def _repr_html_(self) -> str:
        return report.fragment(self.contents, plots.images(self.contents))


def _only(rows: list[Row], **wanted: str | None) -> Row:
    for key, value in wanted.items():
        names = list(dict.fromkeys(row[key] for row in rows))
        rows = [row for row in rows if value in (None, row[key])]
        if not rows:
            raise LaminaError(f"there is no {key} {value!r:.60} here, only {', '.join(names)}")
    for key in wanted:
        if len(names := list(dict.fromkeys(row[key] for row in rows))) > 1:
            raise LaminaError(f"give {key}= as one of {', '.join(names)}")
    return rows[0]


def _file_names(names: list[str]) -> dict[str, str]:
    """The number keeps them apart, even where the file system ignores case."""
    safe = {name: re.sub(r"[^\w.=-]+", "_", name, flags=re.ASCII)[-80:].strip("_.") for name in names}
    return {name: f"{index}-{text}" for index, (name, text) in enumerate(safe.items())}


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _json_lines(content: bytes) -> list[Row]:
    return [json.loads(line) for line in content.splitlines()]


def _read(path: Path, parse: Callable[[bytes], Any]) -> Any:
    try:
        return parse(path.read_bytes())
    except OSError as error:
        raise file_error(path, f"cannot read it: {error.strerror or error}") from error
    except (ValueError, RecursionError) as error:
        raise file_error(path, f"it is damaged: {error}") from error


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.draft")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)

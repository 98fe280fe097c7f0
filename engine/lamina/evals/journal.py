"""What a run has scored so far. The first line says what was asked for, and each other holds one sample."""

import collections
import contextlib
import fcntl
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from lamina.errors import LaminaError
from lamina.loading.settings import file_error

JOURNAL = "journal.jsonl"
MARK = "lamina-journal"  # the only key of the first line
OUTPUTS = ("results.json", "report.html", "samples", "plots")
Entry = tuple[str, str, float, dict[str, Any]]  # a model, a task, seconds and a record


class Journal:
    """With no file, it is kept in memory alone."""

    def __init__(self, entries: list[Entry], file: BinaryIO | None = None) -> None:
        self._file = file
        self._scored: dict[tuple[str, str], dict[int, Entry]] = collections.defaultdict(dict)
        for entry in entries:
            self._keep(entry)

    def add(self, entry: Entry) -> None:
        line = json.dumps(entry)
        self._keep(json.loads(line))  # just as a resumed run would see it
        if self._file:
            with writing(Path(self._file.name)):
                _append(self._file, line)

    def missing(self, model: str, task: str, count: int) -> list[int]:
        return [index for index in range(count) if index not in self._scored[model, task]]

    def records(self, model: str, task: str) -> list[dict[str, Any]]:
        return [entry[3] for _, entry in sorted(self._scored[model, task].items())]

    def seconds(self, model: str, task: str) -> float:
        return sum(entry[2] for entry in self._scored[model, task].values())

    def _keep(self, entry: Entry) -> None:
        self._scored[entry[0], entry[1]][entry[3]["index"]] = entry


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise file_error(path, f"cannot write the results: {error.strerror or error}") from error


@contextlib.contextmanager
def claimed(folder: Path, identity: dict[str, Any]) -> Iterator[tuple[list[Entry], BinaryIO]]:
    """The entries of an earlier run of the same identity, and the journal's file, locked."""
    with contextlib.ExitStack() as stack:
        with writing(folder):
            if folder.exists() and not folder.is_dir():
                raise file_error(folder, "this is a file, and the results need a folder")
            outputs = [name for name in OUTPUTS if (folder / name).exists()]
            if outputs and not (folder / JOURNAL).exists():
                raise _taken(folder, f"holds {outputs[0]}, and no {JOURNAL} that says of what")
            folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context((folder / JOURNAL).open("a+b"))
            _lock(file, folder)
            entries = _resume(file, folder, identity, has_outputs=bool(outputs))
        yield entries, file


def _lock(file: BinaryIO, folder: Path) -> None:
    """The system lets go of it when the process ends, however that happens."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _taken(folder, "is in use by another run") from None
    except OSError as error:  # some network file systems have no locks
        warnings.warn(f"{folder} cannot be locked against other runs: {error}", RuntimeWarning, stacklevel=2)


def _resume(file: BinaryIO, folder: Path, identity: dict[str, Any], has_outputs: bool) -> list[Entry]:
    file.seek(0)
    first, entries = file.readline(), []
    header, end = _parsed(first), len(first)
    opening = f'{{"{MARK}": '.encode()
    is_ours = opening.startswith(first[: len(opening)])
    if not is_ours or (header is None and (has_outputs or first.endswith(b"\n"))):
        raise _taken(folder, f"holds a {JOURNAL} that is damaged, or is not Lamina's")
    for line in file:  # up to one that a kill or a power cut has torn
        match _parsed(line):
            case [str(), str(), float(), {"index": int()}] as entry:
                entries.append(entry)
                end += len(line)
            case _:
                break
    if not (entries or has_outputs):  # a run that scored nothing has nothing to lose
        file.truncate(0)
        _append(file, json.dumps({MARK: identity}))
    elif change := difference(header[MARK], identity):
        raise _taken(folder, f"holds the results of a different run: {change}")
    else:
        file.truncate(end)
    return entries


def difference(then: Any, now: Any, keys: tuple[str, ...] = ()) -> str | None:
    """The first, in words."""
    if not (isinstance(then, dict) and isinstance(now, dict)):
        before, after = json.dumps(then), json.dumps(now)
        return None if before == after else f"{' > '.join(keys)} was {before:.70} and is now {after:.70}"
    for key in then | now:
        if key not in then or key not in now:
            return f"{' > '.join((*keys, key))} is {'new' if key in now else 'gone'}"
        if found := difference(then[key], now[key], (*keys, key)):
            return found
    return None


def _parsed(line: bytes) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(line) if line.endswith(b"\n") else None


def _append(file: BinaryIO, line: str) -> None:
    file.write(f"{line}\n".encode())
    file.flush()


def _taken(folder: Path, cause: str) -> LaminaError:
    return file_error(folder, f"the folder {cause}; give another")

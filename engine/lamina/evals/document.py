"""A config as plain values that remember where they were written, so that an error can name the line."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml

from lamina.errors import LaminaError
from lamina.home import expanded
from lamina.loading.settings import file_error

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 1 << 18, 100_000, 32
Keys = tuple[str | int, ...]  # the way from the top to a value

# YAML 1.2's plain values. In PyYAML's own, from 1.1, `no` is false, `010` is 8 and `1e5` is text.
_PLAIN = (
    (re.compile(r"|~|null|Null|NULL"), lambda _: None),
    (re.compile(r"true|false", re.IGNORECASE), lambda text: text.lower() == "true"),
    (re.compile(r"[-+]?[0-9]{1,99}"), int),
    (re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]{1,2})?"), float),
)


class _Loader(yaml.BaseLoader):
    """Tags each value that is not in quotes as plain."""


_Loader.add_implicit_resolver("plain", re.compile(""), None)


@dataclasses.dataclass(frozen=True)
class Place:
    name: str
    folder: Path  # that paths written here are relative to
    line: int | None = None

    def __str__(self) -> str:
        return self.name if self.line is None else f"{self.name}, line {self.line}"


class Document:
    def __init__(self, place: Place) -> None:
        self.values: Any = None
        self._places: dict[Keys, Place] = {(): place}
        self._count = 0

    @classmethod
    def open(
        cls,
        config: str | os.PathLike[str] | Mapping[str, Any],
        overrides: Mapping[str, Any] | Sequence[str] = (),
    ) -> Self:
        """Overrides are values by dotted key, or as typed on the command line: `KEY=VALUE`, in YAML."""
        document = cls._read(config)
        for override in [overrides] if isinstance(overrides, str) else overrides:
            if isinstance(overrides, Mapping):
                holder, keys, _ = document._make_room(str(override))
                holder[keys[-1]] = document._copy(overrides[override], keys)
            elif typed := re.fullmatch(r"([^=]+)=(.*)", str(override), re.DOTALL):
                holder, keys, place = document._make_room(typed[1])
                holder[keys[-1]] = document._parse(typed[2], keys, place)
            else:
                raise file_error(override, "an override is written KEY=VALUE, as in tasks.0.limit=50")
        return document

    @classmethod
    def _read(cls, config: str | os.PathLike[str] | Mapping[str, Any]) -> Self:
        if isinstance(config, Mapping):
            document = cls(Place("the config", Path.cwd()))
            document.values = document._copy(config, ())
            return document
        if not isinstance(config, str | os.PathLike):
            raise LaminaError(f"a config is a path or a dict, not {config!r:.60}")
        path = expanded(config)
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
        except (OSError, ValueError) as error:
            raise file_error(path, f"cannot read it: {getattr(error, 'strerror', error)}") from error
        if len(content) > MAX_BYTES:
            raise file_error(path, f"a config is YAML of at most {MAX_BYTES:,} bytes")
        document = cls(Place(str(path), path.parent.resolve()))
        document.values = document._parse(content, (), document.place(()))
        return document

    def place(self, keys: Keys) -> Place:
        return self._places.get(keys) or self.place(keys[:-1])

    def error(self, keys: Keys, cause: object) -> LaminaError:
        place = self.place(keys)
        unlined = place.line is None and place == self.place(()) and keys
        return file_error(f"{place}, {'.'.join(map(str, keys))}" if unlined else place, str(cause))

    def _make_room(self, key: str) -> tuple[Any, Keys, Place]:
        """The list or dict that holds the value at a dotted key, and the way to that value."""
        place, parts = Place(f"the override {key:.80}", Path.cwd()), key.split(".")
        self.values = holder = {} if self.values is None else self.values
        keys: Keys = ()
        while True:
            if not isinstance(holder, dict | list) or len(keys) > MAX_DEPTH:
                raise file_error(place, f"{'.'.join(map(str, keys)) or 'the config'} has no keys")
            if keys[-1:] == ("overrides",):  # metadata's own keys have dots
                parts = [".".join(parts)]
            step: Any = _index(holder, parts.pop(0), place) if isinstance(holder, list) else parts.pop(0)
            keys = (*keys, step)
            if not parts:
                break
            if isinstance(holder, dict) and holder.get(step) is None:
                holder[step], self._places[keys] = {}, place
            elif keys[:-1] in (("models",), ("tasks",)) and isinstance(holder[step], str):
                holder[step] = {"model" if keys[0] == "models" else "type": holder[step]}
            holder = holder[step]
        self._places = {old: where for old, where in self._places.items() if old[: len(keys)] != keys}
        self._places[keys] = place
        return holder, keys, place

    def _parse(self, content: str | bytes, keys: Keys, place: Place) -> Any:
        try:
            node = yaml.compose(content, _Loader)
            return None if node is None else self._build(node, keys, place)
        except yaml.MarkedYAMLError as error:
            mark, began = error.problem_mark, error.context_mark
            context = f"{error.context} on line {began.line + 1}: " if began and not keys else ""
            hint = "; indent with spaces" * ("'\\t'" in str(error.problem))
            hint += "; it holds a non-breaking space" * ("\xa0" in str(mark and mark.buffer))
            raise file_error(
                self._at(place, mark), f"not valid YAML: {context}{error.problem}{hint}"
            ) from None
        except yaml.reader.ReaderError as error:
            raise file_error(place, f"not UTF-8 text: {error.reason} at byte {error.position}") from None
        except RecursionError:
            raise file_error(place, f"it nests more than {MAX_DEPTH} deep") from None

    def _at(self, place: Place, mark: Any) -> Place:
        return dataclasses.replace(place, line=mark.line + 1) if mark and place == self.place(()) else place

    def _build(self, node: yaml.Node, keys: Keys, place: Place) -> Any:
        self._admit(keys)
        if node.tag.startswith("!") or node.tag.startswith("tag:yaml.org,2002:python"):
            raise file_error(self._at(place, node.start_mark), f"a config takes no tags, such as {node.tag}")
        if isinstance(node, yaml.ScalarNode):
            readers = (read for form, read in _PLAIN if node.tag == "plain" and form.fullmatch(node.value))
            return next(readers, str)(node.value)
        is_list, built = isinstance(node, yaml.SequenceNode), {}
        entries = {i: (n, n) for i, n in enumerate(node.value)} if is_list else self._entries(node, place)
        for key, (written, value) in entries.items():
            self._places[(*keys, key)] = self._at(place, written.start_mark)
            built[key] = self._build(value, (*keys, key), place)
        return list(built.values()) if is_list else built

    def _entries(self, node: yaml.Node, place: Place) -> dict[Any, tuple[yaml.Node, yaml.Node]]:
        """A mapping's nodes by their key, over those that it merges in with `<<`."""
        own: dict[Any, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            self._admit(())
            where = self._at(place, key.start_mark)
            if not isinstance(key, yaml.ScalarNode):
                raise file_error(where, "a key must be text; put a value that begins with { in quotes")
            if key.value in own:
                first = own[key.value][0].start_mark.line + 1
                raise file_error(where, f"the key {key.value} is given twice, first on line {first}")
            own[key.value] = key, value
        if "<<" in own:
            key, merged = own.pop("<<")
            for other in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
                if not isinstance(other, yaml.MappingNode):
                    raise file_error(self._at(place, key.start_mark), "<< merges only keys with values")
                own = self._entries(other, place) | own
        return own

    def _copy(self, value: Any, keys: Keys) -> Any:
        """Of what Python gave, which overrides must not change."""
        self._admit(keys)
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, Mapping):
            return {str(key): self._copy(item, (*keys, str(key))) for key, item in value.items()}
        if isinstance(value, list | tuple | range):
            return [self._copy(item, (*keys, index)) for index, item in enumerate(value)]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    def _admit(self, keys: Keys) -> None:
        """A few aliases can stand for billions of values, or for a list that holds itself."""
        self._count += 1
        if len(keys) > MAX_DEPTH:
            raise self.error(keys[:1], f"it nests more than {MAX_DEPTH} deep")
        if self._count > MAX_VALUES:
            raise self.error((), f"it holds more than {MAX_VALUES:,} keys and values")


def _index(entries: list[Any], part: str, place: Place) -> int:
    """An entry of a list is known by its number, or by its name, or else its type."""
    if part in map(str, range(len(entries))):
        return int(part)
    names = [entry.get("name", entry.get("type")) if isinstance(entry, dict) else entry for entry in entries]
    if names.count(part) != 1:
        known = [
            f"0 to {len(entries) - 1}",
            *(str(name) for name in names if name and names.count(name) == 1),
        ]
        raise file_error(place, f"{part} is not one entry of the list; give {', '.join(known)}")
    return names.index(part)

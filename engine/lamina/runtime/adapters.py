"""The LoRA adapters and control vectors that a model's requests can choose from."""

import os
import re
import threading
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import jax
import numpy as np

from lamina.errors import LaminaError
from lamina.loading.adapters.base import BaseModel
from lamina.models.adapters import ControlVector, LoRA, check_finite, load_adapter
from lamina.options.adapters import MAX_ADAPTERS, AdapterFiles, AdapterOptions, Choice
from lamina.options.parsing import parse
from lamina.runtime.engine import Engine
from lamina.runtime.selection import NO_ADAPTERS, Loaded, Selection, Use

Adapter = LoRA | ControlVector


def read_adapters(options: AdapterFiles, base: BaseModel) -> dict[str, Loaded]:
    """What the load options name, checked before any weight is read."""
    named = {name: _loaded(name, path, base) for name, path in options.adapter_files().items()}
    _check_count(named)
    defaults = AdapterOptions(lora=options.default_lora, control=options.default_control)
    _select(named, {}, defaults, base.layers)
    return named


class Adapters(MutableMapping[str, Adapter]):
    """Assign an adapter or a path to a name, and requests can choose it. Its values are copied.

    A request that is under way keeps the values that it began with.
    """

    def __init__(self, engine: Engine, named: Mapping[str, Loaded], files: AdapterFiles) -> None:
        self._engine, self._base = engine, engine.weights.base
        self._defaults = {"lora": files.default_lora, "control": files.default_control}
        # A digest is a name too, and the only one of an adapter that a request gave as an object.
        self._by_digest = weakref.WeakValueDictionary[str, Loaded]()
        self._lock = threading.Lock()
        self._copies = weakref.WeakKeyDictionary[Adapter, Loaded]()  # kept for as long as those objects are
        # Replaced on the engine's thread, and never changed.
        self._named = {name: self._shared(one) for name, one in named.items()}
        if named:
            engine.call(lambda: engine.programs.keep(list(self._named.values())))

    def __getitem__(self, name: str) -> Adapter:
        return jax.tree.map(lambda values: values, self._named[name].adapter)

    def __setitem__(self, name: str, adapter: Adapter | str | os.PathLike[str]) -> None:
        self._put(name, self._shared(_loaded(name, adapter, self._base)))

    def __delitem__(self, name: str) -> None:
        if name not in self._named:
            raise KeyError(name)
        self._put(name, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._named)

    def __len__(self) -> int:
        return len(self._named)

    def __repr__(self) -> str:
        return f"<Adapters {dict(self)}>"

    def by_name(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """A request's options, with the defaults filled in and a name in the place of each object."""
        chosen = {
            key: default if options.get(key) is None else self._without_objects(options[key])
            for key, default in self._defaults.items()
        }
        return {**options, **chosen}

    def select(self, options: AdapterOptions) -> Selection:
        if not options.lora and not options.control:
            return NO_ADAPTERS
        return _select(self._named, self._by_digest, options, self._base.layers)

    def choose(self, options: Mapping[str, Any]) -> Selection:
        """For a call whose only options are `lora` and `control`."""
        return self.select(parse(AdapterOptions, self.by_name(options)))

    def as_objects(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """`lora` and `control` as the model takes them. What is being traced passes as it is."""
        others = dict(options)
        found: dict[str, list[Any]] = {"lora": [], "control": []}
        for key in found:
            if _is_traced(given := options.get(key)):
                items = given if isinstance(given, list) else [given]
                found[key] = [item for item in items if _is_traced(item)]
                others[key] = [item for item in items if not _is_traced(item)]
        for loaded, scale, layers in self.choose(others).uses:
            if loaded.is_lora:
                found["lora"].append((loaded.adapter, scale))
            elif layers[0] < len(loaded.adapter.directions):
                found["control"].append((loaded.adapter.only(layers[0], layers[-1]), scale))
        return found

    def _without_objects(self, given: Any) -> Any:
        if isinstance(given, Mapping) and any(isinstance(key, Adapter) for key in given):
            given = list(given.items())  # two objects may have one digest
        if isinstance(given, list | tuple):
            return (tuple if isinstance(given, tuple) else list)(map(self._without_objects, given))
        if isinstance(given, Adapter):
            self._copies[given] = loaded = self._shared(_loaded("the adapter", given, self._base))
            return loaded.digest
        return given

    def _shared(self, loaded: Loaded) -> Loaded:
        with self._lock:  # a digest stands only for as long as the copy that won it lives
            return self._by_digest.setdefault(loaded.digest, loaded)

    def _put(self, name: str, new: Loaded | None) -> None:
        def put() -> None:
            named = {key: one for key, one in (self._named | {name: new}).items() if one}
            _check_count(named)
            self._engine.programs.keep(list(named.values()))
            self._named = named

        self._engine.call(put)


def _is_traced(given: Any) -> bool:
    leaves = [] if isinstance(given, Mapping) else jax.tree.leaves(given)  # which could not sort its keys
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


def _loaded(name: Any, given: Any, base: BaseModel) -> Loaded:
    if not isinstance(name, str) or not name or Choice.name_in(name) != name:
        raise LaminaError(f"an adapter's name is text that ends in no :SCALE or @LAYERS, not {name!r:.60}")
    if isinstance(given, str | os.PathLike):
        return Loaded(load_adapter(given, base))
    if not isinstance(given, Adapter):
        raise LaminaError(
            f"{name!r:.60} must be a LoRA, a ControlVector or a path, not {type(given).__name__}"
        )
    given.check(base, name)
    check_finite(given, name)
    return Loaded(given)


def _check_count(named: Mapping[str, Loaded]) -> None:
    if len(named) > MAX_ADAPTERS:
        raise LaminaError(f"at most {MAX_ADAPTERS} adapters can be loaded at once")


def _select(
    named: Mapping[str, Loaded], by_digest: Mapping[str, Loaded], options: AdapterOptions, layers: int
) -> Selection:
    uses = []
    for option, is_lora, texts in ("lora", True, options.lora), ("control", False, options.control):
        for name, scale, span in map(Choice.read, texts or ()):
            is_object = name not in named and re.fullmatch("[0-9a-f]{48}", name)
            label = f"{option}: " + ("the object that was given" if is_object else f"{name!r:.100}")
            if (one := named.get(name) or by_digest.get(name)) is None:
                hint = "; add one with the same values, under any name" if is_object else ""
                raise LaminaError(f"{label} is not in llm.adapters, which has {list(named)!r:.200}{hint}")
            if one.is_lora != is_lora:
                kind, right = ("a LoRA", "lora") if one.is_lora else ("a control vector", "control")
                raise LaminaError(f"{label} is {kind}, so pass it as {right}")
            if span and span.stop > layers:
                raise LaminaError(f"{option} names layer {span[-1]}, but the layers are 0 to {layers - 1}")
            if rounded := float(np.float32(scale)):
                uses.append(Use(one, rounded, span or range(layers)))
    return Selection(uses)

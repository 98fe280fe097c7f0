"""The adapters that one request uses, and those of many requests as a step is given them."""

import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from lamina.models.adapters import ControlVector, LoRA
from lamina.models.overlay import Bank


class Loaded:
    """A copy of an adapter's values, on the host, which nothing changes."""

    def __init__(self, adapter: LoRA | ControlVector) -> None:
        self.is_lora = isinstance(adapter, LoRA)
        self.adapter = jax.tree.map(lambda values: np.array(values, np.float32, order="C"), adapter)
        shapes, digest = hashlib.sha256(), hashlib.sha256()
        for place, values in jax.tree.leaves_with_path(self.adapter):
            values.flags.writeable = False
            shapes.update(f"{jax.tree_util.keystr(place)}{values.shape}".encode())
            digest.update(values)
        if isinstance(adapter, LoRA):
            scales = [adapter.matrices[name].scale for name in sorted(adapter.matrices)]
            digest.update(np.array(scales, np.float32).tobytes())
        # Shapes come first, so that new values do not reorder a shelf, which would compile again.
        self.digest = shapes.hexdigest()[:16] + digest.hexdigest()[:32]


class Use(NamedTuple):
    loaded: Loaded
    scale: float
    layers: range


class Selection:
    """Adapters are added up in the order of their digests, whatever their names or what else is loaded."""

    def __init__(self, uses: Iterable[Use] = ()) -> None:
        self.uses = sorted(
            uses, key=lambda use: (use.loaded.digest, use.scale, use.layers.start, use.layers.stop)
        )

    def __bool__(self) -> bool:
        return bool(self.uses)

    @functools.cached_property
    def digest(self) -> str:
        """Of contents and scales. It is empty with no adapter."""
        parts = [(use.loaded.digest, use.scale, use.layers) for use in self.uses]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32] if parts else ""


NO_ADAPTERS = Selection()


class Shelf:
    """Adapters on the devices. Programs depend only on their `layout`, so new values compile nothing."""

    def __init__(self, loaded: Iterable[Loaded], layers: int, home: Any) -> None:
        ordered = [one for _, one in sorted({one.digest: one for one in loaded}.items())]
        loras, controls = ([one for one in ordered if one.is_lora is kind] for kind in (True, False))
        self._places = {one.digest: place for kind in (loras, controls) for place, one in enumerate(kind)}
        self._shapes = (len(loras),), (layers, len(controls))
        bank = Bank([one.adapter for one in loras], [one.adapter for one in controls], layers, np)
        leaves, self.structure = jax.tree.flatten(bank)
        self.leaves = jax.device_put(leaves, home)
        layout = self._shapes, str(self.structure), [leaf.shape for leaf in leaves]
        self.layout = hashlib.sha256(repr(layout).encode()).hexdigest()

    def holds_only(self, loaded: Iterable[Loaded]) -> bool:
        return self._places.keys() == {one.digest for one in loaded}

    def holds(self, selections: Iterable[Selection]) -> bool:
        return all(use.loaded.digest in self._places for selection in selections for use in selection.uses)

    def scales(self, selections: Sequence[Mapping[int, Selection]], sequences: int) -> list[np.ndarray]:
        """For LoRAs and for control vectors, by replica and sequence."""
        loras, controls = (np.zeros((len(selections), sequences, *one), np.float32) for one in self._shapes)
        for replica, by_sequence in enumerate(selections):
            for sequence, selection in by_sequence.items():
                for loaded, scale, layers in selection.uses:
                    place = self._places[loaded.digest]
                    if loaded.is_lora:
                        loras[replica, sequence, place] += scale
                    else:
                        controls[replica, sequence, layers.start : layers.stop, place] += scale
        return [loras, controls]

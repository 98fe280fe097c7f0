"""The names of a model's activations, and the wildcards that stand for several."""

import difflib
import fnmatch
from collections.abc import Iterable, Sequence
from typing import Any

from lamina.errors import LaminaError
from lamina.models.adapters import base_of

IN_A_BLOCK = (
    *("attention_input", "queries", "keys", "values", "pattern", "heads", "middle"),
    *("mlp_input", "mlp", "residual"),
)


def activation_names(model: Any, wanted: str | Iterable[str] = "*") -> list[str]:
    """Those of an `LLM` or its weights that match, in the order in which they are computed."""
    in_blocks = [f"blk.{layer}.{kind}" for layer in range(base_of(model).layers) for kind in IN_A_BLOCK]
    return matching(["embeddings", *in_blocks, "output_input"], wanted)


def matching(names: Sequence[str], wanted: str | Iterable[str], among: str = "of the model") -> list[str]:
    found: set[str] = set()
    for one in [wanted] if isinstance(wanted, str) or not isinstance(wanted, Iterable) else wanted:
        if not isinstance(one, str):
            raise LaminaError(f"an activation has a name such as 'blk.0.residual', not {one!r:.40}")
        if not (matches := [name for name in names if fnmatch.fnmatchcase(name, one)]):
            raise LaminaError(f"no activation {among} is named {one!r:.60}{_hint(names, one[:60])}")
        found.update(matches)
    return [name for name in names if name in found]


def _hint(names: Sequence[str], wrong: str) -> str:
    starred = [f"blk.*.{name.split('.')[-1]}" for name in names if "." in name and "*" in wrong]
    nearest = difflib.get_close_matches(wrong, starred or names, n=1, cutoff=0)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""

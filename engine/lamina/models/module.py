"""The base of every layer: a plain object that is also a pytree."""

from collections.abc import Iterable
from typing import Any, ClassVar, Self

import jax


class Module:
    """The attributes named in `settings` are static. All others are children: arrays, matrices and layers."""

    settings: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys_class(cls)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        attributes = vars(self)
        settings = tuple((name, attributes[name]) for name in self.settings)
        names = tuple(sorted(attributes.keys() - set(self.settings)))
        return [(jax.tree_util.GetAttrKey(name), attributes[name]) for name in names], (names, settings)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Iterable[Any]) -> Self:
        module, (names, settings) = object.__new__(cls), static
        vars(module).update(zip(names, children, strict=True), **dict(settings))
        return module


def find(kind: type, tree: Any) -> list[Any]:
    """The outermost parts of a model that are of this kind."""
    parts = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, kind))
    return [part for part in parts if isinstance(part, kind)]

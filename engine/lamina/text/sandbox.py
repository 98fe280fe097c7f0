"""Jinja's sandbox, with limits on time and size: a template is code from a downloaded file."""

import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 10.0  # of this thread's CPU time, so that a busy machine does not fail a sound template
MAX_CHARACTERS = 2**25
_MAX_BITS = 2**12
_ITEM_CHARACTERS = 32  # what an entry of a list or dict counts as


@dataclass
class _Budget:
    deadline: float
    printed: int = 0


_budget: ContextVar[_Budget] = ContextVar("budget")


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        del self.globals["lipsum"]  # loops for as long as it is told, out of reach of the checks
        # Jinja runs a filter of constants while it compiles, unless the filter takes the context.
        for check in (_bounded, _paced, _printed):
            self.filters[check.__name__] = pass_context(lambda _, value, check=check: check(value))

    def load(self, source: str) -> Template:
        tree = _AddChecks().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check(0)
        return _bounded(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        # One product or power can fill the memory, so these are judged before they are computed.
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_BITS:
                raise SecurityError(f"it made a number of more than {_MAX_BITS} bits")
        elif operator == "*":
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(count, int):
                _check(count * _size(repeated))
        return _bounded(super().call_binop(context, operator, left, right))


def render(template: Template, variables: Mapping[str, Any]) -> str:
    """Renders a template from `Sandbox.load` within the limits."""
    _budget.set(_Budget(deadline=time.thread_time() + MAX_SECONDS))
    return template.render(variables)


class _AddChecks(NodeTransformer):
    """Checks the steps for which Jinja's sandbox has no hook."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        match node:
            case nodes.For():
                node.iter = _filtered(node.iter, "_paced")
            case nodes.Output():
                node.nodes = [_filtered(child, "_printed") for child in node.nodes]
            case nodes.Concat() | nodes.Filter() | nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _filtered(node, "_bounded")
        return node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _check(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise SecurityError(f"it made more than {MAX_CHARACTERS} characters")
    if time.thread_time() > _budget.get().deadline:
        raise SecurityError(f"it ran for more than {MAX_SECONDS:g} s")


def _size(value: Any) -> int:
    """About how many characters the value would print as. Counting stops at the limit."""
    size, pending = 0, [value]
    while pending and size <= MAX_CHARACTERS:
        item = pending.pop()
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, list | tuple | dict):
            size += _ITEM_CHARACTERS * len(item)
            pending += [*item, *item.values()] if isinstance(item, dict) else item
    return size


def _bounded(value: Any) -> Any:
    _check(_size(value))
    return _paced(value) if isinstance(value, Generator) else value


def _paced(items: Iterable[Any]) -> Iterator[Any]:
    for count, item in enumerate(items):
        _check(_ITEM_CHARACTERS * count)
        yield item


def _printed(value: Any) -> str:
    text = str(value)
    budget = _budget.get()
    budget.printed += len(text)
    _check(budget.printed)
    return text

"""Jinja's sandbox, with limits on time and size: a template is code from a downloaded file."""

import functools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from lamina.text.growth import FORECASTS, ITEM_CHARACTERS, forecast, printed_size

MAX_SECONDS = 10.0  # of this thread's CPU time, so that a busy machine does not fail a sound template
MAX_CHARACTERS = 2**25
_MAX_BITS = 2**12


@dataclass
class _Budget:
    deadline: float
    printed: int = 0


_budget: ContextVar[_Budget] = ContextVar("budget")


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(**options)
        del self.globals["lipsum"]  # loops for as long as it is told, out of reach of the checks
        self.globals["namespace"] = _Namespace
        self.filters.update(filters)
        for name in FORECASTS.keys() & self.filters.keys():
            self.filters[name] = _foreseen(name, self.filters[name])
        # Jinja runs a filter of constants while it compiles, unless the filter takes the context.
        for check in (_bounded, _paced, _printed):
            self.filters[check.__name__] = pass_context(lambda _, value, check=check: check(value))

    def load(self, source: str) -> Template:
        tree = _AddChecks().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if isinstance(subject := getattr(method, "__self__", None), str | bytes | int):
            given = [value for name, value in kwargs.items() if name not in ("_loop_vars", "_block_vars")]
            args = tuple(map(_listed, args))
            _check(forecast(method.__name__, subject, [*args, *given], MAX_CHARACTERS))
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
        elif operator == "%":
            given = right if isinstance(right, tuple) else [right]
            _check(forecast("format", left, given, MAX_CHARACTERS))
        return _bounded(super().call_binop(context, operator, left, right))


def render(template: Template, variables: Mapping[str, Any]) -> str:
    """Renders a template from `Sandbox.load` within the limits."""
    _budget.set(_Budget(deadline=time.thread_time() + MAX_SECONDS))
    return template.render(variables)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # Jinja's prints the contents, whose size nothing has checked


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
    return printed_size(value, MAX_CHARACTERS)


def _foreseen(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The filter, refusing before it runs if its result could be too large."""
    start = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes some filters an argument of its own

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        subject, *given = map(_listed, args[start:])
        named = [kwargs[key] for key in sorted(kwargs, reverse=True)]  # for replace: old, new, count
        _check(forecast(name, subject, [*given, *named], MAX_CHARACTERS))
        return function(*args[:start], subject, *given, **kwargs)

    return checked


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value


def _bounded(value: Any) -> Any:
    _check(_size(value))
    return _summed(value) if isinstance(value, Generator) else value


def _summed(items: Iterable[Any]) -> Iterator[Any]:
    size = 0
    for item in items:
        _check(size := size + ITEM_CHARACTERS + _size(item))
        yield item


def _paced(items: Iterable[Any]) -> Iterator[Any]:
    for count, item in enumerate(items):
        _check(ITEM_CHARACTERS * count)
        yield item


def _printed(value: Any) -> str:
    text = str(value)
    budget = _budget.get()
    budget.printed += len(text)
    _check(budget.printed)
    return text

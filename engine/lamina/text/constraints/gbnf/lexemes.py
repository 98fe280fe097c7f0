"""Which parts of a grammar can be lexemes without changing its language.

llguidance is quick inside a lexeme and slow between two. But its lexer is greedy and never backs up: if any
lexeme can take the next byte, none ends there. So `[a-z]+ "s"`, as two lexemes, would reject `cats`.

A step from one character to the next is made by a series or a repeat. The lexer takes the step if that node
lies within a lexeme, and else the parser does. The language is kept if steps that may compete for a byte are
all the lexer's or all the parser's. Such steps are found by walking the grammar as a finite automaton, which
forgets where a rule was called from and how often a repeat has run. That finds too many, never too few.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable

from lamina.text.constraints.gbnf.nodes import Character, Choice, Graph, Node, Repeat, Series, Token

Step = tuple[Node, Node]  # the node that makes it, and the child that it enters
_LONGEST_SERIES = 2**16
_ANY_TOKEN = 1 << 0xFF  # to the lexer, a token given by id starts with this byte


class _TooLong(Exception):
    pass


def find_lexical(graph: Graph) -> set[Node]:
    """The nodes that can be a lexeme or a part of one. The children of each are among them."""
    lexical = _regular(graph)
    if graph.root in lexical:  # no recursion: the whole grammar is one lexeme
        return lexical
    try:
        rivalries = _Automaton(graph).rivalries()
    except _TooLong:
        return {node for node in lexical if isinstance(node, Character)}
    rivalries_of = defaultdict(list)
    for rivals in rivalries:
        for node in rivals:
            rivalries_of[node].append(rivals)
    parsed = [node for node in graph.nodes if node not in lexical]
    for node in parsed:
        affected = [parent for parent, _ in graph.uses[node]]
        for rivals in rivalries_of[node]:
            affected += rivals
            rivals.clear()
        for other in affected:
            if other in lexical:
                lexical.remove(other)
                parsed.append(other)
    return lexical


def _regular(graph: Graph) -> set[Node]:
    """The nodes without recursion or tokens, less any series that llguidance cannot afford to spell out."""
    lengths: dict[Node, int] = {}
    for node in graph.derive(lambda node: 1 if isinstance(node, Token) else len(node.children)):
        if all(child in lengths for child in node.children):
            is_run = isinstance(node, Series) or len(node.children) == 1
            if (length := sum(map(lengths.__getitem__, node.children)) if is_run else 1) <= _LONGEST_SERIES:
                lengths[node] = length
    return set(lengths)


class _Automaton:
    """A state is the set of steps that may come next. Its letters are the first bytes of characters."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nullable = set(graph.derive(_needed_to_be_empty))
        self._budget = 500_000 + 20 * len(graph.nodes)  # states can be exponentially many
        self._firsts: dict[Node, list[Node]] = {}

    def rivalries(self) -> list[set[Node]]:
        """Sets of nodes whose steps may compete for a byte."""
        rivalries = []
        states = [frozenset({(self._graph.root, self._graph.root)})]
        seen_states, seen_leaves = set(states), set()
        for state in states:
            for moves in self._moves(state):
                if len(makers := {maker for maker, _ in moves}) > 1:
                    rivalries.append(makers)
                if (leaves := frozenset(leaf for _, leaf in moves)) not in seen_leaves:
                    seen_leaves.add(leaves)
                    if (following := self._steps_after(leaves)) not in seen_states:
                        seen_states.add(following)
                        states.append(following)
        return rivalries

    def _moves(self, state: frozenset[Step]) -> Iterable[list[Step]]:
        """For each class of bytes that act alike, the leaves that take them, each with its step's maker."""
        by_bytes: dict[int, list[Step]] = defaultdict(list)
        for maker, entered in state:
            leaves = self._first_leaves(entered)
            self._spend(len(leaves))
            for leaf in leaves:
                first = _first_bytes(leaf.ranges) if isinstance(leaf, Character) else _ANY_TOKEN
                by_bytes[first].append((maker, leaf))
        if len(by_bytes) == 1:
            yield from by_bytes.values()
            return
        classes = [2**256 - 1]
        for first in by_bytes:
            self._spend(len(classes) // 8)
            classes = [part for alike in classes for part in (alike & first, alike & ~first) if part]
        for alike in classes:
            moves = [move for first, moves in by_bytes.items() if first & alike for move in moves]
            self._spend(len(moves))
            yield moves

    def _first_leaves(self, start: Node) -> list[Node]:
        if start not in self._firsts:
            nodes, seen = [start], {start}
            for node in nodes:
                for child in self._reachable(node, 0) if isinstance(node, Series) else node.children:
                    if child not in seen:
                        seen.add(child)
                        nodes.append(child)
            self._spend(len(nodes))
            self._firsts[start] = [node for node in nodes if isinstance(node, Character | Token)]
        return self._firsts[start]

    def _steps_after(self, leaves: frozenset[Node]) -> frozenset[Step]:
        steps: set[Step] = set()
        ended, seen = list(leaves), set(leaves)
        for node in ended:
            self._spend(len(self._graph.uses[node]))
            for parent, index in self._graph.uses[node]:
                if isinstance(parent, Series):
                    following = self._reachable(parent, index + 1)
                    steps.update((parent, child) for child in following)
                    if following and following[-1] not in self._nullable:
                        continue
                elif isinstance(parent, Repeat) and parent.most != 1:
                    steps.add((parent, node))
                if parent not in seen:
                    seen.add(parent)
                    ended.append(parent)
        return frozenset(steps)

    def _reachable(self, series: Series, start: int) -> list[Node]:
        """The children from `start` on, up to the first that cannot be empty."""
        end = start
        while end < len(series.children) and series.children[end] in self._nullable:
            end += 1
        self._spend(end - start)
        return series.children[start : end + 1]

    def _spend(self, work: int) -> None:
        self._budget -= work
        if self._budget < 0:
            raise _TooLong


def _needed_to_be_empty(node: Node) -> int:
    if isinstance(node, Repeat):
        return min(node.least, 1)
    return 1 if isinstance(node, Character | Token | Choice) else len(node.children)


@functools.lru_cache(maxsize=4096)
def _first_bytes(ranges: tuple[tuple[int, int], ...]) -> int:
    """A bit for each byte that may start one of these characters."""
    bits = 0
    for low, high in ranges:
        bits |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
    return bits

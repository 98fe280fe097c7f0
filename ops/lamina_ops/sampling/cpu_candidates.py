"""One row's candidates inside a CPU kernel.

Only the vectors that still hold a candidate are kept, packed together. After the first filter there are
usually a few dozen, so the passes that follow cost next to nothing.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from lamina_ops.native.code import F32, I16, I64, LANES, Code, Pointer, Value
from lamina_ops.native.functions import LOG2_E, exp2
from lamina_ops.sampling.candidates import TINY, Term

ABSENT = -math.inf
SCRATCH_ROWS = 4


class _Vectors:
    """Vectors of keys, each with a vector that goes along. Lanes with the key ABSENT are empty."""

    def __init__(self, keys: Pointer, companions: Pointer) -> None:
        self.code, self.keys, self.companions = keys.code, keys, companions
        self.end = self.code.variable(0)

    def __iter__(self) -> Iterator[tuple[Value, Value]]:
        for at in self.code.range(0, self.end.value, LANES):
            yield self.keys.load(at), self.companions.load(at)

    def fold(self, start: float, term: Callable[[Value, Value], Any], combine: Callable[..., Value]) -> Value:
        lanes = self.code.variable(self.code.full(start))
        for keys, companions in self:
            lanes.value = combine(term(keys, companions), lanes.value)
        return lanes.value.reduce(combine)

    def refill(self, vectors: Iterator[tuple[Value, Value]]) -> None:
        """`vectors` may read the old contents, as writing never overtakes it."""
        end = self.code.variable(0)
        for keys, companions in vectors:
            self.keys[end.value], self.companions[end.value] = keys, companions
            is_used = (keys > ABSENT).view(I16).lane(0).differs(0)
            end.value += self.code.where(is_used, LANES, 0)
        self.end.value = end.value


class Row:
    """`Candidates`, with the scores as keys and the ids, as floats, beside them."""

    def __init__(self, scratch: Pointer, width: Value, load: Callable[[Value], Value]) -> None:
        """`scratch` has room for `SCRATCH_ROWS * width` floats. `load` gives the scores from an offset on."""
        self.code: Code = scratch.code
        self._left = _Vectors(scratch, scratch + width)
        self._undecided = _Vectors(scratch + 2 * width, scratch + 3 * width)
        for at in self.code.range(0, width, LANES):
            self._left.keys[at] = load(at)
            self._left.companions[at] = self.code.constant(range(LANES), F32) + at.to(F32)
        self._left.end.value = width
        self.where: Callable[[Any, Any, Any], Any] = self.code.where
        self.maximum: Callable[[Any, Any], Any] = lambda a, b: self.code.maximum(a, self.code.value(b, F32))
        self.exp: Term = lambda x: exp2(x * LOG2_E)
        self.log: Term = lambda x: self.code.call("llvm.log.f32", F32, x)
        self.sqrt: Term = lambda x: self.code.call("llvm.sqrt.f32", F32, x)

    def _if_present(self, scores: Value, value: Any, absent: float) -> Value:
        return self.code.where(scores > ABSENT, self.code.value(value, F32), absent)

    def sum(self, term: Term) -> Value:
        return self._left.fold(0.0, lambda x, ids: self._if_present(x, term(x), 0.0), operator.add)

    def max(self, term: Term) -> Value:
        return self._left.fold(ABSENT, lambda x, ids: self._if_present(x, term(x), ABSENT), self.code.maximum)

    def cutoff(self, rank: Term, weight: Term, needed: Callable[[Any], Any]) -> Value:
        return self._select(lambda x, ids: rank(x), weight, needed)

    def best(self) -> Value:
        peak = self.max(lambda x: x)
        first = self._left.fold(
            math.inf, lambda x, ids: self.where(x.equals(peak), ids, math.inf), self.code.minimum
        )
        return self.where(peak > ABSENT, first, -1.0)

    def pick(self, weight: Term, share: Value) -> Value:
        return self.code.maximum(
            -1.0, 0.0 - self._select(lambda x, ids: 0.0 - ids, weight, lambda total: total * share)
        )

    def score_of(self, token: Value) -> Value:
        return self._left.fold(
            ABSENT, lambda x, ids: self.where(ids.equals(token), x, ABSENT), self.code.maximum
        )

    def edit(self, amounts: tuple[Pointer, Pointer, Value], change: Callable[[Any, Any, Any], Any]) -> None:
        (tokens, values, room), code, scores = amounts, self.code, self._left.keys
        place = code.variable(0)
        for _ in code.repeat_while(
            lambda: (place.value < room) & (tokens[code.minimum(room - 1, place.value)] >= 0)
        ):
            token = tokens[place.value].to(I64)
            with code.when(token < self._left.end.value), code.when(scores[token] > ABSENT):
                scores[token] = change(scores[token], values[place.value], place.value.to(F32))
            place.value += 1

    def keep(self, test: Term) -> None:
        self._left.refill((self.where(test(x), x, ABSENT), ids) for x, ids in self._left)

    def narrow(self, wanted: Value, rule: Callable[[], Term]) -> None:
        with self.code.when(wanted):
            self.keep(rule())

    def either(self, wanted: Value, compute: Callable[[], Any], otherwise: Value) -> Value:
        result = self.code.variable(otherwise)
        with self.code.when(wanted):
            result.value = compute()
        return result.value

    def pop(self) -> Value:
        """`best`, which is then no longer a candidate."""
        token = self.best()
        self._left.refill((self.where(ids.equals(token), ABSENT, x), ids) for x, ids in self._left)
        return token

    def _select(
        self, rank: Callable[[Value, Value], Value], weight: Term, needed: Callable[[Any], Any]
    ) -> Value:
        """Split the range of the ranks until one is left. Each turn sets at least one rank aside."""
        code, undecided = self.code, self._undecided
        total, low, high = (
            code.variable(code.full(0.0)),
            *(code.variable(code.value(0.0, F32)) for _ in range(2)),
        )

        def weighed() -> Iterator[tuple[Value, Value]]:
            for x, ids in self._left:
                weights = self._if_present(x, weight(x), 0.0)
                total.value += weights
                yield code.where(weights > 0.0, rank(x, ids), ABSENT), weights

        def with_range(vectors: Iterator[tuple[Value, Value]]) -> Iterator[tuple[Value, Value]]:
            lows, highs = code.variable(code.full(math.inf)), code.variable(code.full(ABSENT))
            for ranks, weights in vectors:
                lows.value = code.minimum(self._if_present(ranks, ranks, math.inf), lows.value)
                highs.value = code.maximum(ranks, highs.value)
                yield ranks, weights
            low.value, high.value = lows.value.reduce(code.minimum), highs.value.max()

        undecided.refill(with_range(weighed()))
        missing = code.variable(code.maximum(TINY, needed(total.value.sum())))
        for _ in code.repeat_while(lambda: low.value < high.value):
            split = low.value * 0.25 + high.value * 0.75  # the answer is usually among the few high ranks
            middle = code.where((split > low.value) & (split < high.value), split, high.value)
            above = undecided.fold(0.0, lambda r, w: code.where(r >= middle, w, 0.0), operator.add)  # noqa: B023
            is_enough = above >= missing.value
            missing.value -= code.where(is_enough, 0.0, above)
            rest = ((code.where((r >= middle).equals(is_enough), r, ABSENT), w) for r, w in undecided)
            undecided.refill(with_range(rest))
        return low.value

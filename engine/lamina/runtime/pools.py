"""A sequence's place in every group of the cache at once."""

import bisect
import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lamina.runtime.budget import Budget
from lamina.runtime.pages import PagePool
from lamina.runtime.pool import Marks, Match, Memory, Pool, Span
from lamina.runtime.prefixes import PageKeys
from lamina.runtime.states import StatePool


@dataclasses.dataclass(eq=False)
class Chain:
    """The pages of one sequence."""

    written: int = 0  # slots
    writable: int = 0  # the least of its spans'
    spans: dict[Pool, Span] = dataclasses.field(default_factory=lambda: collections.defaultdict(Span))


class Prefix(NamedTuple):
    length: int
    matches: dict[Pool, Match]


class Pools:
    """A method that returns False has found too few pages available, and has changed nothing."""

    def __init__(self, budget: Budget, memories: Sequence[Memory]) -> None:
        self.all: list[Pool] = [
            (StatePool if room.group.recurrent else PagePool)(budget, room, memory)
            for room, memory in zip(budget.rooms, memories, strict=True)
        ]
        self.paged = [pool for pool in self.all if isinstance(pool, PagePool)]
        self.states = [pool for pool in self.all if isinstance(pool, StatePool)]
        self.forgets = any(pool.group.window or pool.group.recurrent for pool in self.all)
        self.fleeting: list[Pool] = [*self.paged[1:], *self.states]  # which have no room for a whole context
        self._columns = budget.table_columns

    def reserve(self, chain: Chain, stop: int) -> bool:
        """Let a chain write its slots up to `stop`, or under a window, as many of them as a step holds."""
        written, spans = chain.written, chain.spans
        wanted = {
            pool: range(max(written, spans[pool].writable), pool.ahead(written, stop)) for pool in self.all
        }
        return self._own(chain, {pool: slots for pool, slots in wanted.items() if slots})

    def add_page(self, chain: Chain, row: np.ndarray) -> bool:
        """`reserve` and `enter` for one more token, written out for the common case of one plain pool."""
        if self.forgets:
            return False
        (pool,) = self.paged
        if not pool.add_page(span := chain.spans[pool], chain.written):
            return False
        row[len(span.pages) - 1], chain.writable = span.pages[-1], span.writable
        return True

    def enter(self, chain: Chain, row: np.ndarray, start: int = 0) -> None:
        """Fill in a row of the page table, from the page of this slot on."""
        for pool, column in zip(self.all, self._columns, strict=False):
            first, pages = pool.indices(start, start + 1).start, chain.spans[pool].pages
            row[column + first : column + len(pages)] = pages[first:]

    def promise(self, chain: Chain, start: int) -> None:
        """The next step writes the chain's slots from this one on."""
        for pool in self.all:
            pool.unwritten.update(chain.spans[pool].pages[i] for i in pool.indices(start, chain.written))

    def clear_promises(self) -> None:
        for pool in self.all:
            pool.unwritten.clear()

    def would_copy_unwritten(self, chain: Chain) -> bool:
        return any(
            span.writable == chain.written
            and pool.is_copied_at(chain.written)
            and span.pages[-1] in pool.unwritten
            for pool, span in chain.spans.items()
        )

    def move_on(self, chain: Chain, marks: Marks, pools: Iterable[Pool] | None = None) -> None:
        """Only once the steps that write the chain have started."""
        for pool in self.all if pools is None else pools:
            pool.move_on(chain.spans[pool], chain.written, marks)

    def fork(self, chain: Chain, pools: Iterable[Pool] | None = None) -> Chain:
        fork = Chain(chain.written, chain.written)
        for pool in self.all if pools is None else pools:
            fork.spans[pool] = pool.fork(chain.spans[pool], chain.written)
        self._settle(chain)
        return fork

    def can_trim(self, chain: Chain, length: int) -> bool:
        return length in (0, chain.written) or self.can_keep(chain, range(length))

    def trim(self, chain: Chain, length: int = 0) -> None:
        for pool, span in chain.spans.items():
            pool.trim(span, length)
        chain.written = chain.writable = length

    def roll_back(self, chain: Chain, earlier: Chain, kept: int = 0) -> None:
        """To a fork of the pools that a trim cannot bring back, which is left with the later pages.

        In the other pools, the slots before `kept` stay the chain's, to be written again.
        """
        for pool in earlier.spans:
            chain.spans[pool], earlier.spans[pool] = earlier.spans[pool], chain.spans[pool]
        self.trim(chain, max(earlier.written, kept))
        chain.written = earlier.written

    def publish(self, chain: Chain, keys: list[bytes], start: int, with_state: bool) -> None:
        """Offer the pages from this slot on to other sequences. A state needs the keys of all it has seen."""
        for pool in self.paged:
            pool.publish(chain.spans[pool], keys, start)
        if with_state and keys:
            for states in self.states:
                states.checkpoint(chain.spans[states], chain.written, keys[-1])
            self._settle(chain)

    def match(self, keys: PageKeys, length: int) -> Prefix:
        """The longest prefix, up to this length, that every pool can go on from."""
        matches: dict[Pool, Match] = {}
        while len(matches) < len(self.all):
            pool = self.all[len(matches)]
            match = pool.match(keys.up_to(length))
            matches = matches | {pool: match} if match.length == length or not matches else {}
            length = match.length
        return Prefix(length, matches)

    def must_wait(self, prefix: Prefix) -> bool:
        return any(pool.must_wait(match) for pool, match in prefix.matches.items())

    def fits(self, prefix: Prefix, slots: int, running: int) -> bool:
        return all(pool.fits(match, slots, running) for pool, match in prefix.matches.items())

    def adopt(self, prefix: Prefix) -> Chain:
        chain = Chain(prefix.length, prefix.length)
        chain.spans |= {pool: pool.adopt(match) for pool, match in prefix.matches.items()}
        return chain

    def take(self, chain: Chain) -> list[Any]:
        """For each block, the slots that the chain still holds, or its state. See `Cached.take_slots`."""
        spans = ((pool, chain.spans[pool]) for pool in self.all)
        parts = [pool.memory.take(pool.slots(span, span.first, chain.written)) for pool, span in spans]
        return [next(filter(None, block), None) for block in zip(*parts, strict=True)]

    def put(self, chain: Chain, taken: list[Any]) -> bool:
        """The inverse of `take`, into a chain that has its length and no pages."""
        firsts = {
            pool: chain.written - pool.memory.count(taken) if pool in self.paged else 0 for pool in self.all
        }
        if not self._own(chain, {pool: range(first, chain.written) for pool, first in firsts.items()}):
            return False
        for pool, first in firsts.items():
            chain.spans[pool].first = first
            pool.memory.put(pool.slots(chain.spans[pool], first, chain.written), taken)
        return True

    def can_keep(self, chain: Chain, slots: Sequence[int]) -> bool:
        """Whether a chain of only these slots, which are in order, would have all that it reads."""
        return not self.states and all(
            bisect.bisect_left(slots, chain.spans[pool].first) <= pool.oldest(len(slots))
            for pool in self.paged
        )

    def keep(self, chain: Chain, slots: Sequence[int], shifts: Sequence[int], same: int) -> bool:
        """Close up these slots and turn their keys. The first `same` of them are right as they are."""
        firsts = {pool: bisect.bisect_left(slots, chain.spans[pool].first) for pool in self.paged}
        targets: dict[Pool, range] = {
            pool: range(max(same, first), len(slots)) for pool, first in firsts.items()
        }
        if not self._own(chain, targets):
            return False
        for pool, first in firsts.items():
            span, start = chain.spans[pool], targets[pool].start
            places = pool.slots(span, 0, chain.written)
            pool.memory.move(
                [places[slot] for slot in slots[start:]], places[start : len(slots)], shifts[start:]
            )
            span.first = first
        self.trim(chain, len(slots))
        return True

    def shift_last(self, chain: Chain, shifts: Sequence[int]) -> None:
        """Turn the keys of the last slots, which no other sequence may see."""
        for pool in self.paged:
            span = chain.spans[pool]
            slots = pool.slots(span, max(span.first, chain.written - len(shifts)), chain.written)
            pool.memory.move(slots, slots, shifts[len(shifts) - len(slots) :])

    def _own(self, chain: Chain, wanted: Mapping[Pool, range]) -> bool:
        if not all(
            pool.has_room(chain.spans[pool], slots.start, slots.stop) for pool, slots in wanted.items()
        ):
            return False
        for pool, slots in wanted.items():
            pool.own(chain.spans[pool], slots.start, slots.stop)
        self._settle(chain)
        return True

    def _settle(self, chain: Chain) -> None:
        chain.writable = min((chain.spans[pool].writable for pool in self.all), default=0)

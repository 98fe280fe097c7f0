"""Who holds which page. Pages that nobody holds are the prefix cache. It knows no tensor."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

from lamina.runtime.budget import Budget
from lamina.runtime.prefixes import SortedKeys, token_count

MIN_COPIED_TOKENS = 4  # fewer are computed again sooner than their page is copied


class Memory(Protocol):
    """The pages' contents. Each call takes effect after the steps that have been started."""

    def read(self, page: int) -> Any: ...

    def write(self, page: int, contents: Any) -> None: ...

    def to_host(self, contents: Any) -> Any: ...

    def move(self, sources: Sequence[int], targets: Sequence[int], shifts: Sequence[int]) -> None: ...

    def take(self, slots: Sequence[int]) -> Any: ...

    def put(self, slots: Sequence[int], taken: Any) -> None: ...


@dataclasses.dataclass(eq=False)
class Chain:
    """The pages of one sequence."""

    pages: list[int] = dataclasses.field(default_factory=list)
    written: int = 0  # slots
    writable: int = 0  # the slots from `written` up to here are in its pages, and are its alone


@dataclasses.dataclass(frozen=True)
class Match:
    keys: list[bytes]
    length: int  # in tokens. The last page may hold others after them


class PagePool:
    def __init__(self, budget: Budget, memory: Memory) -> None:
        self.memory, self.page_size, self._spill_pages = memory, budget.page_size, budget.spill_pages
        self.holders = [0] * budget.pages
        self.free = list(reversed(range(budget.pages)))
        self.idle: collections.OrderedDict[int, None] = collections.OrderedDict()  # least recently used first
        self.unwritten: set[int] = set()  # promised by a step that has not started, so not yet to be copied
        self._keys: dict[int, bytes] = {}
        self._pages: dict[bytes, int] = {}
        self._spilled: collections.OrderedDict[bytes, Any] = collections.OrderedDict()
        self._sorted = SortedKeys()  # of both

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def page_count(self, slots: int) -> int:
        return -(-slots // self.page_size)

    def slots(self, chain: Chain, start: int, stop: int) -> list[int]:
        """A chain's slots, counted through the whole pool."""
        size = self.page_size
        return [chain.pages[slot // size] * size + slot % size for slot in range(start, stop)]

    def reserve(self, chain: Chain, stop: int) -> bool:
        """Let a chain write its slots up to `stop`. False if too few pages are available."""
        return stop <= chain.writable or self.own(chain, max(chain.written, chain.writable), stop)

    def own(self, chain: Chain, start: int, stop: int) -> bool:
        """Let a chain write from `start` on, by copying the pages that others see and adding new ones."""
        size = self.page_size
        borrowed = [
            index
            for index in range(start // size, len(chain.pages))
            if self._is_borrowed(chain.pages[index], max(0, start - index * size))
        ]
        more = self.page_count(stop) - len(chain.pages)
        if max(more, 0) + sum(self.holders[chain.pages[index]] > 1 for index in borrowed) > self.available:
            return False
        for index in borrowed:
            contents = self.memory.read(chain.pages[index])
            self._drop(chain.pages[index])  # first, so that it can be the one that is evicted
            chain.pages[index] = self._take()
            self.memory.write(chain.pages[index], contents)
        chain.pages += [self._take() for _ in range(more)]
        chain.writable = len(chain.pages) * self.page_size
        return True

    def fork(self, chain: Chain) -> Chain:
        """A chain with the same contents. It copies the last page when it comes to write there."""
        pages = chain.pages[: self.page_count(chain.written)]
        for page in pages:
            self._hold(page)
        return Chain(pages, chain.written, chain.written)

    def trim(self, chain: Chain, length: int = 0) -> None:
        """The last pages go first, so that they are evicted before those that they need."""
        while len(chain.pages) > self.page_count(length):
            self._drop(chain.pages.pop())
        chain.written = chain.writable = length

    def publish(self, pages: Sequence[int], keys: Sequence[bytes]) -> None:
        """Offer pages to other sequences. The slots that a key covers are never written again."""
        for page, key in zip(pages, keys, strict=False):
            if key in self._pages or token_count(key) < token_count(self._keys.get(page, b"")):
                continue
            if page in self._keys:
                self._sorted.remove(self._unname(page))
            if self._spilled.pop(key, None) is None:
                self._sorted.add(key)
            self._keys[page], self._pages[key] = key, page

    def match(self, keys: list[bytes]) -> Match:
        """The longest prefix that is cached."""
        length = 0
        for index, key in enumerate(keys):
            if token_count(key) < self.page_size or not (key in self._pages or key in self._spilled):
                shared, nearest = self._sorted.nearest(key)
                copied = shared >= MIN_COPIED_TOKENS
                return Match(keys[:index] + [nearest] * copied, length + shared * copied)
            length += self.page_size
        return Match(keys, length)

    def must_wait(self, match: Match) -> bool:
        """Whole pages can be shared within the step that writes them, but a copy has to follow it."""
        return match.length % self.page_size > 0 and self._pages.get(match.keys[-1]) in self.unwritten

    def cost(self, match: Match, slots: int) -> int:
        """How many of the available pages a chain of this length takes, if it starts from the match."""
        whole = match.keys[: match.length // self.page_size]
        held = sum(key in self._pages and self.holders[self._pages[key]] > 0 for key in whole)
        return self.page_count(slots) - held

    def adopt(self, match: Match) -> Chain:
        # Whatever is wanted is secured first, as bringing one page back may evict or drop another.
        spilled = {key: self._spilled.pop(key) for key in match.keys if key in self._spilled}
        for key in match.keys:
            if key not in spilled:
                self._hold(self._pages[key])
        for key, contents in spilled.items():
            page = self._take()
            self._keys[page], self._pages[key] = key, page
            self.memory.write(page, contents)
        return Chain([self._pages[key] for key in match.keys], match.length, match.length)

    def forget(self) -> None:
        """Empty the prefix cache."""
        self.free += self.idle
        for table in (self.idle, self._keys, self._pages, self._spilled):
            table.clear()
        self._sorted = SortedKeys()

    def _is_borrowed(self, page: int, offset: int) -> bool:
        """Whether a write at this offset would change what another sequence sees, now or later."""
        return self.holders[page] > 1 or token_count(self._keys.get(page, b"")) > offset

    def _hold(self, page: int) -> None:
        self.holders[page] += 1
        self.idle.pop(page, None)

    def _drop(self, page: int) -> None:
        self.holders[page] -= 1
        if not self.holders[page]:
            if page in self._keys:
                self.idle[page] = None
            else:
                self.free.append(page)

    def _take(self) -> int:
        page = self.free.pop() if self.free else self._evict()
        self.holders[page] = 1
        return page

    def _evict(self) -> int:
        page, _ = self.idle.popitem(last=False)
        key = self._unname(page)
        self._spilled[key] = self.memory.to_host(self.memory.read(page)) if self._spill_pages else None
        if len(self._spilled) > self._spill_pages:
            self._sorted.remove(self._spilled.popitem(last=False)[0])
        return page

    def _unname(self, page: int) -> bytes:
        key = self._keys.pop(page)
        del self._pages[key]
        return key

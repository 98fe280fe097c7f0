"""Who holds which page of one group. Pages that nobody holds are the prefix cache. It knows no tensor."""

import abc
import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from lamina.runtime.budget import Budget
from lamina.runtime.prefixes import SortedKeys
from lamina.runtime.rooms import Room

NO_PAGE = -1
Marks = Mapping[int, bytes]  # the lengths at which other requests may leave a sequence, with their keys


class Memory(Protocol):
    """The contents of one group's pages. Each call takes effect after the steps that have been started."""

    def read(self, page: int) -> Any: ...

    def write(self, page: int, contents: Any) -> None: ...

    def to_host(self, contents: Any) -> Any: ...

    def move(self, sources: Sequence[int], targets: Sequence[int], shifts: Sequence[int]) -> None: ...

    def take(self, slots: Sequence[int]) -> list[Any]: ...

    def count(self, taken: list[Any]) -> int: ...

    def put(self, slots: Sequence[int], taken: list[Any]) -> None: ...


@dataclasses.dataclass(eq=False)
class Span:
    """The pages of one sequence in one pool."""

    pages: list[int] = dataclasses.field(default_factory=list)
    first: int = 0  # the slots before this one are gone
    writable: int = 0  # the slots that are not yet written, up to here, are in its pages and are its alone


class Match(NamedTuple):
    keys: list[bytes]
    length: int  # in tokens. The last page may hold others after them
    first: int = 0  # the slot at which the first of the keys starts


class Pool(abc.ABC):
    def __init__(self, budget: Budget, room: Room, memory: Memory) -> None:
        self.memory, self.group, self.page_size = memory, room.group, budget.page_size
        self.holders = [0] * room.pages
        self.free = list(reversed(range(room.pages)))
        # The next to be evicted first, with whether each is worth spilling.
        self.idle: collections.OrderedDict[int, bool] = collections.OrderedDict()
        self.unwritten: set[int] = set()  # promised by a step that has not started, so not yet to be copied
        self._spill_pages = room.spill_pages
        self._keys: dict[int, bytes] = {}
        self._pages: dict[bytes, int] = {}
        self._spilled: collections.OrderedDict[bytes, Any] = collections.OrderedDict()
        self._sorted = SortedKeys()  # of both

    @abc.abstractmethod
    def indices(self, start: int, stop: int) -> range:
        """Which of a span's pages hold these slots."""

    @abc.abstractmethod
    def slots(self, span: Span, start: int, stop: int) -> list[int]:
        """What holds these slots of a span, counted through the whole pool."""

    @abc.abstractmethod
    def oldest(self, length: int) -> int:
        """The first slot that a sequence of this length reads when it goes on."""

    @abc.abstractmethod
    def ahead(self, written: int, stop: int) -> int:
        """How far to reserve for a sequence that will write up to `stop`."""

    @abc.abstractmethod
    def move_on(self, span: Span, written: int, marks: Marks) -> None:
        """Let go of what a sequence has left behind, in such a way that its marks are evicted last."""

    @abc.abstractmethod
    def match(self, keys: list[bytes]) -> Match:
        """The longest prefix that a sequence can go on from."""

    @abc.abstractmethod
    def fits(self, match: Match, slots: int, running: int) -> bool:
        """Whether a sequence of this length can start from the match, and not be pushed out at once."""

    @abc.abstractmethod
    def _is_borrowed(self, page: int, start: int) -> bool:
        """Whether a write from this slot of the page on would change what another sees, now or later."""

    @abc.abstractmethod
    def _end(self, span: Span, stop: int) -> int:
        """How far a span that owns the slots up to `stop` can write."""

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def has_room(self, span: Span, start: int, stop: int) -> bool:
        pages = span.pages
        lacking = (pages[i] if i < len(pages) else NO_PAGE for i in self._lacking(span, start, stop))
        return sum(page == NO_PAGE or self.holders[page] > 1 for page in lacking) <= self.available

    def own(self, span: Span, start: int, stop: int) -> None:
        """Let a span write these slots, by copying the pages that others see and adding new ones."""
        for index in self._lacking(span, start, stop):
            span.pages += [NO_PAGE] * (index + 1 - len(span.pages))
            if span.pages[index] == NO_PAGE:
                span.pages[index] = self._take()
            else:
                contents = self.memory.read(span.pages[index])
                self._drop(span.pages[index])  # first, so that it can be the one that is evicted
                span.pages[index] = self._take()
                self.memory.write(span.pages[index], contents)
        span.writable = self._end(span, stop)

    def fork(self, span: Span, written: int) -> Span:
        """A span with the same contents. It copies the last page when it comes to write there."""
        pages = span.pages[: len(self.indices(0, written))]
        self._hold(page for page in pages if page != NO_PAGE)
        return Span(pages, span.first, written)

    def trim(self, span: Span, length: int) -> None:
        """The last pages go first, so that they are evicted before those that they need."""
        for _ in range(len(span.pages) - len(self.indices(0, length))):
            if (page := span.pages.pop()) != NO_PAGE:
                self._drop(page)
        span.first, span.writable = min(span.first, length), length

    def must_wait(self, match: Match) -> bool:
        """Whole pages can be shared within the step that writes them, but a copy has to follow it."""
        last = self._pages.get(match.keys[-1]) if match.keys else None
        return last in self.unwritten and self.is_copied_at(match.length)

    def is_copied_at(self, length: int) -> bool:
        """Whether a sequence that goes on from this length writes to its last page."""
        return self.indices(length, length + 1).start < len(self.indices(0, length))

    def adopt(self, match: Match) -> Span:
        # Whatever is wanted is secured first, as bringing one page back may evict or drop another.
        spilled = {key: self._spilled.pop(key) for key in match.keys if key in self._spilled}
        self._hold(self._pages[key] for key in match.keys if key not in spilled)
        for key, contents in spilled.items():
            page = self._take()
            self._keys[page], self._pages[key] = key, page
            self.memory.write(page, contents)
        gone = [NO_PAGE] * (match.first // self.page_size)
        return Span(gone + [self._pages[key] for key in match.keys], match.first, match.length)

    def forget(self) -> None:
        """Empty the prefix cache."""
        self.free += self.idle
        for table in (self.idle, self._keys, self._pages, self._spilled):
            table.clear()
        self._sorted = SortedKeys()

    def forget_along(self, keys: list[bytes]) -> None:
        """Take out every prefix of the sequence whose pages have these keys."""
        for _, key in self._sorted.along(keys, self.page_size):
            self._sorted.remove(key)
            if self._spilled.pop(key, None) is None:
                self._unname(page := self._pages[key])
                if page in self.idle:
                    del self.idle[page]
                    self.free.append(page)

    def _lacking(self, span: Span, start: int, stop: int) -> list[int]:
        return [
            index
            for index in self.indices(start, stop)
            if index >= len(span.pages)
            or span.pages[index] == NO_PAGE
            or self._is_borrowed(span.pages[index], max(0, start - index * self.page_size))
        ]

    def _name(self, page: int, key: bytes) -> None:
        if page in self._keys:
            self._sorted.remove(self._unname(page))
        if self._spilled.pop(key, None) is None:
            self._sorted.add(key)
        self._keys[page], self._pages[key] = key, page

    def _unname(self, page: int) -> bytes:
        key = self._keys.pop(page)
        del self._pages[key]
        return key

    def _hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] += 1
            self.idle.pop(page, None)

    def _drop(self, page: int, is_wanted: bool = True) -> None:
        self.holders[page] -= 1
        if not self.holders[page]:
            if page in self._keys:
                self.idle[page] = is_wanted
                self.idle.move_to_end(page, last=is_wanted)
            else:
                self.free.append(page)

    def _take(self) -> int:
        page = self.free.pop() if self.free else self._evict()
        self.holders[page] = 1
        return page

    def _evict(self) -> int:
        page, is_wanted = self.idle.popitem(last=False)
        key = self._unname(page)
        if is_wanted and self._spill_pages:
            self._spilled[key] = self.memory.to_host(self.memory.read(page))
            if len(self._spilled) > self._spill_pages:
                self._sorted.remove(self._spilled.popitem(last=False)[0])
        else:
            self._sorted.remove(key)
        return page

"""Self-Extend (Jin et al., arXiv:2401.01325): distant tokens share positions."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class SelfExtend:
    """Slots come in windows. All but the newest two are grouped, so a token sees a whole window as it is.

    A position depends on its slot and the sequence's length alone, never on how the sequence was chunked.
    """

    group: int
    window: int  # a multiple of `group`

    def shift(self, slot: int) -> int:
        """From a slot to its position, when it is written."""
        return -max(slot // self.window - 1, 0) * (self.window - self.window // self.group)

    def boundary_after(self, slot: int) -> int:
        return (slot // self.window + 1) * self.window

    def moves_before(self, slot: int) -> list[int]:
        """How far each of the slots just before this one must move, before it is written."""
        if slot % self.window or slot < 2 * self.window:
            return []
        older, before = np.arange(slot - 2 * self.window, slot - self.window), self.shift(slot - 1)
        return (older // self.group - older - before).tolist() + [self.shift(slot) - before] * self.window

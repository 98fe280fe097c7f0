"""What a reply may hold, which its grammar, its reader and its budget all go by."""

from dataclasses import dataclass
from enum import Enum, auto

from lamina.text.tools.definitions import Toolbox
from lamina.text.tools.formats import CallFormat, ReasoningFormat
from lamina.text.tools.markers import Markers


class Start(Enum):
    """Where the prompt leaves the model."""

    FRESH = auto()
    IN_REASONING = auto()
    AFTER_REASONING = auto()
    IN_ANSWER = auto()


@dataclass(frozen=True)
class Plan:
    toolbox: Toolbox
    calls: CallFormat | None  # None when no tools are offered
    reasoning: ReasoningFormat | None
    markers: Markers
    start: Start

    @property
    def messages(self) -> ReasoningFormat | None:
        """The reasoning format, if it makes the reply a series of messages."""
        return self.reasoning if self.reasoning and self.reasoning.headers else None

    @property
    def text_endings(self) -> list[str]:
        """The markers that count in the midst of the answer's text."""
        openers = self.calls.openers if self.calls and not self.calls.header else []
        return [*openers, self.messages.close] if self.messages else openers

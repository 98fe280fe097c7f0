"""An assistant's turn with tool calls and reasoning: its prompt, its grammar and its reader."""

from lamina.text.tools.reader import Delta, Reader
from lamina.text.tools.turn import ChatTurn

__all__ = ["ChatTurn", "Delta", "Reader"]

from typing import Any


class LaminaError(Exception):
    """The base of every error that a user can cause. Its message is one line."""

    results: list[Any] | None = None  # if one request of a batch failed as it ran: each one's result or error


class ContextError(LaminaError):
    """A prompt is longer than the context."""

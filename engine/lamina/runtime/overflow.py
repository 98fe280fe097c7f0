"""Which tokens leave a context that is too small for them."""

from lamina.errors import LaminaError
from lamina.options import GenerateOptions

MIN_MOVING_TOKENS = 8  # after the kept ones


class Window:
    """The model sees the first `keep` tokens of the prompt and output, then all from `keep + dropped` on.

    What follows the gap is computed afresh. That costs about one prefilled token for each generated one, and
    gives exactly the model's answer to the shorter text, which turning cached keys does not.
    """

    def __init__(self, options: GenerateOptions, prompt_tokens: int, context: int) -> None:
        self.keep = min(prompt_tokens, context // 4) if options.keep is None else options.keep
        self.dropped, self._context = 0, context
        moving = context - self.keep
        if (options.context_shift or options.truncate_prompt) and moving < MIN_MOVING_TOKENS:
            raise LaminaError(
                f"keep={self.keep} must leave {MIN_MOVING_TOKENS} tokens of the context of {context}"
            )
        if options.truncate_prompt and prompt_tokens >= context:
            room = min(moving // 2, context if options.max_tokens is None else options.max_tokens)
            self.dropped = prompt_tokens - (context - room)

    def view(self, tokens: list[int]) -> list[int]:
        return tokens[: self.keep] + tokens[self.keep + self.dropped :]

    def shift(self) -> None:
        self.dropped += (self._context - self.keep) // 2

    def back_up(self, length: int) -> None:
        """The last of `length` tokens must be in view."""
        self.dropped = max(0, min(self.dropped, length - self.keep - 1))

    def dropped_from(self, start: int) -> int:
        """How many of the tokens from this one on are out of view."""
        return max(0, self.keep + self.dropped - max(self.keep, start))

    @property
    def span(self) -> tuple[int, int] | None:
        return (self.keep, self.keep + self.dropped) if self.dropped else None

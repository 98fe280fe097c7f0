"""What generation returns."""

import dataclasses
from typing import Literal

from lamina.options import GenerateOptions

StopReason = Literal["eos", "turn", "stop", "length"]


@dataclasses.dataclass(frozen=True)
class Timings:
    """Seconds from when the request was queued, compilation included."""

    token_seconds: list[float] = dataclasses.field(repr=False)  # when each token was ready
    first_token: float
    total: float

    @property
    def decode_rate(self) -> float | None:
        """Tokens a second, after the first."""
        later = len(self.token_seconds) - 1
        return later / (self.token_seconds[-1] - self.first_token) if later > 0 else None


@dataclasses.dataclass(frozen=True)
class Completion:
    text: str
    stop_reason: StopReason
    token_ids: list[int]  # with the token that ended the output, which `text` leaves out
    prompt_ids: list[int] = dataclasses.field(repr=False)
    logprobs: list[float] | None
    settings: GenerateOptions  # as used, with the seed
    timings: Timings = dataclasses.field(compare=False)

    @property
    def seed(self) -> int:
        assert self.settings.seed is not None
        return self.settings.seed

    def __str__(self) -> str:
        return self.text


@dataclasses.dataclass(frozen=True)
class Piece:
    """What a stream has gained. `text` is empty while a character is incomplete."""

    text: str
    token_ids: list[int]
    completion: Completion | None = None  # on the last piece

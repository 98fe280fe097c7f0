"""What a draw is given. Settings are numbers on the host and values of one row inside `rules`."""

from typing import Any, NamedTuple

from jaxtyping import ArrayLike, Float, Int, UInt32


class Basics(NamedTuple):
    temperature: Any  # 0 takes the first of the highest scores, and turns off every filter
    top_k: Any
    top_p: Any
    min_p: Any
    uniform: Any  # in [0, 1), to choose the token
    chance: Any  # in [0, 1), to choose whether XTC acts


class ExtraSettings(NamedTuple):
    """The defaults change nothing."""

    dynatemp_range: Any = 0.0
    dynatemp_exponent: Any = 1.0
    top_n_sigma: Any = 0.0
    typical_p: Any = 1.0
    xtc_probability: Any = 0.0
    xtc_threshold: Any = 1.0
    mirostat: Any = 0.0  # 1 turns it on
    mirostat_mu: Any = 0.0
    repetition_penalty: Any = 1.0
    repeated: Any = 0.0  # how many of `Extras.penalties`, from the first, also take the repetition penalty


class Amounts(NamedTuple):
    """A number for each of a few tokens. A row's tokens are distinct, and are followed by -1s."""

    tokens: Int[ArrayLike, "rows room"]
    amounts: Float[ArrayLike, "rows room"]


class Extras(NamedTuple):
    settings: Float[ArrayLike, "rows fields"]  # a column for each field of `ExtraSettings`
    mask: UInt32[ArrayLike, "rows words"]  # bit `id % 32` of word `id // 32` is set if `id` is allowed
    biases: Amounts  # added
    penalties: Amounts  # subtracted

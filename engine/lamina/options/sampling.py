"""How a token is drawn."""

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, GetPydanticSchema, ValidationError
from pydantic.dataclasses import dataclass

MAX_HISTORY = 4096  # the tokens that a penalty looks back on
MAX_BIASES = 1024
MAX_TOP_LOGPROBS = 64

Share = Annotated[float, Field(ge=0, le=1)]
Amount = Annotated[float, Field(ge=0, le=1e6)]
SignedAmount = Annotated[float, Field(ge=-1e6, le=1e6)]
Window = Annotated[int, Field(ge=0, le=MAX_HISTORY)]
Breaker = Annotated[str, Field(min_length=1, max_length=64)]
_Biases = Annotated[dict[int, Annotated[float, Field(le=1e6)]], Field(max_length=MAX_BIASES)]
if TYPE_CHECKING:
    Biases = _Biases
else:  # the command line's parser takes only text keys, which pydantic then turns into ids
    Biases = Annotated[dict[str, float], GetPydanticSchema(lambda _, make: make.generate_schema(_Biases))]


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    temperature: Amount = 1.0
    """Divides the logits. 0 always takes the likeliest token, after biases and penalties."""
    top_k: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Keep the k likeliest tokens. 0 keeps all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Then keep the fewest likeliest tokens that hold this share of the probability."""
    min_p: Share = 0.0
    """Then keep the tokens that have at least this share of the likeliest one's probability."""
    typical_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Then keep the tokens whose surprise is nearest the entropy, until they hold this share."""
    top_n_sigma: Amount = 0.0
    """Before top-k, keep the logits within this many standard deviations of the highest. 0 keeps all."""
    dynatemp_range: Amount = 0.0
    """Move the temperature by up to this much: down where the model is sure, and up where it is not."""
    dynatemp_exponent: Amount = 1.0
    """The power to which dynamic temperature raises the normalized entropy."""
    xtc_probability: Share = 0.0
    """How often XTC removes the top choices, all but the least likely of them."""
    xtc_threshold: Share = 0.1
    """The probability that makes a token one of XTC's top choices."""
    mirostat_tau: Amount = 0.0
    """The surprise, in bits for each token, that Mirostat 2 aims for. 0 turns it off; 5 is usual."""
    mirostat_eta: Share = 0.1
    """Mirostat's learning rate."""
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    """Divides recent tokens' logits, or multiplies them if negative. Stop tokens are spared."""
    repetition_last_n: Window = 64
    """How many of the last tokens, of the prompt and the output, the repetition penalty covers."""
    presence_penalty: SignedAmount = 0.0
    """Subtracted from the logit of each token that has been generated."""
    frequency_penalty: SignedAmount = 0.0
    """Subtracted from a token's logit for each time that it has been generated."""
    dry_multiplier: Amount = 0.0
    """DRY's penalty for a token that would extend a repeated sequence. 0 turns it off; 0.8 is usual."""
    dry_base: Annotated[float, Field(ge=1, le=1e6)] = 1.75
    """Multiplies DRY's penalty for each token by which the repeat is longer than allowed."""
    dry_allowed_length: Annotated[int, Field(ge=1, le=MAX_HISTORY)] = 2
    """The longest repeat that DRY does not penalize."""
    dry_last_n: Window = MAX_HISTORY
    """How many of the last tokens, of the prompt and the output, DRY searches."""
    dry_sequence_breakers: Annotated[tuple[Breaker, ...], Field(max_length=64)] = ("\n", ":", '"', "*")
    """Texts that a repeat cannot span."""
    logit_bias: Biases | None = None
    """A number to add to the logit of each of these token ids. -inf forbids the token."""
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    """The same seed and prompt give the same output. Default: a new seed, which the result records."""
    sample_index: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Which of a prompt's independent samples to draw under the seed."""
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    """Beside each log-probability that is returned, return those of this many of the likeliest tokens."""


_FILE_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "repetition_penalty": "penalty_repeat",
    "repetition_last_n": "penalty_last_n",
}
_MIROSTAT_KEYS = {"mirostat_tau": "mirostat_tau", "mirostat_eta": "mirostat_eta"}
USUAL_TAU = 5.0


def defaults_from(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a file's `general.sampling.*` keys suggest. A bad value is left out."""
    has_mirostat = metadata.get("general.sampling.mirostat") == 2
    defaults: dict[str, Any] = {"mirostat_tau": USUAL_TAU} if has_mirostat else {}
    for name, key in (_FILE_KEYS | (_MIROSTAT_KEYS if has_mirostat else {})).items():
        value = metadata.get(f"general.sampling.{key}")
        if isinstance(value, float):
            value = float(f"{value:.7g}")  # 0.7, not the float32 nearest to it
        elif type(value) is not int:
            continue
        if name == "repetition_last_n" and (value == -1 or value > MAX_HISTORY):  # -1 is the whole context
            value = MAX_HISTORY
        with contextlib.suppress(ValidationError):
            given: dict[str, Any] = {name: value}
            defaults[name] = getattr(SamplingOptions(**given), name)
    return defaults

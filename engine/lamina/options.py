"""Every option, declared once for Python and the command line."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import Field
from pydantic.dataclasses import dataclass

from lamina.errors import LaminaError

Options = TypeVar("Options")


def _dotted(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The command line reads a.b=1 as {"a": {"b": 1}}."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _unless_mesh(value: Any, validate: pydantic.ValidatorFunctionWrapHandler) -> Any:
    return value if type(value).__name__ == "Mesh" else validate(value)  # by name, to import no JAX


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    context: Annotated[int, Field(ge=1, le=1 << 24)] | None = None
    """The most tokens in a prompt and its output together. Default: the model's own, up to 4096."""
    max_sequences: Annotated[int, Field(ge=1, le=4096)] = 16
    """The most sequences in one step. More wait their turn."""
    cache_bytes: Annotated[int, Field(ge=1)] | None = None
    """The most memory for keys and values. Default: 512 MiB, or on an accelerator half of what is free."""
    precision: Literal["fast", "exact"] = "fast"
    """Exact computes and caches in float32. Fast may round activations, and caches in float16."""
    quantize: str | None = None
    """Quantize float weights at load, to a type such as Q8_0."""
    overrides: Annotated[dict[str, Any], pydantic.AfterValidator(_dotted)] | None = None
    """Metadata keys to replace or add, as in --overrides.llama.rope.freq_base=500000."""
    threads: Annotated[int, Field(ge=1)] | None = None
    """Threads for the CPU kernels. Default: every core that the process may use."""
    implementation: str | None = None
    """Force the kernels, such as avx2, gpu-mma or xla. Default: the fastest that the device can run."""
    mesh: Annotated[dict[str, pydantic.PositiveInt], pydantic.WrapValidator(_unless_mesh)] | None = None
    """Devices along the axes tensor and data, as in --mesh.tensor=4. In Python, a JAX Mesh will do too."""


@dataclass(frozen=True, kw_only=True)
class GenerateOptions:
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    """The most tokens to generate. Default: until the model stops or the context is full."""
    temperature: Annotated[float, Field(ge=0, le=1e6)] = 1.0
    """Divides the logits. 0 always takes the likeliest token."""
    top_k: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Keep the k likeliest tokens. 0 keeps all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Then keep the fewest likeliest tokens that hold this share of the probability."""
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    """The same seed and prompt give the same output. Default: a new seed, which the result records."""
    ignore_eos: bool = False
    """Go on past tokens that would end the output."""
    logprobs: bool = False
    """Return each token's log-probability under the model, before temperature, top-k and top-p."""


@dataclass(frozen=True, kw_only=True)
class SpeedOptions:
    prompt_tokens: tuple[pydantic.NonNegativeInt, ...] = (512,)
    """Prompt lengths to time prefill on. 0 leaves prefill out."""
    output_tokens: tuple[pydantic.NonNegativeInt, ...] = (128,)
    """Output lengths to time decode on. 0 leaves decode out."""
    sequences: tuple[pydantic.PositiveInt, ...] = (1,)
    """How many sequences decode together."""
    depths: tuple[pydantic.NonNegativeInt, ...] = (0,)
    """How many tokens each sequence already has in the cache."""
    repeats: pydantic.PositiveInt = 3
    """Timed runs of each case, after one that compiles."""


def parse(kind: type[Options], given: Mapping[str, Any]) -> Options:
    names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    for name in given.keys() - names:
        nearest = difflib.get_close_matches(name, names, n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"the options are {', '.join(names)}"
        raise LaminaError(f"unknown option {name}; {hint}")
    try:
        return kind(**given)
    except pydantic.ValidationError as error:
        raise invalid_option(error) from None


def invalid_option(error: pydantic.ValidationError) -> LaminaError:
    fault = error.errors()[0]
    given = " ".join(repr(fault["input"]).split())  # an array's has many lines
    return LaminaError(f"{fault['loc'][0]}={given:.60}: {fault['msg']}")

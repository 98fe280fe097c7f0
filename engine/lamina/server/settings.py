"""From the fields that OpenAI's and llama.cpp's clients send to Lamina's options."""

import dataclasses
import difflib
import hashlib
import math
import re
import secrets
from typing import Annotated, Any, Literal

import pydantic

from lamina.options import GenerateOptions, parse
from lamina.options.sampling import MAX_BIASES, MAX_HISTORY, USUAL_TAU
from lamina.server.call import Body, Call
from lamina.server.faults import Fault
from lamina.server.lora import LoraScale, chosen_lora
from lamina.server.replies import Json, encoded

# Where a request has two spellings of one option, the later of these counts.
SPELLINGS = {
    "max_completion_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "n_keep": "keep",
    "n_probs": "top_logprobs",
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "repetition_last_n",
    "dry_penalty_last_n": "dry_last_n",
    "chat_template_kwargs": "template_arguments",
    "thinking_budget_tokens": "reasoning_budget",
}
# What a negative number stands for, to llama.cpp.
_NEGATIVES = dict.fromkeys(("max_tokens", "keep", "reasoning_budget")) | {
    "temperature": 0,
    "top_k": 0,
    "top_n_sigma": 0,
    "repetition_last_n": MAX_HISTORY,
    "dry_last_n": MAX_HISTORY,
}
_ANY_SEED = (-1, 2**32 - 1)
# To ignore one of these would answer another question than was asked.
_UNSUPPORTED = {
    "functions": "use tools",
    "post_sampling_probs": "probabilities are the model's own, from before any sampler",
    "grammar_lazy": "a grammar holds from the first token; for tool calls, use tools",
    "audio": "the output is text",
}
_OF_NO_CONSEQUENCE = {
    "model",
    "user",
    "store",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
}
MAX_PHRASE_BYTES = 1 << 18  # each takes some 200 bytes once it is in a trie
_MISSPELLED = 0.9  # how like an option's name an unknown one must be


class NamedSchema(Body):
    definition: Json | bool = pydantic.Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    definition: Json | None = pydantic.Field(None, alias="schema")  # where llama.cpp takes it


class Sharing(Body):
    """The fields that any request with a prompt may have."""

    cache_prompt: bool = True
    cache_salt: Annotated[str, pydantic.Field(max_length=1024)] = ""
    lora: list[LoraScale] | list[str] | str | dict[str, float] | None = None


class Generating(Sharing):
    stream: bool = False
    timings_per_token: bool = False
    id_slot: int = -1
    best_of: int = 1
    mirostat: Literal[0, 2] | None = None
    response_format: ResponseFormat | None = None


def read_options(call: Call, body: Sharing, kind: type, **own: Any) -> Json:
    """`own` are options that the route has worked out. Fields that are no option are noted as ignored."""
    names, extra = {field.name for field in dataclasses.fields(kind)}, body.model_extra or {}
    spellings = {name: name for name in extra if name in names}
    spellings |= {name: other for other, name in SPELLINGS.items() if other in extra and name in names}
    call.ignored = sorted(extra.keys() - {*spellings, *spellings.values(), *_OF_NO_CONSEQUENCE})
    call.spellings = {"lora": "lora", **spellings}
    _check_ignored(call.ignored, extra, [*names, *SPELLINGS, *type(body).model_fields])

    options = own | {name: extra[other] for name, other in spellings.items()}
    options["lora"] = call.account.lora if body.lora is None else chosen_lora(call.llm, body.lora)
    if "cache_salt" in names:
        options["cache_salt"] = _salt(call, body)
    if isinstance(body, Generating):
        _translate(call, body, options)
    _check_types(call, options, parse(kind, options))
    return options


def _translate(call: Call, body: Generating, options: Json) -> None:
    for name, meaning in _NEGATIVES.items():
        if type(options.get(name)) in (int, float) and options[name] < 0:
            options[name] = meaning
    for name in "repetition_last_n", "dry_last_n":
        if type(options.get(name)) is int and options[name] >= call.llm.context:  # the whole context
            options[name] = min(options[name], MAX_HISTORY)
    if type(seed := options.get("seed")) is int and (-(2**63) <= seed < 0 or seed in _ANY_SEED):
        options["seed"] = None if seed in _ANY_SEED else seed + 2**64
    if type(options.get("top_p")) in (int, float) and options["top_p"] == 0:
        options |= {"top_p": 1.0, "top_k": 1}
    for name in "grammar", "suffix", "stop":
        if options.get(name) == "":
            del options[name]
    if isinstance(options.get("stop"), list):
        options["stop"] = [text for text in options["stop"] if text != ""]
    for name in "stop", "banned":
        if len(encoded(options.get(name))) > MAX_PHRASE_BYTES:
            raise Fault.at(name, f"its phrases take more than the limit of {MAX_PHRASE_BYTES} bytes")
    if options.get("top_logprobs"):
        options["logprobs"] = True
    if "logit_bias" in options:
        options["logit_bias"] = _biases(call, options["logit_bias"])
    if body.mirostat is not None:  # llama.cpp's clients send a tau even while it is off
        options["mirostat_tau"] = options.get("mirostat_tau", USUAL_TAU) if body.mirostat else 0
    if body.best_of not in (1, options.get("n")):
        raise Fault.at("best_of", "it is not supported; ask for n samples with their logprobs")
    if (wanted := body.response_format) and wanted.type != "text":
        schema = wanted.json_schema.definition if wanted.json_schema else wanted.definition
        if schema == {} and wanted.type == "json_object":
            schema = None
        if schema is None and wanted.type == "json_schema":
            raise Fault.at("response_format", "the type json_schema needs json_schema.schema")
        if "json_schema" in options:
            raise Fault.at("response_format", "it cannot be used together with json_schema")
        options["json_schema"] = {"type": "object"} if schema is None else schema
        call.spellings = {**call.spellings, "json_schema": "response_format"}


def _biases(call: Call, given: Any) -> dict[int, Any]:
    """llama.cpp also takes pairs, a text in place of an id, and false to forbid."""
    biases: dict[int, Any] = {}
    for pair in given.items() if isinstance(given, dict) else given if isinstance(given, list) else [given]:
        if len(biases) > MAX_BIASES:
            break  # which the option refuses
        match pair:
            case [int(token), bias] if not isinstance(token, bool):
                tokens = [token]
            case [str(text), bias] if isinstance(given, dict) and re.fullmatch("-?[0-9]{1,18}", text):
                tokens = [int(text)]
            case [str(text), bias] if len(text) <= 64:
                tokens = call.llm.tokenizer.encode(text, add_bos=False)
            case _:
                raise Fault.at("logit_bias", "it must map token ids to numbers, or be a list of such pairs")
        if bias is not False and type(bias) not in (int, float):
            raise Fault.at("logit_bias", "a bias must be a number, or false to forbid the token")
        biases |= dict.fromkeys(tokens, -math.inf if bias is False else bias)
    return biases


def _salt(call: Call, body: Sharing) -> str:
    """Counts of cached tokens, and timing, would let one key's holder guess another's prompts."""
    if not body.cache_prompt:
        return secrets.token_hex(16)
    if not call.caller:
        return body.cache_salt
    return hashlib.sha256(f"{call.caller}{body.cache_salt}".encode()).hexdigest()


def _check_ignored(ignored: list[str], given: Json, known: list[str]) -> None:
    for name in ignored:
        if name in _UNSUPPORTED and given[name]:
            raise Fault.at(name, f"it is not supported: {_UNSUPPORTED[name]}")
        if name not in known and (near := difflib.get_close_matches(name[:64], known, 1, _MISSPELLED)):
            raise Fault.at(name, f"there is no such field; did you mean {near[0]}?")


def _check_types(call: Call, given: Json, parsed: Any) -> None:
    """The option classes read text as numbers, for the command line's sake. JSON has types of its own."""
    for name, value in given.items():
        kind = type(getattr(parsed, name))
        if kind in (bool, int, float) and (
            isinstance(value, str) or isinstance(value, bool) != (kind is bool)
        ):
            raise Fault.at(
                call.spellings.get(name, name),
                f"it must be {'true or false' if kind is bool else 'a number'}",
            )


def as_llama_cpp(options: GenerateOptions) -> Json:
    """Settings under both Lamina's names and llama.cpp's."""
    own = {name: value for name, value in vars(options).items() if name != "cache_salt"}
    own |= {name: -1 for name in ("max_tokens", "seed") if own[name] is None}
    others = {other: own[name] for other, name in SPELLINGS.items() if own.get(name) is not None}
    return own | others | {"mirostat": 2 if options.mirostat_tau else 0}

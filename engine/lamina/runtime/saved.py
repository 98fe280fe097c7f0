"""A completion on disk, with its keys and values, so that it can go on later or elsewhere."""

import dataclasses
import importlib.metadata
import os
from typing import Any

import jax
import pydantic

from lamina import saving
from lamina.errors import LaminaError
from lamina.options import ChatOptions, GenerateOptions, parse
from lamina.results import Completion
from lamina.runtime import waiting
from lamina.runtime.engine import Engine
from lamina.runtime.intake import SHARED, Intake
from lamina.runtime.prefixes import PageKeys
from lamina.runtime.request import Request

KIND = "completion"
Path = str | os.PathLike[str]


def save(engine: Engine, intake: Intake, fingerprint: str, completion: Completion, path: Path) -> None:
    if not isinstance(completion, Completion):
        raise LaminaError(f"save takes a Completion, not {type(completion).__name__}")
    prompt = intake.prompt_of(completion)
    tokens = _cached_tokens(completion)[: engine.budget.context]
    request = Request(prompt._replace(ids=tokens), len(tokens) - 1, len(tokens))
    if tokens:  # which brings them back into the cache, if they have left it
        waiting.gather(engine, [waiting.Job([request], lambda: None)])

    def take() -> tuple[int, Any]:
        keys = PageKeys(prompt.scope + completion.state.adapters, tokens, engine.budget.page_size).up_to(
            len(tokens)
        )
        pool = max((one.pool for one in engine.schedulers), key=lambda pool: pool.match(keys).length)
        match = pool.match(keys)
        if pool.cost(match, match.length) > pool.available:
            match = pool.match([])
        chain = pool.adopt(match)
        taken = pool.memory.take(pool.slots(chain, 0, match.length))
        pool.trim(chain)
        return match.length, taken

    cached, taken = engine.call(take)
    record = {
        "completion": dataclasses.asdict(completion),
        "cached": cached,
        "numerics": _numerics(engine) if prompt.scope == SHARED else None,
    }
    saving.write(path, KIND, fingerprint, record, taken)


def restore(engine: Engine, intake: Intake, fingerprint: str, path: Path) -> Completion:
    """Keys and values that this engine would not have computed bit for bit serve no other request."""
    record, taken = saving.read(path, KIND, fingerprint)
    fields, scope = record["completion"], intake.scope(private=record["numerics"] != _numerics(engine))
    settings = parse(
        GenerateOptions if fields["state"]["messages"] is None else ChatOptions, fields["settings"]
    )
    completion = pydantic.TypeAdapter(Completion).validate_python(
        fields | {"settings": settings, "state": fields["state"] | {"scope": scope}}
    )
    tokens = _cached_tokens(completion)[: record["cached"]]

    def put() -> None:
        scheduler = engine.schedulers[0]
        chain = scheduler.fill(taken, len(tokens))
        keys = PageKeys(scope + completion.state.adapters, tokens, engine.budget.page_size)
        scheduler.pool.publish(chain.pages, keys.up_to(len(tokens)))
        scheduler.pool.trim(chain)

    engine.call(put)
    return completion


def _cached_tokens(completion: Completion) -> list[int]:
    """Those in the context, less the last, whose logits will be needed. Self-Extend's are computed afresh."""
    tokens, (start, stop) = completion.prompt_ids + completion.token_ids, completion.dropped or (0, 0)
    return [] if completion.settings.self_extend > 1 else (tokens[:start] + tokens[stop:])[:-1]


def _numerics(engine: Engine) -> str:
    """What decides a result's bits, besides the model."""
    weights, device = engine.weights, engine.programs.compiler.devices[0]
    backend, mesh = weights.backend, weights.sharding and dict(weights.sharding.mesh.shape)
    cache = jax.tree.structure(jax.eval_shape(lambda: weights.empty_cache(1)))
    versions = importlib.metadata.version("lamina"), jax.__version__
    return repr((versions, device.device_kind, backend.implementation, backend.precision, mesh, str(cache)))

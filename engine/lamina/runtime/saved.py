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
from lamina.runtime.intake import Intake
from lamina.runtime.pools import Pools, Prefix
from lamina.runtime.prefixes import PageKeys
from lamina.runtime.request import Request

KIND = "completion"
Path = str | os.PathLike[str]


def save(engine: Engine, intake: Intake, fingerprint: str, completion: Completion, path: Path) -> None:
    if not isinstance(completion, Completion):
        raise LaminaError(f"save takes a Completion, not {type(completion).__name__}")
    prompt = intake.prompt_of(completion)
    tokens = completion.cached_ids[: engine.budget.context]
    keys = PageKeys(prompt.scope + completion.state.adapters, tokens, engine.budget.page_size)

    def longest() -> tuple[Prefix, Pools]:
        found = [(one.pools.match(keys, len(tokens)), one.pools) for one in engine.schedulers]
        return max(found, key=lambda pair: pair[0].length)

    if engine.call(longest)[0].length < len(tokens):  # they have left the cache
        request = Request(prompt._replace(ids=tokens), len(tokens) - 1, len(tokens))
        waiting.gather(engine, [waiting.Job([request], lambda: None)])

    def take() -> tuple[int, Any]:
        prefix, pools = longest()
        chain = pools.adopt(prefix if pools.fits(prefix, prefix.length, 0) else pools.match(keys, 0))
        length, taken = chain.written, pools.take(chain)
        pools.trim(chain)
        return length, taken

    cached, taken = engine.call(take)
    record = {
        "completion": dataclasses.asdict(completion),
        "cached": cached,
        "numerics": _numerics(engine) if prompt.is_shared else None,
    }
    saving.write(path, KIND, fingerprint, record, taken)


def restore(engine: Engine, intake: Intake, fingerprint: str, path: Path) -> Completion:
    """Keys and values that this engine would not have computed bit for bit serve no other request."""
    record, taken = saving.read(path, KIND, fingerprint)
    fields = record["completion"]
    settings = parse(
        GenerateOptions if fields["state"]["messages"] is None else ChatOptions, fields["settings"]
    )
    scope = intake.scope(settings.cache_salt, private=record["numerics"] != _numerics(engine))
    completion = pydantic.TypeAdapter(Completion).validate_python(
        fields | {"settings": settings, "state": fields["state"] | {"scope": scope}}
    )
    tokens = completion.cached_ids[: record["cached"]]

    def put() -> None:
        scheduler = engine.schedulers[0]
        chain = scheduler.fill(taken, len(tokens))
        keys = PageKeys(scope + completion.state.adapters, tokens, engine.budget.page_size)
        scheduler.pools.publish(chain, keys.up_to(len(tokens)), 0, with_state=True)
        scheduler.pools.trim(chain)

    engine.call(put)
    return completion


def _numerics(engine: Engine) -> str:
    """What decides a result's bits, besides the model."""
    weights, device = engine.weights, engine.programs.compiler.devices[0]
    backend, mesh = weights.backend, weights.sharding and dict(weights.sharding.mesh.shape)
    cache = jax.tree.structure(jax.eval_shape(lambda: weights.empty_cache(1)))
    versions = importlib.metadata.version("lamina"), jax.__version__
    return repr((versions, device.device_kind, backend.implementation, backend.precision, mesh, str(cache)))

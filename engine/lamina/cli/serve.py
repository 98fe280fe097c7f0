"""`lamina serve`."""

import logging
from typing import Annotated

from cyclopts import Parameter

import lamina
from lamina.cli.parameters import Loading, Model
from lamina.options import LoadOptions
from lamina.options.server import ServerOptions


def serve(
    model: Model,
    *,
    serving: Annotated[ServerOptions, Parameter(name="*", group="Serving")] = ServerOptions(),
    loading: Loading = LoadOptions(),
) -> None:
    """Answer OpenAI's and llama.cpp's clients over HTTP, with a chat page at /."""
    log = logging.getLogger("lamina.server")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    with lamina.server.Server(**vars(serving)) as server, lamina.load(model, **vars(loading)) as llm:
        server.run(llm)

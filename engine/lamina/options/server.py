"""The options of `lamina serve`."""

import dataclasses
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field
from pydantic.dataclasses import dataclass

Texts = Annotated[
    tuple[str, ...], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
]


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. Any but a loopback one needs an API key, or allow_no_key."""
    port: Annotated[int, Field(ge=0, lt=1 << 16)] = 8080
    """0 takes any free port."""
    alias: Annotated[str, Field(min_length=1)] | None = None
    """The model's name in replies. Default: that of its file or repo."""
    api_key: Texts = dataclasses.field(default=(), repr=False)
    """A key that clients must send. Others on this machine can see it here, but not in $LAMINA_API_KEY."""
    api_key_file: Path | None = None
    """A file of more keys, one on each line."""
    allow_no_key: bool = False
    """Serve anyone who can reach the address."""
    allow_origin: Texts = ()
    """Another site whose pages may call the server, such as https://example.org, or * for all."""
    allow_host: Texts = ()
    """Another name by which clients reach a loopback server, such as that of a proxy."""
    tls_cert: Path | None = None
    """Speak HTTPS, with this PEM certificate chain."""
    tls_key: Path | None = None
    """The certificate's private key, unless it is in the same file."""
    state_folder: Path | None = None
    """Where /slots saves and restores. Default: it does neither."""
    max_body_bytes: Annotated[int, Field(ge=1)] = 16 << 20
    """A larger request is refused with 413."""
    max_queue: Annotated[int, Field(ge=1)] = 1024
    """The most sequences that run or wait at once. A request for more is refused with 429."""
    drain_seconds: Annotated[int, Field(ge=0)] = 30
    """How long the requests that are under way get to finish after SIGTERM."""

"""From binding a port to draining it."""

import contextlib
import ipaddress
import logging
import signal
import socket
import ssl
import threading
from collections.abc import Generator
from typing import Any, Self

import uvicorn

from lamina.errors import LaminaError
from lamina.options import parse
from lamina.options.server import ServerOptions
from lamina.server.access import Access
from lamina.server.app import create_app
from lamina.server.service import Service
lazy from lamina.llm import LLM

log = logging.getLogger("lamina.server")
KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so none is closed as they reuse it


class Server:
    """Checks its `ServerOptions` and takes its port at once, so that a fault shows before a model loads."""

    def __init__(self, **options: Any) -> None:
        self._options = given = parse(ServerOptions, options)
        self._tls = _tls_context(given)
        if given.state_folder and not given.state_folder.is_dir():
            raise LaminaError(f"state_folder: {str(given.state_folder)!r} is not a folder")
        try:
            family, _, _, _, address = socket.getaddrinfo(given.host, given.port, type=socket.SOCK_STREAM)[0]
            self._access = Access(given, ipaddress.ip_address(address[0]).is_loopback)
            self._socket = socket.create_server(address, family=family)
        except (OSError, UnicodeError) as error:
            raise LaminaError(f"cannot listen on {given.host!r}, port {given.port}: {error}") from None
        host = f"[{given.host}]" if ":" in given.host else given.host
        self.url = f"{'https' if self._tls else 'http'}://{host}:{self._socket.getsockname()[1]}"

    def run(self, llm: LLM) -> None:
        """Serve until SIGTERM or Ctrl-C. For the main thread."""
        earlier = signal.signal(signal.SIGTERM, _terminate)
        try:
            with contextlib.suppress(_Terminated), self.serving(llm) as thread:
                thread.join()
        finally:
            signal.signal(signal.SIGTERM, earlier)

    @contextlib.contextmanager
    def serving(self, llm: LLM) -> Generator[threading.Thread]:
        """Answer on a thread, with 503 until the model is warm. Leaving lets requests under way finish."""
        service, tls = Service(llm, self._options), self._tls
        config = uvicorn.Config(
            create_app(service, self._access),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # it would show a key that a client put in the URL
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=self._options.drain_seconds,
            ssl_context_factory=(lambda *_: tls) if tls else None,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(
            target=server.run, args=([self._socket],), name="lamina-server", daemon=True
        )
        thread.start()
        try:
            log.info("warming up at %s: compiling every step can take a minute the first time", self.url)
            llm.warm_up()
            service.is_ready = True
            log.info("serving %s at %s", service.alias, self.url)
            yield thread
        finally:
            log.info("draining")
            server.should_exit = True
            thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._socket.close()


@contextlib.contextmanager
def serving(llm: LLM, **options: Any) -> Generator[str]:
    """Serve a model in the background, and give the URL once it is ready. See `ServerOptions`."""
    with Server(**options) as server, server.serving(llm):
        yield server.url


class _Terminated(BaseException):
    pass


def _terminate(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a supervisor may send it to each process and to the group
    raise _Terminated


def _tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    if not options.tls_cert:
        if options.tls_key:
            raise LaminaError("tls_key needs tls_cert")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(options.tls_cert, options.tls_key)
    except OSError as error:
        raise LaminaError(f"tls_cert and tls_key must be a PEM certificate and its key: {error}") from None
    return context

"""Who may call: by the name that they use, the page that they call from, and their key."""

import hashlib
import hmac
import ipaddress
import os
import re
from pathlib import Path

from starlette.datastructures import Headers

from lamina.errors import LaminaError
from lamina.options.server import ServerOptions
from lamina.server.faults import Fault

KEY_VARIABLE = "LAMINA_API_KEY"


class Access:
    def __init__(self, options: ServerOptions, is_loopback: bool) -> None:
        keys = [*options.api_key, *(_keys_in(options.api_key_file) if options.api_key_file else ())]
        keys += [os.environ[KEY_VARIABLE]] if KEY_VARIABLE in os.environ else []
        if not all(re.fullmatch("[!-~]+", key) for key in keys):
            raise LaminaError("an API key must be one or more ASCII characters, and no spaces")
        if not (keys or is_loopback or options.allow_no_key):
            raise LaminaError(
                f"anyone who can reach {options.host} could use the model: set {KEY_VARIABLE}, "
                "or give --api-key-file, or --allow-no-key if that is what you want"
            )
        self._digests = {_digest(key) for key in keys}
        self._hosts = {"localhost", *map(_host_name, (options.host, *options.allow_host))}
        self._checks_host = is_loopback or bool(options.allow_host)
        self.origins = [origin.lower().rstrip("/") for origin in options.allow_origin]

    def check_source(self, headers: Headers) -> None:
        """A foreign site can make a browser call a loopback address, even under the site's own name."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if self._checks_host and (name := _host_name(host)) not in self._hosts and not _is_loopback(name):
            raise Fault(403, "the Host header names another server; see --allow-host")
        if origin is not None and not (
            origin.lower() in (f"http://{host}", f"https://{host}", *self.origins) or "*" in self.origins
        ):
            raise Fault(403, "pages of this Origin may not call the server; see --allow-origin")

    def caller(self, headers: Headers) -> str:
        """What tells the holders of different keys apart."""
        if not self._digests:
            return ""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = _digest(key.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", ""))
        if not sum(hmac.compare_digest(given, digest) for digest in self._digests):
            raise Fault(401, "the API key is missing or wrong", code="invalid_api_key")
        return given.hex() if len(self._digests) > 1 else ""


def _digest(key: str) -> bytes:
    """Of one length, so that a comparison's time does not tell a key's."""
    return hashlib.sha256(key.encode()).digest()


def _keys_in(path: Path) -> list[str]:
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except OSError as error:
        raise LaminaError(f"api_key_file: cannot read {str(path)!r}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise LaminaError(f"api_key_file: {str(path)!r} is not UTF-8") from None
    if not (keys := [line for line in lines if line and not line.startswith("#")]):
        raise LaminaError(f"api_key_file: {str(path)!r} holds no key")
    return keys


def _host_name(host: str) -> str:
    found = re.fullmatch(r"\[(.*)\](?::\d*)?|([^:]*)(?::\d*)?|(.*)", host.lower(), re.DOTALL)
    assert found and found.lastindex
    return found[found.lastindex]


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False

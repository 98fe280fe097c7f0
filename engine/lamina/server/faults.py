"""Errors, in OpenAI's shape."""

import logging
import traceback
from typing import Any

log = logging.getLogger("lamina.server")

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class Fault(Exception):
    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, _HEADERS.get(status)
        kind = _TYPES.get(status, "invalid_request_error")
        self.json: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": field, "code": code}
        }

    @classmethod
    def at(cls, field: str, cause: str, code: str | None = None) -> Fault:
        return cls(400, cause if cause.startswith(field) else f"{field}: {cause}", field, code)

    @classmethod
    def unexpected(cls, error: BaseException) -> Fault:
        """Logs where it was raised, but not its message, which may quote a prompt."""
        log.error("%s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
        return cls(500, f"the server failed with {type(error).__name__}; its log says where")

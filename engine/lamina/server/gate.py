"""What every request passes through before its route."""

import asyncio
import logging
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lamina.server.access import Access
from lamina.server.faults import Fault
from lamina.server.replies import event, refusal
from lamina.server.service import Service

log = logging.getLogger("lamina.server")
ABANDONED = 499  # as nginx logs it
HEALTH = ("/health", "/v1/health")


class Gate:
    """Checks the caller, reads the body up to its limit, and cancels the route if the client hangs up."""

    def __init__(self, app: ASGIApp, service: Service, access: Access) -> None:
        self._app, self._service, self._access = app, service, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status, is_answered = time.perf_counter(), 0, False

        async def watched(message: Message) -> None:
            nonlocal status, is_answered
            status = message.get("status", status)
            is_answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            headers = Headers(scope=scope)
            state = scope.setdefault("state", {})
            state["caller"] = self._admit(scope["path"], headers)
            state["body"] = await self._body(headers, receive)
            async with asyncio.TaskGroup() as tasks:
                route = tasks.create_task(self._route(scope, watched))
                await receive()  # which returns once the reply is complete, or the client has gone
                if not is_answered:
                    route.cancel()
        except Fault as fault:
            await refusal(fault)(scope, receive, watched)
        except asyncio.CancelledError:  # by uvicorn, once the time to drain is up
            closing = Fault(503, "the server has shut down")
            if not status:
                await refusal(closing)(scope, receive, watched)
            elif not is_answered:
                await watched({"type": "http.response.body", "body": event(closing.json)})
        except ConnectionAbortedError:
            pass
        finally:
            self._record(scope, status if is_answered else ABANDONED, time.perf_counter() - start)

    def _admit(self, path: str, headers: Headers) -> str:
        self._access.check_source(headers)
        if path == "/" or path.startswith("/page/"):
            return ""
        caller = "" if path in HEALTH else self._access.caller(headers)
        if not self._service.is_ready:
            raise Fault(503, "Loading model")
        return caller

    async def _body(self, headers: Headers, receive: Receive) -> bytearray:
        body, limit = bytearray(), self._service.options.max_body_bytes
        while max(len(body), int(headers.get("content-length", 0))) <= limit:
            if (message := await receive())["type"] == "http.disconnect":
                raise ConnectionAbortedError
            body += message.get("body", b"")
            if not message.get("more_body") and len(body) <= limit:
                return body
        raise Fault(413, f"the body is larger than the limit of {limit} bytes; see --max-body-bytes")

    async def _route(self, scope: Scope, send: Send) -> None:
        try:
            await self._app(scope, _never, send)
        except Exception as error:
            await refusal(Fault.unexpected(error))(scope, _never, send)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        """By the route's pattern, as the path and the query are the client's own text."""
        route = getattr(scope.get("route"), "path", "-")
        self._service.metrics.replies.labels(route, status).inc()
        if scope["method"] != "GET":
            log.info("%s %s %d %.3f s", scope["method"], route, status, seconds)


async def _never() -> Message:
    """The gate has read the body, and it alone listens for the client's going."""
    return await asyncio.Future[Message]()

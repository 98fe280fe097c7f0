"""One request, as its route sees it."""

import contextlib
import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Annotated, Any

import pydantic
from fastapi import Depends, Request, Response
from pydantic_core import from_json

from lamina.errors import ContextError, LaminaError
from lamina.server.faults import Fault
from lamina.server.replies import Json, reply
from lamina.server.service import Service

# Validation holds every other request up, so it gets no more than this, bar token ids.
MAX_FIELDS, MAX_ITEMS = 256, 16384
_MAY_HOLD_IDS = {"prompt", "input", "content", "context", "tokens"}

Ids = Annotated[list[int], pydantic.FailFast()]


class Body(pydantic.BaseModel, strict=True, extra="allow"):
    """A route's own fields. The others are options."""


class Call:
    def __init__(self, request: Request, stack: contextlib.AsyncExitStack) -> None:
        self.service: Service = request.app.state.service
        self.llm, self.caller, self.stack = self.service.llm, request.state.caller, stack
        self.account, self.content = self.service.accounts[self.caller], request.state.body
        self.subject = "body"  # the field to blame for an error that names none
        self.spellings: Mapping[str, str] = {}  # of the options that were given, as the client had them
        self.ignored: list[str] = []
        self._start = time.perf_counter()

    def json(self) -> Any:
        try:
            return from_json(self.content.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
        except ValueError as error:
            raise Fault(400, f"the body is not valid JSON: {error}") from None

    def read[Fields: Body](self, kind: type[Fields], subject: str) -> Fields:
        """A field that is null counts as left out."""
        self.subject = subject
        if not isinstance(given := self.json(), dict):
            raise Fault(400, "the body must be a JSON object")
        if len(given) > MAX_FIELDS:
            raise Fault(400, f"the body has {len(given)} fields, and the limit is {MAX_FIELDS}")
        for name in given.keys() - _MAY_HOLD_IDS:
            if isinstance(given[name], list | dict) and len(given[name]) > MAX_ITEMS:
                raise Fault.at(name, f"it has {len(given[name])} items, and the limit is {MAX_ITEMS}")
        try:
            return kind.model_validate({name: value for name, value in given.items() if value is not None})
        except pydantic.ValidationError as error:
            raise invalid_field(error) from None

    def queue(self, sequences: int = 1, field: str | None = None) -> None:
        """Take places in the queue until the reply ends."""
        self.stack.enter_context(self.service.queueing(sequences, field or self.subject))

    async def in_turn[Result](
        self, function: Callable[..., Awaitable[Result]], *given: Any, **options: Any
    ) -> Result:
        async with self.service.long_calls:
            return await function(*given, **options)

    def notes(self) -> Json:
        return {"ignored_fields": self.ignored} if self.ignored else {}

    def timed_reply(self, value: Json) -> Response:
        return reply(
            value | self.notes() | {"timings": {"total_ms": 1e3 * (time.perf_counter() - self._start)}}
        )

    def fault(self, error: LaminaError) -> Fault:
        """With the client's name for the field at fault, and no path of this machine."""
        cause = re.sub(r"^request 0: ", "", str(error)).replace(f"{self.llm.name}: ", "")
        if folder := self.service.options.state_folder:
            cause = cause.replace(f"{folder.absolute()}/", "")
        if isinstance(error, ContextError):
            return Fault.at(self.subject, cause, "context_length_exceeded")
        named = (self.spellings[word] for word in re.findall(r"\w+", cause) if word in self.spellings)
        return Fault.at(next(named, self.subject), cause)


def invalid_field(error: pydantic.ValidationError, *within: str) -> Fault:
    fault = error.errors()[0]
    # Among the steps of a location are the labels of a union's members, such as `list[str]`.
    steps = [
        step for step in (*within, *fault["loc"]) if not re.search(r"\W|^(str|int|bool|float)$", str(step))
    ]
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
    return Fault(400, f"{place}: {fault['msg']}", str(steps[0]))


async def _open_call(request: Request) -> AsyncGenerator[Call]:
    async with contextlib.AsyncExitStack() as stack:
        call = Call(request, stack)
        try:
            yield call
        except LaminaError as error:
            raise call.fault(error) from None


Calling = Annotated[Call, Depends(_open_call)]

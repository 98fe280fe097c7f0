"""The samples of one request, whole or piece by piece."""

import asyncio
import collections
import contextlib
import dataclasses
from collections.abc import AsyncIterator
from typing import Any

from lamina.errors import LaminaError
from lamina.results import Completion, Piece
from lamina.server.call import Call
from lamina.server.faults import Fault
from lamina.server.prompts import prompt_ids, refuse_oversized, split_prompts
from lamina.server.replies import Json, Pace
from lamina.server.settings import Generating
from lamina.server.stops import before_stop, find_stop, pieces_before_stop


class Generation:
    """Takes its places in the queue and a slot. Its samples are numbered through all of its prompts."""

    def __init__(self, call: Call, body: Generating, options: Json, prompts: int = 1) -> None:
        self.call, self.options, self.samples = call, options, int(options.get("n") or 1)
        call.queue(prompts * self.samples, call.spellings.get("n"))
        self._scores_a_stop = options.get("logprobs") and options.get("stop")
        self.requests: list[Json] = []
        self.paces = collections.defaultdict[int, Pace](Pace)
        self._ended: dict[int, Completion] = {}
        slots = call.account.slots
        if not -1 <= body.id_slot < len(slots):
            raise Fault.at("id_slot", f"the slots are 0 to {len(slots) - 1}")
        self.slot = slots[body.id_slot] if body.id_slot >= 0 else min(slots, key=lambda slot: slot.requests)
        self.slot.requests += 1
        call.stack.callback(self._leave_slot)

    @classmethod
    async def of_prompts(
        cls, call: Call, body: Generating, options: Json, given: Any, special: bool
    ) -> Generation:
        prompts = split_prompts(given, call.subject)
        generation = cls(call, body, options, len(prompts))

        def request(prompt: str | list[Any]) -> Json:
            if not options.get("truncate_prompt"):
                parts = [prompt] if isinstance(prompt, str) else prompt
                refuse_oversized(call, sum(len(part) for part in parts if isinstance(part, str)))
            return {"prompt": prompt if "suffix" in options else prompt_ids(call, prompt, special)}

        generation.requests = await asyncio.to_thread(list, map(request, prompts))
        return generation

    @property
    def completions(self) -> list[Completion]:
        """Those that have ended, in order."""
        return [self._ended[index] for index in sorted(self._ended)]

    async def finish(self) -> list[Completion]:
        results = await self.call.llm.agenerate_batch(self.requests, **self.options | {"n": self.samples})
        for index, completion in enumerate(sample for samples in results for sample in samples):
            self._end(index, completion)
        if not self._scores_a_stop:
            return self.completions
        tokenizer = self.call.llm.tokenizer
        cut = (before_stop(one, find_stop(tokenizer, one).tokens_before) for one in self.completions)
        return await asyncio.to_thread(list, cut)

    async def stream(self) -> AsyncIterator[Piece]:
        """Returns once the first piece has come, so that a bad request still gets its status."""
        source = self.call.llm.astream_batch(self.requests, **self.options)
        await self.call.stack.enter_async_context(contextlib.aclosing(source))
        first = await anext(source)

        async def pieces() -> AsyncIterator[Piece]:
            yield self._counted(*first)
            try:
                async for request, piece in source:
                    yield self._counted(request, piece)
                    if piece.completion:  # many may be ready at once, and other streams need their turn
                        await asyncio.sleep(0)
            except LaminaError as error:
                raise self.call.fault(error) from None

        return pieces_before_stop(self.call.llm.tokenizer, pieces()) if self._scores_a_stop else pieces()

    def _counted(self, request: int, piece: Piece) -> Piece:
        if request:
            piece = dataclasses.replace(piece, index=request * self.samples + piece.index)
        self.paces[piece.index].add(piece)
        if piece.completion:
            self._end(piece.index, piece.completion)
        return piece

    def _end(self, index: int, completion: Completion) -> None:
        self._ended[index] = self.slot.last = completion
        self.call.service.metrics.add(completion)

    def _leave_slot(self) -> None:
        self.slot.requests -= 1

"""Log-probabilities, in the two shapes that clients read."""

import itertools
from collections.abc import Sequence

from lamina.results import Completion, Piece, TopLogprobs
from lamina.server.replies import Json
from lamina.text import Tokenizer


def by_token(tokenizer: Tokenizer, output: Completion | Piece) -> list[Json]:
    """As a chat has them, and llama.cpp."""

    def entry(token: int, logprob: float) -> Json:
        data = list(tokenizer.token_bytes(token))
        return {"id": token, "token": tokenizer.piece(token), "bytes": data, "logprob": logprob}

    return [
        entry(token, logprob) | {"top_logprobs": list(itertools.starmap(entry, top))}
        for token, logprob, top in zip(*_scored(output), strict=True)
    ]


class Columns:
    """As OpenAI's completions have them, for one sample. Offsets count from the start of its prompt."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: list[int], prompt: str) -> None:
        self._tokenizer, self._prompt = tokenizer, prompt
        self._decoder, self._offset = tokenizer.decoder(prompt_ids), len(prompt)

    def of_output(self, output: Completion | Piece) -> Json:
        ids, logprobs, tops = _scored(output)
        lengths = [len(self._decoder.push(token)) for token in ids]
        *offsets, self._offset = itertools.accumulate(lengths, initial=self._offset)
        return self._columns(ids, logprobs, tops, offsets)

    def with_prompt(self, completion: Completion) -> Json:
        ids, logprobs = completion.prompt_ids, completion.prompt_logprobs or ()
        texts = list(map(self._tokenizer.decoder(special=True).push, ids))
        if ids[0] == self._tokenizer.bos_id and not self._prompt.startswith(texts[0]):
            texts[0] = ""
        offsets = list(itertools.accumulate(map(len, texts[:-1]), initial=0))
        prompt = self._columns(ids, logprobs, completion.prompt_top_logprobs or [[]] * len(ids), offsets)
        return {name: prompt[name] + values for name, values in self.of_output(completion).items()}

    def _columns(
        self,
        ids: list[int],
        logprobs: Sequence[float | None],
        tops: Sequence[TopLogprobs | None],
        offsets: list[int],
    ) -> Json:
        def likeliest(token: int, logprob: float | None, top: TopLogprobs | None) -> Json | None:
            if logprob is None:
                return None
            by_text: Json = {}
            for other, value in [*(top or ()), (token, logprob)]:
                by_text.setdefault(self._tokenizer.piece(other), value)  # two tokens may look alike
            return by_text

        return {
            "tokens": list(map(self._tokenizer.piece, ids)),
            "token_logprobs": list(logprobs),
            "top_logprobs": list(map(likeliest, ids, logprobs, tops, strict=True)),
            "text_offset": offsets,
        }


def _scored(output: Completion | Piece) -> tuple[list[int], list[float], list[TopLogprobs]]:
    """A stop string's tokens have lost their log-probabilities."""
    count = len(logprobs := output.logprobs or [])
    return output.token_ids[:count], logprobs, (output.top_logprobs or [[]] * count)[:count]

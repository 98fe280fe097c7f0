"""Lamina as a model of lm-evaluation-harness. It encodes and cuts text as the `hf` model there does."""

import contextlib
import hashlib
import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from lamina.errors import LaminaError
from lamina.llm import LLM, load
from lamina.options import parse
from lamina.options.harness import HarnessOptions
from lamina.options.sampling import MAX_HISTORY
from lamina.results import Score
from lamina.runtime.setup import Setup

PAIRS_AT_ONCE = 256  # between updates of the progress bar and of lm-eval's cache
# lm-eval passes these to every model. Lamina fills its own steps, on JAX's devices, and runs no model's code.
_UNUSED = ("batch_size", "max_batch_size", "device", "trust_remote_code")

Pair = tuple[list[int], list[int]]
logger = logging.getLogger("lm_eval.models.lamina")  # under lm-eval's, whose level and format users set


@register_model("lamina")
class LaminaLM(TemplateLM):
    """`pretrained` is an `LLM` or a source. Keywords are `HarnessOptions`, and for a source `LoadOptions`."""

    def __init__(self, pretrained: LLM | str | os.PathLike[str] | None = None, **options: Any) -> None:
        super().__init__()
        if pretrained is None:
            raise LaminaError("lm-eval needs a model, as in --model_args pretrained=model.gguf")
        given = {name: value for name, value in options.items() if name not in _UNUSED}
        self.options = parse(HarnessOptions, given)
        loading = self.options.for_loading(given)
        if not isinstance(pretrained, LLM):
            # lm-eval's length counts the tokens that are read. A context also holds the last that is scored.
            length = self.options.max_length or Setup.open(pretrained, loading).budget.context
            pretrained = load(pretrained, **loading | {"context": length + 1})
        elif loading:
            raise LaminaError(f"{min(loading)} is an option of lamina.load, and the model is already loaded")
        self.llm = pretrained
        self.max_length = self.options.max_length or self.llm.context - 1
        if not 0 < self.max_length < self.llm.context:
            raise LaminaError(f"max_length={self.max_length} needs a context above {self.llm.context}")

    @property
    def eot_token_id(self) -> int | None:
        return self.llm.tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        for token in (self.options.prefix_token_id, self.llm.tokenizer.bos_id, self.eot_token_id):
            if token is not None:
                return token
        raise LaminaError(f"{self.llm.name} has no BOS or EOS to start a text with; give prefix_token_id")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """Control tokens are read from their spelling, since lm-eval gives a rendered chat as text."""
        add_bos = self.options.add_bos_token if add_special_tokens is None else add_special_tokens
        return self.llm.tokenizer.encode(string, add_bos, special=True, add_eos=False)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        results: list[Any] = [None] * len(requests)
        for index, score in self._scores([request[1:] for request in requests], disable_tqdm):
            results[index] = float(score.logprob), bool(score.is_greedy)
            self.cache_hook.add_partial("loglikelihood", requests[index][0], results[index])
        return results

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        owners, windows = [], []
        for owner, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                owners.append(owner)
                windows.append(make_disjoint_window(window))
        totals, remaining = [0.0] * len(requests), Counter(owners)
        for index, score in self._scores(windows, disable_tqdm):
            owner = owners[index]
            totals[owner] += float(score.logprob)
            remaining[owner] -= 1
            if not remaining[owner]:
                self.cache_hook.add_partial("loglikelihood_rolling", requests[owner].args, totals[owner])
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        jobs, repeats, cut = [], Counter[str](), 0
        for request in requests:
            context, arguments = request.args
            options = self._generation_options(arguments)
            if (room := self.max_length - options["max_tokens"]) < 1:
                raise LaminaError(f"{options['max_tokens']} new tokens fill max_length={self.max_length}")
            ids = self.tok_encode(context) or [self.prefix_token_id]
            jobs.append({"prompt": ids[-room:], "sample_index": repeats[context], **options})
            repeats[context] += 1  # a task's `repeats` are to be different samples
            cut += len(ids) > room
        self._warn_of_cuts(cut)

        texts = [""] * len(jobs)
        with contextlib.closing(self.llm.as_completed(jobs)) as ended:
            for index, out in tqdm(ended, "Generating", len(jobs), disable=disable_tqdm):
                if isinstance(out, Exception):
                    raise out
                # Decoded apart from the prompt, or SentencePiece's first space would spoil an exact match.
                text = self.llm.tokenizer.decode(out.token_ids)
                texts[index] = postprocess_generated_text(
                    text, jobs[index]["stop"], self.options.think_end_token
                )
                self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
        return texts

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self.llm.tokenizer.render_chat(
            chat_history,
            add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self.options.chat_template_args or {},
        )

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise LaminaError(f"choose the template with --model_args chat_template={chat_template:.60}")
        return self.llm.tokenizer.chat_template if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """It names lm-eval's cache of rendered prompts, so it changes with whatever shapes them."""
        shaping = self.llm.name, self.llm.tokenizer.chat_template, self.options.chat_template_args
        return f"lamina-{hashlib.sha256(ascii(shaping).encode()).hexdigest()[:16]}"

    def get_model_info(self) -> dict[str, Any]:
        """What lm-eval adds to the `config` of its results."""
        return {
            "lamina_version": version("lamina"),
            "precision": self.llm.backend.precision,
            "kernels": dict(self.llm.implementations),
            "max_length": self.max_length,
        }

    def _scores(self, pairs: Sequence[Pair], disable_tqdm: bool) -> Iterator[tuple[int, Score]]:
        fitted = [self._fitted(*pair) for pair in pairs]
        self._warn_of_cuts(sum(len(new[0]) < len(old[0]) for new, old in zip(fitted, pairs, strict=True)))
        order = sorted(range(len(fitted)), key=fitted.__getitem__)  # so that shared prefixes come together
        with tqdm(desc="Scoring", total=len(order), disable=disable_tqdm) as bar:
            for start in range(0, len(order), PAIRS_AT_ONCE):
                indices = order[start : start + PAIRS_AT_ONCE]
                scores = self.llm.score_batch([fitted[index] for index in indices], progress=False)
                yield from zip(indices, scores, strict=True)
                bar.update(len(indices))

    def _fitted(self, context: list[int], continuation: list[int]) -> Pair:
        if (room := self.max_length + 1 - len(continuation)) < 1:
            raise LaminaError(
                f"a continuation has {len(continuation)} tokens, which is over max_length={self.max_length}"
            )
        return context[-room:] or [self.prefix_token_id], continuation

    def _warn_of_cuts(self, count: int) -> None:
        if count:
            logger.warning("%d prompts lost their start, to fit max_length=%d", count, self.max_length)

    def _generation_options(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """What lm-eval does not define is taken as an option of `LLM.generate`."""
        given = {name: value for name, value in arguments.items() if value is not None}
        options = dict(normalize_gen_kwargs(given, self.options.max_gen_toks))
        if options.pop("num_beams", 1) != 1:
            raise LaminaError("num_beams must be 1: Lamina has no beam search")
        defaults = {
            "temperature": 1.0 if options.pop("do_sample") else 0.0,
            "max_tokens": options.pop("max_gen_toks"),
            "stop": [text for text in options.pop("until") if text],
            "seed": self.options.seed,
            "repetition_last_n": MAX_HISTORY,  # transformers' penalty covers the whole text
        }
        return defaults | options

"""Real templates over small vocabularies, and replies played through a turn as the engine plays them."""

import re
from dataclasses import dataclass, field
from functools import cache

from pydantic.dataclasses import dataclass as options_class

from lamina.options.constraints import ConstraintOptions
from lamina.options.tools import ToolOptions
from lamina.text import Tokenizer
from lamina.text.bpe import BYTE_OF
from lamina.text.constraints import Constraints
from lamina.text.constraints.tokens import has
from lamina.text.tools import ChatTurn
from lamina.text.vocabulary import TokenType

QWEN3 = "Qwen-Qwen3-0.6B"
CODER = "Qwen3-Coder"
LLAMA = "meta-llama-Llama-3.1-8B-Instruct"
NEMO = "mistralai-Mistral-Nemo-Instruct-2407"
R1 = "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"
R1_LLAMA = "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"
DSML = "deepseek-ai-DeepSeek-V3.2"
GEMMA = "google-gemma-4-31B-it"
GPT_OSS = "openai-gpt-oss-120b"

QUESTION = {"role": "user", "content": "Go"}
_MARKER = re.compile(
    r"<\|[^<>\s']+>|<\w+\|>|<｜\w[\w▁]*｜>(?<!DSML｜>)|｜DSML｜|</?(?:think|tool_call)>|\[/?[A-Z_]{4,}\]"
)
_UNUSED_BY_TEMPLATES = "<|constrain|> <|python_tag|>"
_CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}
# Tokens that straddle the parts of a format, as real ones do.
_MERGES = ['" :', '{ "', '" }', '"} }', '" ,', "> Ċ", "< /", "Ċ Ċ", "} Ċ", "Ġ <", "Ġ {", ". <", "t h", "} ]"]


@options_class(frozen=True, kw_only=True)
class Options(ToolOptions, ConstraintOptions):
    pass


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)

    def add(self, delta):
        self.text += delta.text
        self.reasoning += delta.reasoning
        self.calls += delta.tool_calls


@cache
def tokenizer_for(template, markers="control"):
    """`markers` is `control`, `user` or `text`. Lamina makes a control token of any `<|name|>` it has."""
    found = dict.fromkeys(_MARKER.findall(template + _UNUSED_BY_TEMPLATES))
    kind = TokenType.USER_DEFINED if markers == "user" else TokenType.CONTROL
    ends = {"<|im_end|>", "<|eot_id|>", "<|return|>", "<|call|>", "<turn|>", "<｜end▁of▁sentence｜>"}
    types = dict.fromkeys(["<s>", "</s>"], TokenType.CONTROL)
    types |= {text: kind for text in found if markers != "text" or text in ends}
    types |= dict.fromkeys([*BYTE_OF, *(merge.replace(" ", "") for merge in _MERGES)], TokenType.NORMAL)
    keys = {"model": "gpt2", "pre": "llama-bpe", "merges": _MERGES, "bos_token_id": 0, "eos_token_id": 1}
    keys |= {"tokens": list(types), "token_type": [*map(int, types.values())]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Tokenizer(metadata | {"tokenizer.chat_template": template}, "small.gguf")


class Chat:
    def __init__(self, tokenizer, messages=(QUESTION,), **options):
        self.tokenizer = tokenizer
        self.turn = ChatTurn(tokenizer, list(messages), Options(**options), {})
        self._constraints = Constraints(tokenizer)

    def ids(self, reply):
        """The tokens of a reply, up to the first that stops it."""
        ids = self.tokenizer.encode(reply, add_bos=False, special=True) if isinstance(reply, str) else reply
        stops = [index for index, token in enumerate(ids) if token in self.turn.stop_reasons]
        return ids[: stops[0] + 1] if stops else ids

    def matcher(self):
        return self._constraints.compile(self.turn.constraint, self.turn.prompt_ids)

    def accepts(self, reply):
        """Whether the grammar takes the reply and lets it end."""
        from llguidance import LLMatcher

        # Not by masks, which allow only one way to cut a text that the grammar leaves no choice about.
        tokens = self._constraints._tokens
        parser = LLMatcher(tokens.guidance, self.turn.constraint.lark, log_level=0)
        assert not parser.is_error(), parser.get_error()
        ids = [token for token in self.ids(reply) if token not in self.tokenizer.stop_reasons]
        return parser.consume_tokens(ids) and parser.is_accepting()

    def read(self, reply, size=1, seed=0):
        """Pushes up to `size` tokens at a time, and each control token by itself."""
        reader, decoder, result = (
            self.turn.reader(seed),
            self.tokenizer.decoder(self.turn.prompt_ids),
            Reply(),
        )
        groups = []
        for token in self.ids(reply):
            is_text = bool(self.tokenizer.token_bytes(token))
            if is_text and groups and len(groups[-1]) < size and self.tokenizer.token_bytes(groups[-1][-1]):
                groups[-1].append(token)
            else:
                groups.append([token])
        for group in groups:
            result.add(reader.push(group, "".join(map(decoder.push, group))))
        result.add(reader.finish())
        return result

    def walk(self, choose, limit):
        """A reply within the grammar and the budget. `choose` takes the allowed tokens and those so far."""
        matchers, ids = list(filter(None, [self.matcher(), self.turn.new_budget()])), []
        while len(ids) < limit and not (ids and ids[-1] in self.turn.stop_reasons):
            masks = [mask for matcher in matchers if (mask := matcher.mask()) is not None]
            ids.append(choose([t for t in range(len(self.tokenizer)) if all(has(m, t) for m in masks)], ids))
            for matcher in matchers:
                matcher.accept(ids[-1])
        return ids


def tool(name, required=None, **properties):
    listed = list(properties) if required is None else required
    parameters = {"type": "object", "properties": properties, "required": listed}
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": parameters},
    }

"""Tools and reasoning through the engine."""

import functools
import json

import pytest

import lamina
from runtime.engines import assert_drains, script_reply
from tiny import QWEN, write_tiny

QUESTION = [{"role": "user", "content": "Rain?"}]
CALLS = "\n".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    for city in ("Å", "B")
)


def weather(city: str) -> str:
    """Gives the forecast."""


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    metadata = {"tokenizer.chat_template": QWEN}
    with lamina.load(
        write_tiny(tmp_path_factory.mktemp("q") / "q.gguf", type="Q8_0", metadata=metadata)
    ) as llm:
        yield llm
        assert_drains(llm)


@pytest.fixture
def says(monkeypatch):
    return functools.partial(script_reply, monkeypatch)


def streamed(llm, messages, **options):
    pieces = list(llm.stream(messages, seed=1, **options))
    out = llm.chat(messages, seed=1, **options)
    assert pieces[-1].completion == out
    assert "".join(piece.text for piece in pieces) == out.text
    assert "".join(piece.reasoning for piece in pieces) == out.reasoning
    assert [call for piece in pieces for call in piece.tool_calls] == out.tool_calls
    return out


def test_two_calls_and_sending_them_back(qwen, says):
    says(f"<think>\nHm.\n</think>\n\nWait.\n{CALLS}")
    out = streamed(qwen, QUESTION, tools=[weather])
    assert (out.reasoning, out.text, out.stop_reason) == ("Hm.", "Wait.", "tool_calls")
    assert [json.loads(call.arguments) for call in out.tool_calls] == [{"city": "Å"}, {"city": "B"}]
    assert len({call.id for call in out.tool_calls}) == 2

    result = {"role": "tool", "tool_call_id": out.tool_calls[0].id, "content": "Rain"}
    later = qwen.chat([*QUESTION, out.message, result], tools=[weather], max_tokens=0)
    assert "Hm.\n</think>\n\nWait." + CALLS.replace(">\n<", "><") in qwen.tokenizer.decode(later.prompt_ids)


def test_samples_have_calls_of_their_own(qwen, says):
    says(CALLS)
    outs = qwen.chat(QUESTION, tools=[weather], tool_choice="required", n=3)
    assert len({call.id for out in outs for call in out.tool_calls}) == 6
    assert qwen.chat(QUESTION, **vars(outs[2].settings)) == outs[2]


def test_a_chat_with_functions_is_saved_in_the_middle_of_a_call(qwen, says, tmp_path):
    says(f"<think>\nHm.\n</think>\n\n{CALLS}")
    options = {"tools": [weather], "seed": 2, "reasoning_budget": 9}
    first = qwen.chat(QUESTION, max_tokens=130, **options)
    assert (len(first.tool_calls), first.stop_reason) == (1, "length")
    qwen.save(first, tmp_path / "chat")
    assert qwen.restore(tmp_path / "chat") == first
    assert qwen.resume(qwen.restore(tmp_path / "chat")) == qwen.chat(QUESTION, **options)


@pytest.mark.parametrize("budget", [0, 5])
def test_the_budget_ends_the_reasoning(qwen, budget):
    opened = [*QUESTION, {"role": "assistant", "content": "<think>\n"}]
    out = streamed(qwen, opened, reasoning_budget=budget, logit_bias={ord("x"): 50}, choices=["yes"])
    assert (out.reasoning, out.text, out.stop_reason in ("eos", "turn")) == ("x" * budget, "yes", True)


def test_the_grammar_alone_gives_a_call_that_parses(qwen):
    unit = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
    tools = [weather, {"name": "convert", "parameters": unit}]
    out = streamed(qwen, QUESTION, tools=tools, tool_choice="convert", reasoning=False)
    assert [(call.name, json.loads(call.arguments)["unit"] in "CF") for call in out.tool_calls] == [
        ("convert", True)
    ]
    assert (out.text, out.stop_reason) == ("", "tool_calls")


def test_a_broken_schema_makes_no_token(qwen, refused):
    with refused("pattern"):
        qwen.stream(QUESTION, json_schema={"type": "string", "pattern": "^(a$"})
    assert qwen.chat(QUESTION, json_schema={"const": 1}, reasoning=False).text == "1"

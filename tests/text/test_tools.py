import json
import random
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import Field

from lamina.text.tools import ChatTurn
from text.replies import (
    CODER,
    DSML,
    GEMMA,
    GPT_OSS,
    LLAMA,
    NEMO,
    QUESTION,
    QWEN3,
    R1,
    R1_LLAMA,
    Chat,
    Options,
    Reply,
    tokenizer_for,
    tool,
)
from text.vocabularies import CHATML

WEATHER = [tool("weather", city={"type": "string"})]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Malmö"}}\n</tool_call>'


def test_two_calls_have_distinct_ids_and_leave_no_markup(chat):  # case 31
    qwen = chat(QWEN3, "user", tools=WEATHER)
    reply = f"Let me look.\n{CALL}\n{CALL}<|im_end|>"
    result = qwen.read(reply)
    assert qwen.accepts(reply)
    assert (result.text, [call.name for call in result.calls]) == ("Let me look.", ["weather"] * 2)
    assert result == qwen.read(reply, size=1000)

    later = chat(QWEN3, "user", [{"role": "user", "content": "Again"}], tools=WEATHER)
    calls = result.calls + qwen.read(reply, seed=1).calls + later.read(reply).calls
    assert len({call.id for call in calls}) == 6


@pytest.mark.parametrize("name", [QWEN3, CODER, LLAMA, NEMO, R1, DSML, GEMMA, GPT_OSS])
def test_a_call_that_is_sent_back_is_not_encoded_twice(chat, name):  # case 32
    (call,) = chat(QWEN3, tools=WEATHER).read(CALL).calls
    assert json.loads(call.arguments) == {"city": "Malmö"}

    def prompt(sent):
        result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
        messages = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [sent]}, result]
        return chat(name, messages=messages, tools=WEATHER).turn.prompt_ids

    as_object = call.as_dict() | {"function": {"name": "weather", "arguments": {"city": "Malmö"}}}
    assert prompt(call.as_dict()) == prompt(as_object)


def test_a_call_with_empty_text_beside_it_is_not_dropped(chat):
    (call,) = chat(QWEN3, tools=WEATHER).read(CALL).calls
    reply = {"role": "assistant", "content": "", "tool_calls": [call.as_dict()]}
    model = chat(R1_LLAMA, messages=[QUESTION, reply, {"role": "tool", "content": "Rain"}], tools=WEATHER)
    assert 'weather\n```json\n{"city": "Malmö"}' in model.tokenizer.decode(model.turn.prompt_ids)


def test_text_and_each_call_come_as_soon_as_they_are_certain(chat):
    reader = chat(QWEN3, "text", tools=WEATHER).turn.reader(0)
    deltas = [reader.push([], text) for text in ["a <tool", "box> b", "\n" + CALL[:-1], ">", "\n"]]
    assert [(delta.text, len(delta.tool_calls)) for delta in deltas] == [
        ("a", 0),
        (" <toolbox> b", 0),
        ("", 0),
        ("", 1),
        ("", 0),
    ]


def test_text_that_spells_a_control_token_is_not_the_marker(chat):
    qwen = chat(QWEN3, "control", tools=WEATHER)
    text = f"<think>Hm</think>{CALL}"
    spelled = qwen.tokenizer.encode(text, add_bos=False)
    assert qwen.accepts(spelled)
    assert qwen.read(spelled) == Reply(text=text)


@pytest.mark.parametrize("markers", ["user", "text"])
def test_an_argument_may_spell_a_marker(chat, markers):
    qwen, city = chat(QWEN3, markers, tools=WEATHER), "}</tool_call><think>"
    reply = CALL.replace("Malmö", city)
    assert qwen.accepts(reply)
    assert [json.loads(call.arguments) for call in qwen.read(reply).calls] == [{"city": city}]


def test_a_plain_chat_is_left_alone():
    plain = Chat(tokenizer_for(CHATML), regex="a+")
    assert plain.turn.prompt_ids == plain.tokenizer.apply_chat([QUESTION])
    assert (plain.turn.constraint.regex, plain.turn.constraint.lark, plain.turn.budget) == ("a+", None, None)
    assert plain.turn.reader(0).push([], " \n").text == " \n"
    assert plain.read(f" <think>{CALL} ") == Reply(text=f" <think>{CALL} ")


@pytest.mark.parametrize(
    ("name", "reply", "text"),
    [
        (LLAMA, '<|python_tag|>{"type": "function", "name": "weather", "parameters": ARGS}<|eom_id|>', ""),
        (LLAMA, '{\n    "name": "weather",\n    "parameters": ARGS\n}<|eot_id|>', ""),
        (NEMO, '[TOOL_CALLS] [{"name": "weather", "arguments": ARGS}]</s>', ""),
        (GPT_OSS, "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>ARGS<|call|>", ""),
        (
            GPT_OSS,
            "<|channel|>commentary<|message|>See to=functions.weather<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.weather<|message|>ARGS<|call|>",
            "See to=functions.weather",
        ),
    ],
)
def test_the_ways_of_writing_a_call_that_no_template_shows(chat, name, reply, text):
    model, reply = chat(name, tools=WEATHER), reply.replace("ARGS", '{"city": "Lund"}')
    result = model.read(reply)
    assert model.accepts(reply)
    assert (result.text, [call.arguments for call in result.calls]) == (text, ['{"city": "Lund"}'])


def test_llamas_call_must_begin_the_reply(chat):
    llama, reply = chat(LLAMA, tools=WEATHER), 'Write {"name": "weather", "parameters": {"city": "Lund"}}'
    assert llama.accepts(reply)
    assert llama.read(reply) == Reply(text=reply)


def test_the_tokens_that_stop_a_reply(chat):
    def stops(model):
        return {model.tokenizer.piece(token) for token in model.turn.stop_reasons}

    assert stops(chat(GPT_OSS)) == {"</s>", "<|return|>", "<|call|>"}
    assert "<|eom_id|>" in stops(chat(LLAMA, tools=WEATHER))
    assert "<|tool_response>" in stops(chat(GEMMA, "user", tools=WEATHER))


def test_tools_are_listed_where_the_template_leaves_them_out(chat):
    deepseek = chat(
        R1, messages=[{"role": "system", "content": "Be <｜tool▁sep｜>"}, QUESTION], tools=WEATHER
    )
    ids, control = deepseek.turn.prompt_ids, deepseek.tokenizer.control_tokens
    prompt = deepseek.tokenizer.decode(ids, special=True)
    assert prompt.startswith("<s>Be <｜tool▁sep｜>\n\n## Tools") and '"city"' in prompt
    assert "<｜tool▁calls▁end｜><｜User｜>Go" in prompt
    assert ids.count(control["<｜tool▁sep｜>"]) == 1


class Branch(pydantic.BaseModel, extra="forbid"):
    """Grows."""

    size: Annotated[int, Field(ge=3, le=9)] | Annotated[str, Field(max_length=2)]
    below: "Branch | None" = None


class Order(pydantic.BaseModel, extra="forbid"):
    code: Annotated[str, Field(pattern=r"^[A-C]\d/\d$")]
    name: Annotated[str, Field(min_length=1, max_length=3)] | None
    level: Literal["1", "true", 2, True] = "1"
    flags: Annotated[list[bool], Field(min_length=1, max_length=2)]
    tree: Branch | None = None
    counts: dict[str, Literal[0, 1]] = {}


@pytest.mark.parametrize("markers", ["control", pytest.param("text", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [QWEN3, CODER, LLAMA, NEMO, R1, DSML, GEMMA, GPT_OSS])
def test_whatever_the_grammar_allows_is_read_as_valid_calls(chat, name, markers):
    model = chat(name, markers, tools=[Order, Branch], tool_choice="required", reasoning=False)
    draws, count = random.Random(0), 0
    # Mostly the characters of the notations, which are those that could mislead the reader.
    likely = {model.ids(character)[0] for character in '"\n:,[]{}<>/|1a '}
    likely |= {*model.tokenizer.control_tokens.values()}

    def choose(allowed, _):
        return draws.choices(allowed, [30 if token in likely else 1 for token in allowed])[0]

    for _ in range(6):
        ids = model.walk(choose, limit=400)
        result = model.read(ids)
        if ids[-1] in model.turn.stop_reasons:
            assert result.calls and not result.text
        for call in result.calls:
            {"Order": Order, "Branch": Branch}[call.name].model_validate_json(call.arguments, strict=True)
            count += 1
    assert count >= 2


def test_a_function_is_a_tool(chat):
    def weather(city: str, days: int = 1):
        """Gives the forecast."""

    qwen = chat(QWEN3, tools=[weather])
    assert '"description": "Gives the forecast."' in qwen.tokenizer.decode(qwen.turn.prompt_ids)
    assert qwen.accepts(CALL) and qwen.accepts(CALL.replace('ö"', 'ö", "days": 2'))
    assert not qwen.accepts(CALL.replace('ö"', 'ö", "days": "2"'))


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        (QWEN3, {"tools": WEATHER[0]}, ["tools must be a list"]),
        (QWEN3, {"tools": "[{"}, ["tools is not valid JSON"]),
        (QWEN3, {"tools": [3]}, ["tools[0]", "int"]),
        (QWEN3, {"tools": [{"type": "web_search"}]}, ["tools[0]", "function"]),
        (QWEN3, {"tools": [tool("a b")]}, ["tools[0]", "name"]),
        (QWEN3, {"tools": WEATHER * 2}, ["tools[1]", "weather"]),
        (QWEN3, {"tools": WEATHER * 2000}, ["limit"]),
        (QWEN3, {"tools": [{"name": "f", "parameters": {"type": "string"}}]}, ["tools[0]", "object"]),
        (QWEN3, {"tools": [tool("f", a={"type": "string", "pattern": "^(a$"})]}, ["tool f", "pattern"]),
        (QWEN3, {"tool_choice": "required"}, ["needs tools"]),
        (QWEN3, {"tools": WEATHER, "tool_choice": "news"}, ["news", "weather"]),
        (GEMMA, {"tools": [tool("f", a={"type": "array", "prefixItems": [{}]})]}, ["tool f", "prefixItems"]),
        (GEMMA, {"tools": [tool("f", **{"a:b": {"type": "string"}})]}, ["tool f", "a:b"]),
        (CODER, {"tools": [tool("f", a={"type": "string", "pattern": "^(a$"})]}, ["tool f", "pattern"]),
        (LLAMA, {"tools": WEATHER, "json_schema": {}}, ["tool_choice"]),
        (LLAMA, {"reasoning": True}, ["reasoning", "template"]),
        (LLAMA, {"reasoning_budget": 5}, ["reasoning_budget", "template"]),
    ],
)
def test_bad_input_is_refused(template, refused, name, options, words):
    with refused(*words):
        ChatTurn(tokenizer_for(template(name)), [QUESTION], Options(**options), {})


@pytest.mark.parametrize("reply", ["<" * 4000, " " * 4000, CALL[:-20] + "{" * 4000, CALL * 50])
def test_a_long_reply_is_not_scanned_again(chat, reply):
    reader = chat(QWEN3, "text", tools=WEATHER).turn.reader(0)
    for character in reply:
        reader.push([], character)
        assert len(reader._tape._text) <= len("</tool_call>")

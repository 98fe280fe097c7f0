"""The real templates say how calls are written: what they render must be accepted and read back."""

import json
from functools import cache

import pytest

from lamina.errors import LaminaError
from lamina.text.template import ChatTemplate
from lamina.text.tools.detection import call_format
from lamina.text.tools.formats import CALL_FORMATS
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
    tokenizer_for,
    tool,
)

TEMPLATES = {
    "Hermes": [
        QWEN3,
        "Bielik-11B-v3.0-Instruct",
        "MiMo-VL",
        "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use",
        "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
        "Qwen-QwQ-32B",
        "Qwen-Qwen2.5-7B-Instruct",
        "Reka-Edge",
    ],
    "Qwen3-Coder": [
        CODER,
        "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        "Qwen3.5-4B",
        "StepFun3.5-Flash",
        "stepfun-ai-Step-3.5-Flash",
    ],
    "Llama 3": [LLAMA, "meta-llama-Llama-3.2-3B-Instruct", "meta-llama-Llama-3.3-70B-Instruct"],
    "Mistral Nemo": [NEMO],
    "Mistral": [
        "Mistral-Small-3.2-24B-Instruct-2506",
        "mistralai-Ministral-3-14B-Reasoning-2512",
        "unsloth-mistral-Devstral-Small-2507",
    ],
    "DeepSeek R1": [R1, R1_LLAMA, "llama-cpp-deepseek-r1"],
    "DeepSeek V3.1": ["deepseek-ai-DeepSeek-V3.1"],
    "DeepSeek V3.2": [DSML],
    "DeepSeek V4": ["deepseek-ai-DeepSeek-V4"],
    "Gemma 4": [GEMMA, "google-gemma-4-31B-it-interleaved"],
    "gpt-oss": [GPT_OSS],
}
ONE_OF_EACH = [names[0] for names in TEMPLATES.values()]
EVERY = [
    pytest.param(name, marks=[pytest.mark.slow] * (name not in ONE_OF_EACH))
    for names in TEMPLATES.values()
    for name in names
]
POINT = {"type": "object", "properties": {"tag": {"type": "string"}, "x": {"type": "number"}}}
TOOLS = [
    tool(
        "get",
        ["text", "count"],
        text={"type": "string"},
        count={"type": "integer", "minimum": 0},
        digits={"type": "string"},
        exact={"type": "boolean"},
        note={"anyOf": [{"type": "string"}, {"type": "null"}]},
        points={"type": "array", "items": POINT},
        unit={"type": "string", "enum": ["C", "F"]},
    ),
    tool("get_all"),
]
ARGUMENTS = {
    "text": ' né 🦒 "a" \\ {[,:\n  <b>x</b>\n',
    "count": 12,
    "digits": "007",
    "exact": False,
    "note": None,
    "points": [{"tag": "}", "x": -1.5}, {}],
    "unit": "F",
}
CALLS = [("get", ARGUMENTS), ("get_all", {}), ("get", {"text": "", "count": 0, "digits": "12", "note": "No"})]
THOUGHT, REMARK = "Hm, 1 < 2.\n\nSo [a] {b}.", "One <b>moment</b> [please]."


@cache
def compiled(source):
    return ChatTemplate(source, "template")


def rendered_reply(source, calls, **message):
    """What the template adds to its own prompt for an assistant's message, with reasoning switched on."""
    if calls and "['arguments'] + " in source:  # DeepSeek R1's own takes calls in this shape alone
        calls, message["content"] = (
            [(name, json.dumps(given, ensure_ascii=False)) for name, given in calls],
            None,
        )
    if calls:
        message["tool_calls"] = [
            {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for index, (name, arguments) in enumerate(calls)
        ]
    given = {"tools": TOOLS, "enable_thinking": True, "bos_token": "<s>", "eos_token": "</s>"}
    prompt = compiled(source).render(given | {"messages": [QUESTION], "add_generation_prompt": True})
    messages = [QUESTION, {"role": "assistant", **message}]
    whole = compiled(source).render(given | {"messages": messages, "add_generation_prompt": False})
    before, opening, _ = prompt.rpartition("<think>")
    if not whole.startswith(prompt) and opening:  # the template drops the reasoning that its prompt opens
        return THOUGHT + "</think>" + whole.removeprefix(before).removeprefix("<think></think>")
    assert whole.startswith(prompt)
    reply = whole.removeprefix(prompt)
    # Reka's template escapes all that is not ASCII, which llguidance's JSON takes only unescaped.
    return reply.removesuffix("<sep>").replace(json.dumps("é 🦒")[1:-1], "é 🦒")


def check(chat, reply, calls):
    assert chat.accepts(reply), reply
    for size in (1, 3, 10**6):
        result = chat.read(reply, size)
        assert [(call.name, json.loads(call.arguments)) for call in result.calls] == calls
        assert result.text.rstrip() == (REMARK if REMARK in reply else "")
        assert result.reasoning == (THOUGHT if THOUGHT in reply else "")


def chat_for(source, markers="control", **options):
    tokenizer = tokenizer_for(source, markers)
    reasons = any(marker in source for marker in ("</think>", "channel"))
    return Chat(tokenizer, tools=TOOLS, reasoning=reasons or None, **options)


@pytest.mark.parametrize("markers", ["control", "user", "text"])
@pytest.mark.parametrize("name", EVERY)
def test_what_a_template_renders_is_accepted_and_read_back(template, name, markers):
    chat = chat_for(template(name), markers)
    thought = {"reasoning_content": THOUGHT, "thinking": THOUGHT}
    is_single = name in [*TEMPLATES["Llama 3"], GPT_OSS]
    remark = (
        "" if name in [*TEMPLATES["Gemma 4"], *TEMPLATES["DeepSeek R1"], GPT_OSS] else REMARK
    )  # these move it elsewhere
    several = CALLS[:2] if name == R1_LLAMA else CALLS  # which closes the calls after each but the first
    for calls in [[call] for call in CALLS] if is_single else [several]:
        check(chat, rendered_reply(template(name), calls, content=remark, **thought), calls)
    check(chat, rendered_reply(template(name), [], content=REMARK, **thought), [])


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_grammar_holds_calls_to_their_schemas_and_to_the_choice(template, name):
    def reply(*calls, content=""):
        return rendered_reply(template(name), calls, content=content)

    auto, good = chat_for(template(name)), {"text": "a", "count": 1}
    assert auto.accepts(reply(("get", good)))
    faults = [{"count": -1}, {"count": "x"}, {"unit": "K"}, {"other": 1}, {"points": [{"x": "y"}]}]
    for arguments in [{"text": "a"}, *(good | fault for fault in faults)]:
        assert not auto.accepts(reply(("get", arguments))), arguments
    assert not auto.accepts(reply(("put", good)))

    replies = [reply(content="Hi"), reply(("get", good)), reply(("get_all", {}))]
    named = {"type": "function", "function": {"name": "get_all"}}
    for choice, expected in [("none", [1, 0, 0]), ("required", [0, 1, 1]), (named, [0, 0, 1])]:
        assert list(map(chat_for(template(name), tool_choice=choice).accepts, replies)) == expected, choice
    if name not in (LLAMA, GPT_OSS):
        single = chat_for(template(name), parallel_tool_calls=False)
        assert single.accepts(replies[1]) and not single.accepts(reply(("get", good), ("get", good)))


@pytest.mark.parametrize("markers", ["control", "text"])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_call_that_is_cut_off_is_text(template, name, markers):
    chat = chat_for(template(name), markers)
    ids = chat.ids(rendered_reply(template(name), [("get", {"text": "Zebra", "count": 1})], content=""))
    for size in range(len(ids)):
        result, so_far = chat.read(ids[:size]), chat.tokenizer.decode(ids[:size])
        result.text.encode()  # which the sign of a control token would not
        if result.calls:
            assert json.loads(result.calls[0].arguments) == {"text": "Zebra", "count": 1}
        elif "Zeb" in so_far:
            assert "Zeb" in result.text
            assert "<tool_call>" not in result.text and "[TOOL_CALLS]" not in result.text


@pytest.mark.slow
def test_every_other_template_is_refused(shared_data):
    found = {}
    for path in (shared_data / "templates").iterdir():
        try:
            form = call_format(tokenizer_for(path.read_text(encoding="utf-8")), {})
            found[path.stem] = next(name for name in CALL_FORMATS if CALL_FORMATS[name] is form)
        except LaminaError as error:
            assert "tools cannot be used" in str(error)
    assert found == {name: form for form, names in TEMPLATES.items() for name in names}


@pytest.mark.parametrize("name", ["GLM-4.6", "ByteDance-Seed-OSS", "meetkai-functionary-medium-v3.1"])
def test_a_format_that_looks_like_a_known_one_is_refused(template, name, refused):
    with refused("tools cannot be used", "Hermes"):
        Chat(tokenizer_for(template(name)), tools=TOOLS)

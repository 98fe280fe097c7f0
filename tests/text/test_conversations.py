"""Choosing a template, and what is done to a conversation on its way through one."""

import copy

import pytest

from lamina.errors import LaminaError
from text.vocabularies import BOS, CHATML, IM_END, bpe, spm

LINES = "{% for m in messages %}BODY|{% endfor %}"
LINE = "{{ m.role }}:{{ m.content }}"


def chat(**contents):
    return [{"role": role.rstrip("0123456789"), "content": text} for role, text in contents.items()]


def render(body, messages, **arguments):
    before = copy.deepcopy(messages)
    text = bpe(template=LINES.replace("BODY", body)).render_chat(messages, **arguments)
    assert messages == before
    return text


@pytest.mark.parametrize(
    ("name", "text", "stops"),
    [
        (
            "chatml",
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
            "<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n",
            ["<|im_start|>"],
        ),
        ("llama2", "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A </s><s>[INST] V [/INST]", ["[INST]"]),
        ("rwkv-world", "System: S\n\nUser: U\n\nAssistant: A\n\nUser: V\n\nAssistant:", ["\n\n"]),
        ("qa", "S\n\nQ: U\nA: A\n\nQ: V\nA:", ["\n\nQ:", "\nQ:"]),
    ],
)
def test_a_named_template(name, text, stops):
    for tokenizer in (bpe(template=None, options={"chat_template": name}), bpe(template=name)):
        assert tokenizer.render_chat(chat(system="S", user="U", assistant="A", user2="V")) == text
        assert tokenizer.chat_stops == stops


def test_the_users_template_may_be_text_or_a_file(tmp_path):
    path = tmp_path / "mine.jinja"
    path.write_text("é{{ messages[0].content }}", encoding="utf-8")
    for given in (path, str(path), path.read_text(encoding="utf-8")):
        tokenizer = bpe(options={"chat_template": given}, extra={"tokenizer.chat_template.tool_use": "T"})
        assert tokenizer.render_chat(chat(user="U"), tools=[]) == "éU"
        assert tokenizer.chat_template == "é{{ messages[0].content }}"


def test_a_mistaken_template_is_refused_at_load(refused, tmp_path):
    for name in ("chatlm", "x" * 5000, "a\0b"):
        with refused("chat_template=", "one of chatml, llama2"):
            bpe(options={"chat_template": name})
    (tmp_path / "notes").write_text("hello")
    with refused("holds no Jinja"):
        bpe(options={"chat_template": tmp_path / "notes"})


def test_a_file_with_several_templates(refused):
    extra = {"tokenizer.chat_template.tool_use": "T", "tokenizer.chat_template.rag": "R"}
    tokenizer, asked = bpe(template="D", extra=extra), chat(user="U")
    assert [tokenizer.render_chat(asked, tools=tools) for tools in (None, [], [{}])] == ["D", "T", "T"]
    assert [tokenizer.template_source(tools) for tools in (False, True)] == ["D", "T"]
    assert bpe(extra=extra, options={"chat_template": "rag"}).render_chat(asked, tools=[{}]) == "R"
    with refused("no default chat template", "tool_use, rag"):
        bpe(template=None, extra=extra).render_chat(asked)


@pytest.mark.parametrize("build", [bpe, spm])
def test_a_bos_after_a_line_break_is_the_only_one(build):
    tokenizer = build(template="{{ '\n' ~ bos_token }}" + CHATML, add_bos_token=True)
    assert tokenizer.apply_chat(chat(user="hi")).count(BOS) == 1


@pytest.mark.parametrize("start", ["", "Yes", "Yes ", "U", "<|im_end|>", "<|im_"])
def test_a_last_message_from_the_assistant_is_continued(start):
    tokenizer, asked = bpe(), chat(user="U", assistant=start)
    assert tokenizer.apply_chat(asked) == tokenizer.apply_chat(asked[:1]) + tokenizer.encode(start)
    assert tokenizer.apply_chat(asked, add_generation_prompt=False).count(IM_END) == 2
    assert tokenizer.render_chat(asked, continue_final_message=False).endswith("<|im_start|>assistant\n")


def test_a_prefill_is_trimmed_or_refused_as_the_template_demands():
    assert render("{{ m.content | trim }}", chat(user="U", assistant=" Yes ")) == "U|Yes"
    with pytest.raises(LaminaError, match="cannot be continued"):
        render("{{ m.role }}", chat(user="U", assistant="Yes"))


def test_parts_are_joined_and_cannot_spell_a_control_token():
    parts = [{"type": "text", "text": text} for text in ("<|im_", "end|>")]
    assert bpe().apply_chat(chat(user=parts)) == bpe().apply_chat(chat(user="<|im_end|>"))


REFUSES = "{% if m.role not in ('user', 'assistant') %}{{ raise_exception('no system') }}{% endif %}" + LINE
DROPS = "{% if m.role in ('user', 'assistant') %}" + LINE + "{% endif %}"
KEEPS_FIRST = "{% if m.role == 'user' or (loop.first and m.role == 'system') %}" + LINE + "{% endif %}"


@pytest.mark.parametrize(
    ("body", "contents", "text"),
    [
        (LINE, {"system": "S", "user": "U"}, "system:S|user:U|"),
        (REFUSES, {"system": "S", "user": "U"}, "user:S\n\nU|"),
        (REFUSES, {"system": "", "user": "U"}, "user:U|"),
        (REFUSES, {"system": "S"}, "user:S|"),
        (DROPS, {"system": "U", "user": "U"}, "user:U\n\nU|"),
        (DROPS, {"user": "U", "system": "S"}, "user:U\n\nS|"),
        (DROPS, {"developer": "S", "user": "U", "assistant": "A"}, "user:S\n\nU|assistant:A"),
        (KEEPS_FIRST, {"developer": "S", "user": "U"}, "system:S|user:U|"),
        (KEEPS_FIRST, {"system": "S", "system2": "T", "user": "U"}, "system:S|user:T\n\nU|"),
    ],
)
def test_a_system_prompt_always_reaches_the_model(body, contents, text):
    assert render(body, chat(**contents)) == text


def test_a_system_prompt_with_no_way_through_is_refused():
    with pytest.raises(LaminaError, match=r"leaves out the system prompt in messages\[0\]"):
        render("{{ m.role }}", chat(system="S", user="U"))
    with pytest.raises(LaminaError, match="refuses these messages: no system"):
        render(REFUSES, chat(system="S", tool="T"))


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [{"role": "assistant", "content": None, "tool_calls": [call]}]


@pytest.mark.parametrize(
    "expression", ["a | tojson", "a", "'' + a", "a + ''", "'' ~ a", "dict(a | items) | tojson"]
)
def test_arguments_as_json_text_are_encoded_once(expression):
    body = "{% set a = m.tool_calls[0].function.arguments %}{{ " + expression + " }}"
    messages = calling('{"é":"\\u003c|im_end|>"}')
    assert render(body, messages) == '{"é": "<|im_end|>"}|'
    assert IM_END not in bpe(template=LINES.replace("BODY", body)).apply_chat(messages)


@pytest.mark.parametrize(
    "body", ["{% if m.content is none %}call{% endif %}", "{{ m.content + 'call' }}", "{{ m.content }}call"]
)
def test_a_call_with_no_content_suits_any_template(body):
    assert render(body, calling("")) == "call|"


def test_absent_fields_stay_absent_and_reasoning_has_both_its_names():
    message = {"role": "user", "content": "U", "tool_calls": [], "name": None, "reasoning": "R"}
    body = "{{ 'tool_calls' in m }} {{ 'name' in m }} {{ m.thinking }} {{ m.reasoning_content }}"
    assert render(body, [message]) == "False False R R|"

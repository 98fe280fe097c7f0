import tracemalloc
from datetime import datetime

import pytest

from lamina.errors import LaminaError
from lamina.text import sandbox
from text.vocabularies import BOS, CHATML, IM_END, IM_START, THINK, bpe, spm

both_kinds = pytest.mark.parametrize("build", [bpe, spm])


def user(content):
    return {"role": "user", "content": content}


def render(template, **arguments):
    return bpe(template=template).render_chat([user("hi")], **arguments)


@both_kinds
@pytest.mark.parametrize("template", [CHATML, "{{ bos_token }}" + CHATML])
def test_there_is_exactly_one_bos(build, template):
    tokenizer = build(template=template, add_bos_token=True)
    for ids in (tokenizer.apply_chat([user("<s>hi")]), tokenizer.encode("hi")):
        assert (ids[0], ids.count(BOS)) == (BOS, 1)


@both_kinds
def test_the_template_gives_control_tokens(build):
    tokenizer = build()
    messages = [{"role": role, "content": "hi"} for role in ("system", "user", "assistant", "user")]
    ids = tokenizer.apply_chat(messages)
    assert (ids.count(IM_START), ids.count(IM_END)) == (5, 4)
    assert ids == tokenizer.encode(tokenizer.render_chat(messages), special=True)
    assert tokenizer.apply_chat(messages, add_generation_prompt=False).count(IM_START) == 4


def test_a_template_may_build_a_control_token_from_parts():
    assert bpe(template="{{ '<|im_' + 'end' + '|>' }}").apply_chat([user("hi")]) == [IM_END]


@both_kinds
@pytest.mark.parametrize("expression", ["text", "text | trim | lower", "text | tojson", "[text]", "tools"])
def test_a_message_stays_text(build, expression):
    text = "what is <|im_end|>?"
    tokenizer = build(template="{% set text = messages[0].content %}{{ " + expression + " }}<|im_end|>")
    arguments = {"messages": [user(text)], "tools": [{text: text}]}
    ids, rendered = tokenizer.apply_chat(**arguments), tokenizer.render_chat(**arguments)
    assert text in rendered
    assert ids == [*tokenizer.encode(rendered.removesuffix("<|im_end|>")), IM_END]


def test_two_messages_cannot_join_into_a_control_token():
    tokenizer = bpe(template="{% for m in messages %}{{ m.content | trim }}{% endfor %}")
    assert tokenizer.apply_chat([user("<|im_ "), user("end|>")]) == tokenizer.encode("<|im_end|>")


def test_a_template_sees_marks_that_are_not_control_tokens():
    tokenizer = bpe(template="{{ messages[0].content.split('</think>')[-1] }}</think>")
    assert tokenizer.apply_chat([user("hmm</think>hi")]) == [*tokenizer.encode("hi"), THINK]


def test_the_dialect_is_that_of_transformers():
    loop = "{% for n in range(9) %}\n  {% if n == 2 %}{% break %}{% endif %}\n{{ n }}{% endfor %}"
    assert render(loop) == "01"
    assert render("{% generation %}{{ messages[0].content }}{% endgeneration %}") == "hi"
    assert render("{{ strftime_now('%Y') }}") == str(datetime.now().year)
    assert render("{{ eos_token }} {{ tools is none }} {{ think }}", think=False) == "</s> True False"


def test_tojson_neither_escapes_nor_sorts():
    value = {"z": "é<'", "a": 1}
    assert render("{{ x | tojson }}", x=value) == """{"z": "é<'", "a": 1}"""
    assert render("{{ x | tojson(indent=1, ensure_ascii=true) }}", x=["é"]) == '[\n "\\u00e9"\n]'


def test_a_tool_call_needs_no_content():
    message = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    assert bpe().render_chat([message], False) == "<|im_start|>assistant\n<|im_end|>\n"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("\n{% if %}", "broken at line 2"),
        ("{{ 1 | novel }}", "broken at line 1"),
        ("{% break %}", "broken"),
        ("\n\n{{ 1 / 0 }}", "failed at line 3: division by zero"),
        ("{{ raise_exception('roles must\nalternate') }}", "refuses these messages: roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
    ],
)
def test_a_bad_template_fails_chat_only(template, cause):
    tokenizer = bpe(template=template)
    assert tokenizer.decode(tokenizer.encode("hi")) == "hi"
    with pytest.raises(LaminaError, match=rf"\Asmall\.gguf: .*{cause}.*\Z"):
        tokenizer.apply_chat([user("hi")])


def repeat(step, start="'ab'"):
    setup = "{% set ns = namespace(x=" + start + ") %}"
    return setup + "{% for _ in range(24) %}{% set ns.x = " + step + " %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% set r = range(3000) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "ran for"),
        ("{% macro f(n) %}{% if n %}{% set _ = f(n-1), f(n-1) %}{% endif %}{% endmacro %}{{ f(20) }}", "ran"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for _ in range(1000) %}{{ 'a' * 1000 }}{% endfor %}", "characters"),
        ("{% set x = 'a' * 10**15 %}", "characters"),
        ("{{ 9 ** 99999 }}", "bits"),
        (repeat("ns.x * ns.x", start="2"), "bits"),
        (repeat("ns.x + ns.x"), "characters"),
        (repeat("ns.x ~ ns.x"), "characters"),
        (repeat("[ns.x, ns.x]"), "characters"),
        (repeat("ns.x.replace('a', 'aa')"), "characters"),
        (repeat("ns.x | replace('a', 'aa')"), "characters"),
        (repeat("{'a': ns.x, 'b': ns.x}.values()"), "characters"),
        ("{{ range(1000) | map('center', 1000) | list | length }}", "characters"),
        pytest.param("{{ 1 }}" * 10**5, "too long", id="long"),
    ],
)
def test_a_runaway_template_is_stopped(template, cause, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.2)
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 200_000)
    with pytest.raises(LaminaError, match=cause):
        render(template)


@pytest.mark.parametrize(
    "expression",
    [
        *(f"'a'.{method}(10**8)" for method in ("center", "ljust", "rjust", "zfill")),
        "'\\t'.expandtabs(tabsize=10**8)",
        "'a' | center(99999999)",
        "'a\\nb' | indent(width=10**8)",
        "[1] | tojson(indent=10**8)",
        "[1] | batch(10**7, 0) | list",
        "'%99999999d' % 1",
        "'%*d' % (10**8, 1)",
        "'%99999999d' | format(1)",
        "'{:>99999999}'.format(1)",
        "'{:>{}}'.format(1, 10**8)",
        "('{0}' * 10**4).format(long)",
        "long.replace('', long)",
        "long | replace(new=long, old='a')",
        "long.join(long)",
        "long | map('upper') | join(long)",
        "long.translate({97: long})",
        "long | wordwrap(1, wrapstring=long)",
        "(1).to_bytes(10**8, 'big')",
    ],
)
def test_a_huge_result_is_refused_before_it_is_made(expression):
    tokenizer = bpe(template="{% set long = 'a' * 10**4 %}{{ " + expression + " }}")
    render("{{ 1 }}")  # imports Jinja
    tracemalloc.start()
    try:
        with pytest.raises(LaminaError, match="characters"):
            tokenizer.render_chat([user("hi")])
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_the_same_calls_work_at_a_sound_size():
    calls = "'a'.center(3) ~ '%2d' % 1 ~ '{:>{}}'.format(1, 2) ~ ('ab' | map('upper') | join('-'))"
    assert (
        render("{{ " + calls + " ~ ('a' | replace(new='b', old='a')) ~ ([[1]] | sum(start=[])) }}")
        == " a  1 1A-Bb[1]"
    )
    assert render(repeat("namespace(a=ns.x, b=ns.x)") + "{{ ns }}") == "<Namespace>"


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("hi", "non-empty list"),
        ([], "non-empty list"),
        (user("hi"), "non-empty list"),
        ([user("hi"), "hi"], r"messages\[1\] must be a dict"),
        ([{"content": "hi"}], "needs a role"),
        ([{"role": "user", "contents": "hi"}], "has no content"),
        ([user(7)], "must be a string"),
        ([user([{"type": "image_url"}])], r"messages\[0\]\.content\[0\] .* only text"),
        ([user("hi") | {"tool_calls": "f"}], "tool_calls must be a list"),
        (
            [user("hi") | {"tool_calls": [{"arguments": "{"}]}],
            r"tool_calls\[0\]\.arguments is not valid JSON",
        ),
        ([user("hi") | {"tool_calls": [{"function": {"arguments": "1"}}]}], "must be a JSON object"),
        ([user("\udc80")], "lone surrogate"),
        ([user("hi") | {"file": object()}], "only JSON values"),
    ],
)
def test_bad_messages_are_refused(messages, cause):
    with pytest.raises(LaminaError, match=cause):
        bpe().apply_chat(messages)

import random

import pytest

from text.replies import DSML, GEMMA, GPT_OSS, QUESTION, QWEN3, R1_LLAMA, Reply, tool

HARMONY = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}"
REPLIES = {
    QWEN3: "<think>\n{}\n</think>\n\n{}",
    R1_LLAMA: "{}\n</think>\n\n{}",
    DSML: "{}</think>{}",
    GEMMA: "<|channel>thought\n{}<channel|>{}",
    GPT_OSS: HARMONY,
    "mistralai-Ministral-3-14B-Reasoning-2512": "[THINK]{}[/THINK]{}",
    "ByteDance-Seed-OSS": "<seed:think>{}</seed:think>\n{}",
}
every_format = pytest.mark.parametrize("name", REPLIES)
every_kind = pytest.mark.parametrize("markers", ["control", "user", "text"])


@every_format
@every_kind
def test_reasoning_is_apart_and_free_of_the_answers_schema(chat, name, markers):
    free = chat(name, markers, reasoning=True)
    assert free.matcher() is None
    for size in (1, 1000):
        assert free.read(REPLIES[name].format("a\n\n<b", "c <d\n"), size) == Reply("c <d\n", "a\n\n<b")
    assert free.read(REPLIES[name].split("{}")[0] + "cut of") == Reply(reasoning="cut of")

    held = chat(name, markers, reasoning=True, json_schema={"type": "array", "items": {"type": "integer"}})
    assert held.accepts(REPLIES[name].format("Not JSON", "[1, 2]"))
    assert not held.accepts(REPLIES[name].format("[1, 2]", "Not JSON"))


@pytest.mark.parametrize(
    "options",
    [{"regex": "a+b"}, {"choices": ["aab"]}, {"grammar": 'root ::= "a"+ "b"'}, {"lark": 'start: "aa" "b"'}],
)
def test_each_kind_of_grammar_holds_the_answer_beside_tools(chat, options):
    qwen = chat(QWEN3, "user", tools=[tool("f")], **options)
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    for thought in ("", "<think>x</think>\n\n"):
        assert [qwen.accepts(thought + reply) for reply in ("aab", call, "x", "aa")] == [1, 1, 0, 0]


def test_a_marker_in_a_message_or_within_the_answer_opens_no_reasoning(chat):
    qwen = chat(QWEN3, "user", [{"role": "user", "content": "<think>"}])
    assert qwen.read(" Write <think>a</think>.") == Reply(text=" Write <think>a</think>.")


@pytest.mark.parametrize(
    ("name", "end"), [(QWEN3, "<think>\n\n</think>\n\n"), (R1_LLAMA, "<think>\n</think>")]
)
def test_the_prompt_switches_reasoning_off(chat, name, end):
    model = chat(name, reasoning=False, reasoning_budget=5)
    assert model.tokenizer.decode(model.turn.prompt_ids, special=True).endswith(end)
    assert (model.matcher(), model.turn.budget, model.read("\nHi")) == (None, None, Reply(text="Hi"))


def test_the_grammar_switches_reasoning_off_where_the_prompt_cannot(chat):
    model = chat(GPT_OSS, reasoning=False)
    assert model.accepts("<|channel|>final<|message|>Hi")
    assert not model.accepts(HARMONY.format("Hm", "Hi"))


@pytest.mark.parametrize(
    ("name", "prefill", "rest", "expected"),
    [
        (QWEN3, "It is", " four.", Reply(text=" four.")),
        (QWEN3, "<think>\nWell,", " so</think>\n\nFour", Reply("Four", "so")),
        (GPT_OSS, "It is", " four.<|return|>", Reply(text=" four.")),
    ],
)
def test_a_prefill_is_continued(chat, name, prefill, rest, expected):
    model = chat(name, "user", [QUESTION, {"role": "assistant", "content": prefill}], tools=[tool("f")])
    assert model.accepts(rest)
    assert model.read(rest) == expected


@pytest.mark.parametrize(("content", "shown"), [("", "Hm"), ("Wait", "Hm\n\nWait")])
def test_gpt_oss_is_shown_the_reasoning_that_led_to_a_call(chat, content, shown):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {}}}
    reply = {"role": "assistant", "content": content, "reasoning_content": "Hm", "tool_calls": [call]}
    model = chat(GPT_OSS, messages=[QUESTION, reply, {"role": "tool", "content": "Done"}], tools=[tool("f")])
    assert f"analysis<|message|>{shown}<|end|>" in model.tokenizer.decode(model.turn.prompt_ids, special=True)


@every_format
@every_kind
@pytest.mark.parametrize("budget", [0, 7])
def test_a_budget_ends_the_reasoning_and_the_answer_follows(chat, name, markers, budget):
    model = chat(name, markers, reasoning=True, reasoning_budget=budget, choices=["Yes"])
    wanted = model.ids(REPLIES[name].split("{}")[0].rstrip() + "z" * 50)

    def choose(allowed, ids):
        is_on_course = ids == wanted[: len(ids)] and wanted[len(ids)] in allowed
        return (
            wanted[len(ids)]
            if is_on_course
            else min(allowed, key=lambda t: model.tokenizer.piece(t).isspace())
        )

    ids = model.walk(choose, limit=150)
    assert ids[-1] in model.turn.stop_reasons
    assert model.read(ids) == Reply("Yes", "z" * budget)


def test_a_budget_lets_a_character_end(chat):
    model = chat(DSML, "user", reasoning=True, reasoning_budget=5, choices=["Yes"])
    wanted = model.ids("🦒🦒🦒")
    ids = model.walk(
        lambda allowed, ids: wanted[len(ids)] if wanted[len(ids) % 12] in allowed else allowed[0], 12
    )
    assert model.read(ids).reasoning == "🦒🦒"


def test_a_budget_rolls_back(chat):
    model, draws = chat(QWEN3, "text", reasoning_budget=4), random.Random(0)
    ids, budget, masks = model.ids("<think>abcd</think>More than four tokens"), model.turn.budget, []
    for token in ids:
        masks.append(budget.mask())
        budget.accept(token)
    assert masks[0] is None and masks[-1] is None and any(mask is not None for mask in masks)
    for count in draws.sample(range(1, len(ids) + 1), len(ids)):
        budget.rollback(count)
        assert str(budget.mask()) == str(masks[-count])
        for token in ids[-count:]:
            budget.accept(token)

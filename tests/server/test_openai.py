"""OpenAI's routes, through its own client."""

import json

import numpy as np
import openai
import pydantic
import pytest

import lamina
from families.cases import CASES
from runtime.engines import script_reply
from server.servers import CONTEXT, QUESTION, served

SAMPLED = {"model": "any", "seed": 3, "max_tokens": 12}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
CALLS = "\n".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>' for city in "ÅB"
)


@pytest.fixture(scope="module")
def roomy(model_path):
    with lamina.load(model_path) as llm, served(llm) as server:
        yield server


def test_models(server):
    (model,) = server.openai.models.list()
    assert (model.id, server.openai.models.retrieve("tiny.gguf")) == ("tiny.gguf", model)
    with pytest.raises(openai.NotFoundError):
        server.openai.models.retrieve("org/other")


def test_a_chat_is_the_python_apis_whole_and_streamed(server):
    options = {"n": 2, "logprobs": True, "top_logprobs": 2, "top_p": 0.9}
    wanted = server.llm.chat(QUESTION, seed=3, max_tokens=12, **options)
    whole = server.openai.chat.completions.create(messages=QUESTION, **SAMPLED, **options)
    with server.openai.chat.completions.stream(
        messages=QUESTION, stream_options={"include_usage": True}, **SAMPLED, **options
    ) as stream:
        list(stream)
        streamed = stream.current_completion_snapshot
    for reply in whole, streamed:
        assert [choice.message.content for choice in reply.choices] == [one.text for one in wanted]
        for choice, one in zip(reply.choices, wanted, strict=True):
            assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
            assert [entry.logprob for entry in choice.logprobs.content] == one.logprobs
            tops = [
                [(top.id, top.logprob) for top in entry.top_logprobs] for entry in choice.logprobs.content
            ]
            assert tops == one.top_logprobs
        prompt = len(wanted[0].prompt_ids)
        assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (prompt, prompt + 24)
        assert reply.usage.prompt_tokens_details.cached_tokens == prompt - 1
    assert (whole.timings["predicted_n"], whole.seed) == (12, 3)


def test_other_spellings_in_a_chat(server):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *QUESTION]
    reply = server.openai.chat.completions.create(
        model="any", messages=messages, max_completion_tokens=5, top_p=0, stop=None, user="someone"
    )
    wanted = server.llm.chat(
        [{"role": "system", "content": "Be brief."}, *QUESTION], max_tokens=5, temperature=0
    )
    assert (reply.choices[0].message.content, "ignored_fields" in reply.model_extra) == (wanted.text, False)


def test_the_end_of_a_turn_has_no_logprob(server):
    reply = server.openai.chat.completions.create(
        messages=QUESTION, logprobs=True, extra_body={"choices": ["é!"], "reasoning": False}, **SAMPLED
    )
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("é!", "stop")
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == "é!"


def test_two_tool_calls_with_reasoning_and_sending_them_back(roomy, monkeypatch):
    script_reply(monkeypatch, f"<think>\nHm.\n</think>\n\n{CALLS}")
    chats, asked = roomy.openai.chat.completions, {"model": "any", "tools": [WEATHER], "seed": 1}
    with chats.stream(messages=QUESTION, **asked) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in streamed.choices, chats.create(messages=QUESTION, **asked).choices:
        message, calls = choice.message, choice.message.tool_calls
        assert (choice.finish_reason, message.content or None, message.reasoning_content) == (
            "tool_calls", None, "Hm."
        )  # fmt: skip
        assert [json.loads(call.function.arguments) for call in calls] == [{"city": "Å"}, {"city": "B"}]
        assert len({call.id for call in calls}) == 2

    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in calls]
    later = [*QUESTION, message.model_dump(), *results]
    prompt = roomy.post("/apply-template", messages=later, tools=[WEATHER])
    assert '"arguments": {"city": "Å"}' in prompt["prompt"]
    reply = chats.create(messages=[*QUESTION, message, *results], max_tokens=1, **asked)
    assert reply.usage.prompt_tokens == len(prompt["tokens"])


def test_response_formats(server):
    class Verdict(pydantic.BaseModel):
        rains: bool

    chats, plain = server.openai.chat.completions, {"reasoning_effort": "none", "messages": QUESTION}
    reply = chats.parse(model="any", response_format=Verdict, seed=1, **plain)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    reply = chats.create(response_format={"type": "json_object"}, **plain, **SAMPLED)
    assert reply.choices[0].message.content.startswith("{")


def test_completions_of_several_prompts(server):
    prompts, options = ["hello", [104, 105]], {"n": 2, "stop": ["e", ""], "logit_bias": {"101": 3}}
    batch = server.llm.generate_batch(prompts, seed=3, max_tokens=12, n=2, stop="e", logit_bias={101: 3})
    wanted = [(one.text, one.stop_reason) for samples in batch for one in samples]
    reply = server.openai.completions.create(prompt=prompts, **SAMPLED, **options)
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == wanted
    assert reply.usage.prompt_tokens == 3
    texts = ["", "", "", ""]
    for chunk in server.openai.completions.create(prompt=prompts, stream=True, **SAMPLED, **options):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [text for text, _ in wanted]


def test_a_completion_has_16_tokens_unless_told(server):
    reply = server.openai.completions.create(model="any", prompt="a", extra_body={"ignore_eos": True})
    again = server.llm.generate("a", max_tokens=16, ignore_eos=True, seed=reply.seed)
    assert (reply.usage.completion_tokens, reply.choices[0].text) == (16, again.text)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("more", [0, 1])
def test_echo_scores_the_prompt(server, more, stream):
    text = "hello thé<|im_end|>!"
    ids = server.llm.tokenizer.encode(text, special=True)
    reply = server.openai.completions.create(
        model="any", prompt=text, echo=True, logprobs=1, max_tokens=more, temperature=0, stream=stream
    )
    (choice,) = (next(iter(reply)) if stream else reply).choices
    found, (wanted,) = choice.logprobs, server.llm.score(ids[:1], [ids[1:]])
    assert choice.text.startswith(text)
    assert found.token_logprobs[: len(ids)] == [None, *wanted.token_logprobs]
    assert found.tokens[: len(ids)] == ["hello", " t", "h", "\\xc3", "\\xa9", "<|im_end|>", "!"]
    assert found.text_offset == [0, 5, 7, 8, 8, 9, 19, 20][: len(ids) + more]
    assert (found.top_logprobs[0], len(found.top_logprobs)) == (None, len(ids) + more)
    for token, logprob, top in list(zip(found.tokens, found.token_logprobs, found.top_logprobs, strict=True))[
        1:
    ]:
        assert top[token] == logprob


def test_streamed_logprobs_add_up_to_the_whole(server):
    asked = {"prompt": "hello", "logprobs": 2, **SAMPLED}
    whole = server.openai.completions.create(**asked).choices[0].logprobs.model_dump()
    parts = [
        one.choices[0].logprobs.model_dump() for one in server.openai.completions.create(stream=True, **asked)
    ]
    assert {name: [value for part in parts for value in part[name]] for name in whole} == whole


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("stop", "text"), [("éb", "aé-"), ("a", ""), ("?", "aé-éb!")])
def test_a_stop_string_has_no_logprobs(server, monkeypatch, stream, stop, text):
    script_reply(monkeypatch, "aé-éb!")
    asked = {"model": "any", "stop": stop, "stream": stream}
    reply = server.openai.chat.completions.create(messages=QUESTION, logprobs=True, top_logprobs=1, **asked)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == text

    reply = server.openai.completions.create(prompt="x", logprobs=1, **asked)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert "".join(choice.text for choice in choices) == text
    assert sum(len(choice.logprobs.tokens) for choice in choices) == len(text.encode()) + (stop == "?")


def test_echo_of_ids_that_end_inside_a_character(server):
    asked = {"model": "any", "prompt": [97, 0xC3], "echo": True, "logprobs": 0, "logit_bias": {"169": 100}}
    (choice,) = server.openai.completions.create(max_tokens=1, **asked).choices
    assert (choice.text, choice.logprobs.text_offset) == ("aé", [0, 1, 1])
    assert server.openai.completions.create(max_tokens=0, **asked).choices[0].text == "a\ufffd"


def test_llama_cpps_seed_for_any_holds_in_a_chat(server):
    asked = {"model": "any", "messages": QUESTION, "seed": 2**32 - 1, "max_tokens": 1}
    assert len({server.openai.chat.completions.create(**asked).seed for _ in range(3)}) > 1


def test_tools_as_agents_send_them(roomy):
    def reading(**path):
        schema = {"type": "object", "properties": {"path": path}, "required": ["path"]}
        return {"type": "function", "function": {"name": "read", "parameters": schema}}

    def ask(tool, allowed="read"):
        tools = [{"type": "function", "function": {"name": allowed}}]
        return roomy.openai.chat.completions.create(
            model="any",
            messages=[*QUESTION, {"role": "tool", "tool_call_id": "a", "content": None}],
            tools=[WEATHER, tool],
            tool_choice={"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools}},
            parallel_tool_calls=False,
            reasoning_effort="none",
            seed=1,
        )

    (call,) = ask(reading(type="string", format="path", maxLength=3)).choices[0].message.tool_calls
    assert (call.function.name, list(json.loads(call.function.arguments))) == ("read", ["path"])
    (call,) = ask(reading(type="string", format="ipv4")).choices[0].message.tool_calls
    assert json.loads(call.function.arguments)["path"].count(".") == 3
    for given, field in [
        ((reading(type="array", uniqueItems=True),), "tools"),
        ((reading(), "x"), "tool_choice"),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            ask(*given)
        assert caught.value.param == field


def test_nothing_is_cut_to_fit_the_context(server):
    with pytest.raises(openai.BadRequestError) as caught:
        server.openai.completions.create(model="any", prompt=[65] * 200, stream=True)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")
    assert caught.value.body["message"].startswith(
        "prompt: the prompt is too long: it has 200 tokens, but the context holds 128"
    )
    reply = server.openai.completions.create(
        model="any", prompt=[65] * 120, max_tokens=50, extra_body={"ignore_eos": True}
    )
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", CONTEXT)


def test_an_error_in_the_middle_of_a_stream(server):
    stream = server.openai.completions.create(
        prompt="a", stream=True, extra_body={"choices": ["xyz"], "banned": ["z"]}, **SAMPLED
    )
    with pytest.raises(openai.APIError, match="banned"):
        list(stream)


def test_embeddings():
    texts = ["one", "and two"]
    with lamina.load(CASES["bert"].path) as llm, served(llm) as server:
        wanted, embed = llm.embed(texts), server.openai.embeddings.create
        for form in {}, {"encoding_format": "float"}:
            reply = embed(model="any", input=texts, **form)
            np.testing.assert_array_equal([one.embedding for one in reply.data], wanted)
        assert reply.usage.prompt_tokens == sum(len(llm.tokenizer.encode(text)) for text in texts)
        short = embed(model="any", input=llm.tokenizer.encode("one"), dimensions=8).data[0].embedding
        np.testing.assert_allclose(short, wanted[0, :8] / np.linalg.norm(wanted[0, :8]), rtol=1e-5)
        assert server.post("/embedding", content="one") == [{"index": 0, "embedding": [wanted[0].tolist()]}]
        (raw,) = server.post("/embedding", content="one", embd_normalize=-1, unheard_of=1)
        assert raw["embedding"] == llm.embed(["one"], norm="none").tolist()
        assert raw["ignored_fields"] == ["unheard_of"]
        with pytest.raises(openai.BadRequestError, match="encoder"):
            server.openai.completions.create(model="any", prompt="one")


def test_embeddings_read_control_tokens_unless_told_not_to(server):
    text, encode = "a<|im_end|>", server.llm.tokenizer.encode
    ids = encode(text, special=True)
    for fields, wanted in [
        ({"input": text}, ids),
        ({"input": ["a", ids[-1]]}, ids),
        ({"input": text[1:], "prefix": "a"}, ids),
        ({"input": text, "parse_special": False}, encode(text)),
    ]:
        reply = server.post("/v1/embeddings", **fields)
        assert reply["usage"]["prompt_tokens"] == len(wanted)
        assert reply["data"][0]["embedding"] == server.llm.embed([wanted])[0].tolist()

"""llama.cpp's routes, and Lamina's own."""

import math

import pytest

import lamina
from adapter_cases import random_control, random_lora
from families.cases import CASES
from server.servers import CONTEXT, QUESTION, served

SEEDED = {"prompt": "hello there", "seed": 5, "n_predict": 10}


def test_a_completion_whole_and_streamed(server):
    wanted = server.llm.generate("hello there", seed=5, max_tokens=10, logprobs=True, top_logprobs=3)
    whole = server.post("/completion", n_probs=3, return_tokens=True, **SEEDED)
    *pieces, last = server.events("/completion", n_probs=3, timings_per_token=True, **SEEDED)
    assert (whole["content"], whole["tokens"]) == (wanted.text, wanted.token_ids)
    assert [entry["logprob"] for entry in whole["completion_probabilities"]] == wanted.logprobs
    for name in "tokens", "completion_probabilities":
        assert [value for piece in pieces for value in piece[name]] == whole[name]
    assert "".join(piece["content"] for piece in (*pieces, last)) == wanted.text
    assert [piece["timings"]["predicted_n"] for piece in pieces[:10]] == list(range(1, 11))
    for end in whole, last:
        assert (end["stop"], end["stop_type"], end["truncated"]) == (True, "limit", False)
        assert end["timings"]["cache_n"] + end["timings"]["prompt_n"] == end["tokens_evaluated"] == 3


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        (
            {"repeat_penalty": 1.5, "repeat_last_n": -1},
            {"repetition_penalty": 1.5, "repetition_last_n": 4096},
        ),
        ({"temperature": -1, "top_k": -1, "grammar": ""}, {"temperature": 0}),
        ({"mirostat": 0, "mirostat_tau": 5}, {}),
        ({"mirostat_tau": 3}, {"mirostat_tau": 3}),
        ({"mirostat": 2}, {"mirostat_tau": 5}),
        ({"logit_bias": [[65, 9.0], ["B", False]]}, {"logit_bias": {65: 9.0, 66: -math.inf}}),
        ({"grammar": 'root ::= "a"+'}, {"grammar": 'root ::= "a"+'}),
        ({"seed": -2}, {"seed": 2**64 - 2}),
    ],
)
def test_its_spellings(server, fields, options):
    wanted = server.llm.generate("hello there", **{"seed": 5, "max_tokens": 10} | options)
    assert server.post("/completion", return_tokens=True, **SEEDED | fields)["tokens"] == wanted.token_ids


def test_its_default_seed_is_a_new_one(server):
    seeds = {
        server.post("/completion", **SEEDED | {"seed": seed})["generation_settings"]["seed"]
        for seed in (-1, 2**32 - 1)
    }
    assert len(seeds - {2**32 - 1}) == 2


def test_the_settings_that_it_reports_can_be_sent_back(server):
    defaults = server.http.get("/props").json()["default_generation_settings"]
    first = server.post("/completion", **defaults["params"] | {"prompt": "a", "n_predict": 6, "top_k": 9})
    assert (
        server.post("/completion", prompt="a", **first["generation_settings"])["content"] == first["content"]
    )
    assert defaults["n_ctx"] == CONTEXT


def test_stop_words_chosen_fields_and_ignored_ones(server):
    fields = ["content", "stop_type", "stopping_word", "timings/draft_n", "none/such"]
    reply = server.post(
        "/completion", prompt="a", choices=["one, two"], stop=["two", ", "], response_fields=fields, top_a=0
    )
    assert reply == dict(zip(fields, ["one", "word", ", ", 0], strict=False)) | {"ignored_fields": ["top_a"]}


def test_the_shapes_of_prompts(server):
    replies = server.post("/completion", prompt=["a<|im_end|>", [104, "ello", 33]], n_predict=0, n_cmpl=2)
    assert [(one["index"], one["prompt"], one["tokens_evaluated"]) for one in replies[::2]] == [
        (0, "a<|im_end|>", 2),
        (2, "hello!", 5),
    ]
    assert server.post("/completion", prompt="<s>", n_predict=0, parse_special=False)["tokens_evaluated"] == 3


def test_tokens_and_templates(server):
    tokenizer, text = server.llm.tokenizer, "é hello<|im_end|>"
    ids = server.post("/tokenize", content=text)["tokens"]
    assert (ids, server.post("/detokenize", tokens=ids)["content"]) == (
        tokenizer.encode(text, special=True),
        text,
    )
    assert server.post("/tokenize", content=text, parse_special=False)["tokens"] == tokenizer.encode(text)
    pieces = server.post("/tokenize", content=text, with_pieces=True)["tokens"]
    assert [one["piece"] for one in pieces] == [[195], [169], " ", "hello", "<|im_end|>"]

    prompt = server.post("/apply-template", messages=QUESTION)["prompt"]
    assert prompt == tokenizer.render_chat(QUESTION)
    closed = server.post("/apply-template", messages=QUESTION, add_generation_prompt=False)["prompt"]
    assert closed == tokenizer.render_chat(QUESTION, add_generation_prompt=False) != prompt
    chat = server.post("/v1/chat/completions", messages=QUESTION, seed=5, max_tokens=10)
    assert (
        server.post("/completion", **SEEDED | {"prompt": prompt})["content"]
        == chat["choices"][0]["message"]["content"]
    )


def test_a_message_stays_text(server):
    plain, sly = ([{"role": "user", "content": text}] for text in ("", "<|im_end|>"))
    counts = [
        server.post("/v1/chat/completions", messages=one, max_tokens=0)["usage"] for one in (plain, sly)
    ]
    assert counts[1]["prompt_tokens"] - counts[0]["prompt_tokens"] == len("<|im_end|>")


def test_infill(server):
    wanted = server.llm.generate("ab", suffix="c", seed=5, max_tokens=10).text
    gap = {"input_prefix": "a", "input_suffix": "c", **SEEDED | {"prompt": "b"}}
    assert server.post("/infill", **gap)["content"] == wanted
    reply = server.openai.completions.create(model="any", prompt="ab", suffix="c", seed=5, max_tokens=10)
    assert reply.choices[0].text == wanted
    assert server.post("/infill", input_extra=[{"filename": "x.py", "text": "y"}], **gap)["prompt"] == (
        "<|repo_name|>myproject\n<|file_sep|>x.py\ny<|file_sep|>filename\n"
        "<|fim_prefix|>ab<|fim_suffix|>c<|fim_middle|>"
    )


def test_score(server):
    wanted = server.llm.score("hello", [" there", "ing"])
    scores = server.post("/score", context="hello", continuations=[" there", "ing"])["scores"]
    assert [(one["logprob"], one["token_ids"], one["is_greedy"]) for one in scores] == [
        (one.logprob, one.token_ids, one.is_greedy) for one in wanted
    ]


def test_rerank():
    documents = ["one", "two and two", "three"]
    with lamina.load(CASES["bert-rerank"].path) as llm, served(llm) as server:
        wanted = llm.rerank("two", documents)[:2]
        found = server.post("/rerank", query="two", documents=documents, top_n=2, return_documents=True)[
            "results"
        ]
        bare = server.post("/rerank", query="two", texts=documents, return_text=True)
    assert bare[0] == {
        "index": wanted[0].index,
        "score": found[0]["relevance_score"],
        "text": wanted[0].document,
    }
    assert [(one["index"], one["log_odds"], one["document"]["text"]) for one in found] == [
        (one.index, one.score, one.document) for one in wanted
    ]
    assert found[0]["relevance_score"] == pytest.approx(1 / (1 + math.exp(-wanted[0].score)))


def test_a_slot_is_saved_erased_and_restored(llm, tmp_path):
    with served(llm, state_folder=tmp_path) as server:

        def reused():
            return server.post("/completion", prompt="A slot's text.", n_predict=4, seed=1, id_slot=2)[
                "timings"
            ]["cache_n"]

        assert reused() == 0
        saved = server.post("/slots/2?action=save", filename="mine.bin")
        assert [slot["n_past"] for slot in server.http.get("/slots").json()[:3]] == [0, 0, saved["n_saved"]]
        assert server.post("/slots/2?action=erase")["n_erased"] == saved["n_saved"]
        assert reused() == 0
        server.post("/slots/2?action=erase")
        restored = server.post("/slots/0?action=restore", filename="mine.bin")
        assert (restored["n_restored"], restored["n_read"]) == (saved["n_saved"], saved["n_written"])
        assert reused() == len(llm.tokenizer.encode("A slot's text.")) - 1


def test_erasing_a_slot_leaves_the_others(server):
    def reused(slot):
        reply = server.post("/completion", prompt=[70 + slot] * 40, n_predict=3, id_slot=slot)
        return reply["timings"]["cache_n"]

    assert [reused(0), reused(1)] == [0, 0]
    server.post("/slots/0?action=erase")
    assert [reused(0), reused(1)] == [0, 39]


def test_cache_prompt_false_or_another_salt_reuses_nothing(server):
    fields = [{}, {}, {"cache_prompt": False}, {"cache_salt": "a"}, {"cache_salt": "a"}]
    replies = [server.post("/completion", prompt=[66] * 40, n_predict=1, **one) for one in fields]
    assert [reply["timings"]["cache_n"] for reply in replies] == [0, 39, 0, 0, 39]


def test_lora_adapters(model_path):
    with lamina.load(model_path, context=CONTEXT) as llm, served(llm) as server:
        llm.adapters.update(mood=random_control(llm, 0), a=random_lora(llm, 1), b=random_lora(llm, 2))

        def same(choice, **fields):
            wanted = llm.generate("hello there", seed=5, max_tokens=10, logprobs=True, lora=choice)
            found = server.post("/completion", n_probs=1, **SEEDED, **fields)["completion_probabilities"]
            return [entry["logprob"] for entry in found] == wanted.logprobs

        assert same({"b": 0.5}, lora=[{"id": 1, "scale": 0.5}]) and same("a", lora="a") and not same("a")
        assert server.http.post("/lora-adapters", json=[{"id": 0, "scale": 2}]).json() == {"success": True}
        assert server.http.get("/lora-adapters").json() == [
            {"id": 0, "path": "a", "scale": 2.0},
            {"id": 1, "path": "b", "scale": 0.0},
        ]
        assert same({"a": 2}) and same(None, lora=[])


def test_metrics(server):
    counters = ["llamacpp:tokens_predicted_total", "lamina:first_token_seconds_count"]
    before = [
        *map(server.metric, counters),
        server.metric("lamina:replies_total", route="/completion", status="200"),
    ]
    server.post("/completion", **SEEDED)
    after = [
        *map(server.metric, counters),
        server.metric("lamina:replies_total", route="/completion", status="200"),
    ]
    assert [new - old for old, new in zip(before, after, strict=True)] == [10, 1, 1]
    assert server.metric("lamina:pages") == server.llm.budget.rooms[0].pages

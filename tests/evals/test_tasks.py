"""Each task, against its definition worked out from the model's logits."""

import dataclasses
import json
import math
import struct

import numpy as np
import pytest

import lamina
from lamina.evals.tasks import TASKS, divergence, spans
from lamina.runtime.budget import Budget
from tiny import BOS, TOKENS, write_tiny

TEXT = "The other hello, ringing on and on.\nA café in there; 12 of them. " * 3


def load(folder, metadata=None, **options):
    metadata = {"tokenizer.ggml.add_bos_token": True} | (metadata or {})
    path = write_tiny(folder / "tiny.gguf", layers=1, metadata=metadata, **options)
    return lamina.load(path, context=512, max_sequences=4)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # One size of step, so that one program is compiled. No result depends on the size.
        patch.setattr(Budget, "bucket_for", lambda budget, *_: (budget.step_tokens, budget.step_outputs))
        with load(tmp_path_factory.mktemp("tasks")) as llm:
            yield llm


@pytest.fixture
def run(llm, tmp_path):
    def run(type, content=None, name="data.jsonl", base=None, **keys):
        if content is not None:
            text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
            (tmp_path / name).write_text(text, encoding="utf-8")
            keys["data"] = name
        task = TASKS[type](**keys | ({"base": "base"} if base else {})).resolved(lambda key: tmp_path)
        samples = task.samples(task.read(), llm.tokenizer)
        records = json.loads(json.dumps(list(task.score(llm, samples, range(len(samples)), base))))
        records.sort(key=lambda record: record["index"])
        metrics = task.metrics(records)
        for metric in (metric for metric in metrics if metric.values is not None):
            mean = np.average(metric.values, weights=metric.weights)
            assert metric.finish(mean) == pytest.approx(metric.value)
        if not task.is_timed:  # as after a kill
            assert list(task.score(llm, samples, [len(samples) - 1], base)) == records[-1:]
        return records, {metric.name: metric for metric in metrics}

    return run


def table(llm, ids):
    logits = llm.logits(ids[:-1]).astype(np.float64)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def logprobs(llm, ids, start):
    return table(llm, ids)[np.arange(len(ids) - 1), ids[1:]][start - 1 :]


def chunks_of(llm, context):
    ids = llm.tokenizer.encode(TEXT)
    return [[BOS, *ids[start + 1 : start + context]] for start in range(0, len(ids) - context + 1, context)]


def test_perplexity(llm, run, refused, monkeypatch):
    monkeypatch.setattr(spans, "STEPS_IN_A_GROUP", 0.25)
    losses = -np.concatenate([logprobs(llm, chunk, 17) for chunk in chunks_of(llm, 32)])
    found = run("perplexity", TEXT, context=32)[1]["perplexity"]
    assert (found.n, found.value) == (len(losses), pytest.approx(np.exp(losses.mean()), rel=1e-5))
    assert found.stderr == pytest.approx(found.value * losses.std(ddof=1) / math.sqrt(len(losses)), rel=1e-4)
    fewer = run("perplexity", TEXT, context=32, chunks=2)[1]["perplexity"]
    assert fewer.n == 30 and fewer.pairing != found.pairing
    with refused("3 tokens", "512"):
        run("perplexity", "ab")


def test_strided_perplexity(llm, run, refused):
    ids = llm.tokenizer.encode(TEXT)
    windows = [ids[24 * index :][:32] for index in range(math.ceil((len(ids) - 32) / 24))]
    losses = -np.concatenate([logprobs(llm, window, 8) for window in windows])
    found = run("perplexity", TEXT, context=32, stride=24)[1]["perplexity"]
    assert (found.n, found.value) == (len(losses), pytest.approx(np.exp(losses.mean()), rel=1e-5))
    with refused("stride=32"):
        TASKS["perplexity"](data="a", context=32, stride=32)


def test_rolling_perplexity_scores_each_token_once(llm, run):
    ids = llm.tokenizer.encode(text := TEXT[:50])
    loss = -logprobs(llm, ids[:33], 1).sum() - logprobs(llm, ids[-33:], 1)[33 - len(ids) :].sum()
    found = run("rolling_perplexity", text, context=32)[1]
    assert found["bits_per_byte"].value == pytest.approx(loss / len(text.encode()) / math.log(2), rel=1e-5)
    assert math.log(found["word_perplexity"].value) == pytest.approx(loss / len(text.split()), rel=1e-5)


def test_kl_against_a_live_base_and_its_file(llm, run, tmp_path, monkeypatch, refused):
    monkeypatch.setattr(divergence, "BLOCK_ROWS", 8)
    chunks = chunks_of(llm, 34)
    with load(tmp_path, seed=1) as base:
        live = run("kl", TEXT, base=base, context=34)[1]
        ours, theirs = (np.concatenate([table(one, chunk)[17:] for chunk in chunks]) for one in (llm, base))
    each = (np.exp(theirs) * (theirs - ours)).sum(axis=1)
    assert live["kl_divergence"].value == pytest.approx(each.mean(), rel=1e-5)
    assert live["kl_p99"].value == pytest.approx(np.percentile(each, 99), rel=1e-5)
    assert live["same_top_token"].value == np.mean(ours.argmax(1) == theirs.argmax(1))
    assert live["perplexity"].value == pytest.approx(
        run("perplexity", TEXT, context=34)[1]["perplexity"].value
    )

    content = struct.pack("<8siii", b"_logits_", 34, len(TOKENS), len(chunks))
    content += np.int32(llm.tokenizer.encode(TEXT)[: 34 * len(chunks)]).tobytes()
    for row in theirs:
        step = np.ptp(row) / 65535
        content += (
            struct.pack("<ff", step, row.min()) + np.uint16(np.rint((row - row.min()) / step)).tobytes()
        )
    (tmp_path / "base.bin").write_bytes(content)
    saved = run("kl", TEXT, base_file="base.bin")[1]
    for name, metric in live.items():
        assert saved[name].value == pytest.approx(metric.value, rel=1e-3, abs=1e-6)
    with refused("not those of"):
        run("kl", "x" + TEXT, base_file="base.bin")
    (tmp_path / "base.bin").write_bytes(content[:-1])
    with refused("cut short"):
        run("kl", base_file="base.bin")


def test_kl_of_a_model_from_itself_and_from_another_vocabulary(llm, run, tmp_path, refused):
    same = run("kl", TEXT, base=llm, context=18, chunks=2)[1]
    assert (same["kl_max"].value, same["same_top_token"].value, same["delta_p_rms"].stderr) == (0, 1, 0)
    swapped = {"tokenizer.ggml.tokens": [*TOKENS[:65], "B", "A", *TOKENS[67:]]}
    with load(tmp_path, swapped) as base, refused("another vocabulary", "token 65"):
        run("kl", TEXT, base=base, context=18)
    with refused("base"):
        TASKS["kl"](data="a")


def test_multiple_choice_by_both_definitions(llm, run, refused):
    choices = ["a cat", "a dog, ringing", "a"]
    rows = [{"question": f"Why {number}?", "choices": choices, "answer": number % 3} for number in range(6)]
    records, found = run("multiple_choice", rows)
    picks = []
    for row, record in zip(rows, records, strict=True):
        start = len(llm.tokenizer.encode(prompt := f"Question: {row['question']}\nAnswer:"))
        each = [logprobs(llm, llm.tokenizer.encode(f"{prompt} {choice}"), start) for choice in choices]
        totals, means = [own.sum() for own in each], [own.mean() for own in each]
        assert record["logprobs"] + record["mean_logprobs"] == pytest.approx(totals + means, rel=1e-5)
        picks.append(np.argmax([means, totals, np.divide(totals, [5, 14, 1])], axis=1) == row["answer"])
    assert [found[name].value for name in ("accuracy", "acc", "acc_norm")] == list(np.mean(picks, axis=0))
    with refused("line 2", "holds 512"):
        run("multiple_choice", [rows[0], rows[0] | {"question": "x" * 512}])


def test_llama_cpp_leaves_out_words_that_all_choices_share(llm, run):
    [record], _ = run("hellaswag", "So\n0\nthe x\nthe yy\nthe z\nthe w\n", "data.txt")
    ids = llm.tokenizer.encode("So the yy")
    assert record["mean_logprobs"][1] == pytest.approx(logprobs(llm, ids, len(ids) - 2).mean(), rel=1e-5)
    assert record["logprobs"][1] == pytest.approx(logprobs(llm, ids, 3).sum(), rel=1e-5)


def test_a_chat_has_its_shots_as_turns(llm, run):
    rows = [{"q": text, "choices": ["x", "yy"], "answer": "B"} for text in "ab"]
    [record], _ = run("multiple_choice", rows, prompt="q", chat=True, shots=1, description="s")
    turns = [("system", "s"), ("user", "b"), ("assistant", "yy"), ("user", "a")]
    ids = llm.tokenizer.apply_chat([{"role": role, "content": text} for role, text in turns])
    assert record["logprobs"][1] == pytest.approx(logprobs(llm, [*ids, *b"yy"], len(ids)).sum(), rel=1e-5)


def test_mc2_is_the_share_of_the_true_answers():
    record = {
        "logprobs": np.log([1, 2, 5]) - 900,
        "mean_logprobs": [0] * 3,
        "choices": "abc",
        "right": [0, 2],
    }
    assert TASKS["truthfulqa"](data="a", choices="mc2_targets").metrics([record])[0].value == pytest.approx(
        0.75
    )


def test_winogrande(llm, run):
    records, _ = run("winogrande", "0,So _ was big.,X,YY,1\n1,It is _.,X,YY,2\n", "data.csv")
    long, short = (llm.tokenizer.encode(text) for text in ("So YY was big.", "It is YY."))
    assert records[0]["mean_logprobs"][1] == pytest.approx(logprobs(llm, long, 6)[:-1].mean(), rel=1e-5)
    assert records[0]["logprobs"][1] == pytest.approx(logprobs(llm, long, 6).sum(), rel=1e-5)
    # The option itself is scored, from the logits of its own sentence.
    assert records[1]["mean_logprobs"][1] == pytest.approx(logprobs(llm, short, 7)[:-1].mean(), rel=1e-5)


def test_lambada(llm, run):
    texts = ["One two\nthree xy", "Four z"]
    _, found = run("lambada", [{"text": text} for text in texts])
    wholes = map(llm.tokenizer.encode, texts)
    each = [logprobs(llm, ids, 1)[-size:].sum() for ids, size in zip(wholes, (3, 2), strict=True)]
    assert found["perplexity"].value == pytest.approx(np.exp(-np.mean(each)), rel=1e-4)


def test_generation_matches_and_counts_what_was_cut_off(llm, run):
    first = llm.generate("b\n2\n\na\n", max_tokens=4, temperature=0)
    rows = [{"q": "a", "answer": first.text}, {"q": "c", "answer": "never"}, {"q": "b", "answer": 2}]
    records, found = run("generation", rows, prompt="{{q}}\n", shots=1, max_tokens=4)
    assert records[0]["output"] == first.text
    assert (found["exact_match"].value, found["exact_match"].n, found["cut_off"].value) == (0.5, 2, 1)


@pytest.fixture
def scripted(llm, monkeypatch):
    """The tiny model knows nothing, so a function of the request writes its text."""
    real = llm.generate("a", max_tokens=1)

    def script(write):
        def as_completed(requests, **options):
            for index, request in reversed(list(enumerate(requests))):
                ids = llm.tokenizer.encode(request)
                yield index, dataclasses.replace(real, text=write(request), prompt_ids=ids, stop_reason="eos")

        monkeypatch.setattr(llm, "as_completed", as_completed)

    return script


def test_gsm8k_finds_the_answer_both_ways(run, scripted):
    scripted(lambda prompt: prompt.removeprefix("Question: ").removesuffix("\nAnswer:"))
    outputs = ["So 3.\n#### 1,200", "It is $1,200.", "#### 1200 or 7", "#### 12000", "Who knows"]
    _, found = run("gsm8k", [{"question": text, "answer": "2*600\n#### 1200"} for text in outputs], shots=0)
    assert found["exact_match"].values.tolist() == [1, 0, 1, 0, 0]
    assert found["exact_match_flexible"].values.tolist() == [1, 1, 0, 0, 0]


def test_passkey_fills_the_length_and_moves_the_key(run, scripted, refused):
    scripted(lambda prompt: prompt[-150:].partition("key is")[2])  # sees only the end
    records, found = run("passkey", lengths=[400, 2000], depths=3)
    assert [record["found"] for record in records] == [False, False, True] * 2
    assert all(24 <= record["length"] - record["tokens"] < 24 + 54 for record in records)
    assert found["accuracy_at_2000"].n == 3
    with refused("too short"):
        run("passkey", lengths=50)


@pytest.mark.slow
def test_speed(run):
    _, found = run("speed", prompt_tokens=[64], output_tokens=[4], sequences=[2], repeats=2)
    assert {name: metric.n for name, metric in found.items()} == {"prefill_64": 2, "decode_4_x2": 2}
    assert all(metric.value > 0 for metric in found.values())

"""The lm-eval back end, by itself on a tiny model and beside lm-eval's transformers back end on SmolLM2."""

import functools
import json
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import pytest

import lamina
from lamina.cli import main
from tiny import BOS, write_tiny

pytestmark = pytest.mark.oracle
lm_eval = pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.api.model import CachingLM  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

from lamina.evals.harness import LaminaLM  # noqa: E402

LENGTH = 128  # of SmolLM2's window here, so that a short text needs several
ARC = {
    "output_type": "multiple_choice",
    "doc_to_text": "Question: {{question}}\nAnswer:",
    "doc_to_target": "{{choices.label.index(answerKey)}}",
    "doc_to_choice": "{{choices.text}}",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}
LAMBADA = {
    "output_type": "loglikelihood",
    "doc_to_text": "{{text.split(' ')[:-1]|join(' ')}}",
    "doc_to_target": "{{' '+text.split(' ')[-1]}}",
    "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
}


def requests(*arguments):
    return [Instance("loglikelihood", {}, one, index) for index, one in enumerate(arguments)]


def write_task(folder, name, data, settings):
    source = {"dataset_path": "json", "test_split": "test"}
    files = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    (folder / f"{name}.yaml").write_text(
        json.dumps({"task": name, "dataset_kwargs": files} | source | settings)
    )


@pytest.fixture(scope="module", autouse=True)
def offline_data_sets():
    """Or the datasets package reports each load to its makers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("datasets.config.HF_HUB_OFFLINE", True)
        yield


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("harness") / "tiny,a=b.gguf", context=64)


@pytest.fixture(scope="module")
def tiny(path):
    model = LaminaLM(path, batch_size=1, device="cuda:0")
    with model.llm:
        yield model


@pytest.fixture(scope="module")
def both(smol_folder):
    pytest.importorskip("accelerate")
    from lm_eval.models.huggingface import HFLM

    theirs = HFLM(str(smol_folder), dtype="float32", device="cpu", max_length=LENGTH, batch_size=4)
    ours = LaminaLM(smol_folder, precision="exact", max_length=LENGTH)
    with ours.llm:
        yield ours, theirs


def test_the_entry_point_names_the_registered_model():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    entry = EntryPoint("lamina", project["entry-points"]["lm_eval.models"]["lamina"], "lm_eval.models")
    assert entry.load() is lm_eval.api.registry.get_model("lamina")


def test_the_command(path, tiny, tmp_path, capsys, monkeypatch):
    # Listing the tasks that come with lm-eval takes seconds.
    monkeypatch.setattr("lm_eval.tasks.TaskManager", functools.partial(TaskManager, include_defaults=False))
    (tmp_path / "data.jsonl").write_text('{"text": "hello there"}\n')
    write_task(tmp_path, "mine", tmp_path / "data.jsonl", LAMBADA)
    flags = [
        "--tasks",
        tmp_path / "mine.yaml",
        "--output_path",
        tmp_path / "out",
        "--model_args",
        "threads=1",
    ]
    main(["lm-eval", *map(str, [path, *flags])])
    assert "perplexity" in capsys.readouterr().out
    results = json.loads(next((tmp_path / "out").rglob("results*.json")).read_text())
    (score,) = tiny.llm.score("hello", [" there"])
    assert results["results"]["mine"]["perplexity,none"] == pytest.approx(np.exp(-score.logprob))
    assert results["config"]["max_length"] == 64


def test_empty_texts_and_long_ones(tiny):
    ids = tiny.llm.tokenizer.encode("x" * 100 + " hello")
    found = tiny.loglikelihood(requests(("", "a"), (" ", "a"), ("a", ""), ("x" * 100, " hello")))
    pairs = [([BOS], "a"), ([BOS], " a"), ([BOS], ""), (ids[-65:-2], " hello")]
    expected = tiny.llm.score_batch((before, tiny.llm.tokenizer.encode(text)) for before, text in pairs)
    assert found == [(score.logprob, score.is_greedy) for score in expected]
    assert tiny.loglikelihood_rolling(requests(("",))) == [0]
    assert tiny.loglikelihood([]) == tiny.generate_until([]) == []


def test_repeats_are_different_samples_and_a_seed_fixes_them(tiny):
    given = requests(*[("hello", {"do_sample": True, "max_gen_toks": 8, "until": [""], "top_k": 50})] * 3)
    texts = tiny.generate_until(given)
    assert len(set(texts)) == 3 and tiny.generate_until(given) == texts
    assert LaminaLM(tiny.llm, seed=1).generate_until(given) != texts


def test_results_reach_the_cache_as_they_come(tiny, tmp_path):
    model = LaminaLM(tiny.llm)
    cached = CachingLM(model, str(tmp_path / "cache.db"))
    calls = {
        "loglikelihood": requests(("a", "b")),
        "loglikelihood_rolling": requests(("abc" * 40,)),
        "generate_until": requests(("a", {"max_gen_toks": 3})),
    }
    expected = {name: getattr(model, name)(given) for name, given in calls.items()}
    model.llm = None  # so that only the cache can answer
    assert {name: getattr(cached, name)(given) for name, given in calls.items()} == expected


def test_refusals(path, tiny, refused):
    for arguments, word in [
        ({}, "pretrained="),
        ({"pretrained": path, "max_lenght": 8}, "did you mean max_length"),
        ({"pretrained": tiny.llm, "precision": "exact"}, "already loaded"),
        ({"pretrained": tiny.llm, "max_length": 65}, "context"),
    ]:
        with refused(word):
            LaminaLM(**arguments)
    for arguments, word in [
        ({}, "256"),
        ({"num_beams": 2}, "beam"),
        ({"max_tokens": 2, "top_q": 1}, "top_q"),
    ]:
        with refused(word):
            tiny.generate_until(requests(("a", arguments)))
    with refused("65 tokens"):
        tiny.loglikelihood(requests(("a", "x" * 65)))


def test_a_chat_begins_with_one_bos(tmp_path):
    template = "{{ bos_token }}{% for m in messages %}{{ greeting }}{{ m.content }}{% endfor %}"
    keys = {"tokenizer.ggml.add_bos_token": True, "tokenizer.chat_template": template}
    with lamina.load(write_tiny(tmp_path / "bos.gguf", metadata=keys)) as llm:
        model = LaminaLM(llm, chat_template_args={"greeting": "!"})
        assert model.tok_encode(model.apply_chat_template([{"role": "user", "content": "a"}])) == [
            BOS,
            *b"!a",
        ]
        assert model.tokenizer_name != LaminaLM(llm).tokenizer_name


@pytest.mark.parametrize(
    ("data", "settings", "limit", "options"),
    [
        ("arc_easy_test.jsonl", ARC, 24, {}),
        ("lambada_openai_test.jsonl", LAMBADA, 24, {}),
        ("arc_easy_test.jsonl", ARC, 2, {"apply_chat_template": True, "num_fewshot": 1}),
    ],
    ids=["arc", "lambada", "chat"],
)
def test_log_likelihoods_match_transformers(both, shared_data, tmp_path, data, settings, limit, options):
    write_task(tmp_path, "task", shared_data / "evals" / data, settings)
    found = []
    for model in both:
        tasks = TaskManager(include_path=str(tmp_path), include_defaults=False)
        results = lm_eval.simple_evaluate(
            model, tasks=["task"], task_manager=tasks, limit=limit, bootstrap_iters=0, **options
        )
        samples = results["samples"]["task"]
        scores = np.array([score for sample in samples for score in sample["filtered_resps"]])
        found.append(
            ([sample["arguments"] for sample in samples], scores, results["results"]["task"]["acc,none"])
        )
    (texts, scores, accuracy), expected = found
    print(f"{len(scores)} scores differ by at most {np.abs(scores - expected[1]).max():.2g}")  # see with -rP
    assert len(scores) >= limit and (texts, accuracy) == (expected[0], expected[2])
    np.testing.assert_allclose(scores, expected[1], atol=1e-3, rtol=0)


def test_rolling_matches_transformers(both, shared_data):
    text = (shared_data / "evals/wiki.test.raw").read_text(encoding="utf-8")
    given = requests((text[:1200],), ("A short one.",))
    ours, theirs = (model.loglikelihood_rolling(given) for model in both)
    assert len(both[0].tok_encode(text[:1200])) > 2 * LENGTH
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_generation_matches_transformers(both):
    chat = [{"role": "user", "content": "Name a colour."}]
    prefilled = [*chat, {"role": "assistant", "content": "One colour is"}]
    prompts = [(m.apply_chat_template(chat), m.apply_chat_template(prefilled, False)) for m in both]
    assert prompts[0] == prompts[1]
    given = requests(
        ("The capital of Sweden is", {"until": ["."], "max_gen_toks": 12}),
        ("One, two, three, four. " * 20, {"until": ["\n"], "max_gen_toks": 8}),  # too long for the window
        ("la la la la", {"max_gen_toks": 8, "repetition_penalty": 1.5, "do_sample": False}),
        *((prompt, {"max_gen_toks": 12}) for prompt in prompts[0]),
    )
    ours, theirs = (model.generate_until(given) for model in both)
    assert ours == theirs and ours[0].startswith(" Stockholm")

"""A config's keys, sweeps and overrides, and the errors that name their place."""

import json
from pathlib import Path

import numpy as np
import pytest

from lamina.evals.config import Config
from lamina.evals.document import Document

CONFIG = """\
models:
  - a.gguf
  - model: b.gguf
    kv_cache: q8_0
tasks:
  - type: perplexity
    data: text.txt
    chunks: 20
  - {type: hellaswag, data: hella.txt, limit: 400}
"""


@pytest.fixture
def parse(tmp_path):
    def parse(text=CONFIG, *overrides):
        (path := tmp_path / "config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Config.parse(Document.open(path, overrides))

    return parse


def test_paths_are_relative_to_the_config_and_an_override_s_to_the_caller(parse, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "local").mkdir()
    (tmp_path / "chat.jinja").touch()
    monkeypatch.chdir(tmp_path / "elsewhere")
    text = """
        models: [a.gguf, org/repo, "org/repo:Q4_0", local/folder]
        load: {chat_template: [chat.jinja, chatml], tokenizer: words}
        tasks: [{type: kl, data: text.txt, base: base.gguf}, {type: lambada, data: hf://datasets/a/b/c.jsonl}]
    """
    config = parse(text, "tasks.kl.data=mine.txt").resolved()
    sources = [f"{tmp_path}/a.gguf", "org/repo", "org/repo:Q4_0", f"{tmp_path}/local/folder"]
    assert [model["model"] for model in config["models"][::2]] == sources
    assert [model["chat_template"] for model in config["models"][:2]] == [f"{tmp_path}/chat.jinja", "chatml"]
    assert config["models"][0]["tokenizer"] == f"{tmp_path}/words"
    assert [task["data"] for task in config["tasks"]] == [
        f"{Path.cwd()}/mine.txt",
        "hf://datasets/a/b/c.jsonl",
    ]
    assert config["tasks"][0]["base"] == f"{tmp_path}/base.gguf"
    assert parse(json.dumps(config)).resolved() == config


def test_a_list_is_a_sweep_and_names_say_what_differs(parse):
    config = parse("""
        load: {threads: 1, kv_cache: [f16, q8_0]}
        models:
          - {model: a.gguf, precision: [fast, exact]}
          - {model: b.gguf, name: B, kv_cache: q4_0}
          - {model: c.gguf, kv_cache: null, overrides: [{a.b: 1e5}, {a: {b: 2}}]}
        tasks: [{type: perplexity, data: t}, {type: perplexity, data: t, stride: 8}, speed]
    """)
    swept = [f"a.gguf kv_cache={kv} precision={how}" for kv in ("f16", "q8_0") for how in ("fast", "exact")]
    assert [model.name for model in config.models[:5]] == [*swept, "B"]
    assert config.models[3].options == {"threads": 1, "kv_cache": "q8_0", "precision": "exact"}
    assert config.models[4].options == {"threads": 1, "kv_cache": "q4_0"}
    assert [model.options["overrides"] for model in config.models[5:]] == [{"a.b": 1e5}, {"a.b": 2}]
    assert [task.name for task in config.tasks] == ["perplexity", "perplexity stride=8", "speed"]


def test_adapters_are_swept_by_name_or_by_path(parse, tmp_path):
    options = "{adapters: {fr: fr.gguf}, default_lora: [null, 'fr:0.5', [fr, de.gguf]]}"
    models = parse(f"models: [a.gguf]\nload: {options}\ntasks: [speed]").models
    assert [m.options["default_lora"] for m in models] == [None, ("fr:0.5",), ("fr", f"{tmp_path}/de.gguf")]
    assert models[0].options["adapters"] == {"fr": f"{tmp_path}/fr.gguf"}


def test_numpy_values_count_as_plain_ones():
    def config(limit, contexts):
        given = {
            "models": [{"model": "a.gguf", "context": contexts}],
            "tasks": [{"type": "arc", "data": "d"}],
        }
        return json.dumps(Config.parse(Document.open(given, {"tasks.0.limit": limit})).resolved())

    assert config(np.int64(3), np.array([64, 128])) == config(3, [64, 128])


def test_resolved_adapters_are_not_swept_again(parse):
    config = parse("models: [{model: a.gguf, default_lora: [[], [fr.gguf, de.gguf]]}]\ntasks: [speed]")
    again = parse(json.dumps(config.resolved()))
    assert [(m.name, m.options) for m in again.models] == [(m.name, m.options) for m in config.models]


@pytest.mark.parametrize("entry", ["0", "speed"])
def test_a_task_that_is_only_a_type_takes_overrides(parse, entry):
    assert parse("models: [a.gguf]\ntasks: [speed]", f"tasks.{entry}.repeats=7").tasks[0].repeats == 7


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ("{type: speed, depths: 16}", ["depths=16", "must be a list"]),
        ("{type: arc, data: d, choices: [a, '{b}']}", ["choices='{b}'", "double braces"]),
        ("{type: arc, data: d, choices: [a, 2]}", ["choices=2", "quotes"]),
    ],
)
def test_a_fault_in_a_list_is_named(parse, refused, task, words):
    with refused("line 2", *words):
        parse(f"models: [a.gguf]\ntasks: [{task}]")


def test_overrides(parse):
    typed = ["tasks.0.chunks=3", "tasks.hellaswag.limit=null", "models.0.precision=[fast, exact]", "seed=7"]
    config = parse(CONFIG, *typed, "load.overrides.llama.rope.freq_base=5e5")
    assert (config.tasks[0].chunks, config.tasks[1].limit, config.bootstrap.seed) == (3, None, 7)
    assert config.models[1].options == {"overrides": {"llama.rope.freq_base": 5e5}, "precision": "exact"}


def test_a_dict_is_a_config_and_is_not_changed(refused):
    given = {"models": (Path("a.gguf"),), "tasks": [{"type": "perplexity", "data": Path("t")}]}
    config = Config.parse(Document.open(given, {"tasks.0.chunks": 2}))
    assert (config.tasks[0].chunks, config.tasks[0].data) == (2, str(Path.cwd() / "t"))
    assert "chunks" not in given["tasks"][0]
    with refused("tasks.0.chunk", "did you mean chunks"):
        Config.parse(Document.open(given | {"tasks": [{"type": "perplexity", "chunk": 2}]}))


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.replace("\n", "\r\n"),
        CONFIG.encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        f"---\n# é\n\n{CONFIG.rstrip()}",
        CONFIG.replace("chunks: 20", "chunks: 020"),
        CONFIG.replace("kv_cache: q8_0", "<<: [{kv_cache: q8_0, model: c.gguf}, {kv_cache: f16}]"),
    ],
    ids=range(6),
)
def test_a_config_as_people_save_it(parse, content):
    assert parse(content).resolved() == parse().resolved()


def test_text_stays_text(parse):
    task = "{type: multiple_choice, data: 2024-01-02, choices: [Yes, No, off, '1', 12:30]}"
    [task] = parse(f"models: [a.gguf]\ntasks: [{task}]").tasks
    assert task.choices == ("Yes", "No", "off", "1", "12:30") and task.data.endswith("/2024-01-02")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("models", "model", ["line 1:", "did you mean models?"]),
        ("kv_cache", "kvcache", ["line 4:", "kvcache", "did you mean kv_cache?"]),
        ("model: b", "path: b", ["line 3:", "did you mean model?"]),
        ("chunks", "Chunk", ["line 8:", "did you mean chunks?"]),
        ("limit: ", "limit:", ["line 9:", "space after the colon"]),
        ("limit", "zzz", ["line 9:", "the keys here are", "limit"]),
        ("type: perplexity", "type: perplexty", ["line 6:", "did you mean perplexity?"]),
        ("type: perplexity", "typ: perplexity", ["line 6:", "did you mean type?"]),
        ("type: perplexity", "type: [speed]", ["line 6:", "unknown task type"]),
        ("    data: text.txt\n", "", ["line 6:", "the key data is missing"]),
        ("chunks: 20", "chunks: 0", ["line 8:", "chunks=0"]),
        ("chunks: 20", "chunks: true", ["line 8:", "chunks=True"]),
        ("chunks: 20", "stride: 512", ["line 6:", "stride=512"]),
        ("chunks: 20", "data: other.txt", ["line 8:", "data is given twice", "line 7"]),
        ("data: text.txt", "data: 7", ["line 7:", "quotes"]),
        ("data: text.txt", "data: {{text}}", ["line 7:", "quotes"]),
        ("data: text.txt", "data: !include text.txt", ["line 7:", "no tags"]),
        ("q8_0", "\n      - q8_0\n      - q9", ["line 6:", "q9"]),
        ("q8_0", "[]", ["line 4:", "kv_cache"]),
        ("q8_0", "[q8_0, q8_0]", ["line 3:", "b.gguf is given twice"]),
        ("- a.gguf", "- 7", ["line 2:", "not 7"]),
        ("    chunks", "\tchunks", ["line 8:", "not valid YAML", "spaces"]),
        ("model: b", "model:\xa0b", ["line 4:", "non-breaking space"]),
        ("400}", "400", ["not valid YAML", "line 9"]),
        ("tasks:", "seed: -1\ntasks:", ["line 5:", "seed=-1"]),
        (CONFIG, "", ["models and tasks"]),
        (CONFIG, "models: [a.gguf]", ["tasks must be a list"]),
    ],
)
def test_an_error_names_the_line(parse, refused, old, new, words):
    with refused("config.yaml", *words):
        parse(CONFIG.replace(old, new))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("tasks.0.chunk=3", ["the override tasks.0.chunk", "did you mean chunks?"]),
        ("limit=3", ["the override limit", "unknown key"]),
        ("tasks.2.limit=3", ["0 to 1", "hellaswag"]),
        ("tasks.0.chunks.x=3", ["tasks.0.chunks has no keys"]),
        ("models=[a", ["the override models", "not valid YAML"]),
        ("tasks", ["KEY=VALUE"]),
    ],
)
def test_a_bad_override(parse, refused, override, words):
    with refused(*words):
        parse(CONFIG, override)


def test_limits(parse, refused, tmp_path):
    aliases = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(9))
    sweep = f"load: {{context: {[*range(1, 41)]}, threads: {[*range(1, 41)]}}}\n"
    for content, cause in [
        (f"a0: &a0 x\n{aliases}", "100,000"),
        ("models: &a [*a]", "32 deep"),
        ("models: &a {<<: *a}", "32 deep"),
        ("models: " + "[" * 600, "32 deep"),
        (CONFIG + "#" * (1 << 18), "262,144 bytes"),
        (CONFIG + sweep, "1,024 models"),
        (CONFIG.encode() + b"# \xe9\n", "not UTF-8"),
    ]:
        with refused("config.yaml", cause):
            parse(content)
    with refused("missing.yaml", "cannot read"):
        Document.open(tmp_path / "missing.yaml")


def test_the_ready_configs_parse():
    folder = Path(__file__).parents[2] / "configs"
    configs = {path.stem: Config.parse(Document.open(path)) for path in folder.glob("*.yaml")}
    for name in configs.keys() - {"llama-cpp"}:
        assert all(task.read() for task in configs[name].tasks)
    assert len(configs["quick"].models) == 2

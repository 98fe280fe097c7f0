"""The manual's examples run as written."""

import re
import shutil
from pathlib import Path

import pytest

from families.cases import CASES
from runtime.processes import run_python
from tiny import QWEN, write_tiny

ROOT = Path(__file__).parents[1]


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def run_examples(page):
    names = {}
    exec("\n".join(examples(page)), names)
    return names


@pytest.mark.parametrize(
    "page",
    ["python", "functional", "cache", "sampling", "saving", "research", "adapters", "speculation"],
)
def test_a_page_runs(page, tmp_path, monkeypatch):
    write_tiny(tmp_path / "model.gguf", type="Q8_0")
    monkeypatch.chdir(tmp_path)
    assert {"llm", "model"} & run_examples(f"docs/{page}.md").keys()


@pytest.mark.slow
def test_the_page_on_the_server_runs(tmp_path, monkeypatch):
    write_tiny(tmp_path / "model.gguf", type="Q8_0")
    monkeypatch.chdir(tmp_path)
    assert run_examples("docs/server.md")["reply"].usage.completion_tokens


def test_the_page_on_embeddings_runs(tmp_path, monkeypatch):
    for name, case in ("encoder", "bert"), ("reranker", "bert-rerank"):
        shutil.copy(CASES[case].path, tmp_path / f"{name}.gguf")
    monkeypatch.chdir(tmp_path)
    assert run_examples("docs/embeddings.md")["cosines"].shape == (2,)


@pytest.mark.parametrize(
    ("page", "result"),
    [
        ("text", "ids"),
        ("loading", "llm"),
        ("cache-types", "llm"),
        pytest.param("constraints", "city", marks=pytest.mark.slow),
        ("recurrent", "ops"),
    ],
)
def test_a_short_page_runs(page, result, tmp_path, monkeypatch):
    write_tiny(tmp_path / "model.gguf", type="Q8_0")
    write_tiny(tmp_path / "model-F16.gguf", type="F16")
    monkeypatch.chdir(tmp_path)
    assert run_examples(f"docs/{page}.md")[result]


@pytest.mark.slow
def test_the_page_on_tools_runs(tmp_path, monkeypatch):
    write_tiny(tmp_path / "model.gguf", type="Q8_0", metadata={"tokenizer.chat_template": QWEN})
    monkeypatch.chdir(tmp_path)
    assert run_examples("docs/tools.md")["reply"].settings.tools


def test_the_page_on_experts_runs(tmp_path, monkeypatch):
    shutil.copy(CASES["qwen3moe"].path, tmp_path / "Qwen3-30B-A3B-Q4_K_M.gguf")
    monkeypatch.chdir(tmp_path)
    assert run_examples("docs/experts.md")["llm"]


@pytest.mark.slow
def test_the_page_on_evals_runs(tmp_path, monkeypatch):
    for name in "smol-Q8_0.gguf", "smol-Q4_K_M.gguf":
        write_tiny(tmp_path / name, type="Q8_0")
    (tmp_path / "config.yaml").write_text(examples("docs/evals.md", "yaml")[0], encoding="utf-8")
    (tmp_path / "wiki.test.raw").write_text("The cat sat on the mat. " * 200)
    (tmp_path / "hellaswag_val_full.txt").write_text("The cat\n0\nsat.\nran.\nflew.\nsang.\n" * 400)
    monkeypatch.chdir(tmp_path)
    assert run_examples("docs/evals.md")["results"].comparisons


@pytest.mark.slow
def test_the_page_on_devices_runs(tmp_path, monkeypatch):
    write_tiny(tmp_path / "model.gguf", type="Q8_0", width=128)
    monkeypatch.chdir(tmp_path)
    run_python("\n".join(examples("docs/devices.md")), JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=8)


@pytest.mark.hub
def test_the_readme_runs(capsys):
    run_examples("README.md")["llm"].close()
    assert capsys.readouterr().out.startswith(" Stockholm")


def test_the_benchmarks_that_are_named_exist():
    text = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    named = set(re.findall(r"benchmarks/\w+\.py", text))
    assert named and not [name for name in named if not (ROOT / name).exists()]

"""The manual's examples run as written."""

import re
import shutil
from pathlib import Path

import pytest

from families.cases import CASES
from tiny import write_tiny

ROOT = Path(__file__).parents[1]


def run_examples(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec("\n".join(examples), names)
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


@pytest.mark.hub
def test_the_readme_runs(capsys):
    run_examples("README.md")["llm"].close()
    assert capsys.readouterr().out.startswith(" Stockholm")

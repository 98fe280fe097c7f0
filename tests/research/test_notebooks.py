"""Each notebook runs from top to bottom in a real kernel. Its own assertions check its claims."""

import json
import os
import sys
from pathlib import Path

import pytest

NOTEBOOKS = sorted(Path(__file__).parents[2].glob("notebooks/*.ipynb"))


def test_they_are_stored_without_outputs():
    cells = [cell for path in NOTEBOOKS for cell in json.loads(path.read_text("utf-8"))["cells"]]
    assert cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.hub
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs(path, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    # A kernel of this Python, whatever kernels the user has installed.
    kernel = {"argv": [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]}
    (tmp_path / "kernels/this").mkdir(parents=True)
    (tmp_path / "kernels/this/kernel.json").write_text(json.dumps(kernel))
    monkeypatch.setenv("JUPYTER_PATH", os.fspath(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)

    notebook = nbformat.read(path, as_version=4)
    resources = {"metadata": {"path": path.parent}}
    nbclient.NotebookClient(notebook, kernel_name="this", timeout=600, resources=resources).execute()
    nbformat.write(notebook, tmp_path / path.name)  # to look at, with --basetemp
    for cell in notebook.cells:
        if "plt.subplots" in cell.source:
            assert any("image/png" in output.get("data", {}) for output in cell.outputs), cell.source

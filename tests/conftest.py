import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from lamina.errors import LaminaError
from tiny import write_tiny


def pytest_configure(config):
    # The GPU interpreter hangs if XLA has fewer threads than a kernel has warpgroups.
    os.environ.setdefault("PJRT_NPROC", "8")
    # Not a fixture, since a module may compile kernels while it is being collected.
    if "LAMINA_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="lamina-cache-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["LAMINA_CACHE_DIR"] = folder.name


@pytest.fixture(scope="session")
def shared_data() -> Path:
    """Vocabularies, templates and texts that are too large for the repo."""
    if not (folder := os.environ.get("LAMINA_TEST_DATA")):
        pytest.skip("LAMINA_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def smol_folder() -> Path:
    """SmolLM2-135M-Instruct as safetensors, for tests marked `hub`."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "merges.txt", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A model's path, and its float32 tensors."""
    tensors = {}
    return write_tiny(tmp_path_factory.mktemp("tiny") / "tiny.gguf", edit=tensors.update), tensors


@pytest.fixture
def refused():
    """A context that must raise a one-line LaminaError with all the given words."""

    @contextmanager
    def context(*words):
        with pytest.raises(LaminaError) as caught:
            yield
        message = str(caught.value)
        assert message.isprintable()
        for word in words:
            assert str(word) in message

    return context

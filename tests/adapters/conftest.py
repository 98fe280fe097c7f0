import pytest

import lamina
from tiny import write_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A model's path, and its float32 tensors."""
    tensors = {}
    return write_tiny(tmp_path_factory.mktemp("adapters") / "tiny.gguf", edit=tensors.update), tensors


@pytest.fixture(scope="session")
def shared_llm(tiny):
    with lamina.load(tiny[0], precision="exact") as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    yield shared_llm
    shared_llm.adapters.clear()

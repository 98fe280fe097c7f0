import pytest

import lamina


@pytest.fixture(scope="session")
def shared_llm(tiny):
    with lamina.load(tiny[0], precision="exact") as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    yield shared_llm
    shared_llm.adapters.clear()

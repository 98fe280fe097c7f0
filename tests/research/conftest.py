import pytest

import lamina


@pytest.fixture(scope="session")
def llm(tiny):
    with lamina.load(tiny[0], precision="exact") as llm:
        yield llm

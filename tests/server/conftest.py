import pytest

import lamina
from runtime.engines import assert_drains
from server.servers import CONTEXT, served, write_model


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("served") / "tiny.gguf")


@pytest.fixture(scope="module")
def llm(model_path):
    with lamina.load(model_path, context=CONTEXT) as llm:
        yield llm
        assert_drains(llm)


@pytest.fixture(scope="module")
def server(llm):
    with served(llm) as server:
        yield server

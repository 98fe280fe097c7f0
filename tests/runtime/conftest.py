import signal

import pytest

import lamina
from tiny import write_tiny


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("runtime") / "tiny.gguf", type="Q8_0")


@pytest.fixture(scope="session")
def llm(path):
    with lamina.load(path) as llm:
        yield llm


@pytest.fixture
def interruptible():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield
    signal.signal(signal.SIGINT, previous)

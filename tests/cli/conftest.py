import io
import sys

import pytest

import lamina
from lamina.cli import main
from tiny import write_tiny


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("cli") / "tiny.gguf", type="Q8_0")


@pytest.fixture(scope="session")
def llm(path):
    with lamina.load(path) as llm:
        yield llm


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command in this process, and returns what it printed."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        main([str(argument) for argument in arguments])
        return capsys.readouterr()

    return run


@pytest.fixture
def failure(command):
    """Runs a command that must fail, and returns its one line."""

    def run(*arguments, stdin=b""):
        with pytest.raises(SystemExit) as caught:
            command(*arguments, stdin=stdin)
        line = caught.value.code  # Python prints a string, and exits with 1
        assert line.startswith("lamina: ") and line.isprintable(), line
        return line

    return run

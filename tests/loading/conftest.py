import json
from contextlib import contextmanager

import pytest

from lamina.errors import LaminaError
from recorded.variants import write_folder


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


@pytest.fixture
def make_folder(tmp_path):
    """Writes a tiny safetensors model, with changes to its config and more JSON files."""

    def make(variant="plain", files=None, **config):
        folder = write_folder(variant, tmp_path / "model")
        config = json.loads((folder / "config.json").read_text()) | config
        for name, values in {"config.json": config, **(files or {})}.items():
            (folder / name).write_text(json.dumps(values))
        return folder

    return make

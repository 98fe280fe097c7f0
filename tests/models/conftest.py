import itertools

import pytest

from lamina.functional import load_model
from tiny import write_tiny


@pytest.fixture(scope="session")
def make_tiny(tmp_path_factory):
    """Writes a tiny model. Returns its path and its float32 tensors."""
    folder, numbers = tmp_path_factory.mktemp("models"), itertools.count()

    def make(edit=lambda tensors: None, **arguments):
        kept = {}

        def keep(tensors):
            edit(tensors)
            kept.update(tensors)

        return write_tiny(folder / f"tiny{next(numbers)}.gguf", edit=keep, **arguments), kept

    return make


@pytest.fixture(scope="session")
def tiny(make_tiny):
    return make_tiny()


@pytest.fixture(scope="session")
def model(tiny):
    return load_model(tiny[0], precision="exact")

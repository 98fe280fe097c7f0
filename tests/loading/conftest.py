import json

import pytest

from recorded.variants import write_folder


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

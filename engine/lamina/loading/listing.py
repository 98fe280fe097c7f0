"""Which of the files in a folder or a repo make up the model."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from lamina.loading.settings import file_error
from lamina.loading.split import PART_SUFFIX

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"


def has_safetensors(files: Collection[str]) -> bool:
    return WEIGHTS in files or WEIGHTS_INDEX in files


def has_own_tokenizer(files: Collection[str]) -> bool:
    """Whether the tokenizer is in files of its own, and not in a GGUF file that is the model."""
    is_gguf = not has_safetensors(files) and any(file.lower().endswith(".gguf") for file in files)
    return not is_gguf and ("tokenizer.json" in files or "tokenizer.model" in files)


def choose_gguf(source: str, files: Collection[str], tag: str | None = None) -> list[str]:
    """The parts of the one GGUF model that has `tag`, or of the only one."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        name = PurePosixPath(file).name.lower()
        # An mmproj file is a model's image encoder; macOS leaves a hidden twin beside each file.
        if name.endswith(".gguf") and "mmproj" not in name and not name.startswith("."):
            models.setdefault(PART_SUFFIX.sub("", file), []).append(file)
    if not models:
        raise file_error(source, "holds no GGUF model" + ("" if tag else f" and no {WEIGHTS}"))

    matches = list(models) if tag is None else _tagged(models, tag)
    if not matches:
        raise file_error(source, f"no GGUF model has the tag {tag}; there are: {', '.join(models)}")
    if len(matches) > 1:
        raise file_error(source, f"holds several GGUF models, so name one: {', '.join(matches)}")
    return models[matches[0]]


def _tagged(models: Collection[str], tag: str) -> list[str]:
    if named := [model for model in models if model.lower() == tag.lower()]:
        return named
    # An underscore may come before a type (model_Q4_K_M), but never ends one (Q4_K).
    word = re.compile(rf"(^|[-./]|_(?=[a-z]+\d)){re.escape(tag)}($|[-./])", re.IGNORECASE)
    return [model for model in models if word.search(model)]

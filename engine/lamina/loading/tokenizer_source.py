"""A tokenizer's keys from any source, with none of the weights."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lamina.home import expanded
from lamina.loading.checkpoint import Checkpoint
from lamina.loading.listing import CONFIG, has_own_tokenizer
from lamina.loading.overrides import apply_overrides
from lamina.loading.settings import Settings, file_error
from lamina.loading.source import names_repo, open_checkpoint
lazy from lamina.loading.hub import download_tokenizer
lazy from lamina.loading.transformers.files import read_json
lazy from lamina.loading.transformers.tokenizer import translate_tokenizer

_SUFFIXES = (".json", ".model")
_TOKENS = "tokenizer.ggml.tokens"


def open_tokenizer(source: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Checkpoint:
    """Opens what `open_checkpoint` does, and a tokenizer's own file or folder, of any architecture."""
    if not isinstance(source, str | os.PathLike) or source == "":
        return open_checkpoint(source)  # which refuses it
    try:
        path = expanded(source)
        if isinstance(source, str) and path.suffix not in _SUFFIXES and names_repo(source):
            found = download_tokenizer(source)
            metadata = _metadata_at(found) if isinstance(found, Path) else found
            checkpoint = Checkpoint(source, metadata, {}, [])
        else:
            checkpoint = Checkpoint(str(path), _metadata_at(path), {}, [])
    except OSError as error:
        raise file_error(source, f"cannot read it: {error.strerror or error}") from error
    apply_overrides(checkpoint, overrides or {})
    return checkpoint


def replace_tokenizer(metadata: Mapping[str, Any], name: str, tokenizer: str) -> dict[str, Any]:
    """A model's metadata with the tokenizer at this path in place of its own."""
    model = Settings(name, dict(metadata))
    size_key = f"{metadata.get('general.architecture')}.vocab_size"
    size = len(model.setting(_TOKENS, list, [])) or model.setting(size_key, int, None)
    try:
        keys = translate_tokenizer(expanded(tokenizer), Settings(name, {"vocab_size": size}))
    except OSError as error:
        raise file_error(tokenizer, f"cannot read it: {error.strerror or error}") from error
    if not keys:
        raise file_error(tokenizer, "holds no tokenizer.json or tokenizer.model")
    # A bare tokenizer.json does not say which token is EOS, nor has it a template. Those stay the model's.
    kept = {
        key: value
        for key, value in metadata.items()
        if not key.startswith(("tokenizer.ggml.", "tokenizer.lamina.")) or key.endswith("_token_id")
    }
    return kept | keys


def _metadata_at(path: Path) -> dict[str, Any]:
    is_folder = path.is_dir()
    if not (
        has_own_tokenizer([file.name for file in path.iterdir()]) if is_folder else path.suffix in _SUFFIXES
    ):
        return open_checkpoint(path).metadata
    config = read_json((path if is_folder else path.parent) / CONFIG, optional=True)
    config.metadata = config.setting("text_config", dict, {}) | config.metadata
    return {"general.architecture": config.metadata.get("model_type")} | translate_tokenizer(path, config)

"""The folder's tokenizer, special tokens and chat template, as GGUF keys."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gguf import Keys

from lamina.loading.settings import Settings, file_error
from lamina.loading.transformers.files import read_json, read_text
from lamina.loading.transformers.pre_tokenizers import steps
from lamina.loading.transformers.vocabulary import (
    Vocabulary,
    is_byte_level,
    read_byte_level,
    read_converted_sentencepiece,
    read_sentencepiece,
)

# Every file that this module may read.
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
)

_Keys = Keys.Tokenizer
_ROLES = {"bos": _Keys.BOS_ID, "eos": _Keys.EOS_ID, "unk": _Keys.UNK_ID, "pad": _Keys.PAD_ID}


def translate_tokenizer(folder: Path, config: Settings) -> dict[str, Any]:
    if not (folder / "tokenizer.json").exists() and not (folder / "tokenizer.model").exists():
        return {}
    try:
        return _translate(folder, config)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise file_error(folder, f"the tokenizer's files are malformed: {error!r:.200}") from error


def _translate(folder: Path, config: Settings) -> dict[str, Any]:
    tokenizer = read_json(folder / "tokenizer.json", optional=True)
    options = read_json(folder / "tokenizer_config.json", optional=True)
    vocabulary = Vocabulary(config)
    if is_byte_level(tokenizer):
        keys = read_byte_level(tokenizer, vocabulary)
    elif (folder / "tokenizer.model").exists():
        keys = read_sentencepiece(folder / "tokenizer.model", vocabulary)
    else:
        keys = read_converted_sentencepiece(tokenizer, vocabulary)
    for index, token, special in _added_tokens(folder, tokenizer, options):
        vocabulary.put_added(index, token, special)
    if keys[_Keys.MODEL] == "llama":
        keys[_Keys.ADD_PREFIX] = options.setting("add_prefix_space", bool, keys[_Keys.ADD_PREFIX])
        if not options.setting("legacy", bool, True):  # GGUF has no key for this
            keys["tokenizer.lamina.space_after_control"] = False

    keys |= _special_ids(vocabulary.tokens, options, config)
    generation = read_json(folder / "generation_config.json", optional=True)
    return {
        **keys,
        _Keys.LIST: vocabulary.tokens,
        _Keys.TOKEN_TYPE: vocabulary.types,
        **_end_ids(keys.get(_Keys.EOS_ID), generation, config),
        **_framing(tokenizer, options),
        **_chat_templates(folder, options),
    }


def _added_tokens(folder: Path, tokenizer: Settings, options: Settings) -> Iterator[tuple[int, str, bool]]:
    """Id, text and whether it is special, from the oldest place for them to the one that prevails."""
    for token, index in read_json(folder / "added_tokens.json", optional=True).metadata.items():
        yield index, token, False
    for entry in tokenizer.setting("added_tokens", list, []):
        yield entry["id"], entry["content"], entry.get("special", False)
    for index, entry in options.setting("added_tokens_decoder", dict, {}).items():
        yield int(index), entry["content"], entry.get("special", False)


def _ids(settings: Settings, role: str) -> list[int]:
    value = settings.metadata.get(f"{role}_token_id")
    return [] if value is None else value if isinstance(value, list) else [value]


def _special_ids(tokens: list[str], options: Settings, config: Settings) -> dict[str, int]:
    found = {}
    for role, key in _ROLES.items():
        named = options.metadata.get(f"{role}_token")
        text = named["content"] if isinstance(named, dict) else named
        if text in tokens:
            found[key] = tokens.index(text)
        elif ids := [index for index in _ids(config, role) if 0 <= index < len(tokens)]:  # -1 means none
            found[key] = ids[0]
    return found


def _end_ids(eos: int | None, generation: Settings, config: Settings) -> dict[str, int]:
    """GGUF has room for one EOS, so the other ids that end generation take the places of EOT and EOM."""
    source = generation if _ids(generation, "eos") else config
    others = [index for index in dict.fromkeys(_ids(source, "eos")) if index != eos]
    if len(others) > 2:
        raise source.error("more than three ids in eos_token_id are not supported")
    return dict(zip((_Keys.EOT_ID, _Keys.EOM_ID), others, strict=False))


def _framing(tokenizer: Settings, options: Settings) -> dict[str, bool]:
    """Whether BOS and EOS are put around a text."""
    bos, eos = not tokenizer.metadata, False  # a bare SentencePiece model adds BOS
    for step in steps(tokenizer, "post_processor"):
        if step["type"] == "TemplateProcessing":
            bos, eos = "SpecialToken" in step["single"][0], "SpecialToken" in step["single"][-1]
    return {
        _Keys.ADD_BOS: options.setting("add_bos_token", bool, bos),
        _Keys.ADD_EOS: options.setting("add_eos_token", bool, eos),
    }


def _chat_templates(folder: Path, options: Settings) -> dict[str, Any]:
    if (path := folder / "chat_template.jinja").exists():
        return {_Keys.CHAT_TEMPLATE: read_text(path)}
    if not isinstance(entries := options.metadata.get("chat_template"), list):
        return {} if entries is None else {_Keys.CHAT_TEMPLATE: options.setting("chat_template", str)}
    templates = {entry["name"]: entry["template"] for entry in entries}
    keys = {_Keys.CHAT_TEMPLATE: templates.pop("default")} if "default" in templates else {}
    keys |= {_Keys.CHAT_TEMPLATE_N.format(name=name): text for name, text in templates.items()}
    return keys | ({_Keys.CHAT_TEMPLATES: list(templates)} if templates else {})

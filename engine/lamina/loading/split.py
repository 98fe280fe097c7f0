"""A GGUF model in one file or in numbered parts."""

import re
from pathlib import Path

import gguf

from lamina.loading.checkpoint import Checkpoint
from lamina.loading.gguf_file import read_gguf

PART_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_Keys = gguf.Keys.Split


def open_gguf(path: Path) -> Checkpoint:
    """The whole model, given any of its parts."""
    given = read_gguf(path)
    count = given.setting(_Keys.LLM_KV_SPLIT_COUNT, int, 1)
    suffix = PART_SUFFIX.search(path.name)
    if suffix is None and count > 1:
        raise given.error(f"one of {count} parts, whose names must end like -00001-of-{count:05}.gguf")
    if suffix is None or count <= 1:
        return given
    if int(suffix[2]) != count or not 1 <= int(suffix[1]) <= count:
        raise given.error(f"mismatched split part: its name disagrees with its count of {count} parts")

    tensor_count = given.setting(_Keys.LLM_KV_SPLIT_TENSORS_COUNT, int)
    model = Checkpoint(given.name, {}, {}, [])
    for index in range(count):
        part_path = path.with_name(PART_SUFFIX.sub(f"-{index + 1:05}-of-{count:05}", path.name))
        if not part_path.exists():
            raise given.error(f"part {index + 1} of {count} is missing: {part_path.name}")
        part = given if part_path == path else read_gguf(part_path)
        for key, expected in (
            (_Keys.LLM_KV_SPLIT_NO, index),
            (_Keys.LLM_KV_SPLIT_COUNT, count),
            (_Keys.LLM_KV_SPLIT_TENSORS_COUNT, tensor_count),
        ):
            if (found := part.setting(key, int, None)) != expected:
                raise part.error(f"mismatched split part: {key} is {found}, not {expected}")
        if duplicates := model.tensors.keys() & part.tensors.keys():
            raise part.error(f"duplicate tensor {min(duplicates)}: an earlier part has it too")
        if index == 0:
            model.metadata, model.number_types = part.metadata, part.number_types
        model.tensors |= part.tensors
        model.files.append(part_path)
    if len(model.tensors) != tensor_count:
        raise given.error(f"mismatched split parts: they hold {len(model.tensors)} of {tensor_count} tensors")
    return model

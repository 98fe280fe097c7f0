"""llama.cpp's files for LoRA adapters and control vectors."""

import re
import uuid
from collections.abc import Mapping
from pathlib import Path

import gguf
import numpy as np
from gguf import Keys

from lamina.loading.adapters.base import EMBEDDING, Factors, float32
from lamina.loading.gguf_file import read_gguf
from lamina.loading.settings import file_error

MAX_LAYER = 4095


def read_lora(path: Path) -> tuple[str, dict[str, Factors]]:
    """The architecture, and each matrix's factors."""
    file = read_gguf(path)
    kind = file.setting(Keys.General.TYPE, str, ""), file.setting(Keys.Adapter.TYPE, str, "")
    if kind != ("adapter", "lora"):
        raise file.error(f"not a LoRA adapter: its general.type is {kind[0]!r} and adapter.type {kind[1]!r}")
    if Keys.Adapter.ALORA_INVOCATION_TOKENS in file.metadata:
        raise file.error("activated LoRA (aLoRA) is not implemented")
    alpha, factors = file.setting(Keys.Adapter.LORA_ALPHA, float, 0.0), {}
    for stored in file.tensors:
        name, _, suffix = stored.rpartition(".")
        if suffix not in ("lora_a", "lora_b"):
            raise file.error(f"the tensor {stored} is no LoRA factor, and whole tensors are not implemented")
        if name not in factors:
            if missing := {f"{name}.lora_a", f"{name}.lora_b"} - file.tensors.keys():
                raise file.error(f"the tensor {missing.pop()} is missing")
            a, b = (np.atleast_2d(float32(file.tensors[f"{name}.lora_{part}"])) for part in "ab")
            a, b = (b.T, a) if name == EMBEDDING else (a, b)  # there the first factor is the one looked up
            factors[name] = Factors(a, b, alpha / len(a) if alpha else 1.0)
    return file.setting(Keys.General.ARCHITECTURE, str), factors


def write_lora(path: Path, architecture: str, factors: Mapping[str, Factors]) -> None:
    """A file has one alpha. If no one alpha gives every scale exactly, the scales go into the `b` factors."""
    alphas = {float(np.float32(scale * len(a))) for a, _, scale in factors.values()}
    alpha = alphas.pop() if len(alphas) == 1 else 0.0
    tensors = {}
    for name, (a, b, scale) in factors.items():
        b = b if alpha else b * np.float32(scale)
        tensors[f"{name}.lora_a"], tensors[f"{name}.lora_b"] = (b, a.T) if name == EMBEDDING else (a, b)
    writer = gguf.GGUFWriter(None, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(Keys.Adapter.TYPE, "lora")
    writer.add_float32(Keys.Adapter.LORA_ALPHA, alpha)
    _write(path, writer, tensors)


def read_control(path: Path) -> np.ndarray:
    """float32[layers, width], up to the last layer that the file names."""
    file, rows = read_gguf(path), dict[int, np.ndarray]()
    for name, tensor in file.tensors.items():
        found = re.fullmatch(r"direction\.([0-9]{1,9})", name)
        if not found or int(found[1]) > MAX_LAYER or len(tensor.shape) != 1:
            raise file.error(f"not a control vector: {name} is no vector direction.N, with N to {MAX_LAYER}")
        rows[int(found[1])] = float32(tensor)
    if len(widths := {len(row) for row in rows.values()}) != 1:
        raise file.error(f"a control vector needs directions of one width, not of {sorted(widths)}")
    directions = np.zeros((max(rows) + 1, widths.pop()), np.float32)
    directions[list(rows)] = list(rows.values())
    return directions


def write_control(path: Path, directions: np.ndarray, model_hint: str) -> None:
    if directions[0].any() or len(directions) < 2:
        raise file_error(path, "llama.cpp's files start at layer 1; save control.only(1), which drops row 0")
    writer = gguf.GGUFWriter(None, "controlvector")
    writer.add_string("controlvector.model_hint", model_hint)
    writer.add_int32("controlvector.layer_count", len(directions) - 1)
    _write(path, writer, {f"direction.{layer}": row for layer, row in enumerate(directions) if layer})


def _write(path: Path, writer: gguf.GGUFWriter, tensors: Mapping[str, np.ndarray]) -> None:
    """An earlier file stays whole until the new one is."""
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values, np.float32))
    try:
        try:
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        partial.replace(path)
    except OSError as error:
        raise file_error(path, f"cannot write it: {error.strerror or error}") from error
    finally:
        if partial.exists():
            partial.unlink()

"""llama.cpp's files for LoRA adapters and control vectors."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import gguf
import numpy as np
from gguf import Keys

from lamina.loading.adapters.base import EMBEDDING, Factors, float32
from lamina.loading.gguf_file import read_gguf
from lamina.loading.settings import file_error
from lamina.loading.writing import write_gguf

CONTROL, MAX_LAYER = "controlvector", 4095
Target = str | os.PathLike[str]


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


def write_lora(path: Target, architecture: str, factors: Mapping[str, Factors], overwrite: bool) -> None:
    """A file has one alpha. If no one alpha gives every scale exactly, the scales go into the `b` factors."""
    alphas = {float(np.float32(scale * len(a))) for a, _, scale in factors.values()}
    alpha = alphas.pop() if len(alphas) == 1 else 0.0
    tensors = {}
    for name, (a, b, scale) in factors.items():
        b = b if alpha else b * np.float32(scale)
        tensors[f"{name}.lora_a"], tensors[f"{name}.lora_b"] = (b, a.T) if name == EMBEDDING else (a, b)
    metadata = {
        Keys.General.ARCHITECTURE: architecture,
        Keys.General.TYPE: gguf.GGUFType.ADAPTER,
        Keys.Adapter.TYPE: "lora",
        Keys.Adapter.LORA_ALPHA: np.float32(alpha),
    }
    write_gguf(path, metadata, tensors, overwrite=overwrite)


def holds_control(path: Path) -> bool:
    return read_gguf(path).setting(Keys.General.ARCHITECTURE, str, "") == CONTROL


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


def write_control(path: Target, directions: np.ndarray, model_hint: str, overwrite: bool) -> None:
    if directions[0].any() or len(directions) < 2:
        raise file_error(path, "llama.cpp's files start at layer 1; save control.only(1), which drops row 0")
    metadata = {
        Keys.General.ARCHITECTURE: CONTROL,
        f"{CONTROL}.model_hint": model_hint,
        f"{CONTROL}.layer_count": np.int32(len(directions) - 1),
    }
    tensors = {f"direction.{layer}": row for layer, row in enumerate(directions) if layer}
    write_gguf(path, metadata, tensors, overwrite=overwrite)

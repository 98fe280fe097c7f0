"""`config.json` as GGUF keys."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import Keys

from lamina.loading.settings import Settings
from lamina.loading.transformers.families import FAMILIES
from lamina.loading.transformers.files import read_json
from lamina.loading.transformers.rope import translate_rope

MAX_LAYERS = 1 << 10
MAX_HEAD_SIZE = 1 << 16
SAMPLING_KEYS = {
    "temperature": Keys.General.SAMPLING_TEMP,
    "top_k": Keys.General.SAMPLING_TOP_K,
    "top_p": Keys.General.SAMPLING_TOP_P,
    "min_p": Keys.General.SAMPLING_MIN_P,
    "repetition_penalty": Keys.General.SAMPLING_PENALTY_REPEAT,
}


class Config(Settings):
    """Holds the config's own keys, and their translation in `gguf_keys`."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), read_json(path).metadata)
        model_type = self.setting("model_type", str)
        if model_type not in FAMILIES:
            raise self.error(f"unknown model_type {model_type!r}; known: {', '.join(FAMILIES)}")
        self.family = FAMILIES[model_type]
        self.metadata = {**self.family.defaults, **self.metadata}
        self._refuse_unsupported()

        self.layers = self._count("num_hidden_layers", limit=MAX_LAYERS)
        self.heads = self._count("num_attention_heads")
        self.kv_heads = self._count("num_key_value_heads", self.heads)
        self.head_size = self._count("head_dim", self._count("hidden_size") // self.heads, MAX_HEAD_SIZE)
        if self.head_size % 2:
            raise self.error(f"RoPE needs an even head size, not {self.head_size}")
        rope_keys, self.rope_factors = translate_rope(self, self.head_size)
        architecture = gguf.MODEL_ARCH_NAMES[self.family.architecture]
        self.gguf_keys: dict[str, Any] = {Keys.General.ARCHITECTURE: architecture} | {
            # Rounded as a GGUF file stores it, so that both forms of a model give the same bits.
            key.format(arch=architecture): float(np.float32(value)) if isinstance(value, float) else value
            for key, value in (self._shape_keys() | rope_keys | _sampling_keys(path.parent)).items()
            if value is not None
        }

    def _refuse_unsupported(self) -> None:
        if self.metadata.get("quantization_config"):
            raise self.error("quantization_config is not supported; use the float weights or a GGUF file")
        for key, values in self.family.supported.items():
            if (value := self.metadata.get(key)) is not None and value not in values:
                raise self.error(f"{key} = {value!r:.60} is not supported")

    def _count(self, key: str, default: int | None = None, limit: int = (1 << 31) - 1) -> int:
        count = self.setting(key, int) if default is None else self.setting(key, int, default)
        if not 0 < count <= limit:
            raise self.error(f"{key} must be from 1 to {limit:,}, not {count}")
        return count

    def _shape_keys(self) -> dict[str, Any]:
        return {
            Keys.LLM.BLOCK_COUNT: self.layers,
            Keys.LLM.CONTEXT_LENGTH: self._count("max_position_embeddings"),
            Keys.LLM.EMBEDDING_LENGTH: self._count("hidden_size"),
            Keys.LLM.FEED_FORWARD_LENGTH: self._count("intermediate_size"),
            Keys.LLM.VOCAB_SIZE: self._count("vocab_size"),
            Keys.Attention.HEAD_COUNT: self.heads,
            Keys.Attention.HEAD_COUNT_KV: self.kv_heads,
            Keys.Attention.KEY_LENGTH: self.head_size,
            Keys.Attention.VALUE_LENGTH: self.head_size,
            Keys.Attention.LAYERNORM_RMS_EPS: self.setting("rms_norm_eps", float),
        } | {key: self.setting(name, kind, None) for key, (name, kind) in self.family.extra_keys.items()}


def _sampling_keys(folder: Path) -> dict[str, Any]:
    """The model's suggested settings. They are only advice, so one that is not a usable number is dropped."""
    suggested = read_json(folder / "generation_config.json", optional=True).metadata
    return {
        key: value
        for name, key in SAMPLING_KEYS.items()
        if isinstance(value := suggested.get(name), int | float) and abs(value) < 2**31
    }

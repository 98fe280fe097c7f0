"""What differs between the model types of `config.json`. A new family is one entry of `FAMILIES`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gguf import MODEL_ARCH, Keys


@dataclass(frozen=True)
class Family:
    architecture: MODEL_ARCH  # the gguf package knows its tensors' names
    # What transformers assumes for a key that the config leaves out.
    defaults: Mapping[str, Any]
    # Keys of the config whose other values the architecture cannot express.
    supported: Mapping[str, tuple[Any, ...]]
    # GGUF keys beyond those of every decoder, each with the config's key and its kind.
    extra_keys: Mapping[str, tuple[str, type]] = field(default_factory=dict)
    # Config flags, each with the tensors that have a bias when it is set.
    bias_flags: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # RoPE rotates adjacent values, where transformers pairs the two halves of a head.
    adjacent_rope: bool = False


_LLAMA = Family(
    MODEL_ARCH.LLAMA,
    defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-6},
    supported={"hidden_act": ("silu", "swish"), "rope_interleaved": (False,)},
    bias_flags={
        "attention_bias": ("attn_q", "attn_k", "attn_v", "attn_output"),
        "mlp_bias": ("ffn_gate", "ffn_up", "ffn_down"),
    },
    adjacent_rope=True,
)

FAMILIES = {
    "llama": _LLAMA,
    "mistral": replace(
        _LLAMA,
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-6,
            "sliding_window": 4096,
        },
        extra_keys={Keys.Attention.SLIDING_WINDOW: ("sliding_window", int)},
        supported={**_LLAMA.supported, "attention_bias": (False,), "mlp_bias": (False,), "layer_types": ()},
    ),
}

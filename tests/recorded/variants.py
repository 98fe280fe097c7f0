"""Tiny seeded models in transformers' layout, and the logits that transformers gave for them."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

RECORDING = Path(__file__).with_name("logits.npz")
TOKEN_COUNT = 512
POSITIONS = np.array([*range(32), 47, 63, 64, 100, 127, 128, 200, 255, 256, 384, 500, 511])

# Heads times head size is not the width, and the query heads for each KV head are not the KV head count:
# either coincidence would hide a mistake.
_BASE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "hidden_act": "silu",
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}

VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "linear": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "yarn": {"rope_scaling": _YARN},
    "yarn_mscale": {
        "rope_scaling": _YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "beta_fast": 8.0, "beta_slow": 2.0}
    },
    "llama3": {
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        }
    },
    "sliding_window": {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "sliding_window": 24,
    },
}


def token_ids():
    # RandomState's stream is frozen, which a recording needs; default_rng's may change with NumPy.
    return np.random.RandomState(1).randint(_BASE["vocab_size"], size=TOKEN_COUNT)


def weights(name):
    config = _BASE | VARIANTS[name]
    width, hidden, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    random = np.random.RandomState(0)
    tensors = {}

    def linear(module, rows, columns, gain=1.0, bias=None):
        tensors[f"{module}.weight"] = random.normal(0, gain / columns**0.5, (rows, columns))
        if config.get(bias):
            tensors[f"{module}.bias"] = random.normal(0, 0.5, rows)

    def norm(module):
        tensors[f"{module}.weight"] = random.uniform(0.5, 1.5, width)

    linear("model.embed_tokens", vocabulary, width, gain=2)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm")
        linear(f"{layer}.self_attn.q_proj", queries, width, gain=1.5, bias="attention_bias")
        linear(f"{layer}.self_attn.k_proj", keys, width, gain=1.5, bias="attention_bias")
        linear(f"{layer}.self_attn.v_proj", keys, width, bias="attention_bias")
        linear(f"{layer}.self_attn.o_proj", width, queries, bias="attention_bias")
        norm(f"{layer}.post_attention_layernorm")
        linear(f"{layer}.mlp.gate_proj", hidden, width, bias="mlp_bias")
        linear(f"{layer}.mlp.up_proj", hidden, width, bias="mlp_bias")
        linear(f"{layer}.mlp.down_proj", width, hidden, bias="mlp_bias")
    norm("model.norm")
    if not config["tie_word_embeddings"]:
        linear("lm_head", vocabulary, width, gain=2)
    return {key: values.astype(np.float32) for key, values in tensors.items()}


def write_folder(name, path) -> Path:
    """Write the variant's config and weights. It has no tokenizer."""
    folder = Path(path)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_BASE | VARIANTS[name], indent=2))
    save_file(weights(name), folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def expected(name):
    """The token ids, the positions that were kept, and float32[positions, vocabulary] logits."""
    with np.load(RECORDING) as recording:
        return token_ids().tolist(), POSITIONS, recording[name]

"""Seeded models with the layers of real ones: one for each group of families, and Llamas.

Most have fewer layers than their original, and a vocabulary smaller by as much, so that the parts keep their
shares of the time. Keys and tensors are those that llama.cpp's converter writes.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType

from lamina.loading import Checkpoint, Tensor

Shapes = dict[str, tuple[int, ...]]
POOL_BLOCKS = 1 << 14
_FLOATS = ("norm.weight", "gate_inp.weight", "conv1d.weight", ".bias", "ssm_a")
_FINER = ("attn_v.weight", "attn_qkv_gate.weight", "ffn_down")  # in half of the layers
_NARROW_BLOCKS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}  # for rows that are no multiple of 256


class Layout(NamedTuple):
    architecture: str
    vocabulary: int
    keys: dict[str, Any]
    layers: list[Shapes]


def _mlp(width: int, hidden: int, suffix: str = "", *stack: int) -> Shapes:
    shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    return {f"ffn_{name}{suffix}.weight": (*stack, *shape) for name, shape in shapes.items()}


def _experts(width: int, hidden: int, count: int) -> Shapes:
    return _mlp(width, hidden, "_exps", count) | {"ffn_gate_inp.weight": (count, width)}


def _norms(size: int, *names: str) -> Shapes:
    return {f"{name}_norm.weight": (size,) for name in names}


def _attention(width: int, heads: int, kv_heads: int, size: int, gated: bool = False) -> Shapes:
    return _norms(size, "attn_q", "attn_k") | {
        "attn_q.weight": ((1 + gated) * heads * size, width), "attn_k.weight": (kv_heads * size, width),
        "attn_v.weight": (kv_heads * size, width), "attn_output.weight": (width, heads * size),
    }  # fmt: skip


def _keys(width: int, hidden: int, heads: int, kv_heads: int, size: int) -> dict[str, Any]:
    return {
        "embedding_length": width, "feed_forward_length": hidden, "attention.head_count": heads,
        "attention.head_count_kv": kv_heads, "attention.key_length": size, "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6, "context_length": 32768,
    }  # fmt: skip


def _llama(layers: int, width: int, hidden: int, vocabulary: int) -> Layout:
    attention = {name: shape for name, shape in _attention(width, 32, 8, width // 32).items() if shape[1:]}
    layer = _norms(width, "attn", "ffn") | attention | _mlp(width, hidden)
    return Layout("llama", vocabulary, _keys(width, hidden, 32, 8, width // 32), [layer] * layers)


def _qwen3_4b() -> Layout:
    layer = _norms(2560, "attn", "ffn") | _attention(2560, 32, 8, 128) | _mlp(2560, 9728)
    return Layout("qwen3", 33792, _keys(2560, 9728, 32, 8, 128), [layer] * 8)


def _qwen3_30b_a3b() -> Layout:
    keys = {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768}
    layer = _norms(2048, "attn", "ffn") | _attention(2048, 32, 4, 128) | _experts(2048, 768, 128)
    return Layout("qwen3moe", 9472, _keys(2048, 6144, 32, 4, 128) | keys, [layer] * 3)


def _deepseek_v2_lite() -> Layout:
    keys = _keys(2048, 10944, 16, 1, 576) | {
        "attention.value_length": 512, "attention.kv_lora_rank": 512, "attention.key_length_mla": 192,
        "attention.value_length_mla": 128, "rope.dimension_count": 64, "leading_dense_block_count": 1,
        "expert_count": 64, "expert_used_count": 6, "expert_feed_forward_length": 1408,
        "expert_shared_count": 2, "expert_weights_scale": 1.0, "expert_gating_func": 1,
        "attention.q_lora_rank": 0,  # llama.cpp does without this key only at the original's depth
    }  # fmt: skip
    attention = _norms(2048, "attn", "ffn") | _norms(512, "attn_kv_a") | {
        "attn_q.weight": (16 * 192, 2048), "attn_kv_a_mqa.weight": (576, 2048),
        "attn_k_b.weight": (16, 512, 128), "attn_v_b.weight": (16, 128, 512),
        "attn_output.weight": (2048, 16 * 128),
    }  # fmt: skip
    sparse = attention | _experts(2048, 1408, 64) | _mlp(2048, 2 * 1408, "_shexp")
    return Layout("deepseek2", 11264, keys, [attention | _mlp(2048, 10944), sparse, sparse])


def _qwen35_4b() -> Layout:
    keys = _keys(2560, 9216, 16, 4, 256) | {
        "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0], "full_attention_interval": 4,
        "ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 32,
        "ssm.inner_size": 4096,
    }  # fmt: skip
    delta_net = _norms(128, "ssm") | {
        "attn_qkv_gate.weight": (8192 + 4096, 2560), "ssm_beta_alpha.weight": (2 * 32, 2560),
        "ssm_conv1d.weight": (8192, 4), "ssm_a": (32,), "ssm_dt.bias": (32,), "ssm_out.weight": (2560, 4096),
    }  # fmt: skip
    mixers = 2 * [delta_net, delta_net, delta_net, _attention(2560, 16, 4, 256, gated=True)]
    rest = _norms(2560, "attn", "post_attention") | _mlp(2560, 9216)
    return Layout("qwen35", 62080, keys, [mixer | rest for mixer in mixers])


FAMILY_LAYOUTS: dict[str, Callable[[], Layout]] = {
    "dense": _qwen3_4b,
    "experts": _qwen3_30b_a3b,
    "latent": _deepseek_v2_lite,
    "recurrent": _qwen35_4b,
}
LAYOUTS = FAMILY_LAYOUTS | {
    "1b": functools.partial(_llama, 16, 2048, 8192, 49152),
    "1b-quarter": functools.partial(_llama, 4, 2048, 8192, 12288),
    "8b-eighth": functools.partial(_llama, 4, 4096, 14336, 16128),
}


def seeded_checkpoint(layout: str, type: str = "Q4_K_M") -> Checkpoint:
    """Its weights are made as they are read. `type` is every matrix's, or Q4_K_M for llama.cpp's mix."""
    architecture, vocabulary, keys, layers = LAYOUTS[layout]()
    usual, finer = ("Q4_K", "Q6_K") if type == "Q4_K_M" else (type, type)
    width = keys["embedding_length"]
    outer = {"token_embd.weight": (vocabulary, width), "output.weight": (vocabulary, width)}
    tensors = [
        _tensor(name, shape, finer if name == "output.weight" else usual) for name, shape in outer.items()
    ]
    tensors.append(_tensor("output_norm.weight", (width,), "F32"))
    for index, layer in enumerate(layers):
        for name, shape in layer.items():
            is_finer = index % 2 == 1 and name.startswith(_FINER)
            tensors.append(_tensor(f"blk.{index}.{name}", shape, finer if is_finer else usual))
    metadata = {"general.architecture": architecture} | {
        f"{architecture}.{key}": value for key, value in (keys | {"block_count": len(layers)}).items()
    }
    return Checkpoint(layout, metadata | _vocabulary(vocabulary), {t.name: t for t in tensors}, [])


def _vocabulary(size: int) -> dict[str, Any]:
    kinds = gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    tokens |= {f"\u2581{token}": kinds.NORMAL for token in range(len(tokens), size)}
    keys = {
        "model": "llama", "tokens": list(tokens), "token_type": list(map(int, tokens.values())),
        "scores": [0.0] * size, "unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    }  # fmt: skip
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _tensor(name: str, shape: tuple[int, ...], type: str) -> Tensor:
    type = "F32" if name.endswith(_FLOATS) else _NARROW_BLOCKS.get(type, type) if shape[-1] % 256 else type
    return _Seeded(name, GGMLQuantizationType[type], shape)


@dataclasses.dataclass(frozen=True, eq=False)
class _Seeded(Tensor):
    def read_rows(self, rows: range) -> np.ndarray:
        random, columns = np.random.default_rng([zlib.crc32(self.name.encode()), rows.start]), self.shape[-1]
        if len(self.shape) == 1:  # ssm_a is the logarithm of a decay
            return np.full((1, columns), -0.1 if self.name.endswith("ssm_a") else 1, np.float32).view(
                np.uint8
            )
        if self.type == GGMLQuantizationType.F32:
            return random.normal(0, columns**-0.5, (len(rows), columns)).astype(np.float32).view(np.uint8)
        # Embeddings outweigh what attention averages, or every token would choose the same experts.
        pool = _blocks(self.type, 4.0 if self.name.startswith("token_embd") else columns**-0.5)
        return pool[random.integers(POOL_BLOCKS, size=(len(rows), self.row_bytes // pool.shape[1]))].reshape(
            len(rows), -1
        )

    def release_rows(self, rows: range) -> None:
        pass


@functools.cache
def _blocks(type: GGMLQuantizationType, deviation: float) -> np.ndarray:
    """Random codes, under scales that give the weights this deviation about zero."""
    random = np.random.default_rng(0)
    if floats := {"F16": np.float16, "BF16": ml_dtypes.bfloat16}.get(type.name):
        return random.normal(0, deviation, (POOL_BLOCKS, 32)).astype(floats).view(np.uint8)
    blocks = random.integers(256, size=(POOL_BLOCKS, gguf.GGML_QUANT_SIZES[type][1]), dtype=np.uint8)
    if type.name == "MXFP4":  # a power of two, for levels whose deviation is about 3
        blocks[:, 0] = 127 + round(np.log2(deviation / 3))
        return blocks
    halves, signs = blocks.view(np.float16), random.choice([-1.0, 1.0], (POOL_BLOCKS, 1))
    scales = halves[:, -1:] if type.name in ("Q3_K", "Q6_K") else halves[:, :1]
    if bits := {"Q2_K": 2, "Q4_K": 4, "Q5_K": 5}.get(type.name):
        # Each group's minimum equals its scale, and the block's is the middle code.
        blocks[:, slice(0, 16) if bits == 2 else slice(4, 16)] = 0x99
        scales, signs = halves[:, -2:] if bits == 2 else halves[:, :2], signs * [1, (2**bits - 1) / 2]
    scales[:] = signs
    scales[:] = signs * deviation / gguf.dequantize(blocks[:256], type).std()
    return blocks

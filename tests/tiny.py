"""A small seeded llama model, written as a GGUF file by the gguf package."""

from pathlib import Path

import gguf
import numpy as np

CONTROL_TOKENS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
MERGES = ["Ġ t", "h e", "Ġt he", "i n", "e r", "Ġ a", "o n", "r e", "l l", "he ll", "hell o", "in g"]
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
QWEN = (
    "{% if tools %}<|im_start|>system\n<tools>{{ tools | tojson }}</tools><|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>\n{{ message.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ message.content or '' }}"
    "{% for call in message.tool_calls %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _byte_tokens():
    """GPT-2's spelling of each byte: itself if it is visible, or else the next character from U+0100."""
    spare = iter(range(256, 512))
    return [chr(b if chr(b).isprintable() and b != 32 else next(spare)) for b in range(256)]


# The id of a byte is its value. The merged tokens follow, then the control tokens.
TOKENS = _byte_tokens() + [merge.replace(" ", "") for merge in MERGES] + CONTROL_TOKENS
BOS, EOS, IM_START, IM_END = (TOKENS.index(token) for token in CONTROL_TOKENS)


def write_tiny(
    path,
    *,
    type="F32",
    metadata=None,
    edit=None,
    split=None,
    layers=2,
    width=64,
    heads=8,
    kv_heads=2,
    head_size=None,
    hidden=128,
    tied=False,
    context=1024,
    seed=0,
) -> Path:
    """Write the model, and return its path or that of its first part.

    `type` is that of the matrices, and any that gguf.quantize writes. `metadata` adds or replaces keys, and
    None removes one; the embeddings get a row for each of its tokens. `edit` may change the dict of float32
    tensors before they are written. `split` is a count of parts.
    """
    head_size = head_size or width // heads
    keys = {
        "general.architecture": "llama",
        "general.name": "tiny",
        "llama.block_count": layers,
        "llama.context_length": context,
        "llama.embedding_length": width,
        "llama.feed_forward_length": hidden,
        "llama.attention.head_count": heads,
        "llama.attention.head_count_kv": kv_heads,
        "llama.attention.key_length": head_size,
        "llama.attention.value_length": head_size,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.freq_base": 10000.0,
        "llama.rope.dimension_count": head_size,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [
            int(gguf.TokenType.CONTROL if token in CONTROL_TOKENS else gguf.TokenType.NORMAL)
            for token in TOKENS
        ],
        "tokenizer.ggml.merges": MERGES,
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.ggml.eot_token_id": IM_END,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHATML,
    } | (metadata or {})
    vocabulary = len(keys["tokenizer.ggml.tokens"] or TOKENS)

    random = np.random.default_rng(seed)

    def matrix(rows, columns, gain=1.0):
        return random.normal(0, gain / columns**0.5, (rows, columns)).astype(np.float32)

    def norm():
        return random.uniform(0.5, 1.5, width).astype(np.float32)

    tensors = {"token_embd.weight": matrix(vocabulary, width, gain=2)}
    for layer in range(layers):
        tensors |= {
            f"blk.{layer}.attn_norm.weight": norm(),
            # Scores spread by about 2.5, so attention is far from uniform.
            f"blk.{layer}.attn_q.weight": matrix(heads * head_size, width, gain=1.5),
            f"blk.{layer}.attn_k.weight": matrix(kv_heads * head_size, width, gain=1.5),
            f"blk.{layer}.attn_v.weight": matrix(kv_heads * head_size, width),
            f"blk.{layer}.attn_output.weight": matrix(width, heads * head_size),
            f"blk.{layer}.ffn_norm.weight": norm(),
            f"blk.{layer}.ffn_gate.weight": matrix(hidden, width),
            f"blk.{layer}.ffn_up.weight": matrix(hidden, width),
            f"blk.{layer}.ffn_down.weight": matrix(width, hidden),
        }
    tensors["output_norm.weight"] = norm()
    if not tied:
        tensors["output.weight"] = matrix(vocabulary, width, gain=2)
    if edit:
        edit(tensors)
    return _write(Path(path), keys, tensors, gguf.GGMLQuantizationType[type], split or 1)


def _write(path, keys, tensors, matrix_type, parts):
    writer = gguf.GGUFWriter(path, "llama")
    writer.kv_data[0].clear()  # the architecture is one of `keys`
    for key, value in keys.items():
        if value is not None:
            # llama.cpp wants counts and ids unsigned.
            unsigned = type(value) is int and value >= 0
            kind = gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for index, (name, values) in enumerate(tensors.items()):
        if index * parts // len(tensors) == len(writer.tensors):
            writer.tensors.append({})  # the writer's own limit on tensors cannot give every count of parts
        stored = matrix_type if values.ndim > 1 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]

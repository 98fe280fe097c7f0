# Whether a quantized cache still finds a key, and how speed falls as it fills. It needs no data.
models:
  - {name: SmolLM2, model: HuggingFaceTB/SmolLM2-135M-Instruct, quantize: Q8_0, kv_cache: [f16, q8_0, q4_0]}
tasks:
  - {type: passkey, lengths: [1024, 4096]}
  - {type: speed, prompt_tokens: [0], output_tokens: [32], depths: [4096, 1024]}

# What quantized weights and a quantized cache cost:  lamina eval configs/quantization.yaml --out out
# For figures to publish, add tasks.kl.data=wiki.test.raw tasks.kl.chunks=100
models:
  - {name: SmolLM2, model: &model HuggingFaceTB/SmolLM2-135M-Instruct, quantize: [Q8_0, Q5_0, Q4_0]}
  - {name: SmolLM2, model: *model, quantize: Q8_0, kv_cache: [q8_0, q4_0]}
tasks:
  - {type: kl, base: *model, data: ../docs/python.md, chunks: 4}
  - {type: speed, prompt_tokens: [0], output_tokens: [64]}

# Needs nothing but the model, a 270 MB download:  lamina eval configs/quick.yaml --out quick
# It shows how a run goes. Its data is too little to rank models by.
models:
  - name: SmolLM2
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    quantize: [Q8_0, Q4_0]
tasks:
  - {type: perplexity, data: ../docs/architecture.md, context: 256, chunks: 4}
  - {type: multiple_choice, name: capitals, data: data/capitals.csv, prompt: "The capital of {{country}} is"}
  - {type: speed, prompt_tokens: [128], output_tokens: [32]}

# The figures that llama-perplexity gives:  lamina eval configs/llama-cpp.yaml --out out models=[model.gguf]
# Put the three files into configs/data/. llama.cpp's scripts/get-*.sh fetch them.
models:
  - {name: SmolLM2, model: HuggingFaceTB/SmolLM2-135M-Instruct, quantize: Q8_0}
tasks:
  - {type: perplexity, data: data/wiki.test.raw}
  - {type: hellaswag, data: data/hellaswag_val_full.txt, limit: 400}
  - {type: winogrande, data: data/winogrande-debiased-eval.csv}

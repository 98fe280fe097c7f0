"""A real model: SmolLM2-135M-Instruct."""

import numpy as np
import pytest

import lamina
from lamina.cli import main

pytestmark = pytest.mark.hub

PROMPTS = [
    "The capital of Sweden is",
    "def fibonacci(n):",
    "Once upon a time, " * 40,
    "1 2 3 4",
    "Translate to French: the cat sat on the mat.",
    "Photosynthesis is the process by which",
    "né 🦒 語",
    "A",
]


@pytest.fixture(scope="module")
def llm(smol_folder):
    with lamina.load(smol_folder, quantize="Q8_0") as llm:
        yield llm


def test_the_command_continues_a_fact(smol_folder, capsys):
    options = ["--quantize", "Q8_0", "--temperature", "0", "--max-tokens", "16"]
    main(["generate", str(smol_folder), PROMPTS[0], *options])
    assert capsys.readouterr().out.startswith(" Stockholm")


def test_chat_answers_and_ends_its_turn(llm):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = llm.chat(messages, temperature=0, max_tokens=200)
    assert "Paris" in reply.text
    assert "<|" not in reply.text
    assert reply.stop_reason == "turn"


def test_same_bits_alone_and_among_seven_others(llm):
    options = {"max_tokens": 64, "temperature": 0, "logprobs": True, "ignore_eos": True}
    together = llm.generate_batch(PROMPTS, **options)
    for index in (0, 2, 7):
        alone = llm.generate(PROMPTS[index], **options)
        assert len(alone.token_ids) == 64
        assert (alone.token_ids, alone.logprobs) == (together[index].token_ids, together[index].logprobs)


@pytest.mark.oracle
def test_exact_logits_are_transformers(smol_folder):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    with lamina.load(smol_folder, precision="exact") as llm:
        ids = llm.tokenizer.encode("\n".join(PROMPTS))
        logits = llm.logits(ids)
    original = transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)
    with torch.no_grad():
        difference = np.abs(logits - original(torch.tensor([ids])).logits[0].numpy()).max()
    print(f"largest difference over {len(ids)} tokens: {difference:.2e}")
    assert difference < 1e-3

"""Saves of the first format must open in every later release. Never write these again."""

from pathlib import Path

import numpy as np
import pytest

import lamina
from lamina import Batch

RECORDED = Path(__file__).parents[1] / "recorded" / "save-v1"


@pytest.fixture(scope="module")
def llm():
    with lamina.load(RECORDED / "model.gguf", context=64, precision="exact") as llm:
        yield llm


def test_a_completion(llm):
    restored = llm.restore(RECORDED / "completion")
    assert restored.state.messages == [{"role": "user", "content": "é"}]
    assert (restored.seed, restored.settings.logit_bias, len(restored.token_ids)) == (5, {7: -np.inf}, 4)
    resumed = llm.resume(restored, max_tokens=4)
    whole = llm.chat(restored.state.messages, **vars(resumed.settings))
    assert resumed.timings.reused_tokens == len(restored.prompt_ids) + 3
    assert (resumed.token_ids, resumed.logprobs) == (whole.token_ids, pytest.approx(whole.logprobs, abs=1e-3))


def test_a_sequence(llm):
    llm.sequences.restore(1, RECORDED / "sequence")
    assert (llm.sequences.tokens(1), llm.sequences.positions(1)) == ([5, 6, 7], [10, 11, 12])
    logits = llm.decode(Batch([8], 1).extend([5, 6, 7, 8], position=10, sequences=0))
    np.testing.assert_allclose(logits[0], logits[1], atol=0.1)  # it was saved from a q8_0 cache

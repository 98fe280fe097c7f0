import numpy as np
import pytest

from lamina import research
from models.passes import assert_close

PAIRS = [(f"{start} good", f"{start} bad") for start in ("it is", "so", "a", "that was very", "not")]


@pytest.fixture(scope="module")
def differences(llm):
    def last(prompt):
        return research.run(llm, prompt, "blk.1.residual")["blk.1.residual"][-1].astype(np.float64)

    return np.array([last(a) - last(b) for a, b in PAIRS])


def test_the_mean_moves_the_negative_prompts_onto_the_positive(llm, differences):
    directions = research.control_vector(llm, PAIRS).directions
    assert_close(directions, [np.zeros(64), differences.mean(0)], 1e-5)
    positive, negative = PAIRS[0]
    steered = research.run(llm, negative, control=research.control_vector(llm, PAIRS[:1]))
    assert_close(steered.logits[-1], research.run(llm, positive).logits[-1])


def test_pca_is_the_first_component_pointing_to_the_positive(llm, differences):
    component = np.linalg.eigh(np.cov(np.vstack([differences, -differences]).T))[1][:, -1]
    component *= np.sign(differences.mean(0) @ component)
    assert_close(research.control_vector(llm, PAIRS, "pca", normalize=True).directions[1], component, 1e-4)
    swapped = research.control_vector(llm, [pair[::-1] for pair in PAIRS], "pca")
    assert_close(swapped.directions[1], -component * (differences.mean(0) @ component), 1e-4)


def test_it_can_be_saved(llm, tmp_path):
    control = research.control_vector(llm, iter(PAIRS))
    control.save(tmp_path / "control.gguf")
    loaded = research.ControlVector.load(tmp_path / "control.gguf", llm)
    np.testing.assert_array_equal(loaded.directions, control.directions)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([],), ["at least one pair"]),
        (("good",), ["list of pairs"]),
        ((["ab", "cd"],), ["pair 0", "'ab'"]),
        (([("a", "b"), ("a", "")],), ["pair 1", "0 tokens"]),
        (([("a", "a")], "pca"), ["no direction"]),
        ((PAIRS, "svd"), ["'svd'", "'pca'"]),
    ],
)
def test_bad_input_is_named(llm, refused, arguments, words):
    with refused(*words):
        research.control_vector(llm, *arguments)

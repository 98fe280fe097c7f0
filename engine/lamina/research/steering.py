"""Control vectors from pairs of prompts that differ in one trait."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from lamina.errors import LaminaError
from lamina.llm import LLM
from lamina.models.adapters import ControlVector
from lamina.research.activations import run
from lamina.research.prompts import model_input, whole_model
from lamina.runtime.intake import is_conversation, listed


def control_vector(
    llm: LLM,
    pairs: Iterable[tuple[Any, Any]],
    method: Literal["mean", "pca"] = "mean",
    *,
    normalize: bool = False,
) -> ControlVector:
    """Directions from each pair's second prompt towards its first, read at their last tokens.

    Each is as long as the mean difference along it, or with `normalize` of length 1. Row 0 is zero, as
    llama.cpp's files have no place for it.
    """
    whole_model(llm)
    if method not in ("mean", "pca"):
        raise LaminaError(f"the method must be 'mean' or 'pca', not {method!r:.40}")
    inputs = [_inputs(llm, index, pair) for index, pair in enumerate(listed(pairs, "pairs"))]
    if not inputs:
        raise LaminaError("a control vector needs at least one pair of prompts")
    differences = np.stack([_last_residuals(llm, a) - _last_residuals(llm, b) for a, b in inputs], axis=1)
    if not np.isfinite(differences).all():
        raise LaminaError(f"{llm.name}: the residuals hold NaN or infinity")
    directions = np.stack([_principal(d) if method == "pca" else d.mean(0) for d in differences])
    directions[0] = 0
    if not directions.any():
        raise LaminaError("the pairs give no direction: their prompts are the same, or they cancel out")
    if normalize:
        lengths = np.linalg.norm(directions, axis=1, keepdims=True)
        directions /= np.where(lengths > 0, lengths, 1)
    return ControlVector(directions)


def _inputs(llm: LLM, index: int, pair: Any) -> list[Any]:
    if not isinstance(pair, list | tuple) or len(pair) != 2 or is_conversation(pair):
        raise LaminaError(f"pair {index}: a positive and a negative prompt are needed, not {pair!r:.40}")
    try:
        return [model_input(llm, prompt) for prompt in pair]
    except LaminaError as error:
        raise LaminaError(f"pair {index}: {error}") from None


def _last_residuals(llm: LLM, prompt: Any) -> np.ndarray:
    return np.stack([residual[-1] for residual in run(llm, prompt, "blk.*.residual").values()])


def _principal(differences: np.ndarray) -> np.ndarray:
    """The mean's part along the first component. Centring would remove what the pairs have in common."""
    component = np.linalg.svd(differences, full_matrices=False).Vh[0]
    return component * (differences.mean(0) @ component)

"""Every family's step lowers for GPUs and TPUs."""

import dataclasses
import re

import numpy as np
import pytest
from gguf import GGMLQuantizationType

import lamina_ops as ops
from families.cases import DISTINCT, EMBEDDERS, RERANKERS
from lamina import functional as F
from lamina.evals.family_shapes import FAMILY_LAYOUTS, seeded_checkpoint
from lamina.evals.shapes import abstract_step_arguments
from lamina.loading import open_checkpoint
from lamina.loading.tensor import Vector
from lamina.models.blueprint import Blueprint
from lamina.models.families import outline
from lamina.runtime import texts
from lowering import lower

pytestmark = pytest.mark.pallas

WGMMA = "gpu-wgmma"
GROWTH = 4
SIZE_KEYS = r"length|dimension_count|lora_rank|_size|extra_dim"
UNIT = 16  # of widths; what remains of a size counts heads, experts or taps, and stays


def enlarged(case):
    """The recorded model's outline in Q8_0, at widths that the kernels take."""
    checkpoint = open_checkpoint(case.path)

    def grown(size):
        if isinstance(size, list):
            return list(map(grown, size))
        return size + (GROWTH - 1) * (size - size % UNIT)

    def tensor(old):
        if old.name.startswith("rope_"):
            return Vector.of(old.name, np.ones(grown(2 * old.shape[0]) // 2))
        shape = grown(list(old.shape))
        is_matrix = len(shape) > 1 and shape[-1] % 32 == 0 and old.type == GGMLQuantizationType.F32
        is_matrix &= not re.search(r"gate_inp|bias|ssm_a|lerp|_embd_norm", old.name)
        return dataclasses.replace(
            old, shape=tuple(shape), type=GGMLQuantizationType.Q8_0 if is_matrix else old.type
        )

    keys = {
        key: grown(value) if re.search(SIZE_KEYS, key) else value
        for key, value in checkpoint.metadata.items()
        if key != "tokenizer.ggml.tokens"
    }
    tensors = {name: tensor(old) for name, old in checkpoint.tensors.items()}
    return dataclasses.replace(checkpoint, metadata=keys, tensors=tensors)


def assert_lowers(function, implementation, *arguments):
    program = lower(function, implementation, *arguments)
    assert ("tpu_custom_call" if implementation == "tpu" else "mosaic_gpu") in program


@pytest.mark.parametrize("implementation", [WGMMA, "tpu"])
@pytest.mark.parametrize("name", DISTINCT)
def test_a_decoders_step(name, implementation):
    model = outline(Blueprint(enlarged(DISTINCT[name]), ops.Backend(implementation)))
    assert_lowers(F.step, implementation, *abstract_step_arguments(model, 16))


@pytest.mark.parametrize("implementation", [WGMMA, "tpu"])
@pytest.mark.parametrize("name", EMBEDDERS | RERANKERS)
def test_an_encoders_pass(name, implementation):
    model = outline(Blueprint(enlarged((EMBEDDERS | RERANKERS)[name]), ops.Backend(implementation)))
    function = texts.scores if name in RERANKERS else texts.hidden_states
    assert_lowers(function, implementation, model, texts.Texts.pack([], 256, 16))


@pytest.mark.parametrize(
    ("implementation", "tokens"),
    [("gpu-wgmma", 512), ("gpu-mma", 1), ("tpu", 512)],
)
@pytest.mark.parametrize("group", FAMILY_LAYOUTS)
def test_a_step_at_a_real_models_sizes(group, tokens, implementation):
    model = outline(Blueprint(seeded_checkpoint(group), ops.Backend(implementation)))
    assert_lowers(F.step, implementation, *abstract_step_arguments(model, tokens))

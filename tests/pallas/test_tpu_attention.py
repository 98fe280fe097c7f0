import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lamina_ops as ops
from attention_cases import CASES, Case
from lamina_ops.attention import tpu
from lamina_ops.attention.api import attention_implementation
from lamina_ops.attention.pages import Scoring, Sight
from lamina_ops.invariant import by_tiles
from lamina_ops.pallas_tpu import SUBLANES, VMEM_BUDGET, dot
from lowering import lower

pytestmark = pytest.mark.pallas
INTERPRETED, LOWERED = ops.Backend("tpu", interpret=True), ops.Backend("tpu")
LARGER = {
    "deep-window": Case(2, 1, lengths=(700, 2), window=150, has_sinks=True),
    "two-blocks-of-heads": Case(10, 10, lengths=(9, 1)),
    "latent-q8_0": Case(16, 1, 576, 512, lengths=(40, 1), type="q8_0"),
    "wide-q4_0": Case(2, 1, 320, 256, lengths=(270,), type="q4_0"),
    "f32": Case(2, 1, lengths=(20,), type="f32"),
    "f16": Case(2, 1, lengths=(20,), type="f16"),
}


@pytest.fixture(autouse=True)
def no_races(capfd):
    yield
    assert "RACE DETECTED" not in capfd.readouterr().out


@pytest.fixture
def dots_of_one_order(monkeypatch):
    """The interpreter's dots are the CPU's, which on some CPUs sum in an order that depends on the lines."""

    def in_tiles(x, y, **options):
        return by_tiles(lambda lines: dot(lines, y, **options), SUBLANES, x)

    monkeypatch.setattr(tpu, "dot", in_tiles)


class WithRoundedOperands(Case):
    def by_definition(self, q, k, v):
        turn = ops.Encoding("f32", self.rotated).turn  # they are rounded in the basis that is stored
        scaled, k, v = (
            np.asarray(turn(turn(x).astype(jnp.bfloat16).astype(np.float32)), float)
            for x in (self.scale * q, k, v)
        )
        return super().by_definition(scaled / self.scale, k, v)


def abstract_pages(*shape, type):
    return jax.eval_shape(
        lambda: ops.KeyValuePages.empty(*shape, LOWERED, *map(ops.Encoding, type.split("/")))
    )


@pytest.mark.parametrize("case", (CASES | LARGER).values(), ids=CASES | LARGER)
def test_matches_the_definition(case):
    assert attention_implementation(case.heads, case.empty_pages(INTERPRETED), INTERPRETED) == "tpu"
    results = case.run(INTERPRETED, [case.rows], len(case.rows) + 35)
    # A result is a mean of values, and all that the definition leaves out is the rounding of its weights.
    bound = 2**-8 * max(abs(values).max() for _, _, values in case.sequences())
    for result, expected in zip(
        results, WithRoundedOperands(**vars(case)).expected(INTERPRETED), strict=True
    ):
        np.testing.assert_allclose(result, expected, atol=bound, rtol=0)


@pytest.mark.parametrize(
    "case",
    [Case(4, 1, lengths=(530, 12)), Case(3, 1, lengths=(400, 12), type="q8_0", window=137, has_sinks=True)],
)
def test_same_bits_in_prefill_chunks_and_decode(case, dots_of_one_order):
    whole = case.run(INTERPRETED, [case.rows], len(case.rows))
    early = [(sequence, slot) for sequence, slot in case.rows if slot < case.lengths[sequence] - 4]
    chunks = [early[start : start + 77] for start in range(0, len(early), 77)]
    decodes = [[(sequence, n - back) for sequence, n in enumerate(case.lengths)] for back in (4, 3, 2, 1)]
    for part, expected in zip(case.run(INTERPRETED, chunks + decodes, 80), whole, strict=True):
        np.testing.assert_array_equal(part, expected)


def test_same_bits_alone_and_in_a_batch(dots_of_one_order):
    case = Case(8, 1, lengths=(6, 3))
    alone = case.run(INTERPRETED, [[row] for row in case.rows], 1)
    np.testing.assert_equal(alone, case.run(INTERPRETED, [case.rows], 32))


def test_only_visible_pages_are_read():
    pages, nowhere = ops.KeyValuePages.empty(2, 1, 32, 32, INTERPRETED), 99  # the interpreter would raise
    sequences, first, last = jnp.array([[0, 1], [130, 0], [383, 5]])
    sight = Sight(sequences, first, last, last, jnp.array([[nowhere, 0, 1, nowhere], [1, *[nowhere] * 3]]))
    assert not tpu.attend(INTERPRETED, jnp.ones((2, 4, 32)), pages, sight, None, Scoring(1.0)).any()


def test_a_batch_of_padding_alone_runs():
    case = Case(2, 1, lengths=(1,))
    pages, placement = (
        case.empty_pages(INTERPRETED),
        ops.Placement(*np.zeros((2, 1), int), np.zeros((1, 1), int)),
    )
    out, _ = ops.paged_attention(*case.sequences()[0], pages, placement, INTERPRETED, 1.0, live=0)
    assert not np.any(out)


def test_vmap():
    case = Case(2, 1, lengths=(5,))
    (q, k, v), pages = case.sequences()[0], case.empty_pages(INTERPRETED)
    placement = ops.Placement(np.zeros(5, int), np.arange(5), np.zeros((1, 1), int))

    def attend(q):
        return ops.paged_attention(q, k, v, pages, placement, INTERPRETED, 1.0)[0]

    np.testing.assert_array_equal(jax.vmap(attend)(np.stack([q, -q]))[1], attend(-q))


@pytest.mark.parametrize(
    ("rows", "heads", "kv_heads", "key_size", "value_size", "type"),
    [
        *((rows, 32, 8, 128, 128, "bf16") for rows in (1, 64, 2048)),
        (64, 32, 8, 128, 128, "q8_0"),
        (2048, 28, 4, 128, 128, "q4_0"),
        (64, 32, 8, 128, 128, "f16/q4_0"),
        (256, 128, 1, 576, 512, "q8_0"),
    ],
)
def test_lowers_at_real_shapes(rows, heads, kv_heads, key_size, value_size, type):
    shapes = (heads, key_size), (kv_heads, key_size), (kv_heads, value_size)
    q, k, v = (jax.ShapeDtypeStruct((rows, *shape), np.float32) for shape in shapes)
    placement = ops.Placement(*np.zeros((2, rows), np.int32), np.zeros((64, 1024), np.int32))
    options = {} if type == "bf16" else {"soft_cap": 30.0, "sinks": np.zeros(heads, np.float32)}
    attend = functools.partial(ops.paged_attention, backend=LOWERED, scale=0.1, **options)
    pages = abstract_pages(4096, kv_heads, key_size, value_size, type=type)
    assert "tpu_custom_call" in lower(attend, "tpu", q, k, v, pages, placement)


@pytest.mark.parametrize("type", ["bf16", "q8_0", "q4_0"])
@pytest.mark.parametrize(
    ("group", "kv_heads", "size"), [(4, 8, 128), (1, 128, 576), (128, 1, 576), (71, 1, 64)]
)
def test_blocks_fit_the_vmem_budget(group, kv_heads, size, type):
    assert tpu.supports(LOWERED, group, size, size, type)
    pages = abstract_pages(4096, kv_heads, size, size, type=type)
    for rows in (1, 64, 8192):
        assert tpu.Blocks.choose(rows, group, pages).vmem_bytes(pages) <= VMEM_BUDGET

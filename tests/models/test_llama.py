import jax
import numpy as np
import pytest

from lamina.functional import load_model
from models.passes import IDS, assert_close, cached, plain, reference
from recorded.variants import VARIANTS, expected, write_folder

YARN = {
    "llama.rope.scaling.type": "yarn",
    "llama.rope.scaling.factor": 4.0,
    "llama.rope.scaling.original_context_length": 256,
}


def exact(path, **options):
    return load_model(path, precision="exact", **options)


@pytest.mark.parametrize(
    ("variant", "implementation"),
    [*((name, None) for name in VARIANTS), ("yarn", "xla"), ("sliding_window", "xla")],
)
def test_logits_are_transformers(tmp_path, variant, implementation):
    ids, positions, logits = expected(variant)
    model = exact(write_folder(variant, tmp_path), implementation=implementation)
    assert_close(plain(model, ids)[positions], logits)
    assert_close(cached(model, ids, prefill=20)[positions], logits)


def test_gguf_with_eight_query_and_two_key_heads(model, tiny):
    assert_close(plain(model, IDS[:32]), reference(tiny[1], IDS[:32]))


def test_split_file_gives_the_unsplit_logits(model, make_tiny):
    first_part, _ = make_tiny(split=3)
    assert "00001-of-00003" in first_part.name
    np.testing.assert_array_equal(plain(exact(first_part), IDS[:32]), plain(model, IDS[:32]))


def test_quantizing_safetensors_at_load(tmp_path):
    ids, _, logits = expected("plain")
    model = load_model(write_folder("plain", tmp_path), quantize="Q8_0")
    sizes = [sum(leaf.nbytes for leaf in jax.tree.leaves(m)) for m in (model, load_model(tmp_path))]
    assert sizes[0] < 0.3 * sizes[1]
    error = plain(model, ids[:32]) - logits[:32]
    assert 0 < error.std() < 0.05 * logits.std()


@pytest.fixture
def with_factors(make_tiny):
    def make(factors):
        return make_tiny(lambda tensors: tensors.update({"rope_freqs.weight": np.float32(factors)}))

    return make


def test_rope_factors_of_one_change_nothing(model, with_factors):
    np.testing.assert_array_equal(plain(exact(with_factors([1] * 4)[0]), IDS), plain(model, IDS))


def test_equal_rope_factors_are_linear_scaling(model, tiny, with_factors):
    linear = exact(tiny[0], overrides={"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 8})
    np.testing.assert_array_equal(plain(exact(with_factors([8] * 4)[0]), IDS), plain(linear, IDS))
    assert np.abs(plain(linear, IDS) - plain(model, IDS)).max() > 1


def test_mixed_rope_factors_far_into_the_context(with_factors):
    path, tensors = with_factors([1, 2.5, 6, 8])
    wanted = reference(tensors, IDS, rope_factors=tensors["rope_freqs.weight"])
    assert_close(plain(exact(path), IDS)[500], wanted[500])


def test_yarn_grows_queries_and_keys_once(model, tiny):
    @jax.jit
    def norms(model):
        seen = {}
        model(IDS[:32], tap=seen.setdefault)
        return [jax.numpy.linalg.norm(seen[f"blk.0.{name}"], axis=-1) for name in ("queries", "keys")]

    for scaled, unscaled in zip(norms(exact(tiny[0], overrides=YARN)), norms(model), strict=True):
        assert_close(scaled / unscaled, 1.1386, 1e-4)


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("precision", ["fast", "exact"])
class TestBeyondFloat16:
    def test_products_of_queries_and_keys(self, make_tiny, precision, implementation):
        def edit(tensors):
            tensors["blk.0.attn_q.bias"] = np.full(128, 100, np.float32)
            tensors["blk.0.attn_k.bias"] = np.full(64, 100, np.float32)

        (path, tensors), seen = make_tiny(edit, layers=1, heads=2, kv_heads=1, head_size=64), {}
        wanted = reference(tensors, IDS[:16], head_size=64, seen=seen)
        assert seen["product"] > 600_000
        model = load_model(path, precision=precision, implementation=implementation)
        assert_close(cached(model, IDS[:16], prefill=16), wanted, 1e-3 if precision == "exact" else 0.05)

    def test_residuals(self, make_tiny, precision, implementation):
        def edit(tensors):
            tensors["blk.0.ffn_up.weight"] *= 1e5

        (path, tensors), seen = make_tiny(edit), {}
        wanted = reference(tensors, IDS[:16], seen=seen)
        assert seen["residual"] > 1e5
        model = load_model(path, precision=precision, implementation=implementation)
        logits = cached(model, IDS[:16], prefill=16)
        assert np.isfinite(logits).all()
        np.testing.assert_array_equal(logits.argmax(-1), wanted.argmax(-1))

import contextlib
import itertools
from types import SimpleNamespace

import jax
import numpy as np
import psutil
import pytest

import lamina
from lamina import research
from models.passes import IDS, assert_close, reference

PROMPT, OTHER = IDS[:11].tolist(), IDS[11:22].tolist()


@contextlib.contextmanager
def compilations():
    events = []

    def listen(event, seconds, **details):
        events.extend([event] if event.endswith("backend_compile_duration") else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_every_name_is_captured_in_order_without_padding(llm, tiny):
    trace, seen = research.run(llm, PROMPT, "*"), {}
    jax.eval_shape(lambda: llm.model(np.array(PROMPT), research.with_patterns(llm.model, seen.setdefault)))
    assert list(trace) == list(seen) == research.activation_names(llm)
    assert [value.shape for value in trace.values()] == [value.shape for value in seen.values()]
    assert trace["blk.*.pattern"].shape == (2, 8, 11, 11)
    assert trace.token_ids == PROMPT
    assert_close(trace.logits, reference(tiny[1], PROMPT))
    np.testing.assert_array_equal(trace.logits, research.run(llm, PROMPT).logits)


def test_heads_are_the_pattern_times_the_values(llm):
    trace = research.run(llm, PROMPT, ["blk.1.pattern", "blk.1.values", "blk.1.heads"])
    values = trace["blk.1.values"].repeat(4, axis=1)
    assert_close(np.einsum("hqk,khd->qhd", trace["blk.1.pattern"], values), trace["blk.1.heads"], 1e-5)


def test_edits_do_what_changing_the_weights_does(llm, tiny):
    edits = {"blk.0.heads": lambda heads: heads.at[:, 2].set(0), "blk.*.mlp": lambda x: 2 * x, "blk.1.mlp": 0}
    gains = {"blk.0.attn_output.weight": np.arange(64) // 8 != 2, "blk.0.ffn_down.weight": 2}
    gains["blk.1.ffn_down.weight"] = 0
    wanted = reference({name: values * gains.get(name, 1) for name, values in tiny[1].items()}, PROMPT)
    assert_close(research.run(llm, PROMPT, edits=edits).logits, wanted)


def test_a_uniform_pattern_is_what_zero_queries_give(llm, tiny):
    uniform = np.tri(11) / np.arange(1, 12)[:, None]
    wanted = reference(tiny[1] | {"blk.0.attn_q.weight": np.zeros((64, 64))}, PROMPT)
    assert_close(research.run(llm, PROMPT, edits={"blk.0.pattern": uniform}).logits, wanted)
    trace = research.run(llm, PROMPT, "blk.0.pattern", {"blk.0.queries": 0})
    assert_close(trace["blk.0.pattern"][3], uniform, 1e-6)


def test_an_edit_that_changes_nothing_keeps_the_bits(llm):
    edited = research.run(llm, PROMPT, edits={"*": lambda x: x})
    np.testing.assert_array_equal(edited.logits, research.run(llm, PROMPT).logits)


def test_the_last_row_is_the_last_token(llm):
    clean = research.run(llm, PROMPT, "blk.1.residual")
    edits = {"blk.1.residual": lambda x: x.at[-1].set(clean["blk.1.residual"][-1])}
    wanted = np.vstack([research.run(llm, OTHER).logits[:-1], clean.logits[-1:]])
    np.testing.assert_array_equal(research.run(llm, OTHER, edits=edits).logits, wanted)


def test_a_sweep_of_500_patches_compiles_once(llm):
    names = research.activation_names(llm, ["embeddings", "blk.*.middle", "blk.*.residual"])
    clean, results = research.run(llm, PROMPT, names), set()

    def patched(name, at, share):
        edits = {name: lambda x: x.at[at].add(share * (clean[name][at] - x[at]))}
        return research.run(llm, OTHER, edits=edits).logits.tobytes()

    with compilations() as compiled:
        results.add(patched("embeddings", 10, np.float64(1)))
        assert compiled
        compiled.clear()
        results.update(patched(*one) for one in itertools.product(names, range(10), np.linspace(0.1, 1, 10)))
    assert not compiled
    assert len(results) > 450


def test_prompts_of_other_lengths_do_not_compile(llm):
    def study(count):
        trace = research.run(llm, IDS[:count], "*")
        research.logit_lens(llm, IDS[:count], edits={"blk.0.pattern": trace["blk.1.pattern"]})

    study(11)
    with compilations() as compiled:
        for count in range(1, 17):
            study(count)
    assert not compiled


def test_a_run_neither_reads_nor_writes_the_prefix_cache(llm):
    ids = IDS[100 : 101 + llm.backend.page_size].tolist()
    options = {"max_tokens": 1, "temperature": 0, "logprobs": True}
    llm.clear_prefix_cache()
    cold = llm.generate(ids, **options)
    assert llm.generate(ids, **options).timings.reused_tokens
    with_cache = research.run(llm, ids, "blk.1.residual", {"blk.0.mlp": 0})
    llm.clear_prefix_cache()
    without = research.run(llm, ids, "blk.1.residual", {"blk.0.mlp": 0})
    assert len(with_cache["blk.1.residual"]) == len(ids)
    np.testing.assert_array_equal(with_cache.logits, without.logits)
    after = llm.generate(ids, **options)
    assert after.timings.reused_tokens == 0
    assert (after.token_ids, after.logprobs) == (cold.token_ids, cold.logprobs)


@pytest.mark.slow
def test_gradients_reach_embeddings_and_patterns(llm, tiny):
    x = tiny[1]["token_embd.weight"][PROMPT]
    direction = np.random.default_rng(0).normal(size=x.shape)

    def logit(x, gain):
        return research.run(llm, x, edits={"blk.0.pattern": lambda pattern: gain * pattern}).logits[-1, 9]

    def exact(step, gain):
        values = {"blk.0.attn_v.weight": tiny[1]["blk.0.attn_v.weight"].astype(np.float64) * gain}
        return reference(tiny[1] | values, x + step * direction)[-1, 9]

    by_x, by_gain = jax.jit(jax.grad(logit, (0, 1)))(x, 1.0)
    assert (by_x * direction).sum() == pytest.approx((exact(1e-6, 1) - exact(-1e-6, 1)) / 2e-6, rel=1e-3)
    assert by_gain == pytest.approx((exact(0, 1 + 1e-6) - exact(0, 1 - 1e-6)) / 2e-6, rel=1e-3)


def test_the_lens_is_the_model_cut_short(llm, tiny):
    lens = research.logit_lens(llm, PROMPT, top=3, target="a")
    for layer, tensors in enumerate([{k: v for k, v in tiny[1].items() if "blk.1" not in k}, tiny[1]]):
        logprobs = np.asarray(jax.nn.log_softmax(reference(tensors, PROMPT)))
        order = np.argsort(-logprobs)
        np.testing.assert_array_equal(lens.top_ids[layer], order[:, :3])
        assert_close(lens.top_logprobs[layer], np.take_along_axis(logprobs, order[:, :3], 1))
        assert_close(lens.target_logprobs[layer], logprobs[:, ord("a")])
        np.testing.assert_array_equal(lens.target_ranks[layer], 1 + (order == ord("a")).argmax(1))
    assert lens.top_tokens[1][4][2] == llm.tokenizer.piece(lens.top_ids[1, 4, 2])


def test_text_and_conversations_are_encoded_as_for_generating(llm):
    messages = [{"role": "user", "content": "hello"}]
    assert research.run(llm, "hello").token_ids == llm.tokenizer.encode("hello")
    assert research.run(llm, messages).token_ids == llm.tokenizer.apply_chat(messages)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"capture": "blk.1.resid"}, ["'blk.1.resid'", "did you mean 'blk.1.residual'"]),
        ({"capture": "blk.*.patern"}, ["did you mean 'blk.*.pattern'"]),
        ({"capture": ["blk.2.mlp"]}, ["'blk.2.mlp'", "did you mean 'blk.1.mlp'"]),
        ({"capture": 3}, ["name", "not 3"]),
        ({"edits": {"blk.0.head": 0}}, ["did you mean 'blk.0.heads'"]),
        ({"edits": [abs]}, ["dict", "list"]),
        ({"edits": {"blk.0.mlp": lambda x: None}}, ["blk.0.mlp", "NoneType"]),
        ({"edits": {"blk.0.mlp": np.zeros((12, 128))}}, ["blk.0.mlp", "(12, 128)", "(11, 128)"]),
        ({"prompt": ""}, ["0 tokens"]),
        ({"prompt": [5] * 1025}, ["1025", "1024"]),
        ({"prompt": [9999]}, ["9999"]),
        ({"prompt": np.zeros((3, 5))}, ["[tokens, 64]", "[3, 5]"]),
        ({"llm": "tiny.gguf"}, ["lamina.load"]),
    ],
)
def test_bad_input_is_named(llm, refused, arguments, words):
    with refused(*words):
        research.run(**{"llm": llm, "prompt": PROMPT} | arguments)


def test_other_refusals(llm, refused, monkeypatch):
    with refused("that was captured", "did you mean 'blk.0.mlp'"):
        research.run(llm, PROMPT, "blk.0.mlp")["blk.1.mlp"]
    with refused("one token", "'ab'"):
        research.logit_lens(llm, PROMPT, target="ab")
    with refused("top", "0"):
        research.logit_lens(llm, PROMPT, top=0)
    with refused("blk.1.residual", "NaN"):
        research.logit_lens(llm, PROMPT, edits={"blk.1.mlp": np.nan})
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    with refused("patterns of 11 tokens", "1000 are available"):
        research.run(llm, PROMPT, "blk.0.pattern")


@pytest.mark.oracle
@pytest.mark.hub
def test_smol_has_transformers_hidden_states_and_attentions(smol_folder):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    with lamina.load(smol_folder, precision="exact") as llm:
        trace = research.run(llm, "When Mary and John went to the store, John gave a drink to", "*")
    original = transformers.AutoModelForCausalLM.from_pretrained(
        smol_folder, dtype=torch.float32, attn_implementation="eager"
    )
    inputs = {}
    for index, layer in enumerate(original.model.layers):
        for kind, module in (("heads", layer.self_attn.o_proj), ("mlp", layer.mlp.down_proj)):
            name = f"blk.{index}.{kind}"
            module.register_forward_pre_hook(lambda _, given, name=name: inputs.update({name: given[0]}))
    with torch.no_grad():
        out = original(torch.tensor([trace.token_ids]), output_hidden_states=True, output_attentions=True)
    # The last of its hidden states comes after the final norm.
    states = ["embeddings", *(f"blk.{index}.residual" for index in range(29)), "output_input"]
    wanted = inputs | dict(zip(states, out.hidden_states, strict=True))
    wanted |= {f"blk.{index}.pattern": pattern for index, pattern in enumerate(out.attentions)}
    assert len(wanted) == 121
    worst = 0
    for name, tensor in wanted.items():
        theirs = tensor[0].numpy()
        errors = np.abs(trace[name].reshape(theirs.shape) - theirs) / np.abs(theirs).max(-1, keepdims=True)
        assert errors.max() < 1e-3, name
        worst = max(worst, errors.max())
    print(f"largest difference, as a share of its row's largest value: {worst:.1e}")


@pytest.mark.oracle
def test_a_sliding_window_gives_transformers_attentions(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from recorded.variants import token_ids, write_folder

    folder, ids, seen = write_folder("sliding_window", tmp_path), token_ids()[:40], {}
    model = lamina.functional.load_model(folder, precision="exact")
    model(ids, research.with_patterns(model, seen.setdefault))
    original = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        attentions = original(torch.tensor(ids)[None], output_attentions=True).attentions
    assert_close(seen["blk.1.pattern"], attentions[1][0].numpy(), 1e-4)


@pytest.mark.slow
def test_a_model_on_a_mesh_is_refused(tiny, refused):
    with lamina.load(tiny[0], mesh={"tensor": 1}) as llm, refused("without a mesh"):
        research.run(llm, PROMPT)

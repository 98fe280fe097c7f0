"""Sliding windows and recurrent states, on the engine. `test_pools.py` has the scheduler alone."""

import dataclasses
import json
import random

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lamina
from families.cases import CASES
from lamina import Batch
from lamina import functional as F
from lamina.models.stores import FULL, STATE, Group
from lamina.research import LoRA
from lamina.runtime.setup import Setup
from runtime.engines import Steps, assert_drains, limit_steps, random_ids
from runtime.processes import run_python
from runtime.test_scheduling import SETTINGS

slow = pytest.mark.slow
WINDOWED, HYBRID, RECURRENT, ALL_WINDOWED = "gemma2", "lfm2", "mamba2", "phi3"
# Some tests count rows, which drafts would add to.
OPTIONS = {"max_tokens": 20, "seed": 3, "logprobs": True, "ignore_eos": True, "draft": False}
SIZES = {"context": 192, "max_sequences": 4}
IDS = random_ids(150)


@pytest.fixture(scope="module")
def models():
    loaded = {}

    def model(name, **options):
        key = name, *options.items()
        loaded[key] = loaded.get(key) or lamina.load(CASES[name].path, **SIZES | options)
        return loaded[key]

    yield model
    for llm in loaded.values():
        llm.close()


@pytest.fixture
def llm(models, name):
    yield (llm := models(name))
    llm.sequences.clear()
    llm.clear_prefix_cache()
    assert_drains(llm)


@pytest.fixture
def cold(models, name):
    return models(name, prefix_cache=False)


def on(*names):
    return pytest.mark.parametrize("name", names)


def cramped(name, spare, spill=0):
    """With steps of 32 tokens, and so many pages more than one long request needs in each group."""
    setup = Setup.open(CASES[name].path, SIZES)
    rooms = tuple(
        room._replace(
            pages=spare + (2 if room.group.recurrent else 6 if room.group.window else 12), spill_pages=spill
        )
        for room in setup.budget.rooms
    )
    budget = dataclasses.replace(setup.budget, rooms=rooms, step_tokens=32)
    return lamina.LLM(dataclasses.replace(setup, budget=budget))


@slow
@on(WINDOWED, HYBRID, RECURRENT, ALL_WINDOWED)
@pytest.mark.parametrize("seed", range(3))
def test_random_workloads_under_pressure(name, cold, monkeypatch, seed):
    draw, streams, results = random.Random(seed), [], []
    settings = [one for one in SETTINGS if "self_extend" not in one or name in (WINDOWED, ALL_WINDOWED)]
    with cramped(name, spare=2 * seed, spill=draw.choice([0, 3])) as llm:
        limit_steps(llm, draw.choice([7, 32]), monkeypatch)
        while len(results) < 25:
            if len(streams) < 8 and draw.random() < 0.5:
                earlier = [out.prompt_ids + out.token_ids for out, *_ in results]
                stem = draw.choice([IDS[: draw.randrange(150)], *earlier[-2:]])[:160]
                prompt = stem + [draw.randrange(128) for _ in range(draw.randint(1, 12))]
                options = OPTIONS | {"seed": draw.randrange(99)} | draw.choice(settings)
                streams.append((llm.stream(prompt, **options), prompt, options))
            stream, prompt, options = entry = draw.choice(streams or [(None,) * 3])
            if stream and draw.random() < 0.01:
                stream.close()
                streams.remove(entry)
            elif stream and (completion := next(stream).completion):
                results.append((completion, prompt, options))
                if len(results) % 4 == 0:
                    llm.clear_prefix_cache(draw.choice(results)[0])
                streams.remove(entry)
        for stream, *_ in streams:
            stream.close()
        assert_drains(llm)
    assert any(completion.timings.reused_tokens for completion, *_ in results)
    for completion, prompt, options in results:
        assert completion == cold.generate(prompt, **options)


@on(HYBRID, *(pytest.param(name, marks=slow) for name in (WINDOWED, RECURRENT)))
def test_a_turn_that_stopped_and_a_repeated_prompt_are_reused(llm, cold, name, monkeypatch):
    limit_steps(llm, 8, monkeypatch)
    limit_steps(cold, 8, monkeypatch)
    first = llm.generate(IDS[:40], **OPTIONS | {"ignore_eos": False}, regex="[a-z]{9}")
    assert first.stop_reason in ("eos", "turn")
    answered = IDS[:40] + first.token_ids
    for prompt, least in ([*answered, 1, 2], len(answered) - 3), (IDS[:40], 32):
        warm = llm.generate(prompt, **OPTIONS)
        assert warm == cold.generate(prompt, **OPTIONS) and warm.timings.reused_tokens >= least


@on(HYBRID, *(pytest.param(name, marks=slow) for name in (WINDOWED, RECURRENT)))
def test_one_completion_is_forgotten(llm, name, monkeypatch):
    limit_steps(llm, 8, monkeypatch)
    first = [llm.generate(prompt, **OPTIONS) for prompt in (IDS[:40], IDS[40:80])]
    llm.clear_prefix_cache(first[0])
    forgotten, kept = (llm.resume(one, 2).timings.reused_tokens for one in first)
    assert forgotten == 0 and kept >= 56


@slow
@on(WINDOWED, HYBRID, RECURRENT)
def test_a_shared_prefix_is_computed_once(llm, cold, name, monkeypatch):
    prompts = [[*IDS[:100], 256 + index, 1] for index in range(10)]
    wanted, steps = cold.generate_batch(prompts, **OPTIONS), Steps(monkeypatch)
    assert llm.generate_batch(prompts, **OPTIONS) == wanted
    assert steps.rows == 100 + 10 * 21

    steps, endings = Steps(monkeypatch), [random_ids(9, seed) for seed in range(5)]
    samples, scores = cold.generate(IDS[:101], n=6, **OPTIONS), cold.score(IDS[:101], endings)
    assert steps.rows == (100 + 6 * 20) + (100 + 5 * 9)
    assert samples[5] == cold.generate(IDS[:101], **vars(samples[5].settings))
    assert scores == [cold.score(IDS[:101], [ending])[0] for ending in endings]


@slow
@on(WINDOWED, HYBRID, RECURRENT, ALL_WINDOWED)
def test_a_saved_completion_goes_on(llm, cold, name, tmp_path, monkeypatch):
    first, whole = (cold.generate(IDS[:90], **OPTIONS | {"max_tokens": count}) for count in (20, 30))
    for index in range(2):  # from the cache, and then computed again
        llm.clear_prefix_cache()
        own = llm.generate(IDS[:90], **OPTIONS)
        if index:
            llm.clear_prefix_cache()
        llm.save(own, tmp_path / "state")
        llm.clear_prefix_cache()
        restored, steps = llm.restore(tmp_path / "state"), Steps(monkeypatch)
        assert (restored, llm.resume(restored, 10), steps.rows) == (first, whole, 10)


@slow
@on(WINDOWED, HYBRID, RECURRENT)
def test_sequences_fork_interleave_go_back_and_are_saved(llm, name, tmp_path):
    wanted, other = llm.logits(IDS), llm.logits([*IDS[:100], 7, 8])
    batch = Batch(IDS[:100], sequences=[0, 1])
    for own, theirs in zip(IDS[100:102], (7, 8), strict=True):
        batch.add(own, sequences=0).add(theirs, sequences=1)
    assert_array_equal(llm.decode(batch), [wanted[101], other[101]])
    llm.sequences.copy(0, 2)
    llm.sequences.save(0, tmp_path / "sequence")
    llm.sequences.restore(3, tmp_path / "sequence")
    for sequence in (0, 2, 3):
        assert_array_equal(llm.decode(Batch(IDS[102:], sequence))[0], wanted[-1])
    for length in (145, 60):
        llm.sequences.trim(0, length)
        assert_array_equal(llm.decode(Batch(IDS[length : length + 2]))[0], wanted[length + 1])


@slow
@on(WINDOWED, HYBRID, RECURRENT)
def test_a_batch_that_fails_changes_nothing(llm, name, monkeypatch, refused):
    def fail():
        raise lamina.LaminaError("stopped")

    wanted = llm.logits(IDS)
    with cramped(name, spare=5) as small:
        small.decode(Batch(IDS[:50]))
        Steps(monkeypatch, at=3, action=fail)
        with refused("stopped"):
            small.decode(Batch(IDS[:100]))
        assert_array_equal(small.decode(Batch(IDS[50:]))[0], wanted[-1])
        small.sequences.clear()
        assert_drains(small)


@slow
@on(WINDOWED)
def test_edits_under_a_window_are_those_of_a_cache_that_keeps_everything(llm, name, refused):
    """The functional layer's cache has one table, and frees nothing."""
    model, table, forward = llm.model, [range(12)], jax.jit(F.forward)
    _, cache = forward(model, model.empty_cache(12), F.MicroBatch.pack([F.Run(0, 0, IDS)], table))
    cache = model.move(cache, np.arange(75, 150), np.arange(4, 79), np.full(75, -71))
    wanted, _ = forward(model, cache, F.MicroBatch.pack([F.Run(0, 79, [5])], table))
    llm.decode(Batch(IDS))
    with refused("does not keep"):
        llm.sequences.trim(0, 4, 140)
    llm.sequences.trim(0, 4, 75)
    llm.sequences.shift(0, -71, start=75)
    assert_array_equal(llm.decode(Batch([5])), wanted)
    with refused("does not keep"):
        llm.sequences.trim(0, 10)


@on(HYBRID)
def test_what_a_state_cannot_do_is_refused(llm, name, refused):
    llm.decode(Batch([np.ones(llm.budget.width), *IDS[:7]]))
    with refused("shift", "recurrent"):
        llm.sequences.shift(0, 3)
    with refused("self_extend", "recurrent"):
        llm.generate(IDS, self_extend=2)
    for span in (2, 4), (5, None):
        with refused("does not keep"):
            llm.sequences.trim(0, *span)
    assert llm.sequences.positions(0) == list(range(8))
    with refused("recurrent state"):
        llm.model.take_slots(llm.model.empty_cache(1), [0])


@slow
@on(HYBRID, RECURRENT)
def test_no_program_copies_the_pool_of_states(name, tmp_path):
    with lamina.load(CASES[name].path, context=16, max_sequences=1024) as llm:
        for _ in range(2):
            llm.decode(Batch([1]))
        llm.sequences.save(0, tmp_path / "sequence")
        llm.sequences.restore(1, tmp_path / "sequence")
        programs = llm._engine.programs
        smallest = min(leaf.nbytes for leaf in programs.cache if leaf.size)
        assert {("read", STATE), ("write", STATE), ("take", STATE)} <= programs.compiler._compiled.keys()
        for key, program in programs.compiler._compiled.items():
            memory = program.memory_analysis()
            assert memory.temp_size_in_bytes < smallest, key
            assert memory.output_size_in_bytes - memory.alias_size_in_bytes < smallest, key


@slow
@on(WINDOWED, HYBRID)
def test_a_mesh_reuses_prefixes_and_trades_saves(cold, name, tmp_path):
    code = """
        import json, sys, lamina
        path, folder, prompt = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
        with lamina.load(path, mesh={"data": 2, "tensor": 2}, context=192, max_sequences=2) as llm:
            outs = llm.generate_batch([prompt] * 4, max_tokens=4, temperature=0, ignore_eos=True)
            llm.save(llm.resume(llm.restore(f"{folder}/one"), 4), f"{folder}/mesh")
        print(json.dumps([[out.token_ids, out.timings.reused_tokens] for out in outs]))
    """
    first = cold.generate(IDS[:65], max_tokens=4, temperature=0, ignore_eos=True)
    cold.save(first, tmp_path / "one")
    printed = run_python(code, CASES[name].path, tmp_path, IDS[:65], JAX_NUM_CPU_DEVICES=4)
    assert json.loads(printed.splitlines()[-1]) == [[first.token_ids, count] for count in (0, 0, 64, 64)]
    resumed = cold.resume(cold.restore(tmp_path / "mesh"), 4)
    assert (resumed.token_ids, resumed.timings.reused_tokens) == (cold.resume(first, 8).token_ids, 72)


def test_an_encoder_has_no_cache_and_gives_no_logits(refused):
    with lamina.load(CASES["bert"].path) as llm:
        llm.warm_up()
        assert llm.budget.cache_bytes == 0
        for call in (
            llm.generate,
            llm.logits,
            lambda ids: llm.score(ids, [ids]),
            lambda ids: llm.decode(Batch(ids)),
        ):
            with refused("encoder", "embed"):
                call([1, 2])


def test_the_budget_counts_windows_and_states(refused):
    def rooms(name, **options):
        budget = Setup.open(CASES[name].path, {"context": 1 << 16, "max_sequences": 2} | options).budget
        assert budget.cache_bytes <= options.get("cache_bytes", np.inf)
        return {room.group: room for room in budget.rooms}

    windowed, hybrid = rooms(WINDOWED), rooms(HYBRID)
    assert (windowed[FULL].pages, hybrid[FULL].pages, hybrid[STATE].pages) == (8192, 8192, 6)
    assert windowed[Group(24)].pages < 40 and list(rooms(RECURRENT)) == [STATE]
    least = 4096 * hybrid[FULL].page_bytes + 2 * hybrid[STATE].page_bytes
    assert [room.pages for room in rooms(HYBRID, cache_bytes=least).values()] == [4096, 2]
    with refused(least):
        rooms(HYBRID, cache_bytes=least - 1)


def test_large_states_get_a_slot_for_each_sequence(monkeypatch):
    monkeypatch.setattr("lamina.runtime.budget.DEFAULT_CPU_CACHE_BYTES", 1)
    assert Setup.open(CASES[RECURRENT].path, {"max_sequences": 5}).budget.rooms[0].pages == 6


@slow
def test_a_sequence_is_not_computed_again_under_other_adapters(refused, tmp_path):
    path = CASES[RECURRENT].path
    first, second = (LoRA.create(F.load_model(path), targets=["ssm_in"], key=key) for key in (0, 1))
    first.save(tmp_path / "a.gguf")
    with lamina.load(path, adapters={"a": tmp_path / "a.gguf"}, default_lora="a") as llm:
        llm.decode(Batch(IDS[:8]))
        llm.sequences.trim(0, 6)
        llm.adapters["a"] = second
        with refused("sequence 0"):
            llm.sequences.trim(0, 4)

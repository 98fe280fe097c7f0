"""Time by op."""

import pytest

import lamina
from lamina.runtime import profile as profiling
from lamina.runtime.profile import Profile
from runtime.processes import run_python
from tiny import write_tiny


def test_ops_have_their_names_and_counts(llm, tmp_path):
    llm.generate("hello", max_tokens=1)  # another model's programs must not be mistaken for this one's
    path = write_tiny(tmp_path / "shallow.gguf", type="Q4_0", layers=1, hidden=96)
    with lamina.load(path, context=64) as shallow, Profile() as profile:
        for prompt in ("a", "b"):
            shallow.generate(prompt, max_tokens=1, temperature=0)
    calls = {op.name: op.calls for op in profile.ops}
    assert calls["attention"] == 2 and calls["rms_norm"] == 6 and calls["sample"] >= 2
    assert calls["matmul 192x64 Q4_0"] == 2 and calls["matmul 272x64 Q4_0"] == 2
    assert sum(op.share for op in profile.ops) == pytest.approx(1)
    assert 0 < profile.seconds < profile.wall_seconds
    assert profile.ops == sorted(profile.ops, key=lambda op: -op.seconds)
    assert [line.split("  ")[0] for line in str(profile).splitlines()[1:-1]] == [
        op.name for op in profile.ops
    ]


def test_nested_and_overlapping_ops_are_counted_once():
    spans = [(0, 100), (10, 30), (20, 40), (90, 120), (200, 210), (202, 204)]
    events = [profiling._Event("op", ("program", 0), ("device", 0), *span) for span in spans]
    profiling._share_out(events)
    assert [event.own for event in events] == [60, 10, 20, 30, 8, 2]


def test_one_profile_at_a_time_and_an_error_ends_it(refused):
    with Profile(), refused("cannot profile"), Profile():
        pass
    with pytest.raises(KeyError), Profile():
        raise KeyError
    with Profile() as profile:
        pass
    assert "no ops" in repr(profile)


@pytest.mark.slow
def test_a_mesh(path):
    code = """
        import sys, lamina
        from lamina.runtime.profile import Profile
        llm = lamina.load(sys.argv[1], mesh={"tensor": 2})
        with Profile() as profile:
            llm.generate("hello", max_tokens=1, temperature=0)
        calls = {op.name: op.calls for op in profile.ops}
        print(calls["attention"], calls["matmul 128x64 Q8_0"], "collectives" in calls)
    """
    assert run_python(code, path, JAX_NUM_CPU_DEVICES=2) == "2 2 True"

"""Lamina as a guest in someone's process."""

import sys

import pytest

from runtime.processes import run_python
from tiny import write_tiny


def test_importing_starts_no_back_end_and_changes_no_setting():
    code = """
        import os, sys, threading
        import lamina
        assert "jax" not in sys.modules

        import jax
        from jax._src import xla_bridge
        settings, environment = dict(jax.config.values), dict(os.environ)
        [getattr(lamina, name) for name in lamina.__all__]
        import lamina.cli, lamina.evals.speed, lamina.functional
        assert {name: jax.config.values[name] for name in settings} == settings
        assert dict(os.environ) == environment
        print(xla_bridge.backends_are_initialized(), threading.active_count())
    """
    assert run_python(code) == "False 1"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_ten_loads_hold_the_memory_of_one(tmp_path):
    code = """
        import gc, mmap, pathlib, sys, threading, lamina

        def resident():
            return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

        def load():
            llm = lamina.load(sys.argv[1], context=64)
            llm.generate("h", max_tokens=2, ignore_eos=True)
            return llm

        gc.disable()  # the memory must come back at once, not at some later collection
        llm, closed = load(), []
        one, size = resident(), llm.budget.weight_bytes
        for keep in (True, False):
            idle, busy = [], []
            for _ in range(10):
                if keep:
                    llm.close()
                    closed.append(llm)
                del llm
                idle.append(resident())
                llm = load()
                busy.append(resident())
            print((max(busy) - one) / size, (min(busy) - min(idle)) / size)
        assert threading.active_count() == 2
    """
    path = write_tiny(tmp_path / "wide.gguf", layers=1, width=512, hidden=16384)
    closing, dropping = run_python(code, path).splitlines()
    for line in (closing, dropping):
        growth, freed = map(float, line.split())
        assert growth < 0.5
        assert freed > 0.8


FORKING = """
        import multiprocessing, os, signal, sys, lamina

        def in_child(use):
            def report():
                signal.alarm(30)
                try:
                    use()
                    print("done")
                except lamina.LaminaError as error:
                    print("refused" if "spawn" in str(error) else error)

            child = multiprocessing.get_context("fork").Process(target=report)
            child.start()
            child.join()
            assert child.exitcode == 0, child.exitcode
"""


def test_a_forked_child_gets_an_error(path):
    code = """
        import atexit, time
        from lamina.functional import load_model
        from lamina.runtime.programs import Programs

        llm = lamina.load(sys.argv[1])
        before = llm.generate("h", max_tokens=4, seed=0)
        run = Programs.run
        Programs.run = lambda *arguments: (time.sleep(0.05), run(*arguments))[1]  # keeps the stream going
        unstarted, begun = llm.stream("h"), llm.stream("h", ignore_eos=True)
        next(begun)
        in_child(lambda: llm.generate("h"))
        in_child(lambda: llm.logits([1]))
        in_child(lambda: llm.model([1]))
        in_child(lambda: lamina.load(sys.argv[1]))
        in_child(lambda: load_model(sys.argv[1]))
        in_child(lambda: list(unstarted))
        in_child(lambda: list(begun))
        in_child(lambda: llm.tokenizer.encode("hello"))
        in_child(llm.close)

        # Exit handlers must not wait for the parent's threads. After them, JAX's own teardown may crash.
        if not (pid := os.fork()):
            signal.alarm(30)
            atexit._run_exitfuncs()
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0

        begun.close()
        assert llm.generate("h", max_tokens=4, seed=0) == before
    """
    assert run_python(FORKING + code, path).split() == ["refused"] * 7 + ["done"] * 2


def test_a_fork_is_fine_until_jax_has_started(path):
    code = """
        import jax
        in_child(lambda: lamina.load(sys.argv[1]).generate("h", max_tokens=1))
        jax.numpy.ones(3).sum().block_until_ready()
        in_child(lambda: lamina.load(sys.argv[1]).generate("h", max_tokens=1))
    """
    assert run_python(FORKING + code, path).split() == ["done", "refused"]


@pytest.mark.slow
def test_the_disk_cache(path, tmp_path):
    code = """
        import sys, jax, lamina
        from lamina_ops.native import compiler

        built = set()

        def watch(owner, name):
            original = getattr(owner, name)
            setattr(owner, name, lambda *arguments: (built.add(name), original(*arguments))[1])

        watch(compiler, "optimize")
        watch(jax.stages.Lowered, "compile")
        out = lamina.load(sys.argv[1]).generate("h", max_tokens=4, seed=0, logprobs=True)
        print(out.logprobs, sorted(built), sep=";")
    """

    def run(folder):
        return run_python(code, path, LAMINA_CACHE_DIR=folder).split(";")

    result, built = run(folder := tmp_path / "cache")
    assert "compile" in built
    assert run(folder) == [result, "[]"]

    entries = {entry: entry.read_bytes() for entry in folder.glob("*/*")}
    for index, (entry, content) in enumerate(entries.items()):
        entry.write_bytes([b"", content[:-9], content[:99] + content[:98:-1]][index % 3])
    assert run(folder) == [result, built]
    assert set(folder.glob("*/*")) == set(entries)

    assert run(path / "cache") == [result, built]  # under a file, where not even root can write


@pytest.mark.parametrize(
    "ending",
    [
        "llm.generate('h', max_tokens=2)",
        "stream = llm.stream('h', ignore_eos=True); next(stream)",
    ],
)
def test_a_clean_exit_with_the_model_open(path, ending):
    code = f"import sys, lamina; llm = lamina.load(sys.argv[1]); {ending}; print('end')"
    assert run_python(code, path) == "end"


@pytest.mark.slow
def test_jax_s_own_cache_and_mesh_do_no_harm(path, tmp_path):
    code = """
        import sys, jax, lamina
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.set_mesh(jax.make_mesh((2,), ("mine",)))
        print(lamina.load(sys.argv[1]).generate("hi", max_tokens=1, temperature=0).token_ids)
    """
    shared = {"JAX_COMPILATION_CACHE_DIR": tmp_path / "jax", "JAX_NUM_CPU_DEVICES": 2}
    first, second = (run_python(code, path, LAMINA_CACHE_DIR=tmp_path / name, **shared) for name in "ab")
    assert first == second != ""

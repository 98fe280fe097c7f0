"""The container: what goes in comes out, and nothing else does."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from lamina import LaminaError
from lamina.saving import checkpointer, read, write
from runtime.processes import run_python

RECORDED = Path(__file__).parents[1] / "recorded" / "save-v1"
RECORD = {"tokens": [1, 2, 2**40], "text": "né 🦒\n\ud800", "top_p": float("inf"), "seed": None}
ARRAYS = {
    "layers": [
        {"keys": np.arange(12, dtype=np.int8).reshape(3, 4).T, "scales": np.array([0.5, -0.0], np.float16)},
        {
            "keys": np.array([[1.5, np.nan]], ml_dtypes.bfloat16),
            "scales": np.zeros((0, 4), ml_dtypes.bfloat16),
        },
    ],
    "key": (np.array([7, 2**32 - 1], np.uint32), np.array(2**40), np.zeros(3, bool)),
    "a/b.c": [],
    "nothing": None,
}


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for array, wanted in zip(jax.tree.leaves(found), map(np.asarray, jax.tree.leaves(expected)), strict=True):
        assert isinstance(array, np.ndarray)
        assert (array.dtype, array.shape, array.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())


def put(path, number):
    write(path, "sequence", "model", {"number": number}, [np.full(100, number)])


def number_in(path):
    record, (array,) = read(path, "sequence", "model")
    assert (array == record["number"]).all()
    return record["number"]


@pytest.fixture
def saved(tmp_path):
    put(tmp_path / "save", 1)
    return tmp_path / "save"


@pytest.mark.parametrize("arrays", [ARRAYS, [jnp.arange(4, dtype=jnp.bfloat16)], {}, [np.zeros(0, np.int8)]])
def test_a_round_trip(tmp_path, arrays):
    write(tmp_path / "new" / "save", "sequence", "model", RECORD, arrays)
    record, found = read(str(tmp_path / "new" / "save"), "sequence", "model")
    assert record == RECORD
    assert_same(found, arrays)


def test_version_1_still_opens():
    record, found = read(RECORDED / "state", "sequence", "model")
    assert record == RECORD
    assert_same(found, ARRAYS)


def test_what_is_not_this_models_is_refused(saved, refused):
    with refused("another model", "other"):
        read(saved, "sequence", "other")
    with refused("'sequence'", "'batch'"):
        read(saved, "batch", "model")
    with refused("missing"):
        read(saved / "absent", "sequence", "model")
    with refused("not a Lamina save"):
        read(saved.parent, "sequence", "model")
    for path in (None, "", "gs://bucket/save"):
        with refused("folder"):
            put(path, 1)
    manifest = saved / "lamina.jsonl"
    manifest.write_bytes(manifest.read_bytes().replace(b'"version": 1', b'"version": 2'))
    with refused("version 2", "upgrade"):
        number_in(saved)


def test_any_damage_is_refused_or_harmless(saved, refused):
    rng = random.Random(0)
    for file in [file for file in saved.rglob("*") if file.is_file()]:
        whole = file.read_bytes()
        places = (
            range(len(whole)) if file.parent == saved else rng.sample(range(len(whole)), min(len(whole), 8))
        )
        for place in places:
            flipped = bytearray(whole)
            flipped[place] ^= 1 << rng.randrange(8)
            file.write_bytes(flipped)
            try:
                assert number_in(saved) == 1
            except LaminaError as error:
                assert str(error).isprintable()
        for length in {0, len(whole) // 2} - {len(whole)}:
            file.write_bytes(whole[:length])
            with refused("damaged"):
                number_in(saved)
        file.unlink()
        with refused(file.name):
            number_in(saved)
        file.write_bytes(whole)
    assert number_in(saved) == 1


def test_only_a_save_is_replaced(saved, refused):
    (saved / "notes.txt").write_text("mine")
    put(saved, 2)
    assert number_in(saved) == 2 and len(list(saved.iterdir())) == 3
    with refused("is a file"):
        put(saved / "notes.txt", 3)
    with refused("cannot save"):
        put(saved / "notes.txt" / "save", 3)
    with refused("neither empty"):
        put(saved.parent, 3)
    with refused("will not replace"):
        write(saved, "weights", "model", {}, [])
    (saved / "lamina.jsonl").write_text("also mine")
    with refused("header"):
        put(saved, 3)
    assert [(saved / name).read_text() for name in ("notes.txt", "lamina.jsonl")] == ["mine", "also mine"]


def test_a_failed_write_leaves_the_old_save(saved, refused, monkeypatch):
    def full(folder, arrays):
        raise OSError(28, "No space left on device")

    with refused("type set"):
        write(saved, "sequence", "model", {"bad": {1}}, [np.ones(1)])
    monkeypatch.setattr(checkpointer, "store", full)
    with refused("No space left"):
        put(saved, 2)
    assert number_in(saved) == 1 and len(list(saved.iterdir())) == 2


def test_every_stage_of_a_write_is_the_old_save_or_the_new(saved, monkeypatch):
    stages = []

    def copying(function):
        def copied(*arguments, **keywords):
            stages.append(shutil.copytree(saved, saved.with_name(f"stage-{len(stages)}")))
            return function(*arguments, **keywords)

        return copied

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        put(saved, 2)
    numbers = [number_in(stage) for stage in stages]
    assert numbers == sorted(numbers) and set(numbers) == {1, 2}
    (stages[1] / "lamina.jsonl").unlink()  # as a first write leaves it, if it is killed
    put(stages[1], 3)
    assert number_in(stages[1]) == 3 and len(list(stages[1].iterdir())) == 2


def test_threads_may_share_a_path(saved):
    def work(number):
        put(saved, number)
        return number_in(saved)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(8))) <= set(range(8))


def test_it_is_quiet_and_works_in_an_event_loop(tmp_path):
    code = """
        import asyncio, logging, os, sys, numpy as np
        from lamina.saving import read, write
        assert "orbax.checkpoint" not in sys.modules
        os.dup2(1, 2)

        async def main():
            write(sys.argv[1], "sequence", "model", {}, [np.ones(2)])
            assert not logging.root.handlers
            logging.basicConfig(level=logging.INFO)
            write(sys.argv[1], "sequence", "model", {}, [np.ones(3)])
            print(read(sys.argv[1], "sequence", "model")[1][0].sum())

        asyncio.run(main())
    """
    assert run_python(code, tmp_path / "save", JAX_PLATFORMS="cpu") == "3.0"


@pytest.mark.slow
def test_a_kill_at_any_moment(saved):
    code = """if True:
        import itertools, sys, numpy as np
        from lamina.saving import write
        for number in itertools.count():
            write(sys.argv[1], "sequence", "model", {"number": number}, [np.full(100, number)])
            print(flush=True)
    """
    rng = random.Random(0)
    for _ in range(12):
        with subprocess.Popen([sys.executable, "-c", code, saved], stdout=subprocess.PIPE) as writer:
            assert writer.stdout.readline()
            time.sleep(rng.uniform(0, 0.1))
            writer.kill()
        assert number_in(saved) >= 0


@pytest.mark.slow
def test_two_processes_save_and_fail_together(tmp_path):
    code = """
        import json, sys, jax, numpy as np, lamina
        from lamina.saving import read, write
        jax.distributed.initialize(sys.argv[2], num_processes=2, process_id=int(sys.argv[3]))
        split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ["x"]), jax.P("x"))
        array = jax.make_array_from_callback((4,), split, lambda index: np.arange(4)[index])
        for number in range(2):
            write(sys.argv[1] + "/save", "sequence", "model", {"number": number}, [array])
        record, (found,) = read(sys.argv[1] + "/save", "sequence", "model")
        try:
            write(sys.argv[1], "sequence", "model", {}, [])
        except lamina.LaminaError:
            print(json.dumps([record, found.tolist()]))
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor(2) as pool:
        for output in pool.map(lambda index: run_python(code, tmp_path, address, index), range(2)):
            assert json.loads(output.splitlines()[-1]) == [{"number": 1}, [0, 1, 2, 3]]

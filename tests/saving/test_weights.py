"""Saved weights open as their source does, and fingerprints tell models apart."""

import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import jax
import numpy as np
import pytest

import lamina
from blocks import TYPES, Type, random_blocks
from lamina.loading import non_finite_tensors, open_checkpoint
from lamina.models import weights
from lamina.models.blueprint import Blueprint
from lamina.models.families import outline
from lamina.runtime.setup import Setup
from lamina.saving import checkpointer, fingerprint, write
from lamina.saving import weights as writer
from lamina_ops import Backend
from runtime.processes import run_python
from tiny import write_tiny

RECORDED = Path(__file__).parents[1] / "recorded" / "save-v1"


def rewritten(source, path, types):
    """A GGUF file of the source, in which the tensors named in `types` have seeded blocks of those types."""
    checkpoint, file = open_checkpoint(source), gguf.GGUFWriter(path, "llama")
    file.kv_data[0].clear()
    for key, value in checkpoint.metadata.items():
        file.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in checkpoint.tensors.items():
        type = types.get(name, tensor.type)
        blocks = random_blocks(type, *tensor.shape) if name in types else tensor.read()
        file.add_tensor(name, blocks, raw_dtype=type)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path


def bits(source, backend=None, **options):
    blueprint = Blueprint(open_checkpoint(source, **options), backend or Backend())
    return [
        np.asarray(leaf).tobytes()
        for leaf in jax.tree.leaves(weights.load_weights(outline(blueprint), blueprint))
    ]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    plain = write_tiny(folder / "plain.gguf", type="Q8_0", layers=1, width=256, hidden=768)
    types = {
        "blk.0.ffn_down.weight": Type.IQ2_XS,
        "blk.0.ffn_up.weight": Type.IQ3_S,
        "output.weight": Type.Q6_K,
    }
    return rewritten(plain, folder / "mixed.gguf", types)


@pytest.fixture(scope="module")
def saved(source):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "MIN_PART_BYTES", 200_000)
        patch.setattr(writer, "RUNS_AT_ONCE", 3)
        Setup.open(source, {}).save_weights(source.with_name("saved"))
    return source.with_name("saved")


def test_it_opens_like_its_source(source, saved):
    before, after = open_checkpoint(source), open_checkpoint(saved)
    assert after.metadata == before.metadata and list(after.tensors) == list(before.tensors)
    assert (
        len(after.files) > 2 and fingerprint(after) == fingerprint(before) and not non_finite_tensors(after)
    )
    for name, tensor in before.tensors.items():
        np.testing.assert_array_equal(after.tensors[name].read(), tensor.read())
    with lamina.load(source) as first, lamina.load(saved) as second:
        np.testing.assert_array_equal(first.logits("hello"), second.logits("hello"))


@pytest.mark.parametrize("implementation", ["xla", "gpu-wgmma", "tpu"])
def test_any_back_end(source, saved, implementation):
    assert bits(saved, Backend(implementation)) == bits(source, Backend(implementation))


def test_grid_types_are_not_repacked_again_unless_the_layout_has_changed(source, saved, monkeypatch):
    expected, types, write_rows = bits(source), set(), weights.QuantizedMatrix.write_rows

    def noted(words, first, rows, type):
        types.add(type)
        write_rows(words, first, rows, type)

    monkeypatch.setattr(weights.QuantizedMatrix, "write_rows", noted)
    assert bits(saved) == expected and Type.IQ2_XS not in types
    monkeypatch.setattr(weights, "layout_name", lambda type: "a later one")
    assert bits(saved) == expected and Type.IQ2_XS in types


@pytest.mark.slow
@pytest.mark.parametrize("type", TYPES, ids=lambda type: type.name)
def test_every_type(source, tmp_path, type):
    file = rewritten(source, tmp_path / "a.gguf", {"blk.0.ffn_down.weight": type, "output.weight": type})
    Setup.open(file, {}).save_weights(tmp_path / "saved")
    assert bits(tmp_path / "saved") == bits(file)


def test_quantize_and_overrides_are_kept_and_the_file_may_be_gone(tmp_path):
    options = {"quantize": "Q4_0", "overrides": {"llama.rope.freq_base": 500.0}}
    file = write_tiny(tmp_path / "a.gguf")
    setup, expected = Setup.open(file, options), bits(file, **options)
    file.unlink()
    setup.save_weights(tmp_path / "saved")
    again = Setup.open(tmp_path / "saved", {})
    for _ in range(2):  # the second time, the files that it reads are those that the first removed
        again.save_weights(tmp_path / "saved")
    assert bits(tmp_path / "saved") == expected
    assert fingerprint(open_checkpoint(tmp_path / "saved")) == setup.fingerprint


def test_a_rewritten_source_is_refused(tmp_path, refused):
    setup = Setup.open(write_tiny(tmp_path / "a.gguf"), {})
    write_tiny(tmp_path / "a.gguf", layers=1)
    with refused("a.gguf has changed"):
        setup.save_weights(tmp_path / "saved")


def test_damage_is_refused(saved, tmp_path, refused):
    copy = shutil.copytree(saved, tmp_path / "copy")
    for part in open_checkpoint(copy).files:
        whole = part.read_bytes()
        part.write_bytes(bytes([whole[0] ^ 1]) + whole[1:])
        with refused("fails its checksum"):
            for tensor in open_checkpoint(copy).tensors.values():
                for grid in (tensor.blocks, *tensor.repacked.values()):
                    grid.read(range(grid.rows))
        part.write_bytes(whole[:-1])
        with refused("truncated"):
            lamina.load(copy)
        part.unlink()
        with refused("missing"):
            lamina.load(copy)
        part.write_bytes(whole)
    part = open_checkpoint(copy).files[0]
    part.write_bytes(bytes(part.stat().st_size))
    with refused("the tensor", "fails its checksum"):
        lamina.load(copy)
    write(tmp_path / "sequence", "sequence", "model", {}, [])
    with refused("'sequence', not 'weights'"):
        lamina.load(tmp_path / "sequence")


def test_orbax_restores_a_part(saved, tmp_path):
    part = open_checkpoint(saved).files[0]
    assert checkpointer.restore(part.parents[1])["bytes"].tobytes() == part.read_bytes()
    assert checkpointer.store_mappable(tmp_path / "zeros", np.zeros(9, np.uint8)).read_bytes() == bytes(9)


def test_the_tokenizer_opens_without_jax(saved):
    code = """
        import sys, lamina
        print(lamina.Tokenizer.load(sys.argv[1]).encode("hello"), "jax" in sys.modules)
    """
    assert run_python(code, saved) == "[266] False"


def test_version_1_still_opens_and_has_the_same_fingerprint(tmp_path):
    file = rewritten(RECORDED / "weights", tmp_path / "a.gguf", {})
    assert bits(RECORDED / "weights") == bits(file)
    for model in (RECORDED / "weights", file):
        assert fingerprint(open_checkpoint(model)) == "a88f200b9e8a347438ec43edf45764d5"


def test_any_mesh(source, saved):
    code = """
        import sys, jax, numpy as np
        from lamina.runtime.setup import Setup
        for mesh in [{"tensor": 2}, {"tensor": 4}, {"tensor": 8}, {"data": 2, "tensor": 2}]:
            models = [Setup.open(path, {"mesh": mesh}).load_weights() for path in sys.argv[1:3]]
            print(all(map(np.array_equal, *map(jax.tree.leaves, models))))
        Setup.open(sys.argv[1], {"mesh": mesh}).save_weights(sys.argv[3])
    """
    from_mesh = saved.with_name("from-mesh")
    assert run_python(code, source, saved, from_mesh, JAX_NUM_CPU_DEVICES=8).split() == ["True"] * 4
    assert bits(from_mesh) == bits(source)


@pytest.mark.slow
def test_each_of_two_processes_reads_its_half(tmp_path):
    code = """
        import json, sys, jax, lamina
        from lamina.loading.saved.weights import Grid
        from lamina.runtime.setup import Setup
        jax.distributed.initialize(sys.argv[3], num_processes=2, process_id=int(sys.argv[4]))
        Setup.open(sys.argv[1], {"mesh": {"tensor": 2}}).save_weights(sys.argv[2])
        chunks, checked = set(), Grid._checked
        Grid._checked = lambda grid, *chunk: chunks.add(chunk) or checked(grid, *chunk)
        with lamina.load(sys.argv[2], mesh={"tensor": 2}, precision="exact") as llm:
            print(json.dumps([sum(chunk[3] for chunk in chunks), llm.logits([5, 6]).tolist()]))
    """
    file = write_tiny(tmp_path / "a.gguf", type="Q8_0", width=256, hidden=512)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda i: run_python(code, file, tmp_path / "saved", address, i), range(2)))
    tensors = open_checkpoint(file).tensors.values()
    with lamina.load(file, precision="exact") as llm:
        for output in outputs:
            size, logits = json.loads(output.splitlines()[-1])
            assert size == sum(tensor.nbytes // len(tensor.shape) for tensor in tensors)  # vectors are whole
            np.testing.assert_allclose(logits, llm.logits([5, 6]), atol=1e-3, rtol=0)


def test_fingerprints(tmp_path):
    def of(name, options=None, **changes):
        return fingerprint(open_checkpoint(write_tiny(tmp_path / f"{name}.gguf", **changes), **options or {}))

    def nudge(name, index):
        def edit(tensors):
            tensors[name].flat[index] += 1e-3

        return edit

    same = {
        of("a"),
        of("split", split=3),
        of("named", metadata={"general.name": "b", "tokenizer.chat_template": "x"}),
    }
    others = [
        of("seed", seed=1),
        of("type", type="Q8_0"),
        of("q4", {"quantize": "Q4_0"}),
        of("q5", {"quantize": "Q5_0"}),
        of("seed-q4", {"quantize": "Q4_0"}, seed=1),
        of("rope", {"overrides": {"llama.rope.freq_base": 500.0}}),
        of("new-token", edit=nudge("token_embd.weight", -1)),
        of("norm", edit=nudge("blk.1.ffn_norm.weight", 30)),
        of("one-matrix", edit=nudge("blk.1.attn_v.weight", slice(None))),
    ]
    assert len(same) == 1 and len(same | set(others)) == 1 + len(others)

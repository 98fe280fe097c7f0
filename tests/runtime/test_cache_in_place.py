"""No program copies the pool, whatever its type."""

import pytest

import lamina
from lamina import Batch
from tiny import write_tiny


@pytest.mark.slow
@pytest.mark.parametrize("kv_cache", ["f16", "bf16", "q8_0/q4_0"])
def test_no_program_needs_a_copy_of_the_pool(tmp_path, kv_cache):
    path = write_tiny(tmp_path / "tiny.gguf", type="Q8_0", layers=1, heads=2, head_size=64)
    # The pool must be so large that even its scales outweigh a program's own work.
    with lamina.load(path, kv_cache=kv_cache, max_sequences=256) as llm:
        llm.decode(Batch([1]))
        llm.sequences.copy(0, 1)
        llm.sequences.shift(1, 3)
        llm.sequences.save(1, tmp_path / "sequence")
        llm.sequences.restore(1, tmp_path / "sequence")
        programs = llm._engine.programs
        smallest = min(leaf.nbytes for leaf in programs.cache if leaf.size)
        assert len(programs.compiler._compiled) == 6
        for name, program in programs.compiler._compiled.items():
            memory = program.memory_analysis()
            assert memory.temp_size_in_bytes < smallest, name
            assert memory.output_size_in_bytes - memory.alias_size_in_bytes < smallest, name

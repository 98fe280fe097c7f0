"""Converted files in Lamina, and in llama.cpp's programs from $LLAMA_CPP_BIN."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

import lamina
from lamina.loading.quantize import WRITABLE_TYPES
from tiny import write_tiny


def llama_cpp(name, *arguments):
    program = Path(os.environ.get("LLAMA_CPP_BIN", "."), name)
    if not program.exists():
        pytest.skip(f"{name} is not in $LLAMA_CPP_BIN")
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done


@pytest.mark.hub
def test_the_file_gives_the_bits_of_the_folder(smol_folder, tmp_path):
    path, results = lamina.convert(smol_folder, tmp_path / "smol.gguf", quantize="Q8_0"), []
    for source, options in ((path, {}), (smol_folder, {"quantize": "Q8_0"})):
        with lamina.load(source, context=64, **options) as llm:
            ids = llm.tokenizer.apply_chat([{"role": "user", "content": "Is 1234567 né 🦒?"}])
            results.append((ids, llm.logits(ids).tobytes(), llm.chat_defaults))
    assert results[0] == results[1]


@pytest.mark.oracle
@pytest.mark.parametrize("type", WRITABLE_TYPES)
def test_llama_cpp_runs_every_type(tmp_path, type):
    source = write_tiny(tmp_path / "tiny.gguf", width=256, hidden=256, layers=1)
    path = lamina.convert(source, tmp_path / "ours.gguf", quantize=type)
    logits = []
    for model in (path, write_tiny(tmp_path / "theirs.gguf", type=type, width=256, hidden=256, layers=1)):
        llama_cpp(
            "llama-debug", "-m", model, "-p", "hi", "-t", 1, "--save-logits", "--logits-output-dir", tmp_path
        )
        logits.append(np.fromfile(tmp_path / f"llamacpp-{model.stem}.bin", np.float32))
    assert logits[0].std() > 0
    np.testing.assert_array_equal(*logits)


@pytest.mark.oracle
def test_llama_cpp_reads_smol_as_it_does_its_own_converters_file(smol_folder, shared_data, tmp_path):
    llama_cpp("llama-perplexity", "--version")
    if "LLAMA_CPP_SOURCE" not in os.environ or not importlib.util.find_spec("torch"):
        pytest.skip("needs torch, and LLAMA_CPP_SOURCE set to the folder of convert_hf_to_gguf.py")
    script, theirs = Path(os.environ["LLAMA_CPP_SOURCE"], "convert_hf_to_gguf.py"), tmp_path / "theirs.gguf"
    subprocess.run(
        [sys.executable, script, smol_folder, "--outfile", theirs, "--outtype", "q8_0"], check=True
    )
    ours, text = lamina.convert(smol_folder, tmp_path / "ours.gguf", quantize="Q8_0"), tmp_path / "text"
    text.write_bytes(b"".join((shared_data / "evals/wiki.test.raw").read_bytes().splitlines(True)[:200]))

    def read(path):
        ids = llama_cpp("llama-tokenize", "-m", path, "-f", text, "--ids", "--log-disable").stdout
        done = llama_cpp(
            "llama-perplexity", "-m", path, "-f", text, "-c", 64, "-b", 64, "--chunks", 2, "-t", 1
        )
        types = {key: field.types for key, field in gguf.GGUFReader(path).fields.items()}
        return ids, float(re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)[1]), types

    (ids, perplexity, types), expected = read(ours), read(theirs)
    assert len(ids) > 10_000 and (ids, perplexity) == expected[:2]
    shared = types.keys() & expected[2].keys()
    assert {"general.file_type", "tokenizer.ggml.token_type"} <= shared
    assert {key: types[key] for key in shared} == {key: expected[2][key] for key in shared}

import os
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

import lamina
from lamina import research
from lamina.cli import main
from tiny import BOS, write_tiny

TEXT = "".join(np.random.default_rng(0).choice(list("etaoin shrdlu ,.\n"), 400))


def tensors_of(path):
    return {tensor.name: tensor.data.ravel() for tensor in gguf.GGUFReader(path).tensors}


def test_it_sums_what_each_weight_reads(llm, tiny):
    matrix = research.importance_matrix(llm, TEXT, chunk_tokens=16, chunks=3, output_matrix=True)
    ids = llm.tokenizer.encode(TEXT)[:48]
    x = tiny[1]["token_embd.weight"][ids].astype(np.float64)
    x = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * tiny[1]["blk.0.attn_norm.weight"]
    np.testing.assert_allclose(matrix.squares["blk.0.attn_k.weight"], (x * x).sum(0), rtol=1e-5)
    np.testing.assert_allclose(matrix.sums["blk.0.attn_k.weight"], x.sum(0), atol=1e-4)
    hidden = np.vstack([research.run(llm, ids[at : at + 16], "*.mlp")["blk.1.mlp"] for at in (0, 16, 32)])
    np.testing.assert_allclose(matrix.squares["blk.1.ffn_down.weight"], (hidden**2).sum(0), rtol=1e-4)
    columns = {name: w.shape[1] for name, w in tiny[1].items() if w.ndim == 2 and "embd" not in name}
    assert {name: len(squares) for name, squares in matrix.squares.items()} == columns


def test_the_command_writes_the_same(llm, tiny, tmp_path, capsys):
    text, out = tmp_path / "text.txt", tmp_path / "imatrix.gguf"
    text.write_text(TEXT, "utf-8-sig")
    flags = ["--out", str(out), "--chunk-tokens", "16", "--chunks", "3", "--precision", "exact"]
    main(["imatrix", str(tiny[0]), str(text), *flags])
    assert "14 weights, over 3 chunks of 16 tokens" in capsys.readouterr().out
    written, matrix = tensors_of(out), research.importance_matrix(llm, TEXT, chunk_tokens=16, chunks=3)
    for name, squares in matrix.squares.items():
        np.testing.assert_array_equal(written[f"{name}.in_sum2"], squares.astype(np.float32))
        assert written[f"{name}.counts"] == [48]
    (tmp_path / "latin.txt").write_bytes(b"caf\xe9 noir")
    for arguments, words in [
        ([text, *flags], "the file exists"),
        ([text, "--out", tiny[0], "--overwrite"], "will not overwrite"),
        ([tmp_path / "none.txt", *flags, "--overwrite"], "none.txt: cannot read"),
        ([tmp_path / "latin.txt", *flags, "--overwrite"], "at byte 3"),
    ]:
        with pytest.raises(SystemExit, match=words):
            main(["imatrix", str(tiny[0]), *map(str, arguments)])


def test_bad_input_is_named(llm, refused):
    with refused("has 2 tokens", "needs 512"):
        research.importance_matrix(llm, "ab")
    with refused("2048", "1024"):
        research.importance_matrix(llm, TEXT, chunk_tokens=2048)
    with refused("did you mean chunks"):
        research.importance_matrix(llm, TEXT, chunk=2)


@pytest.mark.oracle
@pytest.mark.parametrize("tied_with_bos", [False, True])
def test_beside_llama_cpp(tmp_path, tied_with_bos):
    def llama(program, *arguments):
        path = Path(os.environ.get("LLAMA_CPP_BIN", "."), f"llama-{program}")
        if not path.is_file():
            pytest.skip(f"{path.name} is not in $LLAMA_CPP_BIN")
        done = subprocess.run([path, *map(str, arguments)], capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, done.stderr[-1000:]

    metadata = {"tokenizer.ggml.add_bos_token": tied_with_bos, "tokenizer.ggml.bos_token_id": BOS}
    model = write_tiny(tmp_path / "tiny.gguf", width=256, hidden=256, tied=tied_with_bos, metadata=metadata)
    text, ours, theirs = (tmp_path / name for name in ("text.txt", "ours.gguf", "theirs.gguf"))
    text.write_text(TEXT * 3)
    flags = ["-c", 256, "-b", 256, "-t", 1, "--chunks", 3, "--process-output", "-ctk", "f32", "-ctv", "f32"]
    llama("imatrix", "-m", model, "-f", text, "-o", theirs, "-fa", "off", *flags)
    with lamina.load(model, precision="exact") as llm:
        research.importance_matrix(llm, TEXT * 3, chunk_tokens=256, chunks=3, output_matrix=True).save(ours)
    written = tensors_of(ours)
    wanted = {name: values for name, values in tensors_of(theirs).items() if not name.endswith(".stats")}
    # An older llama-imatrix has no plain sums, and skips an output matrix that is tied.
    always = {name for name in written if not name.endswith(".in_sum") and "token_embd" not in name}
    assert always <= wanted.keys() <= written.keys()
    for name, values in wanted.items():
        np.testing.assert_allclose(written[name], values, rtol=1e-3, atol=0.01, err_msg=name)

    # llama-quantize cannot make this type without an importance matrix.
    for matrix in (ours, theirs):
        llama("quantize", "--imatrix", matrix, model, matrix.with_suffix(".out"), "Q2_K_S", 1)
    a, b = (tensors_of(matrix.with_suffix(".out"))["blk.1.ffn_up.weight"] for matrix in (ours, theirs))
    assert (a == b).mean() > 0.99

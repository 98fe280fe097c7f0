import io
import json
import sys

import numpy as np
import pytest

import lamina
from lamina.cli import main
from tiny import BOS, IM_END, TOKENS, write_tiny

OPTIONS = {"max_tokens": 12, "seed": 3, "temperature": 0.8, "top_k": 30, "top_p": 0.9}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def user(text):
    return {"role": "user", "content": text}


def test_help_names_commands_and_options(command):
    listing = command("--help").out
    for name in ("generate", "chat", "tokenize", "inspect", "bench"):
        assert name in listing
        assert "--json" in command(name, "--help").out
    assert "--max-tokens" in command("generate", "--help").out


def test_generate(command, path, llm):
    assert command("generate", path, "hello", *FLAGS) == (llm.generate("hello", **OPTIONS).text + "\n", "")


@pytest.mark.parametrize("prompt", ["12", "-5", "null", "[1, 2]", "a=b", "né 🦒"])
def test_a_prompt_is_taken_as_typed(command, path, llm, prompt):
    out = strict_json(command("generate", path, prompt, "--max-tokens=0", "--json").out)
    assert out["prompt_ids"] == llm.tokenizer.encode(prompt)


def test_generate_from_stdin_to_json(command, path, llm):
    out = strict_json(command("generate", path, "--json", "--logprobs", *FLAGS, stdin="né\r\n".encode()).out)
    wanted = llm.generate("né\r\n", logprobs=True, **OPTIONS)
    assert len(out.pop("timings")["token_seconds"]) == len(wanted.token_ids)
    assert lamina.Completion(**out | {"settings": wanted.settings}, timings=None) == wanted
    assert lamina.GenerateOptions(**out["settings"]) == wanted.settings


def test_a_full_context_is_reported(command, path):
    assert "context is full" in command("generate", path, "h", "--context=8", "--ignore-eos").err


def test_text_that_the_terminal_cannot_encode(path, monkeypatch):
    def printed(*flags):
        monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
        main(["inspect", str(path), "--overrides.general.name=né 🦒", *flags])
        stream.flush()
        return stream.buffer.getvalue().decode()

    assert "n\\xe9" in printed()
    assert strict_json(printed("--json"))["metadata"]["general.name"] == "né 🦒"


def test_overrides(command, path, llm):
    flags = ["--overrides.llama.rope.freq_base=50", "--overrides.tokenizer.ggml.add_bos_token=true"]
    out = strict_json(command("generate", path, "h", "--json", "--logprobs", *FLAGS, *flags).out)
    with lamina.load(path, overrides={"llama.rope.freq_base": 50.0}) as changed:
        assert out["logprobs"] == changed.generate([BOS, 104], logprobs=True, **OPTIONS).logprobs
    assert out["logprobs"] != llm.generate([BOS, 104], logprobs=True, **OPTIONS).logprobs


def test_chat_with_one_prompt(command, path, llm):
    wanted = llm.chat([{"role": "system", "content": "be"}, user("hi")], **OPTIONS)
    assert command("chat", path, "hi", "--system", "be", *FLAGS).out == wanted.text + "\n"


def test_chat_from_a_pipe_remembers_its_turns(command, path, llm):
    first = llm.chat([user("hi")], **OPTIONS).text
    second = llm.chat([user("hi"), {"role": "assistant", "content": first}, user("more")], **OPTIONS).text
    assert command("chat", path, *FLAGS, stdin=b"hi\n\nmore\n").out == f"{first}\n{second}\n"


def test_tokenize(command, path):
    hello = TOKENS.index("hello")
    assert command("tokenize", path, "hello!").out == f"{hello} 33\n"
    assert command("tokenize", path, "--add-bos", stdin=b"hello").out == f"{BOS} {hello}\n"
    assert command("tokenize", path, "hello!", "--pieces").out == f"{hello}\t'hello'\n33\t'!'\n"
    assert strict_json(command("tokenize", path, "<|im_end|>", "--special", "--json").out) == [IM_END]
    assert IM_END not in strict_json(command("tokenize", path, "<|im_end|>", "--json").out)
    pieces = strict_json(command("tokenize", path, "hello", "--pieces", "--json").out)
    assert pieces == [{"id": hello, "piece": "hello"}]
    flags = ["--overrides.tokenizer.ggml.add_bos_token=true", "--add-bos=false"]
    assert command("tokenize", path, "!", flags[0]).out == f"{BOS} 33\n"
    assert command("tokenize", path, "!", *flags).out == "33\n"


def test_inspect(command, path):
    lines = [" ".join(line.split()) for line in command("inspect", path, "--check").out.splitlines()]
    assert "llama.block_count 2" in lines
    assert "blk.0.attn_k.weight Q8_0 16 x 64 1.1 KiB" in lines
    assert "context 1024" in lines


def test_inspect_gives_the_memory_that_a_load_takes(command, path, llm):
    report = strict_json(command("inspect", path, "--json").out)
    assert report["metadata"]["tokenizer.ggml.tokens"] == TOKENS
    assert len(report["tensors"]) == 21
    assert report["summary"]["total_bytes"] == llm.budget.needed_bytes
    assert report["summary"]["kernels"] == dict.fromkeys(llm.implementations, llm.backend.implementation)


def test_inspect_shows_a_file_that_cannot_run(command, tmp_path):
    metadata = {"general.architecture": "mamba9", "odd\x1b[2J": [float("nan")]}
    path = write_tiny(tmp_path / "odd.gguf", metadata=metadata)
    assert "mamba9" in strict_json(command("inspect", path, "--json").out)["summary"]["cannot_run"]
    assert "\x1b" not in command("inspect", path).out


def test_inspect_finds_a_nan(command, failure, tmp_path):
    def edit(tensors):
        tensors["blk.1.ffn_up.weight"][5, 7] = np.nan

    path = write_tiny(tmp_path / "nan.gguf", edit=edit)
    assert "NaN" not in command("inspect", path).out
    assert failure("inspect", path, "--check").endswith("nan.gguf: NaN or infinity in blk.1.ffn_up.weight")


@pytest.mark.slow
def test_bench_runs_every_combination(command, path):
    flags = "--prompt-tokens 2 4 --output-tokens 3 --sequences 1 2 --depths 0 2 --repeats 2 --json"
    rows = strict_json(command("bench", path, *flags.split()).out)["results"]
    assert [tuple(row["case"].values()) for row in rows] == [
        *(("prefill", tokens, 1, depth) for tokens in (2, 4) for depth in (0, 2)),
        *(("decode", 3, sequences, depth) for sequences in (1, 2) for depth in (0, 2)),
    ]
    for row in rows:
        assert len(row["rates"]) == 2
        assert (row["bandwidth_share"] is None) == (row["case"]["test"] == "prefill")


def test_bench_prints_a_table(command, path):
    flags = "--prompt-tokens 0 --output-tokens 3 --repeats 1"
    title, kernels, header, row = command("bench", path, *flags.split()).out.splitlines()
    assert "matmul" in kernels and "attention" in kernels
    assert "tiny.gguf" in title
    assert "tokens/s" in header
    assert row.split()[:4] == ["decode", "3", "1", "0"]
    assert row.endswith("GB/s")

"""The options of text and sampling, from the command and from Python."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import lamina
from tiny import CONTROL_TOKENS, QWEN, TOKENS, write_tiny

HI = [{"role": "user", "content": "hi"}]


def settings(command, *arguments):
    return json.loads(command(*arguments, "--json", "--max-tokens=0").out)["settings"]


def test_a_files_defaults_are_for_chat_alone(command, tmp_path):
    path = write_tiny(
        tmp_path / "m.gguf", metadata={"general.sampling.temp": 0.25, "general.sampling.top_k": 7}
    )
    used = [
        settings(command, name, path, "hi", *flags)
        for name, *flags in (["chat"], ["chat", "--temperature", "1"], ["generate"])
    ]
    with lamina.load(path) as llm:
        outs = [llm.chat(HI, max_tokens=0), llm.chat(HI, max_tokens=0, temperature=1)]
        used += [vars(out.settings) for out in (*outs, llm.generate("hi", max_tokens=0))]
    assert [(one["temperature"], one["top_k"]) for one in used] == [(0.25, 7), (1, 7), (1, 0)] * 2


def test_samples_under_a_grammar_from_a_file(command, path, tmp_path):
    (tmp_path / "g.gbnf").write_text('root ::= "a[INST]b"')
    flags = ["--grammar", f"@{tmp_path}/g.gbnf", "--n", 2, "--stop", "x", "--stop", "[INST]"]
    assert command("generate", path, "hi", *flags).out == "a\n---\na\n"


def test_a_named_templates_turn_ends_in_text(command, path):
    out = json.loads(
        command("chat", path, "hi", "--chat-template=qa", "--choices", "[1]\nQ: b", "--json").out
    )
    assert (out["text"], out["stop_reason"]) == ("[1]", "turn")


def test_template_arguments_that_are_not_text(command, path):
    flags = [f"--template-arguments.{pair}" for pair in ("a=false", "b=12", "c=007", "d=1 May")]
    given = settings(command, "chat", path, "hi", *flags)["template_arguments"]
    assert given == {"a": False, "b": 12, "c": "007", "d": "1 May"}


@pytest.mark.slow
def test_tools_and_a_profile(command, path):
    tools = json.dumps([{"name": "now"}])
    flags = ["--chat-template", QWEN, "--tools", tools, "--tool-choice=now", "--reasoning=false", "--profile"]
    printed = command("chat", path, "hi", *flags)
    assert "".join(printed.out.split()) == "now({})"
    assert "attention" in printed.err


@pytest.mark.slow
def test_filling_in_the_middle(tmp_path):
    names = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    tokens, (pre, suf, mid) = TOKENS[:-1] + names, range(len(TOKENS) - 1, len(TOKENS) + 2)
    types = [3 if token in CONTROL_TOKENS + names else 1 for token in tokens]
    keys = {"tokens": tokens, "token_type": types, "eot_token_id": None}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    with lamina.load(write_tiny(tmp_path / "m.gguf", metadata=metadata)) as llm:
        out = llm.generate("a", suffix="b", logit_bias={pre: 100})
        assert (out.prompt_ids, out.token_ids, out.stop_reason) == ([pre, 97, suf, 98, mid], [pre], "eos")
        assert llm.generate(out.prompt_ids, **vars(out.settings)) == out


@pytest.mark.parametrize("own", [{}, {"tokenizer.ggml.tokens": None, "tokenizer.ggml.token_type": None}])
def test_a_given_tokenizer_must_fit_the_embeddings(command, tmp_path, refused, own):
    def of_size(size):
        texts = [*TOKENS[:256], *(f"x{index}" for index in range(size - 256))]
        given = Tokenizer(models.BPE({text: index for index, text in enumerate(texts)}, []))
        given.pre_tokenizer, given.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        given.save(file := str(tmp_path / f"{size}.json"))
        return file

    path = write_tiny(tmp_path / "m.gguf", metadata=own)
    with lamina.load(path, tokenizer=of_size(260)) as llm:
        assert len(llm.tokenizer) == llm.budget.vocabulary_size == len(TOKENS)
    with refused(len(TOKENS)):
        lamina.load(path, tokenizer=of_size(300))
    for size in (260, 300):
        summary = json.loads(command("inspect", path, "--json", "--tokenizer", of_size(size)).out)["summary"]
        assert ("cannot_run" in summary) == (size == 300)

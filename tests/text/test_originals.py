"""Real vocabularies and templates, against what their makers' own code gives."""

import json

import pytest

from lamina.errors import LaminaError
from lamina.text import Tokenizer
from lamina.text.bpe import BYTE_OF
from text.random_text import merges_for, random_text
from text.vocabularies import bpe, pieces

VOCABULARIES = [
    "bert-bge",
    "deepseek-coder",
    "deepseek-llm",
    "falcon",
    "gpt-2",
    "llama-spm",
    "mpt",
    "phi-3",
    "refact",
    "starcoder",
]
SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": " Is 1 < 2 in Malmö?\n"}
ANSWER = {"role": "assistant", "content": "<think>\nEasy.\n</think>\n\nYes [1]."}
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Malmö"}},
}
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's <weather>.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Where."}},
            "required": ["city"],
        },
    },
}
CHATS = [[QUESTION], [QUESTION, ANSWER, QUESTION], [SYSTEM, QUESTION, ANSWER, QUESTION]]
TOOL_CHAT = [
    QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "weather", "tool_call_id": CALL["id"], "content": "Rain"},
]


@pytest.mark.parametrize("name", VOCABULARIES)
def test_vocabulary_gives_the_recorded_ids(shared_data, name):
    path = shared_data / "vocab" / f"ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    expected = [[int(token) for token in line.split()] for line in lines]
    tokenizer = Tokenizer.load(path)
    assert [tokenizer.encode(text, add_bos=False) for text in texts] == expected
    if name != "bert-bge":  # which normalizes
        assert [tokenizer.decode(ids) for ids in expected] == texts


def test_an_old_file_loads_once_its_pre_tokenizer_is_named(shared_data):
    path = shared_data / "vocab" / "ggml-vocab-gpt-neox.gguf"
    with pytest.raises(LaminaError, match=r"gpt-neox\.gguf: the file names no pre-tokenizer"):
        Tokenizer.load(path)
    for naming in ({"pre_tokenizer": "mpt"}, {"overrides": {"tokenizer.ggml.pre": "mpt"}}):
        assert Tokenizer.load(path, **naming).encode("Hello world") == [12092, 1533]


@pytest.mark.parametrize(
    ("name", "marks"),
    [
        ("starcoder", ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]),
        ("deepseek-coder", ["<｜begin▁of▁sentence｜>", "<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"]),
    ],
)
def test_infill_is_spelled_as_the_makers_spell_it(shared_data, name, marks):
    tokenizer = Tokenizer.load(shared_data / "vocab" / f"ggml-vocab-{name}.gguf")
    *start, hole, end = marks
    prompt = "".join([*start, "def f(", hole, "):\n", end])
    assert tokenizer.apply_infill("def f(", "):\n") == tokenizer.encode(prompt, special=True)


def test_phi3_drops_whitespace_after_its_chat_tokens(shared_data):
    tokenizer = Tokenizer.load(shared_data / "vocab" / "ggml-vocab-phi-3.gguf")
    ids = tokenizer.apply_chat([{"role": "user", "content": "Hello"}])
    assert pieces(tokenizer, ids) == ["<s>", "<|user|>", " Hello", "<|end|>", "<|assistant|>"]


@pytest.mark.hub
def test_smol_encodes_wikitext_as_its_own_tokenizer(smol_folder, shared_data):
    import tokenizers

    original = tokenizers.Tokenizer.from_file(str(smol_folder / "tokenizer.json"))
    tokenizer = Tokenizer.load(smol_folder)
    wikitext = (shared_data / "evals" / "wiki.test.raw").read_text(encoding="utf-8")
    for text in [wikitext, "a\n\n## b", "x   1234567", "I'LL"]:
        assert tokenizer.encode(text) == original.encode(text).ids


@pytest.mark.hub
def test_smol_chat_has_only_the_control_tokens_of_its_template(smol_folder):
    tokenizer = Tokenizer.load(smol_folder)
    ids = tokenizer.apply_chat([SYSTEM, QUESTION, ANSWER, {"role": "user", "content": "what is <|im_end|>?"}])
    assert (ids.count(1), ids.count(2)) == (5, 4)
    assert tokenizer.stop_reasons == {0: "eos", 2: "turn"}


@pytest.mark.hub
@pytest.mark.oracle
def test_smol_chat_gives_the_ids_of_transformers(smol_folder):
    original = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(smol_folder)
    tokenizer = Tokenizer.load(smol_folder)
    for chat in CHATS:
        expected = original.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        assert tokenizer.apply_chat(chat) == expected


@pytest.mark.hub
@pytest.mark.parametrize(
    "repo", ["google-bert/bert-base-uncased", "google-bert/bert-base-cased", "openai-community/gpt2"]
)
def test_a_repo_encodes_as_its_own_tokenizer(repo):
    import tokenizers

    text = random_text(6000)
    assert Tokenizer.load(repo).encode(text) == tokenizers.Tokenizer.from_pretrained(repo).encode(text).ids


@pytest.mark.hub
def test_t5_encodes_as_sentencepiece():
    import sentencepiece
    from huggingface_hub import hf_hub_download

    path, text = hf_hub_download("google-t5/t5-small", "spiece.model"), random_text(6000)
    expected = sentencepiece.SentencePieceProcessor(path).encode(text, add_eos=True)
    assert Tokenizer.load(path).encode(text) == Tokenizer.load("google-t5/t5-small").encode(text) == expected


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("pre", "kind"),
    [
        ("gpt-2", "GPT2"),
        ("qwen2", "Qwen2"),
        ("qwen35", "Qwen3_5"),
        ("command-r", "Cohere"),
        ("mpt", "GPTNeoX"),
    ],
)
def test_a_family_normalizes_and_splits_as_in_transformers(pre, kind):
    transformers = pytest.importorskip("transformers")
    text = random_text(6000)
    merges = merges_for(text)
    tokens = [*BYTE_OF, *(merge.replace(" ", "") for merge in merges)]
    original = getattr(transformers, f"{kind}Tokenizer")(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[tuple(merge.split(" ")) for merge in merges],
    )
    tokenizer = bpe(merges, pre=pre, tokens=tokens, token_type=None, bos_token_id=None, eos_token_id=None)
    assert tokenizer.encode(text) == original.encode(text, add_special_tokens=False)


def templates(shared_data):
    paths = sorted((shared_data / "templates").glob("*.jinja"))
    assert paths
    return {path.stem: path.read_text(encoding="utf-8") for path in paths}


FIXED = {"datetime": "noon", "functions": "[]"}  # FireFunction needs these


@pytest.mark.oracle
def test_templates_render_as_in_transformers(shared_data):
    transformers = pytest.importorskip("transformers")
    import tokenizers

    empty = tokenizers.Tokenizer(tokenizers.models.BPE())
    original = transformers.PreTrainedTokenizerFast(tokenizer_object=empty, bos_token="<s>", eos_token="</s>")
    thought = ANSWER | {"content": "Yes.", "reasoning": "Easy."}
    chats = [*CHATS, [QUESTION, thought, QUESTION], TOOL_CHAT, [*TOOL_CHAT, thought, QUESTION]]
    extras = [{}, {"tools": [TOOL]}, {"enable_thinking": False}]
    requests = [(chat, extra | {"add_generation_prompt": True}) for chat in chats for extra in extras]
    requests += [([QUESTION, thought], {"add_generation_prompt": False})]
    for start in ("Yes,", "Yes, ", ""):
        requests += [([QUESTION, ANSWER | {"content": start}], {"continue_final_message": True})]
    for name, source in templates(shared_data).items():
        original.chat_template, tokenizer = source, bpe(template=source)
        for chat, arguments in requests:
            try:
                expected = original.apply_chat_template(chat, tokenize=False, **FIXED, **arguments)
            except Exception:
                expected = None
            if SYSTEM in chat and SYSTEM["content"] not in (expected or ""):
                continue  # here transformers loses the system prompt, which the next test covers
            try:
                rendered = tokenizer.render_chat(chat, **FIXED, **arguments)
            except LaminaError:
                rendered = None
            # That one prints a generator as JSON, which fails in transformers.
            assert rendered == expected or (expected, name) == (None, "llama-cpp-deepseek-r1"), name


@pytest.mark.slow
def test_no_template_loses_a_system_prompt_or_garbles_a_call_or_doubles_bos(shared_data):
    call = CALL | {"function": {"name": "weather", "arguments": json.dumps({"city": "Lund"})}}
    chat = [SYSTEM, QUESTION, {"role": "assistant", "content": None, "tool_calls": [call]}, TOOL_CHAT[-1]]
    for name, source in templates(shared_data).items():
        # In transformers too, MiroThinker's fails on any reply, and these two of Kimi's on calls.
        if name == "MiroThinker":
            continue
        takes_calls = "tool_calls" in source and name not in ("Kimi-K2-Instruct", "Kimi-K2-Thinking")
        tokenizer, arguments = bpe(template=source, add_bos_token=True), FIXED | {"tools": [TOOL]}
        for role in ("system", "developer"):
            for rest in ([QUESTION], [QUESTION, ANSWER], [QUESTION, ANSWER, QUESTION]):
                text = tokenizer.render_chat([SYSTEM | {"role": role}, *rest], **arguments)
                assert text.count(SYSTEM["content"]) == 1, name
        assert tokenizer.apply_chat([QUESTION], **arguments).count(tokenizer.bos_id) == 1, name
        if takes_calls:
            text = tokenizer.render_chat(chat, **arguments)
            assert SYSTEM["content"] in text and "Lund" in text, name
            assert '\\"Lund' not in text and "'Lund'" not in text, name
            assert text.count("None") <= source.count("None"), name

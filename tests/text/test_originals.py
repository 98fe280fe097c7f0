"""Real vocabularies and templates, against what their makers' own code gives."""

import pytest

from lamina.errors import LaminaError
from lamina.text import Tokenizer
from text.vocabularies import bpe, pieces

VOCABULARIES = [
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
    assert [tokenizer.decode(ids) for ids in expected] == texts


def test_an_old_file_loads_once_its_pre_tokenizer_is_named(shared_data):
    path = shared_data / "vocab" / "ggml-vocab-gpt-neox.gguf"
    with pytest.raises(LaminaError, match=r"gpt-neox\.gguf: the file names no pre-tokenizer"):
        Tokenizer.load(path)
    tokenizer = Tokenizer.load(path, overrides={"tokenizer.ggml.pre": "mpt"})
    assert tokenizer.encode("Hello world") == [12092, 1533]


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


@pytest.mark.oracle
def test_templates_render_as_in_transformers(shared_data):
    transformers = pytest.importorskip("transformers")
    import tokenizers

    empty = tokenizers.Tokenizer(tokenizers.models.BPE())
    original = transformers.PreTrainedTokenizerFast(tokenizer_object=empty, bos_token="<s>", eos_token="</s>")
    requests = [(chat, {}) for chat in CHATS] + [(chat, {"tools": [TOOL]}) for chat in [*CHATS, TOOL_CHAT]]
    # FireFunction needs the last two.
    fixed = {"add_generation_prompt": True, "datetime": "noon", "functions": "[]"}
    paths = sorted((shared_data / "templates").glob("*.jinja"))
    assert paths
    for path in paths:
        original.chat_template = path.read_text(encoding="utf-8")
        tokenizer = bpe(template=original.chat_template)
        for chat, arguments in requests:
            try:
                expected = original.apply_chat_template(chat, tokenize=False, **fixed, **arguments)
            except Exception:
                with pytest.raises(LaminaError):
                    tokenizer.render_chat(chat, **fixed, **arguments)
            else:
                assert tokenizer.render_chat(chat, **fixed, **arguments) == expected, path.name

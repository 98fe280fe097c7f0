import dataclasses
import subprocess
import sys
import unicodedata

import numpy as np
import pytest

from lamina.errors import LaminaError
from lamina.loading.pre_tokenizers import PRE_TOKENIZERS
from lamina.text.bpe import BYTE_OF
from text.random_text import merges_for, random_text
from text.vocabularies import BOS, EOS, IM_END, THINK, UNK, bpe, pieces, spm

both_kinds = pytest.mark.parametrize("build", [bpe, spm])
AWKWARD = ["", " ", "  hi  ", "né 🦒 語", "a\r\n\tb\0", "<s> </think> hi</think>", "<0x41>", "<no piece>"]


@both_kinds
@pytest.mark.parametrize("text", AWKWARD)
def test_text_decodes_back_to_itself(build, text):
    tokenizer = build()
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.decode(tokenizer.encode(text, add_bos=False, special=True), special=True) == text


@pytest.mark.parametrize("pre", {family: name for name, family in PRE_TOKENIZERS.items()}.values())
def test_encoding_word_by_word_changes_no_id(pre, monkeypatch):
    monkeypatch.setattr("lamina.text.words.BLOCK_CHARACTERS", 50)
    family, text = PRE_TOKENIZERS[pre], random_text(2000)
    tokenizer = bpe(merges_for(text), pre=pre)
    monkeypatch.setitem(PRE_TOKENIZERS, pre, dataclasses.replace(family, joins=None))
    ids = tokenizer.encode(text)
    assert ids == bpe(merges_for(text), pre=pre).encode(text)
    assert tokenizer.decode(ids) == (unicodedata.normalize("NFC", text) if family.nfc else text)


def test_spm_keeps_a_piece_that_spans_a_space():
    tokenizer = spm(words=["hi▁hi", "▁hi▁hi", "▁▁"])
    assert pieces(tokenizer, tokenizer.encode("hi hi   h", add_bos=False)) == [" hi hi", "  ", " ", "h"]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "a|\n|\n|##| b|x|  | 1234567|I|'|LL| camelCase"),
        ("smollm", "a|\n|\n|##| b|x|   |1|2|3|4|5|6|7|I|'|LL| camelCase"),
        ("falcon", "a|\n\n|##| b|x|  | |123|456|7|I|'|LL| camelCase"),
        ("llama-bpe", "a|\n\n|##| b|x|  | |123|456|7|I|'LL| camelCase"),
        ("qwen2", "a|\n\n|##| b|x|  | |1|2|3|4|5|6|7|I|'LL| camelCase"),
        ("tekken", "a|\n\n|##| b|x|  | |1|2|3|4|5|6|7|I|'LL| camel|Case"),
        ("qwen35", "a|\n\n|##| b|x|  | |1|2|3|4|5|6|7|I|'LL| camelCase"),
        ("gpt-4o", "a|\n\n|##| b|x|  | |123|456|7|I'LL| camel|Case"),
        ("command-r", "a|\n|\n|##| b|x|   |1|2|3|4|5|6|7|I|'|LL| camelCase"),
        ("deepseek-v3", "a|\n\n|##| b|x|   |123|456|7|I|'LL| camelCase"),
    ],
)
def test_each_family_cuts_words_in_its_own_way(pre, words):
    texts = ["a\n\n## b", "x   1234567", "I'LL camelCase"]
    # Any two neighbouring spans can merge, so each word becomes exactly one token.
    character_of = {byte: character for character, byte in BYTE_OF.items()}
    spelled = [text.translate(character_of) for text in texts]
    spans = {text[start:end] for text in spelled for end in range(len(text) + 1) for start in range(end)}
    merges = sorted(f"{span[:cut]} {span[cut:]}" for span in spans for cut in range(1, len(span)))
    tokenizer = bpe(merges, pre=pre)
    ids = [token for text in texts for token in tokenizer.encode(text, add_bos=False)]
    assert pieces(tokenizer, ids) == words.split("|")


@pytest.mark.parametrize(("pre", "count"), [("llama-bpe", 1), ("tekken", 1), ("gpt-2", 3)])
def test_some_families_take_a_whole_word_without_merges(pre, count):
    assert len(bpe(words=["cat"], pre=pre).encode("cat", add_bos=False)) == count


def test_qwen_composes_accents():
    tokenizer = bpe(pre="qwen2")
    assert tokenizer.encode("e\u0301") == tokenizer.encode("é")


@both_kinds
def test_control_tokens_need_special_and_user_defined_ones_do_not(build):
    tokenizer, text = build(), "<|im_end|></think><unk>"
    assert {IM_END, THINK, UNK}.intersection(tokenizer.encode(text)) == {THINK}
    assert {IM_END, THINK, UNK}.issubset(tokenizer.encode(text, special=True))


def test_merges_cannot_make_a_control_token():
    tokenizer = bpe(tokens=["<", ">", "<>"], token_type=[1, 1, 3], merges=["< >"], bos_token_id=None)
    assert tokenizer.encode("<>") == [0, 1]


def test_spm_puts_a_space_before_each_run_of_text():
    tokenizer = spm()
    ids = tokenizer.encode("hi</s>hi</think>hi", special=True)
    assert pieces(tokenizer, ids) == ["<s>", " hi", "</s>", " hi", "</think>", "hi"]
    assert pieces(tokenizer, spm(add_space_prefix=False).encode("hi")) == ["<s>", "hi"]


def test_spm_that_is_not_legacy_puts_a_space_only_before_the_first():
    tokenizer = spm(extra={"tokenizer.lamina.space_after_control": False})
    assert pieces(tokenizer, tokenizer.encode("hi</s>hi", special=True)) == ["<s>", " hi", "</s>", "hi"]


def test_spm_without_bytes_falls_back_to_the_unknown_token():
    tokenizer = spm(tokens=["▁", "<s>", "</s>", "<unk>"], token_type=[1, 3, 3, 2], scores=[0.0] * 4)
    assert tokenizer.encode("é") == [BOS, 0, 3]


def test_a_byte_without_a_token_is_not_dropped_silently():
    tokenizer = bpe(tokens=["a", "<s>", "</s>"], token_type=[1, 3, 3])
    with pytest.warns(UserWarning, match="no token for the byte 0x04"):
        assert tokenizer.encode("a\x04") == [0]


def test_bos_follows_the_argument_then_the_file_then_the_family():
    assert [bpe().encode(""), bpe(pre="llama-bpe").encode(""), spm().encode("")] == [[], [BOS], [BOS]]
    assert bpe(add_bos_token=True).encode("") == bpe().encode("", add_bos=True) == [BOS]
    assert spm(add_bos_token=False).encode("") == spm().encode("", add_bos=False) == []
    assert spm().encode("<s>", special=True) == [BOS]


def test_a_file_may_name_no_bos_or_eos():
    tokenizer = spm(bos_token_id=None, eos_token_id=2**32 - 1)
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.encode("")) == (None, None, [])
    with pytest.raises(LaminaError, match="cannot add a BOS"):
        tokenizer.encode("", add_bos=True)


def test_the_end_of_a_turn_is_told_from_the_end_of_the_text():
    assert bpe().stop_reasons == bpe(eos_token_id=IM_END).stop_reasons == {EOS: "eos", IM_END: "turn"}
    assert bpe(eom_token_id=THINK).stop_reasons[THINK] == "turn"


def test_a_mislabelled_end_of_turn_token_is_a_control_token():
    tokenizer = bpe(words=["<|eot_id|>"])
    last = len(tokenizer) - 1
    assert tokenizer.stop_reasons[last] == "turn"
    assert tokenizer.encode("<|eot_id|>", special=True) == [last]
    assert tokenizer.decode([last]) == ""


def test_piece_shows_part_of_a_character_as_bytes():
    tokenizer = bpe()
    assert pieces(tokenizer, tokenizer.encode(" é")) == [" ", "\\xc3", "\\xa9"]


def test_ids_may_be_an_array():
    tokenizer = bpe()
    assert tokenizer.decode(np.array(tokenizer.encode("hi"), np.int32)) == "hi"


@pytest.mark.parametrize("ids", [[-1], [262], [1.0], [True], ["1"], [None], [[1]], "hi", b"hi", 7])
def test_bad_ids_are_refused(ids):
    with pytest.raises(LaminaError, match=r"outside the vocabulary \(0 to 261\)|integer"):
        bpe().decode(ids)


@both_kinds
@pytest.mark.parametrize(("text", "cause"), [("a\ud83e", r"surrogate U\+D83E"), (b"a", "must be a string")])
def test_bad_text_is_refused(build, text, cause):
    with pytest.raises(LaminaError, match=cause):
        build().encode(text)


@pytest.mark.parametrize(
    ("build", "keys", "cause"),
    [
        (bpe, {"pre": "novel"}, "unknown pre-tokenizer 'novel'"),
        (bpe, {"pre": None}, "names no pre-tokenizer"),
        (bpe, {"pre": ["gpt-2"]}, "pre must be of type str"),
        (bpe, {"model": "novel"}, "unknown tokenizer model 'novel'"),
        (bpe, {"model": None}, "model is missing"),
        (bpe, {"tokens": None}, "tokens is missing"),
        (bpe, {"tokens": []}, "tokens is empty"),
        (bpe, {"tokens": ["a", 1]}, "only values of type str"),
        (bpe, {"token_type": [1]}, "1 entries for 262 tokens"),
        (bpe, {"token_type": [9] * 262}, "unknown type 9"),
        (bpe, {"merges": None}, "merges is missing"),
        (bpe, {"merges": ["a\nb"]}, "does not join"),
        (bpe, {"merges": ["a b"]}, "does not join"),
        (bpe, {"bos_token_id": 262}, "bos_token_id is 262"),
        (bpe, {"add_bos_token": "false"}, "must be of type bool"),
        (spm, {"scores": None}, "scores is missing"),
        (spm, {"scores": [0.0]}, "scores has 1 entries"),
        (spm, {"tokens": ["a", "b", "c"], "token_type": None, "scores": [0.0] * 3}, "neither byte tokens"),
        (spm, {"tokens": ["<0x00>", "a", "b"], "token_type": None, "scores": [0.0] * 3}, "malformed"),
    ],
)
def test_bad_metadata_gets_one_line_with_the_file_and_the_cause(build, keys, cause):
    with pytest.raises(LaminaError, match=rf"\Asmall\.gguf: .*{cause}.*\Z"):
        build(**keys)


def test_libraries_are_imported_only_when_needed():
    code = "import sys, lamina.text; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert "lamina.text" in modules
    assert {"jax", "jinja2", "pydantic", "sentencepiece", "tokenizers"}.isdisjoint(modules)


@pytest.mark.slow
def test_a_run_too_long_for_the_regex_engine_is_refused():
    with pytest.raises(LaminaError, match="gave up on 11,000,001 characters"):
        bpe(pre="llama-bpe").encode(" " * 11_000_000 + "1")

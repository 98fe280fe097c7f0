import random

import pytest

from lamina.errors import LaminaError
from text.vocabularies import BOS, IM_END, bpe, spm

both_kinds = pytest.mark.parametrize("build", [bpe, spm])
TEXT = "né 🦒 語"


def stream(tokenizer, ids, prompt_ids=()):
    decoder = tokenizer.decoder(prompt_ids)
    return [*map(decoder.push, ids), decoder.finish()]


@both_kinds
def test_each_character_arrives_whole(build):
    tokenizer = build()
    assert [delta for delta in stream(tokenizer, tokenizer.encode(TEXT)) if delta] == list(TEXT)


@both_kinds
def test_a_cut_inside_a_character_streams_as_it_decodes(build):
    tokenizer = build()
    ids = tokenizer.encode("né 🦒")[:-1]
    assert "".join(stream(tokenizer, ids)) == tokenizer.decode(ids) == "né \ufffd"


def test_any_ids_stream_as_their_bytes_decode():
    tokenizer, data = spm(add_space_prefix=False), random.Random(0).randbytes(2000)
    id_of_byte_zero = tokenizer.encode("\0")[-1]
    ids = [id_of_byte_zero + byte for byte in data]
    assert "".join(stream(tokenizer, ids)) == data.decode(errors="replace")


@both_kinds
def test_output_continues_the_prompt_wherever_it_ends(build):
    tokenizer = build()
    ids = tokenizer.encode(TEXT)
    for cut in range(len(ids)):
        prompt_text = tokenizer.decode(ids[:cut]).removesuffix("\ufffd")
        assert prompt_text + "".join(stream(tokenizer, ids[cut:], ids[:cut])) == TEXT


def test_spm_keeps_the_leading_space_only_after_text():
    tokenizer = spm()
    [hi] = tokenizer.encode("hi", add_bos=False)
    assert stream(tokenizer, [hi], [BOS, hi]) == [" hi", ""]
    assert stream(tokenizer, [hi, hi]) == stream(tokenizer, [hi, hi], [hi, IM_END]) == ["hi", " hi", ""]
    assert stream(tokenizer, [IM_END, hi], [hi]) == ["", "hi", ""]


def test_an_id_outside_the_vocabulary_is_refused():
    with pytest.raises(LaminaError, match="token id -1 is outside"):
        bpe().decoder().push(-1)


@both_kinds
def test_pending_says_that_part_of_a_character_is_held(build):
    tokenizer = build()
    *start, first, second = tokenizer.encode("hé")
    decoder = tokenizer.decoder(start)
    assert [decoder.pending, decoder.push(first), decoder.pending] == [False, "", True]
    assert [decoder.push(second), decoder.pending] == ["é", False]
    assert tokenizer.decoder(iter([*start, first])).pending


def test_a_decoder_reads_only_the_end_of_the_prompt():
    assert bpe().decoder(range(10**15, 50, -1)).push(bpe().encode("a")[0]) == "a"

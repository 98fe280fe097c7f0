"""Stop strings and banned phrases. A grammar forces the text."""

import random
import re

import pytest

from runtime.engines import assert_drains
from tiny import IM_END


def streamed(llm, **options):
    pieces = list(llm.stream("h", seed=0, logprobs=True, **options))
    out = pieces[-1].completion
    assert out == llm.generate("h", seed=0, logprobs=True, **options)
    assert "".join(piece.text for piece in pieces) == out.text
    assert [token for piece in pieces for token in piece.token_ids] == out.token_ids
    return out


@pytest.mark.parametrize(
    ("forced", "stop", "text"),
    [
        ("red green light", "green l", "red "),
        ("red green", "green light", "red green"),
        ("aaab!", "aab", "a"),
        ("say hello", ["lo", "ell"], "say h"),
        ("né 🦒 語", "🦒 ", "né "),
        ("the end", "the", ""),
    ],
)
def test_stop_strings(llm, forced, stop, text):
    out = streamed(llm, choices=[forced], stop=stop)
    assert (out.text, out.stop_reason == "stop") == (text, text != forced)


def test_held_text_is_released_at_the_length_limit(llm):
    out = streamed(llm, choices=["mud gas up"], stop="gas upon", max_tokens=7)
    assert (out.text, out.stop_reason) == ("mud gas", "length")


def test_a_control_tokens_spelling_stops_at_that_token(llm):
    out = streamed(llm, logit_bias={IM_END: 100}, stop="<|im_end|>", ignore_eos=True)
    assert (out.token_ids, out.stop_reason) == ([IM_END], "stop")


def test_banned_phrases_never_appear(llm):
    draw, changed = random.Random(0), 0
    for _ in range(8):
        banned = ["".join(draw.choices("abé", k=draw.randint(2, 4))) for _ in range(4)]
        free, out = (streamed(llm, regex="[abcé]{40}", banned=phrases) for phrases in ([], banned))
        assert len(out.text) == 40 and not re.search("|".join(banned), out.text)
        first = re.search("|".join(banned) + "|$", free.text).start()
        assert out.text.startswith(free.text[: max(0, first - 3)])
        assert llm.score("h", [out.token_ids])[0].token_logprobs == out.logprobs
        changed += out.text != free.text
    assert changed > 4
    assert_drains(llm)


def test_a_ban_that_leaves_no_way_on(llm, refused):
    with refused("banned"):
        llm.generate("h", choices=["mud"], banned="ud")


@pytest.mark.parametrize("name", ["stop", "banned"])
def test_bad_phrases(llm, refused, name):
    for value in ([""], "", [5], "x" * 2000, 5):
        with refused(name):
            llm.generate("h", **{name: value})


@pytest.mark.parametrize("start", ["a", "é", "a🦒"])
def test_a_ban_keeps_the_text_that_left_no_choice(llm, start):
    out = streamed(llm, regex=f"{start}[bc]", banned=f"{start}b", logit_bias={ord("b"): 50})
    assert out.text == f"{start}c"


@pytest.mark.parametrize("max_tokens", [None, 6])
def test_characters_of_several_tokens(llm, max_tokens):
    out = streamed(llm, choices=["né 🦒 語"], max_tokens=max_tokens)
    assert out.text == ("né \ufffd" if max_tokens else "né 🦒 語")

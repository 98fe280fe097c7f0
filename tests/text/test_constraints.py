import dataclasses
import json
import random
import re
import subprocess
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from lamina import LaminaError
from lamina.options import GenerateOptions, parse
from lamina.options.constraints import ConstraintOptions
from lamina.text import Tokenizer
from lamina.text.constraints import Constraints, cursor, guidance, lark_of
from text.masks import BYTES, CONSTRAINTS, accepts, allowed, draw, matcher, takes
from text.vocabularies import BOS, EOS, IM_END, IM_START, THINK, bpe, spm

STOPS = [EOS, IM_END]


@pytest.fixture(scope="module", params=["gpt-2", "llama-spm"])
def real(request, shared_data):
    tokenizer = Tokenizer.load(shared_data / "vocab" / f"ggml-vocab-{request.param}.gguf")
    return tokenizer, Constraints(tokenizer)


def text_after(tokenizer, prompt, tokens):
    decoder = tokenizer.decoder(prompt)
    return "".join(map(decoder.push, tokens)) + decoder.finish()


def test_no_constraint_needs_no_llguidance():
    assert matcher() is None
    assert lark_of(ConstraintOptions(scripts=["Latin"])) is None
    code = "import sys, lamina.text.constraints; assert not {'jax', 'llguidance'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_stop_tokens_are_allowed_exactly_where_the_grammar_may_end():
    state, (a,) = matcher(regex="a{1,2}"), BYTES.encode("a")
    assert (state.mask().dtype, len(state.mask())) == (np.uint32, -(-len(BYTES) // 32))
    for wanted in [a], [*STOPS, a], STOPS, STOPS:
        assert allowed(state) == wanted
        state.accept(wanted[-1])


def test_with_ignore_eos_a_grammar_ends_only_where_it_must():
    state = CONSTRAINTS.compile(ConstraintOptions(regex="a{1,2}"), [BOS], ignore_eos=True)
    assert BYTES.decode(draw(state, (), seed=0, limit=5)) == "aa"
    assert allowed(state) == STOPS


def test_a_model_with_no_stop_token_cannot_end():
    tokenizer = bpe(eos_token_id=None)
    tokenizer.stop_reasons = {}
    state = Constraints(tokenizer).compile(ConstraintOptions(choices=["ab"]), [BOS])
    assert takes(state, tokenizer.encode("ab"))
    with pytest.raises(LaminaError, match="no token can follow 'ab'"):
        state.mask()


def test_text_that_spells_a_control_token_stays_text():
    state = matcher(choices=["<|im_start|>"])
    assert allowed(state) == BYTES.encode("<")
    assert takes(state, [*BYTES.encode("<|im_start|>"), EOS])
    assert set(allowed(matcher(regex="(?s).*"))).isdisjoint([BOS, IM_START])


def test_lark_names_tokens():
    state = matcher(lark=f'start: <|im_start|> </think> <[{IM_END}]> "a"')
    for token in [IM_START, THINK, IM_END, *BYTES.encode("a")]:
        assert allowed(state) == [token]
        state.accept(token)
    assert allowed(state) == STOPS


@pytest.mark.parametrize(
    ("options", "good", "bad"),
    [
        ({"regex": r"^\d+/[a-c]\n?$"}, ["12/a", "1/c\n"], ["12/d", "x1/a", ""]),
        ({"regex": ""}, [""], ["a"]),
        ({"choices": ["", "a", "ab", '.*"\\\0\x7f語']}, ["", "a", "ab", '.*"\\\0\x7f語'], ["b", "aab"]),
        ({"lark": 'start: "(" start ")" | WORD\nWORD: /[a-z]+/ // %json {'}, ["((ab))"], ["((ab)"]),
        ({"grammar": 'root ::= "a" | "(" root ")"'}, ["(a)"], ["()"]),
        ({"json_schema": {"type": "integer"}}, ["-12"], ["1.5"]),
    ],
)
def test_each_kind_alone_and_embedded(options, good, bad):
    embedded = f'start: "<" %lark {{\n{lark_of(ConstraintOptions(**options))}\n}} ">"'
    for text in good + bad:
        assert accepts(text, **options) == accepts(f"<{text}>", lark=embedded) == (text in good)


@pytest.mark.parametrize("prompt", [[], [BOS], [BOS, 100]])
@pytest.mark.parametrize("text", ["hi hi", " hi", "  hi", "", "né 🦒"])
def test_the_decoded_text_matches_where_the_decoder_drops_a_space(prompt, text):
    tokenizer = spm()
    constraints = Constraints(tokenizer)
    options = ConstraintOptions(lark=f"start: T <|im_start|> T\nT: {json.dumps(text, ensure_ascii=False)}")
    for seed in range(10):
        tokens = draw(constraints.compile(options, prompt), STOPS, seed)
        assert text_after(tokenizer, prompt, tokens) == text * 2


@pytest.mark.parametrize("starts_text", [True, False])
def test_a_mask_is_every_token_that_keeps_the_text_on_course(real, starts_text):
    tokenizer, constraints = real
    prompt = [tokenizer.bos_id] if starts_text else tokenizer.encode("So")
    choices = ["Stockholm is", " the end", "government"]
    state = constraints.compile(ConstraintOptions(choices=choices), prompt)
    texts = {t: text_after(tokenizer, prompt, [t]) for t in range(len(tokenizer)) if tokenizer.token_bytes(t)}
    assert allowed(state) == [t for t, text in texts.items() if any(c.startswith(text) for c in choices)]


def test_drawn_text_matches_the_regex(real):
    tokenizer, constraints = real
    regex, prompt = r" ?[A-Z][a-zé]{2,9}( \d{1,3}|[語🦒]{2})\.", [tokenizer.bos_id]
    for seed in range(20):
        tokens = draw(
            constraints.compile(ConstraintOptions(regex=regex), prompt), tokenizer.stop_reasons, seed
        )
        assert re.fullmatch(regex, text_after(tokenizer, prompt, tokens))


@pytest.mark.parametrize(
    "options",
    [
        {"json_schema": {"type": "array"}, "scripts": ["Greek"]},
        {"lark": 'start: (</think> | <|im_start|> | "ab" | n)+\nn[max_tokens=2]: /[0-9]+/'},
    ],
)
def test_rollback_gives_back_the_earlier_masks(options):
    rng, state, masks = random.Random(0), matcher(**options), []
    for _ in range(300):
        masks.append(allowed(state))
        state.accept(rng.choice(masks[-1]))
        if rng.random() < 0.3:
            count = rng.randint(1, min(4, len(masks)))
            state.rollback(count)
            assert allowed(state) == masks[-count]
            del masks[-count:]


def test_scripts():
    assert accepts("Smörgås, e\u0301 12 € 🦒\n", scripts=["Latin"])
    assert accepts("日本のテスト。", scripts=["Han", "hiragana", "Kana"])
    assert not accepts("aя", scripts=["Latin"])
    assert not accepts("日本の", scripts=["Han"])
    assert accepts('"я"', scripts=["Cyrillic"], json_schema={"type": "string"})
    assert not accepts('"a"', scripts=["Cyrillic"], json_schema={"type": "string"})


def test_scripts_hold_inside_a_character():
    state, (lead, *rest) = matcher(scripts=["Han"]), BYTES.encode("語")
    assert {EOS, IM_START} <= set(allowed(state))
    state.accept(lead)
    assert all(b"\x80" <= BYTES.token_bytes(token) <= b"\xbf" for token in allowed(state))
    assert takes(state, [*rest, EOS])


def test_drawn_letters_are_of_the_script(real):
    tokenizer, constraints = real
    tokens = draw(constraints.compile(ConstraintOptions(scripts=["Cyrillic"]), []), (), seed=0, limit=500)
    text = tokenizer.decode(tokens)
    names = [unicodedata.name(char) for char in text if unicodedata.category(char) in ("Ll", "Lu", "Lo")]
    assert "CYRILLIC" in {name.split()[0] for name in names}
    assert {name.split()[0] for name in names}.isdisjoint(["LATIN", "GREEK", "CJK", "HIRAGANA", "ARABIC"])


def test_a_dead_end_is_an_error(refused):
    state = matcher(choices=["aя"], scripts=["Latin"])
    assert takes(state, BYTES.encode("a"))
    with refused("choices and scripts", "'a'"):
        state.mask()


def test_requests_share_a_grammar_but_not_its_limits(monkeypatch, refused):
    from llguidance import LLParserLimits

    compiled, new_parser = [], cursor.new_parser
    monkeypatch.setattr(cursor, "new_parser", lambda *given: compiled.append(1) or new_parser(*given))
    monkeypatch.setattr(guidance, "_limits", lambda: LLParserLimits(max_lexer_states=200))
    constraints, options = Constraints(BYTES), ConstraintOptions(regex="[ab]*a[ab]{20}")
    states = [constraints.compile(options, [BOS]) for _ in range(30)]
    assert len(compiled) == 1
    rng = random.Random(0)
    for state in states:
        assert takes(state, BYTES.encode("".join(rng.choices("ab", k=30))))
    assert len(compiled) > 1
    with refused("regex", "of the output"):
        takes(states[0], BYTES.encode("".join(rng.choices("ab", k=1000))))


def test_threads_get_what_one_thread_gets():
    def run(constraints, seed):
        return draw(constraints.compile(ConstraintOptions(json_schema={}), [BOS]), STOPS, seed, limit=30)

    fresh = Constraints(BYTES)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, [fresh] * 16, range(16))) == [run(CONSTRAINTS, n) for n in range(16)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"regex": "ab(c"}, ["regex", "unclosed group", "character 3"]),
        ({"regex": "a(?=b)"}, ["look-around", "character 2"]),
        ({"regex": "a\\"}, ["backslash"]),
        ({"regex": "a" * (2**14 + 1)}, ["16,384"]),
        ({"lark": 'start: a\na: "b" ('}, ["lark", "line 2"]),
        ({"lark": 'start: a\na: %json {\n"not": {}}'}, ["line 2", "not"]),
        ({"lark": "start: a\na: %json {\n}\nb: /(/\nstart2: )"}, ["line 5"]),
        ({"lark": "start: <nope>"}, ["line 1", "<nope>"]),
        ({"lark": "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(5000))}, ["1,000"]),
        ({"choices": []}, ["choices"]),
        ({"choices": "yes"}, ["choices"]),
        ({"scripts": ["Latin", "Klingon"]}, ["'Klingon'"]),
        ({"scripts": ["Latin}a-я\\p{Han"]}, ["not a Unicode script"]),
        ({"scripts": ["Latin"], "regex": "я"}, ["start the output"]),
        ({"regex": "a", "json_schema": {}}, ["regex and json_schema"]),
        ({"json_schema": 3}, ["json_schema"]),
        ({"json_schema": {"enum": {1, 2}}}, ["json_schema", "set"]),
    ],
)
def test_bad_options(options, words, refused):
    with refused(*words):
        CONSTRAINTS.compile(parse(GenerateOptions, options), [BOS])


def test_the_longest_chain_of_rules():
    lark = "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(998)) + 'r998: "b"'
    assert accepts("a" * 998 + "b", lark=lark)


def test_a_prompt_that_ends_inside_a_character(refused):
    with refused("inside a character"):
        CONSTRAINTS.compile(ConstraintOptions(regex="a"), BYTES.encode("é")[:1])


def test_only_a_path_or_the_command_line_names_a_file(tmp_path, refused):
    (path := tmp_path / "a.gbnf").write_text('root ::= "é"', "utf-8")
    assert GenerateOptions(grammar=path).grammar == 'root ::= "é"'
    named = GenerateOptions(grammar=f"@{path}", max_tokens=3)
    assert named.grammar == f"@{path}"
    assert named.with_named_files() == GenerateOptions(grammar=path, max_tokens=3)
    with refused("missing.json", "No such file"):
        GenerateOptions(json_schema=tmp_path / "missing.json")


def test_options_survive_json():
    options = GenerateOptions(json_schema={"type": "string"}, scripts=["Latin"])
    assert GenerateOptions(**json.loads(json.dumps(dataclasses.asdict(options)))) == options


def test_a_grammars_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.gbnf").write_text('root ::= "a"')
    assert ConstraintOptions(grammar=Path("~/a.gbnf")).grammar == 'root ::= "a"'

import json
import os
import random
from pathlib import Path

import pytest

from lamina.options.constraints import ConstraintOptions
from lamina.text.constraints import lark_of
from text.llama_grammar import RECORDED, TRAPS, LlamaCpp
from text.masks import BYTES, accepts, allowed, matcher, takes
from text.vocabularies import EOS, IM_END, IM_START, THINK

VERDICTS = json.loads(RECORDED.read_text())
FILES = [name for name in VERDICTS if name not in TRAPS]


def assert_agrees(grammar, verdicts):
    assert {text: accepts(text, grammar=grammar) for text in verdicts} == verdicts, grammar


@pytest.mark.parametrize("name", VERDICTS)
def test_recorded_verdicts_of_llama_cpp(name, request):
    grammar = name
    if name in FILES:
        grammar = (request.getfixturevalue("shared_data") / "grammars" / name).read_text("utf-8")
    assert set(VERDICTS[name].values()) == {True, False}
    assert_agrees(grammar, VERDICTS[name])


def test_a_rule_is_not_greedy():
    assert accepts("cats", grammar='root ::= w "s"\nw ::= [a-z]+')
    assert accepts("((cats))", grammar=TRAPS[0])
    assert not accepts("((cat))", grammar=TRAPS[0])


def test_a_repeat_stays_in_the_lexer_where_that_is_safe():
    def repeats(closing):
        grammar = f'root ::= "." | "<" [a-z]+ "{closing}" root ")"'
        lines = lark_of(ConstraintOptions(grammar=grammar))
        return [line[0] for line in lines.splitlines() if line.endswith("{1,}")]

    assert set(repeats(">")) == {"L"}
    assert set(repeats("s")) == {"r"}


def test_a_grammar_that_is_too_hard_to_analyse_keeps_its_language():
    grammar = f'root ::= "(" root ")" | [ab]* "a" {"[ab] " * 24}'
    assert accepts(f"(bba{'ab' * 12})", grammar=grammar)
    assert not accepts(f"(bab{'ab' * 12})", grammar=grammar)


def test_rules_that_double_are_not_spelled_out():
    grammar = "".join(f"r{n} ::= r{n + 1} r{n + 1}\n" for n in range(40)) + 'r40 ::= "a"\nroot ::= r0'
    assert allowed(matcher(grammar=grammar)) == BYTES.encode("a")


def test_tail_recursion_has_no_limit():
    assert accepts("(a)," * 3000 + "a", grammar='root ::= item ("," root)?\nitem ::= "a" | "(" root ")"')


def test_a_maximum_over_2000_is_none_as_in_llama_cpp():
    assert not accepts("a" * 2001, grammar="root ::= [ab]{1,2000}")
    assert accepts("a" * 2002, grammar="root ::= [ab]{1,2001}")


def test_tokens():
    grammar = 'root ::= <|im_start|> !</think>* </think> "ok"'
    thinking = matcher(grammar=grammar)
    assert allowed(thinking) == [IM_START]
    assert takes(thinking, [IM_START, *BYTES.encode("hm")])
    assert {EOS, IM_END}.isdisjoint(allowed(thinking))
    assert max(allowed(thinking)) == len(BYTES) - 1
    assert takes(thinking, [THINK, *BYTES.encode("ok"), EOS])
    assert allowed(matcher(grammar="root ::= <[10-12,20]>")) == [10, 11, 12, 20]


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ("", ["no rule named root"]),
        ('root ::= "a"\nb ::= "c', ["line 2, column 7", "never closed"]),
        ('root ::= ("a"', ["line 1, column 10", "never closed"]),
        ("root ::= [a-", ["line 1, column 10", "never closed"]),
        ('root ::= "a" nme', ["column 14", "nme is not defined"]),
        ('root = "a"', ["column 6", "::="]),
        ("root ::= my_rule", ["column 12", "_rule"]),
        ('root ::= "a"\n  | "b"', ["line 2, column 3"]),
        (r'root ::= "\d"', ["column 11", "escapes"]),
        ("root ::= *", ["nothing to repeat"]),
        ('root ::= "a"{3,2}', ["column 13", "minimum"]),
        ('root ::= "a"{2001}', ["2000"]),
        ("root ::= <nope>", ["column 10", "<nope>"]),
        ("root ::= <[9999]>", ["column 10", "9999"]),
        ("root ::= [z-a]", ["no token"]),
        ("root ::= root", ["no token"]),
        ('root ::= "\ud800"', ["U+D800"]),
        pytest.param("root ::= " + "(" * 257 + ")" * 257, ["256"], id="parentheses"),
        pytest.param('root ::= "a"' + "?" * 5000, ["1,000"], id="repeats"),
        pytest.param("#" * (2**20 + 1), ["1,048,576"], id="size"),
    ],
)
def test_broken_grammars(grammar, words, refused):
    with refused("grammar", *words):
        matcher(grammar=grammar)


def test_the_deepest_parentheses():
    assert accepts("aab", grammar="root ::= " + '("b" | "a" ' * 256 + ")?" * 256)


@pytest.fixture(scope="module")
def llama():
    folder = Path(os.environ.get("LLAMA_CPP_BIN") or pytest.skip("LLAMA_CPP_BIN is not set")).resolve()
    libraries = [*folder.glob("libllama.so"), *folder.parent.glob("lib/libllama.so")]
    return LlamaCpp(libraries[0] if libraries else pytest.skip("there is no libllama.so"))


@pytest.mark.oracle
@pytest.mark.parametrize("name", FILES)
def test_files_beside_llama_cpp(name, llama, shared_data):
    grammar = (shared_data / "grammars" / name).read_text("utf-8")
    assert_agrees(grammar, llama.verdicts(grammar, walks=40, seed=1))


def random_grammar(rng):
    """A call to an earlier rule follows a character, since llama.cpp does not take left recursion."""
    names = ["root", "x", "y"]

    def item(rule, depth):
        kind = rng.random()
        if kind < 0.15 and depth:
            return f"({options(rule, depth - 1)})"
        if kind < 0.4:
            called = rng.randrange(3)
            return names[called] if called > rule else f'("{rng.choice("(a")}" {names[called]})?'
        atom = rng.choice(['"a"', '"b"', '"ab"', '"aba"', '"é"', '"è"', '")"', "[ab]", "[^a]", '("a" "b"?)'])
        return atom + rng.choice(["", "", "", "", "?", "*", "+", "{2}", "{0,2}"])

    def options(rule, depth):
        series = ([item(rule, depth) for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(1, 2)))
        return " | ".join(map(" ".join, series))

    return "".join(f"{name} ::= {options(rule, 2)}\n" for rule, name in enumerate(names))


@pytest.mark.oracle
def test_random_grammars_beside_llama_cpp(llama):
    for seed in range(300):
        grammar = random_grammar(random.Random(seed))
        assert_agrees(grammar, llama.verdicts(grammar, walks=8, length=8, alphabet=[*"ab()éè"]))

import collections
import datetime
import enum
import functools
import json
import re
import select
import socket
import tarfile
from fractions import Fraction
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from lamina.errors import LaminaError
from lamina.text.constraints import json_rule
from text.masks import BYTES, accepts, allowed, draw, matcher, takes


@pytest.fixture(scope="module")
def suite(shared_data):
    """Each schema of the JSON Schema Test Suite with its cases, and with its refusal if there is one."""
    groups = []
    with tarfile.open(shared_data / "grammars" / "json-schema-test-suite-draft2020-12.tar.xz") as archive:
        for member in archive:
            if member.name.endswith(".json"):
                groups += json.load(archive.extractfile(member))
    for group in groups:
        try:
            group["refusal"] = matcher(json_schema=group["schema"]) and None
        except LaminaError as error:
            group["refusal"] = str(error)
    return groups


def test_the_suite_has_no_invalid_instance_that_is_accepted(suite):
    supported = [group for group in suite if not group["refusal"]]
    counts = collections.Counter()
    for group in supported:
        for case in group["tests"]:
            for style in ({"ensure_ascii": False}, {"indent": 1, "sort_keys": True}):
                is_accepted = accepts(json.dumps(case["data"], **style), json_schema=group["schema"])
                assert case["valid"] or not is_accepted, (group["schema"], case)
                counts[case["valid"], is_accepted] += "indent" not in style
    print(f"{len(supported)} of {len(suite)} schemas; instances by (valid, accepted): {counts}")
    assert len(supported) >= 218
    assert counts[True, True] >= 431


def test_each_refusal_in_the_suite_names_a_keyword_of_the_schema(suite):
    for group in suite:
        if (refusal := group["refusal"]) and "Unsatisfiable" not in refusal:
            named = re.match(r"json_schema: (\S+) (at|to) #", refusal)
            assert named and f'"{named[1]}":' in json.dumps(group["schema"]), refusal


def exact_number(text):
    number = Fraction(text) if len(text.lower().partition("e")[2]) < 4 else float(text)
    return int(number) if isinstance(number, Fraction) and number.denominator == 1 else number


@pytest.mark.oracle
def test_drawn_instances_are_valid_for_jsonschema(suite):
    jsonschema = pytest.importorskip("jsonschema")
    exact = functools.partial(json.loads, parse_float=exact_number)  # in floats, 0.3 is no multiple of 0.1
    for schema in (group["schema"] for group in suite if not group["refusal"]):
        for seed in range(10):
            tokens = draw(matcher(json_schema=schema), BYTES.stop_reasons, seed, limit=400)
            if tokens[-1] in BYTES.stop_reasons and "\\p" not in json.dumps(schema):  # re lacks \p
                text = BYTES.decode(tokens)
                assert jsonschema.Draft202012Validator(exact(json.dumps(schema))).is_valid(exact(text)), text


def test_a_broken_pattern_is_refused_and_the_next_schema_works(refused):
    with refused("pattern at #/properties/a", "unclosed group"):
        matcher(json_schema={"properties": {"a": {"type": "string", "pattern": "^(a$"}}})
    assert accepts('"a"', json_schema={"type": "string", "pattern": "^(a)$"})


def test_a_reference_steps_into_an_array():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/n"}}, "required": ["next"]}
    schema = {"$defs": {"n": {"anyOf": [node, {"type": "integer"}]}}, "$ref": "#/$defs/n/anyOf/0"}
    assert accepts('{"next": {"next": 1}}', json_schema=schema)
    assert not accepts('{"next": {"next": "1"}}', json_schema=schema)
    assert not accepts("1", json_schema=schema)


@pytest.mark.parametrize("keyword", ["$ref", "$schema"])
def test_nothing_is_fetched(keyword, tmp_path, refused):
    (tmp_path / "a.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for address in (f"http://127.0.0.1:{server.getsockname()[1]}/a.json", (tmp_path / "a.json").as_uri()):
            with refused(f"{keyword} at #"):
                matcher(json_schema={keyword: address})
        assert not select.select([server], [], [], 0)[0]


@pytest.mark.parametrize(
    "options",
    [
        {"json_schema": {}},
        {"json_schema": {"x-guidance": {"whitespace_pattern": r"\s+"}}},
        {"lark": "start: %json {}"},
    ],
)
def test_whitespace_runs_out_everywhere(options):
    text, blanks = '{"a":[1,{},null],"b":true}', BYTES.encode("\n\r\t ")
    for end in (end for end in range(len(text) + 1) if text[:end].count('"') % 2 == 0):
        state, run = matcher(**options), 0
        assert takes(state, BYTES.encode(text[:end]))
        while blank := next((token for token in blanks if token in allowed(state)), None):
            state.accept(blank)
            assert (run := run + 1) <= 41
    assert accepts(json.dumps(json.loads(text), indent=4), **options)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"
    colour: Colour
    size: Annotated[int | None, Field(ge=1, lt=20, deprecated=True)] = None


class Branch(BaseModel):
    kind: Literal["branch"]
    cut: datetime.time
    parts: Annotated[list[Annotated["Leaf | Branch", Field(discriminator="kind")]], Field(max_length=2)]


def test_a_pydantic_class():
    leaf = '{"kind": "leaf", "colour": "red"}'
    assert accepts(f'{{"kind": "branch", "cut": "10:00:00Z", "parts": [{leaf}]}}', json_schema=Branch)
    assert not accepts(
        '{"kind": "branch", "cut": "10:00:00Z", "parts": [{"colour": "red"}]}', json_schema=Branch
    )
    assert not accepts('{"colour": "red", "more": 1}', json_schema=Leaf)
    for seed in range(20):
        Leaf.model_validate_json(
            BYTES.decode(draw(matcher(json_schema=Leaf), BYTES.stop_reasons, seed, 2000))
        )


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer", "maximum": 2**53 + 3}, str(2**53), str(2**53 + 4)),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, str(-(2**62)), str(2**63)),
        ({"properties": {"a\n": {"type": "null"}}}, r'{"a\n":null}', r'{"a\u000a":1}'),
        ({"properties": {"a": {"type": "null"}}}, '{"a":null}', r'{"a":null,"a":1}'),
        ({"properties": {"a": {"pattern": r"^[^\x00-\x1f]\\a$"}}}, r'{"a":"b\\a"}', r'{"a":"\\a"}'),
        ({"maximum": 9.357547693309531}, "9.3575476932", "9.357547693309533"),
        ({"patternProperties": {"^a": {"type": "null"}}}, '{"b":1}', r'{"\u0061":1}'),
        ({"properties": {"a": {"type": "null"}}}, '{"b":1}', r'{"\u0061":1}'),
        (
            {"properties": {"deprecated": {"const": {"then": 1}}}},
            '{"deprecated":{"then":1}}',
            '{"deprecated":{}}',
        ),
    ],
)
def test_corners(schema, good, bad):
    assert accepts(good, json_schema=schema)
    assert not accepts(bad, json_schema=schema)


def chain(length):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}, "type": "array"} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


def test_the_longest_chain_of_references():
    assert accepts("[[[]]]", json_schema=chain(127))


def tagged(*tags):
    options = [{"type": "object", "properties": {"t": {"const": tag}}} for tag in tags]
    references = [{"$ref": f"#/$defs/o/anyOf/{index}"} for index in range(len(tags))]
    return {"$defs": {"o": {"anyOf": options}}, "oneOf": references, "discriminator": {"propertyName": "t"}}


def test_a_discriminator_is_believed_only_if_the_tags_differ(refused):
    assert accepts('{"t":"b"}', json_schema=tagged("a", "b"))
    assert not accepts("{}", json_schema=tagged("a", "b"))
    with refused("oneOf at #"):
        json_rule(tagged("a", "a"))


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ('{"type":\n}', ["line 2, column 1"]),
        ("[1]", ["must be an object"]),
        ('{"const": NaN}', ["not finite"]),
        ('{"const": "\\ud800"}', ["U+D800"]),
        ({"type": "text"}, ["type at #", "text"]),
        (
            {"items": {"properties": {"a/b": {"uniqueItems": True}}}},
            ["uniqueItems at #/items/properties/a~1b"],
        ),
        ({"not": {}, "x-guidance": {"lenient": True}}, ["not at #"]),
        ({"items": {"type": "string", "format": "colour"}}, ["format at #/items", "colour"]),
        ({"items": {"$ref": "#/$defs/none"}}, ["$ref at #/items", "#/$defs/none"]),
        ({"type": "integer", "minimum": 5, "maximum": 2}, ["minimum at #"]),
        ({"minProperties": 2}, ["minProperties at #", "repeated"]),
        ({"enum": [[2**53 + 1]]}, ["enum at #"]),
        ({"const": 9.357547693309531}, ["const at #"]),
        ({"properties": {"a": {"const": "x\0y"}}}, ["const at #/properties/a", "control character"]),
        ({"properties": {"a": {"pattern": r"^x\x1by$"}}}, ["pattern at #/properties/a", "control character"]),
        ({"minimum": 2**53 + 1}, ["minimum at #"]),
        (chain(2000), ["256"]),
        ({"properties": {str(n): {} for n in range(2001)}}, ["2,000"]),
        pytest.param('{"items":' * 101 + "{}" + "}" * 101, ["100"], id="deep"),
        pytest.param("[" * 100_000, ["100"], id="deeper"),
    ],
)
def test_refusals(schema, words, refused):
    with refused("json_schema", *words):
        json_rule(schema)

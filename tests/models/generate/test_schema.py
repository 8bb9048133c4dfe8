"""Output that is held to a JSON schema, against the `jsonschema` package."""

import calendar
import gc
import itertools
import json
import random
import re
import sys
import weakref
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from tokenizers import Tokenizer, decoders, models

import burnish as bn
from burnish.models import _schema
from burnish.models._schema import allowed, json_grammar

from .vocabularies import Babbler, byte_level, sentencepiece, unpacked


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def tokenizer(request):
    return request.param()


def random_schema(draw, depth=3):
    low = draw.randint(-20, 20)
    leaves = [
        {"type": draw.choice(["null", "boolean", "integer", ["string", "null"]])},
        {"type": "integer", "minimum": low, "exclusiveMaximum": low + 40, "multipleOf": 3},
        {"type": "number", "minimum": low / 4, "maximum": low / 4 + 2},
        {"type": "string", "minLength": draw.randint(0, 3), "maxLength": 4},
        {"type": "string", "pattern": r"^[a-cé]{2}-\d+$"},
        {"type": "string", "format": draw.choice(["ipv4", "uuid"])},
        {"enum": ["a , b", 'q"\n€', 1.5, None, [1, {"k": 2}]]},
        {"const": "</s>"},
    ]
    if not depth or draw.random() < 0.2:
        return draw.choice(leaves)
    inner = [random_schema(draw, depth - 1) for _ in range(3)]
    members = {"type": "object", "properties": dict(zip(["a", "é", 'c"'], inner, strict=True))}
    return draw.choice(
        [
            {"type": "array", "items": inner[0], "minItems": draw.randint(0, 2), "maxItems": 3},
            {"type": "array", "prefixItems": inner, "items": False, "minItems": 2},
            members | {"required": draw.sample(["a", "é"], 1), "additionalProperties": False},
            members | {"required": ["a"], "additionalProperties": leaves[0]},
            {"anyOf": inner},
        ]
    )


@pytest.mark.parametrize("seed", range(20))
def test_random_texts_follow_random_schemas(tokenizer, seed):
    schema, babbler = random_schema(random.Random(seed)), Babbler(tokenizer, seed)
    grammar = json_grammar("test", schema)
    for _ in range(3):
        tokens = babbler.tokens(grammar)
        text = "".join(map(grammar.text_stream(tokenizer).push, tokens))
        assert text.strip() == tokenizer.decode(tokens).strip()
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def acceptor(schema):
    tokenizer, grammar = byte_level(), json_grammar("test", schema)
    size = tokenizer.backend.get_vocab_size()
    stop = next(token for token in range(size) if not tokenizer.decode([token]))
    matcher = grammar.matcher("test", tokenizer, size, [stop])

    def accepts(value):
        ids = tokenizer.encode(json.dumps(value, ensure_ascii=False), add_special_tokens=False)
        return matcher.allowed_prefix([*ids, stop]) > len(ids)

    return accepts


@pytest.mark.parametrize(
    "atom", ['[^"]', r"[^\\]", r'[^-"\]<>]', r"[\x00-\x1f]", r"[^\n]", r'\[|[a"]', ".", r"\S"]
)
def test_a_class_of_characters_takes_its_own_and_no_others(atom):
    pattern, characters = f"^({atom})$", 'a"\\\n\t -][é'
    expected = [x for x in characters if re.fullmatch(pattern, x)]
    assert list(filter(acceptor({"type": "string", "pattern": pattern}), characters)) == expected
    names = {"patternProperties": {pattern: {}}, "additionalProperties": False}
    accepts = acceptor({"type": "object"} | names)
    assert [x for x in characters if accepts({x: 1})] == expected


@pytest.mark.parametrize(("form", "rest"), [("date", ""), ("date-time", "T01:02:03Z")])
def test_dates_are_those_of_the_calendar(form, rest):
    accepts = acceptor({"type": "string", "format": form})
    for year, month in itertools.product((1900, 2000, 2016, 2023, 2024, 2100), (1, 2, 4, 12)):
        days = [
            day for day in (1, 19, 28, 29, 30, 31) if accepts(f"{year}-{month:02}-{day:02}{rest}")
        ]
        assert days == [1, 19, *range(28, calendar.monthrange(year, month)[1] + 1)]


@pytest.mark.parametrize(
    "schema",
    [
        {"const": "a\x1bb"},
        {"enum": [1, {"k": ["\x7f"]}]},
        {"const": {"\0": 1}},
        *({"pattern": f"^a{x}$"} for x in ("\x01", r"\x1B", r"[\u001b]", r"\v", r"\x{0}")),
    ],
)
def test_a_control_character_is_refused_and_not_left_out(schema):
    with pytest.raises(bn.ArgumentError, match="control character"):
        json_grammar("test", schema)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(ge=1, le=2**63 - 1)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Home | None" = None


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


def test_a_class_with_references_and_a_tagged_union(tokenizer):
    grammar, babbler = json_grammar("test", Home), Babbler(tokenizer)
    pets = [Home.model_validate_json("".join(babbler.pieces(grammar))).pet for _ in range(10)]
    assert {type(pet) for pet in pets} == {Cat, Dog}
    assert json_grammar("test", json.dumps(Home.model_json_schema())) == grammar


def test_what_is_valid_stays_possible_but_for_runs_of_white_space(tokenizer):
    schema = {"type": "object", "x-guidance": {"whitespace_flexible": True}}
    grammar, babbler = json_grammar("test", schema), Babbler(tokenizer)
    value = {"a": [1, -2.5e-9, {"é€": None}], "": 'x  "\n'}
    for options in ({}, {"indent": 4}, {"separators": ",:"}):
        assert babbler.accepts(grammar, json.dumps(value, ensure_ascii=False, **options))
    for text in ("{  }", "{\n\n}", "{\n" + " " * 40 + "}", "   {}", "{}  ", "[]", "{"):
        assert not babbler.accepts(grammar, text), text


def test_a_declared_property_cannot_come_again_in_another_spelling(tokenizer):
    grammar = json_grammar("test", {"properties": {"a": {"type": "null"}, "\n": {"type": "null"}}})
    assert Babbler(tokenizer).accepts(grammar, '{"a": null, "b": 1}')
    for text in ('{"a": null, "a": 1}', r'{"\u0061": 1}'):
        assert not Babbler(tokenizer).accepts(grammar, text), text


def test_stop_tokens_come_only_where_the_text_may_end(tokenizer):
    seven, size = tokenizer.encode("7")[0], tokenizer.backend.get_vocab_size()
    stops = [tokenizer.backend.token_to_id("</s>"), seven, size + 5]
    matcher = json_grammar("test", {"type": "integer"}).matcher("test", tokenizer, size + 9, stops)
    assert not {*stops} & {*unpacked(matcher.mask())}
    with pytest.raises(bn.ArgumentError, match="does not allow"):
        matcher.advance(seven)
    matcher.advance(tokenizer.encode("1")[0])
    assert {*stops} < {*unpacked(matcher.mask())} and not matcher.finished
    matcher.advance(seven)
    assert matcher.finished and {*stops} == {*unpacked(matcher.mask())}


def test_only_a_text_that_follows_other_text_keeps_its_first_space(tokenizer):
    grammar, (token,) = json_grammar("test", {}), tokenizer.encode(" {")
    streams = (grammar.text_stream(tokenizer, tokenizer.encode(x)) for x in ("", "<s>", "a<s>"))
    assert [each.push(token) for each in streams] == ["{", "{", " {"]


def test_a_text_ends_without_any_stop_token(tokenizer):
    matcher = json_grammar("test", {"enum": [1, 10]}).matcher("test", tokenizer, 400, [])
    for digit, is_last in (("1", False), ("0", True)):
        matcher.advance(*tokenizer.encode(digit))
        assert matcher.finished == is_last


@pytest.mark.parametrize("seed", range(4))
def test_drafts_see_the_masks_of_single_steps_and_change_nothing(tokenizer, seed):
    babbler = Babbler(tokenizer, seed)
    grammar = json_grammar("test", random_schema(random.Random(seed)))
    tokens, plain, expected = babbler.tokens(grammar), babbler.matcher(grammar), []
    tokens += [] if tokens[-1] in babbler.stops else babbler.stops[:1]
    for token in tokens:
        expected.append(plain.mask())
        plain.advance(token)
    expected.append(plain.mask())
    matcher = babbler.matcher(grammar)
    for at, token in enumerate(tokens):
        drafts = tokens[at : at + 4]
        assert matcher.allowed_prefix(drafts) == len(drafts)
        np.testing.assert_array_equal(matcher.masks(drafts), expected[at : at + 5])
        if at < 6:
            passing = [each for each in range(babbler.size) if matcher.allowed_prefix([each])]
            assert passing == unpacked(expected[at]).tolist()
        matcher.advance(token)
    matcher.rollback(len(tokens))
    np.testing.assert_array_equal(matcher.mask(), expected[0])


def test_masks_unpack_on_each_device(device):
    masks = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 3), np.int32)
    expected = np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")[:, :90]
    for unpack in (allowed, bn.jit(allowed)):
        assert unpack(bn.asarray(masks, device=device), 90).tolist() == (expected == 1).tolist()


def nested(schema, depth):
    return nested({"items": schema}, depth - 1) if depth else schema


CHAIN = {str(i): nested({"$ref": f"#/$defs/{i + 1}"}, 7) for i in range(490)} | {"490": {}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ('{"type": ', "not valid JSON"),
        ("[]", "must be a JSON object"),
        ({"minimum": float("nan")}, "not valid JSON"),
        ({"enum": {1}}, "holds a set"),
        ({"type": "strng"}, "Invalid type: strng$"),
        ({"properties": {"a": "string"}}, "#/properties/a must be an object"),
        ({"items": {"uniqueItems": True}}, "#/items has 'uniqueItems'"),
        ({"$ref": "#/x/y", "x": {"y": {"not": {}}}}, "#/x/y has 'not'"),
        ({"$schema": "draft-07", "dependentRequired": {}}, "'dependentRequired'"),
        ({"max_length": 3}, "did you mean 'maxLength'"),
        ({"minProperties": 2}, "minProperties"),
        ({"const": 2**53 + 1}, "beyond"),
        ({"type": "string", "format": "colour"}, "Unknown format: colour"),
        ({"type": "string", "pattern": "("}, "unclosed group"),
        ({"pattern": "(?=a)"}, "look around"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "use anyOf"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "other.json#/a"}, "nothing outside the schema is fetched"),
        ({"$defs": {"unused": {"$ref": "other.json"}}}, "other.json"),
        ({"$ref": "#/$defs/a"}, "points at nothing"),
        ({"items": {"$id": "inner", "items": {"$ref": "#"}}}, r"inner \$id"),
        ({"description": "a" * 2**20}, "the limit is 1,048,576"),
        (nested({}, 101), "limit of 100"),
        pytest.param("[" * 100_000, "limit of 100", id="brackets"),
        ({"required": [*map(str, range(60_000))]}, "limit of 1,000"),
        ({"const": dict.fromkeys(range(2000))}, "limit of 1,000"),
        ({"anyOf": [{}] * 5001}, "limit of 5,000"),
        ({"$ref": "#/$defs/0", "$defs": CHAIN}, "limit of 500"),
        ({"allOf": [{"anyOf": [{"required": [a]}, {"required": [a * 2]}]} for a in "abcdefghijklmnopqrst"]}, "too large"),  # noqa: E501
    ],
)  # fmt: skip
def test_a_bad_schema_is_refused_with_its_cause(schema, message):
    with pytest.raises(bn.ArgumentError, match=message):
        json_grammar("test", schema)


def test_what_a_schema_needs_is_named(monkeypatch):
    grammar = json_grammar("test", {"const": "ab"})
    with pytest.raises(TypeError, match="model_json_schema"):
        json_grammar("test", int)
    with pytest.raises(bn.ArgumentError, match="needs a tokenizer"):
        grammar.matcher("test", None, 9, [])
    backend = Tokenizer(models.BPE({"a": 0, "b": 1}, []))
    backend.decoder = decoders.Fuse()
    with pytest.raises(bn.ArgumentError, match="vocabulary lacks a character"):
        grammar.matcher("test", bn.models.Tokenizer(backend), 2, [])
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(bn.MissingExtra, match=r"pip install .*llguidance.*\[models\]"):
        json_grammar("test", {})


def test_a_vocabulary_is_indexed_once_until_it_changes_or_goes():
    tokenizer = byte_level()
    trie = weakref.ref(_schema._trie("test", tokenizer))
    assert _schema._trie("test", tokenizer) is trie()
    tokenizer.backend.add_tokens(["null"])
    assert Babbler(tokenizer).accepts(json_grammar("test", {"type": "null"}), "null")
    trie = weakref.ref(_schema._trie("test", tokenizer))
    del tokenizer
    gc.collect()
    assert trie() is None


def test_the_bytes_of_tokens_add_up_to_their_text(tokenizer):
    text = ' a é€😀\ufffd{"<tool_call></s>\n'
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()
    assert tokenizer.token_bytes(9999) == b""
    with pytest.raises(bn.IndexOutOfRange):
        tokenizer.token_bytes(-1)

"""Tokenizers and chat templates, against `transformers`."""

import json
import sys

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import burnish as bn
from burnish.models._tokenizer import TextStream

from .conftest import byte_tokenizer

MESSAGES = [
    {"role": "system", "content": " Be <brief> & naïve. "},
    {"role": "user", "content": "a b"},
    {"role": "assistant", "content": "c"},
    {"role": "user", "content": "b"},
]


def words():
    """Like BERT's, with the padding and truncation that some published files store."""
    names = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "a", "b", "c"]
    backend = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "[UNK]"))
    backend.add_special_tokens(names[:4])
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    backend.enable_padding(length=9)
    backend.enable_truncation(3)
    return backend


@pytest.fixture
def folder(tmp_path):
    special = {"pad_token": "[PAD]", "bos_token": "[CLS]", "eos_token": "[SEP]"}
    backend = words()
    bn.models.Tokenizer(backend, chat_template="é", special_tokens=special).save(tmp_path)
    assert backend.padding and backend.truncation
    backend.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


@pytest.mark.parametrize("max_length", [None, 4])
def test_encoding_ignores_stored_padding_and_truncation(folder, max_length):
    ours = bn.models.Tokenizer.from_folder(folder)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    texts = ["a b c a", "", "c"]
    tokens, mask = ours.encode_batch(texts, max_length=max_length)
    expected = theirs(texts, padding=True, truncation=bool(max_length), max_length=max_length)
    assert (tokens.tolist(), mask.tolist()) == (expected.input_ids, expected.attention_mask)
    assert ours.encode(texts[0]) == bn.models.Tokenizer(words()).encode(texts[0])
    assert ours.encode(texts[0]) == theirs.encode(texts[0])
    assert ours.decode(tokens[2]) == "c"
    assert ours.decode(tokens[2], skip_special_tokens=False) == theirs.decode(tokens[2].tolist())
    assert ours.chat_template == theirs.chat_template == "é"


def test_older_forms_of_the_settings(folder):
    (folder / "chat_template.jinja").unlink()
    templates = [{"name": "tools", "template": "x"}, {"name": "default", "template": "y"}]
    settings = {"chat_template": templates, "eos_token": {"content": "[SEP]"}, "pad_token": None}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "special_tokens_map.json").write_text('{"unk_token": "[UNK]"}')
    tokenizer = bn.models.Tokenizer.from_folder(folder)
    assert tokenizer.chat_template == "y"
    assert tokenizer.special_tokens == {"eos_token": "[SEP]", "unk_token": "[UNK]"}
    (folder / "tokenizer.json").unlink()
    assert bn.models.Tokenizer.from_folder(folder) is None


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", b'{"model": '),
        ("tokenizer_config.json", b"[]"),
        ("tokenizer_config.json", b'{"eos_token": 3}'),
        ("chat_template.jinja", b"\xff"),
    ],
)
def test_a_damaged_file_is_named(folder, name, content):
    (folder / name).write_bytes(content)
    with pytest.raises(bn.FormatError, match=name):
        bn.models.Tokenizer.from_folder(folder)


def test_bad_arguments(folder, monkeypatch):
    tokenizer = bn.models.Tokenizer.from_folder(folder)
    with pytest.raises(bn.IndexOutOfRange, match="no token 7"):
        tokenizer.decode([7])
    with pytest.raises(TypeError, match=r"pass \[text\]"):
        tokenizer.encode_batch("a b")
    with pytest.raises(bn.ArgumentError, match="max_length must be at least 3"):
        tokenizer.encode_batch(["a"], max_length=2)
    with pytest.raises(bn.ArgumentError, match="message 1"):
        tokenizer.render_chat([MESSAGES[0], {"role": "user", "text": "a"}])
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(bn.MissingExtra, match=r"pip install .*jinja2.*\[models\]"):
        tokenizer.render_chat(MESSAGES)


def pieces(tokenizer, tokens, after=()):
    text = TextStream(tokenizer, after)
    return [*map(text.push, tokens), text.rest()]


def test_a_character_is_held_until_it_is_whole():
    tokenizer = byte_tokenizer()
    assert pieces(tokenizer, tokenizer.encode("a€é")[:-1]) == ["a", "", "", "€", "", "\ufffd"]


def test_spaces_survive_a_decoder_that_strips_the_first():
    names = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in "€".encode())]
    vocabulary = {name: i for i, name in enumerate(names)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.add_special_tokens(["<s>"])
    backend.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer = bn.models.Tokenizer(backend)
    for prompt in ("a", "a€", "a<s>"):
        for text in (" a  a<s> a", "€€ a"):
            got = pieces(tokenizer, tokenizer.encode(text), tokenizer.encode(prompt))
            assert "".join(got) == text.replace("<s>", "")


def test_a_stray_byte_does_not_spoil_the_character_before_it():
    names = [f"<0x{byte:02X}>" for byte in "é€".encode()]
    backend = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    assert "".join(pieces(bn.models.Tokenizer(backend), [0, 1, 2])) == "é\ufffd"


TEMPLATE = """\
{{- bos_token }}
{% macro quoted(text, mark='"') %}{{ mark ~ text | trim ~ mark }}{{ caller() if caller }}{% endmacro %}
{% set seen = namespace(users=0, text='') %}
{% if tools is not none %}{{ tools | tojson(indent=2) }}{% endif %}
{% for message in messages if message.role != 'tool' %}
    {% if message.role == 'system' %}
        {{ message | tojson }}{% continue %}
    {% elif message.role == 'assistant' %}
        {% generation %}{{ quoted(message['content']) + eos_token }}{% endgeneration %}
    {% else %}
        {% set seen.users = seen.users + 1 %}
        {% set block | upper | trim %} {{ message.content.split(' ')[-1] }} {% endset %}
        {% call quoted(block, mark='-' * 2 ** 2) %}{{ loop.index }}/{{ loop.length }}{% endcall %}
    {% endif %}
    {% if loop.last %}{% break %}{% endif %}
    {% filter upper | replace('N', 'm') %}next{% endfilter %}
{% else %}nothing
{% endfor %}
{{ seen.users % 5 }} {{ strftime_now('%Y') | length }} {{ messages[1:] | map(attribute='role') | list }}
{% if missing is defined and missing.x or add_generation_prompt %}go{% endif %}"""  # noqa: E501


@pytest.mark.parametrize(
    "options", [{"add_generation_prompt": True}, {"add_generation_prompt": False, "tools": [{}]}]
)
def test_a_template_renders_as_in_transformers(folder, options):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    expected = theirs.apply_chat_template(MESSAGES, tokenize=False, **options)
    assert bn.models.Tokenizer.from_folder(folder).render_chat(MESSAGES, **options) == expected


@pytest.mark.parametrize("as_files", [False, True])
@pytest.mark.parametrize("options", [{}, {"tools": []}, {"chat_template": "rag"}])
def test_named_templates_and_null_fields(folder, as_files, options):
    named = {name: name + "{{ messages | tojson }}" for name in ("default", "tool_use", "rag")}
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    theirs.chat_template = named
    (folder / "chat_template.jinja").unlink()
    theirs.save_pretrained(folder, save_jinja_files=as_files)
    messages = [{"role": "assistant", "content": None, "tool_calls": [], "reasoning": "hm"}]
    expected = theirs.apply_chat_template(messages, tokenize=False, **options)
    ours = bn.models.Tokenizer.from_folder(folder)
    assert ours.render_chat(messages, **options) == expected
    ours.model_max_length = 9
    ours.save(folder / "again")
    assert transformers.AutoTokenizer.from_pretrained(folder / "again").chat_template == named


def test_a_rendered_chat_gets_no_second_set_of_markers():
    tokenizer = bn.models.Tokenizer(words(), chat_template="[CLS]{{ messages[0].content }}")
    assert tokenizer.encode(tokenizer.render_chat(MESSAGES[1:])) == [2, 4, 5]


def render(template, messages=MESSAGES):
    return bn.models.Tokenizer(words(), chat_template=template).render_chat(messages)


def test_a_long_chat_has_fuel_enough():
    template = """{% set all = namespace(text='') %}
    {%- for m in messages %}{% set all.text = all.text + m.content + '.' %}{% endfor %}{{ all.text }}"""  # noqa: E501
    assert len(render(template, [{"role": "user", "content": "a" * 999}] * 500)) == 500_000


def test_a_template_may_refuse_the_messages():
    with pytest.raises(bn.ArgumentError, match="refuses these messages: roles must alternate"):
        render("{{ raise_exception('roles must alternate') }}")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("\n{% if %}", "on line 2"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ messages.__class__ }}", "forbids list.__class__"),
        ("{{ messages.append(1) }}", "forbids list.append"),
        ("{% include 'other' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        ("{{ 'a' * 10**9 }}", "too much text"),
        ("{{ 9 ** (9 ** 9) }}", "too many steps"),
        ("{{ 'a' | center(10**9) }}", "too large a number"),
        (
            "{% set n = namespace(s='a') %}"
            "{% for i in range(30) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "too much text",
        ),
    ],
)
def test_a_broken_or_runaway_template_raises(template, message):
    with pytest.raises(bn.FormatError, match=f"chat template failed.*{message}"):
        render(template)


def test_a_release_of_tokenizers_with_another_interface_is_named(monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(bn.MissingExtra, match=r"1\.0\.1.*tokenizers<1"):
        bn.models.Tokenizer(Tokenizer(models.BPE()))

"""Each class of tokenizer, with each option, gives the ids and the text of `transformers`."""

import json
import pickle

import pytest
import tokenizers
import transformers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors

import burnish as bn
from quantize import tiny

TEXTS = [tiny.TEXT, "The Café's 東京 , isn't it ? [MASK] <new> a</s>b <|endoftext|> ", " ", ""]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "cafe", "Café", "'", "s"]
WORDS += ["is", "##n", "t", "it", "?", ",", "東", "京", "東京", "a", "b"]
NEW = {"content": "<new>", "special": False, "lstrip": True, "normalized": False}


def backend(kind):
    """A tokenizer whose stored steps are not those that its class would build."""
    if kind == "words":
        made = tokenizers.Tokenizer(models.WordPiece({word: i for i, word in enumerate(WORDS)}))
        made.normalizer, made.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    elif kind == "unigram":
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "▁a", "b", "▁it", "s"]
        made = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 3))
        made.normalizer, made.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Metaspace()
    else:
        made = tiny.tokenizer(kind).backend
    return made


def write(folder, kind, model_type, files):
    made = backend(kind)
    if files.pop("older", False):
        made.model.save(str(folder))
    else:
        made.save(str(folder / "tokenizer.json"))
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    for name in ("special_tokens_map", "added_tokens"):
        if name in files:
            (folder / f"{name}.json").write_text(json.dumps(files.pop(name)))
    (folder / "tokenizer_config.json").write_text(json.dumps(files))


pytestmark = pytest.mark.filterwarnings("ignore:`max_length` is ignored")
LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
CASES = [
    ("words", "bert", {}),
    ("words", "bert", {"do_lower_case": False, "clean_up_tokenization_spaces": True}),
    ("words", "bert", {"strip_accents": False, "tokenize_chinese_chars": False}),
    ("words", None, {"tokenizer_class": "DistilBertTokenizer", "split_special_tokens": True}),
    ("words", "bert", {"older": True, "added_tokens": {"<new>": len(WORDS)}, "max_len": 12}),
    (
        "words",
        "bert",
        {"added_tokens_decoder": {"22": NEW}, "special_tokens_map": {"cls_token": "a"}},
    ),
    ("words", "bert", {"cls_token": "b", "special_tokens_map": {"cls_token": {"content": "a"}}}),
    ("words", "bert", {"additional_special_tokens": ["<new>"], "truncation_side": "left"}),
    ("words", "bert", {"extra_special_tokens": {"image_token": "<new>"}, "model_max_length": 9}),
    ("words", "bert", {"padding_side": "left"}),
    ("unigram", "bert", {"tokenizer_class": "XLMRobertaTokenizer"}),
    ("unigram", "xlm-roberta", {}),
    ("words", "distilbert", {}),
    ("words", "mpnet", {"do_lower_case": False}),
    ("words", "modernbert", {"tokenizer_class": "BertTokenizer", "pad_token": "[PAD]"}),
    ("gpt-2", "roberta", {"older": True}),
    ("gpt-2", "roberta", {"add_prefix_space": True, "trim_offsets": False}),
    ("smollm", "gpt2", {"clean_up_tokenization_spaces": True}),
    ("smollm", "llama", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
    ("gpt-2", "gpt2", {"older": True, "add_bos_token": True}),
    ("gpt-2", "gpt2", {"add_bos_token": True, "unk_token": None}),
    ("gpt-2", "qwen2", LLAMA),
    ("llama-bpe", "llama", LLAMA | {"bos_token": "<s>"}),
    ("llama-bpe", "llama", {"eos_token": {"__type": "AddedToken", "content": "<new>"}}),
    ("sentencepiece", "llama", LLAMA),
    ("sentencepiece", "llama", LLAMA | {"legacy": True, "add_eos_token": True}),
    ("sentencepiece", "llama", LLAMA | {"add_prefix_space": False}),
    ("sentencepiece", "mistral", LLAMA),
    ("sentencepiece", "llama", LLAMA | {"pad_token": "</s>"}),
]


def assert_alike(ours, theirs):
    assert ours.special_tokens == theirs.special_tokens_map
    assert ours.padding_side == theirs.padding_side
    keys = {"return_offsets_mapping": True}
    paddings = [{"padding": each, "max_length": 11} for each in (True, "max_length")]
    for arguments in [(TEXTS,), (TEXTS[:2], TEXTS[1::-1])]:
        cuts = [{}, {"truncation": True}, {"max_length": 11, "truncation": True}]
        for cut in cuts + paddings * (theirs.pad_token is not None):
            assert ours(*arguments, **keys, **cut) == dict(
                theirs(*arguments, **keys, **cut, return_token_type_ids=True)
            )
    ids = theirs.encode(TEXTS[1])
    for skip in (False, True):
        assert ours.decode(ids, skip_special_tokens=skip) == theirs.decode(ids, skip)


@pytest.mark.parametrize(("kind", "model_type", "files"), CASES)
def test_a_folder_is_read_and_written_as_in_transformers(kind, model_type, files, tmp_path):
    write(tmp_path, kind, model_type, dict(files))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ours = bn.models.Tokenizer.from_folder(tmp_path)
    assert_alike(ours, theirs)
    assert_alike(pickle.loads(pickle.dumps(ours)), theirs)

    # Alone in a folder, with no model's config to tell its class.
    ours.save(tmp_path / "alone")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "alone")
    assert_alike(ours, saved)
    assert (type(saved), saved.model_input_names) == (type(theirs), theirs.model_input_names)


def test_changes_to_a_loaded_tokenizer_are_saved(tmp_path):
    write(tmp_path, "words", "bert", {"older": True})
    ours = bn.models.Tokenizer.from_folder(tmp_path)
    ours.backend.add_tokens([AddedToken("<new>", lstrip=True)])
    ours.special_tokens["bos_token"], ours.model_max_length = "[CLS]", 8
    for normalizer, is_bert in [(ours.backend.normalizer, True), (normalizers.NFD(), False)]:
        ours.backend.normalizer = normalizer
        ours.save(tmp_path)
        saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
        assert_alike(ours, saved)
        assert isinstance(saved, transformers.BertTokenizer) == is_bert
        assert "token_type_ids" in saved("a", "b") and not (tmp_path / "vocab.txt").exists()
    ours.special_tokens["pad_token"] = "<nowhere>"
    with pytest.raises(bn.ArgumentError, match="'<nowhere>' is not in the vocabulary"):
        ours.save(tmp_path)


def test_a_token_with_a_role_is_whole_before_a_save_as_after(tmp_path):
    ours = bn.models.Tokenizer(backend("words"), special_tokens={"mask_token": "[MASK]"})
    ours.save(tmp_path)
    assert_alike(ours, transformers.AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.parametrize("truncation", [True, "only_first", "only_second"])
def test_pairs_are_cut_and_padded_alike(truncation, tmp_path):
    write(tmp_path, "words", "bert", {})
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ours = bn.models.Tokenizer.from_folder(tmp_path)
    for length in (9, 10):
        firsts, seconds = ((12, 5), (5, 12))[truncation == "only_second"]
        firsts, seconds = (12, 12) if truncation is True else (firsts, seconds)
        pairs = [("a " * m, "b " * n) for m in range(1, firsts) for n in range(1, seconds)]
        options = {"padding": True, "truncation": truncation, "max_length": length}
        assert ours(pairs, **options) == dict(theirs(pairs, **options))
    expected = theirs(pairs, padding=True)
    keys = "input_ids", "attention_mask", "token_type_ids"
    assert [x.tolist() for x in ours.encode_batch(pairs)] == [expected[key] for key in keys]
    assert ours.encode("a", "b") == theirs.encode("a", "b")
    with pytest.raises(bn.ArgumentError, match="do not fit"):
        ours("a " * 9, "b", truncation="only_second", max_length=9)
    with pytest.raises(bn.ArgumentError, match="each of 2 texts, got 1"):
        ours(["a", "b"], ["a"])


def test_offsets_are_trimmed_once_when_a_text_is_cut(tmp_path):
    made = backend("gpt-2")
    made.post_processor = processors.RobertaProcessing(("</s>", 781), ("<s>", 780))
    bn.models.Tokenizer(made).save(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert_alike(bn.models.Tokenizer.from_folder(tmp_path), theirs)


@pytest.mark.parametrize(("kind", "model_type"), [("words", "bert"), ("gpt-2", "gpt2")])
def test_files_as_windows_saves_them(kind, model_type, tmp_path):
    write(tmp_path, kind, model_type, {"older": True, "additional_special_tokens": ["<new>"]})
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for file in tmp_path.iterdir():
        file.write_text(file.read_text("utf-8") + "\n\n", "utf-8-sig", newline="\r\n")
    assert_alike(bn.models.Tokenizer.from_folder(tmp_path), theirs)


def test_a_vocabulary_with_no_unknown_token_is_blamed(tmp_path):
    write(tmp_path, "words", "bert", {"older": True})
    (tmp_path / "vocab.txt").write_text("a\n")
    with pytest.raises(bn.FormatError, match=r"cannot encode 'b'.*UNK"):
        bn.models.Tokenizer.from_folder(tmp_path).encode("b")

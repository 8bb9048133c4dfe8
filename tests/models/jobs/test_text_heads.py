"""`classify`, `rerank`, `tag` and `answer`, against transformers and sentence-transformers."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder
from tokenizers import ByteLevelBPETokenizer

import burnish as bn

from ..pretrained.tiny import assert_close, outputs
from .texts import LONG, TEXTS, write

NAMES = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}
TAGS = {"id2label": dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "DATE"]))}
STEMS = ["Bert", "DistilBert", "Roberta", "MPNet", "ModernBert"]


def assert_same_scores(ours, theirs):
    assert [list(row) for row in ours] == [[x["label"] for x in row] for row in theirs]
    got = np.array([list(row.values()) for row in ours])
    assert_close(got, [[x["score"] for x in row] for row in theirs])


@pytest.mark.parametrize(
    ("stem", "options"),
    [
        *((stem, NAMES) for stem in STEMS),
        ("ModernBert", NAMES | {"classifier_pooling": "mean"}),
        ("Bert", NAMES | {"problem_type": "multi_label_classification"}),
        ("Bert", NAMES | {"problem_type": "regression"}),
        ("Bert", {"num_labels": 1}),
    ],
)
def test_classify_texts_and_pairs(stem, options, tmp_path):
    write(tmp_path, f"{stem}ForSequenceClassification", **options)
    ours = bn.models.load(tmp_path)
    theirs = transformers.pipeline("text-classification", str(tmp_path), device="cpu")
    expected = theirs([*TEXTS, {"text": TEXTS[2], "text_pair": TEXTS[1]}], top_k=None)
    assert_same_scores(ours.classify([*TEXTS, (TEXTS[2], TEXTS[1])]), expected)
    assert_same_scores([ours.classify(TEXTS[1], top_k=2)], [expected[1][:2]])


def test_classify_cuts_only_if_asked_and_sums_classes_of_one_name(tmp_path):
    write(tmp_path, "BertForSequenceClassification", **NAMES)
    ours = bn.models.load(tmp_path)
    theirs = transformers.pipeline("text-classification", str(tmp_path), device="cpu")
    with pytest.raises(bn.ShapeError, match="index 0 has 92 tokens"):
        ours.classify([LONG])
    found = ours.classify(LONG, truncation=True)
    assert_same_scores([found], theirs([LONG], top_k=None, truncation=True))
    ours.labels = ["a", "b", "a"]
    merged = {"a": found["no"] + found["yes"], "b": found["maybe"]}
    assert ours.classify(LONG, truncation=True) == pytest.approx(merged)
    assert ours.classify([]) == []


def test_a_new_heads_problem_is_saved(tmp_path):
    write(tmp_path, "DistilBertModel")
    ours = bn.models.load(tmp_path).set_head("text-classification", ["red", "round"])
    ours.problem_type = "multi_label_classification"
    bn.models.save(tmp_path, ours)
    theirs = transformers.pipeline("text-classification", str(tmp_path), device="cpu")
    assert_same_scores(found := ours.classify(TEXTS), theirs(TEXTS, top_k=None))
    assert abs(sum(found[0].values()) - 1) > 1e-3


def test_rerank_cuts_pairs_and_gives_raw_scores(tmp_path, device):
    write(tmp_path, "BertForSequenceClassification", {"model_max_length": 21}, num_labels=1)
    theirs = CrossEncoder(str(tmp_path), device="cpu", activation_fn=torch.nn.Identity())
    ours, documents = bn.models.load(tmp_path, device=device), [*TEXTS, LONG] * 7
    for query in ("the cat", LONG):
        expected = theirs.predict([(query, document) for document in documents])
        assert_close(ours.rerank(query, documents), expected)
    assert ours.rerank("a", []).shape == (0,)


def test_rerank_follows_a_saved_cross_encoder(tmp_path):
    write(tmp_path / "body", "BertForSequenceClassification", num_labels=1)
    options = {"prompts": {"ask": "the cat "}, "default_prompt_name": "ask", "max_length": 15}
    theirs = CrossEncoder(str(tmp_path / "body"), device="cpu", **options)
    theirs.save(str(tmp_path / "whole"), create_model_card=False)
    expected = theirs.predict([("sat", text) for text in TEXTS], activation_fn=torch.nn.Identity())
    assert_close(bn.models.load(tmp_path / "whole").rerank("sat", TEXTS), expected)


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize("stem", ["Bert", "Roberta"])
def test_tag_groups_whole_words(stem, tmp_path):
    write(tmp_path, f"{stem}ForTokenClassification", **TAGS, vocab_size=300)
    if stem == "Roberta":
        pieces = ByteLevelBPETokenizer()
        special = ["<pad>", "<s>", "</s>", "<unk>", "<mask>"]
        pieces.train_from_iterator(TEXTS, 275, special_tokens=special, show_progress=False)
        for file in tmp_path.glob("tokenizer*"):
            file.unlink()
        pieces.save_model(str(tmp_path))
    options = {"device": "cpu", "aggregation_strategy": "first"}
    expected = transformers.pipeline("token-classification", str(tmp_path), **options)(TEXTS)
    ours = bn.models.load(tmp_path)
    assert sum(map(len, expected)) > 10
    for found, wanted in zip(
        [*ours.tag(TEXTS), ours.tag(TEXTS[2])], [*expected, expected[2]], strict=True
    ):
        assert found == [
            {key: x[key] for key in ("start", "end")}
            | {"label": x["entity_group"], "score": pytest.approx(x["score"], abs=2e-5)}
            for x in wanted
        ]
    with pytest.raises(bn.ShapeError, match=r"index 0 has \d+ tokens.*split it"):
        ours.tag([LONG])
    assert ours.tag([]) == []


def test_answer_is_the_likeliest_span(tmp_path):
    theirs = write(tmp_path, "BertForQuestionAnswering").eval()
    tokenizer, contexts = transformers.AutoTokenizer.from_pretrained(tmp_path), TEXTS[1:]
    ours = bn.models.load(tmp_path)
    for context, found in zip(contexts, ours.answer("the cat", contexts), strict=True):
        pair = tokenizer("the cat", context)
        places = [0, *(i for i, text in enumerate(pair.sequence_ids()) if text == 1)]
        logits = outputs(theirs, **{key: [row] for key, row in pair.items()})
        starts, ends = (x[0, places].softmax(0) for x in logits.values())
        count = len(places)
        spans = [(i, j) for i in range(1, count) for j in range(i, min(i + 30, count))]
        i, j = max(spans, key=lambda span: starts[span[0]] * ends[span[1]])
        start, end = pair.token_to_chars(places[i]).start, pair.token_to_chars(places[j]).end
        score = pytest.approx(float(starts[i] * ends[j]), rel=1e-4)
        assert found == {"text": context[start:end], "start": start, "end": end, "score": score}
    assert ours.answer("the cat", "")["text"] == ""


def test_a_subclass_is_run_through_its_own_forward(tmp_path):
    class Reversed(bn.models.BERT):
        def forward(self, *inputs):
            return -super().forward(*inputs)

    write(tmp_path, "BertForSequenceClassification", num_labels=1)
    model = bn.models.load(tmp_path)
    expected, model.__class__ = -model.rerank("a", TEXTS), Reversed
    assert_close(model.rerank("a", TEXTS), expected)


def test_a_job_that_the_model_has_no_head_for(tmp_path):
    write(tmp_path, "BertModel")
    model = bn.models.load(tmp_path)
    jobs = {"classify": ["a"], "tag": ["a"], "rerank": ["a", ["b"]], "answer": ["a", "b"]}
    for job, arguments in jobs.items():
        with pytest.raises(bn.ArgumentError, match=f"{job}: .*head.*BertModel has none"):
            getattr(model, job)(*arguments)
    with pytest.raises(bn.ArgumentError, match=r"one output, got one with 3.*classify"):
        model.set_head("text-classification", 3).rerank("a", ["b"])
    with pytest.raises(TypeError, match=r"pass \[document\]"):
        model.rerank("a", "b")

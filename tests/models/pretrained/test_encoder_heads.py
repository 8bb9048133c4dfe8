"""Giving a pretrained encoder each head, and taking it to transformers and PEFT and back."""

import numpy as np
import onnxruntime
import pandas as pd
import peft
import pytest
import torch
import transformers

import burnish as bn
from burnish import nn, optim

from .tiny import TOKENS, assert_close, outputs, write

SPECIAL = {f"{role}_token_id": 1 for role in ("pad", "bos", "eos", "cls", "sep")}
STEMS = {"Bert": "query", "DistilBert": "q_lin", "Roberta": "query", "MPNet": "q"}
STEMS |= {"ModernBert": "Wqkv"}
TASKS = {
    "text-classification": ("ForSequenceClassification", 3),
    "token-classification": ("ForTokenClassification", ["O", "B-PER", "I-PER"]),
    "question-answering": ("ForQuestionAnswering", None),
    "fill-mask": ("ForMaskedLM", None),
}


def logits(model):
    found = outputs(model, input_ids=TOKENS)
    return torch.stack(found[:2], 1) if "start_logits" in found else found[0]


def pretrained(stem, folder, **options):
    return write(folder, f"{stem}ForMaskedLM", **SPECIAL, **options)


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("stem", STEMS)
def test_the_head_of_pretraining_runs_trains_and_is_saved(stem, is_tied, tmp_path):
    theirs = pretrained(stem, tmp_path, tie_word_embeddings=is_tied)
    ours = bn.models.load(tmp_path)
    assert_close(ours(TOKENS), outputs(theirs.base_model, TOKENS)[0])
    bn.models.save(tmp_path, ours)
    assert_close(logits(type(theirs).from_pretrained(tmp_path)), logits(theirs))

    assert_close(ours.set_head("fill-mask")(TOKENS), logits(theirs))
    grads = bn.grad(lambda model: nn.functional.cross_entropy(model(TOKENS).mT, TOKENS))(ours)
    optim.SGD(ours, lr=0.1).update(grads)
    theirs(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss.backward()
    torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    assert_close(ours(TOKENS), logits(theirs))
    bn.models.save(tmp_path, ours)
    assert_close(logits(type(theirs).from_pretrained(tmp_path)), logits(theirs))
    assert_close(bn.models.load(tmp_path).set_head("fill-mask")(TOKENS), logits(theirs))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("stem", STEMS)
def test_a_new_head_goes_with_adapters_and_with_the_whole_model(stem, task, tmp_path):
    pretrained(stem, base := tmp_path / "base")
    ending, labels = TASKS[task]
    ours, kind = bn.models.load(base).set_head(task, labels), getattr(transformers, stem + ending)
    nn.add_lora(ours, 2, targets=STEMS[stem])
    for name, x in ours.parameters().items():
        if name.endswith("lora_b"):
            x.assign(bn.random.normal(x.shape) * 0.2)
    expected = ours(TOKENS)
    bn.models.save_adapter(adapter := tmp_path / "adapter", ours)
    again = bn.models.load(adapter)
    assert_close((again.set_head(task) if task == "fill-mask" else again)(TOKENS), expected)
    body = kind.from_pretrained(base, **({"num_labels": 3} if labels else {}))
    assert_close(expected, logits(peft.PeftModel.from_pretrained(body, adapter)))
    bn.models.save(tmp_path / "whole", nn.merge_lora(ours))
    assert_close(expected, logits(kind.from_pretrained(tmp_path / "whole")))


@pytest.mark.parametrize("task", TASKS)
def test_a_head_that_has_adapters_itself_comes_back(task, tmp_path):
    pretrained("Roberta", tmp_path / "base")
    ours = nn.add_lora(bn.models.load(tmp_path / "base").set_head(task, TASKS[task][1]), 2)
    for name, x in ours.parameters().items():
        if name.endswith("lora_b"):
            x.assign(bn.random.normal(x.shape) * 0.2)
    bn.models.save_adapter(tmp_path / "adapter", ours)
    assert_close(bn.models.load(tmp_path / "adapter")(TOKENS), ours(TOKENS))


@pytest.mark.parametrize("stem", ["DistilBert", "Roberta", "ModernBert"])
def test_a_plain_classifier_gets_the_layers_that_go_before_it(stem, tmp_path):
    write(tmp_path, f"{stem}Model", **SPECIAL)
    ours = bn.models.load(tmp_path, dtype=bn.float64)
    ours.classifier = nn.Linear(32, 3, dtype=bn.float64)
    bn.models.save(tmp_path, ours)
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert_close(ours(TOKENS), logits(saved))
    ours.classifier = None
    bn.models.save(tmp_path, ours)
    assert_close(ours(TOKENS), logits(transformers.AutoModel.from_pretrained(tmp_path)))
    assert_close(bn.models.load(tmp_path)(TOKENS), ours(TOKENS))


def test_answers_train_through_fit_with_the_loss_of_transformers(tmp_path):
    theirs = write(
        tmp_path, "DistilBertForQuestionAnswering", dropout=0, attention_dropout=0, qa_dropout=0
    )
    ours, spans = bn.models.load(tmp_path), np.array([[2, 5], [0, 0], [20, 23]])
    options = {"loss": "cross_entropy", "optimizer": optim.SGD(ours), "epochs": 1, "verbose": False}
    loss = outputs(theirs, TOKENS, start_positions=spans[:, 0], end_positions=spans[:, 1]).loss
    assert_close(np.array(bn.train.fit(ours, (TOKENS, spans), **options)["loss"]), [loss])


def test_an_adapter_that_lacks_part_of_its_head_raises(tmp_path):
    write(tmp_path / "base", "ModernBertModel", **SPECIAL)
    body = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["Wqkv"])
    peft.get_peft_model(body, config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(bn.FormatError, match=r"neither the model nor the adapter.*head\.dense"):
        bn.models.load(tmp_path / "adapter")


def test_bad_arguments_leave_the_head_as_it_was(tmp_path):
    theirs = write(tmp_path, "BertForSequenceClassification")
    ours = bn.models.load(tmp_path)
    for arguments in [
        ("ner", 3),
        ("text-classification",),
        ("fill-mask", 3),
        ("text-classification", []),
    ]:
        with pytest.raises(bn.ArgumentError, match="set_head"):
            ours.set_head(*arguments)
    assert_close(ours(TOKENS), logits(theirs))


@pytest.mark.parametrize("stem", ["Roberta", "MPNet", "ModernBert"])
def test_positions_stay_free_in_onnx(stem, tmp_path):
    theirs, path = write(tmp_path, f"{stem}Model", **SPECIAL), tmp_path / "model.onnx"
    free = {name: {0: "batch", 1: "length"} for name in ("tokens", "mask")}
    example = TOKENS[:2, :9], np.ones((2, 9), np.int64)
    bn.export(bn.models.load(tmp_path), example, path, input_names=[*free], dynamic_axes=free)
    mask = (np.arange(24) < np.array([[24], [20], [22]])).astype(np.int64)
    found = onnxruntime.InferenceSession(path).run(None, {"tokens": TOKENS, "mask": mask})[0]
    assert_close(found, outputs(theirs, TOKENS, mask)[0])


def test_a_heads_labels_may_be_an_array_or_a_column(tmp_path):
    pretrained("Bert", tmp_path)
    model, column = bn.models.load(tmp_path), pd.Series(["spam", "ham", "spam"])
    assert model.set_head("text-classification", np.unique(column)).labels == ["ham", "spam"]
    bn.models.save(tmp_path, model.set_head("text-classification", column.unique()))
    assert transformers.AutoConfig.from_pretrained(tmp_path).id2label == {0: "spam", 1: "ham"}
    with pytest.raises(TypeError, match="labels"):
        model.set_head("text-classification", set(column))

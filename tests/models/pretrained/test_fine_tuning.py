"""Training pretrained models through `fit`: whole, with a new head, and with LoRA adapters."""

import collections
import copy

import numpy as np
import pytest
import torch
import transformers

import burnish as bn
from burnish import nn, optim

from .tiny import IMAGES, TOKENS, assert_close, outputs, write

NO_DROPOUT = {
    "GPT2LMHeadModel": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "LlamaForCausalLM": {"tie_word_embeddings": True},
}
LABELS = np.array([2, 0, 1])


def fit(model, data):
    options = {"loss": "cross_entropy", "epochs": 3, "verbose": False}
    return np.array(
        bn.train.fit(model, data, optimizer=optim.SGD(model, lr=0.1), **options)["loss"]
    )


def fit_in_pytorch(logits, parameters, targets):
    optimizer, losses = torch.optim.SGD(parameters, lr=0.1), []
    for _ in range(3):
        scores = logits().flatten(0, -2)
        loss = torch.nn.functional.cross_entropy(scores, torch.tensor(targets).flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def next_tokens():
    targets = TOKENS[:, 1:].copy()
    targets[0, :10] = -100
    return TOKENS[:, :-1], targets


@pytest.mark.parametrize("architecture", NO_DROPOUT)
def test_a_language_model_trains_as_in_pytorch(architecture, tmp_path):
    theirs = write(tmp_path, architecture, **NO_DROPOUT[architecture])
    ours, (x, y) = bn.models.load(tmp_path), next_tokens()
    losses = fit_in_pytorch(lambda: theirs(torch.tensor(x))[0], theirs.parameters(), y)
    assert_close(fit(ours, (x, y)), losses)
    assert_close(ours(TOKENS), outputs(theirs, TOKENS)[0])


@pytest.mark.parametrize(
    ("architecture", "option"),
    [("GPT2LMHeadModel", f"{place}_pdrop") for place in ("attn", "embd", "resid")]
    + [("LlamaForCausalLM", "attention_dropout")]
    + [("BertModel", f"{place}_dropout_prob") for place in ("hidden", "attention_probs")],
)
def test_each_dropout_acts_in_training_alone(architecture, option, tmp_path):
    none = NO_DROPOUT.get(
        architecture, {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    )
    write(tmp_path, architecture, **none | {option: 0.5})
    model = bn.models.load(tmp_path)
    assert model(TOKENS).tobytes() == model(TOKENS).tobytes() != model.train()(TOKENS).tobytes()


@pytest.mark.parametrize("architecture", ["ResNetForImageClassification", "BertModel"])
def test_a_new_head_on_a_frozen_body(architecture, tmp_path):
    options = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    theirs = write(tmp_path, architecture, **options).base_model
    if is_text := architecture == "BertModel":
        x = (TOKENS, np.arange(24) < np.array([[24], [9], [3]]))
    else:
        x = (IMAGES,)
    features, head = outputs(theirs, *x).pooler_output.flatten(1), torch.nn.Linear(32, 3)

    ours = bn.models.load(tmp_path).freeze()
    ours.classifier = nn.Linear(ours.config.width, 3)
    ours.classifier.load_state_dict(head.state_dict())
    losses = fit_in_pytorch(lambda: head(features), head.parameters(), LABELS)
    assert_close(fit(ours, (x, LABELS)), losses)

    bn.models.save(tmp_path / "tuned", ours)
    task = "Sequence" if is_text else "Image"
    saved = getattr(transformers, f"AutoModelFor{task}Classification")
    for logits in (
        ours(*x),
        bn.models.load(tmp_path / "tuned")(*x),
        outputs(saved.from_pretrained(tmp_path / "tuned"), *x).logits,
    ):
        assert_close(logits, head(features).detach())


def test_a_head_on_a_bert_without_a_pooler_reads_the_first_token(tmp_path):
    first = outputs(write(tmp_path, "BertForMaskedLM").bert, TOKENS)[0][:, 0].numpy()
    ours = bn.models.load(tmp_path)
    ours.classifier = head = nn.Linear(32, 3)
    bn.models.save(tmp_path, ours)
    assert_close(
        bn.models.load(tmp_path)(TOKENS), first @ head.weight.numpy().T + head.bias.numpy()
    )


class Corrected(torch.nn.Module):
    """LoRA as its paper defines it: a weight `w + scale * b @ a`."""

    def __init__(self, a, b, scale):
        super().__init__()
        self.a, self.b = (torch.nn.Parameter(torch.tensor(x.numpy())) for x in (a, b))
        self.scale = scale

    def forward(self, weight):
        return weight + self.scale * self.b @ self.a


def test_lora_trains_and_merges_as_a_corrected_weight_does_in_pytorch(tmp_path):
    theirs = write(tmp_path, "LlamaForCausalLM", tie_word_embeddings=True).requires_grad_(False)
    theirs.lm_head.weight = copy.deepcopy(theirs.lm_head.weight)
    ours, (x, y) = bn.models.load(tmp_path), next_tokens()
    assert nn.add_lora(ours, 4, alpha=12, targets=["v_proj", "layers.1.mlp.*", "lm_head"]) is ours
    assert_close(ours(x), outputs(theirs, x)[0])

    adapted = {name: m for name, m in ours.named_modules() if hasattr(m, "lora_a")}
    assert len(adapted) == 2 + 3 + 1
    for name, adapter in adapted.items():
        correction = Corrected(adapter.lora_a, adapter.lora_b, 3)
        layer = theirs.get_submodule(name)
        torch.nn.utils.parametrize.register_parametrization(layer, "weight", correction)
    trained = [p for p in theirs.parameters() if p.requires_grad]
    assert_close(fit(ours, (x, y)), fit_in_pytorch(lambda: theirs(torch.tensor(x))[0], trained, y))

    expected = outputs(theirs, x)[0]
    assert_close(ours(x), expected)
    bn.models.save(tmp_path / "merged", nn.merge_lora(ours))
    merged = bn.models.load(tmp_path / "merged")
    assert_close(merged(x), expected)
    assert not merged.config.tied


def test_lora_over_quantized_weights(tmp_path):
    write(tmp_path, "LlamaForCausalLM")
    small, data = bn.quantize(bn.models.load(tmp_path), "q4_0"), next_tokens()
    unpacked = small.clone()
    for layer in unpacked.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(layer.weight)
    blocks = {name: x.tobytes() for name, x in nn.add_lora(small).buffers().items()}
    adapters = {name: x for name, x in small.state_dict().items() if "lora_" in name}
    assert len(adapters) == 2 * 7 * 3
    nn.add_lora(unpacked).load_state_dict(adapters, strict=False)

    # The quantized product rounds its input to 8 bits, some fifteen times on the way.
    tolerance = 15**0.5 * 2**-7
    assert_close(fit(small, data), fit(unpacked, data), tolerance)
    for name in (name for name in adapters if name.endswith("lora_b")):
        assert_close(small.parameters()[name], unpacked.parameters()[name], 2 * tolerance)
    assert blocks == {name: x.tobytes() for name, x in small.buffers().items()}
    assert_close(nn.merge_lora(small)(TOKENS), unpacked(TOKENS), tolerance)


def test_lora_finds_layers_wherever_a_module_keeps_them():
    model, shared = nn.Module(), nn.Linear(4, 4)
    model.one, model.list, model.dict = shared, [[shared]], {"a": nn.Linear(4, 4)}
    model.pair = collections.namedtuple("Pair", "left right")(nn.Linear(4, 4), 3)
    before = list(model.state_dict())
    nn.add_lora(model, targets=["one", "a", "0"])
    assert model.one is model.list[0][0] and model.one.base is shared
    assert model.dict["a"].rank == model.pair.left.rank == 8
    assert list(nn.merge_lora(model).state_dict()) == before and model.one is shared


def test_lora_in_a_transformer_layer_of_half_floats():
    layer = nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0).to(bn.bfloat16).eval()
    x = bn.random.normal((3, 2, 32), dtype=bn.bfloat16)
    before = layer(x).tobytes()
    assert nn.add_lora(layer, dropout=0.5)(x).tobytes() == before
    assert layer.linear1.lora_b.dtype == bn.float32
    layer.linear1.lora_b.assign(1)
    assert before != layer(x).tobytes() == layer(x).tobytes() != layer.train()(x).tobytes()
    assert nn.merge_lora(layer).linear1.weight.dtype == bn.bfloat16


def test_bad_calls_leave_the_model_as_it_was():
    model = nn.Sequential({"first": nn.Linear(2, 2)})
    for call, message in [
        (lambda: nn.add_lora(model, 0), "rank must be at least 1"),
        (lambda: nn.add_lora(model, dropout=1), "dropout"),
        (lambda: nn.add_lora(model, targets=["first", "irst"]), "'irst'; the names end in 'first'"),
        (lambda: nn.add_lora(model, targets=[]), "at least one"),
        (lambda: nn.add_lora(model[0]), "Sequential"),
        (lambda: nn.add_lora(nn.add_lora(model.clone())), "already"),
        (lambda: nn.merge_lora(model), "no adapters"),
    ]:
        with pytest.raises(bn.ArgumentError, match=message):
            call()
    assert list(bn.grad(lambda m: m(bn.ones(2)).sum())(model)) == ["first.weight", "first.bias"]

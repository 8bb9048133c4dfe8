"""LoRA adapters go between Burnish and PEFT, in both directions."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

import burnish as bn
from burnish import nn

from .tiny import TOKENS, assert_close, input_for, outputs, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
FORMATS = Path(__file__).parents[2] / "formats"
PATTERNS = {"rank_pattern": {"k_proj": 3}, "alpha_pattern": {r"0\.self_attn\.q_proj": 1}}


def write_adapter(folder, architecture, **options):
    """Write a base and a trained adapter with PEFT, and return the adapted model."""
    base = getattr(transformers, architecture).from_pretrained(folder / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=5, **options)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.2)
    model.save_pretrained(folder / "adapter")
    return model


def trained(model):
    for name, parameter in model.parameters().items():
        if parameter._trainable:
            values = np.random.default_rng(len(name)).normal(0, 0.2, parameter.shape)
            parameter.assign(values.astype(np.float32))
    return model


def in_peft(architecture, base, adapter, **options):
    model = getattr(transformers, architecture).from_pretrained(base, **options)
    return peft.PeftModel.from_pretrained(model, adapter)


@pytest.mark.parametrize(
    ("stored", "architecture", "options"),
    [
        ("LlamaForCausalLM", None, {"target_modules": "all-linear", "use_rslora": True}),
        ("LlamaForCausalLM", None, {"target_modules": ["q_proj", "k_proj"], **PATTERNS}),
        ("GPT2LMHeadModel", None, {"modules_to_save": ["lm_head", "c_fc"], "bias": "lora_only"}),
        ("BertModel", None, {"layers_to_transform": [1]}),
        ("BertModel", "BertForSequenceClassification", {"task_type": "SEQ_CLS"}),
        ("BertForSequenceClassification", None, {"task_type": "SEQ_CLS", "bias": "all"}),
        ("BertForMaskedLM", "BertForTokenClassification", {"task_type": "TOKEN_CLS"}),
    ],
)
def test_pefts_adapter_comes_in_and_goes_back(stored, architecture, options, tmp_path):
    architecture = architecture or stored
    write(tmp_path / "base", stored)
    expected = outputs(write_adapter(tmp_path, architecture, **options), TOKENS)[0]
    ours = bn.models.load(tmp_path / "adapter")
    assert_close(ours(TOKENS), expected)
    bn.models.save_adapter(tmp_path / "again", ours)
    assert_close(
        outputs(in_peft(architecture, tmp_path / "base", tmp_path / "again"), TOKENS)[0], expected
    )
    assert_close(bn.models.load(tmp_path / "again")(TOKENS), expected)
    assert_close(nn.merge_lora(ours)(TOKENS), expected)


@pytest.mark.parametrize(
    ("architecture", "targets"),
    [
        ("LlamaForCausalLM", None),
        ("GPT2LMHeadModel", ["c_attn", "lm_head"]),
        ("BertForSequenceClassification", None),
        ("BertForSequenceClassification", ["query"]),
        ("ResNetForImageClassification", None),
    ],
)
def test_a_whole_model_with_adapters_is_saved_for_peft_and_transformers(
    architecture, targets, tmp_path
):
    theirs, x = write(tmp_path / "base", architecture), input_for(architecture)
    ours = trained(nn.add_lora(bn.models.load(tmp_path / "base"), 2, alpha=7, targets=targets))
    bn.models.save(tmp_path / "whole", ours)
    assert_close(
        ours(x), outputs(in_peft(architecture, tmp_path / "base", tmp_path / "whole"), x)[0]
    )
    assert_close(ours(x), outputs(type(theirs).from_pretrained(tmp_path / "whole"), x)[0])
    assert_close(bn.models.load(tmp_path / "whole")(x), ours(x))


def test_a_new_head_and_its_labels_go_with_the_adapters(tmp_path):
    write(tmp_path / "base", "BertModel")
    ours = bn.models.load(tmp_path / "base")
    ours.classifier, ours.labels = nn.Linear(32, 3), ["a", "b", "c"]
    bn.models.save_adapter(tmp_path / "adapter", trained(nn.add_lora(ours, targets="value")))
    again = bn.models.load(tmp_path / "adapter")
    assert again.labels == ["a", "b", "c"]
    theirs = in_peft(
        "BertForSequenceClassification", tmp_path / "base", tmp_path / "adapter", num_labels=3
    )
    for model in (ours, again):
        assert_close(model(TOKENS), outputs(theirs, TOKENS)[0])


def test_an_adapter_fits_the_rotary_order_of_a_gguf_file(tmp_path):
    write(tmp_path / "base", "LlamaForCausalLM")
    options = {"target_modules": ["q_proj", "k_proj"]}
    expected = outputs(write_adapter(tmp_path, "LlamaForCausalLM", **options), TOKENS)[0]
    bn.models.save(tmp_path / "base.gguf", bn.models.load(tmp_path / "base"))
    ours = bn.models.load_adapter(bn.models.load(tmp_path / "base.gguf"), tmp_path / "adapter")
    assert_close(ours(TOKENS), expected)
    bn.models.save_adapter(tmp_path / "again", ours)
    theirs = in_peft("LlamaForCausalLM", tmp_path / "base", tmp_path / "again")
    assert_close(outputs(theirs, TOKENS)[0], expected)


def test_peft_runs_the_adapters_of_any_module(tmp_path):
    base = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
    ours, x = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)), np.eye(4, dtype="f")
    ours.load_state_dict(base.state_dict())
    nn.add_lora(ours, 2, alpha=3, targets="0")[2].unfreeze()
    bn.models.save_adapter(tmp_path, trained(ours))
    assert_close(ours(x), outputs(peft.PeftModel.from_pretrained(base, tmp_path), x))


def test_an_adapter_names_its_base_only_while_that_is_unchanged(tmp_path):
    write(tmp_path / "base", "LlamaForCausalLM")
    base = bn.models.load(tmp_path / "base")
    merged = bn.quantize(nn.merge_lora(trained(nn.add_lora(base.clone()))), "q8_0")
    for model in (trained(base.clone()), merged):
        bn.models.save_adapter(tmp_path / "adapter", nn.add_lora(model))
        with pytest.raises(bn.FormatError, match=r"does not name its base.*load_adapter"):
            bn.models.load(tmp_path / "adapter")
    bn.models.save_adapter(tmp_path / "adapter", nn.add_lora(bn.quantize(base, "q8_0")))
    assert_close(bn.models.load(tmp_path / "adapter")(TOKENS), base(TOKENS))


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"rank_pattern": {"(": 2}},
    ],
)
def test_a_variant_that_computes_something_else_is_refused(change, tmp_path):
    base = nn.Sequential(nn.Linear(2, 2))
    bn.models.save_adapter(tmp_path, nn.add_lora(base.clone()))
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(bn.FormatError, match=next(iter(change))):
        bn.models.load_adapter(base, tmp_path)


def test_an_adapter_that_does_not_fit_leaves_the_model_as_it_was(tmp_path):
    bn.models.save_adapter(tmp_path, nn.add_lora(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))))
    for model, error, message in [
        (nn.Sequential({"other": nn.Linear(2, 2)}), bn.FormatError, "no place for '0.lora_A"),
        (nn.Sequential(nn.Linear(2, 2)), bn.FormatError, "no place for '1.lora_A"),
        (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3)), bn.ShapeError, r"\(3, 8\).*1\.lora_B"),
    ]:
        names = list(model.state_dict())
        with pytest.raises(error, match=message):
            bn.models.load_adapter(model, tmp_path)
        assert (
            list(bn.grad(lambda m: sum(p.sum() for p in m.parameters().values()))(model)) == names
        )
    with pytest.raises(bn.ArgumentError, match="adapters already"):
        bn.models.load_adapter(nn.add_lora(model), tmp_path)
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(bn.FormatError, match="pickle"):
        bn.models.load(tmp_path)


def test_a_state_dict_holds_alpha_and_is_not_skipped_in_silence():
    base = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    tuned = trained(nn.add_lora(base.clone(), 2, alpha=16, targets="0"))
    state = {name: x for name, x in tuned.state_dict().items() if ".base." not in name}
    served = bn.jit(other := nn.add_lora(base.clone(), 2, targets="0"))
    served(bn.ones(2))
    other.load_state_dict(state, strict=False)
    assert_close(served(bn.ones(2)), tuned(bn.ones(2)))
    with pytest.raises(bn.FormatError, match=r"lora_a.*add_lora"):
        base.load_state_dict(state, strict=False)
    with pytest.raises(bn.FormatError, match="no name matches"):
        base.load_state_dict({"module.0.bias": bn.ones(2)}, strict=False)


def test_stored_adapters_of_version_1():
    model = nn.add_lora(nn.Sequential(nn.Linear(2, 1, bias=False)), rank=2, alpha=6)
    model.load_state_dict(bn.load(FORMATS / "lora-v1.safetensors"))
    # Every weight is 1, so the base gives 2, and the adapter 6 / 2 * 2 * 2.
    for each in (model, pickle.loads((FORMATS / "lora-v1.pickle").read_bytes())):
        assert each(bn.ones(2)).item() == 14


def test_a_stored_checkpoint_without_alpha_resumes(tmp_path):
    def losses(folder):
        bn.random.seed(0)
        model = nn.add_lora(nn.Sequential(nn.Linear(2, 1)), rank=2, alpha=6)
        options = {"optimizer": bn.optim.SGD(model, lr=0.01), "verbose": False}
        data = np.eye(2, dtype="f"), np.ones((2, 1), "f")
        return bn.train.fit(model, data, loss="mse", epochs=4, checkpoint=folder, **options)["loss"]

    # The stored run has done two of the epochs.
    shutil.copy(FORMATS / "lora-checkpoint-v1.safetensors", tmp_path / "checkpoint.safetensors")
    assert losses(tmp_path) == pytest.approx(losses(None))


def test_an_adapter_keeps_its_own_tokenizer_and_inherits_none(tmp_path):
    write(tmp_path / "base", "BertModel")
    (tmp_path / "base/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nA\n")
    folder, again = tmp_path / "adapter", tmp_path / "again"
    plain = nn.add_lora(bn.models.load(tmp_path / "base"))
    bn.models.save_adapter(folder, plain)
    assert len(list(folder.iterdir())) == 2

    cased = transformers.AutoTokenizer.from_pretrained(tmp_path / "base", do_lower_case=False)
    cased.save_pretrained(folder)
    bn.models.save_adapter(again, bn.models.load(folder))
    assert bn.models.load(again).tokenizer.encode("A") == cased.encode("A") == [2, 6, 3]
    bn.models.save_adapter(again, plain)
    assert bn.models.load(again).tokenizer.encode("A") == [2, 5, 3]

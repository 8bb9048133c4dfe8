"""What a family can ask of loading and saving, and classes that stored pickles name."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest

import burnish as bn
from burnish.models import _family

from ..pretrained.tiny import assert_close, edit_config, write


class Other(bn.models.ResNet):
    pass


@pytest.fixture
def resnet(monkeypatch, tmp_path):
    """The family of the checkpoint in `tmp_path`. What a test registers is forgotten."""
    monkeypatch.setattr(_family, "_FAMILIES", dict(_family._FAMILIES))
    write(tmp_path, "ResNetModel")
    return _family.family_of({"model_type": "resnet"})


def test_the_architecture_chooses_among_classes(resnet, tmp_path):
    with_head = replace(resnet, architectures=("ResNetForImageClassification",))
    other = replace(resnet, build=Other, architectures=("ResNetModel",))
    _family.register("resnet", with_head, other)
    assert type(bn.models.load(tmp_path)) is Other
    assert _family.family_of({"model_type": "resnet"}) is with_head
    edit_config(tmp_path, architectures=["ResNetBackbone"])
    with pytest.raises(bn.FormatError, match=r"ForImageClassification.*ResNetModel.*Backbone"):
        bn.models.load(tmp_path)


def test_a_family_claims_a_config_with_no_model_type(resnet, tmp_path):
    edit_config(tmp_path, model_type=None)
    with pytest.raises(bn.FormatError, match="model_type"):
        bn.models.load(tmp_path)
    _family.register("other", replace(resnet, build=Other, claims=lambda keys: "depths" in keys))
    assert type(bn.models.load(tmp_path)) is Other


def test_a_familys_own_files_are_read_saved_back_and_superseded(resnet, tmp_path):
    _family.register("resnet", replace(resnet, files=("own.json",)))
    plain, saved = bn.models.load(tmp_path), tmp_path / "saved"
    assert plain._side_json("load", "own.json", dict) == {}
    (tmp_path / "own.json").write_text(json.dumps({"size": 3}))
    bn.models.save(saved, bn.models.load(tmp_path))
    assert bn.models.load(saved)._side_json("load", "own.json", dict) == {"size": 3}
    bn.models.save(saved, plain)
    assert not (saved / "own.json").exists()


def test_stored_pickles_of_models_compute_what_they_did():
    stored = pickle.loads((Path(__file__).parents[2] / "formats" / "models-v1.pickle").read_bytes())
    assert len(stored) == 4
    for model, x, expected in stored.values():
        assert_close(model(x), expected)

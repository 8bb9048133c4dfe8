"""Photographs, and tiny checkpoints with all the files that go with their weights."""

import json

import pytest
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image
from tokenizers import pre_tokenizers

from ..families.rows import vision
from ..pretrained import tiny

LABELS = dict(enumerate("abcdefg"))


@pytest.fixture(scope="session")
def photos():
    """A wide photograph and a tall one, whose odd sizes leave odd margins."""
    china, flower = (Image.fromarray(load_sample_image(f"{x}.jpg")) for x in ("china", "flower"))
    return [china.resize((161, 107)), flower.crop((230, 20, 421, 411))]


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    vision.VIT.variant(id2label=LABELS).write(folder)
    transformers.ViTImageProcessorPil(size=32).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def dinov2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dinov2")
    vision.DINOV2.variant("Dinov2Model").write(folder)
    transformers.BitImageProcessorPil(size=36, crop_size=32).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def resnet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resnet")
    tiny.write(folder, "ResNetForImageClassification", id2label=LABELS)
    transformers.ConvNextImageProcessorPil(size=32).save_pretrained(folder)
    return folder


@pytest.fixture
def timm_resnet(tmp_path):
    vision.TIMM.write(folder := tmp_path / "timm")
    config = json.loads((folder / "config.json").read_text())
    pretrained = config["pretrained_cfg"] | {"input_size": [3, 64, 64]}
    # `transformers` reads no checkpoint of timm that has this argument.
    del config["model_args"]["num_classes"]
    tiny.edit_config(folder, model_args=config["model_args"])
    tiny.edit_config(folder, pretrained_cfg=pretrained, label_names=list(LABELS.values()))
    return folder


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    folder, letters = tmp_path_factory.mktemp("clip"), sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [("t", "h"), ("p", "h"), ("o", "f</w>"), ("i", "s</w>"), ("th", "e</w>")]
    pieces = [*letters, *(f"{x}</w>" for x in letters), *map("".join, merges)]
    vocabulary = {x: i for i, x in enumerate([*pieces, "<|startoftext|>", "<|endoftext|>"])}
    text = vision.TEXT | {"vocab_size": len(vocabulary), "eos_token_id": len(vocabulary) - 1}
    vision.CLIP.variant(text_config=text).write(folder)
    transformers.CLIPProcessor(
        transformers.CLIPImageProcessorPil(size=32, crop_size=32),
        transformers.CLIPTokenizer(vocabulary, merges, model_max_length=32),
    ).save_pretrained(folder)
    return folder

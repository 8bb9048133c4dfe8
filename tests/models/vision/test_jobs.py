"""Embedding, classifying and fine-tuning from raw images, against transformers and timm."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
import transformers

import burnish as bn
from burnish import nn, optim

from ..families.rows import vision
from ..pretrained.tiny import assert_close, edit_config, outputs

TEXTS = ["The  CAFÉ of it's 12 photos", "", "this"]


def pixels(folder, photos):
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    return np.stack(processor(photos).pixel_values)


def pipeline(task, folder):
    if not any(folder.glob("*processor_config.json")):
        return transformers.pipeline(task, str(folder), device="cpu")
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    return transformers.pipeline(task, str(folder), image_processor=processor, device="cpu")


def assert_ranked_alike(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert list(ours) == [each["label"] for each in theirs]
        assert_close(np.array(list(ours.values())), [each["score"] for each in theirs])


@pytest.mark.parametrize("name", ["vit", "resnet", "timm_resnet"])
def test_classify_is_the_pipeline(name, photos, request):
    folder = request.getfixturevalue(name)
    expected = pipeline("image-classification", folder)(photos, top_k=7)
    assert_ranked_alike(bn.models.load(folder).classify(photos), expected)


def test_embed_gives_each_familys_pooled_features(vit, dinov2, resnet, photos, tmp_path, device):
    shutil.copytree(vit, pooled := tmp_path / "pooled")
    vision.VIT.variant("ViTModel", pooler_output_size=12).write(pooled)
    for folder in (vit, pooled, dinov2, resnet):
        result = outputs(transformers.AutoModel.from_pretrained(folder), pixels(folder, photos))
        expected = result[0][:, 0] if folder == vit else result.pooler_output.flatten(1)
        assert_close(bn.models.load(folder, device=device).embed(photos).to("cpu"), expected)


@pytest.mark.parametrize("name", ["vit", "dinov2", "clip", "resnet", "timm_resnet"])
def test_a_job_is_replayed_without_its_python(name, photos, request, monkeypatch):
    model = bn.models.load(request.getfixturevalue(name))
    inputs = [*photos, "the text"] if name == "clip" else photos
    *_, expected = (model.embed(inputs) for _ in range(4))
    monkeypatch.setattr("burnish._jit.call.Call.trace", None)
    assert_close(model.embed(inputs), expected)


def test_a_model_in_half_precision_takes_images(vit, resnet, photos):
    for folder in (vit, resnet):
        half, expected = (
            bn.models.load(folder, dtype=bn.bfloat16),
            bn.models.load(folder).embed(photos),
        )
        assert half(half.preprocess(photos)).dtype == bn.bfloat16
        # Some dozen layers each round to 8 bits.
        assert_close(half.embed(photos), expected, 12 / 256)


def test_jobs_that_a_model_has_no_head_for(vit, dinov2, photos):
    with pytest.raises(bn.ArgumentError, match="head"):
        bn.models.load(dinov2).classify(photos)
    with pytest.raises(bn.ArgumentError, match=r"candidate_labels.*CLIP"):
        bn.models.load(vit).classify(photos, candidate_labels=["a"])


def test_clip_embeds_texts_and_images_in_one_call(clip, photos, tmp_path):
    model, theirs = bn.models.load(clip), transformers.CLIPModel.from_pretrained(clip)
    tokenizer = transformers.AutoTokenizer.from_pretrained(clip)
    with torch.no_grad():
        texts = theirs.get_text_features(**tokenizer(TEXTS, padding=True, return_tensors="pt"))
        images = theirs.get_image_features(torch.tensor(pixels(clip, photos)))
    photos[0].save(path := tmp_path / "my photo.PNG")
    got = model.embed([str(path), *TEXTS, photos[1]])
    assert_close(got[1:4], texts.pooler_output)
    assert_close(got[::4], images.pooler_output)
    with pytest.raises(bn.FileError, match=r"absent\.jpg"):
        model.embed(["absent.jpg"])
    with pytest.raises(bn.ShapeError, match="takes 32"):
        model.embed(["a " * 31])


@pytest.mark.parametrize("has_only_older_files", [False, True])
def test_clips_tokenizer(clip, tmp_path, has_only_older_files):
    shutil.copytree(clip, folder := tmp_path / "clip")
    if has_only_older_files:
        pieces = json.loads((folder / "tokenizer.json").read_text())["model"]
        (folder / "vocab.json").write_text(json.dumps(pieces["vocab"]))
        (folder / "merges.txt").write_text("\n".join(map(" ".join, pieces["merges"])))
        for name in ("tokenizer.json", "tokenizer_config.json"):
            (folder / name).unlink()
    ours, theirs = (
        bn.models.load(folder).tokenizer,
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    for text in TEXTS:
        assert (ids := ours.encode(text)) == theirs.encode(text)
        assert ours.decode(ids[1:-1]) == theirs.decode(ids[1:-1])


@pytest.mark.parametrize("options", [{}, {"hypothesis_template": "the {}"}])
def test_clip_classifies_among_given_labels(clip, photos, tmp_path, options):
    options = options | {"candidate_labels": ["a temple", "rose", "{x}"]}
    bn.models.save(tmp_path, model := bn.models.load(clip))
    expected = pipeline("zero-shot-image-classification", tmp_path)(photos, **options)
    assert_ranked_alike(model.classify(photos, **options), expected)
    assert_ranked_alike([model.classify(photos[0], **options, top_k=2)], [expected[0][:2]])


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({}, bn.ArgumentError, "pass candidate_labels"),
        ({"candidate_labels": []}, bn.ArgumentError, "at least one"),
        ({"candidate_labels": "cat"}, TypeError, "list of str"),
        ({"candidate_labels": ["a", "a"]}, bn.ArgumentError, "twice"),
        ({"candidate_labels": ["a"], "hypothesis_template": "it"}, bn.ArgumentError, "{}"),
    ],
)
def test_bad_labels(clip, photos, options, kind, message):
    with pytest.raises(kind, match=message):
        bn.models.load(clip).classify(photos, **options)


def test_clip_reads_the_older_form_of_its_config(clip, photos, tmp_path):
    shutil.copytree(clip, tmp_path, dirs_exist_ok=True)
    config = json.loads((clip / "config.json").read_text())
    edit_config(tmp_path, vision_config_dict=config["vision_config"] | {"hidden_act": "relu"})
    theirs = transformers.CLIPModel.from_pretrained(tmp_path)
    expected = theirs.get_image_features(torch.tensor(pixels(clip, photos))).pooler_output
    assert_close(bn.models.load(tmp_path).embed(photos), expected.detach())


@pytest.mark.parametrize("name", ["vit", "dinov2", "clip", "resnet", "timm_resnet"])
def test_a_new_head_learns_from_files_and_its_library_reads_it(name, photos, tmp_path, request):
    paths, names = [tmp_path / "temple.png", tmp_path / "flower.png"], ["temple", "flower"]
    for photo, path in zip(photos, paths, strict=True):
        photo.save(path)
    model = bn.models.load(request.getfixturevalue(name)).freeze()
    model.classifier = nn.Linear(model.config.width, 2)
    options = {"loss": "cross_entropy", "epochs": 30, "verbose": False}
    data = model.preprocess(paths), names
    bn.train.fit(model, data, optimizer=optim.AdamW(model, lr=0.02), **options)
    got = model.classify(paths)
    assert [next(iter(scores)) for scores in got] == names

    bn.models.save(saved := tmp_path / "saved", model)
    assert_ranked_alike(got, expected := pipeline("image-classification", saved)(photos))
    assert_ranked_alike(bn.models.load(saved).classify(paths), expected)


@pytest.mark.parametrize("name", ["dinov2", "timm_resnet"])
def test_an_adapter_brings_its_head_and_its_labels(name, photos, tmp_path, request):
    model = bn.models.load(request.getfixturevalue(name))
    model.classifier, model.labels = nn.Linear(model.config.width, 2), ["temple", "flower"]
    bn.models.save_adapter(tmp_path / "adapter", nn.add_lora(model))
    assert bn.models.load(tmp_path / "adapter").classify(photos) == model.classify(photos)


def test_timm_reads_a_model_whose_head_is_gone(timm_resnet, photos, tmp_path):
    model = bn.models.load(timm_resnet)
    model.classifier = None
    bn.models.save(tmp_path / "saved", model)
    expected = outputs(vision.TIMM.read(tmp_path / "saved"), model.preprocess(photos).numpy())
    assert_close(model.embed(photos), expected)


def test_each_of_timms_architectures_has_its_shapes():
    from burnish.models._families.timm_resnet import _ARCHITECTURES
    from burnish.models._family import built_from

    for name in _ARCHITECTURES:
        ours = built_from({"architecture": name, "pretrained_cfg": {}})
        theirs = timm.create_model(name, device="meta").state_dict()
        shapes = {ours._published_name(key): x.shape for key, x in ours.state_dict().items()}
        assert shapes == {key: x.shape for key, x in theirs.items()}, name


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "efficientnet_b0"}, "resnet18, .*resnext101_32x8d.*efficientnet_b0"),
        ({"model_args": {"act_layer": "silu"}}, "act_layer"),
        ({"global_pool": "max"}, "global_pool"),
        ({"label_names": ["one"]}, "label_names"),
    ],
)
def test_what_timm_has_and_burnish_lacks_is_named(timm_resnet, changes, message):
    edit_config(timm_resnet, **changes)
    with pytest.raises(bn.FormatError, match=message):
        bn.models.load(timm_resnet)


def test_stochastic_depth_drops_whole_examples():
    model = bn.models.DINOv2(vision.SIZES | {"num_hidden_layers": 1, "drop_path_rate": 0.5})
    images = bn.ones((64, 3, 8, 8))
    # Each of two branches is kept or not.
    counts = [
        len(np.unique(model.train(x)(images).numpy().round(3), axis=0)) for x in (True, False)
    ]
    assert counts == [4, 1]


@pytest.mark.slow
def test_a_published_resnet_of_timm_names_a_photograph(photos):
    name = "timm/resnet18.a1_in1k"
    expected = transformers.pipeline("image-classification", name, device="cpu")(photos, top_k=3)
    assert_ranked_alike(bn.models.load(name).classify(photos, top_k=3), expected)

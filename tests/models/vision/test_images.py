"""Reading images as people store them, and preparing them by a checkpoint's recipe."""

import io
import json
import shutil
import sys

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

import burnish as bn

from ..pretrained.tiny import assert_close, edit_config

# A few roundings of float32, where one level of 255 would be a thousand times more.
EXACT = 1e-6


@pytest.fixture(scope="module")
def model(dinov2):
    return bn.models.load(dinov2)


@pytest.fixture
def photo(photos):
    return photos[0]


def with_processor(source, folder, options):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "preprocessor_config.json").write_text(json.dumps(options))
    return bn.models.load(folder)


@pytest.mark.parametrize(
    "options",
    [
        {"image_processor_type": "ViTImageProcessor"},
        {"feature_extractor_type": "ViTFeatureExtractor", "size": 40, "resample": 1},
        {"image_processor_type": "ViTImageProcessorFast", "size": {"height": 20, "width": 50}},
        {"image_processor_type": "ViTImageProcessor", "do_rescale": False, "do_normalize": False},
        {"feature_extractor_type": "DeiTFeatureExtractor"},
        {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 50, "crop_pct": 0.9},
        {"image_processor_type": "ConvNextImageProcessor"},
        {"feature_extractor_type": "CLIPFeatureExtractor", "size": 33, "crop_size": 33},
        {"image_processor_type": "BitImageProcessor", "size": 20, "crop_size": [31, 23]},
        {"image_processor_type": "BitImageProcessor", "do_resize": False, "rescale_factor": 0.01},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_recipes_of_transformers(vit, photos, tmp_path, options):
    model = with_processor(vit, tmp_path, options)
    theirs = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    expected = np.stack(theirs(photos).pixel_values)
    assert_close(model.preprocess(photos), expected, EXACT)
    assert_close(model.preprocess(photos[1]), expected[1], EXACT)


@pytest.mark.parametrize(
    "options",
    [
        {"input_size": [3, 64, 64], "crop_pct": 0.95},
        {"input_size": [3, 33, 33], "crop_pct": 0.875, "interpolation": "bilinear"},
        {"input_size": [3, 40, 30], "crop_mode": "squash", "mean": [0, 0, 0], "std": [1, 2, 3]},
    ],
)
def test_recipes_of_timm(timm_resnet, photos, options):
    edit_config(timm_resnet, pretrained_cfg=options)
    settings = timm.data.resolve_model_data_config(timm.create_model(f"local-dir:{timm_resnet}"))
    expected = torch.stack([timm.data.create_transform(**settings)(x) for x in photos])
    assert_close(bn.models.load(timm_resnet).preprocess(photos), expected, EXACT)


@pytest.mark.parametrize(
    "options",
    [
        {"image_processor_type": "DonutImageProcessor"},
        {"size": {"shortest_edge": 32, "longest_edge": 40}},
        {"do_pad": True},
        {"resample": 9},
        {"image_std": [1, 0, 1]},
        {"image_mean": [0.5, 0.5]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_recipe_that_is_not_implemented_is_named(vit, photo, tmp_path, options):
    model = with_processor(vit, tmp_path, options)
    with pytest.raises(bn.FormatError, match=next(iter(options))):
        model.preprocess(photo)


def test_a_model_with_no_recipe_says_so(vit, photo, tmp_path):
    shutil.copytree(vit, tmp_path / "bare", ignore=shutil.ignore_patterns("preprocessor*"))
    with pytest.raises(bn.ArgumentError, match=r"no preprocessor_config\.json"):
        bn.models.load(tmp_path / "bare").classify(photo)


def test_each_form_of_an_image_gives_the_same_pixels(model, photo, tmp_path):
    photo.save(path := tmp_path / "photo.png")
    array, unread = np.asarray(photo), Image.open(path)
    alpha = np.full_like(array[..., :1], 255)
    forms = [path, str(path), path.read_bytes(), io.BytesIO(path.read_bytes()), unread, unread]
    forms += [array, array.transpose(2, 0, 1), np.concatenate([array, alpha], -1), array / 255]
    forms += [array.astype(np.int64), array.astype(np.float32), array.astype(np.uint16) * 257]
    forms += [bn.asarray(array), torch.tensor(array).permute(2, 0, 1), photo.convert("CMYK")]
    expected = model.preprocess(photo).numpy()
    np.testing.assert_array_equal(model.preprocess(forms * 2), np.stack([expected] * 32))
    np.testing.assert_array_equal(model.preprocess(np.stack([array] * 2)), [expected] * 2)
    np.testing.assert_array_equal(model.preprocess(np.array([str(path)])), [expected])


@pytest.mark.parametrize(
    ("mode", "ending"),
    [("L", "jpg"), ("LA", "png"), ("1", "png"), ("P", "gif"), ("RGBA", "webp"), ("CMYK", "jpg")],
)
def test_modes_are_read_as_by_transformers(model, dinov2, photo, tmp_path, mode, ending):
    image = photo.convert(mode)
    if "A" in mode:
        image.putalpha(photo.getchannel("R"))
    image.save(path := tmp_path / f"photo.{ending}")
    theirs = transformers.AutoImageProcessor.from_pretrained(dinov2, backend="pil")
    expected = theirs(transformers.image_utils.load_image(str(path))).pixel_values[0]
    assert_close(model.preprocess(path), expected, EXACT)


def test_a_palette_with_transparency(model, photo, tmp_path):
    (image := photo.convert("P")).save(tmp_path / "a.png", transparency=bytes(range(200)))
    np.testing.assert_array_equal(model.preprocess(tmp_path / "a.png"), model.preprocess(image))


@pytest.mark.parametrize("ending", ["png", "tiff", "pgm"])
def test_sixteen_bits_are_scaled_and_not_clipped(model, photo, tmp_path, ending):
    grey = np.asarray(photo.convert("L"))
    Image.fromarray(grey.astype(np.uint16) * 257).save(path := tmp_path / f"deep.{ending}")
    np.testing.assert_array_equal(model.preprocess(path), model.preprocess(grey))


@pytest.mark.parametrize("ending", ["png", "tiff"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, np.fliplr), (3, lambda x: np.rot90(x, 2)), (6, np.rot90), (8, lambda x: np.rot90(x, -1))],
)
def test_a_turned_photograph_is_set_upright(model, photo, tmp_path, ending, orientation, stored):
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(stored(np.asarray(photo))).save(path := tmp_path / f"a.{ending}", exif=exif)
    with Image.open(path) as opened:
        got = model.preprocess([path, opened])
    np.testing.assert_array_equal(got, model.preprocess([photo, photo]))


def test_extreme_sizes(model, dinov2, photo):
    theirs = transformers.AutoImageProcessor.from_pretrained(dinov2, backend="pil")
    dot, strip = photo.resize((1, 1)), photo.resize((30000, 2))
    assert_close(model.preprocess(dot), theirs(dot, input_data_format=None).pixel_values[0], EXACT)
    # Only the middle of the strip is resized, which may round a pixel to the next level.
    difference = model.preprocess(strip).numpy() - theirs(strip).pixel_values[0]
    assert np.abs(difference).max() < 1.01 / 255 / min(theirs.image_std)


def test_a_model_of_one_channel_gets_grey(photo):
    arguments = {"in_chans": 1, "layers": [1], "channels": [8]}
    recipe = {"input_size": [1, 32, 32], "mean": [0.5], "std": [0.2]}
    config = {"architecture": "resnet18", "model_args": arguments, "pretrained_cfg": recipe}
    expected = timm.data.create_transform(**recipe, interpolation="bicubic")(photo.convert("L"))
    assert_close(bn.models.TimmResNet(config).preprocess(photo), expected, EXACT)


def test_unreadable_files_are_named(model, photo, tmp_path):
    photo.save(whole := tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes(whole.read_bytes()[:2000])
    (tmp_path / "page.jpg").write_text("<html>")
    (tmp_path / "empty.png").touch()
    for name, kind, cause in [
        ("cut.jpg", bn.FormatError, "truncated"),
        ("page.jpg", bn.FormatError, "no format"),
        ("empty.png", bn.FormatError, "no format"),
        ("absent.jpg", bn.FileError, "No such file"),
    ]:
        with pytest.raises(kind, match=f"embed.*{name}.*{cause}"):
            model.embed([whole, tmp_path / name])


@pytest.mark.parametrize(
    ("images", "kind", "message"),
    [
        ([], bn.ArgumentError, "at least one image"),
        (None, TypeError, "image 0.*NoneType"),
        ([*[np.zeros((4, 4))] * 20, None], TypeError, "image 20.*NoneType"),
        (b"text", bn.FormatError, "image 0"),
        (np.zeros((8, 9, 10)), bn.ShapeError, r"\(8, 9, 10\)"),
        (np.zeros((0, 9, 3)), bn.ShapeError, r"\(0, 9, 3\)"),
        (Image.new("RGB", (0, 4)), bn.ShapeError, r"\(0, 4\)"),
        (np.full((3, 8, 8), -1.5), bn.ArgumentError, "call the model itself"),
        (np.full((8, 8), np.nan), bn.ArgumentError, "nan"),
        (np.full((8, 8), 300), bn.ArgumentError, "300"),
        (np.zeros((8, 8), complex), bn.DTypeError, "complex"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_images(model, images, kind, message):
    with pytest.raises(kind, match=message):
        model.preprocess(images)


def test_sizes_that_a_recipe_leaves_different(vit, photos, tmp_path):
    model = with_processor(vit, tmp_path, {"size": {"shortest_edge": 32}})
    with pytest.raises(bn.ShapeError, match="one at a time"):
        model.preprocess(photos)
    alone = [model.pool(model.features(model.preprocess([x])))[0].numpy() for x in photos]
    assert_close(model.embed(photos), alone)


def test_a_call_on_raw_pixels_points_to_preprocess(model, photo):
    for raw in (np.asarray(photo), np.asarray(photo).transpose(2, 0, 1)[None]):
        with pytest.raises(bn.BurnishError, match=r"model\.preprocess"):
            model(raw)


def test_without_pillow_the_extra_is_named(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(bn.MissingExtra, match=r"pip install pillow.*\[images\]"):
        model.preprocess(np.zeros((8, 8)))

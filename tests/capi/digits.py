"""Good and bad files for the example apps, and what the apps should make of them."""

import importlib.util
import shutil
import sys

import numpy as np

import burnish as bn
from capi.tools import APPS, run


class Digits:
    """What `export_digits.py` writes, and the Python model that the apps are held to."""

    def __init__(self, folder):
        script = APPS / "export_digits.py"
        run(sys.executable, script, folder)
        spec = importlib.util.spec_from_file_location(script.stem, script)
        self.script = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.script)
        self.folder = folder
        self.classifier, self.step = folder / "classifier.burnish", folder / "step.burnish"
        self.images, self.slanted = (
            np.fromfile(folder / name, np.uint8, offset=16).reshape(-1, 28, 28)
            for name in ("images.idx", "slanted.idx")
        )
        self.labels = np.fromfile(folder / "labels.idx", np.uint8, offset=8)

    def model(self):
        model = self.script.Classifier()
        model.load_state_dict(bn.load(self.folder / "weights.safetensors"))
        return model

    def write(self, path, array):
        self.script.write_idx(path, array)
        return path

    def check(self, printed, images, model=None):
        """Assert that an app has printed the model's digits and scores, and return the digits."""
        expected = (self.model() if model is None else model)(bn.asarray(images)).numpy()
        table = np.loadtxt(printed.splitlines(), ndmin=2)
        # A score is a float32 sum of 784 terms, and is up to about 30.
        np.testing.assert_allclose(table[:, 1:], expected, rtol=0, atol=1e-4)
        np.testing.assert_array_equal(table[:, 0], table[:, 1:].argmax(axis=1))
        return table[:, 0]


# A classifier, images and a batch size, and what every app says of them.
BAD_INPUTS = [
    ("absent", "images", "2", "absent"),
    ("images", "images", "2", "bn_program_load"),
    ("cut-classifier", "images", "2", "cut-classifier"),
    ("step", "images", "2", "ten scores"),
    ("classifier", "absent", "2", "cannot read absent"),
    ("classifier", ".", "2", "cannot read ."),
    ("classifier", "classifier", "2", "not an IDX file"),
    ("classifier", "nothing", "2", "not an IDX file"),
    ("classifier", "cut-header", "2", "cannot read cut-header"),
    ("classifier", "cut-images", "2", "cannot read cut-images"),
    ("classifier", "long-images", "2", "cannot read long-images"),
    ("classifier", "no-images", "2", "cannot read no-images"),
    ("classifier", "huge-images", "2", "cannot read huge-images"),
    ("classifier", "small-images", "2", "(batch, 28, 28), got (2, 8, 8)"),
    *(("classifier", "images", size, "a batch size") for size in ("0", "-1", "2x", "", "9" * 20)),
]


def write_bad_files(digits, folder):
    shutil.copy(digits.classifier, folder / "classifier")
    shutil.copy(digits.step, folder / "step")
    arrays = {
        "images": digits.images[:3],
        "no-images": digits.images[:0],
        "small-images": digits.images[:3, :8, :8],
        "labels": digits.labels[:3],
        "two-labels": digits.labels[:2],
        "label-10": np.array([1, 10, 2]),
    }
    for name, array in arrays.items():
        digits.write(folder / name, array)
    images = (folder / "images").read_bytes()
    contents = {
        "cut-classifier": digits.classifier.read_bytes()[:-1],
        "nothing": b"",
        "cut-header": images[:10],
        "cut-images": images[:-1],
        "long-images": images + b"\0",
        "huge-images": images[:4] + b"\xff" * 12 + images[16:],
    }
    for name, data in contents.items():
        (folder / name).write_bytes(data)
    return folder

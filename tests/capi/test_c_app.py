"""The C app, built and run as a user does."""

import numpy as np
import pytest

import burnish as bn
from capi.digits import BAD_INPUTS
from capi.tools import APPS, CC, LINK_SHARED, STATIC, VALGRIND, run
from machine import PRESENT

pytestmark = pytest.mark.capi("cc")

SOURCES = sorted((APPS / "c").glob("*.c"))


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    program = tmp_path_factory.mktemp("c") / "digits"
    run(*CC, *SOURCES, *LINK_SHARED, "-o", program)
    return program


def test_it_reads_most_held_out_digits(app, digits):
    printed = run(app, "classify", digits.classifier, digits.folder / "images.idx").stdout
    assert np.mean(digits.check(printed, digits.images) == digits.labels) > 0.9


# The model was exported with a batch of 4.
@pytest.mark.parametrize("batch", [1, 7, 2**31 - 1])
def test_it_gives_the_models_scores_at_any_batch_size(app, digits, tmp_path, batch):
    images = digits.write(tmp_path / "größe 🔥.idx", digits.images[:30])
    digits.check(run(app, "classify", digits.classifier, images, batch).stdout, digits.images[:30])


def test_tuning_takes_pythons_steps(app, digits, tmp_path, place):
    # Neither count is a multiple of the batch, so the last step has a size of its own.
    count, batch = (500, 24) if place == "cpu" else (30, 24)
    images, labels = digits.slanted[:count], digits.labels[:count]
    data = digits.write(tmp_path / "images", images), digits.write(tmp_path / "labels", labels)
    tuned = tmp_path / "tuned.burnish"
    command = app, "tune", digits.classifier, digits.step, *data, tuned, batch
    printed = run(*command, BURNISH_DEVICE=place).stdout

    model = digits.model()
    step = digits.script.make_step(model)
    batches = [slice(first, first + batch) for first in range(0, count, batch)]
    losses = [step(bn.asarray(images[at]), bn.asarray(labels[at])).item() for at in batches]
    # Each step adds float32 rounding to numbers of about 1.
    np.testing.assert_allclose(np.loadtxt(printed.splitlines()), losses, rtol=0, atol=1e-5)
    weights = bn.load_program(tuned).state_dict()
    assert weights.keys() == model.state_dict().keys()
    for name, expected in model.state_dict().items():
        np.testing.assert_allclose(weights[name], expected, rtol=0, atol=1e-5, err_msg=name)

    result = run(app, "classify", tuned, data[0], batch, BURNISH_DEVICE=place)
    assert result.stderr.endswith(f"Classified {count} digits on {place}\n")
    digits.check(result.stdout, images, model)


def test_tuning_helps_with_digits_that_it_has_not_seen(app, digits, tmp_path):
    images = digits.write(tmp_path / "images", digits.slanted[:500])
    labels = digits.write(tmp_path / "labels", digits.labels[:500])
    unseen = digits.write(tmp_path / "unseen", digits.slanted[500:])
    run(app, "tune", digits.classifier, digits.step, images, labels, tmp_path / "tuned")

    def accuracy(classifier):
        table = np.loadtxt(run(app, "classify", classifier, unseen).stdout.splitlines())
        return np.mean(table[:, 0] == digits.labels[500:])

    assert accuracy(tmp_path / "tuned") > accuracy(digits.classifier) + 0.1


def test_tuning_starts_from_the_classifiers_weights_and_leaves_its_constants(app, digits, tmp_path):
    class Shifted(bn.nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = bn.nn.Parameter(bn.zeros(10))

        def forward(self, pixels):
            return pixels[:, 0, :10] + self.bias * np.arange(10, dtype=np.float32)

    def step(pixels, labels):
        model.bias += np.linspace(1, 2, 10, dtype=np.float32)
        return model(pixels).sum()

    model, blank = Shifted(), np.zeros((3, 28, 28), np.uint8)
    classifier, trainer = tmp_path / "classifier.burnish", tmp_path / "step.burnish"
    bn.export(model, blank, classifier)
    bn.export(step, (blank, blank[:, 0, 0]), trainer)
    data = digits.write(tmp_path / "images", blank), digits.write(tmp_path / "y", blank[:, 0, 0])
    for _ in range(2):
        run(app, "tune", classifier, trainer, *data, classifier)
    expected = 2 * np.linspace(1, 2, 10) * np.arange(10)
    np.testing.assert_allclose(bn.load_program(classifier)(blank)[0], expected, rtol=1e-6)


@pytest.mark.capi("valgrind")
def test_it_is_clean_under_valgrind(app, digits, tmp_path):
    images = digits.write(tmp_path / "images", digits.slanted[:70])
    labels = digits.write(tmp_path / "labels", digits.labels[:70])
    tuned = tmp_path / "tuned.burnish"
    for arguments in (
        ["tune", digits.classifier, digits.step, images, labels, tuned, 64],
        ["classify", tuned, images, 69],
    ):
        report = run(*VALGRIND, app, *arguments).stderr
        assert "ERROR SUMMARY: 0 errors from 0 contexts (suppressed: 0 from 0)" in report


@pytest.mark.capi("ldd")
def test_it_links_statically(digits, tmp_path):
    program = tmp_path / "digits"
    run(*CC, *SOURCES, STATIC, "-lpthread", "-ldl", "-lm", "-Wl,--gc-sections", "-s", "-o", program)
    assert "burnish" not in run("ldd", program).stdout
    images = digits.write(tmp_path / "images", digits.images[:9])
    # Linking is slow, so one test tries every device.
    for device in PRESENT:
        result = run(program, "classify", digits.classifier, images, BURNISH_DEVICE=str(device))
        assert result.stderr.endswith(f"on {device}\n")
        digits.check(result.stdout, digits.images[:9])


@pytest.mark.parametrize(("classifier", "images", "batch", "message"), BAD_INPUTS)
def test_bad_input_is_explained(app, bad_files, classifier, images, batch, message):
    result = run(app, "classify", classifier, images, batch, status=1, cwd=bad_files)
    assert result.stderr.startswith("digits: ") and message in result.stderr
    assert not result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("classifier step images two-labels out", "3 images, and 2 labels"),
        ("classifier step images label-10 out", "10"),
        ("classifier step images images out", '"labels" to have shape (batch,)'),
        ("classifier classifier images labels out", "one loss"),
        ("classifier step images labels absent/out", "absent/out"),
    ],
)
def test_bad_tuning_is_explained_and_writes_nothing(app, bad_files, arguments, message):
    assert message in run(app, "tune", *arguments.split(), status=1, cwd=bad_files).stderr
    assert not (bad_files / "out").exists()


def test_wrong_commands_devices_and_full_disks_are_errors(app, bad_files):
    for arguments in ([], ["classify"], ["tune", "classifier", "images"]):
        assert "usage" in run(app, *arguments, status=2).stderr
    command = app, "classify", "classifier", "images"
    assert "abacus" in run(*command, status=1, cwd=bad_files, BURNISH_DEVICE="abacus").stderr
    result = run("sh", "-c", '"$@" >/dev/full', "sh", *command, status=1, cwd=bad_files)
    assert "cannot write" in result.stderr

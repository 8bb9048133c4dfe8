"""The Java app and its wrapper, built and run with the JVM checking each JNI call."""

import re
from pathlib import Path

import pytest

import burnish as bn
from capi.binding import BN, DTYPES
from capi.digits import BAD_INPUTS
from capi.tools import APPS, CC, LINK_SHARED, run

pytestmark = pytest.mark.capi("cc", "java", "javac")


@pytest.fixture(scope="module")
def java(tmp_path_factory):
    """A function that runs a class. Android takes the same Java 8 that it is compiled as."""
    folder = tmp_path_factory.mktemp("java")
    sources = *(APPS / "java").rglob("*.java"), Path(__file__).with_name("Checks.java")
    options = "--release", "8", "-Xlint:all,-options", "-Werror", "-J-XX:TieredStopAtLevel=1"
    run("javac", *options, "-d", folder, "-h", folder, *sources)
    settings = run("java", "-XshowSettings:properties", "-version").stderr
    include = Path(re.search(r"java\.home = (.*)", settings)[1], "include")
    # With javac's header, the C compiler checks each native method against its Java form.
    flags = f"-I{include}", f"-I{include / 'linux'}", "-include", folder / "burnish_Native.h"
    flags += "-Wmissing-prototypes", "-Wno-unused-parameter", "-shared", "-fPIC"
    glue = APPS / "java" / "burnish_jni.c"
    run(*CC, *flags, glue, *LINK_SHARED, "-o", folder / "libburnish_jni.so")

    def java(*arguments, **settings):
        options = "-Xcheck:jni", "-XX:TieredStopAtLevel=1", f"-Djava.library.path={folder}"
        result = run("java", *options, "-cp", folder, *arguments, **settings)
        assert not re.search("WARNING in native|JNI", result.stdout), result.stdout
        return result

    return java


# The model was exported with a batch of 4.
@pytest.mark.parametrize("batch", [1, 7, 1000])
def test_it_gives_the_models_scores_at_any_batch_size(java, digits, tmp_path, batch):
    images = digits.write(tmp_path / "images", digits.images[:30])
    # Germans write decimal commas.
    result = java("-Duser.language=de", "Digits", digits.classifier, images, batch)
    digits.check(result.stdout, digits.images[:30])


def test_it_runs_on_each_device(java, digits, tmp_path, place):
    images = digits.write(tmp_path / "images", digits.images[:9])
    result = java("Digits", digits.classifier, images, BURNISH_DEVICE=place)
    assert result.stderr.endswith(f"Classified 9 digits on {place}\n")
    digits.check(result.stdout, digits.images[:9])


@pytest.mark.parametrize(("classifier", "images", "batch", "message"), BAD_INPUTS)
def test_bad_input_is_explained(java, bad_files, classifier, images, batch, message):
    result = java("Digits", classifier, images, batch, status=1, cwd=bad_files)
    assert message in result.stderr.partition("digits: ")[2]
    assert not result.stdout and "Exception" not in result.stderr


def test_the_wrapper(java, counter):
    lines = java("Checks", cwd=counter.parent).stdout.splitlines()
    seen = dict(line.split("\t") for line in lines)
    exact = {
        "dtypes": f"[{', '.join(DTYPES[at + 1].name.upper() for at in range(len(DTYPES)))}]",
        "ports": "[x: FLOAT32[-1, 3], rows: INT32[-1]] [sums: FLOAT32[3], größe 🔥: FLOAT32[-1]]",
        "tensors": "[table, total]",
        "run": "FLOAT32[3][5.0, 7.0, 9.0] FLOAT32[2][7.0, 7.0]",
        "saved": "FLOAT32[3][500.0, 700.0, 900.0]",
        "scalar": "FLOAT32[][1.5]",
        "empty": "FLOAT32[0, 3][]",
        "bytes": "[-1, 2] cpu",
        "not floats": "IllegalStateException",
        **{f"null {it}": "NullPointerException" for it in ("data", "shape", "input", "file")},
        **dict.fromkeys(["zero", "surrogate"], "IllegalArgumentException"),
    }
    failures = {
        "short data": (BN.ERROR_BUFFER, "8 bytes"),
        "many axes": (BN.ERROR_ARGUMENT, "1000"),
        "no inputs": (BN.ERROR_ARGUMENT, "got 0 tensors"),
        "no bytes": (BN.ERROR_FORMAT, "the buffer"),
        "no device": (BN.ERROR_DEVICE, "größe 🔥"),
        "no tensor": (BN.ERROR_ARGUMENT, "größe 🔥"),
        "closed tensor": (BN.ERROR_HANDLE, "freed"),
        "closed program": (BN.ERROR_HANDLE, "freed"),
    }
    for name, (status, message) in failures.items():
        assert re.match(f"{status} bn_.*{message}", seen.pop(name)), name
    assert seen == exact
    saved = bn.load_program(counter.with_name("größe 🔥.burnish")).state_dict()
    assert saved["table"].tolist() == [7, 8, 9]

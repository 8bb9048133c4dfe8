"""NOTICES.md agrees with Cargo, and `notices.sh` gathers what the licences ask for."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Those of the wheels, and of `./build.sh ios` and `android`.
TARGETS = [
    *(f"{cpu}-unknown-linux-gnu" for cpu in ("x86_64", "aarch64")),
    *(f"{cpu}-apple-{os}" for cpu in ("x86_64", "aarch64") for os in ("darwin", "ios")),
    *(f"{cpu}-linux-android" for cpu in ("x86_64", "aarch64")),
    "x86_64-pc-windows-msvc",
]
# Each lets a binary be passed on under Burnish's own licence. MPL-2.0 does so for unchanged files.
ALLOWED = {
    "Apache-2.0",
    "Apache-2.0 WITH LLVM-exception",
    "BSD-3-Clause",
    "BSL-1.0",
    "ISC",
    "MIT",
    "MPL-2.0",
    "Unicode-3.0",
    "Zlib",
}
# These name no licence to Cargo, but have its text in their packages.
BY_FILE = {"cfg_block": "Apache-2.0"}


def run(*command):
    result = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr
    return result.stdout


def tidy(licence):
    """Spell a choice of licences in one way."""
    return licence if "(" in licence else " OR ".join(sorted(re.split(r" ?/ ?| OR ", licence)))


def is_allowed(licence):
    if "(" in licence and not re.fullmatch(r"\([^()]+\)( AND [\w.-]+)+", licence):
        return False
    choices = (term.strip("()").split(" OR ") for term in licence.split(" AND "))
    return all(ALLOWED.intersection(choice) for choice in choices)


@pytest.fixture(scope="module")
def linked():
    """Each other party's crate that some build links, with its licence."""
    tree = run(
        *("cargo", "tree", "--locked", "--all-features", "--prefix=none", "--format={p}|{l}|"),
        *("--package=burnish-python", "--package=burnish-capi", "--edges=normal,no-proc-macro"),
        *(f"--target={target}" for target in TARGETS),
    )
    rows = (line.split("|") for line in tree.splitlines() if line)
    crates = ((row[0].split()[0], row[1]) for row in rows if str(ROOT.resolve()) not in row[0])
    return {(name, tidy(licence or BY_FILE.get(name, ""))) for name, licence in crates}


def test_the_page_lists_each_linked_crate(linked):
    table = (ROOT / "NOTICES.md").read_text("utf-8").partition("## Crates")[2]
    rows = re.findall(r"^\| (.+) \| (`.+) \|$", table, re.M)
    listed = {(name, licence) for licence, names in rows for name in re.findall("`(.+?)`", names)}
    assert {"add": linked - listed, "remove": listed - linked} == {"add": set(), "remove": set()}


def test_each_licence_is_allowed(linked):
    assert [crate for crate in linked if not is_allowed(crate[1])] == []
    assert is_allowed("GPL-3.0-only OR MIT")
    for licence in ("", "GPL-3.0-only", "MIT AND GPL-3.0-only", "(MIT OR Zlib) AND GPL-3.0-only"):
        assert not is_allowed(licence)


@pytest.mark.slow
def test_the_gathered_texts_cover_each_crate():
    text = run("bash", "notices.sh", "burnish-python", "cpu")
    parts = {part.split()[0]: part for part in re.split(r"\n={64}\n(?=\S+ \d\S* \()", text)[1:]}
    assert {"faer", "pyo3", "rustfft"} <= set(parts)
    assert not {"burnish-core", "cubecl-cuda", "pyo3-macros"} & set(parts)
    assert all(re.search(r"^--- |has no licence file", part, re.M) for part in parts.values())
    # Its own licence is not in its package, and those of the code that it has ported are.
    for words in ("has no licence file", "Mozilla Public License", "Timothy A. Davis"):
        assert words in parts["faer"]
    repeats = re.findall(r"the same text as (.+), above", text)
    assert repeats and all(f"--- {first}\n" in text for first in repeats)
    assert "The Rust Project Developers" in text.partition("The Rust standard library")[2]

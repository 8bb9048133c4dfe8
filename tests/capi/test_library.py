"""The header and the built libraries, as a compiler and a linker see them."""

import contextlib
import re

import pytest

import burnish as bn
from capi.binding import CONSTANTS, FUNCTIONS
from capi.tools import BUILT, CC, HEADER, LINK_SHARED, ROOT, SHARED, STRICT, run

MANUAL = ROOT / "docs" / "c-api.md"


@pytest.mark.capi("cbindgen")
def test_the_header_is_what_cbindgen_makes():
    crate = ROOT / "rust" / "capi"
    made = run("cbindgen", "-q", "--config", crate / "cbindgen.toml", crate / "src" / "lib.rs")
    assert made.stdout == HEADER.read_text("utf-8"), "run make header"
    assert (BUILT / "include" / HEADER.name).read_bytes() == HEADER.read_bytes()


@pytest.mark.capi("cc", "c++")
@pytest.mark.parametrize("compiler", ["cc -std=c99 -xc", "c++ -std=c++11 -xc++"])
def test_the_header_stands_alone_and_links(tmp_path, compiler):
    (source := tmp_path / "source").write_text("""
        #include <burnish.h>
        #include <burnish.h>
        int main(void) { return bn_tensor_free(NULL) - BN_ERROR_HANDLE - BN_FREE_SIZE; }
    """)
    program = tmp_path / "program"
    run(*compiler.split(), *STRICT, f"-I{HEADER.parent}", source, *LINK_SHARED, "-o", program)
    run(program, status=1)


def symbols(*arguments):
    return set(run("nm", "--format=just-symbols", *arguments).stdout.split())


@pytest.mark.capi("nm")
def test_the_shared_library_exports_the_headers_functions():
    exported = symbols("--dynamic", "--defined-only", SHARED)
    # The linker marks the ends of the sections in which the kernel compiler lists its parts.
    functions = {name for name in exported if not name.startswith(("__start_", "__stop_"))}
    assert functions == {f"bn_{name}" for name in FUNCTIONS}


@pytest.mark.capi("ldd", "nm")
def test_no_python_is_inside():
    needed = set(re.findall(r"(\S+)\.so\S* =>", run("ldd", SHARED).stdout))
    assert {"libc"} <= needed <= {"libc", "libdl", "libgcc_s", "libm", "libpthread", "librt"}
    # The static library is the same code, and test_c_app.py links it with the system's alone.
    names = symbols(SHARED)
    assert any("burnish_core" in name for name in names)
    assert not [name for name in names if re.match(r"_?Py[A-Z_]", name) or "pyo3" in name]


@pytest.mark.capi
def test_the_manual_names_every_function_and_constant():
    words = set(re.findall(r"\b(?:bn_|BN_)\w+", MANUAL.read_text("utf-8")))
    assert not {*(f"bn_{it}" for it in FUNCTIONS), *(f"BN_{it}" for it in CONSTANTS)} - words


@pytest.mark.capi("cc")
def test_the_manuals_example_prints_what_it_claims(tmp_path):
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", MANUAL.read_text("utf-8"), re.M | re.S))
    (tmp_path / "example.c").write_text(blocks["c"])
    run(*CC, "example.c", *LINK_SHARED, "-o", "example", cwd=tmp_path)
    assert "bn_program_load" in run("./example", status=1, cwd=tmp_path).stderr
    with contextlib.chdir(tmp_path):
        exec(blocks["python"], {"bn": bn, "nn": bn.nn})
    assert run("./example", cwd=tmp_path).stdout == blocks["text"]

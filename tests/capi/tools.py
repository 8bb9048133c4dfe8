"""The built library, the programs that these tests need beside it, and how they are run."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
APPS = ROOT / "examples" / "apps"
HEADER = ROOT / "rust" / "capi" / "include" / "burnish.h"
BUILT = ROOT / "build" / "capi"
SHARED = BUILT / "lib" / "libburnish.so"
STATIC = BUILT / "lib" / "libburnish.a"

# A test names those that it needs in its marker, as in `pytest.mark.capi("cc", "valgrind")`.
TOOLS = ("c++", "cbindgen", "cc", "java", "javac", "ldd", "nm", "valgrind")
# It only ends a hang, so it is far beyond what a busy machine takes.
TIMEOUT = 600

STRICT = ["-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-pedantic-errors", "-Werror"]
CC = ["cc", "-std=c99", "-O1", "-g", *STRICT, f"-I{BUILT / 'include'}"]
LINK_SHARED = [f"-L{SHARED.parent}", "-lburnish", f"-Wl,-rpath,{SHARED.parent}"]
VALGRIND = ["valgrind", "--leak-check=full", "--error-exitcode=1", "--fair-sched=yes"]


def lack(tools=TOOLS):
    """Why tests of the library that need `tools` cannot run here, or None if they can."""
    for library in (SHARED, STATIC):
        if not library.is_file():
            return f"there is no {library.relative_to(ROOT)}, which make test builds on Linux"
    return next((f"{tool} is not installed" for tool in tools if not shutil.which(tool)), None)


def run(*command, status=0, cwd=None, **variables):
    """Run a command, which must end with `status`."""
    result = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=os.environ | variables,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=TIMEOUT,
    )
    assert result.returncode == status, result.stdout[-2000:] + result.stderr[-8000:]
    return result

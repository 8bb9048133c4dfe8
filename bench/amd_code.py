"""Count the kernels' registers, spills and matrix instructions on AMD's compiler, with no card.

    .ci/check-amd [--only NAME ...]

That script provides the driver, on a shim that runs nothing. The exit status says whether nothing
spills, and every probe with a budget for tensor cores uses the matrix instructions.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import probes
from report import Report
from sass import kind_of

SETTINGS = {
    "BURNISH_DEVICE": "vulkan",
    "BURNISH_GPU_KERNELS": "rule",
    "BURNISH_GPU_LIMITS": "no-trials",
    "MESA_SHADER_CACHE_DISABLE": "true",
    "RADV_DEBUG": "shaders,shaderstats",
}


def listings(name: str) -> list[tuple[str, str]]:
    """Return the kind of each of a program's kernels, and what the driver says of it."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as said:
        subprocess.run(
            [sys.executable, __file__, "--launch", name],
            env=os.environ | SETTINGS | {"BURNISH_KERNEL_DIR": folder},
            stdout=said,
            stderr=said,
            check=True,
        )
        files = sorted(Path(folder).glob("*.spv"), key=lambda file: file.stat().st_mtime_ns)
        said.seek(0)
        # The driver names none, and has compiled one of wgpu's own before them.
        shaders = said.read().split("shader: MESA_SHADER_COMPUTE")[-len(files) :]
    return list(zip(map(kind_of, files), shaders, strict=True))


def check(report: Report, name: str, program: probes.Program) -> None:
    products = 0
    for kind, listing in listings(name):
        figures = dict(re.findall(r"^([\w ]+): (\d+)$", listing, re.MULTILINE))
        count = listing.rpartition("disasm:")[2].count("v_wmma")
        products += count
        spills = figures["Scratch size"]
        spills = report.verdict(f"{name} ({kind} spills)", spills, spills == "0")
        report.row(f"`{name}`", kind, figures["VGPRs"], spills, figures["Instructions"], count)
    if any(budget.unit == probes.PER_TENSOR_OP for budget in program.budgets) and not products:
        report.failed.append(f"{name} used no matrix instruction")


def main() -> int:
    # Burn's matmul takes no tensor cores here, and a whole step waits for the device.
    left_out = "matmul-burn", "gpt-124m", "resnet-18"
    programs = {name: it for name, it in probes.programs("float16").items() if name not in left_out}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=programs, default=programs, metavar="NAME")
    parser.add_argument("--launch", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.launch:
        programs[options.launch].run()
        # Any wait for the device would never end.
        os._exit(0)
    report = Report()
    columns = "Registers", "Spilled bytes", "Instructions", "Matrix instructions"
    report.table("Program", "Kernel", *columns)
    for name in options.only:
        check(report, name, programs[name])
    report.missed = list(dict.fromkeys(report.missed))
    return report.finish(strict=True)


if __name__ == "__main__":
    sys.exit(main())

"""Count the registers, spills and instructions of the CUDA kernels, with no card.

    python bench/machine_code.py [--only NAME ...] [--arch 80 90] [--folder FOLDER]

Each program runs on the tests' simulated driver, whose kernels do nothing, and NVRTC compiles what
it launched. The exit status says whether every budget in `probes.py` is met, those of spills too.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import burnish as bn
import probes
from probes import Program
from report import Report
from sass import Kernel, compile_kernel

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from gpu import simulator


def sources(name: str, program: Program, folder: Path) -> list[Path]:
    """Run a program on the simulated driver, and return the files of its kernels."""
    environment = simulator.build(folder / "simulator", run=0, fill=0, memory=80 << 30, arch=80)
    kernels = folder / name
    for stale in kernels.glob("*.cu"):
        stale.unlink()
    environment |= {
        "PYTHONPATH": os.pathsep.join([str(folder / "simulator"), *sys.path]),
        "BURNISH_DEVICE": "cuda",
        "BURNISH_CUDA_LIBRARIES": "none",
        "BURNISH_GPU_KERNELS": program.kernels,
        "BURNISH_GPU_LIMITS": "no-trials",
        "BURNISH_KERNEL_DIR": str(kernels),
    }
    subprocess.run([sys.executable, __file__, "--launch", name], env=environment, check=True)
    return sorted(kernels.glob("*.cu"))


def check(report: Report, name: str, program: Program, kernels: list[Kernel]) -> None:
    for kernel in kernels:
        budgets = [budget for budget in program.budgets if budget.kind == kernel.kind]
        figures = [(budget, budget.measure(kernel)) for budget in budgets]
        verdicts = (
            report.verdict(
                name, f"{figure:.3g} {budget.unit}, of {budget.most}", figure <= budget.most
            )
            if kernel.arch in budget.archs
            else f"{figure:.3g} {budget.unit}"
            for budget, figure in figures
        )
        allowed = 0 if any(op.startswith("HMMA") for op in kernel.code) else program.spills
        spills = report.verdict(
            f"{name} ({kernel.kind} spills)", str(kernel.spills), kernel.spills <= allowed
        )
        report.row(
            f"`{name}`",
            kernel.kind,
            f"sm_{kernel.arch}",
            kernel.registers,
            spills,
            len(kernel.code),
            "; ".join(verdicts),
        )
    if absent := {budget.kind for budget in program.budgets} - {kernel.kind for kernel in kernels}:
        report.failed.append(f"{name} launched no kernel of the kind {', '.join(absent)}")


def main() -> int:
    programs = probes.programs("bfloat16")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=programs, default=programs, metavar="NAME")
    parser.add_argument("--arch", nargs="+", type=int, default=[80, 90])
    parser.add_argument("--folder", type=Path, help="keeps the sources and the machine code")
    parser.add_argument("--launch", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.launch:
        programs[options.launch].run()
        bn.synchronize()
        return 0
    report = Report()
    report.table(
        "Program", "Kernel", "Card", "Registers", "Spilled bytes", "Instructions", "Budget"
    )
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        for name in options.only:
            files = sources(name, programs[name], (options.folder or Path(scratch)).resolve())
            jobs = [
                pool.submit(compile_kernel, file, arch) for file in files for arch in options.arch
            ]
            check(report, name, programs[name], [job.result() for job in jobs])
    report.missed = list(dict.fromkeys(report.missed))
    return report.finish(strict=True)


if __name__ == "__main__":
    sys.exit(main())

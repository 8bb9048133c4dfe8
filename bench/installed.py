"""The installed size of the wheels, and the time of `import burnish` beside `import numpy`.

    ./build.sh cuda && python bench/installed.py dist/*.whl

It installs them as a user would, in a new environment: first `burnish` alone, and then with every
extra and each runtime that is given.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import venv
from importlib.metadata import distributions
from pathlib import Path

from report import Report, show_seconds

MAX_MEGABYTES = 40
MAX_RATIO = 1.5
# The interpreter's own start is left out, since it would pull the ratio towards 1.
TIMER = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"


class Environment:
    def __init__(self, folder: Path) -> None:
        venv.create(folder)
        self.python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"

    def install(self, *requirements: object) -> None:
        # Bytecode counts towards the size, and without it each import would compile the source.
        pip = [sys.executable, "-m", "pip", "--python", self.python]
        subprocess.run([*pip, "install", "--quiet", "--compile", *requirements], check=True)

    def run(self, script: str) -> str:
        """Run a script in a new process, which no setting of the caller's reaches."""
        variables = {k: v for k, v in os.environ.items() if not k.startswith("BURNISH_")}
        command = [self.python, "-I", "-c", script]
        return subprocess.check_output(command, env=variables, text=True).strip()

    def megabytes(self, name: str) -> float:
        site = self.run("import sysconfig; print(sysconfig.get_path('purelib'))")
        (package,) = distributions(name=name, path=[site])
        return sum(file.locate().stat().st_size for file in package.files) / 1e6

    def time_imports(self, rounds: int) -> list[tuple[float, float]]:
        """Return the seconds of Burnish and of NumPy in each round, after one to fill caches."""
        return [
            (float(self.run(TIMER.format("burnish"))), float(self.run(TIMER.format("numpy"))))
            for _ in range(1 + rounds)
        ][1:]


def show_size(report: Report, name: str, megabytes: float) -> None:
    met = megabytes <= MAX_MEGABYTES
    target = report.verdict("size", f"{MAX_MEGABYTES} MB", met) if name == "burnish" else ""
    report.row(f"`{name}`", f"{megabytes:.1f} MB", target)


def show_imports(report: Report, name: str, times: list[tuple[float, float]]) -> None:
    ratios = (ours / numpy for ours, numpy in times)
    low, ratio, high = statistics.quantiles(ratios, method="inclusive")
    medians = (show_seconds(statistics.median(side)) for side in zip(*times, strict=True))
    target = report.verdict(f"import ({name})", str(MAX_RATIO), ratio <= MAX_RATIO)
    report.row(name, *medians, f"{ratio:.2f}", f"{low:.2f} to {high:.2f}", target)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wheels", nargs="+", type=Path, help="burnish's, and any runtimes'")
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--strict", action="store_true", help="exit with 1 if a target is missed")
    options = parser.parse_args()
    wheels = {w.name.split("-")[0].replace("_", "-"): w.resolve() for w in options.wheels}
    if "burnish" not in wheels or options.rounds < 2:
        parser.error("expected the wheel burnish-*.whl, and at least 2 rounds")
    runtimes = [name for name in wheels if name != "burnish"]

    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        environment = Environment(Path(folder))
        environment.install(wheels["burnish"])
        report.table(
            "Installed", "`import burnish`", "`import numpy`", "Cost", "Quartiles", "Target"
        )
        show_imports(report, "`burnish` alone", environment.time_imports(options.rounds))

        environment.install(f"{wheels['burnish']}[all]", *(wheels[name] for name in runtimes))
        loaded = environment.run("import burnish; print(burnish._runtime.WHEEL)")
        if runtimes and loaded not in runtimes:
            report.failed.append(f"the import loaded no runtime, although {runtimes} is installed")
        name = f"Every extra and `{loaded}`" if loaded in runtimes else "Every extra"
        show_imports(report, name, environment.time_imports(options.rounds))

        report.table("Package", "Size, with bytecode", "Target")
        for name in ("burnish", *runtimes):
            show_size(report, name, environment.megabytes(name))
    return report.finish(options.strict)


if __name__ == "__main__":
    sys.exit(main())

"""Printing Markdown tables, and keeping count of what fell short."""

import importlib.metadata
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import burnish as bn
from cards import LIBRARIES
from timing import Absent, Crashed, Mismatch


def show_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3)):
        if abs(seconds) * scale >= 0.9995:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def show_bytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


def machine(device: bn.Device | str) -> str:
    info = bn.device_info(device)
    about = info["driver"] if "driver" in info else f"{info['simd']}, {info['threads']} threads"
    libraries = f", vendor libraries: {os.environ.get(LIBRARIES) or 'those installed'}"
    return f"{device}: {info['name']}, {about}{libraries * str(device).startswith('cuda')}"


def versions(packages: dict[str, str]) -> str:
    """Return the title and the version of each package that is installed."""
    found = []
    for title, package in packages.items():
        with suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{title} {importlib.metadata.version(package)}")
    return ", ".join(found)


class Report:
    """Prints rows as they come, and keeps the names of those that fell short."""

    def __init__(self) -> None:
        self.failed: list[str] = []
        self.missed: list[str] = []
        self._columns: tuple[str, ...] = ()

    def table(self, *columns: str) -> None:
        self._columns = columns
        print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")

    def row(self, *cells: object) -> None:
        cells += ("",) * (len(self._columns) - len(cells))
        print(f"| {' | '.join(str(cell).replace('|', '/') for cell in cells)} |", flush=True)

    def verdict(self, name: str, target: str, met: bool) -> str:
        if not met:
            self.missed.append(name)
        return target if met else f"{target}, missed"

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Turn a failure into a row, so that the other rows are still measured."""
        try:
            yield
        except Absent as reason:
            self.row(f"`{name}`", reason)
        # PyTorch and JAX raise a `RuntimeError` when a card's memory runs out.
        except (Mismatch, Crashed, bn.BurnishError, RuntimeError) as error:
            self.failed.append(f"{name}: {error}")
            self.row(f"`{name}`", "failed")

    def finish(self, strict: bool) -> int:
        """Print what fell short, and return the exit status."""
        for failure in self.failed:
            print(f"Failed: {failure}", file=sys.stderr)
        if self.missed:
            print(f"Targets missed: {', '.join(self.missed)}", file=sys.stderr)
        return 1 if self.failed or (strict and self.missed) else 0

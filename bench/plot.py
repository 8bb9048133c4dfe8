"""Drawing the ratios of the wide benchmark: a line for each table, and a dot for each row."""

from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

import rows
from rows import Row

# The page shows through, so these are mid-tones, which can be read on white and on black.
_INK, _AHEAD, _BEHIND = "#7a828c", "#2f81d6", "#d9622b"
_STYLE = {
    "svg.fonttype": "none",
    # The ids of elements would otherwise be random.
    "svg.hashsalt": "burnish",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}
# A longer table is drawn as this many of its quantiles, which include its ends.
_DOTS = 150


def save(lines: dict[str, list[Row]], title: str, path: Path) -> None:
    with matplotlib.style.context(_STYLE, after_reset=True):
        figure(lines, title).savefig(path, format="svg", transparent=True, metadata={"Date": None})


def figure(lines: dict[str, list[Row]], title: str) -> Figure:
    result = Figure(figsize=(8, 1 + 0.55 * len(lines)), layout="constrained")
    axes, rng = result.add_subplot(), np.random.default_rng(0)
    for y, found in enumerate(lines.values()):
        ratios = np.quantile(
            [row.ratio for row in found], np.linspace(0, 1, min(len(found), _DOTS))
        )
        colours = np.where(ratios < 1, _BEHIND, _AHEAD)
        axes.scatter(
            ratios, y + rng.uniform(-0.17, 0.17, len(ratios)), 12, colours, alpha=0.6, lw=0
        )
        mean = rows.mean(found)
        axes.plot([mean, mean], [y - 0.25, y + 0.25], color=_INK, lw=2)
        axes.text(mean, y - 0.28, f"{mean:.2f}", ha="center", va="bottom", fontsize=8)
    axes.axvline(1, color=_INK, lw=0.8, alpha=0.6, zorder=0)
    axes.set_xscale("log", base=2)
    low, high = axes.get_xlim()
    axes.set(xlim=(min(low, 0.8), max(high, 2.2)), ylim=(len(lines) - 0.5, -0.6))
    axes.set_xlabel("peer's time / Burnish's; the bar is the geometric mean")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(lines)), list(lines))
    axes.tick_params(length=0)
    axes.grid(axis="x", color=_INK, alpha=0.18, lw=0.6)
    axes.spines[:].set_visible(False)
    result.suptitle(title, fontsize=9)
    return result

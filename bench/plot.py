"""Drawing a run's ratios, with their quartiles and targets."""

from pathlib import Path

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from ratios import Ratio
from workloads import Peer

# The page shows through, so these are mid-tones, which can be read on white and on black.
_INK, _MET, _MISSED = "#7a828c", "#2f81d6", "#d9622b"
_STYLE = {
    "svg.fonttype": "none",
    # The ids of elements would otherwise be random.
    "svg.hashsalt": "burnish",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans"],
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}
_TARGET = {"marker": "|", "markersize": 11, "markeredgewidth": 1.6, "color": _INK, "ls": ""}


def save(ratios: list[Ratio], title: str, path: Path) -> None:
    with matplotlib.style.context(_STYLE, after_reset=True):
        figure(ratios, title).savefig(path, format="svg", transparent=True, metadata={"Date": None})


def figure(ratios: list[Ratio], title: str) -> Figure:
    """A variant shares its original's line, and the array routines have a panel of their own."""
    panels: dict[bool, dict[str, list[Ratio]]] = {}
    for each in ratios:
        label = f"{each.workload.original or each.workload.name} vs {each.peer}"
        panels.setdefault(each.peer is Peer.NUMPY, {}).setdefault(label, []).append(each)
    height = 1.2 + 0.27 * max(map(len, panels.values()))
    result = Figure(figsize=(2.4 + 3.6 * len(panels), height), layout="constrained")
    for at, lines in enumerate(panels.values(), 1):
        _panel(result.add_subplot(1, len(panels), at), lines)
    keys = {
        "workload": Line2D([], [], **_dot(_MET, filled=True)),
        "variant": Line2D([], [], **_dot(_MET, filled=False)),
        "quartiles": Line2D([], [], color=_MET, lw=1.2),
        "target": Line2D([], [], **_TARGET),
        "missed": Line2D([], [], **_dot(_MISSED, filled=True)),
    }
    result.legend(keys.values(), keys, loc="outside lower center", ncols=len(keys), frameon=False)
    result.suptitle(title, fontsize=9)
    return result


def _dot(colour: str, filled: bool) -> dict[str, object]:
    return {
        "marker": "o",
        "ms": 4.5,
        "color": colour,
        "mfc": colour if filled else "none",
        "ls": "",
    }


def _panel(axes: Axes, lines: dict[str, list[Ratio]]) -> None:
    for row, line in enumerate(lines.values()):
        for each in line:
            is_original = each.workload.original is None
            y = row + (len(line) > 1) * (-0.17 if is_original else 0.17)
            colour = _MISSED if each.median < (each.target or 0) else _MET
            axes.plot([each.low, each.high], [y, y], color=colour, lw=1.2)
            axes.plot(each.median, y, **_dot(colour, is_original))
        for target in {each.target for each in line if each.target}:
            axes.plot(target, row, **_TARGET)
    axes.axvline(1, color=_INK, lw=0.8, alpha=0.6, zorder=0)
    axes.set_xscale("log", base=2)
    low, high = axes.get_xlim()
    axes.set(xlim=(min(low, 0.8), max(high, 2.2)), ylim=(len(lines) - 0.5, -0.5))
    axes.set_xlabel("peer's time / Burnish's")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(lines)), list(lines))
    axes.tick_params(length=0)
    axes.grid(color=_INK, alpha=0.18, lw=0.6)
    axes.spines[:].set_visible(False)

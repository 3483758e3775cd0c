"""Plots, as SVG. Lines are named by the page around them, so a user's label never meets matplotlib's fonts or maths."""

import io
from base64 import b64encode
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from branchfit.inference.page.colours import FAINT, LINES

# Dashes tell lines apart where colour does not.
_DASHES = ((), (4, 1.5), (1, 1), (5, 1, 1, 1), (2, 2), (8, 2))
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "branchfit",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#eceef0",
}


class Line(NamedTuple):
    name: str
    x: ArrayLike
    y: ArrayLike
    errors: ArrayLike | None = None
    """How far each point's bar reaches below and above it [2, points]."""


@dataclass(frozen=True)
class Plot:
    title: str
    x: str
    y: str
    lines: list[Line]
    """The first few are coloured and named, and the rest are faint."""
    note: str = ""
    marks: Literal["line", "steps", "points", "boxes", "curve"] = "line"
    rates: bool = False
    """Both axes run from 0 to 1, but a plain line's height starts under its lowest point."""
    logarithmic: bool = False
    diagonal: bool = False

    @property
    def legend(self) -> list[tuple[str, str, str]]:
        """Each named line, with its colour and SVG dashes."""
        return [
            (line.name, colour, " ".join(str(2 * length) for length in dashes))
            for line, colour, dashes in zip(self.lines, LINES, _DASHES, strict=False)
        ]

    @property
    def floor(self) -> float:
        """Of a rate's axis. From 0, the step from 95% to 99% could not be seen."""
        if self.marks != "line" or self.diagonal:
            return 0
        lowest = min(float(np.min(line.y)) for line in self.lines)
        return min(float(np.floor(20 * lowest)) / 20, 0.95)

    @property
    def data_uri(self) -> str:
        return "data:image/svg+xml;base64," + b64encode(self._svg()).decode()

    def _svg(self) -> bytes:
        from matplotlib import style, ticker
        from matplotlib.figure import Figure

        # From the defaults, since a user's matplotlibrc may ask for LaTeX or a dark ground.
        with style.context(["default", _STYLE]):
            figure = Figure(figsize=(3.6, 2.7))
            # Fixed margins: measuring the labels would double the time.
            axes = figure.add_axes((0.21, 0.16, 0.75, 0.8), xlabel=self.x, ylabel=self.y)
            axes.yaxis.set_label_coords(-0.22, 0.5)
            looks = chain(zip(LINES, _DASHES, repeat(1.6), repeat(3)), repeat((FAINT, (), 0.7, 2)))
            for line, (colour, dashes, width, height) in zip(self.lines, looks, strict=False):
                look: dict[str, Any] = {"color": colour, "linewidth": width, "zorder": height}
                if self.marks == "boxes":
                    _box(axes, line, look)
                elif self.marks == "curve":
                    axes.errorbar(line.x, line.y, line.errors, fmt="o-", dashes=dashes, markersize=4, **look)
                elif line.errors is not None:
                    axes.errorbar(line.x, line.y, line.errors, fmt="o", markersize=4, **look)
                elif self.marks == "points":
                    axes.plot(line.x, line.y, ".", alpha=0.5, markeredgewidth=0, **look)
                else:
                    drawn = "steps-post" if self.marks == "steps" else "default"
                    # A line of one point would be invisible.
                    marker = "o" if np.size(line.x) == 1 else ""
                    axes.plot(line.x, line.y, dashes=dashes, drawstyle=drawn, marker=marker, markersize=4, **look)
            if self.rates:
                margin = 0.02 * (1 - self.floor)
                axes.set(xlim=(-0.02, 1.02), ylim=(self.floor - margin, 1 + margin))
            if self.diagonal:
                limits = (*axes.get_xlim(), *axes.get_ylim())
                ends = min(limits), max(limits)
                axes.plot(ends, ends, color=FAINT, linewidth=1, zorder=2)
                axes.set(xlim=ends, ylim=ends)
            axes.locator_params(nbins=5)
            if self.marks == "curve":
                axes.set_xscale("log")
                axes.minorticks_off()
            if self.marks in ("boxes", "curve"):
                axes.set_xticks(np.unique(np.concatenate([np.ravel(line.x) for line in self.lines])))
            if self.logarithmic:
                axes.set_yscale("log")
                axes.minorticks_off()
                axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_formatter(ticker.FuncFormatter(_tick))
            svg = io.BytesIO()
            figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return svg.getvalue()


def _box(axes: Any, line: Line, look: dict[str, Any]) -> None:
    parts = dict.fromkeys(("boxprops", "whiskerprops", "capprops", "medianprops"), look)
    axes.boxplot([line.y], positions=line.x, widths=0.6, whis=(0, 100), manage_ticks=False, **parts)
    beside = np.add(line.x, np.linspace(-0.2, 0.2, np.size(line.y)))
    axes.plot(beside, line.y, "o", markersize=4, alpha=0.5, markeredgewidth=0, **look)


def _tick(value: float, position: int) -> str:
    """Short enough for the fixed margin."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= 10 * size:
            return f"{value / size:.4g}{suffix}"
    return f"{round(value, 12):.5g}"

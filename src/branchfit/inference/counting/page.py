"""The page of a count. Its charts are SVG in the template, so that names stay text, and it runs no script."""

from collections.abc import Callable, Sequence
from math import ceil, floor, log10
from typing import Any, NamedTuple

import numpy as np

from branchfit.inference.counting.changes import Change, series_of
from branchfit.inference.counting.dates import MONTHS
from branchfit.inference.counting.examples import Example
from branchfit.inference.counting.groups import Group, Grouping
from branchfit.inference.counting.tally import Estimate
from branchfit.inference.page.html import render

_MOST_PANELS = 24
_MOST_SERIES = 12
_MOST_BARS = 30
_MOST_CHANGES = 30
# An axis shows in full the intervals of groups that hold this share of the rows. Tiny groups would flatten the others.
_ROWS_IN_VIEW = 0.9
_FEW_ROWS = 30
_BLANK = "(blank)"


class Findings(NamedTuple):
    name: str
    kind: str
    labels: list[str]
    grouping: Grouping
    estimates: list[Estimate]
    """Of the whole file, and then of each group."""
    examples: list[list[list[Example]]]
    """Likewise, for each label."""
    changes: list[Change]
    method: str
    warnings: list[str]


class Figure(NamedTuple):
    """One label's, in one group."""

    name: str
    share: float
    low: float
    high: float
    rows: int
    checked: int
    examples: list[Example]
    mark: int = 0
    """1 if it is higher beyond chance than what it is compared with, and -1 if lower."""
    period: int | None = None


class Axis(NamedTuple):
    ticks: list[float]

    @classmethod
    def over(cls, figures: Sequence[Figure], from_zero: bool) -> "Axis":
        sizes = [figure.rows for figure in figures]
        lows = [figure.low for figure in figures]
        # An interval that says nothing would flatten the others.
        highs = [figure.share if from_zero and figure.high - figure.low == 1 else figure.high for figure in figures]
        if len(set(sizes)) > 1:
            shares = [figure.share for figure in figures if figure.rows >= _FEW_ROWS] or [figures[0].share]
            lows = [*shares, np.quantile(lows, 1 - _ROWS_IN_VIEW, weights=sizes, method="inverted_cdf")]
            highs = [*shares, np.quantile(highs, _ROWS_IN_VIEW, weights=sizes, method="inverted_cdf")]
        least = 0 if from_zero else float(min(lows))
        span = float(max(highs)) - least or 0.01
        unit = 10.0 ** floor(log10(span / 4))
        step = next(unit * times for times in (1, 2, 2.5, 5, 10) if span / (unit * times) <= 4 + 1e-9)
        return cls([step * at for at in range(floor(least / step), ceil((least + span) / step - 1e-9) + 1)])

    def at(self, value: float) -> float:
        """From 0 to 100."""
        return round(min(max(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 0), 100), 2)


class Panel(NamedTuple):
    label: str
    figures: list[Figure]
    axis: Axis
    trend: Change | None = None

    @property
    def dated(self) -> list[tuple[float, Figure]]:
        """Those that are drawn, each with its place in time from 0 to 100. A few stray rows would only be noise."""
        periods = [(figure.period, figure) for figure in self.figures if figure.period is not None]
        full = [(period, figure) for period, figure in periods if figure.rows >= _FEW_ROWS]
        if full[1:] and sum(one.rows for _, one in full) >= _ROWS_IN_VIEW * sum(one.rows for _, one in periods):
            periods = full
        if len(periods) < 2:
            return [(50, figure) for _, figure in periods]
        first, last = periods[0][0], periods[-1][0]
        return [(round(100 * (period - first) / (last - first), 2), figure) for period, figure in periods]


def counts_page(findings: Findings, title: str | None) -> str:
    has_classes = findings.kind != "regression"
    whole = findings.estimates[0]
    ranked = np.argsort(-whole.share, kind="stable").tolist()
    overall = [_figure(findings, 0, label, findings.labels[label]) for label in ranked]
    changed = {change.label for change in findings.changes}
    shown = set(sorted(ranked, key=lambda label: label not in changed)[:_MOST_PANELS])
    number = "{:.1%}".format if has_classes else _plain_number(Axis.over(overall, from_zero=False))
    sections, left_out = _sections(findings, [label for label in ranked if label in shown])
    changes = sorted(findings.changes, key=lambda change: (change.comparison.kind == "step", -_size(change)))
    values: dict[str, Any] = {
        "title": title or f"{'Shares' if has_classes else 'Means'} in {findings.name}",
        "findings": findings,
        "whole": whole,
        "overall": Panel("", overall, Axis.over(overall, has_classes)),
        "sections": sections,
        "labels_left_out": len(ranked) - len(shown),
        "groups_left_out": left_out,
        "changes": [_described(findings, change) for change in changes[:_MOST_CHANGES]],
        "number": number,
        "tick": (lambda value: f"{100 * value:.6g}%") if has_classes else (lambda value: f"{value:,.10g}"),
        "has_classes": has_classes,
        "few_rows": _FEW_ROWS,
    }
    return str(render("counts.html", **values))


def _sections(findings: Findings, labels: Sequence[int]) -> tuple[list[tuple[str, list[Panel]]], int]:
    """With their headings, and how many groups are left out. With dates, each value of the other columns has one."""
    grouping = findings.grouping
    if not grouping.groups:
        return [], 0
    places = {id(group): place for place, group in enumerate(grouping.groups, 1)}
    marks = {}
    trends = {}
    for change in findings.changes:
        kind, groups, others = change.comparison
        direction = 1 if change.share > change.other_share else -1
        if kind == "trend":
            trends[id(groups[-1]), change.label] = change
        elif kind == "step" or not grouping.time:
            marks[id(groups[0]), change.label] = direction
            if kind == "contrast" and len(others) == 1:
                marks[id(others[0]), change.label] = -direction

    def panel(groups: Sequence[Group], label: int) -> Panel:
        figures = [
            _figure(findings, places[id(group)], label, _group_name(group, grouping))._replace(
                mark=marks.get((id(group), label), 0), period=group.period
            )
            for group in groups
        ]
        trend = next((trends[id(group), label] for group in groups if (id(group), label) in trends), None)
        return Panel(findings.labels[label], figures, Axis.over(figures, findings.kind != "regression"), trend)

    columns = [column for column in grouping.groups[0].values if column != grouping.time]
    if not grouping.time:
        groups = _largest(grouping.groups, lambda group: len(group.rows), _MOST_BARS)
        panels = [panel(groups, label) for label in labels]
        return [(f"By {' and '.join(columns)}", panels)], len(grouping.groups) - len(groups)
    series = list(series_of(grouping).values())
    chosen = _largest(series, lambda groups: sum(len(group.rows) for group in groups), _MOST_SERIES)
    panels_by_series = [[panel(groups, label) for label in labels] for groups in chosen]
    # A label has one scale in all the sections, so that they can be compared.
    axes = [
        Axis.over([figure for panel in panels for figure in panel.figures], findings.kind != "regression")
        for panels in zip(*panels_by_series, strict=True)
    ]
    sections = []
    for groups, panels in zip(chosen, panels_by_series, strict=True):
        where = _where(groups[0], grouping.time)
        heading = f"By {grouping.unit}" + (f", for {where}" if where else "")
        sections.append((heading, [panel._replace(axis=axis) for panel, axis in zip(panels, axes, strict=True)]))
    return sections, len(series) - len(chosen)


def _largest(items: Sequence[Any], size: Callable[[Any], int], most: int) -> list[Any]:
    """In their own order."""
    places = sorted(range(len(items)), key=lambda place: -size(items[place]))[:most]
    return [items[place] for place in sorted(places)]


def _figure(findings: Findings, place: int, label: int, name: str) -> Figure:
    share, low, high, rows, checked, _ = findings.estimates[place]
    examples = findings.examples[place][label]
    return Figure(name, float(share[label]), float(low[label]), float(high[label]), rows, checked, examples)


def _group_name(group: Group, grouping: Grouping) -> str:
    if group.period is not None and grouping.unit == "month":
        year, month = divmod(group.period - 1, 12)
        return f"{MONTHS[month].title()} {year}"
    values = [group.values[grouping.time]] if grouping.time else group.values.values()
    return ", ".join(value or _BLANK for value in values)


def _where(group: Group, time: str | None) -> str:
    return ", ".join(f"{column} {value or _BLANK}" for column, value in group.values.items() if column != time)


def _size(change: Change) -> float:
    return abs(change.share - change.other_share)


def _described(findings: Findings, change: Change) -> dict[str, Any]:
    time = findings.grouping.time
    kind, groups, others = change.comparison

    def span(periods: Sequence[Group]) -> str:
        return " to ".join(dict.fromkeys(_group_name(group, findings.grouping) for group in (periods[0], periods[-1])))

    other_places = {_where(group, time) for group in others}
    return {
        "label": findings.labels[change.label],
        "kind": kind,
        "share": change.share,
        "other_share": change.other_share,
        "where": _where(groups[0], time),
        "when": span(groups),
        "before": span(others),
        "elsewhere": other_places.pop() if len(other_places) == 1 else "",
    }


def _plain_number(axis: Axis) -> Callable[[float], str]:
    decimals = max(0, 1 - floor(log10(axis.ticks[-1] - axis.ticks[0])))
    return lambda value: f"{value:,.{decimals}f}"

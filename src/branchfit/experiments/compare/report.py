"""A comparison's table, for the terminal, as a page with plots, as JSON, and in W&B."""

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from branchfit.console import printable
from branchfit.experiments.compare.comparison import Comparison
from branchfit.experiments.compare.paired import Estimate, Result, Scores, results
from branchfit.files import write_json, write_text
from branchfit.inference.page.html import render
from branchfit.reports.plots import Line, Plot

_NOTE = "± is a 95% interval over the samples of labels. It leaves out the draw of the test rows, which all share."


class ComparisonReport:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison, self._metric, self._rates = comparison, comparison.metric, comparison.settings.task.rates
        self.scores: Scores = comparison.scores()
        self.results = results(self.scores, self._metric)
        self.page = comparison.folder / f"{comparison.name}.html"

    def _shown(self, value: Estimate | None, sign: str = "") -> str:
        if value is None:
            return ""
        scale, form = (100, ".2f") if self._rates else (1, ".4g")
        margin = "" if value.margin is None else f" ± {value.margin * scale:{form}}"
        return f"{value.mean * scale:{sign}{form}}{margin}"

    def _table(self) -> list[list[str]]:
        """With its heading."""
        heading = ["labels", "configuration", "samples", self._metric + ", %" * self._rates, "difference", "errors"]
        rows = [
            [
                str(row.labels),
                row.name,
                str(row.samples),
                self._shown(row.score),
                self._shown(row.difference, "+"),
                "" if row.fewer_errors is None else f"{-row.fewer_errors:+.0%}",
            ]
            for row in self.results
        ]
        return [row if self._metric == "accuracy" else row[:-1] for row in (heading, *rows)]

    def _plots(self) -> list[Plot]:
        plots = [
            Plot(
                f"With {labels} labels",
                "configuration, in order",
                self._metric,
                [Line(name, [at], list(own.values())) for at, (name, own) in enumerate(by_name.items(), 1)],
                "Each dot is a sample, and each box holds the middle half.",
                marks="boxes",
            )
            for labels, by_name in self.scores.items()
        ]
        if len(self.scores) > 1:
            lines = [self._curve(name) for name in dict.fromkeys(row.name for row in self.results)]
            plots.append(Plot("Learning curve", "labels", self._metric, lines, "Bars are 95% intervals.", "curve"))
        return plots

    def _curve(self, name: str) -> Line:
        def count(row: Result) -> int:
            return self._comparison.all_labels() if row.labels == "all" else row.labels

        rows = sorted((row for row in self.results if row.name == name), key=count)
        margins = np.array([[row.score.margin or 0 for row in rows]] * 2)
        return Line(name, list(map(count, rows)), [row.score.mean for row in rows], margins)

    def write(self) -> None:
        comparison = self._comparison
        heading, *rows = self._table()
        shown = {"heading": heading, "rows": rows, "plots": self._plots(), "note": _NOTE}
        write_text(self.page, render("comparison.html", title=comparison.name, file=comparison.file, **shown))
        listed = [
            row._asdict()
            | {"score": row.score._asdict(), "difference": row.difference and row.difference._asdict()}
            | {"by_seed": self.scores[row.labels][row.name]}
            for row in self.results
        ]
        write_json(self.page.with_suffix(".json"), {"metric": self._metric, "results": listed})

    def print(self) -> None:
        console = Console(markup=False, highlight=False, emoji=False)
        heading, *rows = self._table()
        table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
        for title in heading:
            named = title == "configuration"
            table.add_column(title, justify="left" if named else "right", no_wrap=not named, overflow="fold")
        for row in rows:
            table.add_row(*map(printable, row))
        console.print(table)
        console.print(f"{_NOTE}\nPlots: {printable(str(self.page))}", soft_wrap=True)


def log_to_wandb(report: ComparisonReport, comparison: Comparison) -> None:
    """One more run, beside those of the classifiers. In private, configurations are numbered and no page is sent."""
    import wandb

    from branchfit.tracking.wandb.tracker import summary_run

    logger = comparison.settings.logger
    names = {
        name: f"configuration_{at}" if logger.private else name
        for at, name in enumerate(dict.fromkeys(row.name for row in report.results))
    }
    columns = ["labels", "configuration", "samples", "mean", "margin", "difference", "difference_margin"]
    rows = [
        [str(row.labels), names[row.name], row.samples, *row.score, *(row.difference or (None, None))]
        for row in report.results
    ]
    with summary_run(logger, comparison.folder, "comparison" if logger.private else comparison.name) as run:
        logged: dict[str, object] = {"comparison": wandb.Table(columns=list(columns), data=rows)}
        if not logger.private:
            logged["report"] = wandb.Html(report.page.read_text(encoding="utf-8"), inject=False, data_is_not_path=True)
        run.log(logged)

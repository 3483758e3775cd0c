"""`branchfit compare` and `branchfit sweep`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from branchfit.console import log


def compare(
    file: Annotated[Path, Argument(metavar="COMPARISON.yaml", help="A comparison's file, or a shipped one's name.")],
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings for every run.")] = None,
    seeds: Annotated[int | None, Option(min=1, max=1000, help="This many samples, in place of the file's.")] = None,
    metric: Annotated[str | None, Option(metavar="NAME", help="The score to compare, in place of the file's.")] = None,
    show: Annotated[bool, Option("--show", help="Train nothing, and report on the samples that are finished.")] = False,
) -> None:
    """Compare configurations on the same samples. Run it again to resume, or several times at once to share."""
    from branchfit.experiments.compare.comparison import Comparison
    from branchfit.experiments.compare.report import ComparisonReport, log_to_wandb

    comparison = Comparison(file.expanduser(), overrides or [], seeds, metric)
    trained = 0 if show else comparison.run()
    if unfinished := comparison.unfinished():
        log.info(f"Runs that are {'not finished' if show else 'in the hands of another process'}: {unfinished:,}")
    if (report := ComparisonReport(comparison)).results:
        report.write()
        report.print()
        if comparison.settings.logger.kind == "wandb" and trained and not unfinished:
            log_to_wandb(report, comparison)


def sweep(
    file: Annotated[
        Path, Argument(metavar="SWEEP.yaml", help="A sweep file, in W&B's format, or a shipped one's name.")
    ],
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings for every trial.")] = None,
    trials: Annotated[
        int | None, Option(min=0, help="Run at most this many now. With 0, only check the sweep and show its ranking.")
    ] = None,
) -> None:
    """Search for good settings, with no W&B account. Run it again to resume, or several times at once to share."""
    from branchfit.experiments.sweep.ranking import print_ranking
    from branchfit.experiments.sweep.search import Search
    from branchfit.run.stop import Stopped

    search = Search(file.expanduser(), overrides or [])
    try:
        search.run(trials)
    except Stopped:
        print_ranking(search)
        raise
    print_ranking(search)

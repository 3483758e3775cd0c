"""`branchfit compare`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from branchfit.console import log

commands = Typer()


@commands.command()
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
    from branchfit.run.stop import Stopped

    comparison = Comparison(file.expanduser(), overrides or [], seeds, metric)
    try:
        trained = 0 if show else comparison.run()
    except Stopped as stopped:
        sys.exit(stopped.reason.exit_code)
    if unfinished := comparison.unfinished():
        log.info(f"Runs that are {'not finished' if show else 'in the hands of another process'}: {unfinished:,}")
    if (report := ComparisonReport(comparison)).results:
        report.write()
        report.print()
        if comparison.settings.logger.kind == "wandb" and trained and not unfinished:
            log_to_wandb(report, comparison)

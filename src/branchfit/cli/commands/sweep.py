"""`branchfit sweep`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

commands = Typer()


@commands.command()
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
    except Stopped as stopped:
        print_ranking(search)
        sys.exit(stopped.reason.exit_code)
    print_ranking(search)

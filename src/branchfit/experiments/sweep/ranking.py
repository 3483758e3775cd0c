"""A sweep's closing table, and the command for its best trial."""

import shlex
from collections import Counter

from optuna.trial import TrialState
from rich import box
from rich.console import Console
from rich.table import Table

from branchfit.console import printable
from branchfit.experiments.sweep.search import Search
from branchfit.experiments.trial import key_of

_ROWS = 10
_STATES = {
    TrialState.COMPLETE: "finished",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
    TrialState.RUNNING: "unfinished",
}


def print_ranking(search: Search) -> None:
    """Only finished trials are ranked: a pruned one's score is from part of its schedule."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    trials, metric = search.trials(), search.sweep.metric
    counts = Counter(trial.state for trial in trials)
    tally = ", ".join(f"{counts[state]:,} {word}" for state, word in _STATES.items() if counts[state])
    console.print(printable(f"Sweep in {search.folder}: {tally or 'ready, with no trials yet'}"), style="bold")
    ranked = [trial for trial in trials if trial.state is TrialState.COMPLETE]
    ranked.sort(key=lambda trial: trial.values[0], reverse=metric.goal == "maximize")
    if not ranked:
        return
    table = Table(box=box.SIMPLE_HEAD)
    for title in ("rank", "trial", printable(metric.name)):
        table.add_column(title, justify="right", no_wrap=True)
    table.add_column("settings", overflow="fold")
    for rank, trial in enumerate(ranked[:_ROWS], 1):
        chosen = " ".join(map(_compact, trial.user_attrs["chosen"]))
        table.add_row(str(rank), str(trial.number), f"{trial.value:.4f}", printable(chosen))
    console.print(table, soft_wrap=False)
    best = ranked[0]
    words = [word for word in search.overrides(best.user_attrs["chosen"]) if key_of(word) != "out"]
    console.print(printable(f"Best: {search.trial_folder(best.number)}"))
    console.print(printable(f"Next: branchfit train {shlex.join(words)}"))


def _compact(override: str) -> str:
    """A list of widths stays on one line of the table."""
    return override.replace(", ", ",") if override.endswith("]") else override

"""The closing summary of `branchfit update`."""

import shlex
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from branchfit.console import log, printable
from branchfit.inference.review import Reviewer
from branchfit.inference.updating import Compared, Update, described
from branchfit.reports.scores import better, metric_name

_LIKE_A_MISSPELLING, _FEW_ROWS, _CLASSES_SHOWN, _USUAL_ACCURACY = 0.85, 5, 10, 0.9


def print_update(update: Update, compared: Sequence[Compared], out: Path) -> None:
    task = update.new.description.task
    names, form = task.headline[:2], ".1%" if task.rates else ".4g"
    table = Table("rows", box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for name in names:
        for side in ("old", "new"):
            table.add_column(f"{metric_name(name)}\n{side}", justify="right", overflow="fold")
    for title, rows, *sides in compared:
        scores = (format(side[name], form) if name in side else "-" for name in names for side in sides)
        table.add_row(f"{title} ({rows:,})", *scores)
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(f"\nWrote the new model in {printable(str(out))}", style="bold")
    if added := [f"{label[:40]!r} ({rows:,})" for label, rows in update.added_classes.items()]:
        more = f", and {len(added) - _CLASSES_SHOWN:,} more" if added[_CLASSES_SHOWN:] else ""
        console.print(f"New classes, with their rows: {printable(', '.join(added[:_CLASSES_SHOWN]))}{more}")
    console.print(table, soft_wrap=False)
    if all(own.title.startswith("corrections") for own in compared):
        console.print("These rows say little of other texts. To compare the two on those, add --test FILE.")
    for answer in update.kept_answers()[:_CLASSES_SHOWN]:
        console.print(
            printable(f"The corrections of {described(answer)} were taken as single mistakes. ")
            + "If a class has a new meaning, add --redefine CLASS."
        )
    for warning in _warnings(update, compared):
        log.warning(warning)
    console.print(f"Next: branchfit predict {printable(shlex.quote(out.as_posix()))} YOUR_TEXTS.csv")


def _warnings(update: Update, compared: Sequence[Compared]) -> Iterator[str]:
    task = update.old.description.task
    form = ".1%" if task.rates else ".4g"
    for title, _, old, new in compared:
        # Rows that all have one value have no R².
        name = next(name for name in task.headline if name in old and name in new)
        if new[name] < old[name] if better(name) == "higher" else new[name] > old[name]:
            yield (
                f"the new model is worse than the old on {title}: {metric_name(name)} {new[name]:{form}}, against "
                f"{old[name]:{form}}. Check the corrections before you use it"
            )
    for move in update.unasked_moves()[:_CLASSES_SHOWN]:
        yield (
            f"texts typical of {described(move.old)} now get {described(move.new)}: "
            "if that is not meant, check the corrections"
        )
    known = {label.casefold(): label for label in task.labels}
    for label, rows in update.added_classes.items():
        if like := get_close_matches(label.casefold(), known, 1, _LIKE_A_MISSPELLING):
            yield f"{label!r} is a new class: if you meant {known[like[0]]!r}, spell it so, and update again"
        elif rows < _FEW_ROWS:
            yield f"the new class {label!r} has under {_FEW_ROWS} rows: check its spelling, or give it about 10"
    is_remeasured = task.has_classes and update.new.summary and any(own.title == "validation" for own in compared)
    if is_remeasured and (notice := Reviewer(update.new, _USUAL_ACCURACY).notice):
        yield f"with --min-accuracy {_USUAL_ACCURACY} and these --validation rows, {notice}"
    if update.old.summary is None:
        yield "the old head has no summary of its training rows, so its other answers are less well kept"

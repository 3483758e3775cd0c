"""The closing summary of `branchfit update`."""

import shlex
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from branchfit.console import log, printable
from branchfit.errors import listing
from branchfit.inference.updating import Compared, Update
from branchfit.reports.scores import metric_name

_LIKE_A_MISSPELLING = 0.85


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
    if update.added_classes:
        console.print(f"New classes: {printable(listing(update.added_classes))}")
    console.print(table, soft_wrap=False)
    if all(own.title.startswith("corrections") for own in compared):
        console.print("These rows say little of other texts. To compare the two on those, add --test FILE.")
    for warning in _warnings(update, compared):
        log.warning(warning)
    console.print(f"Next: branchfit predict {printable(shlex.quote(out.as_posix()))} YOUR_TEXTS.csv")


def _warnings(update: Update, compared: Sequence[Compared]) -> Iterator[str]:
    task = update.old.description.task
    name, form = task.headline[0], ".1%" if task.rates else ".4g"
    for title, _, old, new in compared:
        if new.get(name, 0) < old.get(name, 0):
            yield (
                f"the new model is worse than the old on {title}: {metric_name(name)} {new[name]:{form}}, against "
                f"{old[name]:{form}}. Check the corrections before you use it"
            )
    for old_label, new_label in update.moved_classes().items():
        yield f"texts typical of {old_label!r} now get {new_label!r}: if that is not meant, check the corrections"
    known = {label.casefold(): label for label in task.labels}
    for label in update.added_classes:
        if like := get_close_matches(label.casefold(), known, 1, _LIKE_A_MISSPELLING):
            yield f"{label!r} is a new class: if you meant {known[like[0]]!r}, spell it so, and update again"
    if update.old.summary is None:
        yield "the old head has no summary of its training rows, so its other answers are less well kept"

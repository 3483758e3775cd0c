"""An explanation in the terminal. The tables repeat the colours' gist, for a pipe or a screen reader."""

from collections.abc import Sequence

from rich import box
from rich.color import Color
from rich.console import Console
from rich.style import Style
from rich.table import Table
from rich.text import Text

from branchfit.console import printable
from branchfit.inference.page.colours import STEPS, WEIGHT, Rgb, hue, on_white
from branchfit.inference.page.overlay import Overlay, Quote, Shade, View, inert
from branchfit.runtime.explanation import Explanation

LISTED_WORDS = 8
LISTED_IN_A_ROW = 5


def print_explanation(explanation: Explanation, label: str | None, console: Console) -> None:
    overlay = Overlay(explanation)
    view, *rows = overlay.views(overlay.labels(label)[:1])
    measure = "contribution" if explanation.exact else "weight"
    console.print(Text.assemble("Prediction: ", (printable(overlay.decision), "bold")))
    if overlay.rule:
        console.print(Text(printable(overlay.rule)))
    if explanation.notice:
        console.print(Text(printable(explanation.notice), "bold yellow"))
    if view.sentences:
        console.print(_quotes("deciding sentences", measure, view.sentences))
    else:
        console.print()
    _print_text(overlay, view, console)
    if explanation.exact:
        raises = "raises", _style(hue(STEPS), STEPS)
        lowers = "lowers", _style(hue(-STEPS), STEPS)
        console.print(Text.assemble("What ", raises, " or ", lowers, f" {printable(view.subject)}:\n{view.sum}"))
    console.print(_quotes("strongest words", measure, view.words[:LISTED_WORDS]))
    if rows:
        console.print(_rows(rows))
    console.print(Text(overlay.note))


def _print_text(overlay: Overlay, view: View, console: Console) -> None:
    shades = iter(view.shades)
    for name, fragments in overlay.fields.items():
        if len(overlay.fields) > 1:
            console.print(Text(f"{printable(name)}:", "bold"))
        line = Text()
        for fragment in fragments:
            line.append(inert(fragment.text), _style_of(next(shades)) if fragment.word else _style(WEIGHT, 0))
        console.print(line, end="\n\n")


def _style_of(shade: Shade) -> Style:
    if shade.strength is None:
        return _style(WEIGHT, shade.opacity)
    return _style(hue(STEPS if shade.strength > 0 else -STEPS), abs(shade.strength))


def _style(colour: Rgb, opacity: int) -> Style:
    # Black on white whatever the theme: on a dark ground the palest words would stand out most.
    return Style(color=Color.from_rgb(0, 0, 0), bgcolor=Color.from_rgb(*on_white(colour, opacity)))


def _quotes(title: str, measure: str, quotes: Sequence[Quote]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column(title, overflow="fold")
    table.add_column(measure, justify="right", no_wrap=True)
    for quote in quotes:
        table.add_row(Text(quote.text), Text(quote.amount))
    return table


def _rows(rows: list[View]) -> Table:
    table = Table("attention", "heaviest words", box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(row.name, Text("  ".join(f"{word.text} {word.amount}" for word in row.words[:LISTED_IN_A_ROW])))
    return table

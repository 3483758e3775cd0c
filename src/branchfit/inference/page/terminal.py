"""An explanation in the terminal. The tables repeat the colours' gist, for a pipe or a screen reader."""

from rich import box
from rich.color import Color
from rich.console import Console
from rich.style import Style
from rich.table import Table
from rich.text import Text

from branchfit.console import printable
from branchfit.inference.explanation import Explanation
from branchfit.inference.page.colours import STEPS, hue, on_white
from branchfit.inference.page.overlay import MARKER, Fragment, Overlay, Shade, View, inert

_LISTED, _LISTED_IN_A_ROW = 8, 5


def print_explanation(explanation: Explanation, label: str | None, console: Console) -> None:
    overlay = Overlay(explanation)
    view, *rows = overlay.views(overlay.labels(label)[:1])
    console.print(Text.assemble("Prediction: ", (printable(overlay.decision), "bold")), end="\n\n")
    shades = iter(view.shades)
    for name, fragments in overlay.fields.items():
        if len(overlay.fields) > 1:
            console.print(Text(f"{printable(name)}:", "bold"))
        line = Text()
        for fragment in fragments:
            if fragment.tokens:
                shade = next(shades)
                line.append(inert(fragment.text).replace("\n", "↵\n") or MARKER, _style(shade.direction, shade.opacity))
            else:
                line.append(inert(fragment.text), _style(None, 0))
        console.print(line, end="\n\n")
    if explanation.exact:
        key = ("raises", _style(STEPS, STEPS)), " or ", ("lowers", _style(-STEPS, STEPS))
        console.print(Text.assemble("What ", *key, f" {printable(view.name)}: {view.sum}"))
    console.print(_strongest(overlay, view))
    if rows:
        console.print(_rows(overlay, rows))
    console.print(Text(explanation.note))


def _style(direction: int | None, opacity: int) -> Style:
    # Black on white whatever the theme: on a dark ground the palest tokens would stand out most.
    return Style(color=Color.from_rgb(0, 0, 0), bgcolor=Color.from_rgb(*on_white(hue(direction), opacity)))


def _ranked(overlay: Overlay, view: View) -> list[tuple[Fragment, Shade]]:
    pairs = zip(overlay.shaded, view.shades, strict=True)
    return sorted(
        pairs, key=lambda pair: -abs(pair[1].weight if pair[1].contribution is None else pair[1].contribution)
    )


def _strongest(overlay: Overlay, view: View) -> Table:
    table = Table("token", "at", box=box.SIMPLE_HEAD)
    for name in ("weight", "contribution")[: 1 + overlay.explanation.exact]:
        table.add_column(name, justify="right")
    for fragment, shade in _ranked(overlay, view)[:_LISTED]:
        token = fragment.tokens[-1]
        place = [printable(token.field)] * (len(overlay.fields) > 1)
        place.append(str(token.end - len(fragment.text)) if fragment.text and token.end else "marker")
        numbers = [f"{shade.weight:.1%}"] + ([] if shade.contribution is None else [f"{shade.contribution:+.3f}"])
        table.add_row(*map(Text, (_name(fragment), " ".join(place), *numbers)))
    return table


def _rows(overlay: Overlay, rows: list[View]) -> Table:
    table = Table("attention", "heaviest tokens", box=box.SIMPLE_HEAD)
    for row in rows:
        heaviest = _ranked(overlay, row)[:_LISTED_IN_A_ROW]
        table.add_row(
            row.name, Text("  ".join(f"{_name(fragment)} {shade.weight:.0%}" for fragment, shade in heaviest))
        )
    return table


def _name(fragment: Fragment) -> str:
    return printable(fragment.text).replace(" ", "␣") or MARKER

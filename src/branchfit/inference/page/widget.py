"""An explanation as HTML: one widget for files, notebooks, reports and the service's page."""

import json
from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from branchfit.inference.page.html import render
from branchfit.inference.page.overlay import Overlay, Shade, View, inert, signed
from branchfit.runtime.explanation import Explanation

STYLE = render("explanation.css")
SCRIPT = render("explanation.js")
LISTED_WORDS = 6


def fragment(explanation: Explanation, labels: Sequence[str] | None = None, first: str | None = None) -> Markup:
    """Needs `STYLE`, and `SCRIPT` to change its view.

    It offers `labels` alone, and opens on the first of them. Without any it lists every label, offers those that were
    explained, and opens on `first` or the predicted one.
    """
    overlay = Overlay(explanation)
    offered = labels or overlay.labels(first)
    views = overlay.views(offered)
    drawn = [_drawn_view(view, overlay.decimals) for view in views]
    probabilities = explanation.prediction.get("probabilities", {})
    listed = sorted(probabilities.keys() & (labels or probabilities), key=lambda label: (-probabilities[label], label))
    shades = iter(drawn[0]["shades"])
    fields = {
        name: [(part.text, next(shades) if part.word else None) for part in fragments]
        for name, fragments in overlay.fields.items()
    }
    return render(
        "explanation.html",
        explanation=explanation,
        overlay=overlay,
        fields=fields,
        views=views,
        first=drawn[0],
        probabilities=[(label, probabilities[label]) for label in listed],
        unexplained=[label for label in listed if label not in offered],
        data=json.dumps(drawn, separators=(",", ":")),
        predicted=json.dumps(overlay.labels()[0]),
    )


def standalone(explanation: Explanation, label: str | None = None) -> Markup:
    """With its style and script, to embed in a page that has neither."""
    return Markup("<style>{}</style>\n{}\n<script>{}</script>").format(
        STYLE, fragment(explanation, first=label), SCRIPT
    )


def page(explanation: Explanation, label: str | None = None) -> str:
    return str(render("page.html", title="BranchFiT explanation", widget=standalone(explanation, label)))


def _drawn_view(view: View, decimals: int) -> dict[str, Any]:
    return {
        "subject": inert(view.subject),
        "sum": view.sum,
        "words": view.words[:LISTED_WORDS],
        "sentences": view.sentences,
        "shades": [_drawn(shade, decimals) for shade in view.shades],
    }


def _drawn(shade: Shade, decimals: int) -> tuple[str, str]:
    """A word's classes, and its numbers."""
    if shade.contribution is None:
        return f"w{shade.opacity}", f"weight {shade.weight:.1%}"
    numbers = f"contribution {signed(shade.contribution, decimals + 1)}, weight {shade.weight:.1%}"
    return f"w{shade.opacity} d{shade.direction} s{shade.strength}", numbers

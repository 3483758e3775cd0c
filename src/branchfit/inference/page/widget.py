"""An explanation as HTML: one widget for files, notebooks, reports and the service's page."""

import json
from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from branchfit.inference.explanation import Explanation
from branchfit.inference.page import colours
from branchfit.inference.page.html import render
from branchfit.inference.page.overlay import Overlay, Shade, View, inert

STYLE = render("explanation.css", colours=colours)
SCRIPT = render("explanation.js")
_STRONGEST = 6


def fragment(explanation: Explanation, labels: Sequence[str] | None = None) -> Markup:
    """Needs `STYLE`, and `SCRIPT` to change its view. It offers `labels`, or all, and opens on the first."""
    overlay = Overlay(explanation)
    labels = labels or overlay.labels()
    views = overlay.views(labels)
    drawn = [_drawn_view(overlay, view) for view in views]
    probabilities = explanation.prediction.get("probabilities", {})
    listed = probabilities.keys() & labels
    shades = iter(drawn[0]["tokens"])
    fields = {
        name: [(part.text, next(shades) if part.tokens else None) for part in fragments]
        for name, fragments in overlay.fields.items()
    }
    return render(
        "explanation.html",
        explanation=explanation,
        decision=overlay.decision,
        fields=fields,
        views=views,
        first=drawn[0],
        probabilities=[(label, probabilities[label]) for label in overlay.labels() if label in listed],
        data=json.dumps(drawn, separators=(",", ":")),
        steps=colours.STEPS,
    )


def standalone(explanation: Explanation, label: str | None = None) -> Markup:
    """With its style and script, to embed in a page that has neither."""
    widget = fragment(explanation, Overlay(explanation).labels(label))
    return Markup("<style>{}</style>\n{}\n<script>{}</script>").format(STYLE, widget, SCRIPT)


def page(explanation: Explanation, label: str | None = None) -> str:
    return str(render("page.html", title="BranchFiT explanation", widget=standalone(explanation, label)))


def _drawn_view(overlay: Overlay, view: View) -> dict[str, Any]:
    form = "+.3f" if overlay.explanation.exact else ".1%"
    strongest = [
        (inert(word).replace("\n", "↵").replace(" ", "␣"), format(amount, form))
        for word, amount in overlay.strongest(view, _STRONGEST)
    ]
    tokens = [_drawn(shade) for shade in view.shades]
    return {"subject": inert(view.subject), "sum": view.sum, "strongest": strongest, "tokens": tokens}


def _drawn(shade: Shade) -> tuple[str, str]:
    """A token's classes, and its numbers."""
    if shade.contribution is None:
        return f"w{shade.opacity}", f"weight {shade.weight:.2%}"
    return f"w{shade.opacity} d{shade.direction}", f"weight {shade.weight:.2%}, contribution {shade.contribution:+.4f}"

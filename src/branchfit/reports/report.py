"""`report.html`: a finished run on one page, which needs no other file."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from branchfit.files import write_text
from branchfit.hardware import Compute
from branchfit.inference.explanation import MAX_CONTRIBUTIONS
from branchfit.inference.model import Model
from branchfit.reports import colours
from branchfit.reports.curves import curves, metric_name
from branchfit.reports.diagnosis import MOST_CLASSES, Confusion, Diagnosis, Mistake, diagnose
from branchfit.reports.explanation import SCRIPT, STYLE, fragment
from branchfit.reports.html import render
from branchfit.settings.run import Settings
from branchfit.store.head import head_path
from branchfit.tasks.base import Metrics
from branchfit.training.checkpoints import History
from branchfit.training.run_folder import RunFolder
from branchfit.training.stage import Outcome, Scored

_CONTENDERS = {"": "this model", "tfidf/": "TF-IDF", "majority/": "majority"}
# These bound the time and the size, however many heads and classes a run has.
_HEADS_IN_DETAIL, _MISTAKES, _LONGEST_TOKENS = 4, 8, 3000


class _Example(NamedTuple):
    mistake: Mistake
    text: str
    explanation: Markup | None


class _Detail(NamedTuple):
    scored: Scored
    diagnosis: Diagnosis
    examples: list[_Example]


def write_report(
    folder: RunFolder, settings: Settings, history: History, outcome: Outcome, encoder: Path, compute: Compute
) -> None:
    """`encoder` is where the saved heads' encoder is."""
    # Each head's last split: test, or else validation.
    final = {scored.head: scored for scored in sorted(outcome.scored, key=lambda scored: scored.split == "test")}
    weakest = sorted(final.values(), key=lambda scored: -scored.task.loss(scored.logits, scored.targets).item())
    chosen = weakest[:_HEADS_IN_DETAIL]
    details = []
    if chosen:
        model = Model(encoder, compute)
        for scored in chosen:
            diagnosis = diagnose(scored)
            mistakes = diagnosis.mistakes[: _MISTAKES // len(chosen)]
            details.append(_Detail(scored, diagnosis, _examples(model, folder, scored, mistakes)))
    headline = ("perplexity",) if settings.trains_language_model else settings.task.headline
    page = render(
        "report.html",
        title=f"BranchFiT {settings.stage}: {folder.path.resolve().name}",
        outcome=outcome,
        heads=len(final),
        headline=[metric_name(name) for name in headline],
        contenders=list(_CONTENDERS.values()),
        scores=[(scored, _scores(outcome.metrics, scored, len(final) > 1)) for scored in outcome.scored],
        curves=curves(history, headline[0]),
        details=details,
        config=(folder.path / "config.yaml").read_text(encoding="utf-8"),
        commonest_confusions=_commonest_confusions,
        most_classes=MOST_CLASSES,
        colours=colours,
        style=STYLE,
        script=SCRIPT,
    )
    write_text(folder.report, page)


def _scores(metrics: Metrics, scored: Scored, named: bool) -> list[float | None]:
    """For each headline metric, each contender's score."""
    place = f"{scored.split}/{scored.head}" if named else scored.split
    return [metrics.get(f"{prefix}{place}/{name}") for name in scored.task.headline for prefix in _CONTENDERS]


def _examples(model: Model, folder: RunFolder, scored: Scored, mistakes: list[Mistake]) -> list[_Example]:
    documents = {mistake.row: scored.rows.documents[mistake.row] for mistake in mistakes}
    longest = min(_LONGEST_TOKENS, MAX_CONTRIBUTIONS // len(scored.task.labels))
    short = {row: text for row, text in documents.items() if len(model.tokenizer.encode([text])[0]) <= longest}
    head = model.load_head(head_path(folder.model, scored.head))
    explained = dict(zip(short, model.explain(list(short.values()), {"": head})[""], strict=True))
    return [
        _Example(
            mistake,
            " | ".join(documents[mistake.row]),
            fragment(explained[mistake.row], mistake.labels) if mistake.row in explained else None,
        )
        for mistake in mistakes
    ]


def _commonest_confusions(confusion: Confusion) -> list[tuple[str, str, int]]:
    """The true label, the predicted one, and the rows."""
    labels = confusion.labels
    wrong = confusion.counts[: len(labels), : len(labels)] * ~np.eye(len(labels), dtype=bool)
    places = (divmod(place, len(labels)) for place in np.argsort(-wrong, None, kind="stable")[:10].tolist())
    return [(labels[true], labels[chosen], int(wrong[true, chosen])) for true, chosen in places if wrong[true, chosen]]

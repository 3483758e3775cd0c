"""`report.html`: a finished run on one page, which needs no other file."""

import heapq
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from branchfit.files import write_text
from branchfit.inference.model import Model
from branchfit.inference.page.html import render
from branchfit.inference.page.widget import SCRIPT, STYLE, fragment
from branchfit.inference.review import lowest_safe
from branchfit.reports.advice import advice
from branchfit.reports.class_words import ClassWords, class_words
from branchfit.reports.curves import curves
from branchfit.reports.diagnosis import MOST_CLASSES, Confusion, Diagnosis, Mistake, diagnose
from branchfit.reports.scores import MEANINGS, Score, better, metric_name, repeats_notes, score_rows
from branchfit.run.folder import RunFolder
from branchfit.run.outcome import History, Outcome, Scored
from branchfit.run.predictions import Predicted, predicted_rows
from branchfit.runtime.limits import MAX_CONTRIBUTIONS
from branchfit.settings.run import Settings
from branchfit.store.head import SavedHead, head_files
from branchfit.tasks.base import Task
from branchfit.tasks.multi_label import MultiLabel

# These bound the time and the size, however many heads and classes a run has.
_HEADS_IN_DETAIL = 4
_MISTAKES = 8
_MISTAKES_TOKENS = 3000
"""For a head's mistakes together. One within its even share is always explained."""
_TRAINING_TOKENS = 4000
"""The most that are explained to find the classes' words, over all heads."""
_DOUBTFUL, _LEAST_DOUBT = 20, 0.6
_ACCURACIES = (0.8, 0.9, 0.95, 0.99)


class _Example(NamedTuple):
    mistake: Mistake
    text: str
    explanation: Markup | None


class _Group(NamedTuple):
    """The scores of one head, or the mean of all, on one split."""

    head: str | None
    split: str
    rows: float
    decision: str
    systems: dict[str, list[Score]]


class _Detail(NamedTuple):
    scored: Scored
    diagnosis: Diagnosis
    examples: list[_Example]
    kept: dict[float, float]


def write_report(
    folder: RunFolder, settings: Settings, history: History, outcome: Outcome, open_model: Callable[[], Model]
) -> None:
    """`open_model` gives the saved heads' encoder."""
    if settings.data.validates_on_model_labels:
        outcome = replace(outcome, scored=[scored for scored in outcome.scored if scored.split != "validation"])
    # Each head's last split: test, or else validation.
    final = {scored.head: scored for scored in sorted(outcome.scored, key=lambda scored: scored.split == "test")}
    weakest = sorted(
        final.values(), key=lambda scored: -scored.task.unweighted().loss(scored.logits, scored.targets).item()
    )
    chosen = weakest[:_HEADS_IN_DETAIL]
    described = [scored.head for scored in chosen] or list(outcome.training)[:_HEADS_IN_DETAIL]
    details = []
    words: dict[str, list[ClassWords]] = {}
    if described:
        model, files = open_model(), head_files(folder.model)
        heads = {name: model.load_head(files[name]) for name in described}
        budget = _TRAINING_TOKENS // len(described)
        for name in described:
            if name in outcome.training:
                words[name] = class_words(model, heads[name], outcome.training[name], budget)
        for scored in chosen:
            diagnosis = diagnose(scored)
            mistakes = diagnosis.mistakes[: _MISTAKES // len(chosen)]
            head = heads[scored.head]
            details.append(_Detail(scored, diagnosis, list(_examples(model, head, scored, mistakes)), _kept(head)))
    headline = ("perplexity",) if settings.trains_language_model else settings.task.headline
    page = render(
        "report.html",
        title=f"BranchFiT {settings.stage}: {folder.path.resolve().name}",
        outcome=outcome,
        labelled_by=settings.data.labelled_by,
        heads=len(final),
        headline={metric_name(name): better(name) for name in headline},
        meanings=_meanings(settings),
        words={name: classes for name, classes in words.items() if classes},
        advice=[] if settings.trains_language_model else list(advice(settings, outcome.metrics)),
        repeats=list(repeats_notes(outcome.metrics)),
        scores=_groups(settings, outcome),
        curves=curves(history, headline[0], outcome.metrics),
        details=details,
        doubtful=_doubtful(outcome),
        has_linear_terms=not settings.trains_language_model and settings.head.has_linear_terms,
        config=(folder.path / "config.yaml").read_text(encoding="utf-8"),
        commonest_confusions=_commonest_confusions,
        most_classes=MOST_CLASSES,
        style=STYLE,
        script=SCRIPT,
    )
    write_text(folder.report, page)


def _meanings(settings: Settings) -> dict[str, str]:
    """By the name that the table of scores gives each metric and baseline."""
    if settings.trains_language_model:
        return {}
    titles = {metric: metric_name(metric) for metric in settings.task.headline} | settings.baseline_titles
    return {title: MEANINGS[key] for key, title in titles.items()}


def _kept(head: SavedHead) -> dict[float, float]:
    """By `--min-accuracy`, the share of the held-out rows that would need no review."""
    if not head.summary or not (evidence := head.summary.evidence).cut_offs:
        return {}
    found = {accuracy: lowest_safe(evidence.cut_offs, accuracy) for accuracy in _ACCURACIES}
    return {accuracy: own.kept / evidence.rows if own else 0 for accuracy, own in found.items()}


def _doubtful(outcome: Outcome) -> list[tuple[str, str, Predicted]]:
    """The validation rows whose labels are least believed, each with its head and its text."""
    rows = (
        (scored.head, " | ".join(scored.rows.documents[own.position]), own)
        for scored in outcome.scored
        if scored.split == "validation"
        for own in predicted_rows(scored)
        if own.predicted != own.label and own.doubt > _LEAST_DOUBT
    )
    return heapq.nlargest(_DOUBTFUL, rows, key=lambda row: row[2].doubt)


def _groups(settings: Settings, outcome: Outcome) -> list[_Group]:
    metrics, named = outcome.metrics, "heads/trained" in outcome.metrics

    def group(head: str | None, split: str, task: Task | None = None) -> _Group:
        place = f"{split}/{head}" if named and head is not None else split
        systems = score_rows(metrics, place, settings.task.headline, settings.baseline_titles)
        return _Group(head, split, metrics[f"{place}/rows"], _decision(task) if task else "", systems)

    means = [group(None, split) for split in dict.fromkeys(scored.split for scored in outcome.scored) if named]
    return means + [group(scored.head, scored.split, scored.task) for scored in outcome.scored]


def _decision(task: Task) -> str:
    """Its threshold in words, if it has one."""
    fields = task.model_dump()
    if isinstance(task, MultiLabel) and (task.thresholds or fields.get("alone")):
        return " ".join(_multi_label_rules(task))
    if not isinstance(threshold := fields.get("threshold"), float):
        return ""
    chosen = f"“{fields['positive_label']}”" if "positive_label" in fields else "a label"
    return f"Threshold: {chosen} is chosen when its probability is at least {threshold:.3g}."


def _multi_label_rules(task: MultiLabel) -> Iterator[str]:
    thresholds = task.threshold_logits.sigmoid()
    yield f"Each label has a threshold, from {thresholds.min():.2g} to {thresholds.max():.2g}."
    if task.alone and task.alone != "auto":
        yield f"Never given with another label: {', '.join(f'“{label}”' for label in task.alone)}."


def _examples(model: Model, head: SavedHead, scored: Scored, mistakes: list[Mistake]) -> Iterator[_Example]:
    longest = MAX_CONTRIBUTIONS // len(scored.task.labels)
    tokens_left = _MISTAKES_TOKENS
    for mistake in mistakes:
        document, explanation = scored.rows.documents[mistake.row], None
        tokens = head.tokens_read(model.tokenizer.encode([document])[0])
        if tokens <= min(longest, max(tokens_left, _MISTAKES_TOKENS // _MISTAKES)):
            tokens_left -= tokens
            # Under cross-validation the saved head has learned this row, and the mistake is another's.
            erring = replace(head, readout=scored.fold_readouts.get(mistake.row, head.readout))
            [explained] = model.explain([document], {"": erring}, [mistake.labels], likeliest=0)[""]
            # Of a long text that it learned, the head may now choose another excerpt than the one that was scored.
            [scored_as] = scored.task.predictions(scored.logits[mistake.row][None])
            if not explained.unread_tokens or _labels_of(scored_as) == _labels_of(explained.prediction):
                explanation = fragment(explained, mistake.labels)
        yield _Example(mistake, " | ".join(document), explanation)


def _labels_of(prediction: Mapping[str, object]) -> object:
    return prediction.get("label", prediction.get("labels"))


def _commonest_confusions(confusion: Confusion) -> list[tuple[str, str, int]]:
    """The true label, the predicted one, and the rows."""
    labels = confusion.labels
    wrong = confusion.counts[: len(labels), : len(labels)] * ~np.eye(len(labels), dtype=bool)
    places = (divmod(place, len(labels)) for place in np.argsort(-wrong, None, kind="stable")[:10].tolist())
    return [(labels[true], labels[chosen], int(wrong[true, chosen])) for true, chosen in places if wrong[true, chosen]]

import csv
import re
from base64 import b64decode
from html import unescape
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from support.runs import SHORT_LM, TEST, TINY_ENCODER, metrics, sample_rows, train, write_csv
from support.tickets import WORDS, tickets

import branchfit
from branchfit.data.labelled import Labelled
from branchfit.reports import report as writer
from branchfit.reports.diagnosis import diagnose
from branchfit.run.outcome import Scored
from branchfit.tasks.multi_label import MultiLabel
from branchfit.tasks.single_label import SingleLabel

REPORT = "save.report=true"


def report(run):
    """The page, and the names of its plots. Each must be a whole SVG."""
    html = (run / "report.html").read_text(encoding="utf-8")
    plots = re.findall(r'<img src="data:image/svg\+xml;base64,([^"]+)"[^>]* alt="([^":]+)', html)
    assert all(ElementTree.fromstring(b64decode(svg)).tag.endswith("svg") for svg, _ in plots)
    assert html.count("<img") == len(plots) and html.count("<script") == 1
    assert not re.search(r'(src|href)="(?!data:)|url\(|@import', html)
    return html, [name for _, name in plots]


def words(html):
    return unescape(re.sub(r"<[^>]*>", "", html))


def scores(html, head, split="validation"):
    """One head's part of the table, by system. A bold score is between stars."""
    groups = re.findall(r'<th scope="rowgroup"[^>]*>(.*?)</th>(.*?)</tbody>', html, re.DOTALL)
    [rows] = [rows for title, rows in groups if re.fullmatch(rf"{re.escape(head)}, on \d+ {split} rows", words(title))]
    return {
        system: re.findall(r"<td>([^<\s]+)", re.sub("</?b>", "*", cells))
        for system, cells in re.findall(r'<th scope="row">(.*?)</th>(.*?)</tr>', rows, re.DOTALL)
    }


def scored_at_random(classes, rows, unseen=0):
    generator = torch.Generator().manual_seed(0)
    cells = [f"c{row % classes:02}" for row in range(rows)]
    task = SingleLabel().fitted(cells)
    cells += ["unseen"] * unseen
    targets = task.targets(cells)
    logits = torch.randn(len(cells), classes, generator=generator) + 2 * (targets[:, None] == torch.arange(classes))
    return Scored("label", "test", task, Labelled([("text",)] * len(cells), cells), targets, logits)


def test_a_classifier_shows_its_scores_and_its_most_confident_mistakes(tmp_path, tiny_lm):
    run = train(tmp_path, f"pretrained={tiny_lm}", REPORT)
    html, plots = report(run)
    assert plots == ["Loss", "Validation", "Learning rates", "Precision and recall", "Calibration", "Asking a person"]
    accuracies = [row[0].strip("*") for row in scores(html, "label", "test").values()]
    assert accuracies == [f"{metrics(run)[f'{prefix}test/accuracy']:.3f}" for prefix in ("", "tfidf/", "majority/")]

    model, (texts, labels) = branchfit.load(run, precision="fp32"), zip(*sample_rows(TEST), strict=True)
    decided = np.array(model.predict(texts))
    wrong = model.predict_proba(texts)[decided[:, None] == model.labels] * (decided != labels)
    shown = [words(text) for text in re.findall(r'<div class="text"[^>]*>(.*?)</div>', html, re.DOTALL)]
    assert shown == [texts[row] for row in np.argsort(-wrong)[:8]]
    assert html.count("data-views") == 8

    read = " ".join(words(html[html.index("<h2>Scores") :]).split())
    assert read.startswith(f"Scores On {len(texts)} test rows, this model's accuracy is {accuracies[0]}, with a 95%")
    explained = re.findall("<dt>(.*?)</dt><dd>.", html)
    assert explained == ["accuracy", "macro F1", "average precision", "TF-IDF", "majority class"]


@pytest.mark.filterwarnings("error:Glyph")
def test_many_classes_in_any_script_stay_text_in_a_run_that_saves_no_encoder(tmp_path, tiny_lm):
    labels = ["$a^$ <img src=x>", "</table><script>", "日本語", "العربية", *(f"class {index}" for index in range(56))]
    rows = [(text[:6], labels[index % 60]) for index, (text, _) in enumerate(sample_rows()[:120])]
    data = write_csv(tmp_path / "train.csv", rows)
    test = write_csv(tmp_path / "test.csv", [*rows[:4], *rows[:60], ("long " * 4000, "never seen")])
    arguments = f"pretrained={tiny_lm}", f"data.train={data}", f"data.test={test}", "save.encoder=false", REPORT
    html, _ = report(train(tmp_path / "run", *arguments, "data.holdout=0"))
    for expected in (*labels[:4], "50 commonest of 60 classes", "Commonest confusions", "never saw"):
        assert expected in words(html)
    assert "data-views" in html and len(html) < 600_000


def test_long_mistakes_share_one_budget_of_tokens(tmp_path, tiny_lm):
    long = [(f"{number} " + "the " * 1000, label) for number in range(4) for label in ("neg", "pos")]
    test = write_csv(tmp_path / "test.csv", [*long, ("fine", "neg"), ("fine", "pos")])
    data = write_csv(tmp_path / "train.csv", [(text[:30], label) for text, label in sample_rows()[:40]])
    html, _ = report(
        train(tmp_path / "run", f"pretrained={tiny_lm}", f"data.train={data}", f"data.test={test}", REPORT)
    )
    assert html.count("data-views") == 3 and html.count("Too long to explain") == 2


def test_many_heads_are_all_listed_and_the_weakest_are_detailed(tmp_path, tiny_lm):
    names = ["<i>&/", "A", "a", "d", "e", "f"]
    rows = [(text[:30], label, names[index % 6]) for index, (text, label) in enumerate(sample_rows()[:240])]
    data = write_csv(tmp_path / "train.csv", rows, ("text", "label", "user"))
    arguments = f"pretrained={tiny_lm}", f"data.train={data}", "data.group=user", "data.holdout=0.25", REPORT
    run = train(tmp_path / "run", *arguments, "data.folds=null")
    html, _ = report(run)
    for name in names:
        assert scores(html, name)["this model"][0].strip("*") == f"{metrics(run)[f'validation/{name}/accuracy']:.3f}"
    weakest = sorted(names, key=lambda name: -metrics(run)[f"validation/{name}/loss"])[:4]
    assert list(map(unescape, re.findall("<h2><bdi>(.*?)</bdi>", html))) == weakest


@pytest.mark.parametrize(
    ("task", "cells", "drawn"),
    [("multi_label", ["a", "a,b", "", "c"], "Asking a person"), ("regression", [100, 130, 150, 180], "Predictions")],
)
def test_cross_validated_mistakes_are_explained_by_the_heads_that_made_them(
    tmp_path, monkeypatch, tiny_lm, task, cells, drawn
):
    diagnoses = []
    monkeypatch.setattr(writer, "diagnose", lambda scored: diagnoses.append(diagnose(scored)) or diagnoses[-1])
    data = write_csv(tmp_path / "train.csv", [(text[:60], cells[len(text) % 4]) for text, _ in sample_rows()[:40]])
    arguments = f"pretrained={tiny_lm}", f"data.train={data}", f"task={task}", "data.folds=2", REPORT
    html, plots = report(train(tmp_path / "run", *arguments))
    assert plots[-1] == drawn and "2-fold" in html
    shown = [re.sub(r" \(.*?\)", "", text) for text in re.findall("Prediction: <b><bdi>(.*?)</bdi>", html)]
    decided = [mistake.decided for mistake in diagnoses[0].mistakes[:8]]
    if task == "regression":
        # The page rounds a value to the digits of its contributions.
        decimals = min(len(value.partition(".")[2]) for value in shown)
        assert decimals >= 2
        decided = pytest.approx(list(map(float, decided)), abs=10**-decimals / 2 + 1e-3)
        shown = list(map(float, shown))
    assert len(shown) == 8 and shown == decided


def test_a_multi_label_curve_ends_at_the_score_in_the_table_whose_threshold_is_given(tmp_path, tiny_lm):
    """Each label is rarer than one half, so a curve that left out the threshold would lie at 0."""
    rows = [(text[:40], "abcde"[index % 5]) for index, (text, _) in enumerate(sample_rows()[:100])]
    arguments = f"data.train={write_csv(tmp_path / 'train.csv', rows)}", "task=multi_label", "data.holdout=0.3"
    run = train(tmp_path / "run", f"pretrained={tiny_lm}", *arguments, "data.folds=null", "baselines=[]", REPORT)
    html, score = report(run)[0], metrics(run)["validation/micro_f1"]
    with (run / "history.csv").open() as file:
        curve = [float(value) for _, name, value in csv.reader(file) if name == "validation/micro_f1"]
    assert score > 0.2 and curve[-1] == pytest.approx(score, abs=0.02)
    assert f"the saved model ({score:.3f})" in html
    assert scores(html, "label")["this model"][0].strip("*") == f"{score:.3f}"

    model, texts = branchfit.load(run, precision="fp32"), [text for text, _ in rows]
    thresholds = [model.explain(texts[0]).thresholds[label] for label in model.labels]
    assert f"Each label has a threshold, from {min(thresholds):.2g} to {max(thresholds):.2g}." in html
    chosen = np.array([[label in own for label in model.labels] for own in model.predict(texts)])
    assert (chosen == (model.predict_proba(texts) >= thresholds)).all()


@pytest.mark.parametrize(
    ("task", "ways"), [("single_label", ["higher"] * 3), ("regression", ["higher", "lower", "lower"])]
)
def test_a_model_that_loses_to_tfidf_is_told_so_and_the_winner_is_bold(tmp_path, tiny_lm, task, ways):
    data, test = (
        write_csv(tmp_path / f"{seed}.csv", [(text, list(WORDS).index(label)) for text, label in tickets(90, seed)])
        for seed in (0, 1)
    )
    arguments = f"pretrained={tiny_lm}", f"data.train={data}", f"data.test={test}", f"task={task}", "data.holdout=0"
    html, _ = report(train(tmp_path / "run", *arguments, "trainer.max_steps=1", REPORT))
    assert "the model loses to TF-IDF by" in html
    assert re.findall(r"(\w+) is better", html) == ways
    bold = {system: ["*" in cell for cell in row] for system, row in scores(html, "label", "test").items()}
    assert (bold["this model"], bold["TF-IDF"]) == ([False] * 3, [True] * 3)
    assert ("logit" in html) == (task != "regression")


def test_a_language_model_shows_its_perplexity(tmp_path):
    run = train(tmp_path, "stage=pretrain", *TINY_ENCODER, *SHORT_LM, REPORT)
    html, plots = report(run)
    assert plots == ["Loss", "Validation", "Learning rates"]
    assert f"{metrics(run)['validation/perplexity']:,.1f} after" in words(html)


def test_a_run_with_nothing_held_out_says_so(tmp_path, tiny_lm):
    data = write_csv(tmp_path / "train.csv", sample_rows()[:20])
    arguments = f"pretrained={tiny_lm}", f"data.train={data}", "data.holdout=0", "trainer.max_steps=1", REPORT
    html, plots = report(train(tmp_path / "run", *arguments))
    assert "no scores" in html and plots == ["Loss", "Learning rates"]


def test_the_report_can_be_left_out(tiny_classifier, tiny_lm, tmp_path, branchfit_cli):
    assert not (tiny_classifier / "report.html").exists()
    data, run = write_csv(tmp_path / "train.csv", sample_rows()[:20]), tmp_path / "run"
    settings = "trainer.max_steps=1", "baselines=[]", "save.report=false"
    assert branchfit_cli("fit", data, "--pretrained", tiny_lm, "--out", run, *settings)[0] == 0
    assert (run / "metrics.json").exists() and not (run / "report.html").exists()


def test_the_diagnosis_agrees_with_scikit_learn():
    scored = scored_at_random(6, 300)
    diagnosis, decided, probabilities = diagnose(scored), scored.logits.argmax(1), scored.logits.softmax(1)
    np.testing.assert_array_equal(diagnosis.confusion.counts, reference.confusion_matrix(scored.targets, decided))
    np.testing.assert_allclose(
        [(score.precision, score.recall, score.f1, score.rows) for score in diagnosis.classes],
        np.transpose(reference.precision_recall_fscore_support(scored.targets, decided)),
        rtol=1e-6,
    )
    assert [score.average_precision for score in diagnosis.classes] == pytest.approx(
        [reference.average_precision_score(scored.targets == index, probabilities[:, index]) for index in range(6)],
        abs=1e-6,
    )


def test_wrongly_given_labels_take_turns_with_missed_ones_under_a_low_threshold():
    cells = [["a"]] * 10 + [["b"], ["c"]]
    task = MultiLabel(threshold=0.2).fitted(cells)
    probabilities = torch.tensor([[0.01, 0.1, 0.1]] * 10 + [[0.3, 0.9, 0.4], [0.25, 0.1, 0.9]])
    rows = Labelled([("text",)] * len(cells), cells)
    mistakes = diagnose(Scored("label", "test", task, rows, task.targets(cells), probabilities.logit())).mistakes
    assert [(mistake.wrongly_given, mistake.missed) for mistake in mistakes[:4]] == [
        (("c", "a"), ()),
        ((), ("a",)),
        (("a",), ()),
        ((), ("a",)),
    ]
    assert (mistakes[0].decided, mistakes[0].labels, len(mistakes)) == ("b, c, a", ["c", "a"], 12)


def test_calibration_is_binned_as_in_scikit_learn_with_wilson_intervals():
    from scipy.stats import binomtest
    from sklearn.calibration import calibration_curve

    scored = scored_at_random(6, 300)
    confidence, decided = scored.logits.double().softmax(1).max(1)
    right = decided == scored.targets
    [line] = diagnose(scored).plots[1].lines
    np.testing.assert_allclose([line.y, line.x], calibration_curve(right, confidence, n_bins=10))
    top = right[confidence >= 0.9]
    interval = binomtest(int(top.sum()), len(top)).proportion_ci(method="wilson")
    np.testing.assert_allclose(line.y[-1] + line.errors[:, -1] * [-1, 1], interval, atol=1e-4)


@pytest.mark.parametrize(("classes", "size"), [(3, 4), (60, 51)])
def test_unseen_and_rare_classes_share_one_row_of_the_matrix(classes, size):
    counts = diagnose(scored_at_random(classes, 120, unseen=5)).confusion.counts
    assert (counts.shape, counts.sum()) == ((size, size), 125)
    assert counts[-1].sum() == 5 + 2 * (classes - size + 1)

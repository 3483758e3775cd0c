"""What `fit` learns from rows that have no label."""

import json
import random

import numpy as np
import pytest
import torch
from support.encoder_zoo import pretrained
from support.runs import metrics, train, warnings_of, write_csv
from support.tickets import WORDS, tickets

import branchfit
from branchfit.core import learner, unlabelled
from branchfit.data.inputs import DataSettings, Inputs
from branchfit.errors import BranchFitError
from branchfit.fitting.class_shares import share_beyond_chance, share_shift
from branchfit.inference.drift import compared
from branchfit.tasks.multi_label import MultiLabel
from branchfit.tasks.single_label import SingleLabel

SMALL = {"trainer.max_steps": 3, "head.att": [4], "head.agg": [4], "baselines": []}
LABELLED = tickets(36)
MOSTLY_BILLING = [text for text, label in tickets(600, seed=3) if label == "billing"] + [t for t, _ in tickets(21, 4)]


@pytest.fixture
def encoder(tmp_path_factory):
    return pretrained(tmp_path_factory, "headless")


def fitted(encoder, others=(), **settings):
    texts, labels = zip(*LABELLED, strict=True)
    blanks = [None] * len(others)
    return branchfit.fit([*texts, *others], [*labels, *blanks], pretrained=encoder, settings=SMALL | settings)


def even_logits(share, separation, rows=4000):
    """Of a calibrated model that learned from even classes, on texts of which `share` are of the second."""
    generator = torch.Generator().manual_seed(0)
    is_second = torch.rand(rows, generator=generator) < share
    return separation * (torch.randn(rows, generator=generator) + separation * (is_second.float() - 0.5))


def test_the_shares_move_most_of_the_way_to_the_true_ones():
    odds = even_logits(0.1, separation=3)
    logits = torch.stack([torch.zeros_like(odds), odds], 1)
    shift = share_shift(SingleLabel(labels=("a", "b")), logits, torch.arange(16) % 2, len(odds))
    assert 0.1 < shift.softmax(0)[1] < 0.2


def test_each_of_several_labels_gets_its_own_share():
    logits = torch.stack([even_logits(0.1, 3), even_logits(0.5, 3)], 1)
    targets = torch.tensor([[True, False], [False, True]]).repeat(8, 1)
    rare, even = share_shift(MultiLabel(labels=("a", "b")), logits, targets, len(logits)).sigmoid()
    assert 0.1 < rare < 0.2 and even == pytest.approx(0.5, abs=0.02)


def test_a_random_sample_differs_from_the_rest_only_by_chance():
    probabilities = torch.rand(1200, 30, generator=torch.Generator().manual_seed(0))
    assert share_beyond_chance(probabilities[:1000], probabilities[1000:]) == 0
    assert share_beyond_chance(probabilities[:1000] / 2, probabilities[1000:]) > 0.9


@pytest.mark.parametrize(("separation", "labelled"), [(0.05, 16), (3, 400_000)], ids=["no skill", "few blanks"])
def test_little_evidence_moves_them_little(separation, labelled):
    odds = even_logits(0.1, separation)
    logits = torch.stack([torch.zeros_like(odds), odds], 1)
    shift = share_shift(SingleLabel(labels=("a", "b")), logits, torch.arange(labelled) % 2, len(odds))
    assert shift.softmax(0)[1] == pytest.approx(0.5, abs=0.02)


def test_a_text_that_says_nothing_goes_to_the_class_that_is_common_among_them(encoder):
    draw = random.Random(0)
    vague = [" ".join(draw.choices(["the", "film", "was", "very", "this", "story"], k=6)) for _ in range(30)]
    alone, partly = fitted(encoder), fitted(encoder, MOSTLY_BILLING)
    assert partly.scores["unlabelled/rows"] == len(MOSTLY_BILLING)
    assert partly.predict_proba(vague)[:, 0].mean() > alone.predict_proba(vague)[:, 0].mean() + 0.15
    assert partly.scores["validation/loss"] == pytest.approx(alone.scores["validation/loss"], abs=1e-4)
    explanation = partly.explain(vague[0], "billing")
    total = explanation.bias["billing"] + sum(token.contributions["billing"] for token in explanation.tokens)
    assert total == pytest.approx(explanation.logits["billing"], abs=1e-3)


@pytest.mark.parametrize(("skill", "is_shifted"), [(0.15, False), (0.4, True)])
def test_a_model_near_chance_keeps_the_labelled_rows_shares(encoder, monkeypatch, skill, is_shifted):
    shifts = []

    def learn(head, *others):
        unlabelled.learn_from_unlabelled(head, *others)
        shifts.append(head.share_shift)

    monkeypatch.setattr(unlabelled, "skill_score", lambda *_: skill)
    monkeypatch.setattr(learner, "learn_from_unlabelled", learn)
    fitted(encoder, MOSTLY_BILLING)
    [shift] = shifts
    assert bool(shift.any()) == is_shifted


def test_the_file_that_the_shares_were_learned_from_has_not_drifted(encoder):
    model = fitted(encoder, MOSTLY_BILLING)

    def has_drifted(texts):
        return compared(model._head, len(texts), 0, model.predict_proba(texts).sum(0).tolist())["classes"]["drift"]

    assert not has_drifted([text for text, _ in LABELLED] + MOSTLY_BILLING)
    assert has_drifted([text for text, label in tickets(600, seed=6) if label == "quality"])


def test_a_class_with_no_row_takes_as_few_held_out_rows_after_the_shift_as_before(encoder, monkeypatch):
    monkeypatch.setattr(unlabelled, "share_shift", lambda *_: torch.tensor([-9.0, -9.0, -9.0]))
    monkeypatch.setattr(unlabelled, "_trust_in_shares", lambda *_: 1)
    model = fitted(encoder, MOSTLY_BILLING, **{"data.classes": [*WORDS, "story"]})
    taken = model._head.learned.logits.argmax(1) == model.labels.index("story")
    assert taken.sum() <= 2


@pytest.mark.parametrize(
    ("labels", "classes", "learns"),
    [
        ("ab" * 18, None, True),
        ("aaaaab" * 6, None, False),
        (["billing", "delivery"] * 18, ["billing", "delivery", "story"], False),
    ],
    ids=["even", "a tuned threshold", "a class with no row"],
)
def test_neighbours_leave_alone_a_head_whose_decisions_the_folds_have_set(
    encoder, monkeypatch, labels, classes, learns
):
    calls = []
    monkeypatch.setattr(unlabelled, "add_neighbours", lambda *given: calls.append(given))
    texts = [text for text, _ in LABELLED] + MOSTLY_BILLING
    branchfit.fit(texts, [*labels, *[None] * len(MOSTLY_BILLING)], classes=classes, pretrained=encoder, settings=SMALL)
    assert bool(calls) == learns


def test_texts_like_the_held_out_ones_leave_several_labels_as_they_are(encoder, tmp_path):
    def with_codes(rows):
        return [(text, f"{label};rare" if row % 12 == 0 else label) for row, (text, label) in enumerate(rows)]

    texts, cells = zip(*with_codes(LABELLED), strict=True)
    labels = [cell.split(";") for cell in cells]
    held_out = with_codes(tickets(60, seed=5))
    settings = SMALL | {"data.validation": str(write_csv(tmp_path / "validation.csv", held_out))}
    # In another order of words, since a validation text itself is never learned from.
    alike = [" ".join(reversed(text.split())) for text, _ in held_out]
    alone = branchfit.fit(texts, labels, pretrained=encoder, settings=settings)
    partly = branchfit.fit([*texts, *alike], labels + [None] * 60, pretrained=encoder, settings=settings)
    assert partly.scores["unlabelled/rows"] == 60
    np.testing.assert_allclose(partly.predict_proba(alike).mean(0), alone.predict_proba(alike).mean(0), atol=0.01)


@pytest.mark.parametrize(("rows", "settings"), [(20, {}), (200, {"self_training.rounds": 0})])
def test_a_few_blank_rows_or_no_rounds_change_nothing(encoder, rows, settings):
    partly = fitted(encoder, MOSTLY_BILLING[:rows], **settings)
    np.testing.assert_array_equal(partly.predict_proba(["a story"]), fitted(encoder).predict_proba(["a story"]))


def test_a_files_blank_rows_are_used_and_neither_test_texts_nor_rows_left_out_of_a_sample(
    tmp_path, encoder, monkeypatch
):
    pools, start = [], learner.Learner.__init__

    def noting(self, plan, tokens):
        pools.append([plan.documents[place][0] for place in plan.pool])
        start(self, plan, tokens)

    monkeypatch.setattr(learner.Learner, "__init__", noting)
    tested = [(text, "billing") for text in MOSTLY_BILLING[:5]] + tickets(6, seed=8)
    rows = write_csv(tmp_path / "rows.csv", LABELLED + [(text, "") for text in [*MOSTLY_BILLING, *["ok"] * 9]])
    data = [f"data.train={rows}", f"data.test={write_csv(tmp_path / 'test.csv', tested)}", "data.sample=18"]
    small = [f"{key}={json.dumps(value)}" for key, value in SMALL.items()]
    run = train(tmp_path / "run", "experiment=auto", f"pretrained={encoder}", *data, *small)
    assert sorted(pools[0]) == sorted([*MOSTLY_BILLING[5:], *["ok"] * 9])
    assert metrics(run)["unlabelled/rows"] == len(pools[0])
    assert "skipped" not in str(warnings_of(run))


def test_the_blank_rows_are_found_where_the_label_column_decides_what_a_row_is(tmp_path):
    answers = [("first", "accept"), ("first", "accept"), ("second", "reject"), ("third", ""), ("fourth", "")]
    lines = (json.dumps({"text": text, "answer": answer, "_input_hash": text}) for text, answer in answers)
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    inputs = Inputs(DataSettings(train=str(tmp_path / "rows.jsonl"), label="answer"), ["train"])
    assert list(inputs.unlabelled_documents(SingleLabel())) == [("third",), ("fourth",)]


def test_a_taxonomy_reads_none_and_says_so(tmp_path, encoder):
    labelled = [(text, label, f"{label} {row % 2}") for row, (text, label) in enumerate(tickets(90))]
    blank = [(text, "", "") for text in MOSTLY_BILLING]
    rows = write_csv(tmp_path / "rows.csv", labelled + blank, ("text", "topic", "kind"))
    data = [f"data.train={rows}", f"data.unlabelled={rows}", "data.label=[topic,kind]"]
    small = [f"{key}={json.dumps(value)}" for key, value in SMALL.items()]
    run = train(tmp_path / "run", "experiment=auto", f"pretrained={encoder}", "schedule=head_only", *data, *small)
    assert "unlabelled/rows" not in metrics(run)
    assert "are skipped" in str(warnings_of(run)) and "as the heads are a taxonomy" in str(warnings_of(run))


def test_names_alone_give_several_labels_a_text(encoder):
    texts = [text for text, _ in tickets(90)]
    classes = {name: " ".join(words) for name, words in WORDS.items()}
    model = branchfit.fit(texts, classes=classes, task="multi_label", pretrained=encoder)
    counts = [len(labels) for labels in model.predict(texts)]
    assert max(counts) > 1 and np.mean(counts) == pytest.approx(1.3, abs=0.05)
    with pytest.raises(BranchFitError, match="need 30 unlabelled texts"):
        branchfit.fit(texts[:9], classes=classes, task="multi_label", pretrained=encoder)

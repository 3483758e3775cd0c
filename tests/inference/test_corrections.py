"""Corrections are all mistakes, and must help all the same. A class gets a new meaning only if that is meant."""

import numpy as np
import pytest
import torch
from support.deployed import served
from support.feedback import learned, predicted, settled
from support.runs import write_csv
from support.topics import KNOWN, TOPICS, accuracy, rows, texts, trained

import branchfit
from branchfit.errors import BranchFitError
from branchfit.fitting.corrections import rehearsal, solving
from branchfit.fitting.corrections.change import Change, Corrections
from branchfit.fitting.corrections.checking import Move, moves
from branchfit.fitting.corrections.mistakes import mistake_loss
from branchfit.fitting.corrections.remembering import remembering
from branchfit.nn.readout import Outputs
from branchfit.nn.summary import Clusters
from branchfit.tasks.multi_label import MultiLabel
from branchfit.tasks.single_label import SingleLabel


def mixed_rows(count, seed, topics=KNOWN):
    """Some words are from another topic, so no model is always right."""
    random = np.random.default_rng(seed)

    def text(topic):
        sources = [topic if random.random() < 0.65 else random.choice(topics) for _ in range(4)]
        return "the {} and the {} with a {} or a {}".format(*(random.choice(TOPICS[name].split()) for name in sources))

    return [(text(topics[at % len(topics)]), topics[at % len(topics)]) for at in range(count)]


def labels(labelled):
    return [label for _, label in labelled]


def mistakes(model, labelled):
    return [row for row, guess in zip(labelled, model.predict(texts(labelled)), strict=True) if guess != row[1]]


def corrected(model, labelled, **options):
    return model.update(texts(labelled), labels(labelled), **options)


def renamed(count, seed):
    return [(text, "war") for text in texts(rows(count, seed, ["food"]))]


def share_of_food_called_war(model):
    return accuracy(model, renamed(60, 9))


POOL, TEST = mixed_rows(1000, 1), mixed_rows(900, 2)


@pytest.fixture(scope="module")
def fallible(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("fallible"), mixed_rows(120, 0), "head=hybrid")


@pytest.fixture(scope="module")
def reliable(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("reliable"), rows(240, 0), "head=hybrid")


@pytest.mark.parametrize("rounds", [1, 5])
def test_correcting_every_mistake_helps(fallible, rounds):
    old = new = branchfit.load(fallible)
    assert len(mistakes(old, POOL)) > 100
    for start in range(rounds):
        new = corrected(new, mistakes(new, POOL[start::rounds]))
    assert accuracy(new, TEST) > accuracy(old, TEST)


def test_the_lessons_of_mistakes_gain_more_than_remembering_them_does(fallible, monkeypatch):
    old = branchfit.load(fallible)
    sent = mistakes(old, POOL)
    with_lessons = accuracy(corrected(old, sent), TEST)
    monkeypatch.setattr(solving, "mistake_loss", lambda *_: None)
    assert with_lessons > accuracy(corrected(old, sent), TEST)


def test_feedback_on_every_mistake_helps(fallible, tmp_path):
    old = branchfit.load(fallible)
    sent = mistakes(old, POOL)
    with served(fallible, learn=tmp_path / "learned") as client:
        learned(client, "anna", texts(sent), labels(sent), base="label")
        guesses = [row["label"] for row in predicted(client, "anna", texts(TEST))]
    assert np.mean(np.array(guesses) == labels(TEST)) > accuracy(old, TEST)


@pytest.mark.parametrize("label", KNOWN)
def test_the_mistakes_of_one_class_alone_take_no_other_class_over(fallible, label):
    old = branchfit.load(fallible)
    new = corrected(old, [row for row in mistakes(old, POOL) if row[1] == label])
    assert accuracy(new, TEST) > accuracy(old, TEST) - 0.02


def test_mistakes_teach_only_between_classes_that_were_sent():
    generator = torch.Generator().manual_seed(0)
    clusters = Clusters(
        torch.full([2], 50.0), Outputs(3 * torch.eye(2), torch.eye(8)[:2]), torch.ones(8), torch.ones(())
    )

    def gradient(targets):
        means = torch.randn(len(targets), 8, generator=generator)
        sent = Corrections([], Outputs(3 * torch.eye(2)[1 - targets], means), targets)
        weight = torch.zeros(8, 2, requires_grad=True)
        mistake_loss(SingleLabel(labels=("a", "b")), clusters, sent, torch.zeros(8))(weight, torch.zeros(2)).backward()
        return weight.grad.norm(dim=1)

    both = gradient(torch.arange(40) % 2)
    # The first two directions are those of the clusters.
    assert both[2:].mean() > 1 and both[:2].max() < 0.2
    assert gradient(torch.zeros(40, dtype=torch.long)).max() < 0.01


def test_mistakes_among_several_labels_help(tmp_path):
    def tagged(labelled):
        return [(text, [label]) for text, label in labelled]

    old = branchfit.load(trained(tmp_path, mixed_rows(120, 0), "head=hybrid", "task=multi_label"))
    new = corrected(old, mistakes(old, tagged(POOL)))
    assert accuracy(new, tagged(TEST)) > accuracy(old, tagged(TEST))


def test_among_several_labels_only_a_lost_label_or_one_that_takes_over_fails_the_check():
    task = MultiLabel(labels=KNOWN, threshold=0.25)
    old = 6 * torch.eye(3) - 3
    clusters = Clusters(torch.full([3], 20.0), Outputs(old, torch.eye(3)), torch.zeros(3), torch.zeros(()))

    def moves_with(rows, label, logit):
        new = old.clone()
        new[rows, KNOWN.index(label)] = logit
        return moves(task, clusters, new)

    assert moves_with([0], "war", -1) == []
    assert moves_with([0], "food", -3) == [Move(("food",), (), is_drastic=True)]
    assert [move.is_drastic for move in moves_with([0, 1], "war", 3)] == [True, True]


def test_a_wrong_label_that_passes_a_low_threshold_is_taken_away():
    task = MultiLabel(labels=("food", "war"), threshold=0.1)
    outputs = Outputs(torch.tensor([[0.9, 0.2]]).logit(), torch.ones(1, 4))
    given = Corrections([np.arange(100, 108, dtype=np.int32)], outputs, task.targets([["food"]]))
    no_change = Change(torch.zeros(4), torch.zeros(4, 2), torch.zeros(2), torch.zeros(0).long(), torch.zeros(0, 2))
    change = remembering(no_change, None, task, given)
    assert task.decide(change.logits(outputs, given.tokens)) == [["food"]]


def test_a_random_draw_of_a_class_is_evidence_of_a_new_meaning(reliable):
    assert share_of_food_called_war(corrected(branchfit.load(reliable), renamed(20, 1))) > 0.9


@pytest.mark.parametrize(
    "sent",
    [
        renamed(6, 1),
        [(f"the pizza and the soup with a cake {number}", "war") for number in range(40)],
        renamed(20, 1) + rows(20, 2, ["food"]),
    ],
    ids=["few", "one campaign", "the class is still given"],
)
def test_other_corrections_leave_a_class_its_meaning(reliable, sent):
    assert accuracy(corrected(branchfit.load(reliable), sent), rows(60, 9, ["food"])) > 0.7


def test_a_new_meaning_can_be_stated(reliable):
    old = branchfit.load(reliable)
    assert share_of_food_called_war(corrected(old, renamed(6, 1), redefine=["food"])) > 0.9
    swap = renamed(15, 1) + [(text, "food") for text in texts(rows(15, 1, ["war"]))]
    swapped = corrected(old, swap, redefine=["food", "war"])
    assert share_of_food_called_war(swapped) > 0.9 and accuracy(swapped, rows(30, 9, ["war"])) < 0.1
    assert accuracy(swapped, rows(30, 9, ["music"])) > 0.9
    with pytest.raises(BranchFitError, match="no class 'Food' to redefine: choose from 'food'"):
        corrected(old, swap, redefine=["Food"])


def test_the_command_says_how_to_state_it_and_takes_the_class_that_widens(reliable, tmp_path, branchfit_cli):
    file = write_csv(tmp_path / "a.csv", renamed(2, 1) * 10)
    said = branchfit_cli("update", reliable, file, "--out", tmp_path / "kept")[1]
    assert "of 'food' were taken as single mistakes" in said and "--redefine CLASS" in said
    _, said, errors = branchfit_cli("update", reliable, file, "--out", tmp_path / "new", "--redefine", "war")
    assert "--redefine" not in said and "not meant" not in errors
    assert share_of_food_called_war(branchfit.load(tmp_path / "kept")) < 0.5
    assert share_of_food_called_war(branchfit.load(tmp_path / "new")) > 0.8


def test_texts_of_a_new_kind_are_learned_beyond_those_sent(reliable):
    old = branchfit.load(reliable)
    family = texts(rows(40, 9, ["family"]))
    rarest = min(KNOWN, key=old.predict(family).count)
    new = old.update(texts(rows(15, 1, ["family"])), [rarest] * 15)
    assert new.predict(family).count(rarest) > 30 and accuracy(new, rows(90, 9)) > 0.95


def test_a_head_that_would_lose_a_class_is_neither_written_nor_served(monkeypatch, reliable, tmp_path, branchfit_cli):
    # As if the fit had gone wrong.
    monkeypatch.setattr(rehearsal, "_MOST_WEIGHT", 1e-3)
    monkeypatch.setattr(solving, "_ORDINARY_WEIGHT", 10)
    sent = renamed(8, 1)
    code, _, errors = branchfit_cli("update", reliable, write_csv(tmp_path / "a.csv", sent), "--out", tmp_path / "new")
    assert code and "typical of 'food' would get 'war'" in errors and not (tmp_path / "new").exists()
    with served(reliable, learn=tmp_path / "learned") as client:
        state = settled(client, "anna", texts(sent), labels(sent), base="label")
        assert "typical of 'food'" in state["error"] and state["version"] == 0


def test_a_head_that_is_worse_on_the_validation_rows_is_not_written(reliable, tmp_path, branchfit_cli):
    file = write_csv(tmp_path / "a.csv", renamed(20, 1))
    validation = write_csv(tmp_path / "validation.csv", rows(60, 2))
    code, _, errors = branchfit_cli("update", reliable, file, "--validation", validation, "--out", tmp_path / "new")
    assert code and "beyond chance" in errors and not (tmp_path / "new").exists()


def test_forwards_of_the_corrections_do_not_validate_them(fallible, tmp_path, branchfit_cli):
    sent = mistakes(branchfit.load(fallible), POOL)[:40]
    forwards = [(f"Fwd: {text} #{number}", label) for number, (text, label) in enumerate(sent)]
    options = ["--validation", write_csv(tmp_path / "validation.csv", forwards), "--out", tmp_path / "new"]
    code, _, errors = branchfit_cli("update", fallible, write_csv(tmp_path / "a.csv", sent), *options)
    assert code and "or a near-repeat" in errors


def test_no_accuracy_is_promised_with_cut_offs_from_before_an_update(reliable):
    old = branchfit.load(reliable)
    usual = texts(rows(30, 3))
    assert not old.needs_review(usual, 0.8).all()
    with pytest.warns(UserWarning, match="1 correction since"):
        assert corrected(old, renamed(1, 1)).needs_review(usual, 0.8).all()

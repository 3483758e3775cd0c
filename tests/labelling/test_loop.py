"""Which rows people get, what is scored, and what a project keeps."""

import csv
import errno
import json
import threading
import time
from pathlib import Path

import pytest
import torch
from support.deployed import wait_until
from support.labelling import CLASSES, answer, opened, true_class, unlabelled
from support.runs import write_csv
from support.tickets import tickets
from torch.nn import functional

import branchfit
from branchfit import BranchFitError
from branchfit.labelling import exporting
from branchfit.labelling import pool as pools
from branchfit.labelling.choosing import Opinion, choose
from branchfit.labelling.classifier import Learner
from branchfit.labelling.finishing import Finisher
from branchfit.labelling.labels import AddClass, RemoveClass, RenameClass, SetLabel, Skip
from branchfit.labelling.page.views import Views
from branchfit.labelling.pool import TextFile, new_task, text_key
from branchfit.labelling.project import Project, StorageError
from branchfit.labelling.score import Estimate, Score


def cells(loop):
    return {loop.pool.documents[row][0]: label.cell for row, label in loop.snapshot().labels.items()}


def clusters(*sizes):
    noise = 0.25 * torch.randn(sum(sizes), 16, generator=torch.Generator().manual_seed(0))
    members = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return functional.normalize(torch.eye(16)[members] + noise), members


def test_the_first_rows_are_typical_of_the_large_groups_and_no_repeats():
    vectors, members = clusters(60, 60, 60, 1)
    assert sorted(members[choose(vectors, vectors[:0], None, 3)].tolist()) == [0, 1, 2]
    chosen = choose(vectors.repeat(2, 1), vectors[:5], None, 30)
    assert len({row % len(vectors) for row in chosen} - set(range(5))) == 30


def test_later_rows_are_uncertain_and_every_third_seeks_a_rare_class():
    vectors, _ = clusters(200, 200)
    logits = torch.tensor([9.0, 0, -9]).repeat(400, 1)
    logits[:20], logits[20:30] = torch.tensor([0.0, 0, -9]), torch.tensor([0.0, 0, 9])
    even, skewed = (
        Opinion(new_task("single_label", "abc"), logits, torch.tensor(own)) for own in ([7, 7, 7], [10, 10, 1])
    )
    assert max(choose(vectors, vectors[-21:], even, 6)) < 20
    assert [row in range(20, 30) for row in choose(vectors, vectors[-21:], skewed, 6)] == [True, False, False] * 2


def test_the_model_learns_and_every_fifth_row_is_random_with_no_guess(tmp_path):
    with opened(unlabelled(tmp_path, 200)) as loop:
        turns, views = answer(loop, 60), Views(loop, loop.file)
        assert [turn.origin for turn in turns] == (["chosen"] * 4 + ["random"]) * 12
        assert [views.turn(turn)["guess"] is None for turn in turns[:5]] == [False] * 4 + [True]
        loop.rescore()
        assert loop.score.curve[-1][:2] == (60, 12) and loop.score.curve[-1].accuracy > 0.7


def test_the_labels_of_random_rows_teach_the_model_and_never_steer_the_choice_of_rows(tmp_path):
    with opened(unlabelled(tmp_path, 200)) as loop:
        drawn = [loop.pool.keys[turn.row] for turn in answer(loop, 40) if turn.origin == "random"]
        loop.refit()
        queue, weights = loop._queue, loop.classifier.ensemble.parts["mean"].weight
        loop.act("ann", SetLabel(keys=drawn, cell="billing"))
        loop.refit()
        assert loop._queue == queue and not torch.allclose(loop.classifier.ensemble.parts["mean"].weight, weights)


def test_the_score_does_not_credit_labels_that_can_only_be_learned_by_heart(tmp_path):
    with opened(unlabelled(tmp_path, 300)) as loop:
        answer(loop, 150, truth=lambda text: list(CLASSES)[int(text_key((text,)), 16) % 3])
        loop.rescore()
        assert loop.score.curve[-1].low < 1 / 3 < loop.score.curve[-1].high


def test_labels_have_stopped_helping_only_on_evidence():
    def levelled(labels, rows, before, after, changed):
        return Score(
            [Estimate(labels // 2, rows, before, 0, 1), Estimate(labels, rows, after, 0, 1)], changed
        ).levelled_off

    assert levelled(200, 40, 0.9, 0.9, 0.01) and levelled(500, 100, 0.6, 0.6, 0.3)
    assert not (levelled(40, 8, 1, 1, 0) or levelled(200, 40, 0.7, 0.7, 0.2) or levelled(500, 100, 0.6, 0.7, 0.3))


def test_the_explanation_adds_up_to_the_guess(tmp_path):
    with opened(unlabelled(tmp_path)) as loop:
        row, views = answer(loop, 20)[-2].row, Views(loop, loop.file)
        classifier = loop.classifier
        logits = classifier.logits(loop.texts.texts([row]))
        for name, expected in zip(classifier.task.labels, classifier.task.centred(logits)[0], strict=True):
            explanation = views.explanation(loop.pool.keys[row], name)
            [parts] = explanation["fields"]
            assert "".join(text for text, _ in parts) == loop.pool.documents[row][0]
            total = explanation["starting_point"] + sum(amount for _, amount in parts)
            assert total == pytest.approx(float(expected), abs=0.05)


def test_nobody_waits_for_the_encoder_or_a_fit(tmp_path, monkeypatch):
    began, release, fit = threading.Event(), threading.Event(), Learner.fit
    monkeypatch.setattr(Learner, "fit", lambda *given: (began.set(), release.wait(), fit(*given))[-1])
    with opened(unlabelled(tmp_path), encoded=False) as loop:
        assert loop.next_turn("ann") and not loop.texts.encoded
        with loop.running():
            try:
                assert began.wait(300)
                for _ in range(3):
                    turn = loop.next_turn("ann")
                    loop.act("ann", SetLabel(keys=[loop.pool.keys[turn.row]], cell="billing", origin=turn.origin))
                assert len(cells(loop)) == 3 and not loop.classifier
            finally:
                release.set()
            wait_until(lambda: loop.classifier and loop.texts.complete)
        assert not loop.failure


def test_two_people_get_different_rows_and_undo_only_their_own(tmp_path):
    with opened(unlabelled(tmp_path, 12)) as loop:
        loop.refit()
        held = loop.next_turn("bob")
        turns = answer(loop, len(loop.pool.keys) - 1)
        assert held.row not in [turn.row for turn in turns] and loop.next_turn("ann") is None
        assert loop.next_turn("bob") == held
        loop.act("bob", Skip(key=loop.pool.keys[held.row], origin=held.origin))
        for turn in reversed(turns[-3:]):
            loop.undo("ann")
            assert loop.next_turn("ann") == turn
        assert loop.snapshot().skipped == [held.row]


def test_classes_are_renamed_merged_and_removed_and_each_can_be_undone(tmp_path):
    with opened(unlabelled(tmp_path)) as loop:
        turns = answer(loop, 30)
        before = cells(loop)
        loop.act("ann", RenameClass(name="billing", to="money"))
        loop.act("ann", RenameClass(name="quality", to="money"))
        assert cells(loop) == {text: "delivery" if cell == "delivery" else "money" for text, cell in before.items()}
        with pytest.raises(BranchFitError, match="renamed or removed"):
            loop.act("bob", SetLabel(keys=loop.pool.keys[:1], cell="billing"))
        loop.act("ann", RemoveClass(name="money"))
        assert set(cells(loop).values()) == {"delivery"} and loop.classifier is None
        # Or the score would be of the one class that is left.
        assert loop.next_turn("bob") in [turn for turn in turns if turn.origin == "random"]
        for _ in range(3):
            loop.undo("ann")
        assert cells(loop) == before and list(loop.snapshot().classes) == list(CLASSES)


def test_a_project_resumes_after_rows_are_added_and_reordered_and_takes_up_the_files_labels(tmp_path):
    rows = tickets(60)
    path = write_csv(tmp_path / "tickets.csv", [*rows[:6], *((text, "") for text, _ in rows[6:40])])
    content = path.read_bytes()
    with opened(path) as loop:
        assert cells(loop) == dict(rows[:6])
        answer(loop, 10)
        loop.act("ann", SetLabel(keys=[text_key(rows[0][:1])], cell="quality"))
        loop.act("ann", RenameClass(name="delivery", to="shipping"))
        before = cells(loop)
    assert path.read_bytes() == content
    changed = [(rows[3][0], "quality"), (rows[58][0], "delivery")]
    write_csv(path, [*((text, "") for text, _ in rows[:5:-1]), *rows[:3], *changed, rows[4], (rows[5][0], "")])
    del before[rows[5][0]]
    with opened(path) as loop:
        assert cells(loop) == before | {rows[3][0]: "quality", rows[58][0]: "shipping"}
        assert list(loop.snapshot().classes) == ["billing", "shipping", "quality"]


def test_a_large_pool_is_sampled_and_keeps_its_labelled_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(pools, "MOST_TEXTS", 20)
    with opened(unlabelled(tmp_path, 25)) as loop:
        answer(loop, 10)
        before = cells(loop)
    with opened(unlabelled(tmp_path, 300)) as loop:
        status = Views(loop, loop.file).status()
        assert cells(loop) == before and 20 < status["pool"] <= 40 and status["total"] > 290


def test_bad_input_gets_its_cause(tmp_path):
    path = unlabelled(tmp_path)
    with opened(path) as loop:
        answer(loop, 2)
        with pytest.raises(BranchFitError, match="another command has"), opened(path):
            pass
        for action in (AddClass(name=" a"), AddClass(name='["a"]'), SetLabel(keys=["?"], cell="billing")):
            with pytest.raises(BranchFitError):
                loop.act("ann", action)
    other = write_csv(tmp_path / "other.csv", tickets(50, seed=7))
    empty = write_csv(tmp_path / "empty.csv", [("", "a"), (" ", "b")])
    for file, reading, message in [
        (other, {}, r"was made for .*tickets\.csv.*--project"),
        (path, {"task": "multi_label"}, "was labelled with --task single_label"),
        (empty, {}, "empty in every row"),
    ]:
        with pytest.raises(BranchFitError, match=message), opened(file, **reading):
            pass
    (tmp_path / "project/labels.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(BranchFitError, match="is damaged"), opened(path):
        pass


def test_on_a_full_disk_nothing_counts_as_saved_and_labelling_goes_on_once_there_is_room(tmp_path):
    with opened(unlabelled(tmp_path)) as loop:
        database, everything = loop.project._database, SetLabel(keys=loop.pool.keys * 5, cell="billing")
        database.execute("PRAGMA max_page_count = 1")
        with pytest.raises(StorageError, match=r"the disk is full.*free some space"):
            loop.act("ann", everything)
        assert not cells(loop)
        database.execute("PRAGMA max_page_count = 1000")
        loop.act("ann", everything)
        assert len(cells(loop)) == len(loop.pool.keys)


def test_search_and_doubts(tmp_path):
    with opened(unlabelled(tmp_path, 200)) as loop:
        views, turns = Views(loop, loop.file), answer(loop, 10)
        found = views.search("MONEY film", meaning=False)["rows"]
        assert found and all({"money", "film"} <= set(row["text"].split()) for row in found)
        assert views.search(found[0]["text"], meaning=True)["rows"][0] == found[0]
        free = [row for row in range(100) if row not in loop.snapshot().labels]
        for row in free:
            loop.act("ann", SetLabel(keys=[loop.pool.keys[row]], cell=true_class(loop.pool.documents[row][0])))
        loop.undo("ann")
        for row in (free[-1], turns[4].row):
            wrong = next(name for name in CLASSES if name != true_class(loop.pool.documents[row][0]))
            loop.act("ann", SetLabel(keys=[loop.pool.keys[row]], cell=wrong))
        doubted = [row["key"] for row in views.doubts()["rows"]]
        assert loop.pool.keys[free[-1]] in doubted[:8] and loop.pool.keys[turns[4].row] not in doubted


@pytest.mark.parametrize("task", ["single_label", "multi_label"])
def test_the_export_keeps_guesses_apart_and_texts_as_text(tmp_path, task):
    rows = [(at, f"=1+{at}", text) for at, (text, _) in enumerate(tickets(30))]
    path = write_csv(tmp_path / "tickets.csv", [*rows, rows[0]], ("guess", "subject", "body"))
    with opened(path, {"@risk": "", "other": ""}, text=("subject", "body"), task=task) as loop:
        cell = "@risk" if task == "single_label" else ["@risk", "other"]
        loop.act("ann", SetLabel(keys=[text_key(rows[0][1:])], cell=cell))
        (finisher := Finisher(loop, loop.file)).start(train=False)
        wait_until(lambda: not finisher.state.running)
    with (tmp_path / "project/labelled.csv").open(encoding="utf-8-sig", newline="") as file:
        first, *others, repeat = csv.DictReader(file)
    label = "'@risk" if task == "single_label" else json.dumps(cell)
    expected = {"guess": "0", "subject": "'=1+0", "body": rows[0][2], "label": label, "guess_new": ""}
    assert first == repeat == expected | {"guess_probability": "", "label_origin": "search"}
    assert len(others) == 29 and all(row["guess_new"] and not row["label"] for row in others)
    [line] = (tmp_path / "project/labels.jsonl").read_text().splitlines()
    assert json.loads(line) == {"subject": "=1+0", "body": rows[0][2], "label": cell}


def test_a_forgotten_label_option_cannot_undo_corrections(tmp_path):
    rows = tickets(12)
    path = write_csv(tmp_path / "tickets.csv", rows, ("text", "topic"))
    with opened(path, encoded=False, label=("topic",)) as loop:
        loop.act("ann", SetLabel(keys=[text_key(rows[0][:1])], cell="quality"))
    with pytest.raises(BranchFitError, match="was labelled with --label topic"), opened(path):
        pass
    with opened(path, encoded=False, label=("topic",)) as loop:
        assert cells(loop) == dict(rows) | {rows[0][0]: "quality"} != dict(rows)


def test_the_files_classes_are_in_order_and_it_replaces_no_persons_label_in_silence(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(pools.log, "warning", warnings.append)
    rows = [(text, str(5 - at % 5)) for at, (text, _) in enumerate(tickets(10))]
    with opened(path := write_csv(tmp_path / "tickets.csv", rows), {}, encoded=False) as loop:
        assert list(loop.snapshot().classes) == list("12345")
        loop.act("ann", SetLabel(keys=[text_key(row[:1]) for row in rows[:2]], cell="1"))
    write_csv(path, [(rows[0][0], "2"), (rows[1][0], "1"), (rows[2][0], "2"), *rows[3:]])
    with opened(path, {}, encoded=False):
        assert warnings == [f"labels from the page that newer ones in {path} replace: 1"]


def test_another_spelling_in_the_file_is_no_new_class_and_undoes_no_correction(tmp_path):
    rows = tickets(6)
    path = write_csv(tmp_path / "tickets.csv", [(text, f"{label}.") for text, label in rows])
    with opened(path, encoded=False) as loop:
        assert cells(loop) == dict(rows) and list(loop.snapshot().classes) == list(CLASSES)
        loop.act("ann", SetLabel(keys=[text_key(rows[0][:1])], cell=rows[1][1]))
    with opened(write_csv(path, rows), encoded=False) as loop:
        assert cells(loop) == dict(rows) | {rows[0][0]: rows[1][1]}


def test_a_project_never_reads_what_it_writes(tmp_path):
    with Project.open(tmp_path / "project") as project:
        exported = write_csv(project.folder / "labelled.csv", tickets(10))
        for location in (exported, tmp_path / "**/*.csv", tmp_path):
            with pytest.raises(BranchFitError, match="includes files that the project"):
                project.take_up(TextFile(str(location)), {})


def test_an_export_to_a_full_disk_gets_the_cause_and_the_fix(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(exporting, "write_text", fail)
    with opened(unlabelled(tmp_path, 10), encoded=False) as loop:
        (finisher := Finisher(loop, loop.file)).start(train=False)
        wait_until(lambda: not finisher.state.running)
    assert finisher.state.error.endswith("(the disk is full): free some space") and not finisher.state.files


def test_a_label_is_not_doubted_for_being_the_only_one_of_its_class(tmp_path):
    rows = tickets(40)
    with opened(write_csv(tmp_path / "tickets.csv", [*rows, ("the money was paid", "refund")])) as loop:
        assert "refund" not in [row["cell"] for row in Views(loop, loop.file).doubts()["rows"]]


@pytest.mark.slow
def test_the_final_training_uses_the_loops_device_and_warns_of_a_class_with_no_label(tmp_path):
    path = write_csv(tmp_path / "tickets.csv", [*tickets(15), ("send it back", "refund")])
    with opened(path, CLASSES | {"other": ""}) as loop:
        (finisher := Finisher(loop, loop.file, ["trainer.max_steps=2"])).start(train=True)
        wait_until(lambda: not finisher.state.running)
        config = (Path(finisher.state.files["model"]) / "config.yaml").read_text()
        assert f"accelerator: {loop.texts.embedder.model.compute.device.type}" in config
    assert not finisher.state.error
    assert sorted(branchfit.load(finisher.state.files["model"]).labels) == sorted([*CLASSES, "other", "refund"])
    assert any("'other'" in warning for warning in finisher.state.warnings)


@pytest.mark.slow
def test_a_final_training_under_the_trainer_stops_with_the_page(tmp_path):
    overrides = ["schedule=head_only", "trainer.max_steps=100000", "trainer.max_time=40"]
    with opened(write_csv(tmp_path / "tickets.csv", tickets(15)), CLASSES) as loop:
        finisher = Finisher(loop, loop.file, overrides)
        finisher.start(train=True)
        wait_until((loop.project.folder / "run" / "history.csv").exists)
        asked = time.monotonic()
        finisher.stop()
        assert time.monotonic() - asked < 15
        assert any((loop.project.folder / "run" / "checkpoints").glob("step-*"))

"""What the loop must get right with no option: it keeps learning, guesses usefully, and loses nobody's work."""

import csv
import shutil

import httpx
import pytest
import torch
from support.deployed import wait_until
from support.labelling import CLASSES, answer, opened, served, true_class, unlabelled
from support.tickets import tickets

from branchfit import BranchFitError
from branchfit.data.labelled import labelled
from branchfit.labelling import loop as loops
from branchfit.labelling.classifier import Learner
from branchfit.labelling.encoded import EncodedPool
from branchfit.labelling.finishing import Finisher
from branchfit.labelling.labels import AddClass, ConflictError, RenameClass, SetLabel, Skip
from branchfit.labelling.matching import folded
from branchfit.labelling.pool import Pool, TextFile, new_task
from branchfit.labelling.project import Project
from branchfit.labelling.score import Estimate

MANY = CLASSES | {f"topic {number}": "" for number in range(25)}


def exported(loop):
    finisher = Finisher(loop, loop.file)
    finisher.start(train=False)
    wait_until(lambda: not finisher.state.running)
    assert not finisher.state.error
    return finisher


def guesses(loop):
    loop.refit()
    rows = [row for row in range(len(loop.pool.keys)) if row not in loop.snapshot().labels]
    return loop.classifier.decide(loop.classifier.logits(loop.texts.texts(rows)))


def test_rows_are_chosen_though_more_of_the_pool_is_encoded_during_each_fit(tmp_path, monkeypatch):
    fit = EncodedPool.fit
    monkeypatch.setattr(EncodedPool, "fit", lambda self, *given: (fit(self, *given), self.encode_more())[0])
    with opened(unlabelled(tmp_path, 500), encoded=False) as loop:
        loop.texts.encode_more()
        ngrams = len(loop.texts.space().vocabulary.keys)
        assert len(loop.texts.suggest(CLASSES, {0: "billing"}, (), 5)) == 5
        assert len(loop.texts.space().vocabulary.keys) > ngrams


def test_learning_goes_on_after_an_error_has_passed(tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError("no memory")

    monkeypatch.setattr(loops, "_RETRY_SECONDS", 0.05)
    with opened(unlabelled(tmp_path)) as loop, monkeypatch.context() as failing:
        failing.setattr(Learner, "fit", fail)
        with loop.running():
            wait_until(lambda: "no memory" in loop.failure)
            failing.undo()
            wait_until(lambda: loop.classifier and not loop.failure)


@pytest.mark.parametrize(
    ("truth", "empty_share", "usual_classes"),
    [
        (lambda text: [f"topic {len(text) % 25}"], 0, 1),
        (lambda text: [true_class(text), f"topic {len(text) % 25}"], 0, 2),
        (lambda text: ["billing"] if true_class(text) == "billing" else [], 2 / 3, 1),
        (lambda text: [], 1, 0),
    ],
)
def test_multi_label_guesses_have_as_many_classes_as_the_labels(tmp_path, truth, empty_share, usual_classes):
    with opened(unlabelled(tmp_path, 200), MANY, task="multi_label") as loop:
        for key, (text,) in zip(loop.pool.keys[:45], loop.pool.documents, strict=False):
            loop.act("ann", SetLabel(keys=[key], cell=truth(text)))
        counts = torch.tensor(list(map(len, guesses(loop))))
    assert float((counts == 0).float().mean()) == pytest.approx(empty_share, abs=0.15)
    assert counts.max() >= usual_classes and (not usual_classes or counts[counts > 0].median() == usual_classes)


def test_a_multi_label_row_with_one_clear_favourite_is_surer_than_one_with_none():
    probabilities = torch.tensor([[0.45, 0.02, 0.02], [0.1, 0.1, 0.02], [0.95, 0.95, 0.02], [0.95, 0.95, 0.95]])
    margins = new_task("multi_label", "abc").margins(probabilities.logit())
    assert (margins > 0.8).tolist() == [True, False, True, True] and margins[1] == 0


def test_the_score_is_accuracy_for_one_class_and_credits_partly_right_guesses_for_several():
    single = Estimate.of(50, list("aaaaabbbbb"), list("aaaaaaaabb"))
    assert single == pytest.approx((50, 10, 0.7, 0.3968, 0.8922), abs=1e-3)
    several = Estimate.of(50, [["a"]] * 10 + [[]] * 90, [["a", "b"]] * 10 + [[]] * 90)
    assert several.accuracy == pytest.approx(2 / 3) and several.high - several.low > 0.45
    assert Estimate.of(50, [[]] * 10, [[]] * 10)[3:] == (0, 1)


def test_no_class_and_no_label_stay_apart_in_what_is_exported(tmp_path):
    with opened(unlabelled(tmp_path, 12), task="multi_label") as loop:
        given = dict(zip(loop.pool.keys, ([], ["billing"], ["billing", "quality"]), strict=False))
        for key, cell in given.items():
            loop.act("ann", SetLabel(keys=[key], cell=cell))
        files = exported(loop).state.files
    for name, path in files.items():
        (tmp_path / name).mkdir()
        copy = tmp_path / name / shutil.copy(path, tmp_path / name)
        with opened(copy, task="multi_label", encoded=False) as loop:
            assert {key: label.cell for key, label in loop.project.labels.by_key.items()} == given
        rows = labelled(TextFile(str(copy), task="multi_label").labelled_rows())
        assert sorted(rows.cells) == list(given.values())


@pytest.mark.parametrize(("separator", "suffix", "point"), [(";", "csv", ","), ("|", "csv", "."), ("\t", "tsv", ".")])
def test_the_table_has_the_separator_of_the_file(tmp_path, separator, suffix, point):
    path = tmp_path / f"rows.{suffix}"
    path.write_text(f"price{separator}text\n" + "".join(f"1,5{separator}{text}\n" for text, _ in tickets(9)))
    with opened(path) as loop:
        assert exported(loop).state.files["table"] == str(tmp_path / f"project/labelled.{suffix}")
    with (tmp_path / f"project/labelled.{suffix}").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter=separator))
    assert [(row["price"], row["text"]) for row in rows] == [("1,5", text) for text, _ in tickets(9)]
    assert rows[0]["guess_probability"][1] == point
    assert Pool.read(TextFile(str(tmp_path / f"project/labelled.{suffix}"))).documents == loop.pool.documents


def test_an_export_is_old_exactly_while_the_project_differs_from_it(tmp_path):
    with opened(unlabelled(tmp_path)) as loop:
        answer(loop, 3)
        finisher = exported(loop)
        for action in (SetLabel(keys=loop.pool.keys[:9], cell="billing"), AddClass(name="billing", description="fees")):
            loop.act("ann", action)
            assert finisher.status()["old_export"] and Finisher(loop, loop.file).status()["old_export"]
            loop.undo("ann")
            assert not finisher.status()["old_export"] and not Finisher(loop, loop.file).status()["old_export"]


def test_an_export_is_old_once_the_file_has_other_rows(tmp_path):
    with opened(unlabelled(tmp_path, 20)) as loop:
        answer(loop, 3)
        exported(loop)
    with opened(unlabelled(tmp_path, 30)) as loop:
        assert Finisher(loop, loop.file).status()["old_export"]
        assert not exported(loop).status()["old_export"]


def test_what_is_undone_is_redone_in_order_until_something_else_is_done(tmp_path):
    with opened(unlabelled(tmp_path)) as loop:
        answer(loop, 5)
        loop.act("ann", RenameClass(name="billing", to="quality"))
        before = loop.snapshot()
        undone = [loop.undo("ann") for _ in range(6)]
        assert [loop.redo("ann").model_dump() for _ in undone] == [action.model_dump() for action in undone[::-1]]
        assert loop.snapshot() == before
        loop.undo("ann")
        answer(loop, 1)
        with pytest.raises(BranchFitError, match="nothing of yours to redo"):
            loop.redo("ann")


def test_an_action_on_what_another_has_changed_is_refused_unless_they_agree(tmp_path):
    with opened(unlabelled(tmp_path)) as loop:
        first, second = loop.pool.keys[:2]
        loop.act("ann", SetLabel(keys=[first], cell="billing", was=None))
        loop.act("ann", RenameClass(name="quality", to="faults", was=False))
        before = loop.snapshot()
        for action in (
            SetLabel(keys=[second, first], cell="delivery", was=None),
            SetLabel(keys=[first], cell=None, was="delivery"),
            Skip(key=first, was=None),
            AddClass(name="quality", description="broken", was=""),
            RenameClass(name="billing", to="faults", was=False),
            RenameClass(name="billing", to="quality", was=True),
        ):
            with pytest.raises(ConflictError, match="another tab has"):
                loop.act("bob", action)
        assert loop.snapshot() == before
        loop.act("bob", SetLabel(keys=[first], cell="billing", was=None))
        # Or an earlier release could not read the project.
        assert not loop.project._database.execute("SELECT * FROM events WHERE event LIKE '%\"was\"%'").fetchall()


def test_each_view_answers_at_its_route_and_checks_its_query(tmp_path):
    with opened(unlabelled(tmp_path)) as loop:
        key = loop.pool.keys[answer(loop, 20)[0].row]
        with (
            served(loop) as url,
            httpx.Client(base_url=f"{url}/api", headers={"Labeller": "ann"}, timeout=60) as client,
        ):
            assert client.get("row", params={"key": key}).json()["key"] == key
            assert client.get("explanation", params={"key": key, "name": "billing"}).json()["fields"]
            assert len(client.get("search?words=money&meaning=true").json()["rows"]) == 50
            assert len(client.get("labelled?start=15").json()["rows"]) == 5
            assert client.get("skipped").json() == {"count": 0, "rows": []}
            assert list(client.get("doubts").json()) == ["rows"]
            for query in ("labelled?start=-1", "skipped?start=-1", f"search?words={'a' * 2001}"):
                assert client.get(query).status_code == 422


def test_a_search_ignores_only_the_marks_that_people_leave_out():
    for typed, written in [("الي مدرسه", "إِلَى مَدْرَسَة"), ("كتاب 94", "کتـــاب ٩۴"), ("שלום", "שָׁלוֹם"), ("cafe", "CAFÉ")]:
        assert folded(typed) == folded(written)
    for typed, written in [("कल", "कुल"), ("か", "が"), ("하", "한")]:
        assert folded(typed) not in folded(written)


@pytest.mark.parametrize("arguments", [["--text", "body"], ["--pretrained", "no-such-encoder"]])
def test_a_failed_start_leaves_no_folder_and_spares_a_project_that_was_there(tmp_path, branchfit_cli, arguments):
    path = unlabelled(tmp_path, 10)
    words = ["label", path, "--classes", "a,b", "--port", 0, *arguments, "--project"]
    assert branchfit_cli(*words, tmp_path / "new/project")[0] == 1 and not (tmp_path / "new").exists()
    with opened(path, encoded=False):
        pass
    assert branchfit_cli(*words, tmp_path / "project")[0] == 1 and (tmp_path / "project/labels.sqlite").exists()


def test_a_new_project_that_was_used_outlasts_an_error(tmp_path):
    with pytest.raises(KeyboardInterrupt), Project.start(tmp_path / "project") as project:
        project.record(AddClass(name="billing"), "ann")
        raise KeyboardInterrupt
    with Project.open(tmp_path / "project") as project:
        assert list(project.labels.classes) == ["billing"]
        assert project._database.execute("PRAGMA fullfsync").fetchone() == (1,)

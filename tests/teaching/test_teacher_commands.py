"""`fit --teacher` and `predict --teacher`, against a teacher who knows the one word that tells a ticket's class."""

import json
import re
import sys

import pytest
from support.chat_server import answer, chat_server, completion, error
from support.runs import metrics, write_csv
from support.tickets import WORDS, tickets
from support.wandb_stand_in import serving

from branchfit.cli.app import main
from branchfit.features.compute import Compute
from branchfit.inference.model import Model
from branchfit.labelling.pool import Pool, TextFile
from branchfit.store.hub.card import SharedHead, model_card

KEY = "sk-a-secret-of-the-tests"
QUICK = ["--pretrained", "bundled", "trainer.max_steps=5", "baselines=[]"]
CLASSES = ["--classes", ",".join(WORDS)]
ROWS = tickets(240)
PERSON = dict(ROWS[:30])


def classes_in(text):
    return [name for name, words in WORDS.items() if set(words) & set(text.split())]


def knowing(asked):
    return answer(classes_in(asked.text)[0])


def options(server, model="tutor"):
    return ["--teacher", server.url, "--teacher-model", model]


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture
def server():
    with chat_server(knowing) as running:
        yield running


@pytest.fixture
def file(tmp_path):
    return write_csv(tmp_path / "tickets.csv", [(text, "") for text, _ in ROWS])


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A run whose teacher is wrong on just the rows that a person labelled, with what was asked and the command."""
    folder = tmp_path_factory.mktemp("taught")
    file = write_csv(folder / "tickets.csv", [(text, PERSON.get(text, "")) for text, _ in ROWS])
    test = write_csv(folder / "test.csv", tickets(30, seed=1))
    (folder / "classes.yaml").write_text("billing: about money\ndelivery: about parcels\nquality: about faults\n")
    arguments = [file, "--classes", folder / "classes.yaml", "--test", test, "--out", folder / "run", *QUICK]
    arguments += ["--budget", 90, "--instructions", "Be strict."]

    def reply(asked):
        return answer(min(WORDS.keys() - {PERSON[asked.text]})) if asked.text in PERSON else knowing(asked)

    with chat_server(reply) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("BRANCHFIT_TEACHER_KEY", KEY)
        patch.setattr(sys, "argv", ["branchfit", "fit", *map(str, arguments), *options(server)])
        with pytest.raises(SystemExit) as ended:
            main()
    assert not ended.value.code
    return folder / "run", server, arguments


def test_the_budget_is_spent_on_distinct_texts_and_the_student_learns(taught):
    run, server, _ = taught
    assert len(server.texts) == len(set(server.texts)) == 90
    assert set(server.texts) <= {text for text, _ in ROWS}
    assert metrics(run)["test/accuracy"] > 0.8


def test_a_persons_labels_outrank_the_teachers_and_the_others_are_marked(taught):
    run, server, _ = taught
    rows = lines((run / "teacher/labels.jsonl").read_text())
    assert {row["text"]: row["label"] for row in rows if row["label_origin"] == "file"} == PERSON
    by_model = [row for row in rows if row["label_origin"] == "model-labelled"]
    assert len(by_model) > 70 and all([row["label"]] == classes_in(row["text"]) for row in by_model)
    assert {row["text"] for row in rows if row["teacher_answer"]} == set(server.texts)
    assert {row["label"] for row in rows if not row["label_origin"]} == {None}


def test_the_teacher_is_checked_on_rows_that_no_prompt_holds(taught):
    run, server, _ = taught
    checked = PERSON.keys() & server.texts
    shown = {turn["content"].splitlines()[1] for asked in server.asked for turn in asked.body["messages"][1:-1:2]}
    assert len(checked) == 10 and shown and shown <= PERSON.keys() - checked
    scores = json.loads((run / "teacher/scores.json").read_text())
    assert (scores["teacher_accuracy"]["score"], scores["teacher_accuracy"]["rows"]) == (0, 10)
    assert scores["student_accuracy"]["score"] > 0.5 and scores["agreement"]["rows"] == 18


def test_the_same_command_sends_nothing_and_calls_its_score_agreement(taught, server, branchfit_cli):
    code, out, _ = branchfit_cli("fit", *taught[2], *options(server))
    assert (code, server.asked) == (0, [])
    assert "Model-labelled by: tutor" in out and "Agreement with the teacher on 18 random texts" in out
    assert "Accuracy on 10 of your labels that no prompt held: the teacher 0.0%" in out
    assert "validation" not in out.lower()
    assert [key for key in metrics(taught[0]) if "validation" in key] == []


def test_the_model_says_who_labelled_its_rows_and_promises_no_accuracy(taught, file, branchfit_cli):
    run = taught[0]
    assert "model-labelled" in (run / "report.html").read_text()
    assert {line["model_labelled_by"] for line in lines((run / "validation.jsonl").read_text())} == {"tutor"}
    [head] = Model(str(run), Compute.choose("cpu")).load_heads(()).values()
    assert '"model-labelled by": "tutor"' in model_card("me/tickets", "bundled", True, {"label": SharedHead(head, {})})
    _, out, errors = branchfit_cli("predict", run, file, "--min-accuracy", 0.6)
    assert all(line["review"] for line in lines(out)) and "a language model's labels" in errors
    assert "that teacher's own errors" in branchfit_cli("count", run, file)[2]


def test_the_teachers_labels_never_come_back_as_a_persons(taught, branchfit_cli, tmp_path):
    run = taught[0]
    rows = run / "teacher/labels.jsonl"
    _, out, errors = branchfit_cli("evaluate", run, rows)
    assert json.loads(out)["test/rows"] == len(PERSON) and "rows marked as model-labelled are skipped" in errors
    assert sorted(Pool.read(TextFile(str(rows))).given.values()) == sorted(PERSON.values())

    by_model = tmp_path / "by_model.jsonl"
    by_model.write_text("".join(f"{line}\n" for line in rows.read_text().splitlines() if '"file"' not in line[:25]))
    assert Pool.read(TextFile(str(by_model))).given == {}
    assert len(lines(branchfit_cli("audit", by_model, "-n", 3, "--pretrained", "bundled")[1])) == 3
    code, _, errors = branchfit_cli("fit", by_model, *QUICK, "--out", tmp_path / "run")
    assert code == 1 and "data.labelled_by=MODEL_NAME" in errors.splitlines()[-1]


def test_the_key_is_in_no_file(taught, tmp_path_factory):
    assert taught[1].asked[0].headers["authorization"] == f"Bearer {KEY}"
    files = [path for path in taught[0].rglob("*") if path.is_file()]
    files += tmp_path_factory.getbasetemp().glob("cache*/teacher/*")
    assert [path for path in files if KEY.encode() in path.read_bytes()] == []


def test_the_prompt_and_its_cost_can_be_seen_with_nothing_sent(file, server, branchfit_cli, tmp_path):
    arguments = [*CLASSES, *QUICK, *options(server), "--instructions", "Be kind.", "--out", tmp_path / "run"]
    code, out, errors = branchfit_cli("fit", file, *arguments, "--budget", 50, "--show-prompt")
    assert (code, server.asked, (tmp_path / "run").exists()) == (0, [], False)
    assert "- billing\n" in out and "Be kind." in out and "<text>" in out
    assert re.search(rf"Up to 50 texts will go to 'tutor' at {server.url}. That is about \d,\d00 tokens", errors)


def test_several_labels_are_taught_from_a_second_file_too(tmp_path, server, branchfit_cli):
    texts = [f"{first} {second}" for (first, _), (second, _) in zip(ROWS[:60], ROWS[:60][::-1], strict=True)]
    texts += [f"nothing of note {number}" for number in range(10)]
    file = write_csv(tmp_path / "few.csv", [(texts[0], ";".join(classes_in(texts[0])))])
    more = write_csv(tmp_path / "more.csv", [[text] for text in texts], ["text"])
    server.reply = lambda asked: answer(classes_in(asked.text))
    arguments = [*CLASSES, *QUICK, *options(server), "--task", "multi_label", "--unlabelled", more]
    code, out, errors = branchfit_cli("fit", file, *arguments, "save.report=false", "--out", tmp_path / "run")
    assert code == 0 and "as micro F1" in out, errors
    rows = lines((tmp_path / "run/teacher/labels.jsonl").read_text())
    assert {row["text"]: row["label"] for row in rows} == {text: classes_in(text) for text in texts}
    server.reply = lambda asked: answer([])
    odd = write_csv(
        tmp_path / "odd.csv", [[text] for text in ("cost", "tardy", "cracked", "cheap", "shoddy")], ["text"]
    )
    _, out, _ = branchfit_cli("predict", tmp_path / "run", odd, *options(server, "other"), "--budget", 3)
    assert [line["labels"] for line in lines(out) if line["source"] == "teacher"] == [[]] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name them with --classes"),
        ([*CLASSES, "--text", "body"], "body"),
        ([*CLASSES, "--test", "missing.csv"], "missing.csv"),
        ([*CLASSES, "head.colour=red"], "colour"),
        ([*CLASSES, "data.group=team"], "data.group"),
        ([*CLASSES, "--task", "multi_label", "--blank", "no_label"], "leave out --blank"),
        ([*CLASSES, "--instructions", "caf\udce9"], "--instructions is not valid UTF-8"),
        (["--task", "regression"], "single_label or multi_label"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(file, server, branchfit_cli, arguments, message):
    code, _, errors = branchfit_cli("fit", file, *QUICK, *options(server), *arguments)
    assert (code, server.asked) == (1, [])
    assert message in errors.splitlines()[-1]


def test_another_runs_folder_is_refused_before_anything_is_sent(taught, file, server, branchfit_cli):
    code, _, errors = branchfit_cli("fit", file, *CLASSES, *QUICK, *options(server), "--out", taught[0])
    assert (code, server.asked) == (1, []) and "holds a run with other settings" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--budget", 5], "add --teacher URL"),
        (["--teacher-model", "tutor"], "add --teacher URL"),
        (["--teacher", "", "--teacher-model", "tutor"], "add --teacher URL"),
        (["--teacher", "no address"], "add --teacher-model"),
    ],
)
def test_half_a_teacher_is_refused(file, branchfit_cli, arguments, message):
    code, _, errors = branchfit_cli("fit", file, *CLASSES, *arguments)
    assert code == 1 and message in errors


@pytest.mark.parametrize(
    ("reply", "message"), [(answer("billing"), "teaches nothing"), (completion("Hm."), "the answer is no class")]
)
def test_a_teacher_with_nothing_to_teach_is_named(file, server, branchfit_cli, reply, message):
    server.reply = lambda asked: reply
    code, _, errors = branchfit_cli("fit", file, *CLASSES, *QUICK, *options(server, message), "--budget", 10)
    assert code == 1 and message in errors.splitlines()[-1]


def test_the_cascade_sends_the_least_sure_texts_with_the_runs_own_prompt(taught, tmp_path, server, branchfit_cli):
    texts = [text for text, _ in tickets(30, seed=2)] + [f"a good story {word}" for word in ["one", "two", "it", "was"]]
    file = write_csv(tmp_path / "new.csv", [(at, text) for at, text in enumerate([*texts, ""])], ["id", "text"])
    alone = lines(branchfit_cli("predict", taught[0], file)[1])
    ranked = [sorted(line["probabilities"].values()) for line in alone[:-1]]
    least_sure = sorted(range(len(texts)), key=lambda at: ranked[at][-1] - ranked[at][-2])[:3]
    server.reply = lambda asked: completion("Hm.") if asked.text == texts[least_sure[0]] else answer("quality")
    for _ in range(2):
        code, out, _ = branchfit_cli("predict", taught[0], file, *options(server), "--budget", 3)
        assert code == 0 and sorted(server.texts) == sorted(texts[at] for at in least_sure)
        by_teacher = {"label": "quality", "source": "teacher"}
        expected = [
            line | (by_teacher if at in least_sure[1:] else {"source": "model"}) for at, line in enumerate(alone)
        ]
        assert lines(out) == expected
    messages = server.asked[0].body["messages"]
    assert messages[0] == taught[1].asked[0].body["messages"][0] and len(messages) == 12


def test_the_cascade_never_sends_a_sure_text_and_says_who_answered_in_csv(taught, file, server, branchfit_cli):
    _, out, _ = branchfit_cli("predict", taught[0], file, *options(server, "other"), "--budget", 1000, "--to", "csv")
    assert 0 < len(server.asked) < len(ROWS)
    assert "source" in out.splitlines()[0] and out.count(',"teacher",') == len(server.asked)


def test_after_a_fix_the_same_command_asks_for_the_rest_and_replaces_its_run(file, server, branchfit_cli, tmp_path):
    fit = ["fit", file, *CLASSES, *QUICK, *options(server, "mended"), "--budget", 20, "--out", tmp_path / "run"]
    server.reply = lambda asked: knowing(asked) if len(server.asked) < 15 else error(400, "The prompt is too long")
    assert "The teacher answered 14 of 20 texts" in branchfit_cli(*fit, "--parallel", 1, "save.report=false")[1]
    server.reply = knowing
    assert "The teacher answered 20 of 20 texts" in branchfit_cli(*fit, "save.report=false")[1]
    assert metrics(tmp_path / "run")["train/rows"] == len(set(server.texts)) == 20


@pytest.mark.slow
def test_wandb_gets_agreement_and_no_key(file, server, branchfit_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("BRANCHFIT_TEACHER_KEY", KEY)
    monkeypatch.chdir(tmp_path)
    arguments = [*CLASSES, *QUICK, *options(server, "tracked"), "--budget", 30, "logger=wandb", "save.report=false"]
    with serving(tmp_path) as service:
        code, _, errors = branchfit_cli("fit", file, *arguments)
    assert code == 0, errors
    records = b"".join(service.received)
    assert KEY.encode() not in records
    assert b"validation/agreement" in records and b"validation/accuracy" not in records
    assert [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == []

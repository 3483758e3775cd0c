"""`branchfit fit` and `branchfit.fit`, with tiny encoders in place of the hub's."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml
from support.encoder_zoo import pretrained
from support.runs import TRAIN, metrics, overrides, sample_rows, train, warnings_of, write_csv
from support.tickets import WORDS, ticket_file, tickets

import branchfit
from branchfit.errors import BranchFitError
from branchfit.store import named
from branchfit.store.hub import convert
from branchfit.store.hub.download import DownloadError

SMALL = {"trainer.max_steps": 3, "head.att": [4], "head.agg": [4]}
QUICK = overrides(*(f"{key}={value}" for key, value in SMALL.items()))
GERMAN = [
    (f"{start} {end}", label)
    for start in ("Guten Tag, leider", "Sehr geehrte Damen und Herren, seit gestern", "Ich wundere mich, denn")
    for end, label in [("ist die Rechnung viel zu hoch.", "Zahlung"), ("wartet niemand mehr auf das Paket.", "Versand")]
]


@pytest.fixture(autouse=True)
def tiny_defaults(monkeypatch, tmp_path, tmp_path_factory):
    monkeypatch.setattr(named, "ENGLISH", pretrained(tmp_path_factory, "masked"))
    monkeypatch.setattr(named, "MULTILINGUAL", pretrained(tmp_path_factory, "causal"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fit(branchfit_cli, tmp_path):
    def run(*arguments, out="run"):
        code, summary, messages = branchfit_cli("fit", *arguments[:1], *QUICK, *arguments[1:], "--out", out)
        assert code == 0, messages
        return tmp_path / out, " ".join(summary.split())

    return run


def encoder_of(run):
    return json.loads((run / "run.json").read_bytes())["encoder"]


def test_it_is_train_with_experiment_auto(fit, tmp_path):
    data = write_csv(tmp_path / "rows.csv", sample_rows()[:30])
    run, summary = fit(data)
    trained = train(tmp_path / "train", "experiment=auto", f"data.train={data}", *QUICK)
    assert metrics(run) == metrics(trained)
    assert metrics(run)["validation/rows"] == metrics(run)["train/rows"] == 30
    assert encoder_of(run) == "masked"
    assert yaml.safe_load((run / "config.yaml").read_bytes())["pretrained"] == named.ENGLISH
    for phrase in ("low-rank adapter", "TF-IDF", "More labels should help", "To improve it:"):
        assert phrase in summary


def test_the_readers_options_and_a_partly_labelled_file(fit, tmp_path):
    rows = [(text[:9], text[9:], label if n % 4 else "") for n, (text, label) in enumerate(tickets(40))]
    frame = pd.DataFrame(rows, columns=["Betreff (1)", "a,b", "Rubrik ü"])
    frame.to_csv(tmp_path / "my [rows].txt", index=False, encoding="cp1252", sep=";")
    options = [
        "--text",
        "Betreff (1)",
        "--text",
        "a,b",
        "--label",
        "Rubrik ü",
        "--encoding",
        "cp1252",
        "--format",
        "csv",
    ]
    run, _ = fit("my [rows].txt", *options)
    assert metrics(run)["train/rows"] == 30 and "skipped: 10" in warnings_of(run)
    assert branchfit.load(run).heads == ["Rubrik ü"]


@pytest.mark.parametrize(("english", "german", "chosen"), [(60, 0, "masked"), (0, 6, "causal"), (24, 6, "causal")])
def test_the_encoder_follows_the_language(fit, tmp_path, english, german, chosen):
    run, _ = fit(write_csv(tmp_path / "rows.csv", sample_rows()[:english] + GERMAN[:german]), "data.holdout=0")
    assert encoder_of(run) == chosen


def test_an_english_encoder_on_german_is_warned_of(fit, tmp_path):
    data = write_csv(tmp_path / "rows.csv", GERMAN)
    for name, encoder in {"hub": named.ENGLISH, "bundled": "bundled"}.items():
        run, _ = fit(data, "--pretrained", encoder, "data.holdout=0", out=name)
        assert "does not suit" in warnings_of(run) and "pretrained=auto" in warnings_of(run)


def test_an_encoder_that_cannot_be_had_is_not_replaced(branchfit_cli, monkeypatch):
    def refuse(location):
        raise DownloadError(f"cannot download hf:{location}")

    monkeypatch.setattr(named, "ENGLISH", "hf:owner/absent")
    monkeypatch.setattr(convert, "HubCheckpoint", refuse)
    code, summary, messages = branchfit_cli("fit", TRAIN)
    assert (code, summary) == (1, "") and "owner/absent" in messages and "pretrained=bundled" in messages


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--pretrained", "bundled"], "frozen transformer"),
        (["data.group=other"], "many heads"),
        (["--effort", "quick"], "the effort is quick"),
    ],
)
def test_it_trains_a_head_alone_where_an_adapter_does_not_suit(fit, tmp_path, arguments, reason):
    rows = [(text, label, number // 12) for number, (text, label) in enumerate(tickets(24))]
    _, summary = fit(write_csv(tmp_path / "rows.csv", rows, ("text", "label", "other")), *arguments, "data.holdout=0")
    assert "a head with no adapter" in summary and reason in summary


def test_names_alone_give_a_model_that_says_it_is_unscored(fit, tmp_path, branchfit_cli):
    texts = write_csv(tmp_path / "texts.csv", [row[:1] for row in tickets(60)], ["text"])
    run, summary = fit(texts, "--classes", 'billing, "delivery, late",quality')
    assert branchfit.load(run).labels == ["billing", "delivery, late", "quality"]
    assert "not scored" in warnings_of(run) and "60 unlabelled texts" in summary
    assert not any("accuracy" in key for key in metrics(run))
    assert branchfit_cli("explain", run, "it was late")[0] == 0


def test_descriptions_decide_what_a_name_means(tmp_path):
    (tmp_path / "classes.yaml").write_text("no: late and slow\n007: money paid\n")
    test = write_csv(tmp_path / "test.csv", [("late and slow", "no"), ("money paid", "007")])
    arguments = ["experiment=auto", f"pretrained={named.ENGLISH}", "data.classes=classes.yaml", f"data.test={test}"]
    scores = metrics(train(tmp_path / "run", *arguments, "save.report=true"))
    assert (scores["test/accuracy"], scores["train/rows"]) == (1, 0)


@pytest.mark.parametrize(
    ("labelled", "arguments", "reason"),
    [
        (False, [], "no column 'label'"),
        (False, ["--classes", "0,1"], "mean nothing"),
        (False, ["--classes", "billing"], "two classes or more"),
        (False, ["--classes", "late,late"], "twice"),
        (False, ["--classes", "absent.yaml"], "no file is at"),
        (False, ["--classes", "late,paid", "--task", "multi_label"], "label some rows"),
        (False, ["--classes", "late,paid", "head=branching"], "experiment=auto"),
        (True, ["--classes", "billing,delivery", "--label", "lable"], "no column 'lable'"),
        (True, ["--classes", "billing,delivery"], "'quality' is not in data.classes"),
        (True, ["--classes", "late,paid", "--task", "regression"], "no classes"),
    ],
)
def test_a_mistake_gets_one_line(branchfit_cli, tmp_path, labelled, arguments, reason):
    data = ticket_file(tmp_path) if labelled else write_csv(tmp_path / "texts.csv", [["late"]], ["text"])
    code, summary, messages = branchfit_cli("fit", data, *arguments)
    assert (code, summary) == (1, "") and reason in messages.splitlines()[-1]
    assert not (tmp_path / "runs").exists()


def test_classes_with_no_row_to_train_or_score_on_are_named(fit, tmp_path):
    test = write_csv(tmp_path / "test.csv", [row for row in tickets(9, seed=5) if row[1] != "quality"])
    run, _ = fit(ticket_file(tmp_path), "--test", test, "--classes", ",".join([*WORDS, "returns"]), "data.holdout=0")
    assert "no training row has the class 'returns'" in warnings_of(run)
    assert "no test row has the class 'quality'" in warnings_of(run)


def test_python_gives_a_classifier_with_scores_that_saves(tmp_path):
    texts, labels = map(list, zip(*tickets(60), strict=True))
    model = branchfit.fit(pd.Series(texts), pd.Series([None] * 6 + labels[6:], dtype="string"), settings=SMALL)
    assert model.scores["train/rows"] == 54 and model.scores["validation/accuracy"] > 0.8
    assert model.predict(texts[:6]) == labels[:6]
    probabilities = model.save(tmp_path / "model").predict_proba(texts)
    np.testing.assert_array_equal(branchfit.load(tmp_path / "model").predict_proba(texts), probabilities)


def test_python_takes_lists_of_labels_and_names_alone():
    texts, labels = zip(*tickets(30), strict=True)
    quick = SMALL | {"data.holdout": 0}
    several = branchfit.fit(texts, [None, [], *({label, "any"} for label in labels[2:])], settings=quick)
    assert several.scores["train/rows"] == 29 and isinstance(several.predict(["late"])[0], list)
    assert branchfit.fit(texts, classes={"a": "late", "b": "money"}, settings=quick).labels == ["a", "b"]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ((["a", "b"], ["x"]), "2 texts and 1 labels"),
        ((["a"], [None]), "no text has a label"),
        (("a", ["x"]), "list of texts"),
    ],
)
def test_python_names_a_mistake(arguments, reason):
    with pytest.raises(BranchFitError, match=reason):
        branchfit.fit(*arguments)


def test_labels_under_another_name_are_not_dropped_in_silence(branchfit_cli, tmp_path):
    data = write_csv(tmp_path / "rows.csv", tickets(9), ("text", "category"))
    assert "If 'category' holds them" in branchfit_cli("fit", data, "--classes", ",".join(WORDS), *QUICK)[2]


def test_mostly_empty_label_lists_are_queried(fit, tmp_path):
    rows = [(text, "[]" if n > 5 else label) for n, (text, label) in enumerate(tickets(20))]
    run, _ = fit(write_csv(tmp_path / "rows.csv", rows), "--task", "multi_label", "data.holdout=0")
    assert "14 training rows say that no label applies" in warnings_of(run)


def test_one_row_a_class_gives_a_model_and_no_false_score(fit, tmp_path):
    run, _ = fit(ticket_file(tmp_path, 3))
    assert "validation/accuracy" not in metrics(run) and "only one row has the class" in warnings_of(run)
    assert branchfit.load(run).predict([text for text, _ in tickets(3)]) == list(WORDS)


def test_identical_texts_make_the_model_sure_of_nothing(fit, tmp_path):
    run, _ = fit(write_csv(tmp_path / "rows.csv", [("the money", "billing")] * 5 + [("the money", "delivery")] * 2))
    assert branchfit.load(run).predict_proba(["a late film", "good"]).max() < 0.95
    assert "does not suit" not in warnings_of(run)


def test_blank_label_cells_are_unlabelled_unless_the_user_says(fit, branchfit_cli, tmp_path):
    data = write_csv(
        tmp_path / "rows.csv", [(text, "" if n < 5 else label) for n, (text, label) in enumerate(tickets(20))]
    )
    run, _ = fit(data, "--task", "multi_label", "--blank", "no_label", "--test", data, "data.holdout=0")
    assert metrics(run)["test/rows"] == 20
    code, _, messages = branchfit_cli("fit", data, "--blank", "no_label")
    assert code == 1 and "add --task multi_label" in messages


def test_it_first_estimates_the_time_and_the_best_effort_takes_the_larger_encoder(
    tmp_path, tmp_path_factory, monkeypatch, branchfit_cli
):
    monkeypatch.setitem(named.LARGER, named.ENGLISH, pretrained(tmp_path_factory, "headless"))
    rows = write_csv(tmp_path / "rows.csv", sample_rows()[:12])
    code, summary, messages = branchfit_cli("fit", rows, *QUICK, "data.holdout=0", "--effort", "best")
    assert code == 0 and "Encoder: headless" in summary
    assert messages.index("This should take about") < messages.index("12 train rows")


def test_with_thousands_of_rows_one_hold_out_takes_the_place_of_folds(fit, tmp_path, monkeypatch):
    monkeypatch.setattr("branchfit.core.planning.head_plans.MANY_ROWS", 50)
    scores = metrics(fit(ticket_file(tmp_path, 60))[0])
    assert (scores["train/rows"], scores["validation/rows"]) == (54, 6) and "validation/folds" not in scores


@pytest.mark.parametrize(
    ("head", "kind"), [([], "hybrid"), (["head=branching"], "branching"), (["head.att=[4]"], "branching")]
)
def test_with_many_classes_trains_default_head_is_hybrid(tmp_path, tiny_lm, monkeypatch, head, kind):
    monkeypatch.setattr("branchfit.core.planning.automatic.VERY_MANY_CLASSES", 2)
    run = train(tmp_path / "run", f"data.train={ticket_file(tmp_path)}", f"pretrained={tiny_lm}", "baselines=[]", *head)
    stored = yaml.safe_load((run / "config.yaml").read_bytes())["head"]
    assert stored["kind"] == kind and "optional" not in stored

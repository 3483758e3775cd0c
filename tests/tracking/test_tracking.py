"""W&B's real client, against a stand-in for its service."""

import csv
import json
import re
import runpy
import shutil
import subprocess
import sys

import pytest
import wandb
from support.encoder_zoo import pretrained
from support.runs import ROOT, SHORT_LM, TEST, TINY_ENCODER, metrics, sample_rows, train, write_csv
from support.wandb_stand_in import serving

import branchfit
from branchfit.errors import BranchFitError
from branchfit.evaluation.baselines import Tfidf
from branchfit.experiments.sweep.file import read_sweep
from branchfit.run.stop import Stopped
from branchfit.settings.compose import compose_settings
from branchfit.tracking.tracker import CsvTracker
from branchfit.tracking.wandb.privacy import MOST_HEADS, MetricNames, shared_settings
from branchfit.training.runner import Run

WANDB = "logger=wandb"
WITH_TEXT = "logger.with_text=true"
FEW_ROWS = ["data.sample=60", "data.test_sample=20", "data.folds=null"]


@pytest.fixture(autouse=True)
def no_tfidf(monkeypatch):
    """The baseline would take most of each run's time."""
    monkeypatch.setattr(Tfidf, "fit", lambda self, plan, splits, curve: (plan.task, {}, {}))


@pytest.fixture
def service(tmp_path):
    with serving(tmp_path) as server:
        yield server


def run_id(run):
    return json.loads((run / "run.json").read_text())["id"]


def local_history(run, metric):
    with (run / "history.csv").open() as file:
        return [(int(row["step"]), float(row["value"])) for row in csv.DictReader(file) if row["metric"] == metric]


def logged(service, run, metric):
    return [(row["_step"], row[metric]) for row in service.runs[run_id(run)].history if metric in row]


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """The three stages, logged to one project, and its dashboard."""
    home = tmp_path_factory.mktemp("chain")
    with serving(home) as server, pytest.MonkeyPatch.context() as patch:
        lm = train(home / "lm", "stage=pretrain", *TINY_ENCODER, *SHORT_LM, WANDB, WITH_TEXT)
        domain = train(home / "domain", "stage=finetune", f"pretrained={lm}", *SHORT_LM, WANDB, WITH_TEXT)
        moved = shutil.copytree(domain / "model", home / "moved")
        classifier = train(home / "triage", f"pretrained={moved}", "layers=mix", "save.report=true", WANDB, WITH_TEXT)
        adapter = ["head=hybrid", "schedule=adapter", "schedule.adapter.steps=2", *FEW_ROWS]
        train(
            home / "adapted",
            f"pretrained={pretrained(tmp_path_factory, 'masked')}",
            *adapter,
            WANDB,
            WITH_TEXT,
            "logger.artifacts=false",
        )
        patch.setattr(sys, "argv", ["dashboard.py", "team/branchfit"])
        runpy.run_path(str(ROOT / "sweeps/dashboard.py"), run_name="__main__")
    return server, {"pretrain": lm, "finetune": domain, "classifier": classifier}


def test_wandb_gets_each_stages_settings_curves_and_scores(chain):
    service, runs = chain
    for stage, folder in runs.items():
        run = service.runs[run_id(folder)]
        assert (run.variables["jobType"], run.variables["project"], run.endings) == (stage, "branchfit", [0])
        assert run.config["trainer"]["max_steps"] == 8
        for metric in ("train/loss", "validation/loss", "train/tokens_per_second"):
            assert logged(service, folder, metric) == local_history(folder, metric)
        assert [step for step, _ in logged(service, folder, "validation/loss")] == [0, 4, 8]
        assert {key: run.summary[key] for key in metrics(folder)} == pytest.approx(metrics(folder))


def test_the_charts_show_what_the_saved_model_does(chain):
    service, runs = chain
    name, rows = run_id(runs["classifier"]), sample_rows(TEST)
    model = branchfit.load(runs["classifier"], precision="fp32")
    texts = [text for text, _ in rows]
    outcomes = [(truth, decided) for (_, truth), decided in zip(rows, model.predict(texts), strict=True)]
    confusion = service.table(name, "test/confusion_matrix_table")
    assert {(cell["Actual"], cell["Predicted"]): cell["nPredictions"] for cell in confusion} == {
        (truth, decided): outcomes.count((truth, decided)) for truth in model.labels for decided in model.labels
    }
    for label in model.labels:
        last = [point for point in service.table(name, "test/pr_curves_table") if point["class"] == label][-1]
        assert (last["recall"], last["precision"]) == (
            1,
            pytest.approx([row[1] for row in rows].count(label) / len(rows)),
        )
    confidence = model.predict_proba(texts).max(1)
    wrong = [index for index, (truth, decided) in enumerate(outcomes) if truth != decided]
    worst, shown = max(wrong, key=confidence.__getitem__), service.table(name, "test/mistakes")[0]
    assert (shown["text"], shown["truth"], shown["predicted"]) == (texts[worst], *outcomes[worst])
    report = service.files[f"/files/{name}/{service.runs[name].summary['report']['path']}"]
    assert report == (runs["classifier"] / "report.html").read_bytes()


def test_each_stage_uses_the_artifact_of_the_one_before_even_from_a_moved_folder(chain):
    service, runs = chain
    models = {
        artifact["runName"]: artifact for artifact in service.artifacts if artifact["artifactTypeName"] == "model"
    }
    assert len(models) == len(runs), "the run with logger.artifacts=false sends none"
    made = [models[run_id(folder)] for folder in runs.values()]
    names = [artifact["artifactCollectionName"] for artifact in made]
    assert [service.runs[run_id(folder)].used for folder in runs.values()] == [[], names[:1], names[1:2]]
    for artifact, folder in zip(made, runs.values(), strict=True):
        saved = [path.relative_to(folder / "model") for path in (folder / "model").rglob("*") if path.is_file()]
        assert artifact["committed"] and set(artifact["files"]) == {path.as_posix() for path in saved}


def test_every_metric_that_a_shipped_sweep_names_is_logged_by_its_stage(chain):
    service, runs = chain
    files = sorted((ROOT / "sweeps").glob("*.yaml"))
    assert {"pretrain", "finetune", "classifier", "head"} <= {path.stem for path in files}
    for path in files:
        sweep = read_sweep(path)
        folder = runs[dict(override.split("=") for override in sweep.overrides)["stage"]]
        # One before training, and one for each of the two validations.
        assert len(service.runs[run_id(folder)].values(sweep.metric.name)) == 3
        assert sweep.metric.name in metrics(folder)


def test_every_metric_that_the_dashboard_names_is_logged(chain):
    service, _ = chain
    known = {key for run in service.runs.values() for key in run.summary}
    sections = json.loads(service.views[0]["spec"])["section"]["panelBankConfig"]["sections"]
    panels = [panel for section in sections for panel in section["panels"]]
    assert len(panels) > 20
    for panel in panels:
        config = panel["config"]
        if pattern := config.get("metricRegex"):
            assert any(re.search(pattern, key) for key in known), pattern
            continue
        tables = re.findall(r'"(?:value|val)": "(\w+/\w+)"', json.dumps(config))
        named = [
            *config.get("metrics", ()),
            *config.get("mediaKeys", ()),
            *tables,
            *filter(None, [config.get("targetKey")]),
        ]
        assert named and set(named) <= known, panel


def test_a_stopped_run_goes_on_as_the_same_run_with_each_step_once(tmp_path, service, capfd, tiny_lm):
    arguments = [f"pretrained={tiny_lm}", *FEW_ROWS, "schedule.cache_states=false"]
    # Its first step is not logged to W&B, and its third is done twice, as after a kill.
    for extra in ([], [WANDB], [WANDB]):
        with pytest.raises(Stopped):
            train(tmp_path / "run", *arguments, *extra, "trainer.max_time=0.001")
    max((tmp_path / "run/checkpoints").iterdir()).unlink()
    run = train(tmp_path / "run", *arguments, WANDB)
    assert list(service.runs) == [run_id(run)]
    assert service.runs[run_id(run)].endings == ["preempting", 75, "preempting", 75, 0]
    assert logged(service, run, "train/loss") == local_history(run, "train/loss")
    assert [step for step, _ in logged(service, run, "train/loss")] == list(range(1, 9))
    assert "WARNING" not in capfd.readouterr().err


def test_an_offline_run_needs_no_login_and_syncs_later(tmp_path, service, monkeypatch, tiny_lm):
    with monkeypatch.context() as patch:
        patch.delenv("WANDB_API_KEY")
        arguments = [f"pretrained={tiny_lm}", *FEW_ROWS, WANDB, "logger.offline=true", "schedule.cache_states=false"]
        arguments.append(WITH_TEXT)
        with pytest.raises(Stopped):
            train(tmp_path / "run", *arguments, "trainer.max_time=0.001")
        run = train(tmp_path / "run", *arguments)
        wandb.teardown()
    assert service.received == []
    done = subprocess.run([sys.executable, "-m", "wandb", "sync", run / "wandb/latest-run"], cwd=tmp_path, timeout=300)
    assert done.returncode == 0
    assert logged(service, run, "train/loss") == local_history(run, "train/loss")
    assert service.runs[run_id(run)].summary["test/accuracy"] == pytest.approx(metrics(run)["test/accuracy"])
    assert [artifact["committed"] for artifact in service.artifacts if artifact["artifactTypeName"] == "model"] == [
        True
    ]


@pytest.mark.parametrize("private", [True, False])
def test_one_switch_keeps_texts_labels_columns_and_paths_out(tmp_path, service, monkeypatch, tiny_lm, private):
    rows = [(f"zqtext {text}", f"zqlabel{label}") for text, label in sample_rows()[:80]]
    (home := tmp_path / "zqhome").mkdir()
    data = write_csv(home / "zqfile.csv", rows, ("zqcolumn", "zqhead"))
    arguments = [
        f"pretrained={shutil.copytree(tiny_lm, home / 'zqencoder')}",
        f"data.train={data}",
        f"data.test={data}",
    ]
    arguments += ["data.text=zqcolumn", "data.label=zqhead", f"task.positive_label={rows[0][1]}", "save.name=zqname"]
    arguments += [
        f"task.class_weights={{{rows[0][1]}:2}}",
        "save.report=true",
        WANDB,
        "logger.private=true" if private else WITH_TEXT,
    ]
    monkeypatch.chdir(home)
    monkeypatch.setattr(sys, "argv", [str(home / "zqscript.py"), "zqargument"])
    monkeypatch.setattr(CsvTracker, "finish", lambda *_: print("zqconsole", file=sys.stderr, flush=True))
    run = train(home / "zqout", *arguments)
    sent = b"\n".join(service.received)
    canaries = ["text", "label", "home", "file", "column", "head", "encoder", "name", "argument", "console", "out"]
    assert [word for word in canaries if b"zq" + word.encode() in sent] == ([] if private else canaries)
    assert service.runs[run_id(run)].summary["test/accuracy"] == pytest.approx(metrics(run)["test/accuracy"])
    if private:
        assert b"zqscript" not in sent and "model" not in [item["artifactTypeName"] for item in service.artifacts]
        classes = {cell["Actual"] for cell in service.table(run_id(run), "test/confusion_matrix_table")}
        assert classes == {"class 0", "class 1"}


@pytest.mark.parametrize(
    ("arguments", "charts"),
    [
        (["data.label=[zqa,zqb]"], ["heads", "test/head_0/confusion_matrix_table", "test/head_1/pr_curves_table"]),
        (["task=multi_label", "data.label=[zqa,zqb]"], ["test/pr_curves_table"]),
        (["task=regression", "data.label=zqa"], []),
    ],
    ids=["heads", "multi_label", "regression"],
)
def test_other_tasks_and_several_heads_are_logged_in_private(tmp_path, service, caplog, tiny_lm, arguments, charts):
    rows = [(text, index % 2, index // 2 % 2) for index, (text, _) in enumerate(sample_rows()[:40])]
    data = write_csv(tmp_path / "rows.csv", rows, ("text", "zqa", "zqb"))
    arguments = [f"pretrained={tiny_lm}", f"data.train={data}", f"data.test={data}", "data.folds=null", *arguments]
    run = train(tmp_path / "run", *arguments, WANDB, "logger.private=true")
    assert not re.search(b"zq[ab]\\b", b"\n".join(service.received)) and "W&B did not" not in caplog.text
    assert service.runs[run_id(run)].summary["test/loss"] == metrics(run)["test/loss"]
    assert all(service.table(run_id(run), key) for key in charts)


def test_private_settings_keep_numbers_and_the_schemas_own_words():
    shared = shared_settings(compose_settings([WANDB, "logger.private=true", "data.train=mine.csv", "head.agg=[7,3]"]))
    assert (shared["stage"], shared["head"]["kind"], shared["head"]["agg"]) == ("classifier", "branching", [7, 3])
    assert (shared["data"]["train"], shared["data"]["test"]) == ("(private)", None)


def test_private_and_with_text_are_refused_together():
    with pytest.raises(BranchFitError, match="sends only numbers"):
        compose_settings([WANDB, "logger.private=true", WITH_TEXT])


def test_heads_are_numbered_in_private_and_bounded_in_number():
    row = {
        "step": 1,
        "lr/group_0": 0.1,
        "tfidf/test/accuracy": 0.2,
        "test/a/b/accuracy": 0.3,
        "tfidf/test/ann/loss": 0.4,
    }
    assert MetricNames(private=False).shared(row) == row
    assert list(MetricNames(private=True).shared(row)) == [
        *list(row)[:3],
        "test/head_0/accuracy",
        "tfidf/test/head_1/loss",
    ]
    assert len(MetricNames(private=False).shared({f"test/user {n}/accuracy": 1 for n in range(2000)})) == MOST_HEADS


def test_training_goes_on_when_wandb_goes_away(tmp_path, service, monkeypatch, caplog, tiny_lm):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "1")
    monkeypatch.setattr(CsvTracker, "log", lambda _, row: row["step"] == 3 and service.go_away())
    run = train(tmp_path / "run", f"pretrained={tiny_lm}", *FEW_ROWS, WANDB)
    assert service.runs[run_id(run)].endings == [] and "send the rest with wandb sync" in caplog.text
    assert metrics(run) == metrics(train(tmp_path / "alone", f"pretrained={tiny_lm}", *FEW_ROWS))


def test_a_run_that_cannot_reach_wandb_is_logged_offline(tmp_path, service, monkeypatch, caplog, tiny_lm):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "1")
    monkeypatch.setenv("WANDB__DISABLE_VIEWER", "true")
    service.go_away()
    run = train(tmp_path / "run", f"pretrained={tiny_lm}", *FEW_ROWS, WANDB)
    assert "so it is logged offline" in caplog.text
    assert (run / "wandb/latest-run").resolve().name.startswith("offline-run-")
    assert "test/accuracy" in metrics(run)


def test_a_missing_login_is_named_before_the_data_is_read(tmp_path, service, monkeypatch, tiny_lm):
    monkeypatch.delenv("WANDB_API_KEY")
    monkeypatch.setattr(Run, "prepare", None)
    with pytest.raises(BranchFitError, match=r"no login: run `wandb login`.*logger\.offline=true"):
        train(tmp_path / "run", f"pretrained={tiny_lm}", WANDB)
    assert not (tmp_path / "run").exists()


def test_a_rejected_key_is_named_before_training(tmp_path, service, monkeypatch, tiny_lm):
    monkeypatch.setenv("WANDB_API_KEY", "x" * 40)
    with pytest.raises(BranchFitError, match=r"W&B refused this run .*`wandb login`"):
        train(tmp_path / "run", f"pretrained={tiny_lm}", *FEW_ROWS, WANDB)
    assert not (tmp_path / "run/checkpoints").exists()

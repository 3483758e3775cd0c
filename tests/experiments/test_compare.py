import json
import re
import signal

import numpy as np
import pytest
import yaml
from filelock import FileLock
from scipy import stats
from support.runs import ROOT, TEST, TRAIN, metrics, overrides
from support.wandb_stand_in import serving

from branchfit.evaluation.baselines import MeanPool, Tfidf
from branchfit.experiments.compare.comparison import Cell, Comparison
from branchfit.experiments.compare.paired import results
from branchfit.nn.readout import Readout
from branchfit.run.stop import Stop
from branchfit.training.classifier.stage import ClassifierStage

ODD = "<b>[red]zoë</b>"
SMALL = {"labels": 30, "seeds": 2, "configurations": {"concat": "head=concat", ODD: None}}


@pytest.fixture(autouse=True)
def quick_baselines(monkeypatch):
    for baseline in (MeanPool, Tfidf):
        monkeypatch.setattr(baseline, "Cs", (10,))


@pytest.fixture
def written(tmp_path, tiny_lm):
    """Writes a file, and gives it with the overrides that keep its runs small."""

    def write(**entries):
        (path := tmp_path / "heads.yaml").write_text(yaml.safe_dump(SMALL | entries, sort_keys=False))
        small = ["data.folds=null", "data.holdout=0.3", "data.test_sample=40", "trainer.max_steps=4"]
        return path, *overrides(f"pretrained={tiny_lm}", f"out={tmp_path / 'out'}", *small)

    return write


def test_every_configuration_meets_the_same_samples_and_keeps_its_best_on_validation(tmp_path, written, branchfit_cli):
    path, *words = written(labels=[30, "all"], tune=["schedule.lr=0.0001", "schedule.lr=0.05"])
    code, out, _ = branchfit_cli("compare", path, *words)
    assert code == 0 and ODD in out and "(TF-IDF)" in out and "(mean pooling)" in out
    comparison = Comparison(path, words)
    rows = json.loads((tmp_path / "out/heads.json").read_bytes())["results"]
    assert [row["name"] for row in rows] == ["concat", ODD, "(TF-IDF)", "(mean pooling)"] * 2
    for row in (row for row in rows if row["name"] in SMALL["configurations"]):
        for seed, score in row["by_seed"].items():
            runs = [comparison.run_folder(Cell(row["name"], row["labels"], int(seed), at)).path for at in (0, 1)]
            assert score == min(map(metrics, runs), key=lambda found: found["validation/loss"])["test/accuracy"]
            config = yaml.safe_load((runs[0] / "config.yaml").read_bytes())
            assert (config["seed"], config["data"]["sample"] or "all") == (int(seed), row["labels"])
    assert comparison.all_labels() == 400
    page = (tmp_path / "out/heads.html").read_text(encoding="utf-8")
    assert page.count("<img") == 3 and "Learning curve" in page and "<b>" not in page


def test_it_resumes_shares_its_cache_and_leaves_a_held_run_to_its_owner(tmp_path, written, branchfit_cli, encoded):
    path, *words = *written(), f"cache={tmp_path / 'cache'}"
    held = Comparison(path, words).run_folder(Cell("concat", 30, 1, 0))
    held.path.parent.mkdir(parents=True)
    with FileLock(held.path.parent / f".{held.name}.lock"):
        code, out, error = branchfit_cli("compare", path, *words)
    assert code == 0 and "another process: 1" in error and re.search(r"concat +1 ", out)
    assert 70 <= len(encoded) <= 100
    assert "Run " not in branchfit_cli("compare", path, "--show", *words)[2]
    _, out, error = branchfit_cli("compare", path, *words)
    assert error.count("Run ") == 1 and re.search(r"concat +2 ", out)


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs SIGUSR1")
def test_slurms_warning_after_a_runs_last_step_stops_before_the_next(tmp_path, written, branchfit_cli, monkeypatch):
    monkeypatch.setattr(ClassifierStage, "calibrate", lambda stage: signal.raise_signal(signal.SIGUSR1))
    code, _, error = branchfit_cli("compare", *written(), "baselines=[]")
    assert code == Stop.REQUEUE.exit_code and error.count("Run 1") == 1 and "Run 2" not in error
    [finished] = (tmp_path / "out/runs").glob("*/metrics.json")
    assert "tfidf" not in finished.read_text()


def test_differences_are_paired():
    random = np.random.default_rng(0)
    first = random.uniform(0.7, 0.9, 8)
    second = first + random.normal(0.02, 0.003, 8)
    _, row = results({100: {"a": dict(enumerate(first)), "b": dict(enumerate(second))}}, "accuracy")
    low, high = stats.ttest_rel(second, first).confidence_interval()
    assert (row.difference.mean - row.difference.margin, sum(row.difference)) == pytest.approx((low, high))
    assert row.fewer_errors == pytest.approx(1 - (1 - second.mean()) / (1 - first.mean()))
    assert results({"all": {"a": {0: 0.5}}}, "r2")[0].score == (0.5, None)


@pytest.mark.parametrize(
    ("entries", "more", "message"),
    [
        ({"configurations": {"a": "head=cat"}}, [], "in 'a': head=cat is unknown"),
        ({"configurations": {"a": None, "b": "data.label=text"}}, [], "'b' has its own data.label"),
        ({"configurations": {"a": None, "b": "layers.index=1", "c": "seed=1"}}, [], "write it under seeds"),
        ({"tune": ["head=no_att"]}, [], "head stands in a configuration and in tune"),
        ({"tune": [None, "schedule.lr=1"]}, ["data.holdout=0"], "needs a data.holdout"),
        ({"seeds": [1, 1]}, [], "lists a value twice"),
        ({"seeds": 20240101}, [], "over the limit"),
        ({"metric": "r2"}, [], "metric 'r2' is unknown"),
        ({}, ["--metric", "f2"], "metric 'f2' is unknown"),
        ({"label": 5}, [], "label is not a known setting"),
        ({}, ["head=no_att"], "head is what this comparison varies"),
        ({}, [f"data.train={TRAIN}"], "give data.test"),
    ],
)
def test_a_mistake_is_named_before_any_training(tmp_path, written, branchfit_cli, entries, more, message):
    code, _, error = branchfit_cli("compare", *written(**entries), *more)
    assert (code, len(error.splitlines())) == (1, 1) and message in error
    assert not (tmp_path / "out").exists()


def test_a_name_that_stands_twice_is_refused(tmp_path, branchfit_cli):
    (path := tmp_path / "twice.yaml").write_text("configurations:\n  a: head=concat\n  a: head=no_att\n")
    assert "'a' stands twice, the second time at line 3" in branchfit_cli("compare", path)[2]


def test_the_command_line_replaces_labels_and_seeds(written):
    path, *words = written()
    file = Comparison(path, [*words, "data.sample=12", "seed=7"], seeds=2).file
    assert (file.labels, file.seeds) == ((12,), (7, 8))


@pytest.mark.parametrize("path", sorted((ROOT / "sweeps/comparisons").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_comparison_composes(path):
    comparison = Comparison(path, [f"data.train={TRAIN}", f"data.test={TEST}"])
    assert len(list(comparison.cells())) >= 5


def test_the_narrow_head_has_85_percent_fewer_parameters_than_concat():
    settings = Comparison(ROOT / "sweeps/comparisons/branches.yaml", [])._settings
    narrow, concat = (
        sum(weight.numel() for weight in Readout(own.layers, own.head, [256], 2).parameters())
        for own in (settings["85% smaller than concat", 0], settings["concat", 0])
    )
    assert 0.14 < narrow / concat <= 0.15


@pytest.mark.parametrize("private", [False, True])
def test_wandb_gets_the_table(tmp_path, written, branchfit_cli, private):
    with serving(tmp_path) as service:
        more = ["logger=wandb", f"logger.private={private}", "--seeds", 1]
        assert branchfit_cli("compare", *written(configurations={ODD: None}), *more)[0] == 0
        table = service.table(list(service.runs)[-1], "comparison")
    assert ("zoë" in str(table)) != private and "difference_margin" in str(table)

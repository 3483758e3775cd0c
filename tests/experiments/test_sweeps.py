"""`branchfit sweep`, and `branchfit train` as a W&B agent starts it."""

import os
import shlex
import signal
from pathlib import Path

import pytest
import yaml
from filelock import FileLock
from optuna.trial import TrialState
from support.encoder_zoo import pretrained
from support.runs import ROOT, SHORT_LM, TINY_ENCODER, metrics, overrides
from support.wandb_stand_in import serving
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from branchfit.errors import BranchFitError
from branchfit.evaluation.baselines import Tfidf
from branchfit.experiments.sweep.file import read_sweep
from branchfit.experiments.sweep.search import Search
from branchfit.features.states import LiveStates
from branchfit.settings.compose import compose_settings
from branchfit.tracking.tracker import CsvTracker

SHIPPED = sorted((ROOT / "sweeps").glob("*.yaml"))
LOSS = {"name": "validation/loss"}
RATES = {"schedule.lr": {"values": [0.00001, 0.02, 0.001]}}


@pytest.fixture(autouse=True)
def no_tfidf(monkeypatch):
    """The baseline would take most of each trial's time."""
    monkeypatch.setattr(Tfidf, "fit", lambda self, plan, splits, curve: (plan.task, {}, {}))


@pytest.fixture
def common(tmp_path, tiny_lm):
    return overrides(
        f"pretrained={tiny_lm}", "data.sample=60", "data.holdout=0.3", "data.folds=null", f"out={tmp_path / 'out'}"
    )


@pytest.fixture
def sweep_file(tmp_path):
    def write(**entries):
        path = tmp_path / "sweep.yaml"
        path.write_text(yaml.safe_dump({"method": "grid", "metric": LOSS, "parameters": RATES} | entries))
        return path

    return write


def states(search):
    return [trial.state.name for trial in search.trials()]


def as_an_agent_spells(parameters):
    arguments = {"args": {key: {"value": value} for key, value in parameters.items()}}
    return create_sweep_command_args(arguments)["args_no_hyphens"]


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_every_value_of_a_shipped_sweep_composes_and_a_trial_runs(
    tmp_path, tmp_path_factory, monkeypatch, tiny_lm, path
):
    monkeypatch.chdir(tmp_path)
    sweep, encoder = read_sweep(path), pretrained(tmp_path_factory, "masked") if path.stem == "adapter" else tiny_lm
    start = TINY_ENCODER if path.stem == "pretrain" else [f"pretrained={encoder}"]
    data = ["data.sample=40", "data.folds=null"] if "stage=classifier" in sweep.overrides else SHORT_LM[:1]
    search = Search(Path(path.stem), overrides(*start, *data, "trainer.max_steps=2", f"out={tmp_path}"))
    search.run(1)
    (trial,) = search.trials()
    assert trial.value == metrics(search.trial_folder(0))[sweep.metric.name]
    assert [word.partition("=")[0] for word in trial.user_attrs["chosen"]] == list(sweep.parameters)


def test_a_sweep_ends_with_a_ranking_and_a_command_that_repeats_its_best_trial(
    tmp_path, monkeypatch, branchfit_cli, sweep_file, common
):
    monkeypatch.chdir(tmp_path)
    path = sweep_file(command=["${env}", "python", "train.py", "head.agg=[7,3]", "${args_no_hyphens}"])
    code, printed, _ = branchfit_cli("sweep", path, *common)
    folders = sorted((tmp_path / "out").glob("trial-*"))
    losses = [metrics(folder)["validation/loss"] for folder in folders]
    assert code == 0 and "3 finished" in printed and len(set(losses)) == 3
    rows = [line.split()[:3] for line in printed.splitlines() if "schedule.lr" in line and "Next" not in line]
    assert rows == [[str(rank), str(losses.index(loss)), f"{loss:.4f}"] for rank, loss in enumerate(sorted(losses), 1)]
    for folder in folders:
        assert not (folder / "model/encoder").exists() and not [key for key in metrics(folder) if "test" in key]

    assert "head.agg=[7,3]" in printed
    assert branchfit_cli(*shlex.split(printed.rpartition("Next: branchfit ")[2]))[0] == 0
    (best,) = (tmp_path / "runs").iterdir()
    assert metrics(best)["validation/loss"] == pytest.approx(min(losses), abs=1e-4)
    assert "test/accuracy" in metrics(best) and (best / "model/encoder").is_dir()
    assert branchfit_cli("sweep", path, *common)[:2] == (0, printed)


def test_trials_share_the_state_cache(tmp_path, monkeypatch, sweep_file, common):
    search = Search(sweep_file(), [*common, f"cache={tmp_path / 'cache'}"])
    search.run(1)
    assert list((tmp_path / "cache/states").rglob("*.states"))
    monkeypatch.setattr(LiveStates, "forward", None)
    search.run(None)
    assert states(search) == ["COMPLETE"] * 3


def test_a_trial_that_falls_behind_is_pruned_and_is_no_failure(branchfit_cli, tmp_path, tiny_lm, sweep_file):
    path = sweep_file(
        parameters={"schedule.lr": {"values": [0.0000001, 0.1]}},
        metric={"name": "validation/perplexity"},
        early_terminate={"type": "hyperband", "min_iter": 2, "eta": 2},
    )
    given = overrides("stage=finetune", f"pretrained={tiny_lm}", *SHORT_LM, "trainer.validations=4", f"out={tmp_path}")
    code, printed, errors = branchfit_cli("sweep", path, *given)
    assert code == 0 and "1 finished, 1 pruned" in printed and "resume" not in errors
    (pruned,) = tmp_path.glob("trial-001-*")
    # The second validation of four comes at step 4 of 8, and the ranks agree to stop a step later.
    assert max((pruned / "checkpoints").iterdir()).stem == "step-000000005"


def test_an_interrupted_trial_is_resumed_unless_another_process_holds_it(
    branchfit_cli, monkeypatch, caplog, sweep_file, common
):
    path = sweep_file()
    with monkeypatch.context() as patch:
        patch.setattr(CsvTracker, "log", lambda _, row: row["step"] == 3 and signal.raise_signal(signal.SIGINT))
        code, printed, _ = branchfit_cli("sweep", path, *common)
    assert code == 130 and "1 unfinished" in printed
    search = Search(path, common)
    with FileLock(next(search.folder.glob("*.journal")).with_name(f".{search.name[-6:]}-0.lock")):
        search.run(1)
    assert states(search) == ["RUNNING", "COMPLETE"]
    assert "Resuming at step 4 " in branchfit_cli("sweep", path, "--trials", 1, *common)[2]
    assert states(search) == ["COMPLETE", "COMPLETE"]


def test_a_failed_trial_is_passed_over_and_three_in_a_row_end_the_sweep(sweep_file, common):
    search = Search(sweep_file(parameters={"layers.index": {"values": [1, 9, 2, 8, 7, 6, 3]}}), common)
    with pytest.raises(BranchFitError, match="3 trials in a row failed"):
        search.run(None)
    assert states(search) == ["COMPLETE", "FAIL", "COMPLETE", "FAIL", "FAIL", "FAIL"]


def test_the_search_stays_in_its_ranges_and_closes_in_on_the_best(monkeypatch, sweep_file, common):
    parameters = {
        "schedule": {"parameters": {"lr": {"distribution": "log_uniform_values", "min": "1e-4", "max": 1}}},
        "schedule.batch_size": {"distribution": "q_log_uniform_values", "min": 8, "max": 64, "q": 8},
        "seed": {"min": 1, "max": 3},
        "schedule.drop_mult": {"min": 0.0, "max": 2.0},
    }
    search = Search(sweep_file(method="bayes", parameters=parameters, run_cap=50), common)
    tried = []

    def attempt(study, trial):
        tried.append({key: float(value) for key, value in (word.split("=") for word in trial.user_attrs["chosen"])})
        return study.tell(trial.number, abs(tried[-1]["schedule.drop_mult"] - 1.5)).state is TrialState.COMPLETE

    monkeypatch.setattr(search, "_attempt", attempt)
    search.run(None)
    assert len(tried) == 50 and {trial["seed"] for trial in tried} == {1, 2, 3}
    assert {trial["schedule.batch_size"] for trial in tried} <= set(range(8, 65, 8))
    assert all(1e-4 <= trial["schedule.lr"] <= 1 for trial in tried)
    # Drawn at random, a fifth would be this close.
    assert sum(abs(trial["schedule.drop_mult"] - 1.5) < 0.2 for trial in tried[-20:]) >= 10


def test_an_override_fixes_a_swept_key_and_another_sweep_is_kept_apart(sweep_file, common):
    path = sweep_file(parameters=RATES | {"seed": {"values": [1, 2]}})
    fixed = Search(path, [*common, "schedule.lr=0.5"])
    fixed.run(None)
    assert [trial.user_attrs["chosen"] for trial in fixed.trials()] == [["seed=1"], ["seed=2"]]
    assert Search(path, common).trials() == []


@pytest.mark.parametrize(
    ("entries", "extra", "message"),
    [
        ({"parameters": {"schedule.lrr": {"values": [1]}}}, [], "schedule.lrr is not a setting .* schedule.lr"),
        ({"parameters": {"head": {"values": ["branching", "conkat"]}}}, [], "head=conkat is unknown"),
        ({"parameters": {"head.dropout": {"min": 0.0, "max": 2.0}}}, [], "dropout: input should be less than"),
        ({"parameters": {"seed": [1, 2]}}, [], "parameter seed: write it as"),
        ({"parameters": {"seed": {"min": 3, "max": 1}}}, [], "parameter seed: .*min the lower"),
        ({"parameters": {"seed": {"distribution": "normal"}}}, [], "parameter seed: distribution.*int_uniform"),
        ({"method": "grid", "parameters": {"seed": {"min": 1, "max": 3}}}, [], "a grid cannot cover the range of seed"),
        ({"metric": {"name": "test/accuracy"}}, [], "validation scores only"),
        ({"metric": {"name": "validation/acuracy"}}, [], "do not log validation/acuracy: .*validation/accuracy"),
        ({}, ["data.holdout=0"], "raise data.holdout"),
        ({}, ["data.train=absent.csv"], "absent.csv"),
        ({"command": ["data.train=${envvar:NOT_SET}"]}, [], "NOT_SET, which is not set"),
    ],
)
def test_a_mistake_is_named_before_any_training(tmp_path, sweep_file, common, entries, extra, message):
    with pytest.raises(BranchFitError, match=message):
        Search(sweep_file(**{"method": "random"} | entries), [*common, *extra]).run(None)
    assert not list(tmp_path.rglob("checkpoints"))


def test_lists_strings_nulls_and_nested_keys_pass_through_an_agents_format():
    parameters = {
        "head": {"agg": [20, 5], "att": None, "last_token": True},
        "schedule.lr": 1e-05,
        "schedule.dropout": {"input": 0.15},
        "schedule.phases": [{"groups": 1, "epochs": None}, {"groups": "all"}],
        "task.class_weights": {"not spam, really": 2.0},
        "data.train": "a=b, c (1).csv",
        "data.text": ["subject", "the body"],
    }
    settings = compose_settings(as_an_agent_spells(parameters))
    assert (settings.head.agg, settings.head.att, settings.head.last_token) == ((20, 5), None, True)
    assert (settings.schedule.lr, settings.schedule.dropout.input, settings.schedule.dropout.weight) == (
        1e-5,
        0.15,
        0.5,
    )
    assert [(phase.groups, phase.epochs) for phase in settings.schedule.phases] == [(1, None), ("all", None)]
    assert settings.task.class_weights == {"not spam, really": 2}
    assert (settings.data.train, settings.data.text) == ("a=b, c (1).csv", ("subject", "the body"))


@pytest.fixture
def agent(tmp_path, monkeypatch, common):
    """The variables that an agent sets for a trial of schedule.lr."""
    with serving(tmp_path) as service:
        (proposed := tmp_path / "proposed.yaml").write_text("wandb_version: 1\nschedule.lr: {value: 0.01}\n")
        os.environ.update(WANDB_SWEEP_ID="sweep1", WANDB_RUN_ID="run1", WANDB_SWEEP_PARAM_PATH=str(proposed))
        monkeypatch.setenv("BRANCHFIT_OVERRIDES", shlex.join(common))
        yield service


@pytest.mark.skipif(os.name != "posix", reason="an agent on Windows stops its trial with Ctrl-C")
def test_under_an_agent_a_trial_logs_to_wandb_and_its_pruning_is_no_failure(
    tmp_path, monkeypatch, branchfit_cli, agent
):
    monkeypatch.setattr(CsvTracker, "log", lambda _, row: row["step"] == 4 and signal.raise_signal(signal.SIGTERM))
    assert branchfit_cli("train", "schedule.lr=0.01")[0] == 0
    run = agent.runs["run1"]
    assert (run.variables["sweep"], run.config["schedule"]["lr"], run.endings) == ("sweep1", 0.01, [0])
    assert run.values("_step") == [1, 2, 3, 4, 5]
    # Hyperband counts these, so the one before training is not among them.
    assert len(run.values("validation/loss")) == 1
    assert (tmp_path / "out/trial-run1/checkpoints").is_dir()


def test_under_an_agent_an_override_of_a_swept_key_is_refused(monkeypatch, branchfit_cli, agent):
    monkeypatch.setenv("BRANCHFIT_OVERRIDES", "schedule.lr=0.5")
    code, _, errors = branchfit_cli("train", "schedule.lr=0.01")
    assert code == 1 and "the sweep chooses schedule.lr" in errors

"""The shipped array script on a real Slurm, with W&B's real `sweep` and `agent` against a stand-in."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from support.runs import ROOT, TEST, TRAIN, metrics, overrides
from support.slurm_cluster import SCRIPTS, slurm, wait_until  # noqa: F401
from support.wandb_stand_in import Run

pytestmark = pytest.mark.slurm
SWEEP = ROOT / "sweeps/head.yaml"
SHAPE = {"head.att": [], "head.agg": [50, 1], "head.agg_dropout": 0.1, "head.last_token": True, "schedule.lr": 0.01}


@pytest.fixture
def common(tmp_path, tiny_lm):
    data = shutil.copy(TRAIN, tmp_path / "Ann's zgłoszenia (1).csv")
    return overrides(f"pretrained={tiny_lm}", f"data.train={data}", "data.sample=60", "data.folds=null", "out=out")


def ending(cluster, job):
    ended = cluster.wait(job)
    return ended["JobState"], int(ended["Restarts"])


@pytest.mark.wheel
def test_an_agents_trials_finish_fail_requeue_and_are_pruned(slurm, tmp_path, common):  # noqa: F811
    trials = {
        "paired": SHAPE | {"trainer.max_steps": 8},
        "resumed": SHAPE | {"trainer.max_steps": 1_000_000},
        "misspelt": {"head.aggg": [10]},
    }
    common = [word for word in common if not word.startswith("trainer.max_steps")]
    words = sys.executable, ROOT / "tests/support/wandb_stand_in.py", tmp_path, json.dumps(trials)
    service = slurm.start(*words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    environment = json.loads(service.stdout.readline())
    sweep = re.search(r"wandb agent (\S+)", slurm.run("wandb", "sweep", SWEEP, env=environment).stderr)[1]

    def submit(*options):
        return slurm.submit(*options, SCRIPTS / "sweep.sbatch", sweep, *common, env=environment)

    pairs = submit("--array=1-2%1", "--nodes=2")
    assert ending(slurm, f"{pairs}_1") == ("COMPLETED", 0), slurm.output()
    history = tmp_path / "out/trial-resumed/history.csv"
    wait_until(lambda: history.exists() and "train/loss" in history.read_text(), explain=slurm.output)
    slurm.run("scancel", "--signal=USR1", f"{pairs}_2")
    # Once for the signal, and not again for the pruning.
    assert ending(slurm, f"{pairs}_2") == ("COMPLETED", 1), slurm.output()
    single = submit("--array=1")
    assert ending(slurm, f"{single}_1") == ("FAILED", 0), slurm.output()

    runs = {name: Run(**run) for name, run in json.loads(service.communicate(timeout=60)[0]).items()}
    assert {name: run.endings for name, run in runs.items()} == {"paired": [0], "resumed": ["preempting", 138, 0]}
    paired, folder = runs["paired"], tmp_path / "out/trial-paired"
    assert (paired.config["head"]["agg"], paired.config["head"]["att"], paired.config["ranks"]) == ([50, 1], [], 2)
    assert len(paired.values("validation/macro_f1")) == paired.config["trainer"]["validations"] == 2
    assert paired.summary["validation/macro_f1"] == pytest.approx(metrics(folder)["validation/macro_f1"])
    assert not (folder / "model/encoder").exists() and "test/accuracy" not in paired.summary
    steps = runs["resumed"].values("_step")
    assert steps == sorted(set(steps))
    assert "Resuming at step" in slurm.output() and "head.aggg is not a setting" in slurm.output()


def test_an_array_shares_one_optuna_sweep(slurm, tmp_path, branchfit_cli, monkeypatch, common):  # noqa: F811
    job = slurm.submit("--array=1-2", SCRIPTS / "sweep.sbatch", SWEEP, *common)
    assert [ending(slurm, f"{job}_{task}") for task in (1, 2)] == [("COMPLETED", 0)] * 2, slurm.output()
    first, second = ((folder / "config.yaml").read_text("utf-8") for folder in (tmp_path / "out").glob("trial-*"))
    assert re.search(r" lr: .*", first)[0] != re.search(r" lr: .*", second)[0]
    monkeypatch.chdir(tmp_path)
    assert "2 finished" in branchfit_cli("sweep", SWEEP, "--trials", 0, *common)[1]


def test_an_array_shares_one_comparison(slurm, tmp_path, common):  # noqa: F811
    (file := tmp_path / "heads.yaml").write_text("seeds: 2\nconfigurations: {concat: head=concat, branching: null}")
    job = slurm.submit("--array=1-2", SCRIPTS / "compare.sbatch", file, *common, f"data.test={TEST}")
    assert [ending(slurm, f"{job}_{task}") for task in (1, 2)] == [("COMPLETED", 0)] * 2, slurm.output()
    assert len(re.findall(r"Run \d of 4", slurm.output())) == 4
    assert '"samples": 2' in (tmp_path / "out/heads.json").read_text("utf-8")


def test_a_sweep_submitted_from_srun_s_shell_starts_ranks_of_its_own(slurm, tmp_path, common):  # noqa: F811
    words = [
        SCRIPTS / "submit.sh",
        "--parsable",
        "--array=1",
        "--nodes=2",
        SCRIPTS / "sweep.sbatch",
        "head.yaml",
        *common,
    ]
    # It saves each node's weights.
    probe = {"PYTHONPATH": ROOT / "tests/support/rank_probe", "HOLD_STAGES": ""}
    (tmp_path / "shell.sh").write_text(shlex.join(map(str, words)) + " > job")
    slurm.run("script", "--quiet", "--command", "srun --pty bash shell.sh", "/dev/null", env=probe)
    job = (tmp_path / "job").read_text().strip() + "_1"
    assert ending(slurm, job) == ("COMPLETED", 0), slurm.output()
    assert sorted(path.name[:13] for path in tmp_path.glob("classifier-n*.pt")) == ["classifier-n1", "classifier-n2"]

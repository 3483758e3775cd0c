"""The shipped scripts and the installed command, on a real two-node Slurm."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.runs import (
    SHORT_LM,
    TEST,
    TINY_ENCODER,
    TRAIN,
    assert_equal_weights,
    final_weights,
    metrics,
    overrides,
    sample_rows,
    weights_by_rank,
    write_csv,
)
from support.slurm_cluster import SCRIPTS, running_cluster, slurm, wait_until  # noqa: F401

import branchfit
from branchfit.training.engine.checkpoints import load_checkpoint

pytestmark = pytest.mark.slurm

PRETRAIN = [*TINY_ENCODER, *SHORT_LM]
FINETUNE = [*SHORT_LM, "schedule.epochs=1"]


def submit_chain(cluster, *words, hold):
    """Gives each stage's job. In the stages in `hold`, the last rank waits in the fourth step for a signal."""
    probe = [str(Path(__file__).parents[1] / "support/rank_probe"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"PYTHONPATH": os.pathsep.join(probe), "HOLD_STAGES": hold}
    done = cluster.run(SCRIPTS / "chain.sh", "my runs", *overrides(), *words, env=environment)
    return dict(line.split() for line in done.stdout.splitlines())


def wait_until_held(cluster, stage, job):
    def is_held():
        assert cluster.job(job)["JobState"] not in ("FAILED", "CANCELLED"), cluster.output()
        return (cluster.folder / f"{stage}.held").exists()

    wait_until(is_held, explain=cluster.output)


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """One chain for several tests. Its first stage gets the warning signal, and its second is preempted."""
    folder = tmp_path_factory.mktemp("chain")
    rows = [(f"{text} ({number})", label) for number, (text, label) in enumerate(sample_rows(TEST) * 5)]
    labelled = [f"data.train={TRAIN}", f"data.test={write_csv(folder / 'test (499).csv', rows[:499])}"]
    with running_cluster(folder) as cluster:
        jobs = submit_chain(
            cluster,
            *("--nodes=2", "pretrain", *PRETRAIN, "finetune", "--nodes=1", *FINETUNE),
            *("classifier", *labelled, "schedule=gradual", "schedule.epochs=1"),
            hold="pretrain finetune",
        )
        wait_until_held(cluster, "pretrain", jobs["pretrain"])
        cluster.run("scancel", "--signal=USR1", jobs["pretrain"])
        wait_until_held(cluster, "finetune", jobs["finetune"])
        cluster.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
        ended = {stage: cluster.wait(job) for stage, job in jobs.items()}
        assert [job["JobState"] for job in ended.values()] == ["COMPLETED"] * 3, cluster.output()
    logs = {stage: Path(job["StdOut"]).read_text("utf-8") for stage, job in ended.items()}
    return SimpleNamespace(folder=folder, runs=folder / "my runs", jobs=ended, logs=logs)


@pytest.mark.wheel
def test_the_chain_produces_a_classifier(chain):
    model = branchfit.load(chain.runs / "classifier")
    assert model.predict(["A fine film."])[0] in ("neg", "pos")
    assert "pretrained, fine-tuned, trained with a classifier" in chain.logs["classifier"]
    assert [log.count("Finished stage=") for log in chain.logs.values()] == [1, 1, 1]


@pytest.mark.wheel
def test_two_nodes_hold_equal_weights_after_every_unfreezing_phase(chain):
    first, second = (list(map(torch.load, sorted(chain.folder.glob(f"classifier-{n}-*.pt")))) for n in ("n1", "n2"))
    assert len(first) == 4
    for mine, theirs in zip(first, second, strict=True):
        assert_equal_weights(mine, theirs)
    moved = [sum(not torch.equal(first[0][name], weights[name]) for name in weights) for weights in first]
    assert moved == sorted(set(moved))


@pytest.mark.wheel
def test_499_test_rows_count_once_each(chain):
    texts, labels = zip(*sample_rows(chain.folder / "test (499).csv"), strict=True)
    model, scores = branchfit.load(chain.runs / "classifier", precision="fp32"), metrics(chain.runs / "classifier")
    chances = model.predict_proba(list(texts))[range(499), [list(model.labels).index(label) for label in labels]]
    assert scores["test/rows"] == 499
    assert scores["test/accuracy"] == pytest.approx((chances > 0.5).sum() / 499)
    assert scores["test/loss"] == pytest.approx(-torch.tensor(chances).log().mean().item(), abs=1e-5)


@pytest.mark.wheel
def test_a_job_signalled_with_its_ranks_out_of_step_requeues_and_equals_an_unbroken_run(chain, tmp_path):
    assert chain.jobs["pretrain"]["Restarts"] == "1"
    assert "Resuming at step 4 of 8" in chain.logs["pretrain"]
    weights_by_rank(tmp_path / "unbroken", "stage=pretrain", *PRETRAIN)
    assert_equal_weights(final_weights(chain.runs / "pretrain"), final_weights(tmp_path / "unbroken"))


@pytest.mark.wheel
def test_a_preempted_job_loses_no_step(chain):
    assert chain.jobs["finetune"]["Restarts"] == "1"
    assert "Resuming at step 4 of 8" in chain.logs["finetune"]


def test_a_stage_ended_by_sigterm_saves_and_does_not_release_the_next(slurm):  # noqa: F811
    jobs = submit_chain(slurm, "--nodes=2", "pretrain", *PRETRAIN, "classifier", hold="pretrain")
    wait_until_held(slurm, "pretrain", jobs["pretrain"])
    # This signals the ranks alone. Plain scancel would mark the job as cancelled, whatever they exit with.
    slurm.run("scancel", "--signal=TERM", jobs["pretrain"])
    stopped, following = map(slurm.wait, jobs.values())
    assert (stopped["JobState"], stopped["ExitCode"], stopped["Restarts"]) == ("FAILED", "143:0", "0")
    assert (following["JobState"], following["Reason"]) == ("CANCELLED", "DependencyNeverSatisfied")
    assert load_checkpoint(slurm.folder / "my runs/pretrain/checkpoints").step == 4
    assert [path.name for path in (slurm.folder / "my runs").iterdir()] == ["pretrain"]


@pytest.fixture
def stand_in(tmp_path):
    """A `branchfit` that prints its task's number, or fails on the word `wrong=1`."""
    (tmp_path / "bin").mkdir()
    program = tmp_path / "bin/branchfit"
    program.write_text('#!/bin/sh\necho "task $SLURM_PROCID"\ncase "$*" in *wrong=1*) exit 1;; esac\n')
    program.chmod(0o755)
    return {"PATH": f"{program.parent}:{os.environ['PATH']}"}


def test_a_job_runs_one_rank_for_each_gpu(slurm, stand_in):  # noqa: F811
    job = slurm.submit("--nodes=2", SCRIPTS / "stage.sbatch", env=stand_in | {"GPUS_PER_NODE": 2})
    assert slurm.wait(job)["JobState"] == "COMPLETED"
    assert sorted(slurm.output().splitlines()[1:]) == [f"task {number}" for number in range(4)]


def test_a_chain_with_a_mistake_leaves_nothing_queued(slurm, stand_in):  # noqa: F811
    for words in (
        "runs",
        "pretrain finetune",
        "runs classifier pretrain",
        "runs pretrain clasifier",
        "runs pretrain classifier wrong=1",
        "runs pretrain classifier --partition=absent",
    ):
        assert slurm.run(SCRIPTS / "chain.sh", *words.split(), "--hold", env=stand_in, check=False).returncode
        assert slurm.run("squeue", "--noheader").stdout == ""


def test_a_shell_from_srun_is_no_launcher_but_a_step_inside_it_is(slurm):  # noqa: F811
    show = "from branchfit.distributed.placement import *; print('ranks:', launched_ranks(TrainerSettings()))"
    (slurm.folder / "show.py").write_text(show)
    (slurm.folder / "shell.sh").write_text(f"{sys.executable} show.py; srun --overlap -n1 {sys.executable} show.py")
    shown = slurm.run("script", "--quiet", "--command", "srun -n2 --pty bash shell.sh", "/dev/null").stdout
    assert 0 <= shown.find("ranks: None") < shown.find("ranks: Ranks(rank=0, world_size=1,")

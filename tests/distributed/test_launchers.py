"""`trainer.devices=N`, torchrun, and the places and mistakes that are read from a launcher's variables."""

import os
import signal
import sys
import threading

import pytest
import torch
from support.ranks import PRETRAIN, posix_only
from support.runs import ROOT, exit_codes, metrics, overrides, start_ranks, train
from support.slurm_cluster import wait_until

from branchfit.distributed.placement import launched_ranks, rank_compute, rank_threads, warn_if_idle
from branchfit.distributed.ranks import Ranks
from branchfit.errors import BranchFitError
from branchfit.run.stop import Stopped
from branchfit.settings.compose import compose_settings
from branchfit.settings.trainer import TrainerSettings

SRUN = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}


@pytest.mark.slow
def test_devices_starts_ranks_that_say_everything_once(tmp_path, branchfit_cli):
    code, out, error = branchfit_cli("train", *overrides(*PRETRAIN, f"out={tmp_path}", "trainer.devices=2"))
    assert (code, out.count("Finished stage=pretrain"), error.count("training documents")) == (0, 1, 1)
    assert "Warning" not in error


def torchrun(*words):
    from torch.distributed.run import main

    # Forking spares each rank its imports.
    main(["--nproc-per-node=2", f"--master-port={os.environ['MASTER_PORT']}", "--start-method=fork", *words])


@pytest.mark.slow
@posix_only
def test_torchrun_runs_each_trial_of_a_multirun_once(tmp_path):
    arguments = ["--multirun", *overrides(*PRETRAIN, f"out={tmp_path}", "seed=1,2")]
    assert exit_codes(start_ranks(1, torchrun, "--run-path", str(ROOT / "train.py"), *arguments)) == [0]
    assert len({metrics(run)["validation/loss"] for run in tmp_path.iterdir()}) == 2


@pytest.fixture
def ranks_run(tmp_path, monkeypatch):
    """Have `trainer.devices=2` start a shell script in place of each rank."""

    def run(script):
        program = tmp_path / "rank"
        program.write_text(f"#!/bin/sh\nread brief\ncd '{tmp_path}'\n{script}\n")
        program.chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(program))
        train(tmp_path / "run", *PRETRAIN, "trainer.devices=2")

    return run


@posix_only
@pytest.mark.parametrize(("ending", "message"), [("exit 1", "rank 1 failed"), ("kill -9 $$", "killed by signal 9")])
def test_a_failing_rank_takes_a_stuck_one_with_it(tmp_path, ranks_run, ending, message):
    stuck = "echo $$ > new; mv new stuck; exec sleep 3600"
    with pytest.raises(BranchFitError, match=message):
        ranks_run(f"if [ $RANK = 0 ]; then {stuck}; fi; until [ -e stuck ]; do sleep 0.1; done; {ending}")
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "stuck").read_text()), 0)


@posix_only
@pytest.mark.parametrize("trap", ["trap 'exit 143' TERM", ":"], ids=["while_training", "before_training"])
def test_sigterm_is_passed_on_to_the_ranks(tmp_path, ranks_run, trap):
    def terminate():
        wait_until(lambda: len(list(tmp_path.glob("up-*"))) == 2, seconds=120)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=terminate, daemon=True).start()
    with pytest.raises(Stopped) as stopped:
        ranks_run(f"{trap}; touch up-$RANK; for turn in $(seq 600); do sleep 0.1; done")
    assert stopped.value.reason.exit_code == 143


@pytest.mark.parametrize(
    ("environment", "arguments", "message"),
    [
        (SRUN, "trainer.devices=2", "trainer.devices is 2, but Slurm started 4 task(s) a node"),
        (SRUN, "trainer.num_nodes=1", "trainer.num_nodes is 1, but Slurm started 2 node(s)"),
        (SRUN, "schedule.batch_size=7", "too small for 8 ranks: raise it to at least 8"),
        ({}, "trainer.devices=2 trainer.accumulate_grad_batches=5", "raise it to at least 10"),
        ({}, "trainer.num_nodes=2", "start it with srun or torchrun"),
        ({}, "trainer.devices=0", "give a count"),
        ({}, "trainer.devices=[1,1]", "different GPUs"),
        ({}, "trainer.precision=16-mixed", "fp16 needs a GPU"),
        ({}, "trainer.devices=2 data.text=absent", "no column 'absent'"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "", "MASTER_ADDR and MASTER_PORT"),
    ],
)
def test_a_mistake_is_named_before_training(tmp_path, monkeypatch, branchfit_cli, environment, arguments, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    code, _, error = branchfit_cli("train", *overrides(*PRETRAIN, f"out={tmp_path / 'run'}", *arguments.split()))
    assert (code, error.count("error: ")) == (1, 1)
    assert message in error
    assert not (tmp_path / "run").exists()


def test_max_time_exits_with_0_except_under_slurm(tmp_path, monkeypatch, branchfit_cli):
    arguments = ["train", *overrides(*PRETRAIN, f"out={tmp_path}", "trainer.max_time=0.001")]
    assert branchfit_cli(*arguments)[0] == 0
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert branchfit_cli(*arguments)[0] == 75


def test_places_are_read_from_the_innermost_launcher():
    task = SRUN | {"SLURM_PROCID": "6", "SLURM_LOCALID": "2"}
    inner = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    assert launched_ranks(TrainerSettings(), task) == Ranks(6, 8, 2, 4)
    assert launched_ranks(TrainerSettings(), task | inner) == Ranks(3, 4, 1, 2)
    assert launched_ranks(TrainerSettings(devices=2), {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8"}) is None


def test_ranks_divide_the_cpus_that_they_share():
    ranks, job = Ranks(0, 4, 0, 4), {"SLURM_CPUS_PER_TASK": "8"}
    assert rank_threads(TrainerSettings(), ranks, job) == 8
    assert rank_threads(TrainerSettings(), ranks, job | {"RANK": "0"}) == 2
    assert rank_threads(TrainerSettings(), ranks, job | {"OMP_NUM_THREADS": "3"}) is None
    assert rank_threads(TrainerSettings(threads=5), ranks, job) == 5


def test_each_rank_takes_its_own_gpu(monkeypatch):
    def index(gpus, **settings):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        return rank_compute(TrainerSettings(accelerator="gpu", **settings), Ranks(3, 4, 1, 2)).device.index

    assert (index(2), index(4, devices=[0, 3])) == (1, 3)
    with pytest.raises(BranchFitError, match=r"rank 3 needs GPU 1.* has 1"):
        index(1)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert index(1) == 0


def test_idle_nodes_and_gpus_get_a_warning(monkeypatch, caplog):
    settings = compose_settings(PRETRAIN)
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    warn_if_idle(settings, Ranks(0, 4, 0, 4), torch.device("cuda"))
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    warn_if_idle(settings, Ranks(0, 2, 0, 1), torch.device("cuda"))
    warn_if_idle(settings, Ranks(0, 8, 0, 4), torch.device("cuda"))
    without_srun, too_few_tasks = caplog.messages
    assert "put srun before the command" in without_srun
    assert "has 4 GPUs, and the run uses 1" in too_few_tasks


def test_prepare_leaves_a_job_nothing_to_tokenise(tmp_path, branchfit_cli):
    arguments = [*PRETRAIN, f"out={tmp_path / 'run'}", f"cache={tmp_path / 'cache'}"]
    for_the_job = ["trainer.accelerator=gpu", "trainer.precision=16-mixed", "trainer.num_nodes=8"]
    code, _, error = branchfit_cli("prepare", *arguments, *for_the_job)
    assert (code, "Training a tokenizer" in error, "Tokenising" in error) == (0, True, True)
    assert not (tmp_path / "run").exists()
    code, _, error = branchfit_cli("train", *overrides(*arguments))
    assert (code, "Training a tokenizer" in error, "Tokenising" in error) == (0, False, False)

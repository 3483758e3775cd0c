import os
import signal
import threading
import time
from unittest.mock import patch

import pytest
import torch
from support.hub_stand_in import Repository, stand_in_hub
from support.ranks import as_on_a_gpu, posix_only
from support.runs import exit_codes, start_ranks
from support.slurm_cluster import SCRIPTS, slurm  # noqa: F401
from support.wandb_stand_in import serving

from branchfit.doctor import arithmetic, examination, services
from branchfit.settings.compose import compose_settings

pytestmark = posix_only
CHECKS = ["ranks", "devices", "precisions", "gradients", "all-reduce", "out", "cache", "requeue", "hub", "W&B"]


def findings(output):
    """Each check's status and message."""
    lines = [line.split(maxsplit=2) for line in output.splitlines() if line.startswith(("ok ", "skipped ", "FAILED "))]
    return {name: (status, message) for status, name, message in lines}


def failures(output):
    return {name: message for name, (status, message) in findings(output).items() if status == "FAILED"}


@pytest.fixture
def doctor(tmp_path, monkeypatch, branchfit_cli):
    with stand_in_hub(monkeypatch, tmp_path / "hub") as hub:
        hub.repositories["ann/model"] = Repository(private=False)
        (tmp_path / "disk").mkdir()
        folders = [f"out={tmp_path}/disk/runs", f"cache={tmp_path}/disk/cache", "trainer.accelerator=cpu"]
        yield lambda *words, model="ann/model": branchfit_cli("doctor", f"pretrained=hf:{model}", *folders, *words)


def test_a_sound_machine_passes_and_is_left_as_it_was(doctor, tmp_path):
    with serving(tmp_path):
        code, output, _ = doctor("logger=wandb")
    statuses = {name: status for name, (status, _) in findings(output).items()}
    assert (code, statuses) == (0, dict.fromkeys(CHECKS, "ok") | {"all-reduce": "skipped", "requeue": "skipped"})
    assert not list((tmp_path / "disk").iterdir())


def test_each_planted_fault_is_named_with_its_fix(doctor, tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("PATH", str(tmp_path))
    with serving(tmp_path), as_on_a_gpu(restores_generator=False), patch.dict(os.environ, WANDB_API_KEY="0" * 40):
        code, output, errors = doctor("logger=wandb", model="ann/absent")
    fixes = {"gradients": "accumulate_grad_batches=1", "out": "flock", "cache": "flock", "requeue": "scontrol"}
    fixes |= {"hub": "branchfit prepare", "W&B": "wandb login"}
    assert code == 1 and failures(output).keys() == fixes.keys() and "Traceback" not in errors
    assert all(fix in failures(output)[name] for name, fix in fixes.items())


def test_a_precision_that_overflows_is_named(doctor, monkeypatch):
    step = arithmetic._step

    def overflowing(encoder, compute, *others):
        return tuple(own * (torch.inf if compute.precision == "bf16" else 1) for own in step(encoder, compute, *others))

    monkeypatch.setattr(arithmetic, "_step", overflowing)
    found = failures(doctor("trainer.precision=bf16")[1])
    assert found.keys() == {"precisions", "gradients"} and "trainer.precision=fp32" in found["precisions"]


def test_slurms_warning_is_noticed_whichever_thread_takes_it(doctor, monkeypatch):
    def slurm_answers(program, *_):
        if program == "scancel":
            time.sleep(0.2)
            signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        return "Requeue=1"

    monkeypatch.setattr(services, "_ask_slurm", slurm_answers)
    monkeypatch.setattr(examination, "_CHECKS", [own for own in examination._CHECKS if own.name == "requeue"])
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    assert findings(doctor("--timeout", 10)[1])["requeue"][0] == "ok"


def examine_as_rank(folder, fault):
    os.dup2(os.open(folder / f"rank-{os.environ['RANK']}", os.O_WRONLY | os.O_CREAT), 1)
    checks = [own for own in examination._CHECKS if own.name in ("ranks", "all-reduce", "out", "W&B")]
    if os.environ["RANK"] == "1" and fault == "absent":
        return
    if os.environ["RANK"] == "1" and fault == "stuck":
        checks[1] = checks[1]._replace(run=lambda site: time.sleep(1000))
    with patch.object(examination, "_CHECKS", checks):
        examination.examine(compose_settings([f"out={folder}", "trainer.accelerator=cpu"]), 8)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "check"), [("absent", "ranks"), ("stuck", "all-reduce")])
def test_a_rank_that_does_not_answer_is_not_waited_for(tmp_path, fault, check):
    assert exit_codes(start_ranks(2, examine_as_rank, tmp_path, fault), seconds=120)[0] == 1
    output = (tmp_path / "rank-0").read_text()
    assert list(failures(output)) == [check] and "GLOO_SOCKET_IFNAME" in failures(output)[check]
    assert findings(output)["out"] == ("skipped", "it needs all the ranks") and "W&B" in findings(output)


@pytest.mark.slurm
def test_two_nodes_pass(slurm):  # noqa: F811
    job = slurm.submit("--nodes=2", SCRIPTS / "doctor.sbatch", env={"HF_HUB_OFFLINE": 1})
    assert slurm.wait(job)["JobState"] == "COMPLETED", slurm.output()
    found = findings(slurm.output())
    assert [name for name in CHECKS if found[name][0] != "ok"] == ["hub", "W&B"]
    assert "2 ranks on 2 node(s)" in found["ranks"][1] and "GB/s" in found["all-reduce"][1]


WARNED_AGAIN_AND_AGAIN = """
from branchfit.doctor import examination, services
from branchfit.settings.compose import compose_settings

def requeue(site):
    site.warned.clear()
    return services.requeue(site)

check = examination.Check("requeue", requeue, "", True)
examination._CHECKS = [examination._CHECKS[0], *[check] * 80]
examination.examine(compose_settings([]), 40)
"""


@pytest.mark.slurm
def test_slurms_warning_reaches_both_nodes_every_time(slurm, tmp_path):  # noqa: F811
    """Its sender is among the processes that get it, which is a race."""
    (tmp_path / "warned.py").write_text(WARNED_AGAIN_AND_AGAIN)
    job = slurm.submit("--nodes=2", "--requeue", "--wrap", "exec srun python warned.py")
    assert slurm.wait(job)["JobState"] == "COMPLETED", slurm.output()
    assert slurm.output().count("ok      requeue") == 80


@pytest.mark.slurm
@pytest.mark.skipif(torch.cuda.is_available(), reason="one of the faults is a torch that sees no GPU")
def test_six_faults_of_a_job_are_named(slurm, tmp_path):  # noqa: F811
    (tmp_path / "file").touch()
    # The cluster's network has only its own loopback, so no hub answers.
    (tmp_path / "task.sh").write_text(
        "mkdir own-$SLURM_PROCID; exec branchfit doctor --timeout 40 cache=own-$SLURM_PROCID out=file/runs logger=wandb"
    )
    environment = {"GPUS_PER_NODE": 1, "HF_ENDPOINT": "http://127.0.0.1:9", "HOME": tmp_path, "WANDB_API_KEY": ""}
    job = slurm.submit("--nodes=2", "--no-requeue", "--wrap=srun sh task.sh", env=environment)
    assert slurm.wait(job)["JobState"] == "FAILED"
    fixes = {"devices": "PyTorch sees none", "out": "set out=", "cache": "on rank 1, ", "requeue": "--requeue"}
    fixes |= {"hub": "HF_HUB_OFFLINE", "W&B": "wandb login"}
    found = failures(slurm.output())
    assert found.keys() == fixes.keys(), slurm.output()
    assert all(fix in found[name] for name, fix in fixes.items())

"""Checks of what a job asks of others: Slurm, the Hugging Face hub and W&B."""

import os
import shutil
import subprocess

from branchfit.doctor.check import Finding, Site, failed, passed, skipped
from branchfit.store.encoder import HUB
from branchfit.store.hub.download import Repository, cause
from branchfit.store.named import ENGLISH

HUB_FIX = "check the network and any proxy, or run `branchfit prepare` on a node that has one and set HF_HUB_OFFLINE=1"
WANDB_FIX = "run `wandb login` and check the network, or add logger.offline=true"


def requeue(site: Site) -> Finding:
    job, step = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_STEP_ID")
    if job is None:
        return skipped("this is no Slurm job")
    description = _ask_slurm("scontrol", "show", "job", job) if site.ranks.is_global_zero else None
    if (description := site.ranks.all_gather(description)[0]) is None:
        return failed(
            "scontrol is missing or fails, so a job cannot requeue itself: in a container, mount Slurm's commands, "
            "its configuration and its munge socket"
        )
    if "Requeue=0" in description.split():
        return failed("Slurm may not requeue this job: submit it with --requeue")
    if step is None or "RANK" in os.environ or "SLURM_PTY_PORT" in os.environ:
        return skipped("Slurm's warning reaches only the ranks that srun itself started, as slurm/stage.sbatch does")
    if site.ranks.is_global_zero:
        # scancel is in the step too. If it told the nodes itself, its own signal could end it before it told them all.
        _ask_slurm("scancel", "--ctld", "--signal=USR1", f"{job}.{step}")
    if not site.warned.wait(site.patience):
        return failed("SIGUSR1 does not arrive: start branchfit with exec in any wrapper or container under srun")
    return passed("the job may requeue, and Slurm's warning reaches every rank")


def _ask_slurm(*words: str) -> str | None:
    answer = subprocess.run(words, capture_output=True, text=True, check=False) if shutil.which(words[0]) else None
    return answer.stdout if answer and not answer.returncode else None


def hub(site: Site) -> Finding:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return skipped("HF_HUB_OFFLINE is set, so run `branchfit prepare` before a job that downloads")
    if not site.ranks.is_global_zero:
        return skipped("only rank 0 downloads")
    named = (own for own in site.settings.pretrained_locations if own.startswith(HUB))
    location = next((own for own in named if not os.path.isdir(own.removeprefix(HUB))), ENGLISH).removeprefix(HUB)
    if failure := (repository := Repository(location)).failure:
        return failed(f"{constants.ENDPOINT} does not serve {repository.name} ({cause(failure)}): {HUB_FIX}")
    return passed(f"it serves {repository.name}")


def wandb_login(site: Site) -> Finding:
    logger = site.settings.logger
    if logger.kind != "wandb":
        return skipped("add logger=wandb to check its login")
    if not site.ranks.is_global_zero:
        return skipped("only rank 0 logs")
    from branchfit.tracking.wandb.tracker import check_login

    return passed("it accepts the login") if check_login(logger, verify=True) else skipped("it is set to work offline")

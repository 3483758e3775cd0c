"""Runs whose steps are compared across ranks and devices."""

import os
import sys
from unittest.mock import patch

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from branchfit.core.steps import Steps
from branchfit.errors import BranchFitError
from branchfit.run.stop import Stopped
from branchfit.settings.compose import compose_settings
from branchfit.store.encoder import find_encoder, save_encoder
from branchfit.training import launch
from support.runs import SHORT_LM, TINY_ENCODER, overrides

PRETRAIN = ["stage=pretrain", *TINY_ENCODER, *SHORT_LM]
FINETUNE = ["stage=finetune", *SHORT_LM, "schedule.epochs=1"]
FEW_ROWS = ["data.sample=40", "data.test_sample=11", "schedule.batch_size=8"]
GRADUAL = ["schedule=gradual", "schedule.epochs=1", "data.folds=null", *FEW_ROWS]
# At this rate the weights stay put, so that every step of every phase compares. Adam would blow rounding errors up.
COMPARABLE = ["schedule.drop_mult=0", "schedule.lr=1e-10"]

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals and a shell")


def as_on_a_gpu(restores_generator=True):
    """Torch recomputes with the first pass's dropout masks on a GPU only if it is given a tensor that lives there."""

    def recomputed(function, *arguments, **options):
        found = restores_generator and any(map(torch.is_tensor, arguments))
        return checkpoint(function, *arguments, preserve_rng_state=found, **options)

    return patch("branchfit.features.pooling.checkpoint", recomputed)


def starting_from(model, arguments):
    return arguments if "stage=pretrain" in arguments else [f"pretrained={model}", *arguments]


def train_as_rank(out, arguments):
    """Exits as the command would, and leaves a mistake's message in a file beside `out`."""
    try:
        with patch("branchfit.distributed.process_group._SECONDS_FOR_RANK_0_TO_REPORT", 0):
            launch.train(compose_settings(overrides(f"out={out}", *arguments)))
    except Stopped as stopped:
        sys.exit(stopped.reason.exit_code)
    except BranchFitError as error:
        out.with_name(f"error-{os.environ.get('RANK', 0)}").write_text(str(error))
        sys.exit(1)


def record_steps(out, arguments):
    """Train, and keep this rank's gradients before clipping, and batch norm's statistics, at every step."""
    steps, clip = [], Steps.before_step

    def record(module):
        steps.append({name: p.grad.to("cpu", copy=True) for name, p in module.named_parameters() if p.grad is not None})
        steps[-1] |= {f"buffer/{name}": buffer.to("cpu", copy=True) for name, buffer in module.named_buffers()}
        clip(module)

    with patch.object(Steps, "before_step", record):
        train_as_rank(out, arguments)
    torch.save(steps, out.with_name(f"{out.name}-{os.environ.get('RANK', 0)}.pt"))


def with_lively_states(model, folder):
    """A copy with larger weights, whose states vary with the text as a trained model's do.

    A tiny model's hardly vary, and batch norm then magnifies rounding errors to 1e-4 even on one rank.
    """
    saved = find_encoder(str(model))
    encoder = saved.load()
    with torch.no_grad():
        for name, weight in encoder.named_parameters():
            weight *= 10 if name == "embedding" else 4 if "weight_ih" in name else 1
    save_encoder(folder / "encoder", encoder, saved.tokenizer, "lively", None, saved.load_decoder(), False)
    return folder

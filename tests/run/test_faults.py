"""Kills and full disks, at any moment of any stage."""

import errno
import os
import random
import time
from itertools import count

import pytest
from support.runs import (
    SHORT_LM,
    TINY_ENCODER,
    assert_equal_weights,
    exit_codes,
    final_weights,
    metrics,
    overrides,
    start_ranks,
    train,
)

from branchfit.store.encoder import find_encoder

# CI asks for 17 in each stage.
KILLS = int(os.environ.get("BRANCHFIT_KILLS", 2))
FEW_ROWS = ["data.sample=40", "data.test_sample=10", "data.folds=null"]
STAGES = {
    "pretrain": ["stage=pretrain", *TINY_ENCODER, *SHORT_LM],
    "finetune": ["stage=finetune", *SHORT_LM, "schedule.epochs=1"],
    "classifier": FEW_ROWS,
}


def settings(stage, tiny_lm, cache):
    return [*STAGES[stage], *([] if stage == "pretrain" else [f"pretrained={tiny_lm}"]), f"cache={cache}"]


def saved(run):
    return {path.relative_to(run): path.read_bytes() for path in (run / "model").rglob("*") if path.is_file()}


def train_alone(out, arguments):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    out.with_suffix(".started").touch()
    train(out, *arguments)


def started(out, arguments):
    out.with_suffix(".started").unlink(missing_ok=True)
    (process,) = start_ranks(1, train_alone, out, arguments)
    while process.is_alive() and not out.with_suffix(".started").exists():
        time.sleep(0.005)
    return process


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
def test_a_run_killed_at_a_random_moment_resumes_to_the_unbroken_weights(tmp_path, tiny_lm, stage):
    def arguments(cache):
        return [*settings(stage, tiny_lm, tmp_path / cache), "trainer.max_steps=40", "trainer.checkpoint_seconds=0.05"]

    unbroken = tmp_path / "unbroken"
    process, began = started(unbroken, arguments("cache")), time.monotonic()
    assert exit_codes([process]) == [0]
    seconds, draw, kills = time.monotonic() - began, random.Random(stage), 0
    for attempt in count():
        run = tmp_path / f"run-{attempt}"
        process = started(run, arguments(f"cache-{attempt}"))
        time.sleep(draw.uniform(0, seconds))
        process.kill()
        kills += exit_codes([process]) != [0]
        assert not (run / "model").exists() or saved(run) == saved(unbroken)
        train(run, *arguments(f"cache-{attempt}"))
        assert_equal_weights(final_weights(run), final_weights(unbroken))
        assert saved(run) == saved(unbroken)
        if kills == KILLS:
            return
        assert attempt < 10 * KILLS + 10


@pytest.mark.parametrize("stage", ["finetune", "classifier"])
def test_a_disk_that_fills_at_any_write_loses_nothing(tmp_path, monkeypatch, tiny_lm, branchfit_cli, stage):
    """Each command gets one write further than the one before, so the disk fills at one write after another."""
    unbroken = train(tmp_path / "unbroken", *settings(stage, tiny_lm, tmp_path / "warm"))
    run, fsync, room = tmp_path / "run", os.fsync, 0

    def filling(descriptor):
        nonlocal room
        if (room := room - 1) < 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", filling)
    for allowed in range(0, 60, 2):
        room = allowed
        code, _, error = branchfit_cli("train", *overrides(f"out={run}", *settings(stage, tiny_lm, tmp_path / "cold")))
        assert not (run / "model").exists() or find_encoder(run).fingerprint == find_encoder(unbroken).fingerprint
        if code == 0:
            break
        assert "move out= or cache=" in error.splitlines()[-1]
    assert code == 0 and allowed > 4
    assert (saved(run), metrics(run)) == (saved(unbroken), metrics(unbroken))
    assert not list(tmp_path.rglob("*.partial"))

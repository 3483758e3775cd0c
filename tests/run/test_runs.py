"""A run's life: resuming, finishing, failing, and sharing the disk with other runs."""

import shutil

import pytest
import torch
from filelock import FileLock
from support.runs import (
    SHORT_LM,
    TINY_ENCODER,
    TRAIN,
    assert_equal_weights,
    final_weights,
    metrics,
    sample_rows,
    train,
    write_csv,
)

from branchfit.core.head_steps import HeadSteps
from branchfit.core.steps import Steps
from branchfit.errors import BranchFitError
from branchfit.run.stop import Stopped

# The limit has passed by the first step's end, so each command does one step.
ONE_STEP_AT_A_TIME = "trainer.max_time=0.001"
FEW_ROWS = ["data.sample=40", "data.test_sample=10", "schedule.batch_size=16"]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize(
    "arguments",
    [
        ["stage=pretrain", *TINY_ENCODER, *SHORT_LM, "schedule.batch_size=64", "schedule.window=200"],
        ["stage=finetune", *SHORT_LM, "schedule.epochs=1"],
        ["schedule=head_only", *FEW_ROWS],
        ["schedule=gradual", "schedule.epochs=1", *FEW_ROWS],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_run_stopped_at_every_step_equals_an_unbroken_one(tmp_path, tiny_lm, arguments):
    arguments = arguments if "stage=pretrain" in arguments else [f"pretrained={tiny_lm}", *arguments]
    unbroken = train(tmp_path / "unbroken", *arguments)
    for _ in range(7):
        with pytest.raises(Stopped):
            train(tmp_path / "broken", *arguments, ONE_STEP_AT_A_TIME)
        assert not (tmp_path / "broken/model").exists()
    broken = train(tmp_path / "broken", *arguments)
    assert_equal_weights(final_weights(broken), final_weights(unbroken))
    assert metrics(broken) == metrics(unbroken)


def test_a_truncated_checkpoint_falls_back_to_the_one_before(tmp_path, tiny_lm, caplog):
    arguments = ["stage=finetune", f"pretrained={tiny_lm}", *SHORT_LM]
    for _ in range(3):
        with pytest.raises(Stopped):
            train(tmp_path / "broken", *arguments, ONE_STEP_AT_A_TIME)
    newest = max((tmp_path / "broken/checkpoints").iterdir())
    newest.write_bytes(newest.read_bytes()[:-100])
    broken = train(tmp_path / "broken", *arguments)
    assert "Resuming at step 2 " in caplog.text
    assert_equal_weights(final_weights(broken), final_weights(train(tmp_path / "unbroken", *arguments)))


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, monkeypatch, tiny_lm):
    loss = HeadSteps.loss
    monkeypatch.setattr(
        HeadSteps, "loss", lambda self, b: [part * (torch.nan if b.step == 5 else 1) for part in loss(self, b)]
    )
    with pytest.raises(BranchFitError, match=r"not finite by step 6 .*schedule\.lr"):
        train(tmp_path, f"pretrained={tiny_lm}", "trainer.checkpoint_seconds=1e-9")
    assert max((tmp_path / "checkpoints").iterdir()).stem == "step-000000005"
    assert all(weight.isfinite().all() for weight in final_weights(tmp_path).values())
    assert not (tmp_path / "model").exists()


def test_a_finished_run_is_left_alone_on_any_hardware(tmp_path, monkeypatch, tiny_lm):
    before = files(train(tmp_path, f"pretrained={tiny_lm}"))
    monkeypatch.setattr(Steps, "start_batch", None)
    train(tmp_path, f"pretrained={tiny_lm}", "trainer.devices=2", "trainer.max_time=60")
    assert files(tmp_path) == before


def test_another_runs_folder_is_refused_until_overwrite(tmp_path, tiny_lm):
    data, run = write_csv(tmp_path / "rows.csv", sample_rows()[:50]), tmp_path / "run"
    arguments = [f"pretrained={tiny_lm}", f"data.train={data}"]
    train(run, *arguments)
    (run / "notes.txt").write_text("mine")
    before = files(run)
    with pytest.raises(BranchFitError, match=r"other settings or data \(seed\).*overwrite=true"):
        train(run, *arguments, "seed=1")
    write_csv(data, sample_rows()[:60])
    with pytest.raises(BranchFitError, match=r"other settings or data \(data\.train\)"):
        train(run, *arguments)
    with pytest.raises(BranchFitError, match="no column"):
        train(run, *arguments, "overwrite=true", "data.label=missing")
    assert files(run) == before
    assert metrics(train(run, *arguments, "overwrite=true"))["train/rows"] == 60
    assert (run / "notes.txt").read_text() == "mine"


def test_a_run_never_replaces_the_model_that_it_starts_from(tmp_path, tiny_lm):
    lm = shutil.copytree(tiny_lm, tmp_path / "lm")
    with pytest.raises(BranchFitError, match="starts from"):
        train(lm, f"pretrained={lm}", "overwrite=true")


def test_two_runs_cannot_share_a_folder(tmp_path, tiny_lm):
    with FileLock(tmp_path / ".lock"), pytest.raises(BranchFitError, match="another process is training"):
        train(tmp_path, f"pretrained={tiny_lm}")


def test_the_default_folder_follows_settings_and_content_but_not_paths(tmp_path, monkeypatch, tiny_lm):
    monkeypatch.chdir(tmp_path)
    copy = shutil.copy(TRAIN, tmp_path / "copy.csv")
    first, moved, reseeded = (
        train("null", f"pretrained={tiny_lm}", f"data.train={data}", f"seed={seed}")
        for data, seed in ((TRAIN, 0), (copy, 0), (TRAIN, 1))
    )
    assert first == moved != reseeded
    assert first.match("runs/classifier-*")

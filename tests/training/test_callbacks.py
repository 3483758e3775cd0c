"""The `callbacks` group, and the profiler."""

import csv
import io
import signal
import sys

import pytest
import torch
from pytorch_lightning import Callback
from support.ranks import PRETRAIN, posix_only, train_as_rank
from support.runs import SHORT_LM, assert_equal_weights, exit_codes, final_weights, metrics, start_ranks, train

import branchfit
from branchfit.core.steps import Steps
from branchfit.errors import BranchFitError
from branchfit.run.stop import Stopped
from branchfit.training.engine.named_callbacks import load_callback_states

# No gain is as large as this, so the first validation stays the best.
IMPATIENT = ["callbacks=early_stopping", "callbacks.early_stopping.min_delta=100", "trainer.max_steps=20"]
IMPATIENT += ["trainer.validations=10"]
MINE = """
from pytorch_lightning import Callback

seen = []

class Watch(Callback):
    def __init__(self, score):
        self.score = score

    def on_validation_end(self, trainer, module):
        seen.append((module.next_step, trainer.callback_metrics[self.score].item()))
"""


def logged(run, metric):
    with (run / "history.csv").open() as file:
        return {int(row["step"]): float(row["value"]) for row in csv.DictReader(file) if row["metric"] == metric}


def interrupt_at(monkeypatch, step):
    start = Steps.start_batch

    def interrupting(steps, batch, optimizer):
        if batch.step + 1 == step:
            signal.raise_signal(signal.SIGINT)
        start(steps, batch, optimizer)

    monkeypatch.setattr(Steps, "start_batch", interrupting)


def test_a_classifier_that_stops_early_is_finished_calibrated_and_saved(tmp_path, tiny_lm, caplog):
    run = train(tmp_path, f"pretrained={tiny_lm}", *IMPATIENT)
    assert list(logged(run, "validation/loss")) == [0, 2, 4, 6, 8]
    assert "ended this phase early, at step 8 of 20" in caplog.text
    assert branchfit.load(run).scores["test/accuracy"] == metrics(run)["test/accuracy"]
    assert branchfit.load(run)._head.readout.calibration[0] != 1
    (run / "metrics.json").unlink()
    assert max(logged(train(run, f"pretrained={tiny_lm}", *IMPATIENT), "train/loss")) == 8


def test_each_phase_stops_by_itself(tmp_path, tiny_lm):
    arguments = ["stage=finetune", *SHORT_LM, "schedule.epochs=1", "callbacks.early_stopping.patience=1"]
    run = train(tmp_path, f"pretrained={tiny_lm}", *IMPATIENT, *arguments)
    assert list(logged(run, "validation/perplexity")) == [0, 2, 4, 12, 14]


@pytest.mark.parametrize("step", [4, 5, 8])
def test_patience_survives_a_resume(tmp_path, monkeypatch, branchfit_cli, step):
    unbroken, run = train(tmp_path / "unbroken", *PRETRAIN, *IMPATIENT), tmp_path / "run"
    interrupt_at(monkeypatch, step)
    if step == 8:
        # It stops for good at the step of the signal, and so has nothing left to resume.
        train(run, *PRETRAIN, *IMPATIENT)
    else:
        with pytest.raises(Stopped):
            train(run, *PRETRAIN, *IMPATIENT)
        code, _, messages = branchfit_cli("train", f"out={run}", "trainer.accelerator=cpu")
        assert code == 0, messages
    assert logged(run, "validation/loss") == logged(unbroken, "validation/loss")
    assert_equal_weights(final_weights(run), final_weights(unbroken))


@pytest.mark.slow
@posix_only
def test_two_ranks_stop_together(tmp_path):
    assert exit_codes(start_ranks(2, train_as_rank, tmp_path / "run", [*PRETRAIN, *IMPATIENT])) == [0, 0]
    assert list(logged(tmp_path / "run", "validation/accuracy")) == [0, 2, 4, 6, 8]


def test_a_user_s_callback_sees_the_scores_and_is_never_imported_for_a_folder(tmp_path, monkeypatch, branchfit_cli):
    (tmp_path / "my_callbacks.py").write_text(MINE)
    monkeypatch.syspath_prepend(tmp_path)
    run = tmp_path / "run"
    mine = ["+callbacks.mine._target_=my_callbacks.Watch", "+callbacks.mine.score=validation/perplexity"]
    interrupt_at(monkeypatch, 2)
    with pytest.raises(Stopped):
        train(run, *PRETRAIN, *mine)
    del sys.modules["my_callbacks"]
    code, _, messages = branchfit_cli("train", f"out={run}")
    assert code == 1 and "callbacks.mine._target_" in messages and "my_callbacks" not in sys.modules
    perplexities = logged(train(run, *PRETRAIN, *mine), "validation/perplexity")
    assert sys.modules.pop("my_callbacks").seen == [(step, pytest.approx(perplexities[step])) for step in (4, 8)]


def test_a_stored_state_is_read_only_as_plain_values(tmp_path, caplog):
    class WithAnObject(Callback):
        def load_state_dict(self, state):
            self.state = state

    callback = WithAnObject()
    torch.save({"folder": tmp_path}, buffer := io.BytesIO())
    load_callback_states([callback], {callback.state_key: torch.tensor(list(buffer.getvalue()), dtype=torch.uint8)})
    assert not hasattr(callback, "state") and "starts afresh" in caplog.text


def test_lightning_s_callbacks_and_profiler_write_into_the_run_s_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kinds = {"rates": "LearningRateMonitor", "saving": "ModelCheckpoint"}
    named = [f"+callbacks.{name}._target_=pytorch_lightning.callbacks.{kind}" for name, kind in kinds.items()]
    run = train(tmp_path / "run", *PRETRAIN, *named, "trainer.profiler=simple")
    assert "training_step" in (run / "lightning/from-step-0/fit-profile.txt").read_text()
    assert list((run / "lightning").rglob("*.ckpt")) and list(tmp_path.iterdir()) == [run]
    assert_equal_weights(final_weights(run), final_weights(train(tmp_path / "plain", *PRETRAIN)))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["+callbacks.mine.every=1"], "names no class"),
        (["+callbacks.mine._target_=nowhere.Nothing"], "cannot be imported"),
        (["+callbacks.mine._target_=pathlib.Path"], "must be a subclass"),
        (["callbacks=early_stopping", "callbacks.early_stopping.mode=best"], "wrong settings"),
        (["callbacks=early_stopping", "callbacks.early_stopping.monitor=val_loss"], "monitor one of validation/loss"),
        (["callbacks=early_stopping", "data.holdout=0"], "raise data.holdout"),
    ],
)
def test_a_mistake_is_named(tmp_path, arguments, reason):
    with pytest.raises(BranchFitError, match=reason):
        train(tmp_path, *PRETRAIN, *arguments)

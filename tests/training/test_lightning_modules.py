"""The public modules, under a plain Trainer."""

import os
import re
import subprocess
import sys

import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from support.encoder_zoo import pretrained
from support.runs import (
    ROOT,
    SHORT_LM,
    TINY_ENCODER,
    assert_equal_weights,
    final_weights,
    metrics,
    overrides,
    sample_rows,
    train,
    write_csv,
)
from support.tickets import ticket_file
from torch.nn import functional

import branchfit
from branchfit.lightning import ClassifierDataModule, ClassifierModule, LanguageModelDataModule, LanguageModelModule
from branchfit.store.encoder import find_encoder
from branchfit.store.tensors import read_tensors

SCRIPT, SUBCLASS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/lightning.md").read_text("utf-8"), re.DOTALL)
FINETUNE = ["stage=finetune", *SHORT_LM, "schedule.epochs=1"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def new_trainer(**options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    return Trainer(**{"accelerator": "cpu", "max_epochs": -1, "enable_checkpointing": False, **quiet, **options})


def trained(module, **options):
    while module.has_phase_left():
        new_trainer(**options).fit(module, datamodule=module.data)
    return module


def weights(module):
    return {f"weights/{name}": tensor for name, tensor in module.steps.state_dict().items()}


def language_model(*arguments, kind=LanguageModelModule):
    return kind(LanguageModelDataModule(*overrides(*arguments)))


@pytest.mark.slow
def test_the_manual_s_script_trains_the_same_three_stages_on_one_rank_and_on_two(tmp_path):
    assert len(SCRIPT.splitlines()) < 30
    rows, losses, probabilities = sample_rows()[:90], [], []
    for ranks in ("1", "2"):
        folder = tmp_path / ranks
        folder.mkdir()
        (folder / "three_stages.py").write_text(SCRIPT, encoding="utf-8")
        for name, part in (("general.txt", rows[:30]), ("domain.txt", rows[30:60])):
            (folder / name).write_text("\n".join(text for text, _ in part), encoding="utf-8")
        write_csv(folder / "labels.csv", rows[60:])
        # Ranks draw their own dropout masks.
        settings = ["trainer.max_steps=11", "schedule.batch_size=4", "schedule.drop_mult=0"]
        done = subprocess.run(
            [sys.executable, "three_stages.py", ranks, *settings],
            cwd=folder,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            encoding="utf-8",
            timeout=900,
        )
        assert done.returncode == 0, done.stderr
        assert ("Starting with 2 processes" in done.stderr + done.stdout) == (ranks == "2")
        printed = re.findall(r"step (\d+): validation loss ([\d.]+)", done.stdout)
        losses.append([float(loss) for step, loss in printed if step == "11"])
        assert find_encoder(folder / "domain").manifest.name.endswith("pretrained, fine-tuned")
        probabilities.append(branchfit.load(folder / "classifier").predict_proba([text for text, _ in rows[:5]]))
        assert not list(folder.glob(".branchfit-*"))
    assert len(losses[0]) == 3 and losses[1] == pytest.approx(losses[0], abs=0.02)
    assert probabilities[1] == pytest.approx(probabilities[0], abs=0.02)


def test_a_plain_trainer_gives_the_command_s_language_model_and_its_scores(tmp_path, tiny_lm):
    arguments = [*FINETUNE, f"pretrained={tiny_lm}", "trainer.accumulate_grad_batches=2"]
    run, module = train(tmp_path / "run", *arguments), trained(language_model(*arguments))
    assert_equal_weights(weights(module), final_weights(run))
    [scores] = new_trainer().validate(module, datamodule=module.data, verbose=False)
    assert scores == pytest.approx({name: metrics(run)[name] for name in scores}) and len(scores) == 3


@pytest.mark.parametrize("schedule", ["adapter", "gradual"])
def test_a_plain_trainer_gives_the_command_s_classifier(tmp_path, tmp_path_factory, schedule):
    arguments = [f"pretrained={pretrained(tmp_path_factory, 'masked')}", f"data.train={ticket_file(tmp_path)}"]
    arguments += [f"schedule={schedule}", *["experiment=auto"] * (schedule == "adapter")]
    run = train(tmp_path / "run", *arguments)
    module = ClassifierModule(ClassifierDataModule(*overrides(*arguments)))
    while module.has_phase_left():
        stopping = EarlyStopping("validation/loss", patience=100, strict=False)
        new_trainer(callbacks=[stopping]).fit(module, datamodule=module.data)
    assert stopping.best_score.isfinite()
    module.save("model")
    head = "model/heads/label.safetensors"
    assert_equal_weights(read_tensors(tmp_path / head)[0], read_tensors(run / head)[0])


def test_validation_scores_are_those_of_the_tokens(tiny_lm):
    module = trained(language_model(*FINETUNE, f"pretrained={tiny_lm}"))
    [scores] = new_trainer().validate(module, datamodule=module.data, verbose=False)
    objective, logits, answers = module.steps.objective.eval(), [], []
    windows = list(module.data.val_dataloader())
    state = objective.initial_state(windows[0].inputs.shape[1])
    for window in windows:
        result = objective(window.inputs, window.targets.clamp(min=0), state)
        state = result.state
        scored = result.top[window.targets[0] >= 0]
        logits.append(functional.linear(scored, objective.encoder.embedding, objective.bias))
        answers.append(window.targets[window.targets >= 0])
    logits, answers = torch.cat(logits), torch.cat(answers)
    loss = functional.cross_entropy(logits, answers)
    expected = {"loss": loss, "perplexity": loss.exp(), "accuracy": (logits.argmax(1) == answers).float().mean()}
    assert scores == pytest.approx({f"validation/{name}": value.item() for name, value in expected.items()}, rel=1e-4)


def test_the_manual_s_subclass_and_an_optimiser_of_its_own_change_the_step():
    names = {"LanguageModelModule": LanguageModelModule}
    exec(SUBCLASS, names)

    class Still(LanguageModelModule):
        def configure_optimizers(self):
            self.initial = self.steps.objective.encoder.embedding.detach().clone()
            return torch.optim.SGD([weight for weight in self.parameters() if weight.requires_grad], lr=0)

    arguments = ["stage=pretrain", *TINY_ENCODER, *SHORT_LM]
    kinds = (LanguageModelModule, names["SparseEmbeddings"], Still)
    plain, sparse, still = (trained(language_model(*arguments, kind=kind)) for kind in kinds)
    assert sparse.steps.objective.encoder.embedding.abs().sum() < plain.steps.objective.encoder.embedding.abs().sum()
    assert torch.equal(still.steps.objective.encoder.embedding, still.initial)


@pytest.mark.parametrize("step", [2, 4, 6])
def test_lightning_s_own_checkpoint_resumes_exactly(tiny_lm, step):
    arguments = [*FINETUNE, f"pretrained={tiny_lm}"]
    unbroken = language_model(*arguments)
    while unbroken.has_phase_left():
        name = f"from-{unbroken.next_step}-{{step}}"
        saving = ModelCheckpoint("saved", name, every_n_train_steps=2, save_top_k=-1)
        new_trainer(callbacks=[saving], enable_checkpointing=True).fit(unbroken, datamodule=unbroken.data)
    start = 4 if step > 4 else 0
    resumed = language_model(*arguments)
    new_trainer().fit(resumed, datamodule=resumed.data, ckpt_path=f"saved/from-{start}-step={step - start}.ckpt")
    assert_equal_weights(weights(trained(resumed)), weights(unbroken))


def test_mistakes_are_named(tmp_path, tiny_lm):
    with pytest.raises(branchfit.BranchFitError, match="give stage=pretrain or stage=finetune"):
        LanguageModelDataModule(*SHORT_LM[:1])
    module, trainer = language_model(*FINETUNE, f"pretrained={tiny_lm}"), new_trainer(max_steps=2)
    trainer.fit(module, datamodule=module.data)
    with pytest.raises(branchfit.BranchFitError, match="a phase left"):
        module.save("model")
    with pytest.raises(branchfit.BranchFitError, match="make a new one for each phase"):
        trainer.fit(module, datamodule=module.data)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(branchfit.BranchFitError):
        trained(module).save(tmp_path, overwrite=True)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(branchfit.BranchFitError, match="no phase is left"):
        new_trainer().fit(module, datamodule=module.data)

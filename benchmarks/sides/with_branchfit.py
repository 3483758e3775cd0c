"""BranchFiT's side, with its defaults. Imports are not timed."""

import csv
import tempfile
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch

import branchfit
from benchmarks.sides.job import (
    HEAD_EPOCHS,
    LAST_PHASE_EPOCHS,
    LM_STEPS,
    ONE_AT_A_TIME,
    STREAMS,
    WINDOW,
    Job,
    Timing,
    answer,
    now,
)
from benchmarks.suite.cells import Row, write_rows
from branchfit.store.encoder import find_encoder, save_encoder

FEW_ROWS = ["Good.", "Bad."], ["pos", "neg"]


def lstm_settings(job: Job) -> list[str]:
    sizes = [f"encoder.embedding={job.lstm.embedding}", f"encoder.hidden={job.lstm.hidden}"]
    return ["stage=pretrain", "encoder=awd_lstm", *sizes]


def train(job: Job, out: Path, rows: tuple[list[str], list[str]], *overrides: str) -> float:
    """Seconds for a whole run from a cold cache, with nothing held out, as on fastai's side."""
    from branchfit.settings.compose import compose_settings
    from branchfit.training import launch
    from branchfit.training.engine import loop  # noqa: F401

    # The first optimiser imports much of torch, which fastai has done by now.
    torch.optim.AdamW([torch.zeros(1)])
    with tempfile.TemporaryDirectory() as scratch:
        file = write_rows(Path(scratch) / "rows.parquet", list(map(Row, *rows)))
        shared = [f"out={out}", f"cache={scratch}", f"data.train={file}"]
        shared += ["data.holdout=0", "save.report=false", "trainer.devices=1", f"trainer.threads={job.threads}"]
        shared += [f"trainer.accelerator={job.device}", f"trainer.precision={job.precision}"]
        began = now()
        launch.train(compose_settings([*shared, *overrides]))
        return now() - began


def prepare(job: Job) -> Timing:
    folder = Path(job.folder)
    sizes = [*lstm_settings(job), f"tokenizer.vocab_size={job.lstm.vocabulary}", "schedule.batch_size=2"]
    train(job, folder / "random", job.rows(), *sizes, "trainer.max_steps=1")
    saved = find_encoder(folder / "random")
    assert saved.manifest.vocab_size == job.lstm.vocabulary
    # Fresh weights give states far smaller than a trained model's, which int8 would be refused for.
    encoder = saved.load()
    for name, weight in encoder.state_dict().items():
        weight *= 10 if name == "embedding" else 4 if "weight_ih" in name else 1
    save_encoder(folder / "lm", encoder, saved.tokenizer, "random", None, saved.load_decoder())
    train(job, folder / "classifier", FEW_ROWS, f"pretrained={folder / 'lm'}", "trainer.max_steps=2")
    return Timing(0)


def predicting(job: Job, calls: list[list[str]]) -> Timing:
    model = branchfit.load(Path(job.folder) / "classifier", device=job.device, precision=job.precision)
    model.predict(["Warm up."])
    began = now()
    for texts in calls:
        assert len(model.predict(texts)) == len(texts)
    return Timing((now() - began) / len(calls))


def transformer(job: Job) -> Timing:
    folder, texts = Path(job.folder) / "transformer", job.rows(job.texts)[0]
    model = branchfit.load(folder, device=job.device)
    model.predict(texts[:8])
    began = now()
    assert len(model.predict(texts)) == len(texts)
    middle = now()
    for text in (alone := texts[: ONE_AT_A_TIME[job.texts]]):
        model.predict([text])
    one_text = (now() - middle) / len(alone)
    return Timing(middle - began, one_text)


def recipe(job: Job, *overrides: str) -> Timing:
    start = Path(job.folder) / "lm"
    with tempfile.TemporaryDirectory() as out:
        seconds = train(job, Path(out), job.rows(), f"pretrained={start}", *overrides)
    return Timing(seconds)


def gradual(job: Job) -> Timing:
    from branchfit.core.steps import Steps

    marks: list[float] = []
    # A phase ends with a checkpoint, which is not part of an epoch.
    new_optimizer = Steps.new_optimizer
    epochs = LAST_PHASE_EPOCHS if job.whole else 1
    with (
        patch.object(Steps, "new_optimizer", lambda module: marks.append(now()) or new_optimizer(module)),
        patch.object(Steps, "carried_state", lambda module: marks.append(now()) or {}),
    ):
        timing = recipe(job, "schedule=gradual", f"schedule.epochs={epochs}", "trainer.checkpoint_seconds=1e9")
    return Timing(timing.seconds + (LAST_PHASE_EPOCHS - epochs) * (marks[-1] - marks[-2]))


def language_model(job: Job) -> Timing:
    sizes = [*lstm_settings(job), f"tokenizer.path={job.folder}/lm", f"schedule.window={WINDOW}"]
    sizes += [f"schedule.batch_size={STREAMS}", f"trainer.max_steps={LM_STEPS[job.device]}"]
    with tempfile.TemporaryDirectory() as out:
        train(job, Path(out), job.rows(), *sizes)
        with (Path(out) / "history.csv").open() as file:
            speeds = [float(row["value"]) for row in csv.DictReader(file) if row["metric"].endswith("per_second")]
    return Timing(STREAMS * WINDOW / median(speeds[1:]))


if __name__ == "__main__":
    answer(
        {
            "prepare": prepare,
            "predict_many": lambda job: predicting(job, [job.rows()[0]]),
            "predict_one": lambda job: predicting(job, [[text] for text in job.rows()[0]]),
            "transformer": transformer,
            "head_only": lambda job: recipe(job, f"schedule.epochs={HEAD_EPOCHS}"),
            "language_model": language_model,
            "gradual": gradual,
        }
    )

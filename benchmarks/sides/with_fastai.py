"""fastai's side, through its own high-level interface. Imports are not timed."""

from contextlib import contextmanager, nullcontext
from itertools import pairwise
from statistics import median

import pandas as pd
import torch
from fastai.text import all as fastai

from benchmarks.sides.job import HEAD_EPOCHS, LAST_PHASE_EPOCHS, LM_STEPS, STREAMS, WINDOW, Job, Timing, answer, now


class NoValidation(fastai.Callback):
    def before_validate(self) -> None:
        raise fastai.CancelValidException


def vocabulary(job: Job) -> list[str]:
    return fastai.load_pickle(f"{job.folder}/fastai-vocabulary.pkl")


def prepare(job: Job) -> Timing:
    _, counts = fastai.tokenize_df(pd.DataFrame({"text": job.rows()[0]}), "text", n_workers=job.threads)
    words = fastai.make_vocab(counts, min_freq=1, max_vocab=job.lstm.vocabulary)[: job.lstm.vocabulary]
    assert len(words) == job.lstm.vocabulary
    fastai.save_pickle(f"{job.folder}/fastai-vocabulary.pkl", words)
    return Timing(0)


def loaders(job: Job, texts: list[str], labels: list[str] | None, batch: int, window: int) -> fastai.DataLoaders:
    text = fastai.TextBlock.from_df("text", vocabulary(job), is_lm=not labels, seq_len=window, n_workers=job.threads)
    block = fastai.DataBlock(
        blocks=(text, fastai.CategoryBlock) if labels else text,
        get_x=fastai.ColReader("text"),
        get_y=fastai.ColReader("label") if labels else None,
        # It needs a validation row. Neither side scores it.
        splitter=lambda rows: (list(range(len(rows))), [0]),
    )
    frame = pd.DataFrame({"text": texts, "label": labels})
    return block.dataloaders(frame, bs=batch, seq_len=window, num_workers=0, device=torch.device(job.device))


@contextmanager
def running(job: Job, learner: fastai.Learner):
    if job.precision == "fp16":
        learner.to_fp16()
    # Its own to_bf16 acts only on a GPU. One autocast around all steps must not keep the first step's weights.
    cast = torch.autocast(job.device, torch.bfloat16, cache_enabled=False) if job.precision == "bf16" else nullcontext()
    with learner.no_bar(), learner.no_logging(), cast:
        yield


def sized(job: Job, config: dict[str, object]) -> dict[str, object]:
    return config | {"emb_sz": job.lstm.embedding, "n_hid": job.lstm.hidden}


def classifier(job: Job, texts: list[str], labels: list[str]) -> fastai.Learner:
    data = loaders(job, texts, labels, 24, 72)
    config = sized(job, fastai.awd_lstm_clas_config)
    return fastai.text_classifier_learner(
        data, fastai.AWD_LSTM, config=config, pretrained=False, drop_mult=1.25, wd=0.1
    )


def predict_many(job: Job) -> Timing:
    texts, labels = job.rows()
    learner = classifier(job, texts[:24], labels[:24])
    with running(job, learner):
        learner.predict("Warm up.")
        began = now()
        data = learner.dls.test_dl(texts, bs=job.batch)
        assert len(learner.get_preds(dl=data)[0]) == len(texts)
        return Timing(now() - began)


def predict_one(job: Job) -> Timing:
    texts, labels = job.rows()
    learner = classifier(job, texts * 24, labels * 24)
    with running(job, learner):
        learner.predict("Warm up.")
        began = now()
        for text in texts:
            learner.predict(text)
        return Timing((now() - began) / len(texts))


def recipe(job: Job, phases: list[tuple[int, float]], last_epochs: int) -> Timing:
    """Each phase is how many layer groups train, and the peak rate."""
    began = now()
    learner = classifier(job, *job.rows())
    with running(job, learner):
        for groups, rate in phases:
            learner.freeze_to(-groups)
            phase_began = now()
            epochs = last_epochs if job.whole and groups == phases[-1][0] else 1
            learner.fit_one_cycle(epochs, slice(rate / 2.6**4, rate), cbs=NoValidation())
    return Timing(now() - began + (last_epochs - epochs) * (now() - phase_began))


def language_model(job: Job) -> Timing:
    data = loaders(job, job.rows()[0], None, STREAMS, WINDOW)
    config = sized(job, fastai.awd_lstm_lm_config)
    learner = fastai.language_model_learner(data, fastai.AWD_LSTM, config, pretrained=False, drop_mult=0.5, wd=0.1)
    ends = []

    class Clock(fastai.Callback):
        def after_batch(self) -> None:
            ends.append(now())
            if len(ends) == LM_STEPS[job.device]:
                raise fastai.CancelFitException

    with running(job, learner):
        learner.fit_one_cycle(1, 0.002, cbs=[Clock(), fastai.GradientClip(1.0)])
    return Timing(median(later - earlier for earlier, later in pairwise(ends)))


if __name__ == "__main__":
    answer(
        {
            "prepare": prepare,
            "predict_many": predict_many,
            "predict_one": predict_one,
            "head_only": lambda job: recipe(job, [(1, 0.02)], HEAD_EPOCHS),
            "language_model": language_model,
            "gradual": lambda job: recipe(job, [(1, 0.02), (2, 0.01), (3, 0.005), (5, 0.001)], LAST_PHASE_EPOCHS),
        }
    )

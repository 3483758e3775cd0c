import pytest
import torch
from sklearn.metrics import average_precision_score, f1_score
from support.runs import TEST, TINY_ENCODER, TRAIN, metrics, sample_rows, train, warnings_of, write_csv

import branchfit


def test_head_only_encodes_each_text_once_and_later_runs_reuse_it(tmp_path, tiny_lm, encoded):
    arguments = [f"pretrained={tiny_lm}", f"cache={tmp_path / 'cache'}", "trainer.max_steps=40"]
    train(tmp_path / "first", *arguments, "data.sample=100")
    assert len(encoded) == 200
    train(tmp_path / "second", *arguments, "head=concat", "seed=1")
    assert len(encoded) == 500


def test_cached_states_train_as_the_encoder_itself_does(tmp_path, tiny_lm):
    def losses(name, *more):
        lines = (train(tmp_path / name, *arguments, *more) / "history.csv").read_text().splitlines()
        return [float(line.split(",")[2]) for line in lines if ",train/loss," in line]

    arguments = [f"pretrained={tiny_lm}", "schedule.drop_mult=0", "data.sample=50", "data.folds=null"]
    cached = losses("cached")
    assert len(cached) == 8
    assert losses("live", "schedule.cache_states=false", "trainer.token_budget=200") == pytest.approx(cached, abs=1e-3)


def test_the_end_of_a_long_document_decides(tmp_path, tiny_lm):
    rows = [(f"{n} " + "the film " * 1000 + word * 5, word) for n in range(8) for word in ("good ", "never ")]
    data = f"data.train={write_csv(tmp_path / 'long.csv', rows)}"
    settings = ["schedule.batch_size=8", "schedule.drop_mult=0", "trainer.max_steps=40", "data.holdout=0"]
    run = train(tmp_path / "run", f"pretrained={tiny_lm}", data, *settings)
    assert branchfit.load(run).predict([text for text, _ in rows]) == [label for _, label in rows]


@pytest.mark.parametrize("count", [2, 25])
def test_any_number_of_rows_trains(tmp_path, tiny_lm, count):
    data = write_csv(tmp_path / "few.csv", [(f"text {n}", n % 2) for n in range(count)])
    run = train(tmp_path / "run", f"pretrained={tiny_lm}", f"data.train={data}", "data.holdout=0")
    assert metrics(run) == {"train/rows": count}
    assert branchfit.load(run).labels == ["0", "1"]


@pytest.mark.parametrize("start", [["schedule=head_only"], ["schedule=gradual"], TINY_ENCODER], ids=lambda s: s[0])
def test_metrics_are_those_of_the_saved_model(tmp_path, tiny_lm, start):
    run = train(tmp_path, *(start if start is TINY_ENCODER else [f"pretrained={tiny_lm}", *start]))
    model, (texts, labels) = branchfit.load(run, precision="fp32"), zip(*sample_rows(TEST), strict=True)
    decided = model.predict(texts)
    expected = {
        "test/rows": 100,
        "test/accuracy": sum(map(str.__eq__, decided, labels)) / 100,
        "test/macro_f1": f1_score(labels, decided, average="macro"),
        "test/average_precision": average_precision_score(labels, model.predict_proba(texts)[:, 1], pos_label="pos"),
        "majority/test/accuracy": 0.5,
    }
    assert {key: metrics(run)[key] for key in expected} == pytest.approx(expected, abs=1e-3)
    assert metrics(run)["tfidf/test/accuracy"] > 0.65


@pytest.mark.parametrize("schedule", ["head_only", "gradual"])
def test_a_classifier_trains_in_mixed_precision(tmp_path, tiny_lm, schedule):
    arguments = [f"pretrained={tiny_lm}", f"schedule={schedule}", "data.sample=40", "data.folds=null", "baselines=[]"]
    exact, mixed = (
        metrics(train(tmp_path / name, *arguments, "schedule.drop_mult=0", f"trainer.precision={name}"))["test/loss"]
        for name in ("32-true", "bf16-mixed")
    )
    assert mixed != exact and mixed == pytest.approx(exact, rel=0.1)


def test_the_sample_size_includes_validation(tmp_path, tiny_lm):
    files = [f"data.train={TRAIN}", f"data.validation={TEST}"]
    for name, data in {"held": [], "given": files}.items():
        scores = metrics(train(tmp_path / name, f"pretrained={tiny_lm}", "data.sample=50", "data.folds=null", *data))
        assert (scores["train/rows"], scores["validation/rows"]) == (45, 5)


def test_a_model_no_better_than_the_majority_class_is_warned_about(tmp_path, tiny_lm):
    data = write_csv(tmp_path / "same.csv", [("one text", "a" if n % 5 else "b") for n in range(50)])
    run = train(tmp_path / "run", f"pretrained={tiny_lm}", f"data.train={data}", f"data.test={data}")
    assert "does not beat the majority class" in warnings_of(run)
    assert "also stand in train" in warnings_of(run)


def test_the_mixs_weights_are_logged(tmp_path, tiny_lm):
    history = (train(tmp_path, f"pretrained={tiny_lm}", "layers=mix") / "history.csv").read_text().splitlines()
    last = [float(line.split(",")[2]) for line in history if line.startswith("8,mix/layer_")]
    assert sum(last) == pytest.approx(1) and len(set(last)) == 3


def test_layers_above_the_chosen_one_are_not_run(tmp_path, monkeypatch, tiny_lm):
    widths, lstm = set(), torch.lstm
    monkeypatch.setattr(torch, "lstm", lambda inputs, *rest: widths.add(inputs.shape[-1]) or lstm(inputs, *rest))
    run = train(tmp_path, f"pretrained={tiny_lm}", "layers.index=1", "schedule=full")
    branchfit.load(run, precision="fp32").predict(["a text"])
    assert widths == {16}


def test_mean_pooling_is_a_baseline_on_request(tmp_path):
    scores = metrics(train(tmp_path, "baselines=mean_pool", "trainer.max_steps=1"))
    assert scores["mean_pool/test/accuracy"] > 0.7 and "tfidf/test/accuracy" not in scores

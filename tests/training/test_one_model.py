"""`train experiment=auto` gives the model of `branchfit.fit`."""

import pytest
import torch
from support.encoder_zoo import pretrained
from support.runs import assert_equal_weights, exit_codes, sample_rows, start_ranks, write_csv

import branchfit
from branchfit.settings.compose import compose_settings
from branchfit.store.head import stored
from branchfit.training import launch

ROWS = [(text[:120], label) for text, label in sample_rows()[:24]]
NEW_TEXTS = [text[:120] for text, _ in sample_rows()[24:64]]
SHORT = {"trainer.max_steps": 25, "trainer.precision": "fp32"}


@pytest.fixture
def encoder(tmp_path_factory):
    return pretrained(tmp_path_factory, "headless")


def fit(encoder, settings):
    texts, labels = map(list, zip(*ROWS, strict=True))
    return branchfit.fit(texts, labels, pretrained=encoder, device="cpu", settings=settings)


def train_auto(out, file, encoder, settings):
    words = ["experiment=auto", f"data.train={file}", f"pretrained={encoder}", "trainer.accelerator=cpu"]
    words += [f"{key}={value}" for key, value in settings.items()]
    launch.train(compose_settings([*words, "save.report=false", f"out={out}"]))


def weights(model):
    tensors = stored(model._head).tensors
    assert any(name.startswith("adapter.") for name in tensors)
    return tensors


@pytest.mark.slow
def test_on_one_rank_the_weights_are_equal_with_nothing_set(tmp_path, encoder):
    train_auto(tmp_path / "run", write_csv(tmp_path / "rows.csv", ROWS), encoder, {})
    assert_equal_weights(weights(branchfit.load(tmp_path / "run")), weights(fit(encoder, {})))


@pytest.mark.slow
def test_on_two_ranks_they_are_within_rounding_with_dropout_on(tmp_path, encoder):
    """The ranks sum an adapter's gradient in another order. int8 and hundreds of steps would magnify that."""
    file = write_csv(tmp_path / "rows.csv", ROWS)
    assert exit_codes(start_ranks(2, train_auto, tmp_path / "run", file, encoder, SHORT), 900) == [0, 0]
    on_two, fitted = branchfit.load(tmp_path / "run", device="cpu", precision="fp32"), fit(encoder, SHORT)
    torch.testing.assert_close(weights(on_two), weights(fitted), atol=5e-3, rtol=0)
    assert on_two.predict_proba(NEW_TEXTS) == pytest.approx(fitted.predict_proba(NEW_TEXTS), abs=1e-3)

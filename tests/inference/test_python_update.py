"""`Classifier.update`."""

import gc

import numpy as np
import pytest
from support.exported import HUB_MODEL
from support.runs import write_csv
from support.tickets import tickets

import branchfit
from branchfit.errors import BranchFitError

TEXTS = ["reset my password", "my password is wrong", "A warm and funny film."]


def load(folder, head=None):
    return branchfit.load(folder, head, "cpu", "fp32")


@pytest.mark.parametrize(
    ("head", "labels", "cells"),
    [
        ("label", ["login", "login", None], ["login", "login"]),
        ("tags", [["login"], ["login", "neg"], None], ["login", "login;neg"]),
        ("length", [17, 20.5, None], [17, 20.5]),
    ],
)
def test_it_gives_the_commands_model_and_leaves_the_old_one(branchfit_cli, tmp_path, head, labels, cells):
    old = load(HUB_MODEL, head)
    before = old.predict(TEXTS)
    new = old.update(TEXTS, labels).save(tmp_path / "saved")
    rows = write_csv(tmp_path / "rows.csv", zip(TEXTS, cells, strict=False), ("text", head))
    options = ["--head", head, "--out", tmp_path / "new", "--device", "cpu", "--precision", "fp32"]
    code, _, messages = branchfit_cli("update", HUB_MODEL, rows, *options)
    assert code == 0, messages
    assert old.predict(TEXTS) == before != new.predict(TEXTS)
    for other in (load(tmp_path / "saved"), load(tmp_path / "new", head)):
        for text in TEXTS:
            assert other.explain(text).logits == pytest.approx(new.explain(text).logits, abs=1e-4, rel=1e-5)


def test_it_outlives_the_fitted_model_and_does_not_claim_its_scores(tmp_path, tiny_lm):
    texts, labels = zip(*tickets(12), strict=True)
    old = branchfit.fit(texts, labels, pretrained=tiny_lm, settings={"trainer.max_steps": 2})
    new = old.update(np.array(TEXTS[:2]), np.array([7, 7]))
    assert old.scores and not new.scores
    del old
    gc.collect()
    new.save(tmp_path / "new")
    assert load(tmp_path / "new").labels == ["billing", "delivery", "quality", "7"]


@pytest.mark.parametrize(
    ("head", "arguments", "reason"),
    [
        ("label", (TEXTS, ["neg"]), "3 texts and 1 labels"),
        ("label", (TEXTS, [None] * 3), "no text has a label"),
        ("label", (TEXTS, ["neg"] * 3, "neg"), "redefine is one string"),
        (None, (TEXTS, ["neg"] * 3), "head=NAME"),
    ],
)
def test_a_mistake_is_named(head, arguments, reason):
    with pytest.raises(BranchFitError, match=reason):
        load(HUB_MODEL, head).update(*arguments)

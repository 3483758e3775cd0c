"""A long text is classified part by part, with the whole text's result."""

import numpy as np
import pytest
from support.encoder_zoo import pretrained
from support.runs import sample_rows, train
from support.tickets import ticket_file

import branchfit
from branchfit.inference import model as inference
from branchfit.nn.readout import Readout

TEXT = " ".join(text for text, _ in sample_rows())[:40_000]


@pytest.mark.parametrize(
    ("encoder", "arguments"),
    [
        ("forward", ["head=concat"]),
        ("forward", ["head=self_attention_small", "layers=mix"]),
        ("forward", ["head=no_att", "layers=cells"]),
        ("backward", ["head=dot_product"]),
        ("pair", ["head=branching"]),
        ("bilstm", ["head=hybrid", "layers=concat"]),
        ("masked", ["head=hybrid", "schedule=adapter"]),
        ("causal", ["head=branching", "layers.index=2"]),
    ],
)
def test_parts_give_the_whole_texts_probabilities(tmp_path, tmp_path_factory, monkeypatch, encoder, arguments):
    rows = [f"data.train={ticket_file(tmp_path, 12)}", "data.folds=null", "data.holdout=0", "baselines=[]"]
    run = train(tmp_path / "run", f"pretrained={pretrained(tmp_path_factory, encoder)}", *rows, *arguments)
    model, texts = branchfit.load(run, precision="fp32"), ["short", TEXT, "late"]
    monkeypatch.setattr(inference, "TOKEN_BUDGET", 10**9)
    whole = model.predict_proba(texts)

    held, standardised = [], Readout.standardised
    monkeypatch.setattr(inference, "TOKEN_BUDGET", 1000)
    monkeypatch.setattr(Readout, "standardised", lambda self, own: held.append(own.shape[1]) or standardised(self, own))
    np.testing.assert_allclose(model.predict_proba(texts), whole, atol=1e-4)
    assert max(held) < sum(held) / 2

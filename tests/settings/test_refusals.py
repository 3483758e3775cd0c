"""Combinations of encoders that make no sense are refused before training, with the reason."""

import re

import pytest
from support.encoder_zoo import pretrained
from support.runs import SHORT_LM, TINY_ENCODER, TRAIN, train

from branchfit.errors import BranchFitError

FINETUNE = f"stage=finetune data.train={TRAIN}"
_ODD = {"other_tokenizer": "tokenizer.vocab_size=400", "shallow": "encoder.layers=2"}


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (f"stage=pretrain data.train={TRAIN} encoder=bilstm", "a bilstm sees the token"),
        (FINETUNE + " pretrained={bilstm}", "a bilstm sees the token"),
        ("encoder=bilstm direction=backward", "direction= is for the AWD-LSTM"),
        (FINETUNE + " pretrained={causal} direction=backward", "direction= is for the AWD-LSTM"),
        ("pretrained=[a,b,c]", "more than two models"),
        (FINETUNE + " pretrained={pair}", "run stage=finetune on each"),
        (FINETUNE + " pretrained={forward} direction=backward", "keeps the pretrained model's direction"),
        ("pretrained=[{forward},{causal}]", "made of two AWD-LSTMs"),
        ("pretrained=[{forward},{bilstm}]", "made of two AWD-LSTMs"),
        ("pretrained=[{forward},{forward}]", "one forward and one backward"),
        ("pretrained=[{both},{backward}]", "one forward and one backward"),
        ("pretrained=[{forward},{other_tokenizer}]", "tokenizers differ"),
        ("pretrained=[{forward},{shallow}]", "differ in depth"),
        ("pretrained={masked} layers=cells", "no cell states"),
        (FINETUNE + " pretrained={masked} tokenizer.vocab_size=400", "keeps its own tokenizer"),
        ("pretrained={forward} tokenizer.prefix=query:", "tokenizer.prefix goes with"),
        (FINETUNE + " pretrained={masked} schedule.gist_weight=1", "its own loss"),
        (FINETUNE + " pretrained={headless}", "no LM head to fine-tune"),
    ],
    ids=lambda value: value.replace(str(TRAIN), "text"),
)
def test_nonsense_is_refused_before_the_run_starts(tmp_path, tmp_path_factory, arguments, reason):
    def location(name):
        if name not in _ODD:
            return pretrained(tmp_path_factory, name)
        odd = [*TINY_ENCODER, *SHORT_LM, "direction=backward", _ODD[name], "trainer.max_steps=1"]
        return train(tmp_path / name, "stage=pretrain", *odd)

    locations = {name: location(name) for name in re.findall(r"{(\w+)}", arguments)}
    with pytest.raises(BranchFitError, match=reason):
        train(tmp_path / "run", *(argument.format(**locations) for argument in re.split(r" (?=[\w.]+=)", arguments)))
    assert not (tmp_path / "run").exists()

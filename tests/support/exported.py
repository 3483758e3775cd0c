"""An exported model against the one that it came from."""

import numpy as np
import pytest

from support.runs import ROOT

HUB_MODEL = ROOT / "tests/released/format-2/hub"


def within_tolerance(value):
    if isinstance(value, dict):
        return {key: within_tolerance(own) for key, own in value.items()}
    if isinstance(value, list):
        return [within_tolerance(own) for own in value]
    return pytest.approx(value, rel=0, abs=1e-4) if isinstance(value, float) else value


def assert_predicts_alike(exported, model, texts):
    assert exported.labels == model.labels
    assert exported.predict(texts) == within_tolerance(model.predict(texts))
    if model.labels != ["value"]:
        np.testing.assert_allclose(exported.predict_proba(texts), model.predict_proba(texts), rtol=0, atol=1e-4)


def assert_adds_up(explanation):
    for label in explanation.bias:
        by_token = explanation.bias[label] + sum(token.contributions[label] for token in explanation.tokens)
        by_word = explanation.starting_point[label] + sum(word.contributions[label] for word in explanation.words)
        assert [by_token, by_word] == pytest.approx([explanation.logits[label]] * 2, abs=1e-4)


def assert_answers_alike(exported, model, texts):
    assert_predicts_alike(exported, model, texts)
    for text in texts[-4:]:
        explanation = exported.explain(text)
        assert explanation.to_dict() == within_tolerance(model.explain(text).to_dict())
        if explanation.exact:
            assert_adds_up(explanation)

"""With a transformer, the labelling page colours words by relevance, as `explain` does."""

import pytest
from support.encoder_zoo import pretrained
from support.labelling import answer, opened, unlabelled

from branchfit.inference import model as inference
from branchfit.labelling.page.views import Views


def test_the_words_are_carried_back_through_the_encoder_and_add_up_to_the_guess(
    tmp_path, tmp_path_factory, monkeypatch
):
    explain_by_relevance = inference.explain_by_relevance
    explanations = []

    def recording(*arguments):
        explanations.extend(explain_by_relevance(*arguments))
        return explanations[-1:]

    monkeypatch.setattr(inference, "explain_by_relevance", recording)
    with opened(unlabelled(tmp_path, 40), pretrained=pretrained(tmp_path_factory, "masked")) as loop:
        row = answer(loop, 11)[-1].row
        classifier = loop.classifier
        logits = classifier.logits(loop.texts.texts([row]))
        for name, logit in zip(classifier.task.labels, classifier.task.centred(logits)[0].tolist(), strict=True):
            shown = Views(loop, loop.file).explanation(loop.pool.keys[row], name)
            [parts] = shown["fields"]
            words = [(text, amount) for text, amount in parts if text.strip()]
            assert words == [(word.text, word.contributions[name]) for word in explanations[-1].words]
            assert shown["starting_point"] + sum(amount for _, amount in words) == pytest.approx(logit, abs=0.05)

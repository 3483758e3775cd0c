"""Ways to rank a text's tokens by how much they speak for a class: ours, and those that it is measured against.

Each gives a score for every token that stands in the text. Markers are left out, and are never deleted.
"""

from functools import cached_property

import numpy as np
import torch

from branchfit.features.compute import Compute
from branchfit.features.pooling import read_logits
from branchfit.inference.model import Model
from branchfit.nn.heads.base import mean_state
from branchfit.nn.terms import unit_centred
from branchfit.runtime.excerpts import with_spans


class Subject:
    """A model of one single-label head, in fp32."""

    def __init__(self, folder):
        self.model = Model(folder, Compute.choose("cpu", "fp32"))
        [self.head] = self.model.load_heads().values()
        self.task = self.head.description.task
        self._explanation = None

    @cached_property
    def torch_encoder(self):
        return self.model.torch_encoder().eval()

    def ids(self, document):
        return self._read(document)[0]

    def spans(self, document):
        """By the token's position, for those that stand in the text."""
        return {at: span for at, span in enumerate(self._read(document)[1]) if span.start is not None}

    def _read(self, document):
        """The ids and spans of the tokens that the head reads."""
        tokenizer = self.model.tokenizer
        return with_spans(tokenizer.encode([document])[0], tokenizer.spans(document), self.head.description.excerpts)

    def logits(self, encoded):
        """Centred, as an explanation's are."""
        states = self.model.states(encoded, [self.head])
        return self.task.centred(read_logits(states, range(len(encoded)), [self.head.readout])[0])

    def explain(self, document, labels):
        """With the likeliest classes too, so that it costs what a user's call does. The last one is kept."""
        last = self._explanation
        if last is None or tuple(last.text.values()) != document or not set(labels) <= set(last.bias):
            [self._explanation] = self.model.explain([document], {"": self.head}, [labels])[""]
        return self._explanation


def relevance(subject, document, label):
    tokens = subject.explain(document, [label]).tokens
    return [token.contributions[label] for token in tokens if token.start is not None]


def occlusion(subject, document, label):
    """The fall in the logit when one token is deleted."""
    ids = subject.ids(document)
    shortened = [np.delete(ids, at) for at in subject.spans(document)]
    logits = subject.logits([ids, *shortened])[:, subject.task.labels.index(label)]
    return (logits[0] - logits[1:]).tolist()


def at_random(subject, document, label):
    return np.random.default_rng(subject.ids(document)).random(len(subject.spans(document))).tolist()


def integrated_gradients(subject, document, label):
    """Captum's, with its 50 steps, from the text with its tokens' embeddings at zero. N-grams have no gradient."""
    from captum.attr import IntegratedGradients

    encoder, readout = subject.torch_encoder, subject.head.readout
    ids, in_text = torch.from_numpy(subject.ids(document)).long()[None], list(subject.spans(document))
    table = encoder.model.get_input_embeddings()

    def logits(embeddings):
        batch = ids.expand(len(embeddings), -1)
        mask = torch.ones_like(batch, dtype=torch.bool)
        with table.register_forward_hook(lambda module, inputs, output: embeddings):
            layers = encoder.read_windows(batch, mask, readout.selection)
        vector = readout.pool(layers, mask, batch).vector
        if terms := readout.terms:
            # The readout gives its linear terms no gradient. This adds nothing to their value but the mean state's.
            mean_term = unit_centred(mean_state(readout.join(layers), mask), terms.centre) @ terms.mean_weight
            vector = vector + torch.nn.functional.pad(
                mean_term - mean_term.detach(), (vector.shape[1] - readout.outputs, 0)
            )
        return subject.task.centred(readout.classify(vector))

    embeddings = table(ids).detach()
    baseline = embeddings.clone()
    baseline[0, in_text] = 0
    attributions = IntegratedGradients(logits).attribute(embeddings, baseline, subject.task.labels.index(label))
    return attributions[0, in_text].sum(1).tolist()


def shap_values(subject, document, label):
    """SHAP's explainer for text, with its 500 evaluations at most. A masked token is deleted, as in the test."""
    import shap

    def tokenizer(text, return_offsets_mapping=True):
        offsets = [(span.start, span.end) for span in subject.spans((text,)).values()] if text else []
        return {"input_ids": [text[start:end] for start, end in offsets], "offset_mapping": offsets}

    def logits(texts):
        encoded = subject.model.tokenizer.encode([(str(text),) for text in texts])
        return subject.logits(encoded)[:, subject.task.labels.index(label)].numpy()

    # Given as an argument, an empty mask would be looked up in the vocabulary.
    tokenizer.mask_token = ""
    tokenizer.mask_token_id = 0
    masker = shap.maskers.Text(tokenizer, collapse_mask_token=True)
    return shap.Explainer(logits, masker, seed=0)(list(document), silent=True).values[0].tolist()


RANKINGS = {"relevance": relevance, "occlusion": occlusion, "random": at_random}
PEERS = {"integrated gradients": integrated_gradients, "SHAP": shap_values}

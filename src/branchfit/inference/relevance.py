"""A transformer's explanations. Its last states all hold the class, so each logit is carried back to the tokens.

The logits are those of the prediction, in whatever precision the model runs. The way back is always in fp32.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from branchfit.data.batches import TOKEN_BUDGET
from branchfit.features.compute import Compute
from branchfit.features.long_text import long_text_outputs
from branchfit.features.relevance import relevance
from branchfit.features.states import LiveStates
from branchfit.inference.explanation import Explanation, Question, logits_by_label, unexplained
from branchfit.nn.encoders.hub import HubEncoder
from branchfit.nn.readout import Readout, Totals
from branchfit.runtime.batches import micro_batches
from branchfit.runtime.relevance import Plan, labels_to_explain, plan_passes, tokens_and_bias
from branchfit.store.head import SavedHead
from branchfit.tasks.base import finite


@torch.no_grad()
def predict_with_totals(states: LiveStates, compute: Compute, readout: Readout) -> list[tuple[Tensor, Totals]]:
    """Each text's logits [outputs], as predicting gives them. A long one is never held as states."""
    results = {}
    short = np.flatnonzero(states.lengths <= TOKEN_BUDGET).tolist()
    for positions, batch in states.batches(short):
        logits = readout.classify(batch.pool(readout).vector).cpu()
        for position, text_logits, layers in zip(positions, logits, batch.unpadded(), strict=True):
            whole = [layers[key][None] for key in readout.selection.keys]
            results[short[position]] = text_logits, readout.totals([whole])
    for index in np.flatnonzero(states.lengths > TOKEN_BUDGET).tolist():
        ids = states.tokens[index]
        [outputs] = long_text_outputs(states.encoder, compute, ids, [readout])
        with compute.autocast():
            parts = states.encoder.parts(torch.from_numpy(ids).to(compute.device).long(), readout.selection)
            results[index] = outputs.logits[0], readout.totals(parts)
    return [results[index] for index in range(len(results))]


@torch.no_grad()
def explain_by_relevance(
    encoder: HubEncoder,
    head: SavedHead,
    questions: Sequence[Question],
    predicted: Sequence[tuple[Tensor, Totals]],
    empty_logits: Tensor,
    likeliest: int,
) -> list[Explanation]:
    """`predicted` is from `predict_with_totals`, and `empty_logits` are those of a text with nothing in it."""
    starting_point = logits_by_label(head, empty_logits)
    explanations = [
        unexplained(head, question.document, logits) for question, (logits, _) in zip(questions, predicted, strict=True)
    ]
    plans = [
        _plan(head, labels_to_explain(explanation.logits, explanation.prediction, question.labels, likeliest))
        for question, explanation in zip(questions, explanations, strict=True)
    ]
    for group in _groups(questions, plans):
        totals = [predicted[index][1] for index in group]
        targets = torch.from_numpy(np.stack([plans[index].targets for index in group])).to(totals[0].mean.device)
        results = relevance(encoder, head.readout, [questions[index].ids for index in group], totals, targets)
        for index, text_totals, by_pass in zip(group, totals, results, strict=True):
            explanation, plan = explanations[index], plans[index]
            tokens, bias = tokens_and_bias(
                explanation.text,
                questions[index].spans,
                {label: explanation.logits[label] for label in plan.labels},
                starting_point,
                finite(by_pass).numpy(force=True) @ plan.mixing,
                None if head.readout.head_spec.has_linear_terms else text_totals.attention[0].numpy(force=True),
            )
            explanations[index] = replace(explanation, tokens=tokens, bias=bias)
    return explanations


def _plan(head: SavedHead, labels: list[str]) -> Plan:
    task = head.description.task
    one_hot = functional.one_hot(torch.tensor([task.labels.index(label) for label in labels]), len(task.labels))
    return plan_passes(labels, task.centred(one_hot.float()).numpy())


def _groups(questions: Sequence[Question], plans: Sequence[Plan]) -> Iterator[list[int]]:
    """Texts of like length, which need as many passes."""
    by_passes = defaultdict(list)
    for index, plan in enumerate(plans):
        by_passes[len(plan.targets)].append(index)
    for indices in by_passes.values():
        for positions in micro_batches([len(questions[index].ids) for index in indices], TOKEN_BUDGET):
            yield [indices[position] for position in positions]

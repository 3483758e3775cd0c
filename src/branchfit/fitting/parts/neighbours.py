"""Neighbours: a linear model that learns, for each unlabelled text, the guesses of the texts most like it.

    logits = (1 − share)·the head's + share·(W·z + b) ÷ sharpness

A head with few labels errs on single texts in ways that their neighbours do not share, so their mean guess is right
more often than its own. That holds while a class is much larger than a neighbourhood, and so not among many classes.
"""

import torch
from torch import Tensor
from torch.nn import functional

from branchfit.fitting.adapter import MANY_CLASSES
from branchfit.fitting.parts.linear import BIAS_FEATURE, minimise
from branchfit.fitting.parts.names import NEGLIGIBLE
from branchfit.nn.readout import Readout
from branchfit.nn.terms import unit_centred

NEIGHBOURS = 4
FEWEST_TEXTS_A_CLASS = 50
# Sharper than the head's own probabilities, or the model would only learn its doubts.
SHARPNESS = 2
INVERSE_REGULARISATION = 1
MOST_SHARE = 2 / 3
# A head with more labels knows more than the encoder's own likeness does.
ROWS_A_CLASS_AT_SHARES = (8, 32)


def neighbours_share(classes: int, labelled_rows: int, unlabelled_texts: int) -> float:
    if classes >= MANY_CLASSES or unlabelled_texts < FEWEST_TEXTS_A_CLASS * classes:
        return 0
    at_most, at_none = ROWS_A_CLASS_AT_SHARES
    return MOST_SHARE * min(max((at_none - labelled_rows / classes) / (at_none - at_most), 0), 1)


def add_neighbours(readout: Readout, logits: Tensor, means: Tensor, frozen_means: Tensor, share: float) -> None:
    """To a finished single-label readout, which gives some unlabelled texts these `logits` and `means`.

    Likeness is judged by `frozen_means`, from the encoder alone: an adapter has drawn together what the head guesses
    alike, and its neighbours would repeat the head's errors.
    """
    terms = readout.add_terms()
    frozen = unit_centred(frozen_means, frozen_means.mean(0))
    nearest = (frozen @ frozen.T).topk(NEIGHBOURS + 1).indices
    guesses = (SHARPNESS * logits[nearest].mean(1)).softmax(1)
    # A class that no text is guessed to be counts as half a text.
    offset = (guesses.sum(0) + 0.5).log()
    offset -= offset.mean()
    features = functional.pad(unit_centred(means, terms.centre.cpu()), (0, 1), value=BIAS_FEATURE)
    solution = minimise(
        lambda weights: functional.cross_entropy(offset + features @ weights, guesses, reduction="sum"),
        (features.shape[1], len(offset)),
        INVERSE_REGULARISATION,
    )
    weight = share / SHARPNESS
    readout.calibrate(torch.tensor(1 - share), weight * (offset + BIAS_FEATURE * solution[-1]))
    scales = readout.calibration[: readout.outputs]
    terms.mean_weight += weight * solution[:-1].to(scales) / scales
    # What the folds measured, such as the cut-offs for review, is for logits of the spread that they had before.
    mixed = (1 - share) * logits + weight * (offset + features @ solution)
    readout.calibrate(_spread(logits) / _spread(mixed).clamp(min=NEGLIGIBLE), torch.zeros(()))


def _spread(logits: Tensor) -> Tensor:
    return logits.var(1).mean().sqrt()

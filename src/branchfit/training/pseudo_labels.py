"""Which unlabelled texts a round of self-training takes, and as which classes."""

import random
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from branchfit.data.rows import repeat_key
from branchfit.text.tokenizer import Document

_FIRST_SHARE, _LAST_SHARE = 0.4, 0.8
_BALANCING_STEPS = 100


def draw_pool(documents: Iterable[Document], labelled: Collection[int], most: int) -> list[Document]:
    """An even sample of the texts whose `repeat_key` is new, from one pass and in little memory.

    Every seed gets the same sample, so that runs share its states.
    """
    seen, pool, draw = set(labelled), list[Document](), random.Random(0)
    for document in documents:
        if (key := repeat_key(document)) in seen:
            continue
        seen.add(key)
        if len(pool) < most:
            pool.append(document)
        elif (place := draw.randrange(len(seen) - len(labelled))) < most:
            pool[place] = document
    return pool


def shares_taken(rounds: int, taught: bool) -> list[float]:
    """Of the pool, in each round. A head's first guesses are its worst, while a teacher is trusted throughout."""
    if taught:
        return [1.0] * rounds
    return list(torch.linspace(_LAST_SHARE, _FIRST_SHARE, rounds, dtype=torch.float64).flip(0).tolist())


def quotas(pool: int, share: float, targets: Tensor) -> Tensor:
    """How many texts each class gets: it keeps its part of the labelled rows."""
    return (targets.bincount() * (pool * share / len(targets))).round().long()


def choose(logits: Tensor, share: float, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `logits` that are taken, the surest of each class, and their classes.

    Left to itself, a head that leans towards one class would lean further with each round.
    """
    wanted = quotas(len(logits), share, targets)
    sureness, classes = _balanced(logits[:, : len(wanted)], targets.bincount() / len(targets)).max(1)
    order = sureness.argsort(descending=True, stable=True)
    rows = torch.cat([order[classes[order] == index][:quota] for index, quota in enumerate(wanted.tolist())])
    return rows, classes[rows]


def _balanced(logits: Tensor, shares: Tensor) -> Tensor:
    """Log-probabilities, with each class shifted until its mean probability is its share (Sinkhorn's method)."""
    logs, wanted = logits.double().log_softmax(1), (shares.double() * len(logits)).clamp(min=1e-9).log()
    for _ in range(_BALANCING_STEPS):
        logs = (logs + wanted - logs.logsumexp(0)).log_softmax(1)
    return logs

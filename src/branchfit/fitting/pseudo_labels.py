"""Which unlabelled texts a round of self-training takes, and as which classes."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from branchfit.data.readers.rows import repeat_key
from branchfit.text.tokenizer import Document

_FIRST_SHARE = 0.6
_BALANCING_STEPS = 100


def draw_pool(documents: Iterable[Document], labelled: Collection[int], most: int) -> list[Document]:
    """An even sample of the texts whose `repeat_key` is new: those with the smallest keys.

    It hardly changes with the seed or as texts get labels, so later runs find its states in the cache.
    """
    pool: dict[int, Document] = {}
    for document in documents:
        if (key := repeat_key(document)) not in labelled:
            pool.setdefault(key, document)
        if len(pool) > 2 * most:
            pool = dict(sorted(pool.items())[:most])
    return [pool[key] for key in sorted(pool)[:most]]


def shares_taken(rounds: int, taught: bool) -> list[float]:
    """Of the pool, in each round. A head's first guesses are its worst, while all of a teacher's are trusted.

    The last round takes all, since the doubtful texts are those that show where the classes meet.
    """
    shares: list[float] = torch.linspace(1, _FIRST_SHARE, rounds, dtype=torch.float64).flip(0).tolist()
    return [1.0, *shares[1:]] if taught else shares


def quotas(pool: int, share: float, targets: Tensor) -> Tensor:
    """How many texts each class gets: it keeps its part of the labelled rows."""
    return (targets.bincount() * round(pool * share) / len(targets)).ceil().long()


def choose(logits: Tensor, share: float, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `logits` that are taken, the surest of each class, and their classes.

    Left to itself, a head that leans towards one class would lean further with each round.
    """
    wanted = quotas(len(logits), share, targets)
    sureness = _balanced(logits[:, : len(wanted)], targets.bincount() / len(targets))
    classes = torch.full([len(logits)], -1)
    # The rarest chooses first, since it may be the likeliest class of no text at all.
    for index in wanted.argsort(stable=True).tolist():
        ranked = sureness[:, index].argsort(descending=True, stable=True)
        classes[ranked[classes[ranked] < 0][: wanted[index]]] = index
    rows = (classes >= 0).nonzero()[:, 0]
    return rows, classes[rows]


def _balanced(logits: Tensor, shares: Tensor) -> Tensor:
    """Log-probabilities, with each class shifted until its mean probability is its share (Sinkhorn's method)."""
    logs, wanted = logits.double().log_softmax(1), (shares.double() * len(logits)).clamp(min=1e-9).log()
    for _ in range(_BALANCING_STEPS):
        logs = (logs + wanted - logs.logsumexp(0)).log_softmax(1)
    return logs

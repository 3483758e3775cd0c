"""A hybrid head from the classes' names alone.

    logits = likeness to each name + likeness to each class's centroid

The centroids need unlabelled texts: soft k-means moves each from its name to the middle of the texts nearest to it.
With enough of them, the texts' neighbours then correct the result.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from branchfit.features.pooling import joined_means, read_outputs
from branchfit.features.states import States
from branchfit.fitting.parts.mean import Projection
from branchfit.fitting.parts.names import fit_names
from branchfit.fitting.parts.neighbours import add_neighbours, neighbours_share
from branchfit.fitting.parts.weighing import Embedded, Ensemble
from branchfit.nn.readout import Readout
from branchfit.nn.terms import unit_centred
from branchfit.tasks.base import Task
from branchfit.tasks.multi_label import MultiLabel
from branchfit.tasks.single_label import SingleLabel

ROUNDS = 3
SHARPNESS = 3
# With fewer, the centroids would be noisier than the names.
FEWEST_TEXTS_A_CLASS = 10
# In most sets whose texts can have several labels, a text has one or two.
LABELS_A_TEXT = 1.3


def fit_zero_shot(readout: Readout, states: States, task: Task, names: Sequence[int], pool: Sequence[int]) -> None:
    """`names` holds the document of each class's name, and `pool` the unlabelled ones, or none."""
    name_means = joined_means(states, names, readout)
    if pool:
        means = joined_means(states, pool, readout)
        centre = means.mean(0)
        vectors = unit_centred(means, centre)
        centroids = fit_names(name_means, vectors)
        for _ in range(ROUNDS):
            centroids = fit_names((SHARPNESS * centroids.logits(vectors)).softmax(1).T @ vectors, vectors)
        # The names' part undoes the centring, which would make the classes about equally common.
        uncentred = fit_names(name_means, means).weight
        length = (means - centre).norm(dim=1).mean()
        parts = {"names": Projection(length * uncentred, centre @ uncentred), "centroids": centroids}
        weights = dict.fromkeys(parts, 1.0)
    else:
        centre = torch.zeros(name_means.shape[1])
        parts = {"names": fit_names(name_means, functional.normalize(name_means))}
        # A name lies several times nearer to itself than a text does.
        weights = {"names": SHARPNESS}
    ensemble = Ensemble(centre, torch.zeros(len(names)), parts, weights)
    if isinstance(task, MultiLabel):
        assert pool
        # A new readout starts from the labels' shares among its rows, which here are only the names.
        starting_shift = readout.calibration.view(2, -1)[1].cpu()
        logits = ensemble.logits(Embedded(means, [states.tokens[document] for document in pool]))
        ensemble = ensemble._replace(offset=-starting_shift - _threshold(logits))
    ensemble.install(readout.add_terms())
    if isinstance(task, SingleLabel) and (share := neighbours_share(len(names), 0, len(pool))):
        [outputs] = read_outputs(states, pool, [readout])
        add_neighbours(readout, outputs.logits, means, means, share)


def _threshold(logits: Tensor) -> Tensor:
    """The logit over which these texts get `LABELS_A_TEXT` labels on average."""
    chosen = min(round(LABELS_A_TEXT * len(logits)), logits.numel() // 2)
    return logits.flatten().topk(chosen).values[-1]

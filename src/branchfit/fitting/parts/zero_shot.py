"""A hybrid head from the classes' names alone.

A text's logits are its likeness to each name. Unlabelled texts refine them: three rounds of soft k-means move each
class from its name to the middle of the texts nearest to it, and the likeness to those centres is added.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from branchfit.features.pooling import joined_means
from branchfit.features.states import States
from branchfit.fitting.parts.hybrid import name_weights
from branchfit.nn.readout import Readout
from branchfit.nn.terms import unit_centred

_ROUNDS, _SHARPNESS = 3, 3
FEWEST_TEXTS_A_CLASS = 10
"""With fewer, the centres would be noisier than the names."""


def fit_zero_shot(readout: Readout, states: States, names: Sequence[int], pool: Sequence[int]) -> None:
    """`names` holds the document of each class's name, and `pool` the unlabelled ones, or none."""
    assert readout.terms is not None
    named = joined_means(states, names, readout)
    if pool:
        means = joined_means(states, pool, readout)
        centre = means.mean(0)
        features = unit_centred(means, centre)
        # Uncentred, since centring would make the classes about equally common.
        plain = name_weights(named, means)
        weight = plain * (means - centre).norm(dim=1).mean() + _refined(name_weights(named, features), features)
        bias = centre @ plain
    else:
        centre, bias = torch.zeros(named.shape[1]), torch.zeros(len(names))
        # A name lies several times nearer to itself than a text does.
        weight = _SHARPNESS * name_weights(named, functional.normalize(named))
    terms = {"attention_weight": torch.zeros(()), "centre": centre, "mean_weight": weight, "bias": bias}
    readout.terms.load_state_dict(terms, strict=False)


def _refined(weight: Tensor, features: Tensor) -> Tensor:
    for _ in range(_ROUNDS):
        weight = name_weights((_SHARPNESS * features @ weight).softmax(1).T @ features, features)
    return weight

"""How an adapter learns: each text is drawn towards the centre of its class.

    loss = cross-entropy(cos(text, centre of each class without that text) ÷ τ, the text's classes)

A text's vector is its mean state, made unit and centred. A step encodes only a few texts, so the centres come from a
bank of every text's latest vector (Wu et al., 2018). A class's name counts as one more of its texts. Unlike a loss over
the pairs in a batch, this one sees every class at every step, so it suits 2 classes and 200 alike.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from branchfit.fitting.calibration import round_as_saved
from branchfit.fitting.examples import Examples
from branchfit.fitting.schedule import AdapterSpec, PhaseSpec, ScheduleSpec
from branchfit.nn.adapter import Adapter, AdapterLayout
from branchfit.nn.autocast import no_autocast
from branchfit.tasks.base import Task

_MOST_BYTES, _HIGHEST_RANK = 150_000, 4
_STEPS_A_ROOT_ROW, _MOST_STEPS, _MOST_ROWS = 6, 300, 4000
_ROWS_AT_STRENGTHS, _STRENGTHS = (50, 500), (0.75, 1)
_STRENGTH_A_ROW_OF_A_CLASS = 0.1
# With many classes, neighbours lie closer together, and a batch must hold more of them.
_MANY_CLASSES = 20
_FEW, _MANY = (16, 0.3), (32, 0.1)


def new_adapter(spec: AdapterSpec, targets: dict[str, tuple[int, int]], seed: int) -> Adapter:
    fitting = _MOST_BYTES // (2 * sum(map(sum, targets.values())))
    rank = min(max(fitting, 1), _HIGHEST_RANK) if spec.rank == "auto" else spec.rank
    return Adapter(AdapterLayout(rank=rank, targets=targets), seed)


def finish_adapter(adapter: Adapter, spec: AdapterSpec, rows: int, classes: int) -> None:
    """Trained on few rows, it overwrites what the encoder knows. Part of the way there is better than either end."""
    usual = float(np.interp(np.log(rows), np.log(_ROWS_AT_STRENGTHS), _STRENGTHS))
    usual = min(usual, _STRENGTH_A_ROW_OF_A_CLASS * rows / classes)
    for weight in adapter.requires_grad_(False).up:
        weight.mul_(usual if spec.strength == "auto" else spec.strength)
    round_as_saved(adapter)


def adapter_schedule(spec: AdapterSpec) -> ScheduleSpec:
    """Its rates and its optimiser. Its steps and batches are its job's."""
    shared = {"name": "adapter", "phases": (PhaseSpec(groups=1),), "epochs": 1, "batch_size": 1}
    return ScheduleSpec.model_validate(
        shared | {"lr": spec.lr, "shape": "slanted_triangular", "weight_decay": 0.01, "clip": 1}
    )


class AdapterJob:
    def __init__(
        self, adapter: Adapter, task: Task, train: Examples, names: Sequence[int], steps: int | str, seed: int
    ) -> None:
        """`names` holds the document of each class's name, or none."""
        random = np.random.default_rng(seed)
        rows = np.sort(random.permutation(len(train.documents))[:_MOST_ROWS]).tolist()
        memberships = task.memberships(train.targets)[rows]
        groups = memberships.shape[1]
        self.adapter, self._rows, self._names = adapter, len(rows), len(names)
        self.documents = [*(train.documents[row] for row in rows), *names]
        self._memberships = torch.cat([memberships, torch.eye(len(names), groups)])
        size, self._temperature = _FEW if groups < _MANY_CLASSES else _MANY
        count = steps if isinstance(steps, int) else min(round(_STEPS_A_ROOT_ROW * len(rows) ** 0.5), _MOST_STEPS)
        self.batches = list(islice(self._batches(size, random), count))
        """For each step, positions in `documents`."""

    def _batches(self, size: int, random: np.random.Generator) -> Iterator[list[int]]:
        """The groups take turns, so a rare one is learned as well as a common one."""
        members = [own.nonzero()[:, 0].numpy() for own in self._memberships[: self._rows].T]
        present = [group for group, own in enumerate(members) if len(own)]
        waiting: list[list[int]] = [[] for _ in members]
        while True:
            chosen, batch = random.permutation(present)[: size // 2].tolist(), []
            for turn in range(min(size, self._rows)):
                group = chosen[turn % len(chosen)]
                waiting[group] = waiting[group] or random.permutation(members[group]).tolist()
                batch.append(waiting[group].pop())
            yield [*dict.fromkeys(batch), *(self._rows + group for group in chosen if group < self._names)]

    def loss(self, batch: list[int], means: Tensor, bank: Tensor) -> tuple[Tensor, Tensor]:
        """From the batch's mean states and the bank of all the documents'. Also gives the bank with the batch in it."""
        bank, memberships = (
            bank.index_copy(0, torch.tensor(batch, device=bank.device), means),
            self._memberships.to(bank),
        )
        with no_autocast(bank.device):
            unit = functional.normalize(bank)
            vectors = functional.normalize(unit - unit[: self._rows].mean(0))
            sums, shares = memberships.T @ vectors, memberships[batch]
            products = vectors[batch] @ sums.T  # [batch, groups]
            lengths = (sums.square().sum(1) - 2 * shares * products + shares.square()).clamp(min=1e-2).sqrt()
            return functional.cross_entropy((products - shares) / lengths / self._temperature, shares), bank.detach()

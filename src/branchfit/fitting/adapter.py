"""How an adapter learns: each text is drawn towards the centre of its class.

    loss = cross-entropy(cos(text, centre of each class without that text) ÷ τ, the text's classes)

A text's vector is its mean state, made unit and centred. A step encodes only a few texts, so the centres come from a
bank of every text's latest vector (Wu et al., 2018). A class's name counts as one more of its texts. Unlike a loss over
the pairs in a batch, this one sees every class at every step, so it suits 2 classes and 200 alike.
"""

from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice
from math import ceil

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from branchfit.fitting.calibration import round_as_saved
from branchfit.fitting.examples import Examples
from branchfit.fitting.schedule import AdapterSpec, Effort, PhaseSpec, ScheduleSpec
from branchfit.nn.adapter import Adapter, AdapterLayout
from branchfit.nn.autocast import no_autocast
from branchfit.tasks.base import Task
from branchfit.tasks.single_label import SingleLabel

MOST_BYTES = 150_000
# A higher rank costs no time, and lets a few hundred rows teach more words.
LOW_RANK = 4
HIGH_RANK = 12
ROWS_FOR_HIGH_RANK = 100
MOST_ROWS = 16_000
# An adapter in the upper layers alone learns at a higher rate, and its loss has settled after half the steps.
STEPS_A_ROOT_ROW = 6
LEAST_SHARE_OF_STEPS = 0.5
MOST_STEPS = 300
# From here, one hold-out scores a model as well as folds would, and one adapter gets the time of all the folds'.
MANY_ROWS = 4000
ROWS_A_STEP = 16
ROWS_AT_STRENGTHS = (50, 500)
STRENGTHS = (0.75, 1)
STRENGTH_A_ROW_OF_A_CLASS = 0.1
# With many classes, neighbours lie closer together, so the softmax must be sharper and a batch must hold more of them.
MANY_CLASSES = 20
FEW_ROWS_A_CLASS = 16


def is_worth_training(spec: AdapterSpec, task: Task, rows: int) -> bool:
    """Among many classes with few rows each, the centroids do better on the encoder's own states."""
    classes = len(task.labels)
    is_sparse = isinstance(task, SingleLabel) and classes >= MANY_CLASSES and rows < FEW_ROWS_A_CLASS * classes
    return not (is_sparse and spec.optional and spec.layers == "auto")


def has_many_rows(spec: AdapterSpec, training_rows: Iterable[Sized]) -> bool:
    """In every fold of a head. The folds must learn as the saved model does, or they would not measure it."""
    return spec.layers == "auto" and min(map(len, training_rows)) >= MANY_ROWS


def adapted_layers(spec: AdapterSpec, depth: int, many_rows: bool, classes: int, effort: Effort) -> int:
    """How many of the `depth` layers that are read get the adapter, from the top."""
    if spec.layers != "auto":
        return depth if spec.layers == "all" else min(spec.layers, depth)
    # Hundreds of rows a class teach single words, which takes the lower layers too.
    if many_rows and classes < MANY_CLASSES:
        return depth
    return ceil(depth / 2 if effort == "best" or many_rows else depth / 3)


def adapter_steps(spec: AdapterSpec, rows: int, many_rows: bool, share_of_layers: float, effort: Effort) -> int:
    if spec.steps != "auto":
        return spec.steps
    if many_rows:
        return round(min(rows, MOST_ROWS) / ROWS_A_STEP) * (2 if effort == "best" else 1)
    share_of_steps = 1 if effort == "best" else max(share_of_layers, LEAST_SHARE_OF_STEPS)
    return min(round(share_of_steps * STEPS_A_ROOT_ROW * rows**0.5), MOST_STEPS)


def batch_size(classes: int) -> int:
    return 16 if classes < MANY_CLASSES else 32


def new_adapter(spec: AdapterSpec, targets: dict[str, tuple[int, int]], rows: int, seed: int) -> Adapter:
    fitting = MOST_BYTES // (2 * sum(map(sum, targets.values())))
    highest = HIGH_RANK if spec.layers == "auto" and rows >= ROWS_FOR_HIGH_RANK else LOW_RANK
    rank = min(max(fitting, 1), highest) if spec.rank == "auto" else spec.rank
    return Adapter(AdapterLayout(rank=rank, targets=targets), seed)


def finish_adapter(adapter: Adapter, spec: AdapterSpec, rows: int, classes: int) -> None:
    """Trained on few rows, it overwrites what the encoder knows. Part of the way there is better than either end."""
    usual = float(np.interp(np.log(rows), np.log(ROWS_AT_STRENGTHS), STRENGTHS))
    usual = min(usual, STRENGTH_A_ROW_OF_A_CLASS * rows / classes)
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
        self,
        adapter: Adapter,
        task: Task,
        train: Examples,
        names: Sequence[int],
        steps: int,
        seed: int,
        many_rows: bool = False,
    ) -> None:
        """`names` holds the document of each class's name, or none. `many_rows` bear a sharper softmax."""
        random = np.random.default_rng(seed)
        rows = np.sort(random.permutation(len(train.documents))[:MOST_ROWS]).tolist()
        memberships = task.memberships(train.targets)[rows]
        groups = memberships.shape[1]
        self.adapter = adapter
        self._rows = len(rows)
        self._names = len(names)
        self.documents = [*(train.documents[row] for row in rows), *names]
        self.memberships = torch.cat([memberships, torch.eye(len(names), groups)])
        self._temperature = 0.1 if groups >= MANY_CLASSES or many_rows else 0.3
        self.batches = list(islice(self._batches(batch_size(groups), random), steps))
        """For each step, positions in `documents`."""

    def _batches(self, size: int, random: np.random.Generator) -> Iterator[list[int]]:
        """The groups take turns, so a rare one is learned as well as a common one."""
        members = [own.nonzero()[:, 0].numpy() for own in self.memberships[: self._rows].T]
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
            self.memberships.to(bank),
        )
        with no_autocast(bank.device):
            unit = functional.normalize(bank)
            vectors = functional.normalize(unit - unit[: self._rows].mean(0))
            sums, shares = memberships.T @ vectors, memberships[batch]
            products = vectors[batch] @ sums.T  # [batch, groups]
            lengths = (sums.square().sum(1) - 2 * shares * products + shares.square()).clamp(min=1e-2).sqrt()
            return functional.cross_entropy((products - shares) / lengths / self._temperature, shares), bank.detach()

"""A head that goes on to learn from unlabelled text (Yarowsky, 1995; Xie et al., 2020).

In each round the head labels the texts, and a new head learns from the labelled rows and the surest of those.
Under cross-validation each fold's head does so by itself, or the rows left out would reach it through the guesses.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import groupby
from math import ceil

import torch
from torch import Tensor

from branchfit.console import log
from branchfit.core.context import Context
from branchfit.core.finishing import fit_parts
from branchfit.core.head_steps import HeadSteps
from branchfit.core.heads import Head
from branchfit.core.reader import shared_logits
from branchfit.features.states import States
from branchfit.fitting.examples import Examples
from branchfit.fitting.head_groups import HeadGroups, HeadJob
from branchfit.fitting.phases import Phase
from branchfit.fitting.pseudo_labels import choose, quotas, shares_taken


class SelfTrainingSteps(HeadSteps):
    def __init__(
        self, context: Context, states: States, head: Head, pool: Sequence[int], taught: Tensor | None
    ) -> None:
        """`pool` holds the unlabelled documents, and `taught` a teacher's logits for them."""
        super().__init__(context, states, [head])
        self.head = head
        self._pool_documents = pool
        self._taught = taught
        self._untrained = deepcopy(dict(head.readouts[0].named_parameters()))
        self._rounds = self._plan_rounds()
        self._begun = 0
        """The first step of the round that `_guesses` are for."""
        self._guesses = torch.zeros(0)
        """Logits [jobs, pool, classes]."""
        self._on_labels_alone: dict[str, Tensor] = {}

    def _plan_rounds(self) -> dict[Phase, float]:
        """Each round, and its share of the pool."""
        settings = self.context.settings
        labelled = self.jobs[0].targets
        least_steps = self.schedule.least_steps(self.jobs[0].readout.outputs, settings.head)
        rounds = {}
        start = super().phases()[-1].steps.stop
        for share in shares_taken(settings.self_training_rounds, self._taught is not None):
            rows = len(labelled) + int(quotas(len(self._pool_documents), share, labelled).sum())
            steps = ceil(settings.self_training.epochs * rows / self.schedule.batch_size)
            steps = settings.trainer.max_steps or max(steps, least_steps)
            rounds[Phase(range(start, start + steps), 1, self.schedule.lr)] = share
            start += steps
        return rounds

    def phases(self) -> list[Phase]:
        return [*super().phases(), *self._rounds]

    def enter(self, phase: Phase) -> None:
        if phase in self._rounds:
            if self._begun < phase.steps.start:
                self._begin(phase)
            seed = self.context.settings.seed
            self.head_groups = HeadGroups(self.current_jobs(), self.schedule.batch_size, seed, as_one=True)
            self.skips_parameters = False
        super().enter(phase)

    def current_jobs(self) -> list[HeadJob]:
        """With the guesses of the round that has begun, if one has."""
        for phase, share in self._rounds.items():
            if phase.steps.start == self._begun:
                guessed = zip(self.jobs, self._guesses, strict=True)
                return [self._with_guesses(job, logits, share) for job, logits in guessed]
        return self.jobs

    def fit_parts(self, weigh: bool = True) -> None:
        """On the labelled rows and the present round's guesses."""
        fit_parts(self.head, [Examples(job.documents, job.targets) for job in self.current_jobs()], weigh)

    @property
    def has_begun(self) -> bool:
        """Whether there has been a round, which early stopping can prevent."""
        return self._begun > 0

    @torch.no_grad()
    def _begin(self, phase: Phase) -> None:
        number = list(self._rounds).index(phase) + 1
        log.info(f"Learning from unlabelled text, round {number} of {len(self._rounds)}")
        self.to(self.context.compute.device).eval()
        if number == 1:
            self.fit_parts()
            self._on_labels_alone = deepcopy(self.heads.state_dict())
        if number == 1 and self._taught is not None:
            self._guesses = self._taught.repeat(len(self.jobs), 1, 1)
        else:
            self.fit_parts(weigh=False)
            guesses = []
            for states, folds in groupby(self.head.folds, lambda fold: fold.states):
                guesses += shared_logits(states, self._pool_documents, [fold.readout for fold in folds], self.ranks)
            self._guesses = torch.stack(guesses)
        # A head that went on from its own weights would mostly confirm its guesses.
        for readout in self.head.readouts:
            readout.load_state_dict(self._untrained, strict=False)
            readout.clear_terms()
        self._begun = phase.steps.start

    def _with_guesses(self, job: HeadJob, logits: Tensor, share: float) -> HeadJob:
        rows, classes = choose(logits, share, job.targets)
        documents = (*job.documents, *(self._pool_documents[row] for row in rows.tolist()))
        return replace(job, documents=documents, targets=torch.cat([job.targets, classes]), places=None)

    def swap_heads(self) -> None:
        """Between the heads of the last round and those that learned from the labels alone."""
        held = deepcopy(self.heads.state_dict())
        self.heads.load_state_dict(self._on_labels_alone)
        self._on_labels_alone = held

    def carried_state(self) -> dict[str, Tensor]:
        first = {f"first/{name}": weight for name, weight in self._on_labels_alone.items()}
        return {"begun": torch.tensor(self._begun), "guesses": self._guesses, **first}

    def load_carried_state(self, state: dict[str, Tensor]) -> None:
        self._begun = int(state["begun"])
        self._guesses = state["guesses"]
        self._on_labels_alone = {key.removeprefix("first/"): state[key] for key in state if key.startswith("first/")}

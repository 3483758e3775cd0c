"""The Lightning module of `stage=classifier`: any number of heads on one source of states."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from math import ceil
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from branchfit.data.batches import in_input_order, length_places
from branchfit.nn.readout import Readout
from branchfit.tasks.base import Metrics
from branchfit.training.head_plan import HeadPlan
from branchfit.training.module import Batch, Context, StageModule
from branchfit.training.ranks import Ranks
from branchfit.training.states import States
from branchfit.training.teams import Learner, Teams

_DOCUMENTS_TO_STANDARDISE_ON = 200


class ClassifierModule(StageModule):
    def __init__(
        self, context: Context, states: States, plans: Sequence[HeadPlan], new_readout: Callable[[HeadPlan], Readout]
    ) -> None:
        super().__init__(context)
        self.states, self._plans = states, plans
        self.readouts = {plan.name: [new_readout(plan) for _ in range(1 + len(plan.folds))] for plan in plans}
        """For each head: the readout that is saved, then one that leaves out each fold."""
        self.learners = learners = [
            self._learner(plan, readout, set(left_out))
            for plan in plans
            for readout, left_out in zip(self.readouts[plan.name], [[], *plan.folds], strict=True)
        ]
        self.heads = nn.ModuleList(learner.readout for learner in learners)
        least_turns = ceil(self.schedule.min_steps / self.schedule.epochs)
        self.teams = Teams(learners, self.schedule.batch_size, context.settings.seed, least_turns)
        self.steps_per_epoch = self.teams.steps_per_epoch
        self.skips_parameters = len(self.teams) > 1
        self._groups = [*self.states.layer_groups(), list(self.heads.parameters())]

    def _learner(self, plan: HeadPlan, readout: Readout, left_out: set[int]) -> Learner:
        rows = [row for row in range(len(plan.rows["train"])) if row not in left_out]
        documents, places = [plan.documents["train"][row] for row in rows], None
        if self.schedule.like_lengths:
            classes = plan.task.strata([plan.rows["train"].cells[row] for row in rows])
            places = length_places(self.states.corpus.lengths[documents].tolist(), classes)
        return Learner(readout, plan.task, tuple(documents), plan.targets["train"][rows], places)

    def layer_groups(self) -> list[list[nn.Parameter]]:
        return self._groups

    def rates(self, step: int) -> list[float]:
        head, *encoder = super().rates(step)
        return [head, *(rate * self.states.rate_scale for rate in encoder)]

    def standardise(self) -> None:
        train = sorted({document for plan in self._plans for document in plan.documents["train"]})
        documents = train[:: max(1, len(train) // _DOCUMENTS_TO_STANDARDISE_ON)]
        self.to(self.context.compute.device).eval()
        first, *others = (readout for own in self.readouts.values() for readout in own)
        with torch.no_grad(), self.context.compute.autocast():
            first.standardise_on(
                self.states([documents[at] for at in piece]) for piece in self.states.pieces(documents)
            )
        # All start with one layer mix, so they all see the same features.
        for readout in others:
            readout.mean.copy_(first.mean)
            readout.scale.copy_(first.scale)

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        pooled = [
            (learner, rows, vectors)
            for rows, learners in self.teams.step(batch.step)
            for learner, vectors in zip(learners, self._pool_step(rows, learners), strict=True)
        ]
        # From here all ranks do the same work, with the same dropout, so that every batch norm agrees.
        self.reseed(batch, stream=0)
        losses, penalties = [], []
        for learner, rows, vectors in pooled:
            logits, targets = learner.readout.classify(vectors[:, :-1]), learner.targets[rows].to(self.device)
            losses.append(learner.task.loss(logits, targets, self.schedule.label_smoothing))
            penalties.append(vectors[:, -1].mean())
        return torch.stack(losses + penalties).sum(), torch.stack(losses).mean()

    def _pool_step(self, rows: list[int], learners: list[Learner]) -> Sequence[Tensor]:
        """Each learner's vectors for all the step's rows, of which this rank pools its share."""
        own = [learners[0].documents[rows[position]] for position in self.ranks.share(len(rows))]
        self.tokens_seen += int(self.states.corpus.lengths[own].sum())
        grouped, readouts = self.states.pieces(own), [learner.readout for learner in learners]
        # Accumulating smaller batches would change batch norm, so memory is saved by recomputing each piece.
        recomputes = self.context.settings.trainer.accumulate_grad_batches > 1
        pooled = [
            checkpoint(self._pool, piece, readouts, use_reentrant=False) if recomputes else self._pool(piece, readouts)
            for piece in ([own[at] for at in piece] for piece in grouped)
        ]
        return self.ranks.join_rows(in_input_order(pooled, grouped), len(rows)).unbind(1)

    def _pool(self, documents: Sequence[int], readouts: Iterable[Readout]) -> Tensor:
        """Pooled vectors [documents, readouts, width], with the extra loss as one more column."""
        layers, mask = self.states(documents)
        vectors = []
        for readout in readouts:
            vector, _, _, penalty = readout.pool(layers, mask)
            extra = vector.new_zeros(len(vector)) if penalty is None else penalty
            vectors.append(torch.cat([vector, extra[:, None]], 1))
        return torch.stack(vectors, 1)

    def logits(self, split: str) -> dict[str, Tensor]:
        """By head, for each row of the split, once, on every rank. Heads with the same rows read them together."""
        logits = {}
        readers: dict[tuple[int, ...], list[tuple[Readout, Tensor, Sequence[int]]]] = defaultdict(list)
        for plan in self._plans:
            if documents := plan.documents.get(split):
                logits[plan.name] = torch.zeros(len(documents), len(plan.task.labels))
                saved, *of_folds = self.readouts[plan.name]
                parts: Iterable[tuple[Readout, Sequence[int]]] = [(saved, range(len(documents)))]
                if split == "validation" and plan.folds:
                    parts = zip(of_folds, plan.folds, strict=True)
                for readout, rows in parts:
                    readers[tuple(documents[at] for at in rows)].append((readout, logits[plan.name], rows))
        for shared, own in readers.items():
            found = read_out([readout for readout, _, _ in own], self.states, shared, self.ranks)
            for (_, result, rows), theirs in zip(own, found, strict=True):
                result[list(rows)] = theirs
        return logits

    def validate(self) -> Metrics:
        """With several heads, their mean."""
        scores, logits = defaultdict(list), self.logits("validation")
        for plan in self._plans:
            readout = self.readouts[plan.name][0]
            for layer, share in zip(readout.reading.layers, readout.join.shares(), strict=False):
                scores[f"mix/layer_{layer + 1}"].append(share)
            if plan.name in logits:
                own, targets = logits[plan.name], plan.targets["validation"]
                # Until the head is calibrated, its logits hold the class weights already.
                task = plan.task.unweighted()
                for name, score in (task.metrics(own, targets) | {"loss": plan.task.loss(own, targets).item()}).items():
                    scores[f"validation/{name}"].append(score)
        return {key: fmean(values) for key, values in scores.items()}


def read_out(readouts: Sequence[Readout], states: States, documents: Sequence[int], ranks: Ranks) -> list[Tensor]:
    """Each readout's logits, on every rank, from one reading of the states that the ranks share out."""
    logits = [torch.zeros(len(documents), readout.outputs) for readout in readouts]
    for piece in states.pieces(documents)[ranks.rank :: ranks.size]:
        layers, mask = states([documents[at] for at in piece])
        for readout, own in zip(readouts, logits, strict=True):
            own[piece] = readout.classify(readout.pool(layers, mask).vector).cpu()
    return [ranks.sum(own) for own in logits]

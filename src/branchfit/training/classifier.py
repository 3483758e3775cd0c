"""The Lightning module of `stage=classifier`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from branchfit.data.batches import RowSampler, in_input_order
from branchfit.nn.readout import Readout
from branchfit.tasks.base import Metrics, Task
from branchfit.training.module import Batch, Context, StageModule
from branchfit.training.states import States

_DOCUMENTS_TO_STANDARDISE_ON = 200


class ClassifierModule(StageModule):
    def __init__(
        self,
        context: Context,
        states: States,
        readout: Readout,
        task: Task,
        splits: dict[str, range],
        targets: dict[str, Tensor],
    ) -> None:
        """`splits` says which of the states' documents are the rows of `train`, `validation` and `test`."""
        super().__init__(context)
        self.states, self.readout = states, readout
        self._task, self._splits, self._targets = task, splits, targets
        self._sampler = RowSampler(len(splits["train"]), self.schedule.batch_size, context.settings.seed)
        self.steps_per_epoch = self._sampler.steps_per_epoch

    def layer_groups(self) -> list[list[nn.Parameter]]:
        return [*self.states.layer_groups(), list(self.readout.parameters())]

    def rates(self, step: int) -> list[float]:
        head, *encoder = super().rates(step)
        return [head, *(rate * self.states.rate_scale for rate in encoder)]

    def standardise(self) -> None:
        train = self._splits["train"]
        documents = train[:: max(1, len(train) // _DOCUMENTS_TO_STANDARDISE_ON)]
        self.to(self.context.compute.device).eval()
        with torch.no_grad(), self.context.compute.autocast():
            batches = [self.states([documents[at] for at in piece]) for piece in self.states.pieces(documents)]
        self.readout.standardise_on(batches)

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        rows = self._sampler.rows(batch.step)
        own = [self._splits["train"][rows[position]] for position in self.ranks.share(len(rows))]
        self.tokens_seen += int(self.states.corpus.lengths[own].sum())
        grouped = self.states.pieces(own)
        # Accumulating smaller batches would change batch norm, so memory is saved by recomputing each piece.
        recomputes = self.context.settings.trainer.accumulate_grad_batches > 1
        pooled = [
            checkpoint(self._pool, documents, use_reentrant=False) if recomputes else self._pool(documents)
            for documents in ([own[at] for at in piece] for piece in grouped)
        ]
        joined = self.ranks.join_rows(in_input_order(pooled, grouped), len(rows))
        # From here all ranks do the same work, with the same dropout, so that every batch norm agrees.
        self.reseed(batch, stream=0)
        logits = self.readout.classify(joined[:, :-1])
        loss = self._task.loss(logits, self._targets["train"][rows].to(self.device), self.schedule.label_smoothing)
        return loss + joined[:, -1].mean(), loss

    def _pool(self, documents: Sequence[int]) -> Tensor:
        """Each document's pooled vector, with its extra loss as one more column."""
        vector, _, _, penalty = self.readout.pool(*self.states(documents))
        return torch.cat([vector, vector.new_zeros(len(vector), 1) if penalty is None else penalty[:, None]], 1)

    def logits(self, split: str) -> Tensor:
        """For each row of the split, once, on every rank."""
        documents = self._splits[split]
        grouped = self.states.pieces(documents)
        logits = torch.zeros(len(documents), len(self._task.labels))
        for piece in grouped[self.ranks.rank :: self.ranks.size]:
            logits[piece] = self.readout.classify(self._pool([documents[at] for at in piece])[:, :-1]).cpu()
        return self.ranks.sum(logits)

    def validate(self) -> Metrics:
        layers = self.readout.reading.layers
        metrics = {
            f"mix/layer_{layer + 1}": share for layer, share in zip(layers, self.readout.join.shares(), strict=False)
        }
        if "validation" in self._splits:
            logits, targets = self.logits("validation"), self._targets["validation"]
            scores = self._task.metrics(logits, targets) | {"loss": self._task.loss(logits, targets).item()}
            metrics |= {f"validation/{name}": score for name, score in scores.items()}
        return metrics

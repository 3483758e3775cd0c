"""A request as work: its texts' tokens, the heads that it asked for, and the answers so far."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from branchfit.data.batches import length_mask, pieces
from branchfit.inference.explanation import Explanation, explain_pooled
from branchfit.store.head import SavedHead
from branchfit.text.tokenizer import Document, Ids, Span

_TOKEN_BUDGET = 16384

Answer = dict[str, Any] | Explanation
Rows = list[dict[str, Answer]]
"""For each text, the answers by head."""


class Job:
    def __init__(
        self,
        heads: Mapping[str, SavedHead],
        documents: Sequence[Document],
        encoded: Sequence[Ids],
        spans: Sequence[list[Span]] | None = None,
    ) -> None:
        """With `spans`, the answers are explanations."""
        self.heads, self.documents, self.encoded, self.spans = heads, documents, encoded, spans
        self.readings = {head.readout.reading for head in heads.values()}
        self.unread = sorted(range(len(documents)), key=lambda index: len(encoded[index]))
        """Taken from the end, so that texts of like length are read together."""
        self.result: Future[Rows] = Future()
        self._answers: dict[tuple[int, str], Answer] = {}
        self._settle_if_whole()

    def record(self, index: int, name: str, answer: Answer) -> None:
        self._answers[index, name] = answer
        self._settle_if_whole()

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.result.set_exception(error)

    def _settle_if_whole(self) -> None:
        if len(self._answers) < len(self.documents) * len(self.heads):
            return
        rows = [{name: self._answers[index, name] for name in self.heads} for index in range(len(self.documents))]
        # The client may have left, which cancels the result.
        with suppress(InvalidStateError):
            self.result.set_result(rows)


@dataclass(eq=False)
class Text:
    """One text of a job, on its way through the encoder."""

    job: Job
    index: int
    states: dict[tuple[int, bool], Tensor] = field(default_factory=dict)
    """[tokens, width], by layer and whether they are its cells."""

    def __len__(self) -> int:
        return len(self.job.encoded[self.index])


def answer(texts: Sequence[Text]) -> None:
    """Give texts that have been read to the heads that their jobs asked for, in one batch for each head."""
    groups: dict[tuple[str, int, bool], list[Text]] = defaultdict(list)
    for text in texts:
        for name, head in text.job.heads.items():
            # By identity too: two jobs may hold a head from before and after its file was replaced.
            groups[name, id(head), text.job.spans is None].append(text)
    for (name, _, _), group in groups.items():
        for piece in pieces([len(text) for text in group], _TOKEN_BUDGET):
            chosen = [group[position] for position in piece]
            try:
                for text, value in zip(chosen, _answers(chosen[0].job.heads[name], chosen), strict=True):
                    text.job.record(text.index, name, value)
            except Exception as error:  # One head's fault fails only those who asked for it.
                for text in chosen:
                    text.job.fail(error)


def _answers(head: SavedHead, texts: list[Text]) -> Sequence[Answer]:
    layers, cells = head.readout.reading
    states = [pad_sequence([text.states[layer, cells] for text in texts], batch_first=True) for layer in layers]
    mask = length_mask([len(text) for text in texts]).to(states[0].device)
    pooled = head.readout.pool(states, mask)
    spans = [text.job.spans[text.index] for text in texts if text.job.spans is not None]
    if not spans:
        return head.description.task.predictions(head.readout.classify(pooled.vector).cpu())
    documents = [text.job.documents[text.index] for text in texts]
    return explain_pooled(head, pooled, mask, documents, spans)

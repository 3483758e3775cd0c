"""One encoder and the heads that share it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from branchfit.data.batches import padded, pieces
from branchfit.errors import BranchFitError
from branchfit.hardware import Compute
from branchfit.inference.explanation import Explanation, explain_pooled, refuse_if_too_long
from branchfit.nn.encoders.base import Reading
from branchfit.nn.heads.base import Pooled
from branchfit.store.encoder import find_encoder
from branchfit.store.head import SavedHead, head_files, load_head
from branchfit.text.tokenizer import Document

_TOKEN_BUDGET = 16384


class Model:
    def __init__(self, location: str | Path, compute: Compute) -> None:
        self._saved = find_encoder(location)
        self.folder = self._saved.folder.parent
        self.tokenizer, self.encoder = self._saved.tokenizer, self._saved.load()
        self.compute = compute.prepare_frozen(self.encoder, self._saved.manifest.vocab_size)

    def load_head(self, path: Path) -> SavedHead:
        head = load_head(path, self._saved.fingerprint, self.encoder.widths)
        head.readout.to(self.compute.device)
        return head

    def load_heads(self, names: Sequence[str] = ()) -> dict[str, SavedHead]:
        """The named heads, or all of them. A name is only looked up, never opened as a path."""
        files = head_files(self.folder)
        if not files:
            raise BranchFitError(
                f"{self.folder} has no classifier head: train one with stage=classifier pretrained={self.folder}"
            )
        if unknown := [name for name in names if name not in files]:
            known = ", ".join(map(repr, list(files)[:20]))
            raise BranchFitError(f"{self.folder} has no head {unknown[0]!r}: choose from {known}")
        return {name: self.load_head(files[name]) for name in names or files}

    def logits(self, documents: Sequence[Document], heads: Mapping[str, SavedHead]) -> dict[str, Tensor]:
        """Each head's logits [documents, outputs], in input order, from one pass of the encoder."""
        logits = {name: torch.empty(len(documents), len(head.description.task.labels)) for name, head in heads.items()}
        for piece, name, pooled, _ in self.pool(documents, heads):
            logits[name][piece] = heads[name].readout.classify(pooled.vector).cpu()
        return logits

    def explain(self, documents: Sequence[Document], heads: Mapping[str, SavedHead]) -> dict[str, list[Explanation]]:
        """Each head's explanations, in input order, from one pass of the encoder."""
        spans = [self.tokenizer.spans(document) for document in documents]
        for head in heads.values():
            refuse_if_too_long(max(map(len, spans), default=0), head)
        found: dict[str, dict[int, Explanation]] = {name: {} for name in heads}
        for piece, name, pooled, mask in self.pool(documents, heads):
            texts, places = [documents[at] for at in piece], [spans[at] for at in piece]
            found[name].update(zip(piece, explain_pooled(heads[name], pooled, mask, texts, places), strict=True))
        return {name: [found[name][at] for at in range(len(documents))] for name in heads}

    @torch.no_grad()
    def pool(
        self, documents: Sequence[Document], heads: Mapping[str, SavedHead]
    ) -> Iterator[tuple[list[int], str, Pooled, Tensor]]:
        """For each piece and head: the documents' positions, the head's name, its pooling and the mask."""
        encoded = self.tokenizer.encode(documents) if documents else []
        for piece in pieces([len(ids) for ids in encoded], _TOKEN_BUDGET):
            ids, mask = padded([encoded[position] for position in piece], self.compute.device)
            states = self.states(ids, mask, {head.readout.reading for head in heads.values()})
            for name, head in heads.items():
                layers, cells = head.readout.reading
                yield piece, name, head.readout.pool([states[layer, cells] for layer in layers], mask), mask

    def states(self, ids: Tensor, mask: Tensor, readings: set[Reading]) -> dict[tuple[int, bool], Tensor]:
        states: dict[tuple[int, bool], Tensor] = {}
        for cells in {reading.cells for reading in readings}:
            layers = sorted({layer for reading in readings if reading.cells == cells for layer in reading.layers})
            with self.compute.autocast():
                outputs = self.encoder(ids, mask, Reading(tuple(layers), cells))
            # Rounded as the state cache rounds them, so that a run's scores are those of its saved model.
            states |= {(layer, cells): out.to(self.compute.dtype) for layer, out in zip(layers, outputs, strict=True)}
        return states


def only_head(heads: Mapping[str, SavedHead], option: str) -> str:
    if len(heads) > 1:
        names = ", ".join(map(repr, list(heads)[:20]))
        raise BranchFitError(f"this model has {len(heads):,} heads: choose one of {names} with {option}")
    return next(iter(heads))

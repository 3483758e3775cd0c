"""One encoder and the heads that share it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from branchfit.data.batches import MOST_PADDING, TOKEN_BUDGET
from branchfit.errors import BranchFitError
from branchfit.features.compute import Compute
from branchfit.features.long_text import long_text_outputs
from branchfit.features.pooling import read_logits, read_outputs
from branchfit.features.states import LiveStates
from branchfit.inference.explanation import Explanation, explain_states, refuse_if_too_long
from branchfit.nn.readout import Outputs, Readout
from branchfit.store.encoder import find_encoder
from branchfit.store.head import SavedHead, head_files, load_head
from branchfit.tasks.base import finite
from branchfit.text.tokenizer import Document, Ids


class Model:
    def __init__(self, location: str | Path, compute: Compute) -> None:
        self.saved = find_encoder(location)
        self.folder = self.saved.folder.parent
        self.tokenizer, self.encoder = self.saved.tokenizer, self.saved.load()
        self.compute = compute.prepare_frozen(self.encoder, self.saved.manifest.vocab_size)

    def load_head(self, path: Path) -> SavedHead:
        head = load_head(path, self.saved.fingerprint, self.encoder.widths)
        if (adapter := head.readout.selection.adapter) is not None:
            targets = self.encoder.adapter_targets(head.readout.selection)
            if not adapter.layout.targets.items() <= targets.items():
                raise BranchFitError(f"the adapter in {path} does not fit this version of transformers: train it again")
            adapter.to(self.compute.device)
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

    def states(self, tokens: Sequence[Ids], heads: Iterable[SavedHead], most_padding: int = MOST_PADDING) -> LiveStates:
        """What these heads read of the tokenised documents."""
        selections = {head.readout.selection for head in heads}
        return LiveStates(tokens, self.encoder, selections, self.compute, most_padding=most_padding)

    def logits(self, documents: Sequence[Document], heads: Mapping[str, SavedHead]) -> dict[str, Tensor]:
        """Each head's logits [documents, outputs], in input order."""
        return {name: own.logits for name, own in self._read(documents, heads, _logits_alone).items()}

    def outputs(self, documents: Sequence[Document], heads: Mapping[str, SavedHead]) -> dict[str, Outputs]:
        """As `logits`, with the mean states."""
        return self._read(documents, heads, read_outputs)

    def _read(
        self,
        documents: Sequence[Document],
        heads: Mapping[str, SavedHead],
        read: Callable[[LiveStates, list[int], list[Readout]], list[Outputs]],
    ) -> dict[str, Outputs]:
        found: dict[str, Outputs] = {}
        for own, states in self._passes(documents, heads):
            readouts, is_long = [head.readout for head in own.values()], states.lengths > TOKEN_BUDGET
            short, long = np.flatnonzero(~is_long).tolist(), np.flatnonzero(is_long).tolist()
            parts = [read(states, short, readouts)]
            parts += [long_text_outputs(self.encoder, self.compute, states.tokens[at], readouts) for at in long]
            order = torch.tensor(short + long, dtype=torch.long).argsort()
            for name, (first, *others) in zip(own, zip(*parts, strict=True), strict=True):
                width = first.means.shape[1]
                found[name] = Outputs.joined((logits, means[:, :width]) for logits, means in (first, *others)).rows(
                    order
                )
                finite(found[name].logits)
        return {name: found[name] for name in heads}

    def explain(self, documents: Sequence[Document], heads: Mapping[str, SavedHead]) -> dict[str, list[Explanation]]:
        """Each head's explanations, in input order."""
        spans = [self.tokenizer.spans(document) for document in documents]
        for head in heads.values():
            refuse_if_too_long(max(map(len, spans), default=0), head)
        found: dict[str, list[Explanation]] = {}
        for own, states in self._passes(documents, heads):
            found.update(zip(own, explain_states(states, list(own.values()), documents, spans), strict=True))
        return {name: found[name] for name in heads}

    def _passes(
        self, documents: Sequence[Document], heads: Mapping[str, SavedHead]
    ) -> Iterator[tuple[dict[str, SavedHead], LiveStates]]:
        """Heads without an adapter share a pass of the encoder. The others take theirs in turn, to save memory."""
        tokens = self.tokenizer.encode(documents) if documents else []
        by_adapter: dict[object, dict[str, SavedHead]] = defaultdict(dict)
        for name, head in heads.items():
            by_adapter[head.readout.selection.adapter][name] = head
        return ((own, self.states(tokens, own.values())) for own in by_adapter.values())


def _logits_alone(states: LiveStates, documents: list[int], readouts: list[Readout]) -> list[Outputs]:
    """With means of no width, which a thousand heads would have no room for."""
    return [Outputs(logits, logits[:, :0]) for logits in read_logits(states, documents, readouts)]


def only_head(heads: Mapping[str, SavedHead], option: str) -> str:
    if len(heads) > 1:
        names = ", ".join(map(repr, list(heads)[:20]))
        raise BranchFitError(f"this model has {len(heads):,} heads: choose one of {names} with {option}")
    return next(iter(heads))

"""One encoder and the heads that share it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from torch import Tensor

from branchfit.data.batches import MOST_PADDING
from branchfit.errors import BranchFitError
from branchfit.features.compute import Compute
from branchfit.features.pooling import read_logits
from branchfit.features.states import LiveStates
from branchfit.inference.explanation import Explanation, explain_states, refuse_if_too_long
from branchfit.store.encoder import find_encoder
from branchfit.store.head import SavedHead, head_files, load_head
from branchfit.text.tokenizer import Document, Ids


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

    def states(self, tokens: Sequence[Ids], heads: Iterable[SavedHead], most_padding: int = MOST_PADDING) -> LiveStates:
        """What these heads read of the tokenised documents."""
        selections = {head.readout.selection for head in heads}
        return LiveStates(tokens, self.encoder, selections, self.compute, most_padding=most_padding)

    def logits(self, documents: Sequence[Document], heads: Mapping[str, SavedHead]) -> dict[str, Tensor]:
        """Each head's logits [documents, outputs], in input order, from one pass of the encoder."""
        states = self.states(self.tokenizer.encode(documents) if documents else [], heads.values())
        logits = read_logits(states, range(len(documents)), [head.readout for head in heads.values()])
        return dict(zip(heads, logits, strict=True))

    def explain(self, documents: Sequence[Document], heads: Mapping[str, SavedHead]) -> dict[str, list[Explanation]]:
        """Each head's explanations, in input order, from one pass of the encoder."""
        spans = [self.tokenizer.spans(document) for document in documents]
        for head in heads.values():
            refuse_if_too_long(max(map(len, spans), default=0), head)
        states = self.states(self.tokenizer.encode(documents) if documents else [], heads.values())
        return dict(zip(heads, explain_states(states, list(heads.values()), documents, spans), strict=True))


def only_head(heads: Mapping[str, SavedHead], option: str) -> str:
    if len(heads) > 1:
        names = ", ".join(map(repr, list(heads)[:20]))
        raise BranchFitError(f"this model has {len(heads):,} heads: choose one of {names} with {option}")
    return next(iter(heads))

"""One encoder and the heads that share it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from branchfit.console import log
from branchfit.data.batches import MOST_PADDING, TOKEN_BUDGET
from branchfit.errors import BranchFitError
from branchfit.features.compute import Compute
from branchfit.features.long_text import long_text_outputs
from branchfit.features.pooling import read_logits, read_outputs
from branchfit.features.states import LiveStates
from branchfit.inference.explanation import Explanation, explain_states, refuse_if_too_long
from branchfit.nn.encoders.base import Encoder
from branchfit.nn.encoders.compiled import CompiledEncoder
from branchfit.nn.kernels.session import cores_lent_to_engine
from branchfit.nn.readout import Outputs, Readout
from branchfit.store.encoder import find_encoder
from branchfit.store.head import SavedHead, head_files, learned_in_int8, load_head
from branchfit.tasks.base import finite
from branchfit.text.tokenizer import Document, Ids

# Up to here, one core is enough for the heads.
_SMALL_TOKENS = 2048


class Model:
    def __init__(
        self, location: str | Path, compute: Compute, cache: Path | None = None, opened: Encoder | None = None
    ) -> None:
        """`opened` is its encoder, if `open_frozen` has given that already, with `compute`."""
        self.saved = find_encoder(location)
        self.folder = self.saved.folder.parent
        self.tokenizer, self._asked_precision = self.saved.tokenizer, not compute.automatic
        if opened is None:
            suit_int8 = all(map(learned_in_int8, head_files(self.folder).values()))
            opened, compute = compute.open_frozen(self.saved, cache, suit_int8)
        self.encoder, self.compute = opened, compute
        self._runs_on_engine = isinstance(self.encoder, CompiledEncoder) or self.compute.precision == "int8"

    def torch_encoder(self) -> Encoder:
        """For tracing or gradients, which a compiled one cannot give."""
        return self.saved.load().requires_grad_(False) if isinstance(self.encoder, CompiledEncoder) else self.encoder

    def load_head(self, path: Path) -> SavedHead:
        head = load_head(path, self.saved.fingerprint, self.encoder.widths)
        if (adapter := head.readout.selection.adapter) is not None:
            targets = self.encoder.adapter_targets(head.readout.selection)
            if not adapter.layout.targets.items() <= targets.items():
                raise BranchFitError(f"the adapter in {path} does not fit this version of transformers: train it again")
            adapter.to(self.compute.device)
        in_int8 = self.compute.precision == "int8" and isinstance(self.encoder, CompiledEncoder)
        if in_int8 and not (head.description.int8 or self._asked_precision):
            log.warning(
                f"{path.name} did not learn in int8, which this encoder now runs in, so a few of its labels may "
                "differ: give the precision fp32 to keep them"
            )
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

    def sharing_cores(self, tokens: int) -> AbstractContextManager[None]:
        """Around work in which heads read this many tokens in all."""
        return cores_lent_to_engine() if self._runs_on_engine and tokens <= _SMALL_TOKENS else nullcontext()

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
            with torch.inference_mode(), self.sharing_cores(states.lengths.sum() * len(readouts)):
                parts = [read(states, short, readouts)]
            parts += [long_text_outputs(self.encoder, self.compute, states.tokens[at], readouts) for at in long]
            for name, (first, *others) in zip(own, zip(*parts, strict=True), strict=True):
                found[name] = _in_order(first, others, short + long)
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


def _in_order(short: Outputs, long: Sequence[Outputs], positions: list[int]) -> Outputs:
    """As new tensors, since those from inference mode cannot be changed or differentiated."""
    if not long:
        return Outputs(*map(torch.clone, short))
    width = short.means.shape[1]
    joined = Outputs.joined((logits, means[:, :width]) for logits, means in (short, *long))
    return joined.rows(torch.tensor(positions).argsort())


def _logits_alone(states: LiveStates, documents: list[int], readouts: list[Readout]) -> list[Outputs]:
    """With means of no width, which a thousand heads would have no room for."""
    return [Outputs(logits, logits[:, :0]) for logits in read_logits(states, documents, readouts)]


def only_head(heads: Mapping[str, SavedHead], option: str) -> str:
    if len(heads) > 1:
        names = ", ".join(map(repr, list(heads)[:20]))
        raise BranchFitError(f"this model has {len(heads):,} heads: choose one of {names} with {option}")
    return next(iter(heads))

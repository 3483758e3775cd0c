"""One encoder and the heads that share it."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from branchfit.console import log
from branchfit.data.batches import TOKEN_BUDGET
from branchfit.errors import BranchFitError
from branchfit.features.compute import Compute
from branchfit.features.long_text import long_text_outputs
from branchfit.features.pooling import read_outputs
from branchfit.features.states import LiveStates
from branchfit.inference.explanation import Explanation, Question, explain_states
from branchfit.inference.relevance import explain_by_relevance, predict_with_totals
from branchfit.inference.taxonomy import heads_to_read, joined_outputs, linked, other_levels
from branchfit.nn.adapter import Adapter
from branchfit.nn.autocast import no_autocast
from branchfit.nn.encoders.base import Encoder
from branchfit.nn.encoders.compiled import CompiledEncoder
from branchfit.nn.encoders.hub import HubEncoder, HubSpec
from branchfit.nn.kernels.session import cores_lent_to_engine
from branchfit.nn.randomness import global_generators_kept
from branchfit.nn.readout import Outputs, Readout
from branchfit.runtime.batches import MOST_PADDING
from branchfit.runtime.excerpts import Excerpts, excerpted
from branchfit.runtime.legibility import why_unread
from branchfit.runtime.limits import refuse_if_unanswerable
from branchfit.runtime.relevance import LIKELIEST
from branchfit.store.encoder import MissingEncoderError, SavedEncoder, find_encoder
from branchfit.store.head import SavedHead, StoredHead, head_files, learned_in_int8, load_head, restored
from branchfit.store.learned_rows import load_learned_rows
from branchfit.tasks.base import finite
from branchfit.text.tokenizer import Document, Ids

# Up to here, one core is enough for the heads.
_SMALL_TOKENS = 2048
_LOADING = threading.Lock()


class Model:
    def __init__(
        self,
        location: str | Path | SavedEncoder,
        compute: Compute,
        cache: Path | None = None,
        opened: Encoder | None = None,
        heads_suit_int8: bool | None = None,
    ) -> None:
        """`opened` is its encoder, if `open_frozen` has given that already, with `compute`.

        `heads_suit_int8` is for other heads than those in its folder.
        """
        self.saved = location if isinstance(location, SavedEncoder) else find_encoder(location)
        self.folder = self.saved.folder.parent
        self.tokenizer = self.saved.tokenizer
        if heads_suit_int8 is None:
            heads_suit_int8 = all(map(learned_in_int8, head_files(self.folder).values()))
        self._asked = compute
        self._heads_suit_int8 = heads_suit_int8
        if opened is None:
            # An LSTM is built with random weights, before its own replace them.
            with global_generators_kept():
                opened, compute = compute.open_frozen(self.saved, cache, heads_suit_int8)
        self.encoder = opened
        self.compute = compute
        self._torch_encoder: Encoder | None = None
        self._empty_logits: WeakKeyDictionary[Readout, Tensor] = WeakKeyDictionary()
        self._runs_on_engine = isinstance(self.encoder, CompiledEncoder) or self.compute.precision == "int8"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the encoder's files, and opens them as suits the machine that reads it."""
        precision = "auto" if self._asked.automatic else self._asked.precision
        return _reopened, (self.saved, str(self._asked.device), precision, self._heads_suit_int8)

    def hold_encoder(self) -> None:
        """Keep the encoder's files in memory, for a head that is in no folder yet. It predicts without them too."""
        with suppress(MissingEncoderError):
            self.saved = self.saved.in_memory()

    @property
    def is_int8_transformer(self) -> bool:
        return self.compute.precision == "int8" and isinstance(self.encoder, CompiledEncoder)

    def torch_encoder(self) -> Encoder:
        """For tracing or gradients, which a compiled one cannot give. It is loaded when it is first needed."""
        if not isinstance(self.encoder, CompiledEncoder):
            return self.encoder
        with _LOADING:
            if self._torch_encoder is None:
                self.saved.check_unchanged()
                self._torch_encoder = self.saved.load().requires_grad_(False)
            return self._torch_encoder

    def load_head(self, path: Path) -> SavedHead:
        head = load_head(path, self.saved.fingerprint, self.encoder.widths)
        if (adapter := head.readout.selection.adapter) is not None:
            targets = self.encoder.adapter_targets(head.readout.selection)
            if not adapter.layout.targets.items() <= targets.items():
                raise BranchFitError(f"the adapter in {path} does not fit this version of transformers: train it again")
        if self.is_int8_transformer and self._asked.automatic and not head.description.int8:
            log.warning(
                f"{path.name} did not learn in int8, which this encoder now runs in, so a few of its labels may "
                "differ: give the precision fp32 to keep them"
            )
        self._warn_of_other_emoji(head, path)
        return self._on_device(head)

    def restore_head(self, head: StoredHead) -> SavedHead:
        return self._on_device(restored(head, self.encoder.widths, self.saved.fingerprint))

    def _on_device(self, head: SavedHead) -> SavedHead:
        head.readout.to(self.compute.device)
        if head.readout.selection.adapter is not None:
            head.readout.selection.adapter.to(self.compute.device)
        return head

    def _warn_of_other_emoji(self, head: SavedHead, path: Path) -> None:
        if self.tokenizer.names_emoji:
            if not head.description.emoji_names:
                log.warning(
                    f"{path.name} did not learn from the names of emoji, so its labels for texts with emoji may "
                    "differ: open the model again to keep them"
                )
        elif head.description.emoji_names and self.tokenizer.with_emoji_names().names_emoji:
            log.warning(
                f"{path.name} learned from the names of emoji, which this model does not read, as it has older heads: "
                f"train it with pretrained={self.folder}"
            )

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
        heads = {name: self.load_head(files[name]) for name in names or files}
        heads = {name: replace(head, learned=load_learned_rows(files[name])) for name, head in heads.items()}
        lacking = other_levels(heads.values()) & files.keys() - heads.keys()
        return linked(heads, {level: self.load_head(files[level]) for level in lacking})

    def states(self, tokens: Sequence[Ids], heads: Iterable[SavedHead], most_padding: int = MOST_PADDING) -> LiveStates:
        """The layers that these heads read, for exactly these tokens."""
        selections = {head.readout.selection for head in heads}
        return LiveStates(tokens, self.encoder, selections, self.compute, most_padding=most_padding)

    def sharing_cores(self, tokens: int) -> AbstractContextManager[None]:
        """Around work in which heads read this many tokens in all."""
        return cores_lent_to_engine() if self._runs_on_engine and tokens <= _SMALL_TOKENS else nullcontext()

    def logits(
        self, documents: Sequence[Document], heads: Mapping[str, SavedHead], encoded: Sequence[Ids] = ()
    ) -> dict[str, Tensor]:
        """Each head's logits [documents, outputs], in input order. `encoded` are their ids, if those are at hand."""
        by_head = self.outputs(documents, heads, encoded, means=False)
        return {name: outputs.logits for name, outputs in by_head.items()}

    def outputs(
        self,
        documents: Sequence[Document],
        heads: Mapping[str, SavedHead],
        encoded: Sequence[Ids] = (),
        means: bool = True,
    ) -> dict[str, Outputs]:
        """As `logits`, with the mean states if those are wanted."""
        return joined_outputs(heads, self._read(encoded or self.encode(documents), heads_to_read(heads), means))

    def _read(self, encoded: Sequence[Ids], heads: Mapping[str, SavedHead], means: bool) -> dict[str, Outputs]:
        found: dict[str, Outputs] = {}
        for own, states in self._passes(encoded, heads):
            readouts, is_long = [head.readout for head in own.values()], states.lengths > TOKEN_BUDGET
            short, long = np.flatnonzero(~is_long).tolist(), np.flatnonzero(is_long).tolist()
            with torch.inference_mode(), self.sharing_cores(states.lengths.sum() * len(readouts)):
                parts = [read_outputs(states, short, readouts, means=means)]
            parts += [long_text_outputs(self.encoder, self.compute, states.tokens[at], readouts) for at in long]
            for name, (first, *others) in zip(own, zip(*parts, strict=True), strict=True):
                found[name] = _in_order(first, others, short + long)
                finite(found[name].logits)
        return {name: found[name] for name in heads}

    def explain(
        self,
        documents: Sequence[Document],
        heads: Mapping[str, SavedHead],
        labels: Sequence[Sequence[str]] | None = None,
        likeliest: int = LIKELIEST,
    ) -> dict[str, list[Explanation]]:
        """Each head's explanations, in input order.

        A transformer explains the `labels` named for each document, its predicted ones and its `likeliest`, or with
        `likeliest=0` only those named. An LSTM explains all.
        """
        questions = [
            Question(document, ids, self.tokenizer.spans(document), labels[index] if labels else ())
            for index, (document, ids) in enumerate(zip(documents, self.encode(documents), strict=True))
        ]
        notices = [why_unread(self.tokenizer, question.document, question.ids) for question in questions]
        return {
            name: [replace(explanation, notice=notice) for explanation, notice in zip(answers, notices, strict=True)]
            for name, answers in self.answer(questions, heads, likeliest).items()
        }

    def answer(
        self, questions: Sequence[Question], heads: Mapping[str, SavedHead], likeliest: int = LIKELIEST
    ) -> dict[str, list[Explanation]]:
        """As `explain`, without the notices. Threads may share it."""
        for head in heads.values():
            for question in questions:
                refuse_if_unanswerable(head.tokens_read(question.ids), question.labels, head.description.task.labels)
        separate = {name: head for name, head in heads.items() if not head.relatives}
        explanations = self._explained(questions, separate, likeliest)
        return {
            name: explanations[name] if name in separate else self._in_taxonomy(questions, head, likeliest)
            for name, head in heads.items()
        }

    def _in_taxonomy(self, questions: Sequence[Question], head: SavedHead, likeliest: int) -> list[Explanation]:
        """The prediction is the one that the levels make together. The logits and their parts are the head's own."""
        logits = self.logits([], {"": head}, [question.ids for question in questions])[""]
        predictions = head.description.task.predictions(logits)
        if likeliest:
            questions = [
                question._replace(labels=list(dict.fromkeys([*question.labels, prediction["label"]])))
                for question, prediction in zip(questions, predictions, strict=True)
            ]
        explanations = self._explained(questions, {"": head}, likeliest)[""]
        return [
            replace(explanation, prediction=prediction)
            for explanation, prediction in zip(explanations, predictions, strict=True)
        ]

    def _explained(
        self, questions: Sequence[Question], heads: Mapping[str, SavedHead], likeliest: int
    ) -> dict[str, list[Explanation]]:
        tokens = [question.ids for question in questions]
        by_relevance = {name: head for name, head in heads.items() if self.explains_by_relevance(head)}
        explanations = {name: self._by_relevance(questions, head, likeliest) for name, head in by_relevance.items()}
        others = {name: head for name, head in heads.items() if name not in by_relevance}
        documents = [question.document for question in questions]
        for sharing, states in self._passes(tokens, others):
            first = next(iter(sharing.values()))
            spans = [question.read_by(first).spans for question in questions]
            by_head = explain_states(states, list(sharing.values()), documents, spans)
            explanations.update(zip(sharing, by_head, strict=True))
        return {
            name: [
                replace(explanation, unread_tokens=len(ids) - len(explanation.tokens))
                for explanation, ids in zip(answers, tokens, strict=True)
            ]
            for name, answers in explanations.items()
        }

    def explains_by_relevance(self, head: SavedHead) -> bool:
        return isinstance(self.encoder.spec, HubSpec) and head.readout.head.splits

    # A caller's inference mode would forbid the backward pass.
    @torch.inference_mode(False)
    def _by_relevance(self, questions: Sequence[Question], head: SavedHead, likeliest: int) -> list[Explanation]:
        questions = [question.read_by(head) for question in questions]
        states = self.states([question.ids for question in questions], [head])
        with self.sharing_cores(states.lengths.sum()):
            predicted = predict_with_totals(states, self.compute, head.readout)
        if head.readout not in self._empty_logits:
            empty = self.states(self.tokenizer.encode([("",) * len(head.description.text)]), [head])
            self._empty_logits[head.readout] = predict_with_totals(empty, self.compute, head.readout)[0][0]
        encoder = self.torch_encoder()
        assert isinstance(encoder, HubEncoder)
        with no_autocast(self.compute.device):
            return explain_by_relevance(
                encoder, head, questions, predicted, self._empty_logits[head.readout], likeliest
            )

    def encode(self, documents: Sequence[Document]) -> list[Ids]:
        return self.tokenizer.encode(documents) if documents else []

    def _passes(
        self, tokens: Sequence[Ids], heads: Mapping[str, SavedHead]
    ) -> Iterator[tuple[dict[str, SavedHead], LiveStates]]:
        """Heads that read the same tokens with no adapter share a pass. Others take the upper layers in turn."""
        alike: dict[tuple[Adapter | None, Excerpts | None], dict[str, SavedHead]] = defaultdict(dict)
        for name, head in heads.items():
            alike[head.readout.selection.adapter, head.description.excerpts][name] = head
        encoder = self.encoder
        if len(alike) > 1:
            encoder = encoder.sharing_lower_layers(min(head.readout.selection.shared_depth for head in heads.values()))
        for (_, excerpts), sharing in alike.items():
            selections = {head.readout.selection for head in sharing.values()}
            yield sharing, LiveStates(excerpted(tokens, excerpts), encoder, selections, self.compute)


def _reopened(saved: SavedEncoder, device: str, precision: str, heads_suit_int8: bool) -> Model:
    try:
        compute = Compute.choose(device, precision)
    except BranchFitError:
        compute = Compute.choose()
        log.warning(f"this machine cannot run the model on {device} in the precision {precision}, so both are auto")
    return Model(saved, compute, heads_suit_int8=heads_suit_int8)


def _in_order(short: Outputs, long: Sequence[Outputs], positions: list[int]) -> Outputs:
    """As new tensors, since those from inference mode cannot be changed or differentiated."""
    if not long:
        return Outputs(*map(torch.clone, short))
    width = short.means.shape[1]
    joined = Outputs.joined((logits, means[:, :width]) for logits, means in (short, *long))
    return joined.rows(torch.tensor(positions).argsort())


def only_head(heads: Mapping[str, SavedHead], option: str) -> str:
    if len(heads) > 1:
        names = ", ".join(map(repr, list(heads)[:20]))
        raise BranchFitError(f"this model has {len(heads):,} heads: choose one of {names} with {option}")
    return next(iter(heads))
